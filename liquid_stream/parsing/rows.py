"""Decode any supported `X` into columns. Decoding does not depend on a model, so it can run on any thread."""

import copy
import itertools
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from operator import itemgetter
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from .._jit.dispatcher import kernel
from ..errors import InputError
from ..numerics.arrays import Array
from . import dataframes
from .rows_builder import NUMBER_TYPES, ColumnValues, RowsBuilder, SparseEntries, has_large_integers
from .values import MAX_MAGNITUDE, has_large_magnitude

_SCALAR_NUMBER_TYPES = NUMBER_TYPES | {np.float64, np.float32, np.int64, np.bool_}
_NO_NAMES: Set[Hashable] = frozenset()


class Rows:
    """A decoded batch, split into dense numbers, sparse numbers and non-numeric values.

    Parameters
    ----------
    names
        The name of each column of `values`.
    values : ndarray of shape (n_rows, n_dense_columns)
        The dense numeric columns. NaN is a missing value.

    Attributes
    ----------
    sparse_names
        The names of the numeric columns that are absent from most rows.
    sparse_entries
        The values of those columns, with column indices into `sparse_names`, or None if there are none.
    non_numeric_columns
        The values that are not plain numbers, by column name. The same column may also have numeric values.
        Integers that a float cannot hold are among them.
    null_names
        The names of the columns in which a null value was omitted.
    """

    __slots__ = ("names", "non_numeric_columns", "null_names", "sparse_entries", "sparse_names", "values")

    def __init__(self, names: Sequence[Hashable], values: Array) -> None:
        if values.ndim != 2 or values.shape[1] != len(names) or values.dtype.kind not in "fiub":
            raise InputError(f"expected numbers in {len(names)} columns, not {values.dtype} of shape {values.shape}")
        self.names = tuple(names)
        self.values = values
        self.sparse_names: tuple[Hashable, ...] = ()
        self.sparse_entries: SparseEntries | None = None
        self.non_numeric_columns: dict[Hashable, ColumnValues] = {}
        self.null_names: Set[Hashable] = _NO_NAMES
        if values.dtype != np.float32 and values.dtype != np.float64:
            self.values = values.astype(np.float32 if values.itemsize <= 2 else np.float64)
            if has_large_integers(values):
                self._extract_large_integers(values.T)

    def _extract_large_integers(self, source_columns: Iterable[Array]) -> None:
        """Move the dense columns in which integers were rounded to `non_numeric_columns`.

        `source_columns` are the first dense columns in their original dtypes.
        """
        for j, column in enumerate(source_columns):
            if has_large_integers(column):
                self.values[:, j] = np.nan
                self.non_numeric_columns[self.names[j]] = ColumnValues(range(len(self)), column.tolist())

    def __len__(self) -> int:
        return len(self.values)

    @property
    def columns(self) -> set[Hashable]:
        return {*self.names, *self.sparse_names, *self.non_numeric_columns}

    @classmethod
    def from_input(cls, X: Any) -> Rows:
        """Decode a pandas, Polars or PyArrow frame, a list of dicts, a NumPy array or a SciPy sparse matrix.

        A lazy frame is collected.
        """
        if isinstance(X, Rows):
            return X
        if isinstance(X, pd.DataFrame):
            return _decode_pandas(X)
        if isinstance(X, list | tuple):
            return _decode_dicts(X)
        if isinstance(X, np.ndarray) or sparse.issparse(X):
            return _decode_matrix(X)
        if isinstance(X, pa.Table | pa.RecordBatch):
            return _decode_arrow(pa.table(X))
        frame = nw.from_native(X, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            frame = frame.collect()
        if not isinstance(frame, nw.DataFrame):
            raise InputError(f"X must be a data frame, a list of dicts or a matrix, not {type(X).__name__}")
        schema = frame.schema
        if schema and all(dtype.is_float() or dtype.is_integer() for dtype in set(schema.values())):
            values = frame.to_numpy()
            if not (any(dtype.is_integer() for dtype in set(schema.values())) and has_large_magnitude(values)):
                return Rows(tuple(schema), values)
        return _decode_arrow(frame.to_arrow())

    @classmethod
    def from_builder(cls, builder: RowsBuilder) -> Rows:
        sparse_names = builder.sparse_column_indices
        dense_columns, is_frequent, sparse_entries = _densify_frequent_columns(
            builder.build_entries(), len(sparse_names), len(builder.dense_columns), builder.row_count
        )
        for column_index, values in enumerate(builder.dense_columns.values()):
            dense_columns[column_index] = values
        frequent_names = itertools.compress(sparse_names, is_frequent.tolist())
        rows = cls((*builder.dense_columns, *frequent_names), dense_columns.T)
        rows.non_numeric_columns = builder.non_numeric_columns
        rows.null_names = builder.null_names
        if builder.dense_columns and has_large_magnitude(dense_columns):
            rows._extract_large_integers(builder.dense_columns.values())
        if len(sparse_entries.rows):
            rows.sparse_names = tuple(itertools.compress(sparse_names, (~is_frequent).tolist()))
            rows.sparse_entries = sparse_entries
        return rows

    def count_values(self) -> Counter[Hashable]:
        """Count the values that are present in each column."""
        dense_counts = np.count_nonzero(self.values == self.values, axis=0).tolist()
        counts = Counter(dict(zip(self.names, dense_counts, strict=True)))
        if self.sparse_entries is not None:
            sparse_counts = np.bincount(self.sparse_entries.columns).tolist()
            counts.update(dict(zip(self.sparse_names, sparse_counts, strict=False)))
        counts.update({name: len(column.rows) for name, column in self.non_numeric_columns.items()})
        return counts

    def split_columns(self, names: set[Hashable]) -> tuple[Rows, dict[Hashable, ColumnValues]]:
        """Separate the columns in `names` from the numeric data.

        Returns
        -------
        numeric_rows
            Rows whose dense and sparse numbers exclude the columns in `names`.
        columns
            The non-numeric values of all columns, merged with the numbers of the columns in `names`.
        """
        if names.isdisjoint(self.names) and names.isdisjoint(self.sparse_names):
            return self, self.non_numeric_columns

        is_retained = np.array([name not in names for name in self.names], bool)
        numeric_rows = Rows(tuple(itertools.compress(self.names, is_retained)), self.values[:, is_retained])
        numeric_rows.null_names = self.null_names
        extracted_columns: dict[Hashable, ColumnValues] = {}
        for j in np.flatnonzero(~is_retained).tolist():
            row_indices = np.flatnonzero(abs(self.values[:, j]) < MAX_MAGNITUDE)
            if len(row_indices):
                values = self.values[row_indices, j]
                extracted_columns[self.names[j]] = ColumnValues(row_indices.tolist(), values.tolist())

        if self.sparse_entries is not None:
            is_extracted = np.array([name in names for name in self.sparse_names])[self.sparse_entries.columns]
            numeric_rows.sparse_names = self.sparse_names
            numeric_rows.sparse_entries = self.sparse_entries.filter_entries(~is_extracted)
            extracted_entries = self.sparse_entries.filter_entries(is_extracted)
            for row_index, j, value in zip(*(field.tolist() for field in extracted_entries), strict=True):
                column: Any = extracted_columns.setdefault(self.sparse_names[j], ColumnValues([], []))
                column.rows.append(row_index)
                column.values.append(value)

        return numeric_rows, _merge_columns(extracted_columns, self.non_numeric_columns)

    def merge_rows(self, other: Rows) -> Rows:
        """Return these rows with the columns of `other`, which has the same length, as non-numeric columns."""
        _, other_columns = other.split_columns(other.columns)
        rows = copy.copy(self)
        rows.non_numeric_columns = _merge_columns(self.non_numeric_columns, other_columns)
        rows.null_names = self.null_names | other.null_names
        return rows

    def get_non_numeric_values(self, name: Hashable) -> list[Any]:
        return self.non_numeric_columns[name].to_list() if name in self.non_numeric_columns else []

    def drop_columns(self, names: set[Any]) -> Rows:
        """Return these rows without the columns in `names`."""
        if not names or (names.isdisjoint(self.columns) and names.isdisjoint(self.null_names)):
            return self
        numeric_rows, columns = self.split_columns(names)
        rows = copy.copy(numeric_rows)
        rows.non_numeric_columns = {name: column for name, column in columns.items() if name not in names}
        rows.null_names = self.null_names - names
        return rows

    def filter_rows(self, mask: Array) -> Rows:
        """Return the rows for which `mask`, a boolean array of shape (n_rows,), is true."""
        filtered = Rows(self.names, self.values[mask])
        filtered.null_names = self.null_names
        new_row_indices = mask.cumsum() - 1
        if self.sparse_entries is not None:
            entries = self.sparse_entries.filter_entries(mask[self.sparse_entries.rows])
            filtered.sparse_names = self.sparse_names
            filtered.sparse_entries = SparseEntries(new_row_indices[entries.rows], entries.columns, entries.values)
        for name, (row_indices, values) in self.non_numeric_columns.items():
            value_mask = mask[row_indices]
            if not value_mask.any():
                continue
            values = list(itertools.compress(values, value_mask)) if isinstance(values, list) else values[value_mask]
            filtered.non_numeric_columns[name] = ColumnValues(new_row_indices[row_indices][value_mask], values)
        return filtered


def _merge_columns(
    first: dict[Hashable, ColumnValues], second: dict[Hashable, ColumnValues]
) -> dict[Hashable, ColumnValues]:
    """Return the columns of both dicts. The values of a column that is in both are concatenated."""
    common_columns = {name: first[name].concatenate_values(second[name]) for name in first.keys() & second.keys()}
    return first | second | common_columns


@kernel
def _densify_frequent_columns(
    entries: SparseEntries, column_count: int, reserved_count: int, row_count: int
) -> tuple[Array, Array, SparseEntries]:
    """Move the columns that are present in at least a quarter of the rows from `entries` to a dense matrix.

    The arrays of `entries` are overwritten.

    Returns
    -------
    dense_columns : ndarray of shape (reserved_count + n_frequent_columns, row_count)
        `reserved_count` columns for the caller to fill, then the frequent columns. Absent values are NaN.
    is_frequent : ndarray of shape (column_count,)
    remaining_entries
        The entries of the other columns, which are renumbered from 0.
    """
    value_counts = np.zeros(column_count, np.int64)
    for column in entries.columns:
        value_counts[column] += 1

    new_indices = value_counts  # reuses the buffer: each count is read before it is overwritten
    is_frequent = np.empty(column_count, np.bool_)
    rare_count = 0
    for column in range(column_count):
        is_frequent[column] = 4 * value_counts[column] >= row_count
        if is_frequent[column]:
            new_indices[column] = reserved_count + column - rare_count
        else:
            new_indices[column] = rare_count
            rare_count += 1

    rows, columns, values = entries
    dense_columns = np.empty((reserved_count + column_count - rare_count, row_count))
    dense_columns[:] = np.nan
    remaining_count = 0
    for i in range(len(rows)):
        if is_frequent[columns[i]]:
            dense_columns[new_indices[columns[i]], rows[i]] = values[i]
        else:
            rows[remaining_count] = rows[i]
            columns[remaining_count] = new_indices[columns[i]]
            values[remaining_count] = values[i]
            remaining_count += 1
    remaining_entries = SparseEntries(rows[:remaining_count], columns[:remaining_count], values[:remaining_count])
    return dense_columns, is_frequent, remaining_entries


def require_unique_names(names: Sequence[Hashable]) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"column {Counter(names).most_common(1)[0][0]!r} appears more than once")


def _decode_dicts(dicts: Sequence[Any]) -> Rows:
    are_builtin_dicts = {*map(type, dicts)} <= {dict}
    if not are_builtin_dicts:
        for row_index, row in enumerate(dicts):
            if not isinstance(row, Mapping):
                raise InputError(f"row {row_index} must be a dict of features, not {type(row).__name__}")
    names = tuple(dicts[0]) if dicts else ()
    if len(names) > 1 and are_builtin_dicts and len({*map(len, dicts)}) == 1:
        try:
            values = list(itertools.chain.from_iterable(map(itemgetter(*names), dicts)))
            value_types = {*map(type, values)}
            if value_types <= _SCALAR_NUMBER_TYPES:
                matrix = np.frombuffer(array("d", values)).reshape(len(dicts), -1)
                if value_types.isdisjoint((int, np.int64)) or not has_large_magnitude(matrix):
                    return Rows(names, matrix)
        except KeyError, OverflowError:
            pass  # the keys differ between rows, or an integer is too large for a float
    builder = RowsBuilder(len(dicts))
    builder.add_dicts(dicts)
    return Rows.from_builder(builder)


_column_names_cache: tuple[Any, tuple[Hashable, ...]] = (None, ())
"""The most recent column index, or its Arrow array, and its names. One tuple, so that it is replaced atomically."""


def _get_column_names(columns: pd.Index) -> tuple[Hashable, ...]:
    """Return the names as a tuple that is reused while they are unchanged, so a schema can compare it by identity."""
    global _column_names_cache
    cached_key, names = _column_names_cache
    data = columns._data if columns.nlevels == 1 else None
    key = data.__arrow_array__() if isinstance(data, pd.arrays.ArrowExtensionArray) else columns
    has_same_type = type(key) is type(cached_key) and (key is not columns or key.dtype == cached_key.dtype)
    if not (has_same_type and key.equals(cached_key)):
        names = tuple(columns.tolist())
        require_unique_names(names)
        _column_names_cache = (key, names)
    return names


def _decode_pandas(X: pd.DataFrame) -> Rows:
    names = _get_column_names(X.columns)
    # pandas has no public way to read dtypes or arrays that does not build a Series per column or call.
    blocks = X._mgr.blocks
    if all(isinstance(block.dtype, np.dtype) and block.dtype.kind in "fiub" for block in blocks):
        if len(blocks) == 1 and blocks[0].mgr_locs.is_slice_like and blocks[0].mgr_locs.as_slice.step == 1:
            return Rows(names, blocks[0].values.T)
        if not any(has_large_integers(block.values) for block in blocks):
            return Rows(names, X.to_numpy(np.float64))
    builder = RowsBuilder(len(X))
    dataframes.add_pandas_columns(builder, names, X)
    return Rows.from_builder(builder)


def _decode_matrix(X: Any) -> Rows:
    if X.ndim != 2 and not X.dtype.names:
        raise InputError(f"X must have two dimensions, rows and columns, not the shape {X.shape}")
    if sparse.issparse(X):
        builder = RowsBuilder(X.shape[0])
        dataframes.add_sparse_matrix(builder, X)
        return Rows.from_builder(builder)
    if X.dtype.kind in "fiub" and type(X) is np.ndarray:
        return Rows(range(X.shape[1]), X)
    return _decode_pandas(pd.DataFrame(X))


def _decode_arrow(table: pa.Table) -> Rows:
    require_unique_names(table.column_names)
    row_count = table.num_rows
    if index_columns := dataframes.get_pandas_index_columns(table.schema):
        table = table.drop_columns(index_columns)
    data_types = set(table.schema.types)
    if row_count and data_types and all(map(dataframes.is_arrow_number, data_types)) and pa.float16() not in data_types:
        (batch,) = table.combine_chunks().to_batches()
        values = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        if data_types.isdisjoint((pa.int64(), pa.uint64())) or not has_large_magnitude(values):
            return Rows(table.column_names, values)
    builder = RowsBuilder(row_count)
    dataframes.add_arrow_table(builder, table)
    return Rows.from_builder(builder)
