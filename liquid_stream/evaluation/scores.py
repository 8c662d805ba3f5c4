"""Scores of predictions and of an accuracy matrix. Scores are fractions, not percentages, and NaN where undefined.

An accuracy matrix has shape (n_contexts, n_contexts). Entry [i, j] is the accuracy on the test rows of context j after
learning context i.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from liquid_stream.probability_scores import ProbabilityScores

CALIBRATION_BIN_COUNT = 15


class Score:
    """Accumulates classification scores, in memory that depends on the number of classes and not of rows.

    Attributes
    ----------
    true_counts, predicted_counts, correct_counts
        For each class, the number of rows that have it, that were predicted as it, and both.
    probability_scores
        The scores of the predicted probabilities.

    Examples
    --------
    >>> score = Score().update(["a", "a", "b", "b"], ["a", "a", "a", "b"], [0.9, 0.9, 0.6, 0.6])
    >>> score.accuracy, round(score.macro_f1, 3), round(score.calibration_error, 3)
    (0.75, 0.733, 0.1)
    """

    def __init__(self) -> None:
        self.true_counts: Counter[Hashable] = Counter()
        self.predicted_counts: Counter[Hashable] = Counter()
        self.correct_counts: Counter[Hashable] = Counter()
        self.probability_scores = ProbabilityScores()
        self._calibration_row_count = 0
        self._calibration_gaps = np.zeros(CALIBRATION_BIN_COUNT)

    def update(
        self,
        y: Iterable[Any],
        predictions: Iterable[Any],
        confidence: Any = None,
        labels: Any = (),
        probabilities: Any = None,
    ) -> Score:
        """Add a batch, and return self.

        Parameters
        ----------
        y
            The true labels.
        predictions
            The predicted labels. None counts as an error.
        confidence
            The probability of each prediction, with shape (n_rows,). Required for `calibration_error`.
        labels
            The class of each column of `probabilities`.
        probabilities
            Shape (n_rows, n_classes). Required for `probability_scores`.
        """
        y_true = _to_list(y)
        y_pred = _to_list(predictions)
        is_correct = [label == prediction for label, prediction in zip(y_true, y_pred, strict=True)]
        self.probability_scores.update(y_true, labels, probabilities)
        self.true_counts.update(y_true)
        self.predicted_counts.update(y_pred)
        self.correct_counts.update(label for label, correct in zip(y_true, is_correct, strict=True) if correct)
        if confidence is not None:
            confidence = np.asarray(confidence, float)
            bin_indices = np.clip((confidence * CALIBRATION_BIN_COUNT).astype(int), 0, CALIBRATION_BIN_COUNT - 1)
            gaps = np.asarray(is_correct, float) - confidence
            self._calibration_gaps += np.bincount(bin_indices, gaps, CALIBRATION_BIN_COUNT)
            self._calibration_row_count += len(is_correct)
        return self

    @property
    def rows(self) -> int:
        return self.true_counts.total()

    @property
    def accuracy(self) -> float:
        return self.correct_counts.total() / self.rows if self.rows else math.nan

    @property
    def recall(self) -> dict[Hashable, float]:
        return {label: self.correct_counts[label] / count for label, count in self.true_counts.items()}

    @property
    def macro_f1(self) -> float:
        """The mean F1 score of the classes that occurred or were predicted."""
        denominators = self.true_counts + self.predicted_counts
        return _compute_nan_mean(
            2 * self.correct_counts[label] / count for label, count in denominators.items() if label is not None
        )

    @property
    def calibration_error(self) -> float:
        """The expected calibration error: the mean gap between confidence and accuracy over 15 equal-width bins."""
        if not self._calibration_row_count:
            return math.nan
        return float(np.abs(self._calibration_gaps).sum() / self._calibration_row_count)


def final_accuracy(matrix: np.ndarray) -> float:
    """Return the mean accuracy over all contexts after the last one is learned."""
    return _compute_nan_mean(matrix[-1])


def forgetting(matrix: np.ndarray) -> float:
    """Return the mean drop from each earlier context's best accuracy since it was learned to its final accuracy.

    >>> forgetting(np.array([[1.0, 0.0], [0.75, 1.0]]))
    0.25
    """
    return _compute_nan_mean(np.fmax.reduce(matrix[j:-1, j]) - matrix[-1, j] for j in range(len(matrix) - 1))


def backward_transfer(matrix: np.ndarray) -> float:
    """Return the mean change in each earlier context's accuracy since it was learned. Forgetting makes it negative."""
    return _compute_nan_mean((matrix[-1] - matrix.diagonal())[:-1])


def forward_transfer(matrix: np.ndarray, untrained: float | np.ndarray = 0.0) -> float:
    """Return the mean accuracy on each context just before it is learned, minus that of an untrained model.

    `untrained` is a scalar or has shape (n_contexts,). It defaults to 0, because an untrained model has no classes.
    """
    return _compute_nan_mean(matrix.diagonal(1) - np.broadcast_to(untrained, len(matrix))[1:])


def _compute_nan_mean(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    defined_values = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined_values)) if defined_values else math.nan


def _to_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)
