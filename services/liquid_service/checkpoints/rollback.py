"""Roll back to the model of an earlier snapshot."""

from dataclasses import replace
from typing import Literal

import msgspec

from liquid_service.checkpoints.log_position import clamp_offsets_to_log, describe_log_gap
from liquid_service.checkpoints.snapshot_directory import SnapshotDirectory
from liquid_service.errors import RejectedError
from liquid_service.log import LeaderLease
from liquid_service.settings import Settings
from liquid_service.state.trainer_state import DELETED_KEY_COUNT, UNJOINED_LABEL_COUNT, TrainerState
from liquid_stream import SnapshotError

_LABEL_OUTCOMES = (
    "joined",
    "prelabelled",
    "released",
    "defaulted",
    "corrected",
    "early",
    "unknown",
    UNJOINED_LABEL_COUNT,
)
"""If any of these counts differs between two states, labels were applied in between."""


class RollbackRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Restore the model of `snapshot`, then skip or relearn the messages after it.

    With `until`, only the messages up to that later snapshot are skipped, and the rest are relearned.
    """

    snapshot: int
    mode: Literal["skip", "relearn"]
    until: int | None = None


def build_rollback_state(
    current: TrainerState,
    request: RollbackRequest,
    settings: Settings,
    snapshot_directory: SnapshotDirectory,
    lease: LeaderLease,
) -> TrainerState:
    """Combine the model of `request.snapshot` with the offsets and idempotency keys at which learning resumes.

    Raise `RejectedError` if the request is invalid, or if the data that it needs no longer exists.
    """

    def load_state(field_name: str, snapshot_id: int) -> TrainerState:
        if snapshot_id not in snapshot_directory.list_ids():
            raise RejectedError(
                f'"{field_name}": there is no snapshot {snapshot_id}; list them with GET /snapshots', "not_found"
            )
        try:
            return type(current).from_bytes(snapshot_directory.read_snapshot(snapshot_id), settings)
        except SnapshotError as error:
            raise RejectedError(f'"{field_name}": snapshot {snapshot_id} is damaged: {error}', "conflict") from None

    if request.until is not None and (request.mode != "skip" or request.until <= request.snapshot):
        raise RejectedError('"until" requires the mode "skip", and must be later than "snapshot"')
    target = load_state("snapshot", request.snapshot)
    if target.counts[DELETED_KEY_COUNT] != current.counts[DELETED_KEY_COUNT]:
        raise RejectedError(
            f"snapshot {request.snapshot} still holds a deleted key: retry after the next snapshot", "conflict"
        )
    if request.mode == "relearn":
        resume_point = target
    elif request.until is None:
        resume_point = current
    else:
        resume_point = load_state("until", request.until)
    if resume_point.has_only_models:
        raise RejectedError('cannot relearn from before the deletion of a key: use the mode "skip"', "conflict")
    log = resume_point.log
    offset_ranges = lease.fetch_offset_ranges()
    if log_gap := describe_log_gap(log, lease, offset_ranges):
        raise RejectedError(f"cannot relearn from that snapshot: {log_gap}", "conflict")

    join_source = resume_point
    has_skipped_labels = any(resume_point.counts[name] != target.counts[name] for name in _LABEL_OUTCOMES)
    is_same_join = resume_point.model.promotion == target.model.promotion  # a promotion replaces the join
    if (has_skipped_labels or not is_same_join) and log.log_id == target.log.log_id and not target.has_only_models:
        # Rows whose label is skipped must wait for a new one, so the skipped records are replayed for their rows only.
        join_source = target
        skip_until = {key: max(offset, log.skip_until.get(key, 0)) for key, offset in log.offsets.items()}
        log = msgspec.structs.replace(target.log, skip_until=skip_until, topic_ids=log.topic_ids)
        clamp_offsets_to_log(log, lease, offset_ranges)
    if join_source is not current and not join_source.open_join(snapshot_directory.blobs):
        raise RejectedError("that snapshot's waiting rows or window aggregates are missing or damaged", "conflict")
    if not target.open_models(snapshot_directory.blobs):
        raise RejectedError("the models of some keys in that snapshot are missing or damaged", "conflict")

    model = replace(target.model, pending_release=join_source.model.pending_release)
    model.adopt_join(join_source.model)
    if model.pending_release and join_source is not resume_point:
        model.pending_release.is_skipped = True
    return replace(resume_point, settings=target.settings, model=model, log=log, history=target.history)
