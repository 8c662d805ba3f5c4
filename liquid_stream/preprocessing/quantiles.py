"""Streaming quantile ranks of the numeric features."""

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, pad_array
from ..schema.block import NUMBER_ROLE, TOKEN_ROLE, Block

BIN_COUNT = 256
BIN_RANGE = 2.7
"""The bins cover [-BIN_RANGE, BIN_RANGE], which is the range of a fixed-scale feature."""
WINDOW_ROWS = 100_000
"""The time constant of the histograms."""
MAX_REFIT_INTERVAL_ROWS = 4096

COLUMN_DTYPE = np.dtype([("feature", np.int64), ("role", np.int64), ("last_seen_row", np.int64)])


class QuantileTransformer(JitStruct):
    """Maps up to `max_columns` fixed-scale features to [0, 1] by their recent empirical distribution.

    Each non-token feature gets a column when it first occurs. When all columns are taken, a new feature replaces one
    that has been absent for `WINDOW_ROWS` rows.

    Attributes
    ----------
    columns : ndarray of COLUMN_DTYPE, shape (n_columns,)
    histograms : ndarray of shape (n_columns, BIN_COUNT)
    cumulative_fractions : ndarray of shape (n_columns, BIN_COUNT + 1)
        The distribution function at the bin edges, as of the last refit.
    """

    columns: Array = np.zeros(0, COLUMN_DTYPE)
    histograms = np.zeros((0, BIN_COUNT), np.float32)
    cumulative_fractions = np.zeros((0, BIN_COUNT + 1), np.float32)
    max_columns = 0
    row_count = 0
    last_refit_row = 0

    @kernel
    def transform_block(self, block: Block) -> Array:
        """Return ranks of shape (n_columns, n_rows). A feature that the block lacks has the value 0."""
        values = block.values
        fractions = self.cumulative_fractions
        ranks = np.empty((len(fractions), values.shape[1]), np.float32)
        for column, block_index in enumerate(self._map_columns_to_block(block)):
            for row in range(values.shape[1]):
                position = _get_bin_position(values[block_index, row] if block_index >= 0 else np.float32(0))
                bin_index = np.uint32(position)
                lower = fractions[column, bin_index]
                upper = fractions[column, bin_index + np.uint32(1)]
                ranks[column, row] = lower + (position - np.float32(bin_index)) * (upper - lower)
        return ranks

    @kernel
    def update_histograms(self, block: Block, feature_roles: Array) -> None:
        """Count the block's values, and refit the distribution functions when that is due."""
        values = block.values
        if not values.shape[1]:
            return
        block_indices = self._map_columns_to_block(block)
        unassigned_count = count_numeric_features(block, feature_roles)
        for column, block_index in enumerate(block_indices):
            if block_index >= 0:
                unassigned_count -= 1
                self.columns[column].last_seen_row = self.row_count
        if unassigned_count > 0 and self._has_free_column():
            self._assign_columns(block.feature_indices, feature_roles)
            block_indices = self._map_columns_to_block(block)
        histograms = self.histograms
        for column, block_index in enumerate(block_indices):
            for row in range(values.shape[1]):
                position = _get_bin_position(values[block_index, row] if block_index >= 0 else np.float32(0))
                histograms[column, np.uint32(position)] += 1
        self.row_count += values.shape[1]
        if self.row_count - self.last_refit_row >= min(self.last_refit_row, MAX_REFIT_INTERVAL_ROWS):
            self._refit_distributions()

    @kernel
    def _map_columns_to_block(self, block: Block) -> Array:
        """Return each column's index into the block's `values`, or -1."""
        feature_indices = block.feature_indices
        block_indices = np.empty(len(self.columns), np.int64)
        j = 0
        for column, record in enumerate(self.columns):
            block_indices[column] = -1
            for _ in range(len(feature_indices)):  # both are mostly in the same order, so resume at the last match
                j = j + 1 if j + 1 < len(feature_indices) else 0
                if feature_indices[j] == record.feature:
                    block_indices[column] = j
                    break
        return block_indices

    @kernel
    def _has_free_column(self) -> bool:
        is_any_stale = False
        for record in self.columns:
            is_any_stale |= self.row_count - record.last_seen_row > WINDOW_ROWS
        return is_any_stale or len(self.columns) < self.max_columns

    def _assign_columns(self, feature_indices: Array, feature_roles: Array) -> None:
        assigned_features = set(self.columns["feature"].tolist())
        for feature in feature_indices.tolist():
            role = feature_roles[feature] if feature >= 0 else NUMBER_ROLE
            if feature in assigned_features or role == TOKEN_ROLE:
                continue
            if not self._has_free_column():
                return
            column = len(self.columns)
            if column == self.max_columns:
                column = int(self.columns["last_seen_row"].argmin())
            self.columns = pad_array(self.columns, column + 1)
            self.histograms = pad_array(self.histograms, column + 1)
            self.cumulative_fractions = pad_array(self.cumulative_fractions, column + 1)
            self.columns[column] = feature, role, self.row_count
            self.histograms[column] = 0
            self.cumulative_fractions[column] = np.linspace(0, 1, BIN_COUNT + 1)

    def _refit_distributions(self) -> None:
        cumulative_counts = self.histograms.cumsum(1, dtype=float)
        self.cumulative_fractions[:, 1:] = cumulative_counts / cumulative_counts[:, -1:]
        self.histograms *= np.exp((self.last_refit_row - self.row_count) / WINDOW_ROWS)
        self.histograms[self.histograms < 1e-6] = 0  # before the counts become subnormal
        self.last_refit_row = self.row_count


@kernel
def count_numeric_features(block: Block, feature_roles: Array) -> int:
    """Return the number of the block's features that are not tokens. Contrasts, with negative indices, count."""
    count = 0
    for feature in block.feature_indices:
        count += feature < 0 or feature_roles[feature] != TOKEN_ROLE
    return count


@inline_kernel
def _get_bin_position(value: np.float32) -> np.float32:
    """Return the fractional bin index of `value`, in [0, BIN_COUNT)."""
    position = (value + np.float32(BIN_RANGE)) * np.float32(BIN_COUNT / (2 * BIN_RANGE))
    return min(max(position, np.float32(0)), np.float32(BIN_COUNT - 0.001))
