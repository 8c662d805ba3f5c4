"""The record of a model's drifts."""

from collections.abc import Sequence
from typing import Any

from ..delegation import Drift
from ..explanations.context_tracker import MAX_DRIFT_HISTORY
from ..state import Stateful


class DriftLog(Stateful):
    """The latest drifts, and the totals.

    Attributes
    ----------
    drift_detected
        Whether the last call that received labels found a drift.
    drifts
        The last `MAX_DRIFT_HISTORY` drifts, oldest first.
    counts
        The number of drifts of each kind. It is replaced, never modified, so a caller can keep it.
    """

    _saved_attributes = ("drift_detected", "drifts", "counts")

    def __init__(self) -> None:
        self.drift_detected = False
        self.drifts: tuple[Drift, ...] = ()
        self.counts = {"new": 0, "recalled": 0}

    def add_drifts(self, drifts: Sequence[Drift]) -> None:
        self.drift_detected = True
        self.drifts = (*self.drifts, *drifts)[-MAX_DRIFT_HISTORY:]
        self.counts = {kind: count + sum(drift.kind == kind for drift in drifts) for kind, count in self.counts.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.drifts = tuple(Drift(*fields) for fields in state["drifts"])
