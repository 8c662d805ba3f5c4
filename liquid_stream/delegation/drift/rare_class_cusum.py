"""Detection of a fall in the recall of a rare class, which barely changes the overall error rate.

It monitors each rare class's recall, as DDM-OCI does (Wang and others, 2013), with a Bernoulli CUSUM (Reynolds and
Stoumbos, 1999).
"""

from typing import Any

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.struct import JitStruct
from ...learners.mixture.pca import BasisChange
from ...numerics.arrays import Array, find_argmax, pad_array

MAX_RELATIVE_FREQUENCY = 0.1
"""A class is rare if it has at most this fraction of the rows of the most frequent one."""
FREQUENCY_WINDOW_ROWS = 10_000
MIN_BASELINE_ROWS = 32
BASELINE_WINDOW_ROWS = 256
"""These two count the rows of one class."""
MIN_MISS_RATE = 0.1
"""The lower bound on the baseline miss rate, which bounds the evidence from one row."""
WARNING_THRESHOLD = 4.0
DRIFT_THRESHOLD = 10.0
"""Thresholds on the log-likelihood ratio. A false alarm takes at least e^DRIFT_THRESHOLD independent rare rows."""
CENTROID_EVIDENCE_WEIGHT = 0.4
"""The centroid adapts slowly, so it misses all of a burst of similar rows. Such misses are not independent."""

CLASS_COUNTS_DTYPE = np.dtype([("frequency", float), ("row_count", float)])
RECALL_TEST_DTYPE = np.dtype([("miss_rate", float), ("cumulative_sum", float)])
_NET_TEST, _CENTROID_TEST = range(2)


class RareClassDetector(JitStruct):
    """Tests whether a rare class's recall has halved, under either of two classifiers.

    The student's net misses a row if another class has a higher likelihood. Priors are left out, since they would make
    nearly every row of a rare class a miss. The net can adapt within a few rare rows, so it is paired with a stable
    classifier (Bach and Maloof, 2008), which misses a row that is nearer the most frequent class's centroid than its
    own class's.

    Only a row that follows one of another class counts, so that a burst of one class, or labels that arrive sorted, are
    not mistaken for independent evidence.

    Attributes
    ----------
    classes : ndarray of CLASS_COUNTS_DTYPE, shape (n_classes,)
        `row_count` is the number of rows in the class's centroid and miss rates.
    tests : ndarray of RECALL_TEST_DTYPE, shape (n_classes, 2)
    centroids : ndarray of shape (n_classes, n_directions)
    """

    classes: Array = np.zeros(0, CLASS_COUNTS_DTYPE)
    tests: Array = np.zeros((0, 2), RECALL_TEST_DTYPE)
    centroids = np.zeros((0, 0), np.float32)
    previous_class = -1

    @kernel
    def detect_drift(self, logits: Array, points: Array, y: Array) -> tuple[bool, bool]:
        """Update from the student's `logits` and the projected `points`. Return (is_warning, is_drift)."""
        if not logits.shape[1]:  # the net is untrained
            return False, False
        if len(self.classes) < logits.shape[1] or self.centroids.shape[1] < points.shape[1]:
            self._resize_arrays(logits.shape[1], points.shape[1])
        classes = self.classes
        tests = self.tests
        centroids = self.centroids
        decay = np.exp(-len(y) / FREQUENCY_WINDOW_ROWS)
        majority_class = 0
        for c, record in enumerate(classes):
            record.frequency = decay * record.frequency + 1e-9
            if record.frequency > classes[majority_class].frequency:
                majority_class = c
        max_rare_frequency = MAX_RELATIVE_FREQUENCY * classes[majority_class].frequency

        for row, class_index in enumerate(y):
            is_repeat = class_index == self.previous_class
            self.previous_class = class_index
            if class_index < 0 or class_index >= len(classes):
                continue
            record = classes[class_index]
            record.frequency += 1
            is_rare = record.frequency <= max_rare_frequency
            if is_rare and is_repeat:
                continue
            record.row_count = min(record.row_count + 1, BASELINE_WINDOW_ROWS)
            distance_excess = 0.0
            for k in range(points.shape[1]):
                deviation = points[row, k] - centroids[class_index, k]
                distance_excess += deviation**2 - (points[row, k] - centroids[majority_class, k]) ** 2
                centroids[class_index, k] += deviation / record.row_count
            is_tested = is_rare and record.row_count > MIN_BASELINE_ROWS
            is_net_miss = find_argmax(logits[row]) != class_index
            net_test = tests[class_index, _NET_TEST]
            centroid_test = tests[class_index, _CENTROID_TEST]
            _update_test(net_test, is_net_miss, record.row_count, is_tested, 1.0)
            _update_test(centroid_test, distance_excess > 0, record.row_count, is_tested, CENTROID_EVIDENCE_WEIGHT)
            if max(net_test.cumulative_sum, centroid_test.cumulative_sum) > DRIFT_THRESHOLD:
                return True, True

        is_warning = False
        for c, record in enumerate(classes):
            if 1 <= record.frequency <= max_rare_frequency:
                for test in tests[c]:
                    is_warning |= test.cumulative_sum > WARNING_THRESHOLD
        return is_warning, False

    def reset_statistics(self) -> None:
        self.classes[:] = 0
        self.tests[:] = 0

    def apply_basis_change(self, basis_change: BasisChange) -> None:
        self._resize_arrays(0, basis_change.matrix.shape[1])
        self.centroids = self.centroids @ basis_change.matrix.T + basis_change.shift

    def _resize_arrays(self, n_classes: int, direction_count: int) -> None:
        self.classes = pad_array(self.classes, n_classes)
        self.tests = pad_array(self.tests, n_classes)
        self.centroids = pad_array(pad_array(self.centroids, n_classes), direction_count, 1)


@inline_kernel
def _update_test(test: Any, is_miss: bool, row_count: float, is_tested: bool, evidence_weight: float) -> None:
    """Add one row to the baseline miss rate and, if `is_tested`, to the cumulative sum, which is otherwise cleared."""
    if is_tested:
        baseline = max(test.miss_rate, MIN_MISS_RATE)
        log_ratio = np.log((1 + baseline) / (2 * baseline)) if is_miss else np.log(0.5)
        test.cumulative_sum = max(test.cumulative_sum + evidence_weight * log_ratio, 0.0)
    else:
        test.cumulative_sum = 0
    test.miss_rate += (is_miss - test.miss_rate) / row_count
