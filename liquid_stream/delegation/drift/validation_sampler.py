"""Sampling of the rows on which all voters are scored. Scoring them on every row would cost more than training."""

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array

SAMPLING_INTERVAL = 16
"""One row in this many is sampled, on average."""
FULL_SAMPLE_ROWS_AFTER_DRIFT = 256
"""Every row is sampled for this many rows after a drift, because that is when delegations change."""
ROWS_PER_SCORE = 32
"""The minimum number of sampled rows in one accuracy score."""


class ValidationSampler(JitStruct):
    """Allocates the validation sample, and accumulates the voters' errors on it.

    Attributes
    ----------
    rows_since_drift : int
    sample_budget : int
        Increases by 1 for each row, and decreases by SAMPLING_INTERVAL for each sampled row.
    row_count : int
        The number of rows scored since the last `flush_scores`.
    error_counts : ndarray of shape (n_voters,)
        Each voter's errors on those rows.
    """

    rows_since_drift = 0
    sample_budget = 0
    row_count = 0
    error_counts = np.zeros(0)

    def __init__(self, n_voters: int) -> None:
        self.error_counts = np.zeros(n_voters)

    @kernel
    def allocate_sample(self, row_count: int) -> int:
        """Advance by `row_count` rows and return how many of them to score on every voter."""
        is_after_drift = self.rows_since_drift < FULL_SAMPLE_ROWS_AFTER_DRIFT
        self.rows_since_drift += row_count
        if is_after_drift:
            return row_count
        self.sample_budget += row_count
        sample_size = min(row_count, ROWS_PER_SCORE)
        if self.sample_budget < sample_size * SAMPLING_INTERVAL:
            return 0
        self.sample_budget -= sample_size * SAMPLING_INTERVAL
        return sample_size

    def flush_scores(self) -> Array:
        """Return each voter's accuracy since the last call, and reset the counts."""
        scores = 1 - self.error_counts / self.row_count
        self.error_counts[:] = 0
        self.row_count = 0
        return scores
