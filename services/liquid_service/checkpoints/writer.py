"""Write checkpoints and renew the lease on a background thread."""

import logging
import queue
import threading
import time
from typing import NamedTuple

from liquid_service.checkpoints.snapshot_directory import SnapshotDirectory
from liquid_service.log import DeadLetter, LeaderLease
from liquid_service.monitoring import Monitor
from liquid_service.state.trainer_state import SerializedSnapshot, SnapshotInfo

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """A snapshot, and the dead letters that are committed with it."""

    snapshot: SerializedSnapshot
    dead_letters: list[DeadLetter]


class CheckpointWriter:
    """Writes one checkpoint at a time. While idle, it renews the lease every `heartbeat_seconds`.

    Attributes
    ----------
    is_busy
        Whether a submitted checkpoint is still being written.
    failed_checkpoint
        The last checkpoint, if writing it raised `OSError`.
    last_saved_info
        The newest snapshot that is durable.
    next_write_time
        The monotonic time at which the writer will have been idle for as long as its last write took.
    """

    def __init__(
        self, lease: LeaderLease, snapshot_directory: SnapshotDirectory, monitor: Monitor, heartbeat_seconds: float
    ) -> None:
        self._lease = lease
        self._snapshot_directory = snapshot_directory
        self._monitor = monitor
        self._heartbeat_seconds = heartbeat_seconds
        self._queue: queue.SimpleQueue[Checkpoint | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        self.is_busy = False
        self.failed_checkpoint: Checkpoint | None = None
        self.last_saved_info: SnapshotInfo | None = None
        self.next_write_time = 0.0
        self._thread = threading.Thread(target=self._run_loop, name="checkpoint-writer", daemon=True)
        self._thread.start()

    def submit_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.is_busy = True
        self._queue.put(checkpoint)

    def raise_if_failed(self) -> None:
        """Raise the exception that ended the thread, or `LeaseLostError` if commits have stalled."""
        if self._error:
            raise self._error
        self._lease.check_lease()

    def _run_loop(self) -> None:
        try:
            while True:
                try:
                    checkpoint = self._queue.get(timeout=self._heartbeat_seconds)
                except queue.Empty:
                    self._lease.commit_snapshot(None, set(), ())
                else:
                    if checkpoint is None:
                        return
                    self._try_write_checkpoint(checkpoint)
                    del checkpoint  # free the snapshot's memory before waiting for the next one
        except Exception as error:
            self._monitor.record_snapshot("failed")
            self._error = error

    def _try_write_checkpoint(self, checkpoint: Checkpoint) -> None:
        start_time = time.monotonic()
        try:
            self.write_checkpoint(checkpoint)
            self.apply_retention(checkpoint.snapshot.info)
            self.failed_checkpoint = None
        except OSError as error:
            if self.failed_checkpoint is None:
                logger.error("Cannot save snapshots, and will retry; the log still has every row: %s", error)
            self._monitor.record_snapshot("failed")
            self.failed_checkpoint = checkpoint
            self._monitor.snapshot_error = str(error)
        end_time = time.monotonic()
        self.next_write_time = end_time + (end_time - start_time)
        self.is_busy = False

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write in two steps. A crash in either leaves this snapshot or the previous one, and the log after it."""
        start_time = time.perf_counter()
        snapshot = checkpoint.snapshot

        # 1. Commit the dead letters. On Kafka the same transaction commits the authoritative copy of the snapshot.
        is_stored_in_log = self._lease.commit_snapshot(snapshot.data, snapshot.blob_digests, checkpoint.dead_letters)
        checkpoint.dead_letters.clear()

        # 2. Write the blob files and then the snapshot file, each by an atomic rename.
        try:
            self._snapshot_directory.write_snapshot(snapshot)
            self._monitor.snapshot_error = None
        except OSError as error:
            self._monitor.snapshot_error = str(error)
            if not is_stored_in_log:
                raise
            logger.error(
                "Snapshot %d is on Kafka but not on disk, so it is unavailable for rollback: %s",
                snapshot.info.id,
                error,
            )
            self._monitor.record_snapshot("failed")
        self.last_saved_info = snapshot.info
        self._monitor.record_snapshot("saved", time.perf_counter() - start_time, len(snapshot.data))

    def apply_retention(self, newest: SnapshotInfo) -> None:
        """Delete old snapshots first, and only then the part of the log that a replay from them would need."""
        retained = self._snapshot_directory.prune_snapshots(
            self._lease.get_disk_usage_bytes(), lambda: self._lease.commit_snapshot(None, set(), ())
        )
        retained = [snapshot for snapshot in retained if not snapshot.has_only_models]
        snapshots = [newest, *(snapshot for snapshot in retained if snapshot.log_id == newest.log_id)]
        oldest_offsets = {key: min(snapshot.offsets.get(key, 0) for snapshot in snapshots) for key in newest.offsets}
        self._lease.trim_log(newest.offsets, oldest_offsets)

    def stop(self) -> None:
        """Finish the pending checkpoint and end the thread. The caller may then call `write_checkpoint` directly."""
        self._queue.put(None)
        while self._thread.is_alive():
            self._thread.join(0.1)
            self.raise_if_failed()
        self.raise_if_failed()

    def abort_thread(self) -> None:
        """Signal the thread to end and wait up to one second for it, ignoring its errors."""
        self._queue.put(None)
        self._thread.join(1)
