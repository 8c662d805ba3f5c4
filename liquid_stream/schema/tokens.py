"""Convert hashed categories and words to tokens, and merge them with the numeric features into one block."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._jit.dispatcher import kernel
from ..numerics.arrays import Array, find_nonzero_indices
from ..parsing.rows_builder import SparseEntries
from .block import NO_TOKENS, TOKEN_DTYPE, Block
from .columns import ColumnRegistry
from .features import TEXT_HASH_BUCKETS, FeatureRegistry, compute_column_salt
from .parsed_batch import ParsedBatch
from .target_encoder import TARGET_ENCODING_SIZE, TARGET_PRIOR_WEIGHT, TargetEncoder


def extract_tokens(parsed: ParsedBatch, columns: ColumnRegistry, features: FeatureRegistry) -> Array:
    """Return the tokens of `parsed`, sorted by row. Their order does not depend on the order of the input columns."""
    if not parsed.column_keys:
        return NO_TOKENS
    sorted_columns = sorted(parsed.column_keys, key=lambda column: compute_column_salt(column.name))
    names, rows_per_column, keys_per_column = zip(*sorted_columns, strict=True)
    unsalted_keys = np.frombuffer(bytearray().join(keys_per_column), np.int64)
    token_counts = np.array([len(rows) for rows in rows_per_column])
    token_rows = np.concatenate(rows_per_column)
    column_metadata = describe_token_columns(names, columns)
    return build_tokens(features, column_metadata, token_counts, token_rows, unsalted_keys, len(parsed.numeric_rows))


def describe_token_columns(names: Sequence[Hashable], columns: ColumnRegistry) -> Array:
    """Return an array of shape (len(names), 3) with each column's index, its salt, and whether it is text."""
    column_metadata = [
        (columns.indices[name], compute_column_salt(name), columns.column_types[name].kind == "text") for name in names
    ]
    return np.array(column_metadata, np.int64).reshape(-1, 3)


@kernel
def build_tokens(
    features: FeatureRegistry,
    column_metadata: Array,
    token_counts: Array,
    token_rows: Array,
    unsalted_keys: Array,
    n_rows: int,
) -> Array:
    """Salt the keys of several columns, look up their features, and sort them by row.

    Parameters
    ----------
    features : FeatureRegistry
    column_metadata : ndarray of shape (n_columns, 3)
        The result of `describe_token_columns`.
    token_counts : ndarray of shape (n_columns,)
        The number of tokens in each column.
    token_rows, unsalted_keys : ndarray of shape (n_tokens,)
        The row index and the hash of each token, grouped by column.
    n_rows : int

    Returns
    -------
    ndarray of shape (n_tokens,) and dtype TOKEN_DTYPE
    """
    tokens = np.empty(len(unsalted_keys), TOKEN_DTYPE)
    feature_keys = features.token_keys
    feature_indices = features.token_feature_indices

    # A counting sort: `offsets[row]` is the index at which the row's next token is written.
    offsets = np.zeros(n_rows + 1, np.int64)
    for row in token_rows:
        offsets[row + 1] += 1
    for row in range(n_rows):
        offsets[row + 1] += offsets[row]

    start = 0
    for j in range(len(column_metadata)):
        stop = start + token_counts[j]
        column = column_metadata[j, 0]
        salt = column_metadata[j, 1]
        is_text = column_metadata[j, 2]
        is_aggregated = features.is_aggregated(column)
        whole_token_counts = np.zeros(n_rows, np.int64)
        for i in range(start, stop):
            whole_token_counts[token_rows[i]] += unsalted_keys[i] & 1  # the lowest bit is 0 for a character n-gram
        for i in range(start, stop):
            row = token_rows[i]
            key = unsalted_keys[i]
            identifier = (key >> 8) % TEXT_HASH_BUCKETS if is_text else key
            feature_key = identifier ^ salt

            # A branchless binary search, which avoids mispredictions.
            index = 0
            remaining = len(feature_keys)
            while remaining > 1:
                half = remaining // 2
                index += half * (feature_keys[index + half] <= feature_key)
                remaining -= half

            token = tokens[offsets[row]]
            token.row = row
            token.column = column
            token.key = key ^ salt
            token.cell_fraction = (key & 1) / whole_token_counts[row]
            token.feature_index = feature_indices[index] if remaining and feature_keys[index] == feature_key else -1
            token.is_aggregated = is_aggregated and token.feature_index < 0
            offsets[row] += 1
        start = stop
    return tokens


@kernel
def assemble_block(
    dense_block: Block,
    start_row: int,
    entries: SparseEntries,
    features: FeatureRegistry,
    target_encoder: TargetEncoder,
    n_classes: int,
) -> tuple[Block, Array]:
    """Merge the dense values, sparse entries and tokens of consecutive rows into one block.

    A token sets its feature, if it has one, to 1, and its column's `rate` features to its label rates.

    Parameters
    ----------
    dense_block : Block
        The dense values and the tokens. The tokens' row indices are relative to the batch.
    start_row : int
        The batch index of the block's first row.
    entries : SparseEntries
        The sparse values by feature index, with row indices relative to the batch.
    features : FeatureRegistry
    target_encoder : TargetEncoder
    n_classes : int

    Returns
    -------
    block : Block
        Its tokens' row indices are relative to the block.
    known_mask : ndarray of shape (n_tokens,)
        Whether each token was seen before.
    """
    dense_indices, dense_values, batch_tokens = dense_block
    one_hot_counts = features.one_hot_counts
    rate_starts = features.rate_feature_starts
    slots = target_encoder.slots
    residual_sums = target_encoder.residual_sums
    n_rates = min(n_classes, TARGET_ENCODING_SIZE) if n_classes > 2 else 1  # of two rates, one is redundant
    tokens: Any = batch_tokens.copy()
    slot_indices = target_encoder.find_slots(tokens)
    known_mask = np.empty(len(tokens), np.bool_)

    # Find the features in use. Here and below, an extra last element absorbs the writes to feature index -1.
    is_used = np.zeros(len(features.roles) + 1, np.bool_)
    for indices in (dense_indices, entries.columns):
        for feature in indices:
            is_used[feature] = True
    for i, token in enumerate(tokens):
        token.row -= start_row
        is_used[token.feature_index] = True
        # Snapshot format 1 had no counts, so a category from it has a one-hot feature but no slot.
        known_mask[i] = slot_indices[i] >= 0 or (token.feature_index >= 0 and one_hot_counts[token.column] > 0)
        if min(slot_indices[i], rate_starts[token.column]) >= 0:
            for k in range(n_rates):
                is_used[rate_starts[token.column] + k] = True
    feature_indices = find_nonzero_indices(is_used[:-1])

    # `local_indices` maps a feature index to its index along the first axis of `values`.
    local_indices = np.empty(len(is_used), np.int64)
    local_indices[-1] = len(feature_indices)
    for local_index, feature in enumerate(feature_indices):
        local_indices[feature] = local_index

    values = np.empty((len(feature_indices) + 1, dense_values.shape[1]))
    values[:] = np.nan
    for j in range(len(dense_indices)):
        for i in range(dense_values.shape[1]):
            values[local_indices[dense_indices[j]], i] = dense_values[j, i]
    for i in range(len(entries.rows)):
        values[local_indices[entries.columns[i]], entries.rows[i] - start_row] = entries.values[i]
    for i, token in enumerate(tokens):
        values[local_indices[token.feature_index], token.row] = 1
        slot = slot_indices[i]
        if min(slot, rate_starts[token.column]) >= 0:
            for k in range(n_rates):
                rate = residual_sums[slot, k] / (slots[slot].weight + np.float32(TARGET_PRIOR_WEIGHT))
                values[local_indices[rate_starts[token.column] + k], token.row] = rate
    return Block(feature_indices, values[:-1], tokens), known_mask
