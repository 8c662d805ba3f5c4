"""Choose the state from which to resume, and stop if resuming would lose or corrupt data."""

import logging
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from liquid_service.checkpoints.initial_state import create_initial_state
from liquid_service.checkpoints.log_position import clamp_offsets_to_log, describe_log_gap, find_recreated_topics
from liquid_service.checkpoints.model_factory import compute_file_digest, configure_model
from liquid_service.checkpoints.snapshot_directory import SnapshotDirectory
from liquid_service.errors import NEW_MODEL_HINT, FatalError
from liquid_service.log import LeaderLease
from liquid_service.monitoring import Monitor
from liquid_service.settings import Settings
from liquid_service.state.keyed_state import get_state_class
from liquid_service.state.trainer_state import TrainerState
from liquid_stream import EncoderError, SnapshotError

logger = logging.getLogger(__name__)


def load_first_valid_snapshot(
    snapshots: Iterable[bytes], settings: Settings, monitor: Monitor
) -> tuple[TrainerState, bytes] | None:
    """Return the state and the bytes of the first snapshot that loads, or None if none does."""
    for data in snapshots:
        try:
            state = get_state_class(settings).from_bytes(data, settings)
        except EncoderError as error:
            raise FatalError(f"{error}. {NEW_MODEL_HINT}") from None
        except SnapshotError as error:
            logger.error("Cannot load a snapshot; falling back to the previous one: %s", error)
            monitor.record_snapshot("damaged")
        else:
            monitor.record_snapshot("loaded")
            return state, data
    return None


def recover_state(
    settings: Settings, snapshot_directory: SnapshotDirectory, lease: LeaderLease, monitor: Monitor
) -> TrainerState:
    """Load the newest valid snapshot, preferring those in the log to those on disk, or create the initial state.

    Raise `FatalError` if data has been lost, unless `settings.accept_lost_data` is set.
    """
    log_snapshots = lease.take_snapshots()
    offset_ranges = lease.fetch_offset_ranges()
    snapshot_directory.blobs.unpin_blobs()
    loaded = load_first_valid_snapshot(chain(log_snapshots, snapshot_directory.iter_newest_first()), settings, monitor)
    problem = None
    if loaded and not _should_reinitialize(loaded[0], settings, lease):
        state, _ = loaded
        configure_model(state.model, settings)
        backlog_topics = _find_added_topics(state, settings)
    else:
        state = create_initial_state(settings, snapshot_directory.blobs, lease, offset_ranges)
        backlog_topics = set(settings.topic)
        if not loaded and (log_snapshots or snapshot_directory.list_ids()):
            problem = "no snapshot can be read. To use a file from model.save(), pass it as --start-from"
        elif not loaded and lease.was_trimmed():
            problem = "the snapshots are missing, and the embedded log no longer has the messages that they included"
    problem = problem or describe_log_gap(state.log, lease, offset_ranges)
    if not state.open_models(snapshot_directory.blobs):
        problem = "the models of some keys are missing or damaged"
    if not state.open_join(snapshot_directory.blobs):
        problem = "some of the window aggregates or of the rows that wait for labels are missing or damaged"
    if problem and not settings.accept_lost_data:
        raise FatalError(
            f"cannot resume: {problem}. If this is the wrong topic or state directory, correct the settings. "
            f"To continue with the remaining data, start once with --accept-lost-data. {NEW_MODEL_HINT}"
        )
    if problem:
        logger.warning("Continuing with the remaining data: %s", problem)
    clamp_offsets_to_log(state.log, lease, offset_ranges)
    if settings.label_field and not settings.publish_backlog:
        for key, retained in offset_ranges.items():
            if state.log.get_topic(key) in backlog_topics:
                state.log.publish_from[key] = retained.stop
    return state


def _find_added_topics(state: TrainerState, settings: Settings) -> set[str]:
    """Return the event topics that were not in the settings when the snapshot of `state` was written."""
    return set(settings.topic).difference(state.saved_input_settings.get("topic", settings.topic))


def _should_reinitialize(state: TrainerState, settings: Settings, lease: LeaderLease) -> bool:
    """Return whether to discard a state that has learned nothing, for a new starting point or a re-created topic.

    `start_from` and `start_at` are not new if the state began with them, so they can remain across restarts.
    """
    start_from = settings.start_from
    initial_digest = state.model.initial_model_digest
    is_empty = not (state.model.version or any(state.counts[name] for name in ("waiting", "labelled", "early")))
    if start_from and not _is_initial_model(start_from, initial_digest):
        if not is_empty:
            raise FatalError(f"the saved model did not start from {start_from}: omit --start-from. {NEW_MODEL_HINT}")
        return True
    if settings.start_at and settings.start_at != state.log.start_at:
        if not is_empty or (initial_digest and not start_from):
            raise FatalError(f"the saved model did not start at that position: omit --start-at. {NEW_MODEL_HINT}")
        return True
    return is_empty and not initial_digest and bool(find_recreated_topics(state.log, lease))


def _is_initial_model(path: Path, initial_digest: str) -> bool:
    """Return whether the state began from `path`. A deleted file is assumed to match if it began from any file."""
    return compute_file_digest(path) == initial_digest if path.exists() else bool(initial_digest)
