"""Detection of a rise in the student's error rate, by CUSUM (Page, 1954)."""

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, pad_array

WINDOW_ROWS = 32
"""The error rate is measured over windows of this many rows, independently of the batch size."""
SLACK = 0.75
"""A rise of less than this many standard deviations does not accumulate."""
WARNING_THRESHOLD = 2.5
DRIFT_THRESHOLD = 8.0
"""Thresholds on the cumulative sum, in standard deviations."""
MIN_POSTERIOR_PROBABILITY = 0.05
"""A net can adapt within a few rows, so a row also counts as an error if the mixture assigns less than this probability
to its label or to the student."""
MIN_ERROR_RATE = 0.05
"""The standard deviation is at least the binomial one at this error rate."""
MEAN_WINDOW_COUNT = 64
VARIANCE_WINDOW_COUNT = 16
"""The time constants of the baseline error rate and of its variance, in windows."""
RECALLED_WINDOW_COUNT = 4
"""The weight of a recalled voter's stored baseline error rate, in windows."""
MAX_UPDATE_DEVIATIONS = 3
"""A window's rise above the baseline is clipped to this many standard deviations before it updates the baseline."""
CLASS_PRIOR_ROWS = 32
"""The pseudo-count with which a class's error rate is shrunk towards the baseline."""
LOOKBACK_ROWS = 8
"""The error rate after a change is estimated starting this many rows before the alarm."""

CLASS_ERRORS_DTYPE = np.dtype([("row_count", float), ("error_count", float)])


class CusumDetector(JitStruct):
    """A cumulative sum of the errors above the baseline rate, in standard deviations of that rate.

    The variance is estimated and not assumed binomial, so bursts of errors do not cause repeated false alarms. Each row
    is compared with the baseline of its class (after Wang and others, 2013), so a run of a hard class is not a drift.

    Attributes
    ----------
    window_count : float
        The number of completed windows.
    baseline_error_rate, variance : float
        The moving mean and variance of the windows' error rates.
    cumulative_sum : float
    row_count, error_count : float
        The counts in the current window.
    class_errors : ndarray of CLASS_ERRORS_DTYPE, shape (n_classes,)
        Decayed counts, which exclude the rows that arrive during a warning.
    mixture_grace_rows : int
        The mixture's errors do not count for this many more rows.
    """

    window_count = 0.0
    baseline_error_rate = 0.0
    variance = 0.0
    cumulative_sum = 0.0
    row_count = 0.0
    error_count = 0.0
    class_errors: Array = np.zeros(0, CLASS_ERRORS_DTYPE)
    mixture_grace_rows = 0

    def ignore_mixture(self, row_count: int) -> None:
        """Ignore the mixture for `row_count` rows, while it fits new directions. Its errors then are not a drift."""
        self.mixture_grace_rows = row_count

    def reset_statistics(self, baseline_error_rate: float | None = None) -> None:
        """Clear all statistics, and start from `baseline_error_rate` if it is given."""
        self.class_errors[:] = 0
        self.variance = 0
        self.cumulative_sum = 0
        self.row_count = 0
        self.error_count = 0
        if baseline_error_rate is None:
            self.window_count = 0
            self.baseline_error_rate = 0
        else:
            self.window_count = RECALLED_WINDOW_COUNT
            self.baseline_error_rate = baseline_error_rate

    @kernel
    def add_mixture_errors(
        self, error_mask: Array, probabilities: Array, responsibilities: Array, mean_weights: Array, y: Array
    ) -> None:
        """Mark in `error_mask` the rows that the mixture finds improbable.

        Parameters
        ----------
        probabilities : ndarray of shape (n_rows, n_classes)
        responsibilities : ndarray of shape (n_rows,)
            The probability that each row is in the student's territory.
        mean_weights : ndarray of shape (n_classes,)
            Each class's mean sample weight. It is divided out of `probabilities`.
        """
        for row, label in enumerate(y):
            if self.mixture_grace_rows:
                self.mixture_grace_rows -= 1
                continue
            total = 0.0
            for c, mean_weight in enumerate(mean_weights):
                total += probabilities[row, c] / mean_weight
            label_probability = probabilities[row, label] / mean_weights[label] / total
            error_mask[row] |= min(label_probability, responsibilities[row]) < MIN_POSTERIOR_PROBABILITY

    @kernel
    def detect_drift(self, error_mask: Array, ignored_mask: Array, y: Array, n_classes: int) -> tuple[int, bool]:
        """Add a block's errors to the cumulative sum.

        Parameters
        ----------
        error_mask : ndarray of shape (n_rows,)
            The rows that the student misclassifies.
        ignored_mask : ndarray of shape (n_rows,)
            The rows whose errors are no evidence of a drift.

        Returns
        -------
        onset : int
            The row of the block from which the error rate is elevated, or -1 if there is no warning.
        is_drift : bool
            Whether the sum exceeds DRIFT_THRESHOLD.
        """
        if n_classes > len(self.class_errors):
            self._resize_classes(n_classes)
        class_errors = self.class_errors
        onset = 0
        for row, label in enumerate(y):
            if ignored_mask[row]:
                onset = onset if self.cumulative_sum else row + 1
                continue
            baseline = self.baseline_error_rate
            label_counts = class_errors[label]
            clipped_rate = min(max(baseline, MIN_ERROR_RATE), 0.5)
            std = np.sqrt(max(self.variance, clipped_rate * (1 - clipped_rate) / WINDOW_ROWS))
            if self.window_count >= 2:
                smoothed_error_count = label_counts.error_count + CLASS_PRIOR_ROWS * baseline
                expected_rate = smoothed_error_count / (label_counts.row_count + CLASS_PRIOR_ROWS)
                expected_rate += _compute_shrinkage_bias(class_errors)
                z_score = (error_mask[row] - expected_rate) / std
                self.cumulative_sum = max(0.0, self.cumulative_sum + (z_score - SLACK) / WINDOW_ROWS)
            if self.cumulative_sum < WARNING_THRESHOLD:
                label_counts.row_count += 1
                label_counts.error_count += error_mask[row]
            if not self.cumulative_sum:
                onset = row + 1
            if self.cumulative_sum > DRIFT_THRESHOLD:
                return _estimate_change_point(error_mask, onset, row, baseline), True

            self.row_count += 1
            self.error_count += error_mask[row]
            if self.row_count == WINDOW_ROWS:
                self.window_count += 1
                rate = max(2 / (self.window_count + 1), 1 / MEAN_WINDOW_COUNT)
                rise = self.error_count / WINDOW_ROWS - baseline
                if self.window_count > 2:  # a fall is due to learning and not noise, so only rises add variance
                    rise = min(rise, MAX_UPDATE_DEVIATIONS * std)
                    self.variance += min(rate, 1 / VARIANCE_WINDOW_COUNT) * (2 * max(rise, 0.0) ** 2 - self.variance)
                self.baseline_error_rate += rate * rise
                for counts in class_errors:
                    counts.row_count *= 1 - rate
                    counts.error_count *= 1 - rate
                self.row_count = 0
                self.error_count = 0
        return (onset if self.cumulative_sum > WARNING_THRESHOLD else -1), False

    def _resize_classes(self, n_classes: int) -> None:
        self.class_errors = pad_array(self.class_errors, n_classes)


@inline_kernel
def _compute_shrinkage_bias(class_errors: Array) -> float:
    """Return the amount by which shrinking the classes' error rates lowers their mean over the rows.

    A rare class is shrunk the most, and usually has the highest error rate. Without this correction, which small-area
    estimation calls benchmarking, its errors would accumulate on a stationary stream.
    """
    row_count = 1e-9
    error_count = 0.0
    shrunk_row_count = 0.0
    shrunk_error_count = 0.0
    for counts in class_errors:
        shrinkage = CLASS_PRIOR_ROWS / (counts.row_count + CLASS_PRIOR_ROWS)
        row_count += counts.row_count
        error_count += counts.error_count
        shrunk_row_count += shrinkage * counts.row_count
        shrunk_error_count += shrinkage * counts.error_count
    return (shrunk_error_count - shrunk_row_count * error_count / row_count) / row_count


@inline_kernel
def _estimate_change_point(error_mask: Array, onset: int, alarm_row: int, baseline_rate: float) -> int:
    """Return the row from `onset` on after which the error rate is nearer that at `alarm_row` than `baseline_rate`."""
    start = max(onset, alarm_row - LOOKBACK_ROWS)
    alarm_rate = 0.0
    for row in range(start, len(error_mask)):
        alarm_rate += error_mask[row] / (len(error_mask) - start)
    change_point = onset
    excess = 0.0
    for row in range(onset, alarm_row):
        excess = max(0.0, excess + error_mask[row] - (baseline_rate + alarm_rate) / 2)
        if not excess:
            change_point = row + 1
    return change_point


@kernel
def compute_error_mask(logits: Array, log_priors: Array, y: Array) -> Array:
    """Return a mask of the rows where the argmax of `logits + log_priors` differs from `y`."""
    error_mask = np.empty(len(y), np.bool_)
    for row in range(len(y)):
        best_score = -np.inf
        error_mask[row] = True
        for c in range(logits.shape[1]):
            score = logits[row, c] + log_priors[c]
            if score > best_score:
                best_score = score
                error_mask[row] = c != y[row]
    return error_mask
