"""Infer a column's type by a vote of its first values, and convert values to that type."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..numerics.arrays import Array
from .hashing import hash_token
from .literals import DATE_ORDERS, DECIMAL_MARKS, UNIT_PREFIX, VECTOR_PREFIX, ParsedValue
from .rows_builder import ColumnValues
from .values import parse_value, parse_vector

COLUMN_KINDS = ("number", "category", "text", "date", "clock", "vector", "object", "ignored")
MIN_VOTES_TO_FINALIZE = 8
"""A kind is final once this many values have voted for it. Until then, a value of another type counts as missing."""
TYPE_INFERENCE_SAMPLE_SIZE = 256
"""The maximum number of values in a batch that vote."""
EPOCH_SECONDS_RANGE = (1e8, 1e11)
"""In a date column, a number is a Unix time if it is in this range after conversion from s, ms, µs or ns."""
DATE_SECONDS_RANGE = (-62_135_683_200, 253_402_387_200)
"""The valid dates: the years 1 to 9999 in any time zone."""

_EPOCH_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_INT64_SENTINEL = 2.0**63
"""The largest 64-bit integer, as a float. Producers use it for "never", though it is a valid time in nanoseconds."""


def parse_declared_kinds(columns: Mapping[Any, str] | None) -> dict[Hashable, str]:
    """Validate and normalize the `columns` setting. The kind `exact` is a category that is compared verbatim."""
    declared_kinds = {name: str(kind).strip().lower() for name, kind in dict(columns or {}).items()}
    for name, kind in declared_kinds.items():
        if kind not in (*COLUMN_KINDS, "ignore", "exact"):
            raise ValueError(
                f"column {name!r} cannot be {kind!r}: choose from {', '.join(COLUMN_KINDS[:-1])}, exact, ignore"
            )
    return {name: "ignored" if kind == "ignore" else kind for name, kind in declared_kinds.items()}


class ColumnType(NamedTuple):
    """The rule by which a column's values are converted.

    Attributes
    ----------
    kind
        One of `COLUMN_KINDS`.
    subtype
        The type key of the unit in a number column, `vector:LENGTH` in a vector column, `exact` for categories that
        are compared verbatim, `base64` for categories that resemble encoded numbers, and otherwise empty.
    style
        The decimal mark or date order that the values have established, or None.
    type_counts
        The number of values with each type key (see `get_type_key`), or None once the kind is final.
    is_dual
        Whether a number column is also read as a category, or a category column also as a number.
    rounds_integers
        Whether large integers are rounded to floats before they are hashed, as they were in snapshot format 2.
    """

    kind: str = "number"
    subtype: str = ""
    style: str | None = None
    type_counts: Mapping[str, int] | None = None
    is_dual: bool = False
    rounds_integers: bool = False

    @property
    def has_number(self) -> bool:
        """Whether the column has one numeric value per row. That of an object column is the length of its list."""
        return self.is_dual or self.kind in ("number", "date", "object")

    @property
    def has_tokens(self) -> bool:
        return self.is_dual or self.kind in ("category", "text")

    def has_same_features(self, other: ColumnType) -> bool:
        return (self.kind, self.subtype, self.is_dual) == (other.kind, other.subtype, other.is_dual)

    @property
    def vector_length(self) -> int:
        """The length of a vector column's vectors, or 0 if it is not known yet."""
        return int(self.subtype.removeprefix(VECTOR_PREFIX) or 0)

    def accepts_vector_length(self, length: int) -> bool:
        return length > 0 and length == self.vector_length

    def infer_from_values(self, column: ColumnValues, declared_kind: str | None = None) -> ColumnType:
        """Return the type after the values in `column` have voted. It is `self` if the type is final and unchanged."""
        if self.type_counts is None and (self.style or self.kind != "date" or not _has_text(column)):
            return self
        parsed_values = _parse_sample(column)
        column_type = self
        if self.type_counts is not None:
            column_type = self.infer_from_counts(Counter(map(get_type_key, parsed_values)), declared_kind)
        return column_type._infer_style(parsed_values)

    def _infer_style(self, parsed_values: list[ParsedValue]) -> ColumnType:
        """Set the style if it is unset and all values that are valid in only one style agree on it."""
        styles = DECIMAL_MARKS if self.kind == "number" else DATE_ORDERS
        if self.style in styles:
            return self
        required_styles = {
            next(iter(value.numbers_by_style)) for value in parsed_values if len(value.numbers_by_style) == 1
        }
        required_styles.intersection_update(styles)
        return self._replace(style=required_styles.pop()) if len(required_styles) == 1 else self

    def infer_from_counts(self, new_type_counts: Counter[str], declared_kind: str | None = None) -> ColumnType:
        """Return the type with the most votes after adding `new_type_counts`. A tie keeps the current kind."""
        type_counts = Counter(self.type_counts) + new_type_counts
        del type_counts["missing"]
        del type_counts["unreadable"]
        unit_key = _find_most_common_key(type_counts, UNIT_PREFIX)
        vector_key = _find_most_common_key(type_counts, VECTOR_PREFIX)
        votes = _count_kind_votes(type_counts, unit_key, vector_key)

        kind = max(votes, key=lambda candidate: (votes[candidate], candidate == self.kind))
        if declared_kind == "clock":
            kind = "date" if kind == "date" else "number"
        elif declared_kind == "exact":
            kind = "category"
        elif declared_kind is not None:
            kind = declared_kind

        if kind == "number":
            subtype = unit_key
        elif kind == "vector":
            subtype = vector_key
        elif declared_kind == "exact":
            subtype = "exact"
        else:
            subtype = "base64" if kind == "category" and 3 * type_counts["base64"] > type_counts.total() else ""
        numeric_count = type_counts["digits"] + type_counts["numeral"] + type_counts["number"]
        is_dual = kind == "category" and declared_kind is None and 5 * numeric_count >= 4 * type_counts.total()
        style = self.style if kind == self.kind else None
        is_fully_declared = declared_kind is not None and kind not in ("vector", "number")
        is_final = is_fully_declared or votes[kind] >= MIN_VOTES_TO_FINALIZE
        return ColumnType(kind, subtype, style, None if is_final else dict(type_counts), is_dual, self.rounds_integers)

    def convert_numbers(self, column: ColumnValues, strict: bool) -> tuple[Array, list[int]]:
        """Convert the values of a number or date column to floats. Dates become seconds since the Unix epoch.

        Return the floats, and the indices of the invalid values, which become NaN.
        """
        if self.kind == "date" and isinstance(column.values, np.ndarray) and column.values.ndim == 1:
            is_invalid = (column.values < DATE_SECONDS_RANGE[0]) | (column.values > DATE_SECONDS_RANGE[1])
            return np.where(is_invalid, np.nan, column.values), is_invalid.nonzero()[0].tolist()
        values = column.to_list()
        if self.kind == "number" and {*map(type, values)} <= {float, int}:
            return np.array(values, float), []
        numbers = [self.convert_number(parse_value(value), strict) for value in values]
        return np.array(numbers, float), [index for index, number in enumerate(numbers) if number is None]

    def convert_number(self, value: ParsedValue, strict: bool = True) -> float | None:
        """Convert one value of a number or date column. Return NaN if it is missing and None if it is invalid."""
        if value.value_type == "missing":
            return np.nan
        is_date = value.value_type in ("moment", "date")
        number = value.resolve_number(self.style)
        if self.kind == "number":
            if value.value_type.startswith(UNIT_PREFIX):
                return number if get_type_key(value) == self.subtype else None
            return None if is_date and strict else number
        if number is None or number >= _INT64_SENTINEL:
            return None
        if is_date:
            return number if DATE_SECONDS_RANGE[0] <= number <= DATE_SECONDS_RANGE[1] else None
        for units_per_second in _EPOCH_UNITS_PER_SECOND:
            seconds = number / units_per_second
            if EPOCH_SECONDS_RANGE[0] <= seconds < EPOCH_SECONDS_RANGE[1]:
                return seconds
        return None

    def convert_vectors(self, column: ColumnValues) -> tuple[ColumnValues, list[int]]:
        """Return the valid vectors, of shape (n_valid_values, vector_length), and the indices of the invalid values."""
        if isinstance(column.values, np.ndarray) and column.values.shape[1:] == (self.vector_length,):
            return column, []
        row_indices = []
        vectors = []
        invalid_indices = []
        for index, (row_index, value) in enumerate(zip(column.rows, column.to_list(), strict=True)):
            vector = parse_vector(value)
            if vector is not None and self.accepts_vector_length(len(vector)):
                row_indices.append(row_index)
                vectors.append(vector)
            elif parse_value(value).value_type != "missing":
                invalid_indices.append(index)
        matrix = np.array(vectors).reshape(len(row_indices), self.vector_length)
        return ColumnValues(row_indices, matrix), invalid_indices

    def make_validation_error(self, name: Hashable, row_index: int, value: Any) -> InputError:
        parsed_value = parse_value(value)
        is_ambiguous = len(parsed_value.numbers_by_style) > 1 and parsed_value.resolve_number() is None
        if parsed_value.value_type == "unreadable":
            problem = f"is a {type(value).__name__}: use a number, a text, a date, a list, a dict or an encoder"
        elif is_ambiguous and (parsed_value.value_type == "date") == (self.kind == "date"):
            problem = f"is {value!r}, which can be read two ways: send a plain number, or a date as 2024-01-31"
        else:
            actual = _describe_value(value, parsed_value.value_type)
            expected = f"vectors of {self.vector_length} numbers" if self.kind == "vector" else f"{self.kind}s"
            problem = f"is {actual}, but the column holds {expected}: correct the value, or set the kind in `columns`"
        return InputError(f"feature {name!r} in row {row_index} {problem}")


def get_type_key(value: ParsedValue) -> str:
    """Return the value's type with any unit replaced by its hash, because a model stores no input text."""
    if value.value_type.startswith(UNIT_PREFIX):
        return UNIT_PREFIX + hash_token(value.value_type).hex()
    return value.value_type


def _parse_sample(column: ColumnValues) -> list[ParsedValue]:
    """Parse the values that vote on the column's type."""
    if isinstance(column.values, list):
        return list(map(parse_value, column.values[:TYPE_INFERENCE_SAMPLE_SIZE]))
    # The first value represents all values of an array.
    first_value = ColumnValues([0], column.values[:1]).to_list()[0]
    return [parse_value(first_value)] * min(len(column.rows), TYPE_INFERENCE_SAMPLE_SIZE)


def _count_kind_votes(type_counts: Counter[str], unit_key: str, vector_key: str) -> Counter[str]:
    """Count the votes for each kind. `unit_key` and `vector_key` are the most common unit and vector type keys."""
    list_count = type_counts["tags"] + sum(type_counts[key] for key in type_counts if key.startswith(VECTOR_PREFIX))
    votes = Counter(number=type_counts["number"], date=type_counts["moment"], vector=0, object=type_counts["object"])
    string_count = type_counts.total() - list_count - votes.total()
    numeral_count = type_counts["numeral"] + type_counts[unit_key]
    if 4 * numeral_count >= type_counts["digits"]:  # without other numerals, quoted digits may be codes
        numeral_count += type_counts["digits"]

    # Strings vote for number or date only if at least 80% parse as one: "1 year" and "10+ years" are categories.
    if 5 * max(numeral_count, type_counts["date"]) >= 4 * string_count:
        votes.update(number=numeral_count, date=type_counts["date"])
    else:
        string_kind = "text" if 3 * type_counts["sentence"] >= string_count else "category"
        votes[string_kind] = string_count
    list_kind = "vector" if 2 * type_counts[vector_key] >= list_count else "text"
    votes[list_kind] += list_count
    return votes


def _find_most_common_key(type_counts: Counter[str], prefix: str) -> str:
    """Return the most common key that starts with `prefix`, or "" if none does. Ties are broken alphabetically."""
    keys = sorted(key for key in type_counts if key.startswith(prefix))
    return max(keys, key=type_counts.__getitem__, default="")


def _describe_value(value: Any, value_type: str) -> str:
    if value_type.startswith(VECTOR_PREFIX):
        return f"a list of {value_type.removeprefix(VECTOR_PREFIX)} numbers"
    return {"moment": "a date", "tags": "a list"}.get(value_type, repr(value)[:60])


def _has_text(column: ColumnValues) -> bool:
    return isinstance(column.values, list) and str in map(type, column.values)
