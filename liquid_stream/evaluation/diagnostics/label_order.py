"""Detect a file whose order reveals the label, and distinguish it from a time series whose labels come in runs.

Both have fewer runs than a random order, which the runs test of Wald and Wolfowitz (1940) detects. A file counts as
sorted only if its runs also have a structure that sorting produces.
"""

import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from liquid_stream.numerics.arrays import Array

MAX_COLUMNS = 256
"""Only the first columns, and the time columns, are tested as sort keys."""
MAX_STORED_RUNS = 10_000
MIN_RUNS_TEST_STATISTIC = 3.0
MIN_KAPPA = 0.5
"""Below this agreement between consecutive labels, no file counts as sorted."""
LONG_RUN_KAPPA = 0.9
MAX_SORTED_RUNS_PER_CLASS = 3
"""A file with this few runs is sorted as a whole, or in a few parts such as a training set and a test set."""
MAX_BLOCK_VARIATION = 0.4
"""The coefficient of variation of the block lengths. It is near 1 or higher for runs that end at random."""
MIN_GROUP_COUNT = 10
MIN_GROUP_ROWS = 4
MAX_UNSORTED_FRACTION = 0.02
MAX_LATE_FRACTION = 0.1
"""The fraction of a monotonic column's steps that may be in the opposite direction, as for late events."""
MIN_SEGMENT_COUNT = 10
MAX_SEGMENT_COUNT = 200
MIN_SEGMENT_ROWS = 100
MIN_SEGMENT_TAU = 0.5
MIN_AUTOCORRELATION = 0.3


class LabelOrder(NamedTuple):
    """The dependence of the label on the order of a file.

    Attributes
    ----------
    kappa
        Cohen's kappa between consecutive labels: about 0 for a random order, and 1 for a sorted file.
    sorted_by
        None if the file is not sorted. Otherwise `"label"`: as a whole; `"blocks"`: within blocks of similar length;
        `"groups"`: by `column` and then by label; `"column"`: by `column`, which largely determines the label; or
        `"runs"`: independent rows are arranged in long runs of one label.
    column
        The sort key, for `"groups"` and `"column"`.
    """

    kappa: float
    sorted_by: Literal["label", "blocks", "groups", "column", "runs"] | None = None
    column: str | None = None


class _ColumnSteps:
    """Statistics of the steps from each value of a column to the next.

    Attributes
    ----------
    step_counts : ndarray of shape (3, 3)
        The steps by the column's direction (rows) and the label's (columns): down, unchanged and up.
    """

    def __init__(self) -> None:
        self.step_counts = np.zeros((3, 3), int)
        self._increment_count = 0
        self._lagged_product_sum = 0.0
        self._square_sum = 0.0

    def add_values(self, values: pd.Series, class_indices: Array) -> None:
        ranks, _ = pd.factorize(values, sort=True)
        directions = 3 * np.sign(np.diff(ranks)) + np.sign(np.diff(class_indices)) + 4
        self.step_counts += np.bincount(directions, minlength=9).reshape(3, 3)
        if values.dtype == float:
            self._increment_count += int(np.count_nonzero(np.diff(values) == 1))
        class_means = np.bincount(class_indices, ranks) / np.bincount(class_indices).clip(1)
        residuals = ranks - class_means[class_indices]
        self._lagged_product_sum += residuals[1:] @ residuals[:-1]
        self._square_sum += residuals @ residuals

    @property
    def change_count(self) -> int:
        return int(self.step_counts[::2].sum())

    @property
    def is_row_number(self) -> bool:
        return bool(self._increment_count >= (1 - MAX_UNSORTED_FRACTION) * self.step_counts.sum())

    @property
    def autocorrelation(self) -> float:
        """The lag-1 autocorrelation of the ranks around their class means. NaN if they do not vary."""
        return self._lagged_product_sum / self._square_sum if self._square_sum else math.nan

    def is_monotonic(self, tolerance: float = MAX_LATE_FRACTION) -> bool:
        return bool(self.change_count and self._reversal_counts.sum() <= tolerance * self.change_count)

    def is_chronological(self) -> bool:
        """Whether the column is monotonic even where the label changes. A stable sort by label reverses it there."""
        reversal_count = self._reversal_counts[::2].sum()
        return self.is_monotonic() and bool(reversal_count <= 2 * MAX_LATE_FRACTION * self.step_counts[:, ::2].sum())

    @property
    def _reversal_counts(self) -> Array:
        """The row of `step_counts` for the column's less frequent direction."""
        return np.asarray(min(self.step_counts[::2], key=np.sum))


class OrderDetector:
    """Accumulates the statistics of a file's order, in memory that does not grow with `total_rows`."""

    def __init__(
        self, columns: Sequence[str], time_columns: Collection[str], total_rows: int, class_count: int
    ) -> None:
        self.row_count = 0
        self._total_rows = total_rows
        self._time_columns = time_columns
        self._steps_by_column = {name: _ColumnSteps() for name in [*columns[:MAX_COLUMNS], *time_columns]}
        segment_count = np.clip(total_rows // MIN_SEGMENT_ROWS, MIN_SEGMENT_COUNT, MAX_SEGMENT_COUNT)
        self._segment_class_counts = np.zeros((segment_count, class_count), int)
        self._label_change_count = 0
        self._run_starts = np.empty(0, int)
        self._run_classes = np.empty(0, int)
        self._last_row: pd.DataFrame | None = None
        self._last_class_index = np.empty(0, int)

    @property
    def class_counts(self) -> Array:
        return np.asarray(self._segment_class_counts.sum(0))

    def add_rows(self, X: pd.DataFrame, class_indices: Array) -> None:
        """Add the next rows. `class_indices` must follow the sort order of the labels."""
        row_indices = self.row_count + np.arange(len(class_indices))
        segments = row_indices * len(self._segment_class_counts) // self._total_rows
        np.add.at(self._segment_class_counts, (segments, class_indices), 1)
        self.row_count += len(class_indices)

        X = pd.concat([self._last_row, X[list(self._steps_by_column)]])
        class_indices = np.concatenate([self._last_class_index, class_indices])
        self._last_row = X.iloc[-1:]
        self._last_class_index = class_indices[-1:]
        for name, steps in self._steps_by_column.items():
            steps.add_values(X[name], class_indices)

        change_offsets = np.flatnonzero(np.diff(class_indices)) + 1
        self._label_change_count += len(change_offsets)
        run_starts = self.row_count - len(class_indices) + change_offsets
        self._run_starts = np.concatenate([self._run_starts, run_starts])[:MAX_STORED_RUNS]
        self._run_classes = np.concatenate([self._run_classes, class_indices[change_offsets]])[:MAX_STORED_RUNS]

    def find_monotonic_columns(self) -> set[str]:
        return {name for name, steps in self._steps_by_column.items() if steps.is_monotonic()}

    def classify_order(self) -> LabelOrder:
        expected_change_count = (self.row_count - 1) * _compute_gini_impurity(self.class_counts)
        if not expected_change_count:
            return LabelOrder(0.0)
        missing_change_count = expected_change_count - self._label_change_count
        kappa = missing_change_count / expected_change_count
        # The variance of the number of changes is below its mean, so this test is conservative.
        if kappa < MIN_KAPPA or missing_change_count < MIN_RUNS_TEST_STATISTIC * math.sqrt(expected_change_count):
            return LabelOrder(kappa)
        if self._label_change_count < MAX_SORTED_RUNS_PER_CLASS * len(self.class_counts):
            return LabelOrder(kappa, "label")
        is_chronological = any(self._steps_by_column[name].is_chronological() for name in self._time_columns)
        if not is_chronological and self._has_regular_blocks():
            return LabelOrder(kappa, "blocks")
        if column := self._find_column_with_sorted_groups():
            return LabelOrder(kappa, "groups", column)
        if is_chronological:
            return LabelOrder(kappa)
        is_label_positional = self._compute_segment_tau() >= MIN_SEGMENT_TAU
        if column := self._find_column_with_pure_groups() or (self._find_sort_key() if is_label_positional else None):
            return LabelOrder(kappa, "column", column)
        if (is_label_positional or kappa >= LONG_RUN_KAPPA) and not self._are_features_autocorrelated():
            return LabelOrder(kappa, "runs")
        return LabelOrder(kappa)

    def _list_grouping_columns(self) -> list[tuple[str, _ColumnSteps]]:
        """Return the columns that divide the file into groups: runs of several rows with one value."""
        max_change_count = self.row_count / MIN_GROUP_ROWS
        return [item for item in self._steps_by_column.items() if item[1].change_count <= max_change_count]

    def _find_column_with_sorted_groups(self) -> str | None:
        """Return a column within whose groups the label changes in only one direction."""
        for name, steps in self._list_grouping_columns():
            reversal_count, forward_count = sorted(steps.step_counts[1, ::2])
            if forward_count >= MIN_GROUP_COUNT and reversal_count <= MAX_UNSORTED_FRACTION * forward_count:
                return name
        return None

    def _find_column_with_pure_groups(self) -> str | None:
        """Return a sorted column within whose groups the label is constant."""
        for name, steps in self._list_grouping_columns():
            is_pure = steps.step_counts[1, ::2].sum() <= MAX_UNSORTED_FRACTION * self._label_change_count
            if is_pure and steps.is_monotonic(MAX_UNSORTED_FRACTION):
                return name
        return None

    def _find_sort_key(self) -> str | None:
        for name, steps in self._steps_by_column.items():
            if steps.is_monotonic(MAX_UNSORTED_FRACTION) and not steps.is_row_number:
                return name
        return None

    def _compute_segment_tau(self) -> float:
        """Return Goodman and Kruskal's tau: the fraction of the label's impurity that a row's segment explains."""
        segment_sizes = self._segment_class_counts.sum(1)
        impurities = list(map(_compute_gini_impurity, self._segment_class_counts))
        return float(1 - np.average(impurities, weights=segment_sizes) / _compute_gini_impurity(self.class_counts))

    def _has_regular_blocks(self) -> bool:
        """Whether the runs of the most frequent class start at regular intervals."""
        intervals = np.diff(self._run_starts[self._run_classes == self.class_counts.argmax()])
        if len(intervals) < 2:
            return False
        # With few intervals, a low variation also occurs by chance.
        max_variation = MAX_BLOCK_VARIATION * min(1, len(intervals) / MIN_GROUP_COUNT)
        return bool(intervals.std() <= max_variation * intervals.mean())

    def _are_features_autocorrelated(self) -> bool:
        """Whether consecutive rows resemble each other more than their labels explain, as in a time series."""
        autocorrelations = [
            steps.autocorrelation
            for steps in self._steps_by_column.values()
            if not (steps.is_monotonic() or math.isnan(steps.autocorrelation))
        ]
        return bool(autocorrelations and np.median(autocorrelations) >= MIN_AUTOCORRELATION)


def _compute_gini_impurity(class_counts: Array) -> float:
    """Return the probability that two random rows have different labels."""
    fractions = class_counts / max(class_counts.sum(), 1)
    return float(1 - fractions @ fractions)
