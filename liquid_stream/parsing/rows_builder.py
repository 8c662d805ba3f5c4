"""Collect values and whole columns from any input format, and separate numeric from non-numeric values."""

from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, LimitError
from ..numerics.arrays import Array
from .hashing import MAX_NESTING_DEPTH
from .values import (
    LIST_TYPES,
    MAX_INTEGER,
    MAX_MAGNITUDE,
    MIN_LARGE_INTEGER,
    EpochSeconds,
    convert_to_epoch_seconds,
    has_large_magnitude,
    normalize_value,
)

NUMBER_TYPES = frozenset({float, int, bool})
_MAX_PLAIN_MAGNITUDES: dict[type, float] = {float: MAX_MAGNITUDE, int: int(MIN_LARGE_INTEGER), bool: 2}
_FLAT_TYPES = NUMBER_TYPES | {str, type(None), list}


class ColumnValues(NamedTuple):
    """The values that are present in one column.

    Attributes
    ----------
    rows : sequence of shape (n_values,)
        The row index of each value.
    values
        A list of normalized values, an array of shape (n_values,) of dates in seconds since the Unix epoch, or an
        array of shape (n_values, vector_length) of vectors.
    """

    rows: Sequence[int] | Array
    values: Any

    def get_row_indices(self) -> Array:
        return np.arange(len(self.rows)) if isinstance(self.rows, range) else np.asarray(self.rows, np.int64)

    def to_list(self) -> list[Any]:
        if isinstance(self.values, list):
            return self.values
        return list(self.values) if self.values.ndim == 2 else list(map(EpochSeconds, self.values.tolist()))

    def concatenate_values(self, other: ColumnValues) -> ColumnValues:
        return ColumnValues([*self.rows, *other.rows], self.to_list() + other.to_list())


class SparseEntries(NamedTuple):
    """A sparse matrix in coordinate format: row indices, column indices and values, each of shape (n_entries,)."""

    rows: Array
    columns: Array
    values: Array

    def filter_entries(self, mask: Array) -> SparseEntries:
        return SparseEntries(self.rows[mask], self.columns[mask], self.values[mask])


class RowsBuilder:
    """Accumulates the columns of a batch for `Rows.from_builder`.

    Attributes
    ----------
    dense_columns
        The numeric columns that were added whole, each of shape (row_count,), by name.
    non_numeric_columns
        The values that are not plain numbers, by column name. They include the integers that a float cannot hold.
    null_names
        The names of the columns in which a null value was omitted.
    sparse_column_indices
        The column index in `build_entries()` of each column whose numbers were added individually, by name.
    """

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        self.dense_columns: dict[Hashable, Array] = {}
        self.non_numeric_columns: dict[Hashable, ColumnValues] = {}
        self.null_names: set[Hashable] = set()
        self.sparse_column_indices: dict[Hashable, int] = {}
        self._rows = array("q")
        self._columns = array("q")
        self._values = array("d")

    def add_dicts(self, rows: Iterable[Mapping[Any, Any]]) -> None:
        column_indices = self.sparse_column_indices
        for row_index, row in enumerate(rows):
            if not _FLAT_TYPES.issuperset(map(type, row.values())):
                row = flatten_row(row)
            for name, value in row.items():
                max_magnitude = _MAX_PLAIN_MAGNITUDES.get(type(value))
                if max_magnitude and abs(value) < max_magnitude:
                    self._rows.append(row_index)
                    self._columns.append(column_indices.setdefault(name, len(column_indices)))
                    self._values.append(value)
                elif value is None or (max_magnitude and (type(value) is float or abs(value) >= MAX_INTEGER)):
                    self.null_names.add(name)
                else:
                    column = self.non_numeric_columns.get(name)
                    if column is None:
                        column = self.non_numeric_columns[name] = ColumnValues([], [])
                    if type(column.rows) is not list or (column.rows and column.rows[-1] >= row_index):
                        raise _make_duplicate_column_error(name)
                    column.rows.append(row_index)
                    column.values.append(value)

    def add_list(self, name: Hashable, values: list[Any]) -> None:
        """Add a column of `row_count` values of any types."""
        value_types = set(map(type, values))
        if value_types == {str}:
            self.add_column_values(name, ColumnValues(range(self.row_count), values))
            return
        matrix = _stack_vectors(values) if value_types and value_types <= set(LIST_TYPES) else None
        if matrix is not None:
            self.add_column_values(name, ColumnValues(range(self.row_count), matrix))
        else:
            self.add_dicts({name: value} for value in values)

    def add_array(self, name: Hashable, values: Array) -> None:
        """Add a column of shape (row_count,). Durations and dates are converted to seconds."""
        if values.dtype.kind in "fiub":
            self.dense_columns[name] = values
        elif values.dtype.kind == "m":
            self.dense_columns[name] = values / np.timedelta64(1, "s")
        elif values.dtype.kind == "M":
            row_indices = np.flatnonzero(~np.isnat(values))
            self.add_column_values(name, ColumnValues(row_indices, convert_to_epoch_seconds(values[row_indices])))
        else:
            self.add_list(name, values.tolist())

    def add_column_values(self, name: Hashable, column: ColumnValues) -> None:
        if not len(column.rows):
            self.null_names.add(name)
            return
        if name in self.non_numeric_columns:
            raise _make_duplicate_column_error(name)
        self.non_numeric_columns[name] = column

    def add_entries(self, names: Sequence[Hashable], entries: SparseEntries) -> None:
        """Add sparse numbers. `entries.columns` are indices into `names`."""
        indices_by_name = self.sparse_column_indices
        column_indices = np.array([indices_by_name.setdefault(name, len(indices_by_name)) for name in names], np.int64)
        self._rows.frombytes(entries.rows.astype(np.int64).tobytes())
        self._columns.frombytes(column_indices[entries.columns].tobytes())
        self._values.frombytes(entries.values.astype(float).tobytes())

    def build_entries(self) -> SparseEntries:
        """Return the numbers that were added individually. Raises InputError if a dense column's name is repeated."""
        other_names = self.sparse_column_indices.keys() | self.non_numeric_columns.keys()
        if duplicate_names := self.dense_columns.keys() & other_names:
            raise _make_duplicate_column_error(duplicate_names.pop())
        return SparseEntries(np.asarray(self._rows), np.asarray(self._columns), np.asarray(self._values))


def has_large_integers(values: Array) -> bool:
    """Return whether `values` has an integer dtype and a value that a float cannot hold."""
    return values.dtype.kind in "iu" and values.itemsize == 8 and has_large_magnitude(values)


def flatten_row(row: Mapping[Any, Any], depth: int = 0) -> dict[Any, Any]:
    """Normalize the values of `row`, and replace each nested dict with its items under the names `outer.inner`."""
    if depth == MAX_NESTING_DEPTH:
        raise LimitError(f"a row is nested more than {MAX_NESTING_DEPTH} deep")
    flat_row: dict[Any, Any] = {}
    value_count = 0
    for name, value in row.items():
        if type(value) not in _FLAT_TYPES:
            value = normalize_value(value)
        if type(value) is dict:
            nested_row = flatten_row(value, depth + 1)
            flat_row.update((f"{name}.{key}", nested_value) for key, nested_value in nested_row.items())
            value_count += len(nested_row)
        else:
            flat_row[name] = value
            value_count += 1
        if len(flat_row) < value_count:
            raise _make_duplicate_column_error(name)
    return flat_row


def _make_duplicate_column_error(name: Hashable) -> InputError:
    return InputError(f"column {name!r} appears more than once, also as a nested field")


def _stack_vectors(lists: list[Any]) -> Array | None:
    """Stack flat numeric lists of equal length into shape (n_lists, vector_length). Return None for other lists."""
    with suppress(IndexError, TypeError, ValueError, OverflowError):
        item_types = {type(items[0]) for items in lists}
        # Nested lists are not stacked, because an image encoder needs their shape.
        if not any(issubclass(item_type, (str, *LIST_TYPES)) for item_type in item_types):
            return np.array(lists, np.float32 if item_types == {np.float32} else float)
    return None
