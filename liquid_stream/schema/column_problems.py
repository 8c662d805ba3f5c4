"""Find the columns that a model cannot use, or can use only in part, and state the likely cause."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array, pad_array
from ..parsing.hashing import MAX_TAGS
from ..parsing.literals import MAX_TEXT_LENGTH
from .column_presence import MIN_COLUMN_AGE_ROWS
from .columns import OVERFLOW_COLUMN, ColumnRegistry
from .schema import Schema

MIN_VALUES_TO_REPORT = 256
"""A column is reported as constant or unique only once it has had this many values."""
MAX_RECURRING_FRACTION = 0.02
"""A category column is unique if at most this fraction of its values had occurred before."""

_MESSAGES = {
    "base64": "its values look like base64, as Kafka Connect writes a Decimal, so they are read as categories; "
    "set decimal.handling.mode=double in Debezium or decimal.format=NUMERIC in JsonConverter, or send the schema",
    "missing": "it has had no usable value; check the field's name and its source",
    "unique": "almost all of its values are unique, so none predicts a later row; ignore it, or extract what recurs",
    "clock": "it keeps reaching new extremes, like a sequence number, so it is not used; declare it a number to use it",
    "constant": "it has had the same value in every row",
}


class ColumnProblem(NamedTuple):
    """The reason why a model cannot use a column, or some of its values.

    Attributes
    ----------
    column
        The column's name.
    cause
        One of `base64`, `invalid`, `truncated`, `limit`, `missing`, `unique`, `clock` and `constant`.
    message
        The likely cause and its remedy.
    """

    column: Hashable
    cause: str
    message: str

    def __str__(self) -> str:
        return f"{self.column}: {self.message}"


def find_column_problems(schema: Schema) -> list[ColumnProblem]:
    """Return the problems in the learned rows, in the order of the causes in `ColumnProblem`."""
    columns = schema.columns
    base64_names = [name for name, column_type in columns.column_types.items() if column_type.subtype == "base64"]
    problems = [
        *(ColumnProblem(name, "base64", _MESSAGES["base64"]) for name in base64_names),
        *_iter_discarded_values(schema),
        *(
            ColumnProblem(name, cause, _MESSAGES[cause])
            for cause, names in _find_uninformative_columns(schema).items()
            for name in names
            if columns.get_column_type(name).subtype != "base64"
        ),
    ]
    return [problem for problem in problems if not columns.is_ignored(problem.column)]


def _iter_discarded_values(schema: Schema) -> Iterator[ColumnProblem]:
    columns = schema.columns
    for name, count in _sort_counts(columns, columns.invalid_counts):
        column_type = columns.get_column_type(name)
        kind = f"vector of {column_type.vector_length}" if column_type.kind == "vector" else column_type.kind
        message = f"{count:,} value(s) did not match its kind, {kind}, and were dropped; correct them or set the kind"
        yield ColumnProblem(name, "invalid", message)
    for name, count in _sort_counts(columns, columns.truncated_counts):
        message = f"{count:,} value(s) were truncated to {MAX_TEXT_LENGTH:,} characters or {MAX_TAGS:,} tags"
        yield ColumnProblem(name, "truncated", message)
    if OVERFLOW_COLUMN in columns.indices:
        message = f"the limit of {schema.limits.features:,} features was reached, so later columns are hashed together"
        yield ColumnProblem(OVERFLOW_COLUMN, "limit", message)


def _sort_counts(columns: ColumnRegistry, counts: dict[Hashable, int]) -> list[tuple[Hashable, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], columns.indices[item[0]]))


def _find_uninformative_columns(schema: Schema) -> dict[str, list[Hashable]]:
    """Return the names of the columns that carry no usable information, by cause."""
    columns = schema.columns
    features = schema.features
    names = list(columns.indices)
    present_counts = columns.presence.records["present_count"]
    known_counts = columns.presence.records["known_count"]
    ages = columns.presence.row_count - columns.presence.records["first_row"]

    def mask_columns(feature_mask: Array) -> Array:
        return np.bincount(features.source_columns[feature_mask & ~features.obsolete_mask], minlength=len(names)) > 0

    def select_names(column_mask: Array, *kinds: str) -> list[Hashable]:
        masked_names = (names[index] for index in np.flatnonzero(column_mask).tolist())
        return [name for name in masked_names if columns.get_column_type(name).kind in kinds]

    is_clock = mask_columns(features.trends["is_clock"])
    has_usable_number = mask_columns(features.trends["change_count"] > 0) & ~is_clock
    has_rates = pad_array(features.rate_feature_starts, len(names), fill_value=-1) >= 0
    one_hot_counts = pad_array(features.one_hot_counts, len(names))
    has_tokens = has_rates | (one_hot_counts > 0)
    has_enough_values = present_counts >= MIN_VALUES_TO_REPORT
    is_unique = has_enough_values & (known_counts <= MAX_RECURRING_FRACTION * present_counts) & ~has_usable_number
    has_one_value = np.where(
        has_tokens, (one_hot_counts == 1) & ~has_rates, mask_columns(features.trends["change_count"] == 1)
    )
    is_constant = has_enough_values & (present_counts >= ages) & has_one_value
    is_empty = (present_counts == 0) & (ages >= MIN_COLUMN_AGE_ROWS)
    return {
        "missing": select_names(is_empty, "number", "category", "text", "date", "vector") + _find_null_names(columns),
        "unique": select_names(is_unique, "category", "number"),
        "clock": select_names(is_clock & ~has_tokens, "number"),
        "constant": select_names(is_constant, "number", "category", "date"),
    }


def _find_null_names(columns: ColumnRegistry) -> list[Hashable]:
    """Return the unregistered names that have only been null, except the objects whose fields are columns."""
    if not columns.empty_names or columns.presence.row_count < MIN_COLUMN_AGE_ROWS:
        return []
    parent_names = {
        name[:index]
        for name in columns.indices
        if isinstance(name, str) and "." in name
        for index, character in enumerate(name)
        if character == "."
    }
    return [name for name in columns.empty_names if name not in parent_names]
