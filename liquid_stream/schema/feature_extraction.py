"""Find the new features of a parsed batch, and extract the values of its numeric features."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from .._jit.dispatcher import kernel
from ..numerics.arrays import Array, find_nonzero_indices, pad_array, splitmix64
from ..parsing.rows_builder import SparseEntries
from .batch import NO_ENTRIES
from .column_presence import ColumnPresence
from .columns import OVERFLOW_COLUMN, ColumnRegistry
from .features import CYCLE_PERIODS, TEXT_HASH_BUCKETS, DerivedFeature, FeatureRegistry, compute_column_salt
from .parsed_batch import ParsedBatch
from .target_encoder import TARGET_ENCODING_SIZE, TargetEncoder

MIN_OBSERVED_CYCLES = 3
"""A date column gets the features of a cycle (day or week) once its values span this many periods."""
FIRST_MONDAY_EPOCH_SECONDS = 4 * 86_400
FEATURES_PER_CYCLE = 3
"""The phase, its sine and its cosine."""
MAX_FEATURES_PER_DATE = 1 + FEATURES_PER_CYCLE * len(CYCLE_PERIODS)
ONE_HOT_GROWTH_SCALE = 4
"""In a column with n one-hot features, a category gets one once it has occurred (n / ONE_HOT_GROWTH_SCALE)² times.

So the first few categories get one on their first occurrence, and n grows much more slowly than the number of rows.
"""
ID_COLUMN_UNSEEN_FRACTION = 0.1
"""A column is treated as ids while more than this fraction of its values are unseen. Ids are only target-encoded."""

_PERIOD_SECONDS = tuple(CYCLE_PERIODS.values())


def iter_new_numeric_features(
    parsed: ParsedBatch, columns: ColumnRegistry, features: FeatureRegistry
) -> Iterator[Hashable]:
    """Yield the number, date and vector features of `parsed` that are not in `features`. Names may repeat."""
    for name in dict.fromkeys([*parsed.new_columns, *parsed.numbers]):
        if name in features.indices or not columns.get_column_type(name).has_number:
            continue
        numbers = parsed.numbers.get(name)
        if numbers is None or not np.isnan(numbers.values).all():
            yield name

    # An existing column has no feature yet if it has held only missing-value markers.
    numeric_rows = parsed.numeric_rows
    if any(name not in features.indices for name in numeric_rows.names + numeric_rows.sparse_names):
        value_counts = numeric_rows.count_values()
        for name in value_counts.keys() - numeric_rows.non_numeric_columns.keys():
            lacks_feature = name in columns.indices and name not in features.indices
            if value_counts[name] and lacks_feature and columns.is_plain_numeric(name):
                yield name

    for name, (rows, matrix) in parsed.vectors.items():
        role = f"vector:{matrix.shape[1]}"
        if len(rows) and DerivedFeature(name, role, 0) not in features.indices:
            yield from (DerivedFeature(name, role, i) for i in range(matrix.shape[1]))


def iter_new_cycle_features(
    parsed: ParsedBatch, columns: ColumnRegistry, features: FeatureRegistry
) -> Iterator[DerivedFeature]:
    """Yield the cycle features for which the date columns of `parsed` newly qualify."""
    for name, (_, seconds) in parsed.numbers.items():
        if columns.get_column_type(name).kind == "date":
            yield from iter_cycle_features_for_range(name, np.fmin.reduce(seconds), np.fmax.reduce(seconds), features)


def iter_cycle_features_for_range(
    name: Hashable, min_seconds: float, max_seconds: float, features: FeatureRegistry
) -> Iterator[DerivedFeature]:
    """Yield the cycle features for which a date column newly qualifies, given the range of its new values."""
    indices = features.indices
    if DerivedFeature(name, "week", 0) in indices:
        return
    if name in indices:
        trend = features.trends[indices[name]]
        if trend["change_count"] > 1:
            min_seconds = min(trend["low"], min_seconds)
            max_seconds = max(trend["high"], max_seconds)
    for role, period in CYCLE_PERIODS.items():
        if max_seconds - min_seconds >= MIN_OBSERVED_CYCLES * period and DerivedFeature(name, role, 0) not in indices:
            yield from (DerivedFeature(name, role, i) for i in range(FEATURES_PER_CYCLE))


def find_cycle_indices(name: Hashable, features: FeatureRegistry) -> Array:
    """Return the index of a column's numeric feature, then that of each cycle's first feature. -1 marks none."""
    return features.find_indices([name, *(DerivedFeature(name, role, 0) for role in CYCLE_PERIODS)])


def iter_new_token_features(
    tokens: Array,
    columns: ColumnRegistry,
    features: FeatureRegistry,
    target_encoder: TargetEncoder,
    max_categories: int,
    remaining_capacity: int,
    admit_all: bool,
) -> Iterator[DerivedFeature]:
    """Yield the one-hot, hash bucket and target encoding features for which `tokens` newly qualify.

    Parameters
    ----------
    tokens : ndarray of shape (n_tokens,) and dtype TOKEN_DTYPE
    columns : ColumnRegistry
    features : FeatureRegistry
    target_encoder : TargetEncoder
        The source of the tokens' earlier frequencies.
    max_categories : int
        The maximum number of one-hot features per column.
    remaining_capacity : int
        The maximum number of features to yield. The buckets of `OVERFLOW_COLUMN` may exceed it.
    admit_all : bool
        Whether every category qualifies, regardless of its frequency.
    """
    frequencies, one_hot_limits, candidate_columns = find_token_candidates(
        tokens, columns.presence, features, target_encoder, max_categories, admit_all
    )
    if not len(candidate_columns):
        return
    names = list(columns.indices)
    one_hot_counts = pad_array(features.one_hot_counts, len(one_hot_limits))
    rate_starts = pad_array(features.rate_feature_starts, len(one_hot_limits), fill_value=-1)
    for column in candidate_columns.tolist():
        name = names[column]
        token_indices = np.flatnonzero((tokens["column"] == column) & (frequencies > 0))
        token_indices = token_indices[tokens["key"][token_indices].argsort()]
        unsalted_keys = tokens["key"][token_indices] ^ compute_column_salt(name)
        capacity = max(remaining_capacity, 0)
        if columns.column_types[name].kind == "text":
            buckets = np.unique((unsalted_keys >> 8) % TEXT_HASH_BUCKETS).tolist()
            if name != OVERFLOW_COLUMN:
                buckets = buckets[:capacity]
            new_features = [DerivedFeature(name, "word", bucket) for bucket in buckets]
        else:
            column_frequencies = frequencies[token_indices]
            order = np.argsort(-column_frequencies, kind="stable")
            ranks = one_hot_counts[column] + np.arange(len(order))
            is_frequent = column_frequencies[order] >= (ranks / ONE_HOT_GROWTH_SCALE) ** 2
            is_admitted = (admit_all | is_frequent) & (ranks < one_hot_limits[column])
            admitted_keys = unsalted_keys[order[is_admitted]].tolist()[:capacity]
            new_features = [DerivedFeature(name, "value", key) for key in admitted_keys]
            needs_rates = len(new_features) < len(order) and rate_starts[column] < 0
            needs_rates &= not features.is_aggregated(column)
            if needs_rates and remaining_capacity >= len(new_features) + TARGET_ENCODING_SIZE:
                new_features += (DerivedFeature(name, "rate", i) for i in range(TARGET_ENCODING_SIZE))
        remaining_capacity -= len(new_features)
        yield from new_features


@kernel
def find_token_candidates(
    tokens: Any,
    presence: ColumnPresence,
    features: FeatureRegistry,
    target_encoder: TargetEncoder,
    max_categories: int,
    admit_all: bool,
) -> tuple[Array, Array, Array]:
    """Find the columns that could gain a feature from `tokens`. See `iter_new_token_features` for the parameters.

    Returns
    -------
    frequencies : ndarray of shape (n_tokens,)
        At the first occurrence of each key that has no feature, its count in `target_encoder` plus its count in
        `tokens`. Zero elsewhere.
    one_hot_limits : ndarray of shape (n_columns,)
        The maximum number of one-hot features of each column, which is zero for a column of ids.
    candidate_columns : ndarray of shape (n_candidates,)
        The indices of the columns that could gain a feature.
    """
    records = presence.records
    one_hot_counts = features.one_hot_counts
    rate_starts = features.rate_feature_starts
    slot_indices = target_encoder.find_slots(tokens)

    frequencies = np.zeros(len(tokens))
    # An open-addressing hash table from a key to 1 + the index of its first token. Zero marks an empty bucket.
    first_tokens = np.zeros(2 * len(tokens), np.int64)
    for i, token in enumerate(tokens):
        if token.feature_index < 0:
            bucket = splitmix64(token.key) % len(first_tokens)
            while first_tokens[bucket] and tokens[first_tokens[bucket] - 1].key != token.key:
                bucket = (bucket + 1) % len(first_tokens)
            if not first_tokens[bucket]:
                first_tokens[bucket] = i + 1
                frequencies[i] = target_encoder.slots[slot_indices[i]].frequency if slot_indices[i] >= 0 else 0
            frequencies[first_tokens[bucket] - 1] += 1

    one_hot_limits = np.empty(len(records), np.int64)
    excess_unseen = np.zeros(len(records))
    for i, token in enumerate(tokens):
        is_unseen = frequencies[i] == 1
        excess_unseen[token.column] += is_unseen - ID_COLUMN_UNSEEN_FRACTION
    for column, record in enumerate(records):
        unseen_count = excess_unseen[column] + record.present_count - record.known_count
        is_id_column = unseen_count > ONE_HOT_GROWTH_SCALE + ID_COLUMN_UNSEEN_FRACTION * record.present_count
        one_hot_limits[column] = 0 if is_id_column and not admit_all else max_categories

    is_candidate = np.zeros(len(records), np.bool_)
    for i, token in enumerate(tokens):
        column = token.column
        if not frequencies[i]:
            continue
        if column >= len(rate_starts) or (rate_starts[column] < 0 and not features.is_aggregated(column)):
            is_candidate[column] = True
        elif one_hot_counts[column] < one_hot_limits[column]:
            is_candidate[column] |= frequencies[i] >= (one_hot_counts[column] / ONE_HOT_GROWTH_SCALE) ** 2
    return frequencies, one_hot_limits, find_nonzero_indices(is_candidate)


def extract_sparse_entries(parsed: ParsedBatch, features: FeatureRegistry) -> SparseEntries:
    """Return the sparse input and the parsed numbers and dates as entries by feature index, sorted by row."""
    parts = []
    input_entries = parsed.numeric_rows.sparse_entries
    if input_entries is not None:
        feature_indices = features.find_indices(parsed.numeric_rows.sparse_names)
        parts.append(input_entries._replace(columns=feature_indices[input_entries.columns]))
    for name, column in parsed.numbers.items():
        values = np.require(column.values, float, ["C", "W"])
        parts.append(_expand_cycles(column.get_row_indices(), values, find_cycle_indices(name, features)))
    if not parts:
        return NO_ENTRIES
    if len(parts) == 1 and input_entries is None and isinstance(column.rows, range | np.ndarray):
        return parts[0]  # already sorted
    entries = SparseEntries(*map(np.concatenate, zip(*parts, strict=True)))
    order = entries.rows.argsort(kind="stable")
    return SparseEntries(*(array[order] for array in entries))


@kernel
def _expand_cycles(rows: Array, values: Array, cycle_indices: Array) -> SparseEntries:
    """Return the entries that `write_cycle_entries` gives for all values of one column."""
    capacity = MAX_FEATURES_PER_DATE * len(rows)
    entries = SparseEntries(np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity))
    entry_count = 0
    for i, row in enumerate(rows):
        entry_count = write_cycle_entries(entries, entry_count, row, values[i], cycle_indices)
    return SparseEntries(entries.rows[:entry_count], entries.columns[:entry_count], entries.values[:entry_count])


@kernel
def write_cycle_entries(entries: SparseEntries, offset: int, row: int, number: float, cycle_indices: Array) -> int:
    """Write `number` to `entries` at `offset`, then its phase, sine and cosine in each cycle that has features.

    `cycle_indices` is the result of `find_cycle_indices`. Return the offset after the last entry written.
    """
    rows, feature_indices, values = entries
    rows[offset] = row
    feature_indices[offset] = cycle_indices[0]
    values[offset] = number
    offset += 1
    for cycle, period in enumerate(_PERIOD_SECONDS):
        phase = (number - FIRST_MONDAY_EPOCH_SECONDS) % period / period
        first_feature = cycle_indices[1 + cycle]
        if first_feature < 0:
            continue
        for k in range(FEATURES_PER_CYCLE):
            if k == 0:
                value = phase
            elif k == 1:
                value = np.sin(2 * np.pi * phase)
            else:
                value = np.cos(2 * np.pi * phase)
            rows[offset] = row
            feature_indices[offset] = first_feature + k
            values[offset] = value
            offset += 1
    return offset


def append_vector_features(
    feature_indices: Array, values: Array, parsed: ParsedBatch, features: FeatureRegistry
) -> tuple[Array, Array]:
    """Return `feature_indices` and `values`, of shape (n_features, n_rows), extended by the vectors of `parsed`."""
    row_count = values.shape[1]
    parts = [(feature_indices, values)] if len(feature_indices) else []
    for name, (rows, matrix) in parsed.vectors.items():
        vector_length = matrix.shape[1]
        first_feature = features.indices.get(DerivedFeature(name, f"vector:{vector_length}", 0))
        if first_feature is None:
            continue
        if len(rows) < row_count or not isinstance(rows, range):
            full_matrix = np.full((row_count, vector_length), np.nan, matrix.dtype)
            full_matrix[rows] = matrix
            matrix = full_matrix
        parts.append((np.arange(first_feature, first_feature + vector_length), matrix.T))
    if not parts:
        return feature_indices, values
    if len(parts) == 1:
        return parts[0]
    index_arrays, value_arrays = zip(*parts, strict=True)
    return np.concatenate(index_arrays), np.concatenate(value_arrays)
