"""The registry of input columns, and the parsing of their values by column type."""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from ..parsing.column_types import MIN_VOTES_TO_FINALIZE, TYPE_INFERENCE_SAMPLE_SIZE, ColumnType, parse_declared_kinds
from ..parsing.names import MAX_NAME_LENGTH, decode_name, encode_name, is_identifier_name, sort_and_validate_names
from ..parsing.objects import may_be_object
from ..parsing.rows import Rows
from ..parsing.rows_builder import ColumnValues
from ..state import Stateful
from .column_presence import ColumnPresence
from .parsed_batch import ParsedBatch

MAX_NEW_SINGLETON_COLUMNS = 4_096
"""The maximum number of new columns with a value in only one row that a batch adds. They may be ids used as keys."""
OVERFLOW_COLUMN = "(other columns)"
"""Once the feature limit is reached, the values of further columns become tags in this column."""
MAX_EMPTY_NAMES = 1_000
"""The maximum number of columns without any value whose names are stored, to be reported."""


class ColumnRegistry(Stateful):
    """The input columns that a model has seen.

    Attributes
    ----------
    indices : dict
        The index of each column, by name, in ascending order.
    column_types : dict
        The type of each column, by name. A plain numeric column has no entry.
    presence : ColumnPresence
    declared_kinds : dict
        The kinds that the user declared, by column name.
    empty_names : dict
        Its keys are the names that have occurred only with null values, and are therefore not in `indices`.
    invalid_counts, truncated_counts : Counter
        The number of learned values that were dropped and that were read only in part, by column name.
    """

    def __init__(self, declared_kinds: Mapping[Any, str] | None = None) -> None:
        self.indices: dict[Hashable, int] = {}
        self.column_types: dict[Hashable, ColumnType] = {}
        self.presence = ColumnPresence()
        self.declared_kinds: dict[Hashable, str] = {}
        self.empty_names: dict[Hashable, None] = {}
        self.invalid_counts: Counter[Hashable] = Counter()
        self.truncated_counts: Counter[Hashable] = Counter()
        self.declare_kinds(declared_kinds)

    def declare_kinds(self, declared_kinds: Mapping[Any, str] | None) -> None:
        """Replace the declared kinds. If a column's kind changes, its later values are parsed as the new kind."""
        previous_kinds = self.declared_kinds
        self.declared_kinds = parse_declared_kinds(declared_kinds)
        self._ignored_prefixes = tuple(f"{name}." for name, kind in self.declared_kinds.items() if kind == "ignored")
        for name, kind in self.declared_kinds.items():
            if name in self.indices and kind not in (previous_kinds.get(name), "ignored", "clock"):
                column_type = ColumnType(type_counts={}).infer_from_counts(Counter(), kind)
                current_type = self.get_column_type(name)
                if column_type.kind != current_type.kind or kind == "exact":
                    self.column_types[name] = column_type
                elif current_type.is_dual:
                    self.column_types[name] = current_type._replace(is_dual=False)

    def accepts_category_reading(self, name: Hashable) -> bool:
        """Return whether the column holds numbers without a unit, and its kind is not declared."""
        column_type = self.get_column_type(name)
        return column_type.kind == "number" and not column_type.subtype and name not in self.declared_kinds

    def add_category_reading(self, name: Hashable) -> None:
        """Read a number column also as a category, if it still accepts that."""
        if self.accepts_category_reading(name):
            self.column_types[name] = self.get_column_type(name)._replace(type_counts=None, is_dual=True)

    def is_ignored(self, name: Hashable) -> bool:
        """Return whether the column, or a nested object that contains it, is declared as ignored."""
        return self.declared_kinds.get(name) == "ignored" or str(name).startswith(self._ignored_prefixes)

    def is_plain_numeric(self, name: Hashable) -> bool:
        """Return whether a number in this column can be used without parsing."""
        column_type = self.column_types.get(name)
        if column_type and (column_type.kind != "number" or column_type.is_dual or column_type.type_counts is not None):
            return False
        return self.declared_kinds.get(name, "number") in ("number", "clock") and not self.is_ignored(name)

    def get_column_type(self, name: Hashable) -> ColumnType:
        """Return the column's type. The default is numeric, and is provisional until the column has enough values."""
        column_type = self.column_types.get(name)
        if column_type is not None:
            return column_type
        value_count = round(self.presence.records["present_count"][self.indices[name]]) if name in self.indices else 0
        if value_count >= MIN_VOTES_TO_FINALIZE:
            return ColumnType()
        return ColumnType(type_counts={"number": value_count})

    def parse_rows(self, rows: Rows, remaining_capacity: int | None = None, keep_empty: bool = False) -> ParsedBatch:
        """Parse `rows` without changing the registry.

        Parameters
        ----------
        rows
            The decoded input.
        remaining_capacity
            For training, the number of columns that may still be added. None for prediction, which adds no columns
            and infers no types.
        keep_empty
            Whether to add new columns that have no value in any row.
        """
        is_training = remaining_capacity is not None
        if not (rows.non_numeric_columns or self.column_types or self.declared_kinds or is_training):
            return ParsedBatch(rows)

        parsed = ParsedBatch(rows)
        object_names = self._expand_objects(parsed, is_training)
        rows = parsed.numeric_rows
        numeric_names = {*rows.names, *rows.sparse_names}
        all_names = numeric_names.union(rows.non_numeric_columns)
        ignored_names = set(filter(self.is_ignored, all_names)) if self._ignored_prefixes else set()
        unknown_names = {name for name in all_names if name not in self.indices} - ignored_names
        new_names, overflow_names = self._partition_unknown_columns(rows, unknown_names, remaining_capacity, keep_empty)
        names_to_parse = rows.non_numeric_columns.keys() | {
            name
            for name in numeric_names
            if (name in self.column_types or name in self.declared_kinds) and not self.is_plain_numeric(name)
        }

        parsed.numeric_rows, values_by_name = rows.split_columns(names_to_parse | ignored_names | overflow_names)
        parsed.new_columns = new_names
        unregistered_names = unknown_names.difference(new_names)
        for name in object_names & unregistered_names:
            parsed.discard_column(name)
        skipped_names = ignored_names | unregistered_names | object_names
        for name, column in values_by_name.items():
            if name not in skipped_names:
                column_type = self._infer_type(name, column) if is_training else self.get_column_type(name)
                self._record_type(parsed, name, column_type)
                parsed.add_column(name, column, column_type, self._is_strict(name, column_type))

        if overflow_names:
            overflow_columns = {name: values_by_name[name] for name in overflow_names & values_by_name.keys()}
            self._add_overflow_tags(parsed, overflow_columns)
        if is_training:
            parsed.empty_names = self._find_empty_names(rows, unregistered_names)
        return parsed

    def _expand_objects(self, parsed: ParsedBatch, is_training: bool) -> set[Hashable]:
        """Merge the fields of the object columns into `parsed.numeric_rows`, and return those columns' names."""
        object_names = set()
        pending_names = list(parsed.numeric_rows.non_numeric_columns)
        for name in pending_names:
            rows = parsed.numeric_rows
            column_type = self.get_column_type(name)
            is_votable = column_type.type_counts is not None and (is_training or name not in self.indices)
            is_candidate = column_type.kind == "object" or (
                is_votable and _may_have_objects(rows.non_numeric_columns[name])
            )
            if not is_candidate or name in object_names or self.is_ignored(name):
                continue
            _, values_by_name = rows.split_columns({name})
            column = values_by_name[name]
            if is_votable:
                column_type = self._infer_type(name, column)
            if column_type.kind != "object":
                continue
            object_names.add(name)
            self._record_type(parsed, name, column_type)
            fields = parsed.add_objects(name, column, column_type, self._is_strict(name, column_type))
            parsed.numeric_rows = rows.merge_rows(fields)
            pending_names += fields.non_numeric_columns  # a field may be a list of objects
        return object_names

    def _infer_type(self, name: Hashable, column: ColumnValues) -> ColumnType:
        """Return the column's type after its values in a training batch have voted."""
        column_type = self.get_column_type(name).infer_from_values(column, self.declared_kinds.get(name))
        if column_type.is_dual and column_type.kind == "category" and is_identifier_name(name):
            return column_type._replace(is_dual=False)
        return column_type

    def _record_type(self, parsed: ParsedBatch, name: Hashable, column_type: ColumnType) -> None:
        if column_type is not self.column_types.get(name) and column_type != self.get_column_type(name):
            parsed.updated_types[name] = column_type

    def _is_strict(self, name: Hashable, column_type: ColumnType) -> bool:
        return column_type.type_counts is None or name in self.declared_kinds

    def _add_overflow_tags(self, parsed: ParsedBatch, overflow_columns: dict[Hashable, ColumnValues]) -> None:
        row_count = len(parsed.numeric_rows)
        tags = ColumnValues(range(row_count), _convert_to_tags(row_count, overflow_columns))
        column_type = self.column_types.get(OVERFLOW_COLUMN, ColumnType("text"))
        parsed.add_column(OVERFLOW_COLUMN, tags, column_type, strict=False)
        if OVERFLOW_COLUMN not in self.indices:
            parsed.new_columns.append(OVERFLOW_COLUMN)
            parsed.updated_types[OVERFLOW_COLUMN] = column_type

    def _find_empty_names(self, rows: Rows, unregistered_names: set[Hashable]) -> list[Hashable]:
        """Return the unrecorded names that have no value in `rows`, as many as `MAX_EMPTY_NAMES` permits."""
        names = [
            name
            for name in unregistered_names.union(rows.null_names)
            if name not in self.indices and name not in self.empty_names and not self.is_ignored(name)
        ]
        capacity = MAX_EMPTY_NAMES - len(self.empty_names)
        if not (names and capacity):
            return []
        value_counts = rows.count_values()
        storable_names = [name for name in names if type(name) in (str, int) and len(str(name)) <= MAX_NAME_LENGTH]
        return sorted((name for name in storable_names if not value_counts[name]), key=repr)[:capacity]

    def _partition_unknown_columns(
        self, rows: Rows, unknown_names: set[Hashable], remaining_capacity: int | None, keep_empty: bool
    ) -> tuple[list[Hashable], set[Hashable]]:
        """Return the unknown columns to add, and those to hash into `OVERFLOW_COLUMN`."""
        if not unknown_names:
            return [], set()
        if remaining_capacity is None:
            return [], unknown_names if OVERFLOW_COLUMN in self.indices else set()
        value_counts = rows.count_values()
        new_names = [name for name in unknown_names if value_counts[name] or keep_empty]
        new_names = sort_and_validate_names(new_names, "feature")
        if not keep_empty:
            singleton_names = [name for name in new_names if value_counts[name] == 1]
            deferred_names = set(singleton_names[MAX_NEW_SINGLETON_COLUMNS:])
            new_names = [name for name in new_names if name not in deferred_names]
        return new_names[:remaining_capacity], set(new_names[remaining_capacity:])

    def add_columns(self, parsed: ParsedBatch) -> None:
        """Register the new columns and the updated types of a training batch."""
        self.indices.update(zip(parsed.new_columns, itertools.count(len(self.indices))))
        self.presence.resize_columns(len(self.indices))
        self.column_types.update(parsed.updated_types)
        for name, column_type in parsed.updated_types.items():
            has_only_numbers = (column_type.type_counts or {}).keys() <= {"number"}
            if has_only_numbers and column_type._replace(type_counts=None) == ColumnType():  # it needs no entry
                del self.column_types[name]

    def record_discarded_values(self, parsed: ParsedBatch) -> None:
        """Add the empty columns and the invalid and truncated values of a training batch to the totals."""
        self.empty_names.update(dict.fromkeys(parsed.empty_names))
        for name in parsed.new_columns:
            self.empty_names.pop(name, None)
        if parsed.invalid_counts or parsed.truncated_counts:
            self.invalid_counts.update(parsed.invalid_counts)
            self.truncated_counts.update(parsed.truncated_counts)

    def count_missing(self) -> dict[Hashable, int]:
        """Return the number of learned rows with no value, by column name. An object's fields stand for the object."""
        missing_counts = self.presence.count_missing(self.indices)
        return {name: count for name, count in missing_counts.items() if self.get_column_type(name).kind != "object"}

    def get_state(self) -> dict[str, Any]:
        return {
            "names": [[encode_name(name), self.column_types.get(name)] for name in self.indices],
            "presence": self.presence.get_state(),
            "empty_names": list(self.empty_names),
            "invalid_counts": self._export_counts(self.invalid_counts),
            "truncated_counts": self._export_counts(self.truncated_counts),
        }

    def _export_counts(self, counts: Counter[Hashable]) -> list[list[int]]:
        return sorted([self.indices[name], count] for name, count in counts.items())

    def set_state(self, state: dict[str, Any]) -> None:
        self.indices = {}
        self.column_types = {}
        for index, (encoded_name, type_fields) in enumerate(state["names"]):
            name = decode_name(encoded_name)
            self.indices[name] = index
            if type_fields:
                self.column_types[name] = ColumnType(*type_fields)
        self.presence.set_state(state["presence"])
        names = list(self.indices)
        self.empty_names = dict.fromkeys(state["empty_names"])
        self.invalid_counts = Counter({names[index]: count for index, count in state["invalid_counts"]})
        self.truncated_counts = Counter({names[index]: count for index, count in state["truncated_counts"]})


def _may_have_objects(column: ColumnValues) -> bool:
    return isinstance(column.values, list) and any(map(may_be_object, column.values[:TYPE_INFERENCE_SAMPLE_SIZE]))


def _convert_to_tags(row_count: int, columns: dict[Hashable, ColumnValues]) -> list[list[dict[Hashable, Any]]]:
    """Return a list of `{name: value}` tags per row. Numbers keep one significant digit, so that they recur."""
    tags: list[list[dict[Hashable, Any]]] = [[] for _ in range(row_count)]
    for name, column in columns.items():
        for row, value in zip(column.rows, column.to_list(), strict=True):
            tags[row].append({name: f"{value:.0e}" if isinstance(value, float) else value})
    return tags
