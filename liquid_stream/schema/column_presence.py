"""Per-column counts of present and known values. A row that lacks the frequent columns scores as novel."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, pad_array
from ..parsing.values import MAX_MAGNITUDE
from . import monotonic_features
from .block import Block

MIN_COLUMN_AGE_ROWS = 32
"""A column has no weight in the novelty score until this many rows have been learned since it appeared."""
NOVELTY_WEIGHT_EXPONENT = 8
"""A column's weight in the novelty score is the fraction of rows in which it had a known value, to this power."""

PRESENCE_DTYPE = np.dtype([("first_row", np.int64), ("present_count", float), ("known_count", float)])
"""A column appeared after `first_row` rows. Since then, `present_count` rows had a value in it, and `known_count` rows
had a number or a previously seen token."""


class Missingness(NamedTuple):
    """The missing values of a block.

    Attributes
    ----------
    missing_fractions : ndarray of shape (n_rows,)
        The weighted fraction of columns in which each row has no known value.
    present_counts : ndarray of shape (n_columns,)
        The number of rows that have a value in each column.
    """

    missing_fractions: Array
    present_counts: Array


class ColumnPresence(JitStruct):
    """Counts of the rows in which each column had a value.

    Attributes
    ----------
    records : ndarray of shape (n_columns,) and dtype PRESENCE_DTYPE
    row_count : int
        The number of rows learned.
    """

    records: Array = np.zeros(0, PRESENCE_DTYPE)
    row_count = 0

    def resize_columns(self, n_columns: int) -> None:
        old_count = len(self.records)
        self.records = pad_array(self.records, n_columns)
        self.records["first_row"][old_count:] = self.row_count

    @kernel
    def update_counts(self, block: Block, known_mask: Array, features: Any) -> Block:
        """Count the values of a training block, and update the clock detection of its features.

        Parameters
        ----------
        block : Block
        known_mask : ndarray of shape (n_tokens,)
            Whether each token was seen before.
        features : FeatureRegistry

        Returns
        -------
        Block
            `block` without the excluded features and those that have no value in any row.
        """
        feature_indices, values, tokens = block
        records = self.records
        presence_columns = features.presence_columns
        source_columns = features.source_columns
        trends = features.trends
        empty_mask = np.zeros(0, np.bool_)  # allocated only if a feature is empty
        clocks_changed = False
        self.row_count += values.shape[1]
        for i, token in enumerate(tokens):
            records[token.column].present_count += token.cell_fraction
            records[token.column].known_count += token.cell_fraction * known_mask[i]
        for j, feature in enumerate(feature_indices):
            present_count, is_constant = _summarize_values(values[j])
            trend = trends[feature]
            if not present_count:
                if not len(empty_mask):
                    empty_mask = np.zeros(len(trends), np.bool_)
                empty_mask[feature] = True
                continue
            record = records[source_columns[feature]]
            if presence_columns[feature] >= 0:
                record.present_count += present_count
                record.known_count += present_count
            if trend.is_monitored:
                # A third equal value in succession does not change the trend.
                feature_values = values[j, :2] if is_constant else values[j]
                is_frequent = 2 * record.present_count >= self.row_count - record.first_row
                clocks_changed |= monotonic_features.update_trend(trend, feature_values, is_frequent)
        if clocks_changed:
            features.update_masks()
        return features.drop_excluded(block.drop_features(empty_mask) if len(empty_mask) else block)

    @kernel
    def compute_missingness(self, block: Block, known_mask: Array, presence_columns: Array) -> Missingness:
        """Measure the missing values of `block` without updating the counts.

        Parameters
        ----------
        block : Block
        known_mask : ndarray of shape (n_tokens,)
            Whether each token was seen before.
        presence_columns : ndarray of shape (n_features,)
            The column whose presence each feature indicates, or -1.
        """
        feature_indices, values, tokens = block
        records = self.records
        weights = np.zeros(len(records))
        present_counts = np.zeros(len(records))
        total_weight = 0.0
        for column in range(len(records)):
            age = self.row_count - records[column].first_row
            if age >= MIN_COLUMN_AGE_ROWS:
                weights[column] = (records[column].known_count / age) ** NOVELTY_WEIGHT_EXPONENT
                total_weight += weights[column]

        # Subtract the weight of the known values: once for a column that every row has, and otherwise row by row.
        row_count = values.shape[1]
        missing = np.zeros(row_count)
        complete_weight = 0.0
        for j, feature in enumerate(feature_indices):
            column = presence_columns[feature]
            if column >= 0:
                present_count = _summarize_values(values[j])[0]
                present_counts[column] += present_count
                if present_count == row_count:
                    complete_weight += weights[column]
                else:
                    for i in range(row_count):
                        missing[i] -= weights[column] * (abs(values[j, i]) < MAX_MAGNITUDE)
        for i, token in enumerate(tokens):
            present_counts[token.column] += token.cell_fraction
            missing[token.row] -= weights[token.column] * token.cell_fraction * known_mask[i]

        # The floor on the denominator keeps the fractions small if every column often has unseen values.
        for i in range(row_count):
            missing[i] = min(max(total_weight + missing[i] - complete_weight, 0.0) / max(total_weight, 0.25), 1.0)
        return Missingness(missing, present_counts)

    def count_missing(
        self, column_indices: dict[Hashable, int], present_counts: Array | None = None, row_count: int = 0
    ) -> dict[Hashable, int]:
        """Return the number of rows with no value, by column name. Columns with a count of zero are omitted.

        By default, count the rows learned since each column appeared. Given the `present_counts` of `row_count` other
        rows, count those instead, and only for the columns that at least half of the learned rows had.
        """
        ages = self.row_count - self.records["first_row"]
        if present_counts is None:
            missing_counts = ages - self.records["present_count"]
        elif present_counts.min(initial=row_count) > row_count - 0.5:
            return {}
        else:
            is_frequent = 2 * self.records["present_count"] >= ages
            missing_counts = (row_count - present_counts) * is_frequent
        names = list(column_indices)
        incomplete_columns = np.flatnonzero(missing_counts > 0.5)
        counts = missing_counts[incomplete_columns].tolist()
        return {names[column]: round(count) for column, count in zip(incomplete_columns.tolist(), counts, strict=True)}


@inline_kernel
def _summarize_values(values: Array) -> tuple[int, bool]:
    """Return the number of values that are not missing, and whether all values are equal."""
    present_count = np.int32(0)
    equal_count = np.int32(0)
    for i in range(len(values)):
        present_count = np.int32(present_count + (abs(values[i]) < values.dtype.type(MAX_MAGNITUDE)))
        equal_count = np.int32(equal_count + (values[i] == values[0]))
    return int(present_count), equal_count == len(values)
