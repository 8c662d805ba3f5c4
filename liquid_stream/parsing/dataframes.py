"""Read the columns of pandas data frames, Arrow tables and SciPy sparse matrices."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.core.internals import SingleBlockManager

from ..errors import LimitError
from ..numerics.arrays import Array
from .hashing import MAX_NESTING_DEPTH, canonicalize_category
from .rows_builder import ColumnValues, RowsBuilder, SparseEntries
from .values import CategoryCode, has_large_magnitude

_DEFAULT_STRING_ARRAY = pd.Series([""]).array


def add_pandas_columns(builder: RowsBuilder, names: Sequence[Hashable], X: pd.DataFrame) -> None:
    sparse_columns = {}
    column: Any
    for name, column in zip(names, X._iter_column_arrays(), strict=True):
        if type(column) is pd.arrays.SparseArray and column.sp_values.dtype.kind in "fiub":
            fill_value = column.fill_value
            if fill_value and fill_value == fill_value:
                builder.add_array(name, column.to_dense())
            elif len(column.sp_values):  # a fill value of zero or NaN counts as absent
                sparse_columns[name] = column
        elif isinstance(column, pd.arrays.ArrowExtensionArray):
            _add_arrow_column(builder, name, column.__arrow_array__(), 0)
        elif isinstance(column, pd.Categorical) and column.categories.dtype.kind in "fiu":
            _add_category_codes(builder, name, pa.chunked_array([pa.array(column)]))
        elif column.dtype.kind in "fiub" and not isinstance(column, np.ndarray):
            numbers = column.to_numpy(float, na_value=np.nan)
            is_rounded = column.dtype.kind in "iu" and has_large_magnitude(numbers)
            builder.add_array(name, column.astype(object) if is_rounded else numbers)
        else:
            has_time_zone = isinstance(column.dtype, pd.DatetimeTZDtype)
            builder.add_array(name, np.asarray(column, f"M8[{column.unit}]" if has_time_zone else None))
    if sparse_columns:
        row_indices = [column.sp_index.indices for column in sparse_columns.values()]
        column_indices = np.arange(len(sparse_columns)).repeat([len(indices) for indices in row_indices])
        values = np.concatenate([column.sp_values for column in sparse_columns.values()])
        builder.add_entries(list(sparse_columns), SparseEntries(np.concatenate(row_indices), column_indices, values))


def make_pandas_series(array: Array, index: pd.Index | None) -> pd.Series:
    """Return `pd.Series(array, index)` without its validation, which costs as much as predicting ten rows."""
    if index is None:
        index = pd.RangeIndex(len(array))
    values: Any = array
    if array.dtype == object:
        values = _to_arrow_string_array(array)
        if values is None:
            return pd.Series(array, index, copy=False)
    series = pd.Series._from_mgr(SingleBlockManager.from_array(values, index), [index])
    series._name = None
    return series


def _to_arrow_string_array(array: Array) -> pd.arrays.ArrowExtensionArray | None:
    """Convert an object array of strings to pandas' default string array, if that is backed by Arrow."""
    if not isinstance(_DEFAULT_STRING_ARRAY, pd.arrays.ArrowExtensionArray):
        return None
    values = array.tolist()
    if set(map(type, values)) != {str}:
        return None
    return type(_DEFAULT_STRING_ARRAY)(pa.array(values, pa.large_string()), dtype=_DEFAULT_STRING_ARRAY.dtype)


def add_sparse_matrix(builder: RowsBuilder, X: Any) -> None:
    """Add a SciPy sparse matrix. The name of a column is its index."""
    matrix = X.tocoo(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    names, column_indices = np.unique(matrix.col, return_inverse=True)
    builder.add_entries(names.tolist(), SparseEntries(matrix.row, column_indices, matrix.data))


def get_pandas_index_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns in which pandas stored a data frame's index. They are not features."""
    index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in schema.names if name in index_columns or name.startswith("__index_level_")]


def add_arrow_table(builder: RowsBuilder, table: pa.Table) -> None:
    for name, column in zip(table.column_names, table.columns, strict=True):
        _add_arrow_column(builder, name, column, 0)


def is_arrow_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_integer(data_type))


def is_arrow_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    )


def is_arrow_number_list(data_type: pa.DataType) -> bool:
    return is_arrow_list(data_type) and is_arrow_number(data_type.value_type)


def _add_arrow_column(builder: RowsBuilder, name: Hashable, column: pa.ChunkedArray, depth: int) -> None:
    data_type = column.type
    if pa.types.is_struct(data_type):
        if depth == MAX_NESTING_DEPTH:
            raise LimitError(f"column {name!r} is nested more than {MAX_NESTING_DEPTH} deep")
        for field, child_column in zip(data_type, column.flatten(), strict=True):
            _add_arrow_column(builder, f"{name}.{field.name}", child_column, depth + 1)
        return
    if pa.types.is_dictionary(data_type) and is_arrow_number(data_type.value_type):
        _add_category_codes(builder, name, column)
        return
    if is_arrow_number(data_type) or _is_arrow_date_or_duration(data_type):
        values = column.to_numpy()
        is_rounded = column.null_count and pa.types.is_integer(data_type) and has_large_magnitude(values)
        if not is_rounded:
            builder.add_array(name, values)
            return
    vectors = _read_arrow_vectors(column) if is_arrow_number_list(data_type) else None
    if vectors is not None:
        builder.add_column_values(name, vectors)
    else:
        builder.add_list(name, column.to_pylist(maps_as_pydicts="lossy" if data_type.num_fields else None))


def _is_arrow_date_or_duration(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type) or pa.types.is_duration(data_type))


def _add_category_codes(builder: RowsBuilder, name: Hashable, column: pa.ChunkedArray) -> None:
    """Add a dictionary-encoded column of numbers as categories."""
    numbers = column.cast(column.type.value_type).to_pylist()
    row_indices = [index for index, number in enumerate(numbers) if number is not None and number == number]
    codes = [CategoryCode(canonicalize_category(numbers[index])) for index in row_indices]
    builder.add_column_values(name, ColumnValues(row_indices, codes))


def _read_arrow_vectors(column: pa.ChunkedArray) -> ColumnValues | None:
    """Stack the non-null lists into a matrix. Return None unless they all have the same nonzero length."""
    lists = column.drop_null().combine_chunks()
    lengths = lists.value_lengths().to_numpy()
    if not len(lengths) or not lengths[0] or (lengths != lengths[0]).any():
        return None
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    matrix = numbers.astype(np.float32 if numbers.dtype == np.float32 else float, copy=False).reshape(len(lists), -1)
    return ColumnValues(np.flatnonzero(column.is_valid()), matrix)
