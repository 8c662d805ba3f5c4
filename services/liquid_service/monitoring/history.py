"""The time series of the live page. It is stored in the snapshots, so it belongs to a model rather than a process."""

import threading
import uuid
from collections import deque
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from liquid_service.monitoring.accumulator import MetricTotals
from liquid_service.monitoring.recent_rows import SavedRecentRows

if TYPE_CHECKING:
    from liquid_stream import Drift

MAX_POINTS = 360
MIN_INTERVAL_SECONDS = 0.25
MAX_INTERVAL_SECONDS = 16.0
MAX_DRIFTS = 100
MAX_EVENTS = 100
RATE_WINDOW_SECONDS = 5
_MAX_RECENT_SAMPLES = 100
_STUDENT_KEY_PREFIX = "s"
_EXPERT_KEY_PREFIX = "e"

LifecycleEvent = Literal["restart", "failover", "rollback"]


class _HistoryPoint(msgspec.Struct, array_like=True):
    """The counter increments between the Unix times `start` and `time`, and the recent scores at `time`."""

    start: float
    time: float
    counts: dict[str, float]
    accuracy: float | None = None
    baseline: float | None = None
    skill: float | None = None
    estimated_accuracy: float | None = None

    def merge_with(self, next_point: _HistoryPoint) -> _HistoryPoint:
        names = self.counts | next_point.counts
        counts = {name: self.counts.get(name, 0) + next_point.counts.get(name, 0) for name in names}
        return msgspec.structs.replace(next_point, start=self.start, counts=counts)


class _HistoryState(msgspec.Struct):
    """The part of a `MetricHistory` that is stored in a snapshot."""

    writer_id: str = ""
    interval_seconds: float = MIN_INTERVAL_SECONDS
    points: list[_HistoryPoint] = []
    drifts: list[dict[str, Any]] = []
    events: list[tuple[float, LifecycleEvent]] = []
    recent_scores: dict[str, Any] = {}
    recent_rows: SavedRecentRows = msgspec.field(default_factory=SavedRecentRows)


def _flatten_totals(totals: MetricTotals) -> dict[str, float]:
    """Return the cumulative counters under their keys in `_HistoryPoint.counts`, which are a stored format."""
    return {
        "scored": sum(totals.scored_counts.values()),
        "learned": totals.learned_row_count,
        "predicted": totals.predicted_row_count,
        "novelty": totals.novelty_sum,
        "rated": sum(totals.novelty_counts),  # the rows that have a novelty
        **{f"{_STUDENT_KEY_PREFIX}{voter}": row_count for voter, row_count in totals.student_row_counts.items()},
        **{f"{_EXPERT_KEY_PREFIX}{voter}": share_sum for voter, share_sum in totals.expert_share_sums.items()},
    }


class MetricHistory:
    """A bounded time series, with the drifts and lifecycle events of the same period.

    Idle time adds no points, so the last activity remains visible. When the series is full, adjacent points are merged
    and the interval doubles. At `MAX_INTERVAL_SECONDS` the oldest point is dropped instead. A follower displays its
    trainer's history and does not extend it.

    Attributes
    ----------
    has_unsaved_points
        Whether the series has been extended since it was last serialized or loaded.
    """

    def __init__(self, time: float, totals: MetricTotals) -> None:
        self.has_unsaved_points = False
        self._lock = threading.Lock()
        self._writer_id = uuid.uuid4().hex
        self._state = _HistoryState(self._writer_id)
        self._is_following = False
        self._last_sample_time = time
        self._last_counts = _flatten_totals(totals)
        self._pending_drift_count = 0
        self._recent_samples: deque[_HistoryPoint] = deque(maxlen=_MAX_RECENT_SAMPLES)

    @property
    def recent_scores(self) -> dict[str, Any]:
        """The scores at the last point."""
        return self._state.recent_scores

    def add_sample(
        self, time: float, totals: MetricTotals, recent_scores: dict[str, Any], estimated_accuracy: float | None = None
    ) -> None:
        """Record the increase in `totals` since the previous sample."""
        with self._lock:
            counts = _flatten_totals(totals)
            differences = {name: count - self._last_counts.get(name, 0) for name, count in counts.items()}
            point = _HistoryPoint(
                start=self._last_sample_time,
                time=time,
                counts={name: difference for name, difference in differences.items() if difference > 0},
                accuracy=recent_scores.get("accuracy"),
                baseline=recent_scores.get("baseline"),
                skill=recent_scores.get("skill"),
                estimated_accuracy=estimated_accuracy,
            )
            self._last_sample_time = time
            self._last_counts = counts
            if not point.counts:
                return
            self._recent_samples.append(point)
            if self._is_following:
                return
            point.counts["drifts"] = self._pending_drift_count
            self._pending_drift_count = 0
            self._state.recent_scores = recent_scores
            self._append_point(point)
            self.has_unsaved_points = True

    def _append_point(self, point: _HistoryPoint) -> None:
        state = self._state
        points = state.points
        if self._can_extend_last_point():
            point = points.pop().merge_with(point)
        elif len(points) >= MAX_POINTS and state.interval_seconds < MAX_INTERVAL_SECONDS:
            points = [first.merge_with(second) for first, second in zip(points[::2], points[1::2], strict=True)]
            state.interval_seconds *= 2
        state.points = [*points, point][-MAX_POINTS:]

    def _can_extend_last_point(self) -> bool:
        """Return whether the last point is shorter than the interval and no lifecycle event follows it."""
        state = self._state
        if not state.points:
            return False
        last_point = state.points[-1]
        if state.events:
            last_event_time, _ = state.events[-1]
            if last_event_time >= last_point.time:
                return False
        return last_point.time - last_point.start < state.interval_seconds

    def add_drift(self, time: float, drift: Drift) -> None:
        with self._lock:
            self._state.drifts = [*self._state.drifts, {"time": time, **drift._asdict()}][-MAX_DRIFTS:]
            self._pending_drift_count += 1

    def to_bytes(self, recent_rows: SavedRecentRows) -> bytes:
        with self._lock:
            self.has_unsaved_points = False
            return msgspec.json.encode(msgspec.structs.replace(self._state, recent_rows=recent_rows))

    def load_as_follower(self, serialized_history: bytes) -> None:
        with self._lock:
            self._state = msgspec.json.decode(serialized_history, type=_HistoryState)
            self._is_following = True
            self.has_unsaved_points = False

    def load_as_trainer(
        self, serialized_history: bytes, time: float, event: LifecycleEvent | None = None
    ) -> SavedRecentRows:
        """Continue a snapshot's history, record `event` at `time`, and return the rows of the snapshot's scores.

        Without an `event`, a history that another process wrote is marked with a failover or a restart.
        """
        state = msgspec.json.decode(serialized_history, type=_HistoryState)
        with self._lock:
            if event is None and state.points and state.writer_id != self._writer_id:
                event = "failover" if self._is_following else "restart"
            if event:
                state.events = [*state.events, (time, event)][-MAX_EVENTS:]
            state.writer_id = self._writer_id
            self._state = state
            self._is_following = False
            self.has_unsaved_points = False
        return state.recent_rows

    def compute_rate(self, counter_name: str, now: float) -> float | None:
        """Compute this process's rows per second, between its first and last sample in `RATE_WINDOW_SECONDS`.

        Return 0 if there is no such sample, and None if the samples span too short a time to estimate a rate.
        """
        with self._lock:
            samples = [
                sample
                for sample in self._recent_samples
                if now - sample.time < RATE_WINDOW_SECONDS and counter_name in sample.counts
            ]
        if not samples:
            return 0
        elapsed_seconds = samples[-1].time - samples[0].time
        if elapsed_seconds < MIN_INTERVAL_SECONDS / 2:
            return None
        return sum(sample.counts[counter_name] for sample in samples[1:]) / elapsed_seconds

    def to_dict(self, voter_count: int) -> dict[str, Any]:
        """Return the points, drifts and events for /live.json, oldest first."""
        with self._lock:
            points = list(self._state.points)
            drifts = self._state.drifts
            events = self._state.events
        return {
            "points": [_serialize_point(point, voter_count) for point in points],
            "drifts": drifts,
            "events": [{"time": time, "kind": event} for time, event in events],
        }


def _serialize_point(point: _HistoryPoint, voter_count: int) -> dict[str, Any]:
    counts = point.counts

    def compute_shares(key_prefix: str, row_count: float) -> list[float]:
        return [round(counts.get(f"{key_prefix}{voter}", 0) / max(row_count, 1), 3) for voter in range(voter_count)]

    scored_count = counts.get("scored", 0)
    predicted_count = counts.get("predicted", 0)
    novelty_count = counts.get("rated", 0)
    return {
        "start": point.start,
        "time": point.time,
        "accuracy": point.accuracy,
        "baseline": point.baseline,
        "skill": point.skill,
        "estimate": point.estimated_accuracy if predicted_count else None,
        "scored": scored_count,
        "predicted": predicted_count,
        "drifts": counts.get("drifts", 0),
        "novelty": counts.get("novelty", 0) / novelty_count if novelty_count else None,
        "students": compute_shares(_STUDENT_KEY_PREFIX, counts.get("learned", 0)),
        "experts": compute_shares(_EXPERT_KEY_PREFIX, scored_count + predicted_count),
    }
