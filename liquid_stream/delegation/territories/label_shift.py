"""Distinguishes a class that has become rare from one that belongs to an earlier task."""

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, pad_array
from .class_priors import ABSENCE_THRESHOLD

COHORT_FRACTION = 0.1
"""Two classes began together if their first rows are within this fraction of the span of the absent one's rows."""
MIN_RETURN_ROWS = 16
"""A class has returned once it has this many rows without another absence. A fading class has only isolated ones."""
NOT_SEEN = -1


class LabelShiftTracker(JitStruct):
    """Decides whether the student's stack still predicts a class that has left the stream.

    In class-incremental learning it must not: the learners never saw the old class beside the new ones, so the mixture
    alone predicts it. But if the class began together with all the present classes, then only the class frequencies
    have changed (label shift), and the stack knows best where it applies.

    That needs two present classes, since a run of one class may be due to the order of the labels. A class that has
    left and returned before does not need them, nor a common beginning if it has occurred in the student's context.

    Attributes
    ----------
    first_rows, last_rows : ndarray of shape (n_classes,)
        The stream positions of each class's first and latest block, or NOT_SEEN.
    return_row_counts : ndarray of shape (n_classes,)
        The number of each class's rows since its latest absence, or 0 if it has never been absent.
    has_returned : ndarray of shape (n_classes,)
    """

    first_rows = np.zeros(0, np.int64)
    last_rows = np.zeros(0, np.int64)
    return_row_counts = np.zeros(0, np.int64)
    has_returned = np.zeros(0, bool)

    def resize_classes(self, n_classes: int) -> None:
        self.first_rows = pad_array(self.first_rows, n_classes, fill_value=NOT_SEEN)
        self.last_rows = pad_array(self.last_rows, n_classes, fill_value=NOT_SEEN)
        self.return_row_counts = pad_array(self.return_row_counts, n_classes)
        self.has_returned = pad_array(self.has_returned, n_classes)

    @kernel
    def record_returns(self, y: Array, missed_counts: Array) -> None:
        """Count the rows of the classes that were absent, given `ClassPriors.missed_counts` from before rows `y`."""
        row_counts = self.return_row_counts
        for class_index in y:
            if missed_counts[class_index] >= ABSENCE_THRESHOLD:
                row_counts[class_index] = 0
        for class_index in y:
            if row_counts[class_index] or missed_counts[class_index] >= ABSENCE_THRESHOLD:
                row_counts[class_index] += 1
                self.has_returned[class_index] |= row_counts[class_index] >= MIN_RETURN_ROWS

    @kernel
    def update_active_classes(self, y: Array, row_count: int, class_counts: Array, active_classes: Array) -> None:
        """Record the classes `y` of the block that ends at `row_count`, and activate those that label shift removed.

        `class_counts` and `active_classes` are the student's, just after `ClassPriors.update_priors`.
        """
        first_rows = self.first_rows
        last_rows = self.last_rows
        for class_index in y:
            last_rows[class_index] = row_count
            if first_rows[class_index] == NOT_SEEN:
                first_rows[class_index] = row_count
        earliest_start = row_count
        latest_start = 0
        present_count = 0
        for c in range(len(active_classes)):
            active_classes[c] &= class_counts[c] > 0
            if active_classes[c]:
                present_count += 1
                earliest_start = min(earliest_start, first_rows[c])
                latest_start = max(latest_start, first_rows[c])
        for c in range(len(active_classes)):
            start_gap = max(latest_start - first_rows[c], first_rows[c] - earliest_start)
            is_in_cohort = start_gap < COHORT_FRACTION * (last_rows[c] - first_rows[c])
            if self.has_returned[c]:
                active_classes[c] |= is_in_cohort or class_counts[c] > 0
            else:
                active_classes[c] |= is_in_cohort and present_count >= 2
