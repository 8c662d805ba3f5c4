"""Detect the integer columns that hold ids or codes, which are then read as categories as well as numbers.

The label rates of a measurement are similar at adjacent values, and those of an id are not. The detector counts the
classes of each value, and tests them for this discontinuity at growing intervals.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, pad_array, splitmix64
from ..parsing.names import is_identifier_name
from ..parsing.values import MAX_MAGNITUDE, MIN_LARGE_INTEGER
from .batch import Batch
from .block import Block
from .nugget_effect import has_nugget_effect

MAX_CANDIDATES = 64
"""The maximum number of monitored columns. If a batch adds more, as with pixels, only those named like ids qualify."""
MAX_COUNTED_VALUES = 1_024
"""Only the first this many distinct values of a column are counted."""
CLASS_BUCKETS = 8
"""Class indices are counted modulo this number."""
MIN_DISTINCT_VALUES = 17
"""With fewer values, trees and splines isolate each one, so a category reading adds nothing."""
MAX_MINORITY_ROWS = 8_192
MAX_MONITORED_ROWS = 2**20
"""Monitoring stops after this many rows, or once `MAX_MINORITY_ROWS` counted rows lie outside the largest class."""
MIN_FINGERPRINT_COLUMNS = 8
"""Rows that agree in this many candidates are copies, as in a second pass over a file. Copies share their label, which
would make every column look like an id, so only the first is counted."""
FINGERPRINT_BITS = 2**17
MIN_TEST_INTERVAL_ROWS = 16
"""Tests are this many rows apart, plus a quarter of the age of the newest candidate."""

CANDIDATE_DTYPE = np.dtype(
    [
        ("feature", np.int64),
        ("first_row", np.int64),
        ("distinct_count", np.int64),
        ("has_identifier_name", np.bool_),
        ("has_fraction", np.bool_),
    ],
    align=True,
)
ENTRY_DTYPE = np.dtype([("value", float), ("feature", np.int32), ("row_count", np.int32)])
"""`row_count` is 0 in an empty entry."""


class IdentifierDetector(JitStruct):
    """The class counts of the values of some integer features.

    Attributes
    ----------
    candidates : ndarray of shape (n_candidates,) and dtype CANDIDATE_DTYPE
        The monitored features, in ascending order.
    entries : ndarray of shape (capacity,) and dtype ENTRY_DTYPE
        An open-addressing hash table, keyed by feature and value.
    class_counts : ndarray of shape (capacity, CLASS_BUCKETS)
    row_filter : ndarray of shape (FINGERPRINT_BITS / 8,), or empty
        A Bloom filter, with one hash function, of the rows that were counted.
    entry_count : int
        The number of entries in use.
    row_count : int
        The number of rows that were added while there were candidates.
    next_test_row : int
        The `row_count` from which the next test is due.
    """

    candidates: Array = np.zeros(0, CANDIDATE_DTYPE)
    entries: Array = np.zeros(0, ENTRY_DTYPE)
    class_counts: Array = np.zeros((0, CLASS_BUCKETS), np.int32)
    row_filter: Array = np.zeros(0, np.uint8)
    entry_count = 0
    row_count = 0
    next_test_row = 0

    def add_candidates(self, names_by_feature: Mapping[int, Hashable], batch: Batch) -> None:
        """Monitor those of the new numeric features that have only integers in `batch`."""
        if not names_by_feature:
            return
        capacity = MAX_CANDIDATES - len(self.candidates)
        features = sorted(names_by_feature.keys() - batch.find_fractional_features())
        named_features = [feature for feature in features if is_identifier_name(names_by_feature[feature])]
        if len(features) > capacity:
            features = named_features[: max(capacity + MAX_CANDIDATES, 0)]
        if not features:
            return
        new_candidates = np.zeros(len(features), CANDIDATE_DTYPE)
        new_candidates["feature"] = features
        new_candidates["first_row"] = self.row_count
        new_candidates["has_identifier_name"] = np.isin(features, named_features)
        first_test_row = self.row_count + MIN_TEST_INTERVAL_ROWS
        self.next_test_row = min(self.next_test_row, first_test_row) if len(self.candidates) else first_test_row
        self.candidates = np.concatenate([self.candidates, new_candidates], dtype=CANDIDATE_DTYPE)
        if len(self.candidates) >= MIN_FINGERPRINT_COLUMNS:
            self.row_filter = pad_array(self.row_filter, FINGERPRINT_BITS // 8)

    def learn_batch(self, batch: Batch, y: Array) -> list[int]:
        """Count a batch with class indices `y`, and return the features that are newly found to be identifiers."""
        if not (len(self.candidates) and len(y)):
            return []
        self.add_block(batch.select_features(self.candidates["feature"].copy()), y)
        return self._test_candidates() if self.row_count >= self.next_test_row else []

    @kernel
    def try_add_row(self, block: Block, y: Array) -> bool:
        """Count a block of one row. If a test would then be due, which needs `learn_batch`, return False instead."""
        if len(self.candidates):
            if self.row_count + 1 >= self.next_test_row:
                return False
            self.add_block(block, y)
        return True

    @kernel
    def add_block(self, block: Block, y: Array) -> None:
        """Count the candidates' values in `block`, given its class indices `y`."""
        feature_indices, values, _ = block
        self.row_count += len(y)
        block_indices = np.empty(len(self.candidates), np.int64)
        j = 0
        for k, candidate in enumerate(self.candidates):
            while j < len(feature_indices) and feature_indices[j] < candidate.feature:
                j += 1
            block_indices[k] = j if j < len(feature_indices) and feature_indices[j] == candidate.feature else -1
        copy_mask = self._detect_copies(values, block_indices)
        for k, candidate in enumerate(self.candidates):
            j = block_indices[k]
            if j < 0 or candidate.has_fraction:
                continue
            max_entry_count = self.entry_count + min(len(y), MAX_COUNTED_VALUES - candidate.distinct_count)
            if 4 * max_entry_count >= 3 * len(self.entries):
                self._resize_table(2 * max_entry_count + 1)
            entries = self.entries
            class_counts = self.class_counts
            for i in range(len(y)):
                value = values[j, i]
                if not abs(value) < MAX_MAGNITUDE:
                    continue
                if value != np.floor(value):
                    candidate.has_fraction = True
                    break
                if copy_mask[i] and not (candidate.has_identifier_name or abs(value) >= MIN_LARGE_INTEGER):
                    continue
                index = _find_entry(entries, candidate.feature, value)
                entry = entries[index]
                if not entry.row_count:
                    if candidate.distinct_count == MAX_COUNTED_VALUES:
                        continue
                    candidate.distinct_count += 1
                    self.entry_count += 1
                    entry.feature = candidate.feature
                    entry.value = value
                entry.row_count += 1
                class_counts[index, y[i] % CLASS_BUCKETS] += 1

    @kernel
    def _detect_copies(self, values: Array, block_indices: Array) -> Array:
        """Add each row to `row_filter`, and return a mask of those that it already contained."""
        copy_mask = np.zeros(values.shape[1], np.bool_)
        if len(block_indices) < MIN_FINGERPRINT_COLUMNS:
            return copy_mask
        for row in range(len(copy_mask)):
            fingerprint = 0
            for j in block_indices:
                value = values[j, row] if j >= 0 else np.nan
                value_bits = int(value % 2**52) if abs(value) < MAX_MAGNITUDE else -1
                fingerprint = splitmix64(fingerprint + value_bits)
            byte_index = fingerprint % FINGERPRINT_BITS // 8
            bit = 1 << fingerprint % 8
            copy_mask[row] = self.row_filter[byte_index] & bit != 0
            self.row_filter[byte_index] |= bit
        return copy_mask

    def _resize_table(self, capacity: int) -> None:
        """Rehash the entries of the current candidates into a table of `capacity` entries."""
        is_retained = (self.entries["row_count"] > 0) & np.isin(self.entries["feature"], self.candidates["feature"])
        entries = self.entries[is_retained]
        class_counts = self.class_counts[is_retained]
        self.entries = np.zeros(capacity, ENTRY_DTYPE)
        self.class_counts = np.zeros((capacity, CLASS_BUCKETS), np.int32)
        self.entry_count = len(entries)
        self.class_counts[_insert_entries(self.entries, entries)] = class_counts

    def _test_candidates(self) -> list[int]:
        """Return the features that are identifiers, and stop monitoring them and those that cannot become one."""
        candidates = self.candidates
        entry_indices = np.flatnonzero(self.entries["row_count"])
        order = np.lexsort((self.entries["value"][entry_indices], self.entries["feature"][entry_indices]))
        is_identifier, minority_counts = self._evaluate_candidates(entry_indices[order])
        is_expired = (minority_counts >= MAX_MINORITY_ROWS) | (
            self.row_count - candidates["first_row"] >= MAX_MONITORED_ROWS
        )
        is_retained = ~(is_identifier | is_expired | candidates["has_fraction"])
        if not is_retained.all():
            self.candidates = candidates[is_retained]
            self._resize_table(2 * int(self.candidates["distinct_count"].sum()))
        newest_age = self.row_count - int(self.candidates["first_row"].max(initial=0))
        self.next_test_row = self.row_count + MIN_TEST_INTERVAL_ROWS + newest_age // 4
        return list(candidates["feature"][is_identifier].tolist())

    @kernel
    def _evaluate_candidates(self, entry_indices: Array) -> tuple[Array, Array]:
        """Return whether each candidate is an identifier, and its number of counted rows outside the largest class.

        `entry_indices` lists the entries in use, sorted by feature and value. An id is useful only if it recurs. Given
        that, a name like an id's or a value too large for a float is sufficient.
        """
        is_identifier = np.zeros(len(self.candidates), np.bool_)
        minority_counts = np.zeros(len(self.candidates), np.int64)
        start = 0
        for j, candidate in enumerate(self.candidates):
            distinct_count = candidate.distinct_count
            class_counts = np.empty((distinct_count, CLASS_BUCKETS))
            class_totals = np.zeros(CLASS_BUCKETS, np.int64)
            has_large_value = False
            for i in range(distinct_count):
                index = entry_indices[start + i]
                has_large_value |= abs(self.entries[index].value) >= MIN_LARGE_INTEGER
                for k in range(CLASS_BUCKETS):
                    class_counts[i, k] = self.class_counts[index, k]
                    class_totals[k] += self.class_counts[index, k]
            start += distinct_count
            minority_counts[j] = class_totals.sum() - class_totals.max()
            if class_totals.sum() > distinct_count and not candidate.has_fraction:
                is_identifier[j] = (
                    has_large_value
                    or (candidate.has_identifier_name and distinct_count > 2)
                    or (distinct_count >= MIN_DISTINCT_VALUES and has_nugget_effect(class_counts))
                )
        return is_identifier, minority_counts


@inline_kernel
def _find_entry(entries: Any, feature: int, value: float) -> int:
    """Return the index of the entry for `feature` and `value`, or of the empty entry that it would take."""
    magnitude: Any = np.uint64(abs(value))
    index = splitmix64(splitmix64(magnitude) + feature) % len(entries)
    while entries[index].row_count and (entries[index].value != value or entries[index].feature != feature):
        index = (index + 1) % len(entries)
    return index


@kernel
def _insert_entries(table: Any, entries: Any) -> Array:
    """Copy distinct `entries` into the hash table `table`, and return their indices in it."""
    indices = np.empty(len(entries), np.int64)
    for i, entry in enumerate(entries):
        indices[i] = _find_entry(table, entry.feature, entry.value)
        table[indices[i]] = entry
    return indices
