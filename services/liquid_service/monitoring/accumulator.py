"""Running totals over scored and predicted rows.

Recording only appends to buffers. They are aggregated every few hundred rows, and before every read.
"""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from liquid_service.monitoring.recent_rows import LabelPair, RecentRows, SavedRecentRows
from liquid_stream import PerformanceEstimator, Verdict
from liquid_stream.probability_scores import ProbabilityScores

MAX_CLASSES = 100
OTHER_CLASSES = "(other)"
NOVELTY_BUCKETS = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
_FLUSH_ROWS = 512


@lru_cache(maxsize=1024, typed=True)
def format_display_name(label: Hashable, max_length: int = 64) -> str:
    """Convert a label or a column name into a truncated string that is valid UTF-8."""
    return str(label)[:max_length].encode(errors="replace").decode()


def _get_counter_key(label: Hashable, counter: Counter[str]) -> str:
    """Return the key of a class or column in `counter`. A new one gets `OTHER_CLASSES` if the counter is full."""
    name = format_display_name(label)
    return name if name in counter or len(counter) < MAX_CLASSES else OTHER_CLASSES


class ClassCounts(NamedTuple):
    """The number of correct predictions and of rows for one true class."""

    correct_count: int
    row_count: int


@dataclass(frozen=True)
class MetricTotals:
    """A consistent copy of the totals of a `MetricAccumulator`. Counts are cumulative since the process started.

    Attributes
    ----------
    scored_counts, correct_counts
        The number of scored rows and of correct predictions, by true class.
    student_row_counts
        The number of rows that arrived while each voter was a student.
    expert_share_sums
        The sum of each voter's shares of all predictions.
    learned_row_count, predicted_row_count
        The number of learned rows and of predicted unlabelled rows.
    novelty_counts, novelty_sum
        The non-cumulative histogram of novelty over `NOVELTY_BUCKETS`, and the sum of its observations.
    recent_class_counts
        The counts by true label over the last `ACCURACY_WINDOW_ROWS` scored rows.
    missing_counts
        The number of missing values, by column.
    probability_scores
        The scores of the recent rows; see `ScoreWindow`.
    """

    scored_counts: dict[str, int]
    correct_counts: dict[str, int]
    student_row_counts: dict[int, float]
    expert_share_sums: dict[int, float]
    learned_row_count: int
    predicted_row_count: int
    novelty_counts: list[int]
    novelty_sum: float
    recent_class_counts: dict[Hashable, ClassCounts]
    missing_counts: dict[str, int]
    probability_scores: ProbabilityScores

    @property
    def accuracy(self) -> float | None:
        correct_count = sum(counts.correct_count for counts in self.recent_class_counts.values())
        return self._compute_recent_fraction(correct_count)

    @property
    def baseline_accuracy(self) -> float | None:
        """The accuracy of always predicting the majority class of the recent rows."""
        majority_count = max((counts.row_count for counts in self.recent_class_counts.values()), default=0)
        return self._compute_recent_fraction(majority_count)

    @property
    def accuracy_row_count(self) -> int:
        return sum(counts.row_count for counts in self.recent_class_counts.values())

    def _compute_recent_fraction(self, row_count: int) -> float | None:
        return row_count / self.accuracy_row_count if self.recent_class_counts else None


class MetricAccumulator:
    """Thread-safe totals in bounded memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending_label_pairs: list[LabelPair] = []
        self._pending_expert_shares: list[np.ndarray] = []
        self._pending_novelty: list[np.ndarray] = []
        self._pending_true_probabilities: list[np.ndarray] = []
        self._pending_row_count = 0
        self._recent_rows = RecentRows()
        self._estimator = PerformanceEstimator()
        self._scored_counts: Counter[str] = Counter()
        self._correct_counts: Counter[str] = Counter()
        self._missing_counts: Counter[str] = Counter()
        self._student_row_counts: Counter[int] = Counter()
        self._expert_share_sums: dict[int, float] = {}
        self._learned_row_count = 0
        self._predicted_row_count = 0
        self._novelty_counts = np.zeros(len(NOVELTY_BUCKETS), dtype=np.int64)
        self._novelty_sum = 0.0

    def record_scored_rows(
        self,
        y_true: Sequence[Hashable],
        y_pred: Sequence[Hashable],
        expert_shares: np.ndarray,
        students: Iterable[int] | None,
        true_probabilities: np.ndarray,
    ) -> None:
        """Record labelled rows.

        Parameters
        ----------
        y_true, y_pred : sequence of length n_rows
            The labels and the predictions.
        expert_shares : ndarray of shape (n_rows, n_voters)
            Each voter's share of each prediction.
        students : iterable of int or None
            The voters that learned the rows, or None if the rows were not learned.
        true_probabilities : ndarray of shape (n_rows,)
            The predicted probability of each row's true class, or NaN.
        """
        row_count = len(y_true)
        with self._lock:
            self._pending_label_pairs.extend(zip(y_true, y_pred, strict=True))
            self._pending_true_probabilities.append(true_probabilities)
            if students is not None:
                self._learned_row_count += row_count
                for voter in students:
                    self._student_row_counts[voter] += row_count
            self._add_expert_shares(expert_shares)

    def record_predictions(self, expert_shares: np.ndarray, novelty: np.ndarray) -> None:
        """Record unlabelled rows, from arrays of shape (n_rows, n_voters) and (n_rows,)."""
        with self._lock:
            self._predicted_row_count += len(expert_shares)
            self._pending_novelty.append(novelty)
            self._add_expert_shares(expert_shares)

    def record_missing_values(self, missing_counts: Mapping[Hashable, int]) -> None:
        with self._lock:
            for column, count in missing_counts.items():
                self._missing_counts[_get_counter_key(column, self._missing_counts)] += count

    def record_verdict(self, verdict: Verdict) -> None:
        """Add unlabelled rows to the estimated scores."""
        with self._lock:
            self._estimator.update(verdict)

    def compute_estimates(self, threshold: float | None, positive: Hashable | None) -> dict[str, Any]:
        with self._lock:
            return self._estimator.compute_scores(threshold, positive)

    def reset_estimates(self) -> None:
        with self._lock:
            self._estimator = PerformanceEstimator()

    def export_recent_rows(self) -> SavedRecentRows:
        with self._lock:
            self._flush_pending()
            return self._recent_rows.export_rows()

    def replace_recent_rows(self, recent_rows: RecentRows) -> None:
        """Discard the recent labelled rows, because the model that predicted them has been replaced."""
        with self._lock:
            self._flush_pending()
            self._recent_rows = recent_rows

    def get_totals(self) -> MetricTotals:
        recent_class_counts: dict[Hashable, ClassCounts] = {}
        with self._lock:
            self._flush_pending()
            recent_label_pairs = list(self._recent_rows.label_pairs)
            totals = MetricTotals(
                scored_counts=dict(self._scored_counts),
                correct_counts=dict(self._correct_counts),
                student_row_counts=dict(self._student_row_counts),
                expert_share_sums=dict(self._expert_share_sums),
                learned_row_count=self._learned_row_count,
                predicted_row_count=self._predicted_row_count,
                novelty_counts=self._novelty_counts.tolist(),
                novelty_sum=self._novelty_sum,
                recent_class_counts=recent_class_counts,  # filled below, outside the lock
                missing_counts=dict(self._missing_counts),
                probability_scores=self._recent_rows.score_window.get_total(),
            )
        for (label, prediction), count in Counter(recent_label_pairs).items():
            correct_count, row_count = recent_class_counts.get(label, (0, 0))
            if label == prediction:
                correct_count += count
            recent_class_counts[label] = ClassCounts(correct_count, row_count + count)
        return totals

    def _add_expert_shares(self, expert_shares: np.ndarray) -> None:
        self._pending_expert_shares.append(expert_shares)
        self._pending_row_count += len(expert_shares) or 1  # an empty batch also occupies the buffers
        if self._pending_row_count >= _FLUSH_ROWS:
            self._flush_pending()

    def _flush_pending(self) -> None:
        self._flush_label_pairs()
        self._flush_expert_shares()
        self._flush_novelty()
        self._pending_row_count = 0

    def _flush_label_pairs(self) -> None:
        if self._pending_label_pairs:
            self._recent_rows.add_rows(self._pending_label_pairs, np.concatenate(self._pending_true_probabilities))
        for (label, prediction), count in Counter(self._pending_label_pairs).items():
            key = _get_counter_key(label, self._scored_counts)
            self._scored_counts[key] += count
            # Adding zero creates the key, so that every scored class has a series.
            self._correct_counts[key] += count if label == prediction else 0
        self._pending_label_pairs = []
        self._pending_true_probabilities = []

    def _flush_expert_shares(self) -> None:
        # A replica can load a model with a different number of voters.
        for voter_count in {shares.shape[1] for shares in self._pending_expert_shares}:
            block = np.concatenate([shares for shares in self._pending_expert_shares if shares.shape[1] == voter_count])
            for voter, share_sum in enumerate(block.sum(axis=0, dtype=np.float64).tolist()):
                self._expert_share_sums[voter] = self._expert_share_sums.get(voter, 0.0) + share_sum
        self._pending_expert_shares = []

    def _flush_novelty(self) -> None:
        if not self._pending_novelty:
            return
        novelty = np.concatenate(self._pending_novelty)
        novelty = novelty[~np.isnan(novelty)]
        bucket_indices = np.searchsorted(NOVELTY_BUCKETS[:-1], novelty)
        self._novelty_counts += np.bincount(bucket_indices, minlength=len(NOVELTY_BUCKETS))
        self._novelty_sum += float(novelty.sum())
        self._pending_novelty = []
