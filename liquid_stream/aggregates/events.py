"""Extract the entity keys, the time and the numbers of events."""

import datetime as dt
import math
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._jit.dispatcher import kernel
from ..errors import InputError
from ..numerics.arrays import Array, splitmix64
from ..parsing.hashing import MISSING_KEY, hash_exact_category
from ..parsing.literals import to_epoch_seconds
from ..parsing.names import abbreviate_name
from ..parsing.rows import Rows
from ..parsing.rows_builder import ColumnValues, flatten_row
from ..parsing.values import MAX_MAGNITUDE, EpochSeconds, parse_value
from .table import NO_KEY

MAX_UNIX_SECONDS = 1e11
"""A larger time is in milliseconds, microseconds or nanoseconds."""

search_id_suffix = re.compile(r"(?:^|[\W_])[Ii]d$|[a-z0-9]Id$|ID$").search
"""Matches column names such as `id`, `card_id` and `cardId`."""


class Events(NamedTuple):
    """Events in the form that the kernels read.

    Attributes
    ----------
    keys : ndarray of shape (n_rows, n_entities)
        The hash of each entity's value, or `NO_KEY` if it is missing.
    times : ndarray of shape (n_rows,)
        In seconds. NaN if missing.
    numbers : ndarray of shape (n_rows, n_numbers)
    """

    keys: Array
    times: Array
    numbers: Array


class RowSource:
    """Reads the columns of one dict, without the overhead of `Rows`."""

    def __init__(self, row: Mapping[Any, Any]) -> None:
        if not isinstance(row, Mapping):
            raise InputError(f"a row must be a dict of features, not {type(row).__name__}")
        self._row = flatten_row(row)
        self.columns: Collection[Hashable] = self._row

    def read_keys(self, columns: Sequence[str]) -> Array:
        keys = bytearray().join([_hash_value(self._row.get(name), name) for name in columns])
        return np.ndarray((1, len(columns)), np.int64, keys)

    def read_times(self, column: str) -> Array:
        return np.array([_parse_time(self._row.get(column), column)])

    def read_numbers(self, columns: Sequence[str]) -> Array:
        return np.array([[_parse_number(self._row.get(name)) for name in columns]])

    def iter_values(self, column: str) -> Iterator[tuple[int, Any]]:
        yield 0, self._row.get(column)


class BatchSource:
    """Reads the columns of `Rows`, with the same results as a `RowSource` for each row."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.columns: Collection[Hashable] = rows.columns

    def read_keys(self, columns: Sequence[str]) -> Array:
        """Return the hashes of the values, with shape (n_rows, n_columns)."""
        keys = np.full((len(self._rows), len(columns)), NO_KEY)
        for index, name in enumerate(columns):
            numbers, others = self._split_column(name)
            is_present = abs(numbers) < MAX_MAGNITUDE
            number_keys = map(hash_exact_category, numbers[is_present].tolist())
            keys[is_present, index] = np.frombuffer(b"".join(number_keys), np.int64)
            keys[others.get_row_indices(), index] = np.frombuffer(_hash_values(others.to_list(), name), np.int64)
        return keys

    def read_times(self, column: str) -> Array:
        """Return the times in seconds, with shape (n_rows,). Raise InputError for a value that is not a time."""
        times, others = self._split_column(column)
        is_subsecond = abs(times) >= MAX_UNIX_SECONDS
        times[is_subsecond] = list(map(_convert_unix_time, times[is_subsecond].tolist()))
        if isinstance(others.values, np.ndarray) and others.values.ndim == 1:
            times[others.get_row_indices()] = others.values
        else:
            times[others.get_row_indices()] = [_parse_time(value, column) for value in others.to_list()]
        return times

    def read_numbers(self, columns: Sequence[str]) -> Array:
        """Return an array of shape (n_rows, n_columns), with NaN for each value that is not a number."""
        matrix = np.empty((len(self._rows), len(columns)))
        for index, name in enumerate(columns):
            matrix[:, index], others = self._split_column(name)
            matrix[others.get_row_indices(), index] = list(map(_parse_number, others.to_list()))
        return matrix

    def iter_values(self, column: str) -> Iterator[tuple[int, Any]]:
        """Yield the row index and the value of the column's entries, in the order of the rows."""
        numbers, others = self._split_column(column)
        other_values = dict(zip(others.get_row_indices().tolist(), others.to_list(), strict=True))
        for row_index, number in enumerate(numbers.tolist()):
            yield row_index, other_values.get(row_index, number)

    def _split_column(self, name: str) -> tuple[Array, ColumnValues]:
        """Return a new array of the column's plain numbers, with NaN in the other rows, and its other values."""
        rows = self._rows
        numbers = np.full(len(rows), np.nan)
        if name in rows.names:
            numbers[:] = rows.values[:, rows.names.index(name)]
        elif rows.sparse_entries is not None and name in rows.sparse_names:
            entries = rows.sparse_entries.filter_entries(rows.sparse_entries.columns == rows.sparse_names.index(name))
            numbers[entries.rows] = entries.values
        return numbers, rows.non_numeric_columns.get(name, ColumnValues([], []))


type EventSource = RowSource | BatchSource


@kernel
def combine_keys(column_keys: Array, entity_ends: Array) -> Array:
    """Hash the keys of each entity's columns, together with the entity's index, to one odd key.

    `column_keys` has shape (n_rows, n_columns), and `entity_ends` holds the index after each entity's last column. The
    result has shape (n_rows, n_entities), and is `NO_KEY` where any of the entity's columns is.
    """
    keys = np.empty((len(column_keys), len(entity_ends)), np.int64)
    for row in range(len(keys)):
        start = 0
        for entity in range(len(entity_ends)):
            key = entity + 1
            for column_key in column_keys[row, start : entity_ends[entity]]:
                is_missing = key == NO_KEY or column_key == NO_KEY
                key = NO_KEY if is_missing else 2 * splitmix64(splitmix64(key) ^ column_key) + 1
            keys[row, entity] = key
            start = entity_ends[entity]
    return keys


def find_first_value(source: EventSource, column: str) -> tuple[int, bool] | None:
    """Return the row index of the column's first value and whether that is a number, or None if it has no value."""
    for row_index, value in source.iter_values(column):
        if parse_value(value).value_type != "missing":
            return row_index, not math.isnan(_parse_number(value))
    return None


def _hash_values(values: list[Any], column: str) -> bytes:
    if set(map(type, values)) == {str}:  # avoids a Python call for each value
        return b"".join(map(hash_exact_category, values))
    return b"".join(_hash_value(value, column) for value in values)


def _hash_value(value: Any, column: str) -> bytes:
    """Strings are compared verbatim, and a number equals its text."""
    if isinstance(value, str | int):
        return hash_exact_category(value)
    if isinstance(value, float):
        return hash_exact_category(value) if abs(value) < MAX_MAGNITUDE else MISSING_KEY
    if value is None:
        return MISSING_KEY
    raise InputError(f"the entity column {column!r} must hold strings or numbers, not a {type(value).__name__}")


def _parse_number(value: Any) -> float:
    if isinstance(value, str):
        parsed_value = parse_value(value)
        value = parsed_value.resolve_number() if parsed_value.value_type in ("digits", "numeral") else None
    is_number = isinstance(value, int | float) and not isinstance(value, EpochSeconds)
    return float(value) if is_number and abs(value) < MAX_MAGNITUDE else math.nan


def _parse_time(value: Any, column: str) -> float:
    """Return a date or a Unix time in seconds, or NaN if it is missing."""
    if isinstance(value, str) and value[4:5] == "-":
        with suppress(ValueError):  # several times faster than `parse_value`
            return to_epoch_seconds(dt.datetime.fromisoformat(value))
    if isinstance(value, int | float):
        return float(value) if isinstance(value, EpochSeconds) else _convert_unix_time(value)
    parsed_value = parse_value(value)
    if parsed_value.value_type == "missing":
        return math.nan
    seconds = parsed_value.resolve_number()
    if seconds is None or parsed_value.value_type not in ("date", "digits", "numeral"):
        raise InputError(
            f"the time_field {column!r} is {abbreviate_name(value)}: "
            "send a date such as 2024-01-31T12:00:00Z, or a Unix time"
        )
    return seconds if parsed_value.value_type == "date" else _convert_unix_time(seconds)


def _convert_unix_time(time: float) -> float:
    """Convert seconds, milliseconds, microseconds or nanoseconds to seconds. Return NaN for a missing number."""
    if not abs(time) < MAX_MAGNITUDE:
        return math.nan
    units_per_second = 1.0
    while abs(time) >= MAX_UNIX_SECONDS * units_per_second:
        units_per_second *= 1000
    return time / units_per_second
