"""Estimates of a model's scores on rows that have no label yet."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from .decision import DecisionRule
from .numerics.arrays import Array
from .probability_scores import (
    BIN_COUNT,
    BLOCK_ROWS,
    ScoreWindow,
    add_histograms,
    compute_binary_scores,
    find_bin_indices,
    get_true_class_probabilities,
    select_scalar_scores,
)
from .verdict import Verdict

MIN_BINARY_SCORE_ROWS = 64
"""A ratio of expected counts is biased in a small window: the ROC AUC of one row is always 0.5."""


class PerformanceEstimator:
    """Estimates the accuracy, precision, recall and ROC AUC of recent predictions from their probabilities alone.

    A row with a calibrated probability p of a class counts as p rows of that class, which gives an expected confusion
    matrix and ROC curve. The estimates follow covariate shift. They cannot detect concept drift, where the labels
    change for the same inputs, and they are too high wherever the model is overconfident.

    The window has about 1,000 rows. It grows, up to 100,000, until 100 rows outside the majority class are expected.
    An instance is not thread-safe.

    Examples
    --------
    >>> import numpy as np
    >>> from liquid_stream import LiquidClassifier
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(6000, 2))
    >>> y = X.sum(1) + rng.logistic(size=6000) > 0
    >>> model = LiquidClassifier(seed=0)
    >>> model.learn_many(X[:4000], y[:4000])
    >>> estimator = PerformanceEstimator()
    >>> estimator.update(model.explain_many(X[4000:]))
    >>> scores = estimator.compute_scores()
    >>> scores["rows"], round(scores["accuracy"], 1)
    (2000, 0.7)

    References
    ----------
    Kivimäki and others (2025). Confidence-based estimators for predictive performance in model monitoring.
    """

    def __init__(self) -> None:
        self._window = ScoreWindow(_ExpectedCounts())
        self._pending_verdicts: list[Verdict] = []
        self._pending_row_count = 0

    def update(self, verdict: Verdict) -> None:
        """Add the result of `explain_many`. It is skipped if the model has fewer than two classes."""
        if len(verdict.labels) < 2 or not verdict.predictions:
            return
        self._pending_verdicts.append(verdict)
        self._pending_row_count += len(verdict.predictions)
        if self._pending_row_count >= BLOCK_ROWS:
            self._flush_pending()

    def compute_scores(self, threshold: float | None = None, positive: Hashable | None = None) -> dict[str, Any]:
        """Return the estimates by name, and under "rows" the size of the window. Undefined ones are omitted.

        `accuracy` counts an abstention as an error. With two classes and 64 rows there are also `precision`,
        `positive_recall`, `roc_auc` and `pr_auc`. `threshold` and `positive` are those of `LiquidClassifier`.
        """
        self._flush_pending()
        counts = self._window.get_total()
        if not counts.row_count:
            return {"rows": 0}
        scores: dict[str, Any] = {"rows": counts.row_count, "accuracy": counts.correct_count / counts.row_count}
        if counts.row_count >= MIN_BINARY_SCORE_ROWS:
            decision_rule = DecisionRule(threshold, positive=positive)
            scores |= compute_binary_scores(counts.class_counts, counts.histograms, decision_rule)
        return select_scalar_scores(scores)

    def _flush_pending(self) -> None:
        verdicts_by_labels = defaultdict(list)
        for verdict in self._pending_verdicts:
            verdicts_by_labels[verdict.labels].append(verdict)
        self._pending_verdicts = []
        self._pending_row_count = 0
        for labels, verdicts in verdicts_by_labels.items():
            probabilities = np.concatenate([verdict.probabilities for verdict in verdicts], dtype=float)
            predictions = [prediction for verdict in verdicts for prediction in verdict.predictions]
            self._window.add_block(_ExpectedCounts.from_predictions(labels, probabilities, predictions))


class _ExpectedCounts:
    """The expectations of the counts of `ProbabilityScores`, and of the number of correct predictions."""

    def __init__(self) -> None:
        self.row_count = 0
        self.correct_count = 0.0
        self.class_counts: Counter[Hashable] = Counter()
        self.histograms: dict[Hashable, Array] = {}

    @classmethod
    def from_predictions(
        cls, labels: tuple[Hashable, ...], probabilities: Array, predictions: list[Hashable]
    ) -> _ExpectedCounts:
        """Count `probabilities` of shape (len(predictions), len(labels))."""
        counts = cls()
        counts.row_count = len(predictions)
        counts.correct_count = float(get_true_class_probabilities(predictions, labels, probabilities).sum())
        counts.class_counts = +Counter(dict(zip(labels, probabilities.sum(0).tolist(), strict=True)))
        if len(counts.class_counts) <= 2:
            for label in counts.class_counts:
                weights = probabilities[:, labels.index(label)]
                counts.histograms[label] = np.bincount(find_bin_indices(weights), weights, BIN_COUNT)
        return counts

    def __add__(self, other: _ExpectedCounts) -> _ExpectedCounts:
        merged = _ExpectedCounts()
        merged.row_count = self.row_count + other.row_count
        merged.correct_count = self.correct_count + other.correct_count
        merged.class_counts = self.class_counts + other.class_counts
        merged.histograms = add_histograms(merged.class_counts, self.histograms, other.histograms)
        return merged
