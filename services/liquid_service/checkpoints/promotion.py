"""Replace the champion's state with a challenger's, and find the snapshot that undoes it."""

from typing import NamedTuple

from liquid_service.checkpoints.log_position import clamp_offsets_to_log, describe_log_gap
from liquid_service.checkpoints.rollback import RollbackRequest
from liquid_service.checkpoints.snapshot_directory import SnapshotDirectory
from liquid_service.errors import RejectedError
from liquid_service.log import LeaderLease, compute_lag
from liquid_service.log.blob_store import BlobStore
from liquid_service.settings import Settings
from liquid_service.state.comparison import Comparison, compare_scores
from liquid_service.state.log_state import LogState
from liquid_service.state.trainer_state import (
    Promotion,
    TrainerState,
    parse_snapshot_metadata,
    read_snapshot_input_settings,
)
from liquid_stream import EncoderError, SnapshotError

MAX_LAG_RECORDS = 10_000
MAX_LAG_SECONDS = 300
"""A challenger that is behind by both limits is refused, since new events would wait while its lag is replayed."""


class ChampionBehindError(RejectedError):
    """The challenger has read records whose predictions the champion has yet to publish. A retry will succeed."""

    def __init__(self) -> None:
        super().__init__("the champion is behind the challenger in the log, and nothing changed", "unavailable")


class Challenger(NamedTuple):
    """The state of another model's snapshot, and a store with the blobs that it refers to."""

    name: str
    state: TrainerState
    blobs: BlobStore
    blob_digests: set[str]


def load_challenger(name: str, snapshot: bytes, blobs: BlobStore, settings: Settings) -> Challenger:
    """Raise `RejectedError` unless `snapshot` is of a model that reads the champion's input as the champion does."""
    try:
        saved_settings = read_snapshot_input_settings(snapshot)
        if not saved_settings:
            raise RejectedError(f"the challenger {name} runs an earlier release: upgrade it", "conflict")
        for setting, value in settings.input_settings.items():
            if saved_settings.get(setting) != value:
                raise RejectedError(
                    f"the setting {setting} is {saved_settings.get(setting)} for the challenger {name}, and {value} "
                    "for the champion. The two must read the same input",
                    "conflict",
                )
        state = TrainerState.from_bytes(snapshot, settings)
    except (SnapshotError, EncoderError) as error:
        raise RejectedError(f"the snapshot of the challenger {name} cannot be loaded: {error}", "conflict") from None
    return Challenger(name, state, blobs, parse_snapshot_metadata(snapshot).blob_digests)


def compare_states(champion: TrainerState, challenger: TrainerState, max_rows: int) -> Comparison:
    """Compare two states that no trainer uses. The challenger's scores take the champion's partition keys."""
    challenger.model.scores.translate_keys(challenger.log.translate_keys(champion.log))
    return compare_scores(champion.model.scores.list_scores(), challenger.model.scores.list_scores(), max_rows)


def build_promoted_state(
    current: TrainerState,
    challenger: Challenger,
    settings: Settings,
    snapshot_directory: SnapshotDirectory,
    lease: LeaderLease,
) -> TrainerState:
    """Return the challenger's state, positioned in the champion's log.

    Its model, label join and window aggregates include exactly the records before its own offsets, so learning resumes
    there. Raise `RejectedError` if it cannot replace `current`.
    """
    state = challenger.state
    log = state.log.transfer_position(current.log)
    _check_model(current, challenger)
    check_challenger_position(current.log, log, challenger.name, settings)
    offset_ranges = lease.fetch_offset_ranges()
    if log_gap := describe_log_gap(log, lease, offset_ranges):
        raise RejectedError(f"cannot resume at the offsets of the challenger {challenger.name}: {log_gap}", "conflict")
    clamp_offsets_to_log(log, lease, offset_ranges)

    model = state.model
    model.scores.translate_keys(state.log.translate_keys(current.log))
    model.initial_model_digest = current.model.initial_model_digest
    model.promotion = Promotion(challenger.name, current.model.generation, settings.columns)
    state.log = log
    state.settings = settings.omit_model_settings(settings.columns)
    for digest in challenger.blob_digests:
        snapshot_directory.blobs.add_blob(challenger.blobs.read_blob(digest))
    if not state.open_join(snapshot_directory.blobs):
        raise RejectedError("the challenger's waiting rows or window aggregates are damaged", "conflict")
    return state


def _check_model(current: TrainerState, challenger: Challenger) -> None:
    classifier = challenger.state.build_provisional_model()
    if len(classifier.labels) < 2:
        raise RejectedError(f"the challenger {challenger.name} has not yet learned two classes", "conflict")
    if classifier.settings.get("encoders") != current.model.classifier.settings.get("encoders"):
        raise RejectedError(
            f"the challenger {challenger.name} has other encoders, which the champion's replicas may lack. "
            "Export its model, and start a new service from that file",
            "conflict",
        )


def check_challenger_position(current: LogState, log: LogState, name: str, settings: Settings) -> None:
    """Raise `RejectedError` if resuming at `log` would lose records or predictions, or delay new predictions."""
    read_topics = set(map(log.get_topic, log.offsets))
    for key, offset in current.offsets.items():
        topic = current.get_topic(key)
        if offset and topic not in read_topics and topic in (current.topic, *settings.topic, *settings.label_topic):
            is_http_topic = settings.label_field and topic == current.topic
            hint = f"Start a challenger with --champion {settings.model_name}" if is_http_topic else "Restart it"
            raise RejectedError(
                f"the challenger {name} has not read the topic {topic}, whose records would be lost. {hint}", "conflict"
            )
    lag = sum(compute_lag(log.offsets, current.offsets).values())
    lag_seconds = current.watermark.time - log.watermark.time
    if lag > MAX_LAG_RECORDS and lag_seconds > MAX_LAG_SECONDS:
        raise RejectedError(
            f"the challenger {name} is {lag} records behind the champion. Let it catch up first", "conflict"
        )
    if settings.is_publishing_predictions and any(compute_lag(current.get_unpublished_offsets(), log.offsets).values()):
        raise ChampionBehindError


class UndoRequest(NamedTuple):
    """Restore the model that was replaced by `challenger`, the current one. A retry therefore undoes nothing more."""

    challenger: str


def create_undo_rollback(
    current: TrainerState, request: UndoRequest, snapshot_directory: SnapshotDirectory
) -> RollbackRequest:
    """Return the rollback to the newest snapshot of the replaced model. That model then learns what it has missed."""
    promotion = current.model.promotion
    if promotion is None or promotion.challenger != request.challenger:
        origin = f"is the challenger {promotion.challenger}" if promotion else "was not promoted"
        raise RejectedError(
            f"there is nothing to undo for {request.challenger}: the current model {origin}", "conflict"
        )
    snapshots = snapshot_directory.list_snapshots()
    snapshot_ids = [snapshot.id for snapshot in snapshots if snapshot.generation == promotion.replaced_generation]
    if not snapshot_ids:
        raise RejectedError(
            f"this trainer has no snapshot of the model that {promotion.challenger} replaced: it is older than "
            "history_hours, or only in another trainer's state directory",
            "conflict",
        )
    return RollbackRequest(snapshot_ids[-1], "relearn")
