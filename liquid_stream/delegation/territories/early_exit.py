"""Early exit: skip the other learners for rows on which the mixture is confident, while that adds negligible loss."""

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array
from .stacking import LOSS_WINDOW_NATS

CONFIDENCE_THRESHOLD = 0.9995
"""The mixture is confident of a row if it gives one class at least this probability."""
MAX_RELATIVE_LOSS = 0.003
"""Early exit is disabled while `excess_loss` is above this fraction of `baseline_loss`."""


class EarlyExit(JitStruct):
    """Decides which rows the mixture predicts alone.

    Attributes
    ----------
    excess_loss : float
        The decayed sum of the log loss that early exits add.
    baseline_loss : float
        The decayed sum of the log loss of the base rates.
    """

    excess_loss = 0.0
    baseline_loss = 0.0

    @kernel
    def get_uncertain_mask(self, probabilities: Array, is_disabled: bool) -> Array:
        """Return a mask of the rows that need the other learners, which is all rows if `is_disabled`."""
        uncertain_mask = np.empty(len(probabilities), np.bool_)
        is_over_budget = self.excess_loss > MAX_RELATIVE_LOSS * self.baseline_loss
        for row in range(len(uncertain_mask)):
            uncertain_mask[row] = is_disabled or is_over_budget or not _is_confident(probabilities, row)
        return uncertain_mask

    @kernel
    def update_losses(
        self, mixture_probabilities: Array, blended_probabilities: Array, class_counts: Array, y: Array, w: Array
    ) -> None:
        """Add labelled rows to both losses. The probabilities have shape (n_rows, n_classes)."""
        total_count = 0.0
        for count in class_counts:
            total_count += count
        for row, label in enumerate(y):
            base_rate_loss = -w[row] * np.log((class_counts[label] + 1) / (total_count + 1))
            decay = np.exp(-base_rate_loss / LOSS_WINDOW_NATS)
            self.excess_loss *= decay
            self.baseline_loss = self.baseline_loss * decay + base_rate_loss
            if class_counts[label] and _is_confident(mixture_probabilities, row):
                likelihood_ratio = (blended_probabilities[row, label] + 1e-9) / mixture_probabilities[row, label]
                self.excess_loss = max(0.0, self.excess_loss + w[row] * np.log(likelihood_ratio))


@inline_kernel
def _is_confident(probabilities: Array, row: int) -> bool:
    is_confident = False
    for c in range(probabilities.shape[1]):
        is_confident |= probabilities[row, c] >= CONFIDENCE_THRESHOLD
    return is_confident
