"""The class frequencies in each voter's context, and which classes still occur in it."""

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, pad_array

RECENT_WINDOW_ROWS = 500
"""The time constant of `recent_log_priors`, in rows learned by the voter."""
BASE_RATE_WINDOW_ROWS = 100_000
"""The time constant of `class_counts`, in rows learned by the voter."""
WEIGHT_WINDOW_ROWS = 4
"""The time constant of `mean_weights`, in rows of one class."""
ABSENT_LOG_PRIOR = float(np.log(1e-7))
RARE_LOG_PRIOR = float(np.log(0.002))
ABSENCE_THRESHOLD = 40
"""A class is absent from the stream once this many of its rows were expected and none arrived."""
RARE_ABSENCE_THRESHOLD = 8
"""A class whose recent log prior is below RARE_LOG_PRIOR becomes inactive at this lower count."""


class ClassPriors(JitStruct):
    """Short-term and long-term class frequencies for each voter.

    Attributes
    ----------
    recent_log_priors : ndarray of shape (n_voters, n_classes)
    class_counts : ndarray of shape (n_voters, n_classes)
        Decayed sums of the sample weights.
    active_classes : ndarray of shape (n_voters, n_classes)
        Whether the voter's stack predicts the class: it still occurs in the context, or see `LabelShiftTracker`.
    missed_counts : ndarray of shape (n_classes,)
        The expected number of the student's rows of each class since that class last occurred.
    mean_weights : ndarray of shape (n_classes,)
        The moving average of each class's sample weights.
    """

    recent_log_priors = np.zeros((0, 0), np.float32)
    class_counts = np.zeros((0, 0))
    active_classes = np.zeros((0, 0), bool)
    missed_counts = np.zeros(0)
    mean_weights = np.zeros(0)

    def __init__(self, n_voters: int) -> None:
        self.recent_log_priors = pad_array(self.recent_log_priors, n_voters)
        self.class_counts = pad_array(self.class_counts, n_voters)
        self.active_classes = pad_array(self.active_classes, n_voters)

    @property
    def absent_classes(self) -> Array:
        """A mask of the classes that no longer occur in the student's context."""
        return self.missed_counts >= ABSENCE_THRESHOLD

    def resize_classes(self, n_classes: int) -> None:
        self.recent_log_priors = pad_array(self.recent_log_priors, n_classes, 1, ABSENT_LOG_PRIOR)
        self.class_counts = pad_array(self.class_counts, n_classes, 1)
        self.active_classes = pad_array(self.active_classes, n_classes, 1)
        self.missed_counts = pad_array(self.missed_counts, n_classes)
        self.mean_weights = pad_array(self.mean_weights, n_classes, fill_value=1)

    def reset_voter(self, voter: int) -> None:
        self.recent_log_priors[voter] = ABSENT_LOG_PRIOR
        self.class_counts[voter] = 0
        self.active_classes[voter] = False

    @kernel
    def compute_unweighted_log_priors(self, voter: int) -> Array:
        """Return the voter's recent log priors, up to a constant, as if all classes had equal sample weights."""
        log_priors = self.recent_log_priors[voter].copy()
        for c, mean_weight in enumerate(self.mean_weights):
            if mean_weight != 1:
                log_priors[c] -= np.log(mean_weight)
        return log_priors

    @kernel
    def update_priors(self, student: int, y: Array, w: Array) -> None:
        """Add rows with class indices `y` and sample weights `w` to the frequencies of `student`."""
        log_priors = self.recent_log_priors[student]
        class_counts = self.class_counts[student]
        active_classes = self.active_classes[student]
        missed_counts = self.missed_counts
        mean_weights = self.mean_weights
        recent_decay = np.exp(-len(y) / RECENT_WINDOW_ROWS)
        base_rate_decay = np.exp(-len(y) / BASE_RATE_WINDOW_ROWS)

        block_counts = np.zeros(len(log_priors))
        for row in range(len(y)):
            block_counts[y[row]] += w[row]
            mean_weights[y[row]] += (w[row] - mean_weights[y[row]]) / WEIGHT_WINDOW_ROWS
        priors = np.empty(len(log_priors))
        count_total = 1e-9
        prior_total = 1e-9
        for c in range(len(log_priors)):
            priors[c] = np.exp(log_priors[c])
            count_total += class_counts[c] / mean_weights[c]
            prior_total += priors[c] / mean_weights[c]

        for c, prior in enumerate(priors):
            if block_counts[c]:
                missed_counts[c] = 0
            else:
                missed_counts[c] += len(y) * max(class_counts[c] / count_total, prior / prior_total) / mean_weights[c]
            class_counts[c] = class_counts[c] * base_rate_decay + block_counts[c]
            new_prior = (1 - recent_decay) * block_counts[c] / len(y) + recent_decay * prior
            if missed_counts[c] < ABSENCE_THRESHOLD:
                log_priors[c] = max(np.log(new_prior), ABSENT_LOG_PRIOR)
            else:
                log_priors[c] = ABSENT_LOG_PRIOR
            threshold = RARE_ABSENCE_THRESHOLD if log_priors[c] < RARE_LOG_PRIOR else ABSENCE_THRESHOLD
            active_classes[c] = (active_classes[c] or block_counts[c] > 0) and missed_counts[c] < threshold
