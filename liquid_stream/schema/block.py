"""The input of the learners: a few rows in feature-major layout."""

from typing import NamedTuple

import numpy as np

from .._jit.dispatcher import kernel
from ..numerics.arrays import Array

NUMBER_ROLE = 0
"""The feature is a numeric value."""
TOKEN_ROLE = 1
"""The feature indicates the presence of a token."""
LOCAL_ROLE = 2
"""The feature is informative only within a context."""

TOKEN_DTYPE = np.dtype(
    [
        ("row", np.int64),
        ("column", np.int64),
        ("key", np.int64),
        ("cell_fraction", float),
        ("feature_index", np.int64),
        ("is_aggregated", np.bool_),
    ],
    align=True,
)
"""A category, a word or a character n-gram.

`key` is its salted hash. `cell_fraction` is one over the number of whole tokens in its cell, or 0 for an n-gram.
`feature_index` is -1 if the token has no feature. `is_aggregated` marks such a token of an id that other columns
aggregate; see `aggregated_ids`.
"""
NO_TOKENS = np.zeros(0, TOKEN_DTYPE)


class Block(NamedTuple):
    """A few rows, dense over the features that they use.

    Attributes
    ----------
    feature_indices : ndarray of shape (n_features,)
        In ascending order.
    values : ndarray of shape (n_features, n_rows)
        C-contiguous. NaN marks a missing value.
    tokens : ndarray of shape (n_tokens,) and dtype TOKEN_DTYPE
        Sorted by row.
    """

    feature_indices: Array
    values: Array
    tokens: Array = NO_TOKENS

    @kernel
    def select_rows(self, row_indices: Array) -> Block:
        """Return a block of the rows at `row_indices`, which must be strictly ascending."""
        feature_indices, values, tokens = self
        if len(row_indices) == values.shape[1]:
            return self
        selected_values = np.empty((len(values), len(row_indices)), values.dtype)
        selected_tokens = np.empty(len(tokens), TOKEN_DTYPE)
        for j in range(len(values)):
            for i in range(len(row_indices)):
                selected_values[j, i] = values[j, np.uint64(row_indices[i])]
        new_row = 0
        token_count = 0
        for token in tokens:
            while new_row < len(row_indices) and row_indices[new_row] < token.row:
                new_row += 1
            if new_row < len(row_indices) and row_indices[new_row] == token.row:
                selected_tokens[token_count] = token
                selected_tokens[token_count].row = new_row
                token_count += 1
        return Block(feature_indices, selected_values, selected_tokens[:token_count])

    @kernel
    def drop_features(self, drop_mask: Array) -> Block:
        """Return a block without the features that `drop_mask` marks. Indices beyond the mask's end are retained."""
        feature_indices, values, tokens = self
        retained_indices = np.empty(len(feature_indices), np.int64)
        retained_values = np.empty(values.shape, values.dtype)
        retained_count = 0
        for j in range(len(feature_indices)):
            if feature_indices[j] >= len(drop_mask) or not drop_mask[feature_indices[j]]:
                retained_indices[retained_count] = feature_indices[j]
                for i in range(values.shape[1]):
                    retained_values[retained_count, i] = values[j, i]
                retained_count += 1
        return Block(retained_indices[:retained_count], retained_values[:retained_count], tokens)
