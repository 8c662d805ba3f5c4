"""The order in which the rows of a batch that is sorted by label are learned.

Each class of a sorted batch looks like a new context, which causes false drifts and biases the class priors. Its rows
are therefore learned with the classes interleaved.
"""

from collections.abc import Iterator

import numpy as np

from ..numerics.arrays import Array
from ..schema.batch import Batch
from ..schema.monotonic_features import update_trend

MIN_EXPECTED_CHANGES = 20
"""With fewer label changes expected between adjacent rows, a batch can be sorted by chance."""
MAX_CHANGE_RATIO = 0.1
"""A sorted batch has less than this fraction of the label changes that are expected in a random order."""
MIN_SEGMENT_ROWS = 256
"""The minimum mean length of a sorted batch's segments. Autocorrelated labels form shorter ones."""


def find_interleaved_order(y: Array) -> Array | None:
    """Return the row indices that interleave the class indices `y`, or None if they are not sorted.

    The batch is divided into maximal segments in which each class is one run. A row stays within its segment, so a
    drift between segments keeps its row index, and the rows of each class keep their order.
    """
    row_count = len(y)
    if row_count < MIN_SEGMENT_ROWS:
        return None
    change_mask = y[1:] != y[:-1]
    if not _has_few_changes(y, int(np.count_nonzero(change_mask))):
        return None
    run_starts = np.append(0, np.flatnonzero(change_mask) + 1)
    run_segments = _assign_segments(y[run_starts].tolist())
    if row_count < MIN_SEGMENT_ROWS * (run_segments[-1] + 1):
        return None
    run_lengths = np.diff(run_starts, append=row_count)
    row_runs = np.repeat(np.arange(len(run_starts)), run_lengths)
    run_offsets = np.arange(row_count) - run_starts[row_runs]
    run_quantiles = (run_offsets + 0.5) / run_lengths[row_runs]
    return np.lexsort((run_quantiles, run_segments[row_runs]))


def find_clock_features(batch: Batch, trends: Array) -> list[int]:
    """Return the features that would be clocks after `batch` in its given order. `trends` is not modified."""
    clock_features = []
    for feature, values in _iter_frequent_features(batch, trends["is_monitored"]):
        trend = trends[feature].copy()
        update_trend(trend, values.astype(float), True)
        if trend["is_clock"]:
            clock_features.append(feature)
    return clock_features


def _has_few_changes(y: Array, change_count: int) -> bool:
    """Return whether `change_count` is far below the expected number of label changes in a permutation of `y`."""
    if change_count >= MAX_CHANGE_RATIO * len(y):  # the expected number is below `len(y)`
        return False
    class_counts = np.bincount(y)
    expected_count = len(y) - int(class_counts @ class_counts) / len(y)
    return expected_count >= MIN_EXPECTED_CHANGES and change_count < MAX_CHANGE_RATIO * expected_count


def _assign_segments(run_classes: list[int]) -> Array:
    """Return each run's segment index. A segment ends before a run whose class it already contains."""
    run_segments = np.empty(len(run_classes), np.int64)
    segment = 0
    segment_classes: set[int] = set()
    for run, class_index in enumerate(run_classes):
        if class_index in segment_classes:
            segment += 1
            segment_classes.clear()
        segment_classes.add(class_index)
        run_segments[run] = segment
    return run_segments


def _iter_frequent_features(batch: Batch, feature_mask: Array) -> Iterator[tuple[int, Array]]:
    """Yield the index and values of each feature in `feature_mask` that is dense, or in at least half of the rows."""
    for feature, input_index in zip(batch.feature_indices.tolist(), batch.input_indices, strict=True):
        if feature_mask[feature]:
            yield feature, batch.values[input_index]
    entries = batch.sparse_entries
    entry_counts = np.bincount(entries.columns[entries.columns >= 0], minlength=len(feature_mask))
    for feature in np.flatnonzero(feature_mask & (2 * entry_counts >= len(batch))).tolist():
        yield feature, entries.values[entries.columns == feature]
