"""Create the state of a service that starts for the first time, from `start_from` and `start_at`."""

import logging
from contextlib import suppress
from pathlib import Path

from liquid_service.checkpoints.model_factory import configure_model, create_initial_model
from liquid_service.checkpoints.snapshot_directory import load_file_aggregates, open_file_blobs
from liquid_service.checkpoints.start_position import apply_start_position
from liquid_service.errors import FatalError, UnavailableError
from liquid_service.log import LeaderLease
from liquid_service.log.blob_store import BlobStore
from liquid_service.settings import Settings
from liquid_service.state.aggregate_store import AggregateStore
from liquid_service.state.keyed_state import get_state_class
from liquid_service.state.log_state import LogState, is_same_topic
from liquid_service.state.model_export import read_exported_state
from liquid_service.state.trainer_state import TrainerState, parse_snapshot_metadata, read_snapshot_position
from liquid_stream import SnapshotError
from liquid_stream.snapshot import read_extra

logger = logging.getLogger(__name__)

_START_AT_HINT = "To use only its model, choose a position with --start-at"


def create_initial_state(
    settings: Settings, blobs: BlobStore, lease: LeaderLease, offset_ranges: dict[str, range]
) -> TrainerState:
    """Return a state whose models and label join are not yet open. The blobs that it needs are added to `blobs`."""
    state = get_state_class(settings).from_classifier(settings, *create_initial_model(settings))
    state.log = LogState(lease.topic, lease.log_id, topic_ids=dict(lease.topic_ids), start_at=settings.start_at)
    if path := settings.start_from:
        try:
            aggregates = load_file_aggregates(path)
            if not settings.start_at and (snapshot := _import_snapshot(path, blobs)):
                state = _resume_snapshot(snapshot, state, settings)
        except (OSError, SnapshotError) as error:
            raise FatalError(f"cannot start from {path}: {error}") from None
        if aggregates:
            state.model.aggregate_store = AggregateStore(aggregates)
    if settings.start_at:
        apply_start_position(state.log, settings, lease, offset_ranges)
    return state


def _import_snapshot(path: Path, blobs: BlobStore) -> bytes | None:
    """Return the snapshot in an exported model or a snapshot file, and copy its blobs. None for a plain model."""
    data = path.read_bytes()
    if "service" in read_extra(data):
        source_blobs = open_file_blobs(path)
        for digest in parse_snapshot_metadata(data).blob_digests:
            with suppress(UnavailableError):  # reported when the label join is opened
                blobs.add_blob(source_blobs.read_blob(digest))
        return data
    exported = read_exported_state(data)
    if exported is None:
        return None
    for blob in exported.blobs:
        blobs.add_blob(blob)
    return exported.snapshot


def _resume_snapshot(snapshot: bytes, initial: TrainerState, settings: Settings) -> TrainerState:
    """Return the state of `snapshot` at its position in the topics of `initial`, which has only the file's model."""
    position = read_snapshot_position(snapshot)
    _check_topic_ids(position, initial.log, settings)
    log = position.transfer_position(initial.log)
    if settings.key_field:
        if log.offsets:
            raise FatalError(
                f"cannot start from {settings.start_from}: it has learned part of the topic as one model, so a service "
                f"with key_field cannot resume at its offsets. {_START_AT_HINT}"
            )
        return initial
    state = TrainerState.from_bytes(snapshot, settings)
    state.begin_lineage(settings, log, initial.model.initial_model_digest)
    configure_model(state.model, settings)
    logger.info("Resuming %s at offsets %s", settings.start_from, log.offsets)
    return state


def _check_topic_ids(position: LogState, log: LogState, settings: Settings) -> None:
    """Refuse a topic that has only the name of the one in the file. It may hold the same events at other offsets."""
    saved_ids = position.all_topic_ids
    for topic in (*settings.topic, *settings.label_topic) if settings.kafka else ():
        if not is_same_topic(saved_ids.get(topic, ""), log.all_topic_ids.get(topic, "")):
            raise FatalError(
                f"cannot start from {settings.start_from}: its offsets are those of another topic named {topic}, "
                f"which was deleted or is on another cluster. {_START_AT_HINT}"
            )
