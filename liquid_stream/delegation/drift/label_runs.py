"""Detection of labels that arrive sorted by class across batches. `model.row_order` handles the order within one."""

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array

MIN_EXPECTED_CHANGES = 16
"""Two adjacent runs look sorted if a permutation of their rows would have at least this many label changes."""
LONG_RUN_ROWS = 256
"""They must also have this many rows together. A run that follows so long a streak is no evidence of a drift."""
MIN_STREAK_RUNS = 4
MIN_STREAK_ROWS = 1024
"""The stream is sorted while its streak has this many runs and rows."""


class LabelRunTracker(JitStruct):
    """Tracks runs, which are maximal sequences of rows with one class.

    The streak is the longest sequence of the latest completed runs in which every adjacent pair looks sorted.
    Autocorrelated labels, which are predictive, have runs of all lengths and so form only short streaks.

    Attributes
    ----------
    run_class, run_length : int
        The current run.
    previous_run_length : int
    streak_run_count, streak_row_count : int
    """

    run_class = -1
    run_length = 0
    previous_run_length = 0
    streak_run_count = 0
    streak_row_count = 0

    @property
    def is_sorted(self) -> bool:
        return self.streak_run_count >= MIN_STREAK_RUNS and self.streak_row_count >= MIN_STREAK_ROWS

    @kernel
    def update_runs(self, y: Array) -> Array:
        """Add the class indices `y`. Return a mask of the rows whose errors may be due to the order of the labels."""
        ordered_mask = np.empty(len(y), np.bool_)
        for row, class_index in enumerate(y):
            if class_index != self.run_class:
                self._complete_run()
                self.run_class = class_index
            self.run_length += 1
            ordered_mask[row] = self.streak_row_count >= LONG_RUN_ROWS
        return ordered_mask

    @kernel
    def _complete_run(self) -> None:
        pair_row_count = max(self.previous_run_length + self.run_length, 1)
        expected_change_count = 2 * self.previous_run_length * self.run_length / pair_row_count
        if expected_change_count < MIN_EXPECTED_CHANGES or pair_row_count < LONG_RUN_ROWS:
            self.streak_run_count = 0
            self.streak_row_count = 0
        self.streak_run_count += 1
        self.streak_row_count += self.run_length
        self.previous_run_length = self.run_length
        self.run_length = 0
