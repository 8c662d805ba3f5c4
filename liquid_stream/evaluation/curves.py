"""A model's scores along the stream."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

MIN_MINORITY_ROWS_PER_POINT = 200
MAX_SMOOTHING_FRACTION = 1 / 3
"""The longest moving average, as a fraction of the stream."""


@dataclass
class CurveWindow:
    """Totals over the consecutive batches that form one point of the curves.

    Attributes
    ----------
    scored_class_counts
        The classes of the rows in `log_loss_sum`. An untrained model's rows are not among them.
    student_row_counts
        For each voter, the number of rows for which it was a student.
    """

    row_count: int = 0
    correct_count: int = 0
    log_loss_sum: float = 0.0
    scored_class_counts: Counter[Hashable] = field(default_factory=Counter)
    student_row_counts: Counter[int] = field(default_factory=Counter)

    @property
    def accuracy(self) -> float:
        return self.correct_count / self.row_count

    @property
    def log_loss(self) -> float:
        row_count = self.scored_class_counts.total()
        return self.log_loss_sum / row_count if row_count else math.nan


def compute_relative_log_losses(windows: Sequence[CurveWindow], class_counts: Counter[Hashable]) -> list[float]:
    """Return the log loss around each window, divided by that of the base rates in `class_counts` on the same rows.

    With a rare class, a window's log loss mostly reflects how many of its rows the window has. The ratio cancels that,
    and a centred moving average gives each point about `MIN_MINORITY_ROWS_PER_POINT` rows outside the largest class.
    """
    total_count = class_counts.total()
    minority_count = total_count - max(class_counts.values(), default=0)
    if not minority_count:
        return [math.nan] * len(windows)
    base_losses = {label: math.log(total_count / count) for label, count in class_counts.items()}
    base_loss_sums = [
        sum(count * base_losses[label] for label, count in window.scored_class_counts.items()) for window in windows
    ]
    smoothing_fraction = min(MIN_MINORITY_ROWS_PER_POINT / minority_count, MAX_SMOOTHING_FRACTION)
    kernel = np.ones(2 * int(smoothing_fraction * len(windows) / 2) + 1)
    numerators = np.convolve([window.log_loss_sum for window in windows], kernel, "same").tolist()
    denominators = np.convolve(base_loss_sums, kernel, "same").tolist()
    return [
        loss / base_loss if base_loss else math.nan for loss, base_loss in zip(numerators, denominators, strict=True)
    ]
