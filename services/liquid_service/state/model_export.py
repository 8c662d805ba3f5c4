"""The file of GET /model: a model for the library, and the state from which another service resumes.

The state is a snapshot with the blobs of its label join. It omits the window aggregates, which the file already has in
the form that `WindowAggregates.load` reads.
"""

from typing import NamedTuple

import numpy as np

from liquid_service.state.trainer_state import TrainerState
from liquid_stream.snapshot import pack_snapshot, unpack_snapshot

_STATE_KEY = "service_state"


class ExportedState(NamedTuple):
    snapshot: bytes
    blobs: list[bytes]


def export_model_with_state(state: TrainerState) -> bytes:
    """Return `state.export_model()` with the state added. The label join must be open."""
    snapshot = state.create_snapshot(0, include_aggregates=False)
    blobs = map(state.model.join.blobs.read_blob, sorted(snapshot.blob_digests))
    parts = [np.frombuffer(data, np.uint8) for data in (snapshot.data, *blobs)]
    return pack_snapshot(unpack_snapshot(state.export_model()) | {_STATE_KEY: parts}, {})


def read_exported_state(data: bytes) -> ExportedState | None:
    """Return the state in a result of `export_model_with_state`, or None for any other model file."""
    parts = unpack_snapshot(data).get(_STATE_KEY)
    if parts is None:
        return None
    snapshot, *blobs = (part.tobytes() for part in parts)
    return ExportedState(snapshot, blobs)
