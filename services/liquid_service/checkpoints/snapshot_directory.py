"""The state directory: its lock and its snapshot files."""

import logging
import shutil
import threading
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock, Timeout

from liquid_service.errors import FatalError, UnavailableError
from liquid_service.log.blob_store import BlobStore
from liquid_service.settings import Settings
from liquid_service.state.keyed_erasure import KeyDeletions, erase_deleted_keys
from liquid_service.state.trainer_state import (
    SerializedSnapshot,
    SnapshotInfo,
    parse_snapshot_metadata,
    read_snapshot_aggregates,
)
from liquid_stream import SnapshotError, WindowAggregates
from liquid_stream.snapshot import write_atomically

logger = logging.getLogger(__name__)

_BLOB_DIRECTORY_NAME = "waiting"
_MAX_ROLLBACK_SNAPSHOTS = 10
_MINUTE_HISTORY_SECONDS = 600
"""One snapshot per minute is retained for this long."""


class _SnapshotMetadata(NamedTuple):
    info: SnapshotInfo
    blob_digests: set[str]
    deleted_key_count: int

    @classmethod
    def from_snapshot(cls, snapshot: SerializedSnapshot) -> Self:
        return cls(snapshot.info, snapshot.blob_digests, snapshot.deleted_key_count)


def select_retained_snapshots(snapshots: Sequence[SnapshotInfo], newest_count: int, history_hours: float) -> set[int]:
    """Return the ids to retain among `snapshots`, which are ordered oldest first.

    These are the newest `newest_count`, those of recent rollbacks and promotions, and the one that was current at the
    start of each recent minute and hour, whatever its age. Recent means within `history_hours` of the newest.
    """
    if not snapshots:
        return set()
    times = [snapshot.time for snapshot in snapshots]
    now = times[-1]
    history_seconds = history_hours * 3600
    rollback_snapshots = [snapshot for snapshot in snapshots if snapshot.mark and now - snapshot.time < history_seconds]
    retained = [*snapshots[-newest_count:], *rollback_snapshots[-_MAX_ROLLBACK_SNAPSHOTS:]]
    if history_seconds > 0:
        windows = {60: min(_MINUTE_HISTORY_SECONDS, history_seconds), 3600: history_seconds}
        for interval_seconds, window_seconds in windows.items():
            first_interval = int((now - window_seconds) // interval_seconds)
            last_interval = int(now // interval_seconds)
            for interval in range(first_interval, last_interval + 1):
                index = bisect_right(times, interval * interval_seconds) - 1
                retained.append(snapshots[max(0, index)])
    return {snapshot.id for snapshot in retained}


def load_file_aggregates(path: Path) -> WindowAggregates | None:
    """Load the window aggregates of a model file, or of a snapshot file that is still in its state directory."""
    return read_snapshot_aggregates(path.read_bytes(), open_file_blobs(path))


def open_file_blobs(snapshot_path: Path) -> BlobStore:
    """Return the blobs of the state directory that holds a snapshot file."""
    return BlobStore(snapshot_path.resolve().parent.parent / _BLOB_DIRECTORY_NAME)


class SnapshotDirectory:
    """Locks `settings.state_dir` until `close`, and manages the snapshot files in it.

    Attributes
    ----------
    path
        The directory of the snapshot files.
    blobs
        The blobs that the snapshots refer to.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.path = settings.state_dir / "snapshots"
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file_lock = FileLock(settings.state_dir / "lock", thread_local=False)
        try:
            self._file_lock.acquire(blocking=False)
        except Timeout:
            raise FatalError(
                f"another process is using the state directory {settings.state_dir}: "
                "stop it, or choose another --state-dir"
            ) from None
        blob_directory = settings.state_dir / _BLOB_DIRECTORY_NAME
        self.blobs = BlobStore(blob_directory)
        for directory in self.path, blob_directory:
            directory.mkdir(exist_ok=True)
            for temporary_path in directory.glob(".*.tmp"):
                temporary_path.unlink()
        try:
            self._acquire_ownership()
        except BaseException:
            self.close()
            raise
        shutil.rmtree(settings.key_spill_directory, ignore_errors=True)  # a killed process leaves its files there
        self._metadata_cache: dict[int, _SnapshotMetadata | None] = {}
        """By snapshot id. None for a file that is not a valid snapshot."""
        self._metadata_lock = threading.RLock()

    def _acquire_ownership(self) -> None:
        """Record which model uses the directory. Reject that of another model, whose snapshots would be pruned."""
        settings = self._settings
        owner_path = settings.state_dir / "owner"
        # These strings are part of the stored format.
        owner = f"the model {settings.model_name} on Kafka" if settings.kafka else "the embedded log"
        saved_owner = owner_path.read_text() if owner_path.exists() else None
        if saved_owner not in (None, owner) and self.list_ids() and not settings.accept_lost_data:
            raise FatalError(
                f"the state directory {settings.state_dir} belongs to {saved_owner}, not to {owner}. Choose another "
                "--state-dir or, to reuse its model, start once with --accept-lost-data"
            )
        if saved_owner != owner:
            write_atomically(owner_path, owner.encode())

    def _get_snapshot_path(self, snapshot_id: int) -> Path:
        return self.path / f"{snapshot_id:012d}.liquid"

    def list_ids(self) -> list[int]:
        """Return the ids of all snapshot files, valid or not, in ascending order."""
        return sorted(int(path.stem) for path in self.path.glob("[0-9]" * 12 + ".liquid"))

    def read_snapshot(self, snapshot_id: int) -> bytes:
        return self._get_snapshot_path(snapshot_id).read_bytes()

    def iter_newest_first(self) -> Iterator[bytes]:
        return map(self.read_snapshot, reversed(self.list_ids()))

    def write_snapshot(self, snapshot: SerializedSnapshot) -> None:
        """Write the pending blobs and then the snapshot. An invalid file with its name is renamed, not overwritten."""
        snapshot_id = snapshot.info.id
        path = self._get_snapshot_path(snapshot_id)
        with self._metadata_lock:
            self.blobs.sync_blobs()
            if path.exists() and not (self._metadata_cache.get(snapshot_id) or self._read_metadata(snapshot_id)):
                path.rename(path.with_suffix(f".{uuid.uuid4().hex[:8]}.kept"))
            write_atomically(path, snapshot.data)
            self._metadata_cache[snapshot_id] = _SnapshotMetadata.from_snapshot(snapshot)

    def list_snapshots(self) -> list[SnapshotInfo]:
        """Return the valid snapshots, oldest first."""
        with self._metadata_lock:
            cache = self._metadata_cache
            self._metadata_cache = {
                snapshot_id: cache[snapshot_id] if snapshot_id in cache else self._read_metadata(snapshot_id)
                for snapshot_id in self.list_ids()
            }
            return [metadata.info for metadata in self._metadata_cache.values() if metadata]

    def _read_metadata(self, snapshot_id: int) -> _SnapshotMetadata | None:
        try:
            snapshot = parse_snapshot_metadata(self.read_snapshot(snapshot_id))
        except SnapshotError:
            return None
        return _SnapshotMetadata.from_snapshot(snapshot) if snapshot.info.id == snapshot_id else None

    def prune_snapshots(
        self, log_bytes: int = 0, on_progress: Callable[[], object] = lambda: None
    ) -> list[SnapshotInfo]:
        """Delete expired snapshots and unused blobs, and return the remaining snapshots. Invalid files are ignored.

        If `log_bytes` exceeds `max_log_bytes`, the oldest snapshot is also deleted, so that the log can be trimmed.
        A snapshot from before the deletion of a key is rewritten without it, which is followed by `on_progress`.
        """
        settings = self._settings
        with self._metadata_lock:
            self._erase_deleted_keys(on_progress)
            snapshots = self.list_snapshots()
            retained_ids = select_retained_snapshots(
                self._list_snapshots_after_deletions(), settings.keep_snapshots, settings.history_hours
            )
            if log_bytes > settings.max_log_bytes and len(retained_ids) > settings.keep_snapshots:
                retained_ids.remove(min(retained_ids))
            referenced_digests: set[str] = set()
            for snapshot in snapshots:
                if snapshot.id not in retained_ids:
                    self._get_snapshot_path(snapshot.id).unlink(missing_ok=True)
                elif metadata := self._metadata_cache[snapshot.id]:
                    referenced_digests |= metadata.blob_digests
            self.blobs.delete_unused(referenced_digests)
            return [snapshot for snapshot in snapshots if snapshot.id in retained_ids]

    def _erase_deleted_keys(self, on_progress: Callable[[], object]) -> None:
        """Replace each file atomically. The newest snapshot lists the deletions, so this resumes after a crash."""
        snapshot_ids = [snapshot.id for snapshot in self.list_snapshots()]
        outdated_ids = set(snapshot_ids) - {snapshot.id for snapshot in self._list_snapshots_after_deletions()}
        if not outdated_ids:
            return
        deletions = KeyDeletions.from_snapshot(self.read_snapshot(snapshot_ids[-1]))
        for snapshot_id in sorted(outdated_ids):
            try:
                self.write_snapshot(erase_deleted_keys(self.read_snapshot(snapshot_id), deletions, self.blobs))
            except (OSError, SnapshotError, UnavailableError) as error:
                logger.warning("Deleting snapshot %d, because a key cannot be erased from it: %s", snapshot_id, error)
            on_progress()

    def _list_snapshots_after_deletions(self) -> list[SnapshotInfo]:
        entries = list(filter(None, self._metadata_cache.values()))
        return [entry.info for entry in entries if entry.deleted_key_count >= entries[-1].deleted_key_count]

    def close(self) -> None:
        self._file_lock.release()
