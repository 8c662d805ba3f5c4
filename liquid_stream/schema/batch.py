"""Encoded rows, and their division into blocks."""

import bisect

import numpy as np

from ..numerics.arrays import Array
from ..parsing.rows_builder import SparseEntries
from .block import NO_TOKENS, Block

SPARSE_BLOCK_ROWS = 32
"""The maximum block size for very sparse batches.

A block is dense over the features that its rows use, so short blocks keep the cost proportional to the non-zeros.
"""
NO_ENTRIES = SparseEntries(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
_SINGLE_ROW_SLICES = [slice(0, 1)]


class Batch:
    """Rows whose columns have been mapped to a schema's feature indices.

    Attributes
    ----------
    feature_indices : ndarray of shape (n_features,)
        The indices of the dense features, in ascending order.
    values : ndarray of shape (n_dense_inputs, n_rows)
        The dense values, in input order.
    feature_order : ndarray of shape (n_features,) or None
        The values of feature `feature_indices[i]` are `values[feature_order[i]]`. If None, they are `values[i]`.
    sparse_entries : SparseEntries
        The numbers outside `values`, sorted by row. Their `columns` are feature indices.
    tokens : ndarray of shape (n_tokens,) and dtype TOKEN_DTYPE
        The categories and words, sorted by row.
    """

    __slots__ = ("feature_indices", "feature_order", "sparse_entries", "tokens", "values")

    def __init__(self, feature_indices: Array, values: Array, feature_order: Array | None = None) -> None:
        self.feature_indices = feature_indices
        self.values = values
        self.feature_order = feature_order
        self.sparse_entries = NO_ENTRIES
        self.tokens = NO_TOKENS

    def __len__(self) -> int:
        return int(self.values.shape[1])

    @property
    def has_sparse_data(self) -> bool:
        """Whether the batch has sparse entries or tokens."""
        return self.sparse_entries is not NO_ENTRIES or self.tokens is not NO_TOKENS

    @property
    def input_indices(self) -> Array:
        """For each of `feature_indices`, its index along the first axis of `values`."""
        return np.arange(len(self.feature_indices)) if self.feature_order is None else self.feature_order

    def select_features(self, feature_indices: Array) -> Block:
        """Return a float64 block of the dense and sparse numbers of `feature_indices`, which must be ascending."""
        values = np.full((len(feature_indices), len(self)), np.nan)
        targets, is_selected = _find_sorted(feature_indices, self.feature_indices)
        values[targets] = self.values[self.input_indices[is_selected]]
        entries = self.sparse_entries
        if entries is not NO_ENTRIES:
            targets, is_selected = _find_sorted(feature_indices, entries.columns)
            values[targets, entries.rows[is_selected]] = entries.values[is_selected]
        return Block(feature_indices, values)

    def find_fractional_features(self) -> set[int]:
        """Return the features that have a value that is not an integer."""
        is_fractional = (np.floor(self.values) < self.values).any(axis=1)
        entries = self.sparse_entries
        dense_features = self.feature_indices[is_fractional[self.input_indices]]
        sparse_features = entries.columns[np.floor(entries.values) < entries.values]
        return set(np.union1d(dense_features, sparse_features).tolist())

    def permute_rows(self, order: Array, fixed_features: list[int]) -> Batch:
        """Return a batch whose row `i` is row `order[i]`, except that the values of `fixed_features` do not move."""
        values = self.values[:, order]
        fixed_inputs = self.input_indices[np.isin(self.feature_indices, fixed_features)]
        values[fixed_inputs] = self.values[fixed_inputs]
        batch = Batch(self.feature_indices, values, self.feature_order)
        new_rows = order.argsort()
        entries = self.sparse_entries
        if entries is not NO_ENTRIES:
            entry_rows = np.where(np.isin(entries.columns, fixed_features), entries.rows, new_rows[entries.rows])
            entry_order = entry_rows.argsort(kind="stable")
            batch.sparse_entries = SparseEntries(*(array[entry_order] for array in entries._replace(rows=entry_rows)))
        if self.tokens is not NO_TOKENS:
            token_order = new_rows[self.tokens["row"]].argsort(kind="stable")
            batch.tokens = self.tokens[token_order]
            batch.tokens["row"] = new_rows[batch.tokens["row"]]
        return batch

    def get_block_slices(self, max_rows: int) -> list[slice]:
        """Divide the rows into slices of nearly equal length, at most `max_rows`."""
        row_count = self.values.shape[1]
        if row_count < 2:
            return _SINGLE_ROW_SLICES[:row_count]
        if row_count > SPARSE_BLOCK_ROWS and self.has_sparse_data:
            sparse_indices = np.append(self.tokens["feature_index"], self.sparse_entries.columns)
            distinct_count = np.count_nonzero(np.bincount(sparse_indices + 1))  # an index may be -1
            if distinct_count > 8 * max_rows:
                max_rows = min(max_rows, SPARSE_BLOCK_ROWS)
        block_count = -(-row_count // max_rows)
        return [slice(i * row_count // block_count, (i + 1) * row_count // block_count) for i in range(block_count)]

    def slice_rows(self, rows: slice) -> tuple[Block, SparseEntries]:
        """Return the block and the sparse entries of `rows`. Tokens and entries keep their batch row indices."""
        values = self.values
        tokens = self.tokens
        entries = self.sparse_entries
        if rows.stop - rows.start < values.shape[1]:
            values = values[:, rows]
            if self.has_sparse_data:
                token_rows = tokens["row"]
                tokens = tokens[bisect.bisect_left(token_rows, rows.start) : bisect.bisect_left(token_rows, rows.stop)]
                entry_slice = slice(*entries.rows.searchsorted((rows.start, rows.stop)))
                entries = SparseEntries(*(array[entry_slice] for array in entries))
        if self.feature_order is not None:
            # `take` is faster than indexing, but it first copies a non-contiguous array.
            values = values.take(self.feature_order, 0) if values.flags.c_contiguous else values[self.feature_order]
        if not values.flags.carray:  # a read-only or strided array would compile another version of each kernel
            values = values.copy()
        return Block(self.feature_indices, values, tokens), entries


def _find_sorted(sorted_values: Array, queries: Array) -> tuple[Array, Array]:
    """Return the index in `sorted_values` of each query that occurs there, and a mask of those queries."""
    indices = sorted_values.searchsorted(queries)
    is_member = sorted_values.take(indices, mode="clip") == queries
    return indices[is_member], is_member
