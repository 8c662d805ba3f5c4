"""Selection of the next student after a drift."""

from typing import NamedTuple

import numpy as np

from ..._jit.struct import JitStruct
from ...numerics.arrays import Array
from .cusum import CusumDetector
from .rare_class_cusum import RareClassDetector

RECALL_ERROR_TOLERANCE = 0.05
RECALL_STANDARD_ERRORS = 2
"""A voter can be recalled if its error rate exceeds its baseline by at most RECALL_ERROR_TOLERANCE plus this many
standard errors."""


class StudentChange(NamedTuple):
    """`voter` becomes the student, starting from the net of `source_voter`. `kind` is "new" or "recalled"."""

    kind: str
    voter: int
    source_voter: int


class StudentSelector(JitStruct):
    """Monitors the student's errors, and compares the voters on the rows since a drift warning began.

    Attributes
    ----------
    drift_detector : CusumDetector
    rare_class_detector : RareClassDetector
    baseline_error_rates : ndarray of shape (n_voters,)
        Each voter's baseline error rate when it was last the student, or 1 if it never was.
    error_counts : ndarray of shape (n_voters,)
        Each voter's errors on the rows since the warning began.
    deactivation_rows : ndarray of shape (n_voters,)
        The row at which each voter last stopped being the student, or 0.
    warning_row_count : int
        The number of rows since the warning began, or 0 if there is no warning.
    """

    drift_detector: CusumDetector
    rare_class_detector: RareClassDetector
    baseline_error_rates = np.zeros(0)
    error_counts = np.zeros(0)
    deactivation_rows = np.zeros(0, np.int64)
    warning_row_count = 0

    def __init__(self, n_voters: int) -> None:
        self.drift_detector = CusumDetector()
        self.rare_class_detector = RareClassDetector()
        self.baseline_error_rates = np.ones(n_voters)
        self.deactivation_rows = np.zeros(n_voters, np.int64)
        self.error_counts = np.zeros(n_voters)

    @property
    def warning_detected(self) -> bool:
        return self.warning_row_count > 0

    def select_student(self, student: int, learned_row_counts: Array, delegating_mask: Array) -> StudentChange:
        """Select the successor of `student`, and clear the warning.

        The voter with the lowest error rate is recalled if that rate is close to its baseline. Otherwise the new
        context goes to a voter in `delegating_mask`, or, if there is none, to the voter with the lowest error rate.
        """
        row_count = self.warning_row_count
        error_rates = self.error_counts / row_count
        self.error_counts[:] = 0
        self.warning_row_count = 0
        self.rare_class_detector.reset_statistics()

        # Ties go to the current student, and then to the voter that has learned the most rows.
        is_inactive = np.arange(len(error_rates)) != student
        best_voter = int(np.lexsort((-learned_row_counts, is_inactive, error_rates))[0])
        best_rate = error_rates[best_voter]
        baseline = self.baseline_error_rates[best_voter]
        standard_error = np.sqrt(baseline * (1 - baseline) / row_count)
        matches_baseline = best_rate <= baseline + RECALL_ERROR_TOLERANCE + RECALL_STANDARD_ERRORS * standard_error
        if best_voter != student and matches_baseline and best_rate < (baseline + error_rates[student]) / 2:
            return StudentChange("recalled", best_voter, best_voter)

        free_voters = np.flatnonzero(delegating_mask)
        if not len(free_voters):
            return StudentChange("new", best_voter, best_voter)
        # Take the least recently used voter, so that unused voters go first.
        return StudentChange("new", int(free_voters[self.deactivation_rows[free_voters].argmin()]), best_voter)

    def deactivate_student(self, student: int, change: StudentChange, row: int) -> None:
        """Store the baseline of the outgoing `student` at `row`, and reset the detector for `change.voter`."""
        self.baseline_error_rates[student] = self.drift_detector.baseline_error_rate
        self.deactivation_rows[student] = row
        next_baseline = self.baseline_error_rates[change.voter] if change.kind == "recalled" else None
        self.drift_detector.reset_statistics(next_baseline)
