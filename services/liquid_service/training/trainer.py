"""The leader's main loop: read records, train the model, and publish views and checkpoints."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Protocol

import msgspec

from liquid_service.checkpoints.model_factory import configure_model
from liquid_service.checkpoints.promotion import Challenger, UndoRequest, build_promoted_state, create_undo_rollback
from liquid_service.checkpoints.recovery import recover_state
from liquid_service.checkpoints.rollback import RollbackRequest, build_rollback_state
from liquid_service.checkpoints.snapshot_directory import SnapshotDirectory
from liquid_service.checkpoints.writer import Checkpoint, CheckpointWriter
from liquid_service.errors import FatalError, LeaseLostError, RejectedError, UnavailableError
from liquid_service.log import LeaderLease, compute_lag
from liquid_service.monitoring import Monitor
from liquid_service.settings import Settings
from liquid_service.state.trainer_state import ServingView, SnapshotInfo, SnapshotMark, TrainerState
from liquid_service.training.cpu_throttle import CpuThrottle
from liquid_service.training.dead_letters import DeadLetterBuffer
from liquid_service.training.faults import FaultTracker
from liquid_service.training.join_warnings import JoinWarnings
from liquid_service.training.model_updater import STEP_ROWS
from liquid_service.training.output import ProcessorOutput
from liquid_service.training.prefetcher import DecodedRecord, RecordPrefetcher
from liquid_service.training.record_processor import RecordProcessor

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.01
_POLL_SECONDS = 0.05
_TIME_SLICE_SECONDS = 0.1
"""Processing pauses after this long, to publish predictions and to handle snapshots and requests."""
_MAX_EVENT_WAIT_SECONDS = 0.25
"""Events that have been queued behind labels for this long are predicted before they are processed."""
_VIEW_INTERVAL_SECONDS = 0.1
_MAX_VIEW_FRACTION = 0.05
_MAX_SNAPSHOT_FRACTION = 0.2
"""However large the model grows, views and snapshots take at most these fractions of the trainer's time."""

type ReplacementRequest = RollbackRequest | Challenger | UndoRequest
type ModelExporter = Callable[[TrainerState], bytes]


class TrainerListener(Protocol):
    """Receives the trainer's results."""

    def publish_view(self, view: ServingView) -> None:
        """Serve requests from `view`. The process is now the leader."""

    def publish_snapshot_info(self, snapshot: SnapshotInfo) -> None:
        """Record that `snapshot` is durable."""


class TrainerControls:
    """State that is shared with other threads, and that outlives a lease.

    Attributes
    ----------
    replacement_requests, download_requests
        Requests from the HTTP API, each with a future for its result.
    pause_reason
        Why reading is paused, or None if it is not.
    """

    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self.replacement_requests = queue.SimpleQueue[tuple[ReplacementRequest, Future[SnapshotInfo]]]()
        self.download_requests = queue.SimpleQueue[tuple[ModelExporter, Future[bytes]]]()
        self.cpu_throttle = CpuThrottle()
        self.fault_tracker = FaultTracker()
        self.pause_reason: str | None = None


class Trainer:
    """Trains the model for the duration of one lease."""

    def __init__(
        self,
        settings: Settings,
        snapshot_directory: SnapshotDirectory,
        lease: LeaderLease,
        monitor: Monitor,
        listener: TrainerListener,
        controls: TrainerControls,
    ) -> None:
        self._settings = settings
        self._snapshot_directory = snapshot_directory
        self._lease = lease
        self._monitor = monitor
        self._listener = listener
        self._controls = controls
        heartbeat_seconds = min(1, settings.lease_seconds / 4)
        self._checkpoint_writer = CheckpointWriter(lease, snapshot_directory, monitor, heartbeat_seconds)
        self._dead_letters = DeadLetterBuffer(lease.topic)
        self._pending_records: deque[DecodedRecord] = deque()
        self._last_snapshot_id = 0
        self._has_unsaved_changes = False
        self._has_unpublished_changes = False
        self._next_snapshot_time = 0.0
        self._next_view_time = 0.0
        self._last_event_time = time.monotonic()
        self._last_record_time = time.monotonic()

    def run(self) -> None:
        """Learn until the service stops, or until a new model or a fault requires a restart from a snapshot.

        Raise `LeaseLostError` if the lease is lost.
        """
        with ExitStack() as stack:
            stack.callback(self._checkpoint_writer.abort_thread)
            state = recover_state(self._settings, self._snapshot_directory, self._lease, self._monitor)
            self._state = state
            classifier = state.model.classifier
            loaded_id = state.snapshot_info.id if state.snapshot_info else 0
            self._last_snapshot_id = max([loaded_id, *self._snapshot_directory.list_ids()])
            logger.info("Training from %d rows learned, at offsets %s", state.model.rows_learned, state.log.offsets)
            self._lease.seek_offsets(state.log.offsets)
            self._monitor.load_history_as_trainer(state.history)
            self._processor = RecordProcessor(state, self._controls.fault_tracker)
            self._join_warnings = JoinWarnings(state.counts)
            self._start_serving()
            self._prefetcher = RecordPrefetcher(self._lease, self._settings, classifier.encoding)
            stack.callback(self._prefetcher.close)
            stack.callback(setattr, self._controls, "pause_reason", None)
            self._run_loop()

    def _start_serving(self) -> None:
        """Publish the first view, and save the first snapshot.

        A first start that depends on the end offsets is saved before the service is ready. After a crash it would
        otherwise choose later offsets, and lose the rows or the predictions in between.
        """
        settings = self._settings
        if self._state.snapshot_info is None and (settings.start_at or settings.is_publishing_predictions):
            self._checkpoint_writer.submit_checkpoint(self._create_checkpoint(self._state))
            self._wait_for_writer()
            self._publish_view(is_behind=False)
        else:
            self._publish_view(is_behind=False)
            self._checkpoint_writer.submit_checkpoint(self._create_checkpoint(self._state))

    def _wait_for_writer(self) -> None:
        while self._checkpoint_writer.is_busy:
            self._checkpoint_writer.raise_if_failed()
            time.sleep(_IDLE_SECONDS)

    def _run_loop(self) -> None:
        controls = self._controls
        writer = self._checkpoint_writer
        while not controls.stop_event.is_set():
            writer.raise_if_failed()
            if not self._is_busy:
                self._read_records()
            has_work = self._is_busy or self._is_step_overdue()
            if has_work and not self._try_processing():
                return
            self._predict_delayed_events()
            self._update_view(has_work)
            if not controls.download_requests.empty():
                self._export_model(*controls.download_requests.get())
            if self._is_snapshot_due():
                writer.submit_checkpoint(self._create_checkpoint(self._state))
            if writer.last_saved_info:
                self._listener.publish_snapshot_info(writer.last_saved_info)
            if not controls.replacement_requests.empty() and self._replace_state(*controls.replacement_requests.get()):
                return
        writer.stop()
        if self._has_unsaved_changes or writer.failed_checkpoint or self._monitor.has_unsaved_history():
            checkpoint = self._create_checkpoint(self._state)
            writer.write_checkpoint(checkpoint)
            writer.apply_retention(checkpoint.snapshot.info)

    def _export_model(self, export_model: ModelExporter, future: Future[bytes]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(export_model(self._state))
            except UnavailableError as error:
                future.set_exception(error)

    # Records

    @property
    def _is_busy(self) -> bool:
        return bool(self._pending_records) or self._processor.has_pending_rows

    def _is_step_overdue(self) -> bool:
        idle_seconds = time.monotonic() - self._last_record_time
        return self._processor.updater.is_step_overdue(idle_seconds) and not self._count_unread_records()

    def _count_unread_records(self) -> int:
        return sum(compute_lag(self._state.log.offsets, self._lease.end_offsets).values())

    def _read_records(self) -> None:
        timeout = _IDLE_SECONDS if self._has_unpublished_changes else _POLL_SECONDS
        failed_checkpoint = self._checkpoint_writer.failed_checkpoint
        if self._dead_letters.is_full or (failed_checkpoint and failed_checkpoint.dead_letters):
            time.sleep(timeout)  # backpressure: only a checkpoint frees the memory of dead letters
        else:
            is_throttled = self._controls.cpu_throttle.yield_if_throttled()
            self._pending_records.extend(self._prefetcher.poll_records(timeout, is_throttled))
            self._controls.cpu_throttle.yield_if_throttled()
            self._controls.pause_reason = self._prefetcher.pause_reason
        if not self._pending_records:
            self._last_event_time = time.monotonic()

    def _try_processing(self) -> bool:
        """Process for one time slice. Return False after an unexpected exception, which leaves the state unusable."""
        processor = self._processor
        try:
            self._process_slice()
            output = processor.flush_output()
        except FatalError, LeaseLostError, OSError:
            raise
        except Exception as error:
            logger.exception("Processing a record failed unexpectedly; restarting from the last snapshot")
            self._controls.fault_tracker.record_fault(processor.last_record, processor.updater.rows_before_step, error)
            self._checkpoint_writer.stop()
            return False
        self._emit_output(output)
        self._last_record_time = time.monotonic()
        self._has_unpublished_changes = True
        self._has_unsaved_changes = True
        return True

    def _process_slice(self) -> None:
        processor = self._processor
        if not self._is_busy:  # the step is overdue
            processor.updater.finish_step()
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        while (now := time.monotonic()) < deadline:
            if processor.has_pending_rows:
                processor.release_rows()
            elif self._pending_records:
                record, message = self._pending_records.popleft()
                processor.process_record(record, message)
                if self._prefetcher.is_event_partition(record.partition_key):
                    self._last_event_time = now
            else:
                break

    def _predict_delayed_events(self) -> None:
        # An event's window aggregates depend on all earlier records, so it cannot be predicted ahead of them.
        can_predict_ahead = self._settings.is_publishing_predictions and self._state.model.join.aggregator is None
        if can_predict_ahead and time.monotonic() - self._last_event_time > _MAX_EVENT_WAIT_SECONDS:
            for record, events in self._prefetcher.peek_events(self._pending_records):
                self._processor.predict_ahead(record, events)
            self._emit_output(self._processor.flush_output())
            self._last_event_time = time.monotonic()

    def _emit_output(self, output: ProcessorOutput) -> None:
        for prediction in output.predictions:
            self._lease.publish_prediction(prediction.id.encode(), msgspec.json.encode(prediction))
        for record, rejected in output.rejections:
            self._monitor.record_rejection(rejected.code)
            self._dead_letters.add_record(record, rejected)
            self._has_unsaved_changes = True
        for report in output.reports:
            self._monitor.record_report(report)
        self._monitor.record_counts(output.counts)

    # Views

    def _update_view(self, has_work: bool) -> None:
        if not self._has_unpublished_changes:
            return
        lag = self._count_unread_records()
        start_time = time.monotonic()
        if not (has_work or lag) or start_time > self._next_view_time:
            is_behind = has_work and (lag > STEP_ROWS or self._is_busy)
            self._has_unpublished_changes = is_behind
            self._publish_view(is_behind)
            elapsed_seconds = time.monotonic() - start_time
            self._next_view_time = start_time + max(_VIEW_INTERVAL_SECONDS, elapsed_seconds / _MAX_VIEW_FRACTION)

    def _publish_view(self, is_behind: bool) -> None:
        view, output = self._processor.create_view(is_behind)
        self._emit_output(output)
        self._listener.publish_view(view)
        self._join_warnings.log_changes(view)

    # Snapshots

    def _is_snapshot_due(self) -> bool:
        writer = self._checkpoint_writer
        if writer.is_busy or not (self._has_unsaved_changes or writer.failed_checkpoint):
            return False
        has_interval_elapsed = time.monotonic() > max(self._next_snapshot_time, writer.next_write_time)
        return has_interval_elapsed or (self._dead_letters.is_full and not writer.failed_checkpoint)

    def _create_checkpoint(self, state: TrainerState, mark: SnapshotMark = "") -> Checkpoint:
        """Serialize `state` with all uncommitted dead letters, and schedule the next snapshot."""
        start_time = time.monotonic()
        failed_checkpoint = self._checkpoint_writer.failed_checkpoint
        uncommitted_dead_letters = failed_checkpoint.dead_letters if failed_checkpoint else []
        self._last_snapshot_id += 1
        state.history = self._monitor.serialize_history()
        state.label_health = state.model.join.report_health()
        snapshot = state.create_snapshot(self._last_snapshot_id, mark)
        self._has_unsaved_changes = False
        self._next_snapshot_time = start_time + max(
            self._settings.snapshot_seconds,
            len(snapshot.data) / self._settings.snapshot_bytes_per_second if self._settings.kafka else 0,
            (time.monotonic() - start_time) / _MAX_SNAPSHOT_FRACTION,
        )
        return Checkpoint(snapshot, uncommitted_dead_letters + self._dead_letters.take_all())

    # Rollback and promotion

    def _replace_state(self, request: ReplacementRequest, future: Future[SnapshotInfo]) -> bool:
        """Return whether a new state was saved. The lease then ends, and the next one resumes from that state."""
        if not future.set_running_or_notify_cancel():
            return False
        is_promotion = isinstance(request, Challenger)
        try:
            self._wait_for_writer()  # it may be about to delete the snapshots and records that the request needs
            try:
                replacement = self._build_replacement(request)
            except RejectedError as rejected:
                future.set_exception(rejected)
                return False
            snapshot_info = self._save_replacement(replacement, is_promotion)
        except Exception as error:
            action = "promotion" if is_promotion else "rollback"
            future.set_exception(UnavailableError(f"the {action} may not have been saved; check /snapshots: {error}"))
            raise
        if isinstance(request, Challenger):
            logger.warning("Promoted the challenger %s", request.name)
        elif isinstance(request, RollbackRequest):
            logger.warning("Rolled back to snapshot %d (%s)", request.snapshot, request.mode)
        else:
            logger.warning("Undid the promotion of the challenger %s", request.challenger)
        self._listener.publish_view(replacement.create_view())
        future.set_result(snapshot_info)
        return True

    def _build_replacement(self, request: ReplacementRequest) -> TrainerState:
        """Return the state that `request` asks for, without changing the current one."""
        current = self._state
        settings = self._settings
        if isinstance(request, UndoRequest):
            request = create_undo_rollback(current, request, self._snapshot_directory)
        if isinstance(request, Challenger):
            state = build_promoted_state(current, request, settings, self._snapshot_directory, self._lease)
        else:
            state = build_rollback_state(current, request, settings, self._snapshot_directory, self._lease)
        configure_model(state.model, settings)
        state.model.version = current.model.version + 1
        state.model.generation = current.model.generation + 1
        state.log = state.log.continue_publishing(current.log, self._processor.get_lookahead_records())
        return state

    def _save_replacement(self, replacement: TrainerState, is_promotion: bool) -> SnapshotInfo:
        """Save the current state, so that the change can be undone, and then `replacement`.

        That is saved twice, so that falling back from one damaged snapshot does not undo it.
        """
        writer = self._checkpoint_writer
        writer.stop()
        writer.write_checkpoint(
            self._create_checkpoint(self._state, "before promotion" if is_promotion else "before rollback")
        )
        if not is_promotion:
            self._monitor.record_rollback(replacement.history)
        writer.write_checkpoint(self._create_checkpoint(replacement))
        checkpoint = self._create_checkpoint(replacement, "after promotion" if is_promotion else "after rollback")
        writer.write_checkpoint(checkpoint)
        return checkpoint.snapshot.info
