"""The values of a batch, converted to numbers, vectors and token keys according to their column types."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..errors import LimitError
from ..numerics.arrays import Array
from ..parsing.column_types import MIN_VOTES_TO_FINALIZE, ColumnType
from ..parsing.hashing import MISSING_KEY, hash_category, hash_exact_category, hash_text, is_truncated
from ..parsing.objects import extract_fields
from ..parsing.rows import Rows
from ..parsing.rows_builder import ColumnValues
from ..parsing.values import LIST_TYPES, MAX_MAGNITUDE, CategoryCode, parse_plain_number, parse_value

MIN_INVALID_VALUES_TO_REJECT = MIN_VOTES_TO_FINALIZE
"""A batch is rejected if one column has this many invalid values and no valid one. Otherwise they are dropped."""

_PARSABLE_TYPES = (str, float, int, CategoryCode, *LIST_TYPES)
_PARSABLE_TYPE_SET = frozenset(_PARSABLE_TYPES)


class ColumnKeys(NamedTuple):
    """The hashed categories or words of one column.

    Attributes
    ----------
    name : Hashable
    rows : ndarray of shape (n_tokens,)
        The row index of each token.
    keys : bytes
        The tokens' 64-bit hashes, concatenated.
    """

    name: Hashable
    rows: Array
    keys: bytes


@dataclasses.dataclass
class ParsedBatch:
    """A batch whose values have been parsed according to their column types.

    Attributes
    ----------
    numeric_rows
        The numbers of plain numeric columns, which need no parsing.
    numbers
        The parsed values of the other columns that have a numeric value.
    vectors
        The values of each vector column, of shape (n_present_rows, vector_length).
    column_keys
        The tokens of the columns that are read as categories or text.
    updated_types
        The column types that training on the batch would change.
    new_columns
        The columns that training on the batch would add.
    empty_names
        The unknown columns that have no value in any row.
    invalid_counts, truncated_counts
        The number of values that were dropped and that were read only in part, by column name.
    """

    numeric_rows: Rows
    numbers: dict[Hashable, ColumnValues] = dataclasses.field(default_factory=dict)
    vectors: dict[Hashable, ColumnValues] = dataclasses.field(default_factory=dict)
    column_keys: list[ColumnKeys] = dataclasses.field(default_factory=list)
    updated_types: dict[Hashable, ColumnType] = dataclasses.field(default_factory=dict)
    new_columns: list[Hashable] = dataclasses.field(default_factory=list)
    empty_names: list[Hashable] = dataclasses.field(default_factory=list)
    invalid_counts: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    truncated_counts: dict[Hashable, int] = dataclasses.field(default_factory=dict)

    def add_column(self, name: Hashable, column: ColumnValues, column_type: ColumnType, strict: bool) -> None:
        """Convert the values of a column that has no fields to extract.

        If `strict` is true, raise InputError for a column that is wholly invalid.
        """
        _require_parsable_types(name, column, column_type)
        if column_type.has_tokens:
            self._add_tokens(name, column, column_type)
        if column_type.kind == "vector":
            self.vectors[name], invalid_indices = column_type.convert_vectors(column)
            self._count_invalid_values(name, column, column_type, invalid_indices, strict)
        elif column_type.kind in ("number", "date"):
            numbers, invalid_indices = column_type.convert_numbers(column, strict)
            self.numbers[name] = ColumnValues(column.rows, numbers)
            if not column_type.is_dual:  # otherwise each value has been read as a category
                self._count_invalid_values(name, column, column_type, invalid_indices, strict)
        elif column_type.kind == "object":
            self.add_objects(name, column, column_type, strict)
        elif column_type.is_dual:
            numbers = np.fromiter(map(parse_plain_number, column.to_list()), float)
            self.numbers[name] = ColumnValues(column.rows, numbers)

    def add_objects(self, name: Hashable, column: ColumnValues, column_type: ColumnType, strict: bool) -> Rows:
        """Add the lengths of an object column's lists, and return its fields. `strict` is as in `add_column`."""
        _require_parsable_types(name, column, column_type)
        fields_per_row: list[dict[Hashable, Any]] = [{}] * len(self.numeric_rows)
        item_counts = np.full(len(column.rows), np.nan)
        invalid_indices = []
        for index, (row_index, value) in enumerate(zip(column.rows, column.to_list(), strict=True)):
            if (contents := extract_fields(name, value)) is not None:
                item_counts[index] = contents.item_count
                fields_per_row[row_index] = contents.fields
            elif parse_value(value).value_type != "missing":
                invalid_indices.append(index)
        self._count_invalid_values(name, column, column_type, invalid_indices, strict)
        self.numbers[name] = ColumnValues(column.rows, item_counts)
        return Rows.from_input(fields_per_row)

    def discard_column(self, name: Hashable) -> None:
        """Undo `add_objects` for a column that will not be registered. Its fields remain."""
        del self.numbers[name]
        self.updated_types.pop(name, None)
        self.invalid_counts.pop(name, None)

    def _add_tokens(self, name: Hashable, column: ColumnValues, column_type: ColumnType) -> None:
        values = column.to_list()
        if column_type.rounds_integers and int in map(type, values):
            values = [_round_integer(value) if type(value) is int else value for value in values]
        try:
            if column_type.kind == "text":
                keys_per_row = [hash_text(value, column_type.rounds_integers) for value in values]
                self.column_keys.append(_concatenate_keys(name, column.rows, keys_per_row))
                if truncated_count := sum(map(is_truncated, values)):
                    self.truncated_counts[name] = truncated_count
            else:
                self.column_keys.append(_hash_categories(name, ColumnValues(column.rows, values), column_type))
        except LimitError as error:
            raise LimitError(f"in feature {name!r}, {error}") from None

    def _count_invalid_values(
        self, name: Hashable, column: ColumnValues, column_type: ColumnType, invalid_indices: list[int], strict: bool
    ) -> None:
        if not invalid_indices:
            return
        if strict and len(invalid_indices) >= MIN_INVALID_VALUES_TO_REJECT:
            values = column.to_list()
            present_count = sum(parse_value(value).value_type != "missing" for value in values)
            if len(invalid_indices) >= present_count:
                first_index = invalid_indices[0]
                raise column_type.make_validation_error(name, column.rows[first_index], values[first_index])
        self.invalid_counts[name] = len(invalid_indices)


def _require_parsable_types(name: Hashable, column: ColumnValues, column_type: ColumnType) -> None:
    # The set lookup is a fast path. The loop also accepts subclasses.
    if isinstance(column.values, list) and not _PARSABLE_TYPE_SET.issuperset(map(type, column.values)):
        for row_index, value in zip(column.rows, column.values, strict=True):
            if not isinstance(value, _PARSABLE_TYPES):
                raise column_type.make_validation_error(name, row_index, value)


def _round_integer(value: int) -> float | str:
    """Return the nearest float, or a missing marker if its magnitude is too large for a number."""
    return float(value) if abs(value) < MAX_MAGNITUDE else ""


def _hash_categories(name: Hashable, column: ColumnValues, column_type: ColumnType) -> ColumnKeys:
    hash_value = hash_exact_category if column_type.subtype == "exact" else hash_category
    try:
        keys = list(map(hash_value, column.values))
    except TypeError:  # some values are lists
        keys = [
            hash_text(value, column_type.rounds_integers) if isinstance(value, LIST_TYPES) else hash_value(value)
            for value in column.values
        ]
        return _concatenate_keys(name, column.rows, keys)
    if MISSING_KEY in keys:
        return _concatenate_keys(name, column.rows, keys)
    return ColumnKeys(name, column.get_row_indices(), b"".join(keys))


def _concatenate_keys(name: Hashable, rows: Iterable[int], keys_per_row: list[bytes]) -> ColumnKeys:
    """Join the keys of rows that have any number of tokens, and drop the missing values."""
    keys_per_row = [b"" if keys == MISSING_KEY else keys for keys in keys_per_row]
    token_counts = [len(keys) // len(MISSING_KEY) for keys in keys_per_row]
    return ColumnKeys(name, np.asarray(rows, np.int64).repeat(token_counts), b"".join(keys_per_row))
