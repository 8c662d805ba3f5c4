"""Streaming metrics of predicted probabilities, in memory that is independent of the number of rows."""

import math
from collections import Counter, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
from scipy.special import entr, expit, logit

from .decision import DecisionRule
from .numerics.arrays import Array

MIN_PROBABILITY = 1e-6
"""Probabilities are clipped to this minimum, so that one row cannot make the log loss infinite."""
BIN_COUNT = 2048
MAX_LOG_ODDS = 16.0
"""The histograms have BIN_COUNT equal bins of log-odds, from -MAX_LOG_ODDS to MAX_LOG_ODDS."""
CALIBRATION_EDGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97, 0.99)
IMBALANCE_THRESHOLD = 0.7
"""If one class has at least this fraction of the rows, the stream is imbalanced and accuracy is uninformative."""
BLOCK_ROWS = 512
"""A `ScoreWindow` drops its rows in blocks of at least this size."""
MIN_WINDOW_ROWS = 1000
MIN_MINORITY_ROWS = 100
MAX_WINDOW_ROWS = 100_000


class ProbabilityScores:
    """Accumulates probabilities that were predicted before the labels were seen. Instances can be merged with `+`.

    Attributes
    ----------
    class_counts : Counter
        The number of rows with each label.
    total_log_loss : float
    histograms : dict of label to ndarray of shape (BIN_COUNT,)
        Each class's rows, binned by the predicted log-odds of that class. Updated only with at most two classes.

    Examples
    --------
    >>> accumulator = ProbabilityScores().update([0, 0, 1], [0, 1], [[0.9, 0.1], [0.6, 0.4], [0.7, 0.3]])
    >>> scores = accumulator.compute_scores()
    >>> scores["roc_auc"], round(scores["log_loss"], 3), round(scores["base_log_loss"], 3)
    (0.5, 0.607, 0.637)
    """

    def __init__(self) -> None:
        self.class_counts: Counter[Hashable] = Counter()
        self.total_log_loss = 0.0
        self.histograms: dict[Hashable, Array] = {}

    def update(self, y: Sequence[Hashable], labels: Sequence[Hashable], probabilities: Any) -> ProbabilityScores:
        """Add `probabilities` of shape (len(y), len(labels)). An untrained model has no `labels`, and is skipped."""
        if len(labels):
            true_class_probabilities = get_true_class_probabilities(y, labels, np.asarray(probabilities, float))
            self.add_true_class_probabilities(y, true_class_probabilities)
        return self

    def add_true_class_probabilities(self, y: Sequence[Hashable], probabilities: Array) -> None:
        """Add rows with labels `y`, where `probabilities[i]` is the predicted probability of `y[i]`."""
        self.class_counts.update(y)
        self.total_log_loss -= float(np.log(np.maximum(probabilities, MIN_PROBABILITY)).sum())
        if len(self.class_counts) > 2:
            return
        bin_indices = find_bin_indices(probabilities)
        for label in self.class_counts:
            class_mask = np.array([row_label == label for row_label in y], bool)
            bin_counts = np.bincount(bin_indices[class_mask], minlength=BIN_COUNT)
            self.histograms[label] = self.histograms.get(label, 0) + bin_counts

    def __add__(self, other: ProbabilityScores) -> ProbabilityScores:
        merged = ProbabilityScores()
        merged.class_counts = self.class_counts + other.class_counts
        merged.total_log_loss = self.total_log_loss + other.total_log_loss
        merged.histograms = add_histograms(merged.class_counts, self.histograms, other.histograms)
        return merged

    def compute_scores(self, decision: DecisionRule | None = None, include_binary: bool = True) -> dict[str, Any]:
        """Return the metrics by name, omitting those that are undefined.

        `skill` is the relative reduction in log loss compared with the base rates.

        Parameters
        ----------
        decision
            Determines the positive class and the threshold of the binary metrics.
        include_binary
            If False, omit the binary metrics even if the accumulated rows have exactly two classes.
        """
        row_count = self.class_counts.total()
        if not row_count:
            return {}
        base_rates = np.array(list(self.class_counts.values())) / row_count
        log_loss = self.total_log_loss / row_count
        base_log_loss = float(entr(base_rates).sum())
        scores = {
            "log_loss": log_loss,
            "base_log_loss": base_log_loss,
            "imbalanced": bool(base_rates.max() >= IMBALANCE_THRESHOLD),
        }
        if base_log_loss:
            scores["skill"] = 1 - log_loss / base_log_loss
        if include_binary:
            scores |= compute_binary_scores(self.class_counts, self.histograms, decision or DecisionRule())
        return scores


class _Counts(Protocol):
    class_counts: Counter[Hashable]

    def __add__(self, other: Self, /) -> Self: ...


class ScoreWindow[Counts: _Counts]:
    """A sliding window over blocks of counts, such as `ProbabilityScores`. `empty_block` is a block with no rows.

    It keeps MIN_WINDOW_ROWS rows, and more until MIN_MINORITY_ROWS are outside the majority class or there are
    MAX_WINDOW_ROWS. It never modifies a block.
    """

    def __init__(self, empty_block: Counts) -> None:
        self._empty_block = empty_block
        self._blocks: deque[Counts] = deque()
        self._class_counts: Counter[Hashable] = Counter()
        self._cached_total: Counts | None = None

    def add_block(self, block: Counts) -> None:
        """Append `block`, and drop the oldest blocks that the window no longer needs."""
        blocks = self._blocks
        self._class_counts += block.class_counts
        self._cached_total = None
        if blocks and blocks[-1].class_counts.total() < BLOCK_ROWS:
            block = blocks.pop() + block
        blocks.append(block)
        while _is_window_full(later_counts := self._class_counts - blocks[0].class_counts):
            self._class_counts = later_counts
            blocks.popleft()

    def get_total(self) -> Counts:
        if self._cached_total is None:
            self._cached_total = sum(self._blocks, self._empty_block)
        return self._cached_total

    def merge_blocks(self, max_block_count: int) -> list[Counts]:
        """Return the window as at most `max_block_count` blocks of similar size, oldest first."""
        min_row_count = self._class_counts.total() / max_block_count
        merged_blocks: list[Counts] = []
        for block in self._blocks:
            if not merged_blocks or merged_blocks[-1].class_counts.total() > min_row_count:
                merged_blocks.append(self._empty_block)
            merged_blocks[-1] += block
        return merged_blocks


def _is_window_full(class_counts: Counter[Hashable]) -> bool:
    row_count = class_counts.total()
    if row_count < MIN_WINDOW_ROWS:
        return False
    return row_count >= MAX_WINDOW_ROWS or row_count - max(class_counts.values()) >= MIN_MINORITY_ROWS


def find_bin_indices(probabilities: Array) -> Array:
    """Return the histogram bin of each probability."""
    log_odds = logit(probabilities.clip(0, 1)).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    return np.asarray(((log_odds / MAX_LOG_ODDS + 1) * (BIN_COUNT / 2)).astype(int).clip(0, BIN_COUNT - 1))


def add_histograms(
    labels: Collection[Hashable], first: Mapping[Hashable, Array], second: Mapping[Hashable, Array]
) -> dict[Hashable, Array]:
    """Return the sum of the two histograms of each of `labels`, or none if there are more than two labels."""
    if len(labels) > 2:
        return {}
    return {label: np.add(first.get(label, 0), second.get(label, 0)) for label in labels}


def compute_binary_scores(
    class_counts: Counter[Hashable], histograms: Mapping[Hashable, Array], decision: DecisionRule
) -> dict[str, Any]:
    """Compute the binary metrics from the attributes of `ProbabilityScores`. Empty if there is no positive class."""
    labels = list(class_counts)
    positive_index = decision.find_positive_index(labels, list(class_counts.values()))
    if positive_index is None:
        return {}
    positive = labels[positive_index]
    threshold = 0.5 if decision.threshold is None else decision.threshold
    return {
        **_score_histograms(histograms[positive], histograms[labels[1 - positive_index]][::-1], threshold),
        "positive": positive,
        "base_rate": class_counts[positive] / class_counts.total(),
        "threshold": threshold,
    }


def select_scalar_scores(scores: dict[str, Any]) -> dict[str, Any]:
    """Return `scores` without the calibration curve and the NaN values."""
    return {
        name: value
        for name, value in scores.items()
        if name != "calibration" and not (isinstance(value, float) and math.isnan(value))
    }


def get_true_class_probabilities(y: Sequence[Hashable], labels: Sequence[Hashable], probabilities: Array) -> Array:
    """Return the predicted probability of each row's label in `y`, or 0 if that label is not in `labels`."""
    index_by_label = {label: index for index, label in enumerate(labels)}
    class_indices = np.array([index_by_label.get(label, -1) for label in y], np.int64)
    return np.where(class_indices >= 0, probabilities[np.arange(len(y)), class_indices], 0.0)


def _score_histograms(positive_counts: Array, negative_counts: Array, threshold: float) -> dict[str, Any]:
    """Compute binary metrics from two histograms of the positive class's log-odds. `pr_auc` is average precision."""
    bin_probabilities = expit(((np.arange(BIN_COUNT) + 0.5) / (BIN_COUNT / 2) - 1) * MAX_LOG_ODDS)
    row_counts = positive_counts + negative_counts
    positive_total = positive_counts.sum()

    # The counts with the threshold at each bin, and at `threshold`.
    true_positive_curve = positive_counts[::-1].cumsum()[::-1]
    predicted_positive_curve = row_counts[::-1].cumsum()[::-1]
    true_positives = positive_counts[bin_probabilities >= threshold].sum()
    predicted_positives = row_counts[bin_probabilities >= threshold].sum()

    concordant_pairs = negative_counts @ (true_positive_curve - positive_counts / 2)
    precision_curve = true_positive_curve / np.maximum(predicted_positive_curve, 1)
    return {
        "roc_auc": float(concordant_pairs / (positive_total * negative_counts.sum())),
        "pr_auc": float(positive_counts @ precision_curve / positive_total),
        "precision": float(true_positives / predicted_positives) if predicted_positives else math.nan,
        "positive_recall": float(true_positives / positive_total),
        "calibration": _compute_calibration_curve(bin_probabilities, row_counts, positive_counts),
    }


def _compute_calibration_curve(
    bin_probabilities: Array, row_counts: Array, positive_counts: Array
) -> list[dict[str, float]]:
    """Return one point for each non-empty interval of CALIBRATION_EDGES.

    `said` is the mean predicted probability of its `rows`, and `came` is the observed fraction of positives.
    """
    intervals = np.searchsorted(CALIBRATION_EDGES, bin_probabilities)
    interval_sums = (
        np.bincount(intervals, weights).tolist()
        for weights in (row_counts, row_counts * bin_probabilities, positive_counts)
    )
    return [
        {"rows": int(row_count), "said": probability_sum / row_count, "came": positive_count / row_count}
        for row_count, probability_sum, positive_count in zip(*interval_sums, strict=True)
        if row_count
    ]
