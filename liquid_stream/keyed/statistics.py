"""Summary statistics of one key."""

import dataclasses

import numpy as np

from ..numerics.arrays import Array

SCORE_WINDOW_ROWS = 200
"""The time constant of the recent accuracy and log loss."""
MIN_SCORED_PROBABILITY = 1e-6
"""It bounds the log loss of a row, such as the first one of a class."""


@dataclasses.dataclass(frozen=True)
class KeyStatistics:
    """The state of one key's model. Reading it never loads the model.

    Attributes
    ----------
    rows_learned, class_count, drift_count : int
    last_drift_row : int or None
        The key's row count at its latest drift.
    accuracy, log_loss : float or None
        Exponentially weighted means over about the last 200 rows, each predicted before it was learned. They are None
        until the key's second batch. An abstention counts as an error.
    delegation_weights : dict
        The weights of `"shared"`, `"translated"` and `"own"` in the key's predictions, which sum to 1.
    """

    rows_learned: int
    class_count: int
    drift_count: int
    last_drift_row: int | None
    accuracy: float | None
    log_loss: float | None
    delegation_weights: dict[str, float]


@dataclasses.dataclass
class RecentScores:
    """Exponentially decayed sums over a key's predictions."""

    row_count: float = 0.0
    correct_count: float = 0.0
    total_log_loss: float = 0.0

    def add_rows(self, is_correct: Array, true_class_probabilities: Array) -> None:
        """Add rows in the order of the stream. Both arrays have shape (n_rows,)."""
        decay = 1 - 1 / SCORE_WINDOW_ROWS
        row_weights = decay ** np.arange(len(is_correct))[::-1]
        losses = -np.log(np.maximum(true_class_probabilities, MIN_SCORED_PROBABILITY))
        batch_decay = decay ** len(is_correct)
        self.row_count = batch_decay * self.row_count + float(row_weights.sum())
        self.correct_count = batch_decay * self.correct_count + float((row_weights * is_correct).sum())
        self.total_log_loss = batch_decay * self.total_log_loss + float((row_weights * losses).sum())

    @property
    def accuracy(self) -> float | None:
        return self.correct_count / self.row_count if self.row_count else None

    @property
    def log_loss(self) -> float | None:
        return self.total_log_loss / self.row_count if self.row_count else None
