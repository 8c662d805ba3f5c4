"""The persistent classifier (Žliobaitė and others, 2015), for streams whose labels are autocorrelated."""

from typing import ClassVar

import numpy as np

from .._jit.dispatcher import kernel
from ..numerics.arrays import Array, pad_array
from .base import Learner, LearnerInputs

WINDOW_ROWS = (1.0, 12.0)
"""The time constant of each score channel."""
FREQUENCY_OFFSET = 0.02
"""This is added to a frequency before its logarithm is taken."""
KAPPA_WINDOW_ROWS = 2000
KAPPA_PRIOR_ERRORS = 20.0
MIN_KAPPA = 0.3
"""The scores are zero unless the latest label of a block predicts the next block's labels with this Cohen's kappa. All
rows of a block share their scores, so the stack would otherwise give weight to chance agreements."""


class RecentLabels(Learner):
    """Scores each class by its frequency among the latest labels, whatever the row's features.

    Attributes
    ----------
    frequencies : ndarray of shape (2, n_classes)
    class_counts : ndarray of shape (n_classes,)
    error_count, chance_error_count : float
        The errors of predicting `last_class`, and their expectation if the labels were independent. Like
        `class_counts`, they decay over `KAPPA_WINDOW_ROWS`.
    """

    score_channels: ClassVar = {"last label": 0.0, "recent labels": 0.0}
    is_always_active: ClassVar = True
    frequencies = np.zeros((len(WINDOW_ROWS), 0))
    class_counts = np.zeros(0)
    last_class = 0
    error_count = 0.0
    chance_error_count = 0.0

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        if self.chance_error_count - self.error_count < MIN_KAPPA * (self.chance_error_count + KAPPA_PRIOR_ERRORS):
            return
        for channel, frequencies in enumerate(self.frequencies):
            for c, frequency in enumerate(frequencies):
                if frequency:
                    scores[channel, :, c] = np.log1p(frequency / FREQUENCY_OFFSET)

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        if self.frequencies.shape[1] < n_classes:
            self._add_classes(n_classes)
        self._update_error_counts(y)
        for channel, frequencies in enumerate(self.frequencies):
            rate = 1 / WINDOW_ROWS[channel]
            block_decay = (1 - rate) ** len(y)
            for c, frequency in enumerate(frequencies):
                frequencies[c] = block_decay * frequency if frequency > 1e-9 else 0
            for class_index in y[::-1]:
                frequencies[class_index] += rate
                rate *= 1 - 1 / WINDOW_ROWS[channel]

    @kernel
    def _update_error_counts(self, y: Array) -> None:
        class_counts = self.class_counts
        decay = np.exp(-len(y) / KAPPA_WINDOW_ROWS)
        self.error_count *= decay
        total_count = float(len(y))
        for c, count in enumerate(class_counts):
            class_counts[c] = decay * count if count > 1e-9 else 0
            total_count += class_counts[c]
        for class_index in y:
            class_counts[class_index] += 1
            self.error_count += class_index != self.last_class
        chance_error_rate = 1 - class_counts[self.last_class] / total_count
        self.chance_error_count = decay * self.chance_error_count + len(y) * chance_error_rate
        self.last_class = y[-1]

    def _add_classes(self, n_classes: int) -> None:
        self.frequencies = pad_array(self.frequencies, n_classes, 1)
        self.class_counts = pad_array(self.class_counts, n_classes)
