"""The fast path from one dict to a block, for columns whose types are final."""

from array import array
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array
from ..parsing.column_types import ColumnType
from ..parsing.hashing import MISSING_KEY, hash_category, hash_exact_category, hash_text, is_truncated
from ..parsing.literals import DATE_ORDERS
from ..parsing.rows_builder import SparseEntries
from ..parsing.values import MAX_MAGNITUDE, normalize_value, parse_plain_number, parse_value
from . import feature_extraction
from .block import TOKEN_DTYPE, Block
from .features import FeatureRegistry, compute_column_salt
from .schema import Schema
from .target_encoder import TargetEncoder
from .tokens import assemble_block, build_tokens, describe_token_columns

_NO_KEYS = array("q")
_STRING_TYPES = (str,)
_NUMBER_TYPES = (int, float, np.int64, np.float64)


class RowEncoder(JitStruct):
    """Encodes dicts with the keys `column_names`, for one `version` of the features. It is immutable and thread-safe.

    Attributes
    ----------
    is_usable
        Whether every column is a number, a date, a category or text of a final type, or is ignored.
    numeric_feature_indices
        The ascending feature indices of the numeric columns.
    cycle_feature_indices
        The result of `find_cycle_indices` for each date column and then each dual column, of shape (n_columns, 3).
    token_columns
        The result of `describe_token_columns` for the category and text columns.
    """

    features: FeatureRegistry
    target_encoder: TargetEncoder
    numeric_feature_indices = np.zeros(0, np.int64)
    cycle_feature_indices = np.zeros((0, 3), np.int64)
    token_columns = np.zeros((0, 3), np.int64)
    version = 0

    def __init__(self, names: Iterable[Hashable], schema: Schema) -> None:
        columns = schema.columns
        feature_indices = schema.features.indices
        self.features = schema.features
        self.target_encoder = schema.target_encoder
        self.version = schema.features.version
        self.column_names = frozenset(names)
        self._ignored_names = frozenset(filter(columns.is_ignored, self.column_names))
        used_names = self.column_names - self._ignored_names

        numeric_names = [name for name in self.column_names if name in feature_indices]
        numeric_names = sorted(filter(columns.is_plain_numeric, numeric_names), key=feature_indices.__getitem__)
        self.numeric_feature_indices = schema.features.find_indices(numeric_names)
        self._get_numbers = _make_item_getter(numeric_names)

        column_types = {name: columns.column_types[name] for name in used_names if name in columns.column_types}
        final_types = {name: type_ for name, type_ in column_types.items() if type_.type_counts is None}
        token_names = [name for name, type_ in final_types.items() if type_.has_tokens]
        token_names.sort(key=compute_column_salt)
        self.token_columns = describe_token_columns(token_names, columns)
        self._get_token_values = _make_item_getter(token_names)
        self._hashers = [_get_hasher(final_types[name]) for name in token_names]
        self._dual_names = [name for name in token_names if final_types[name].is_dual]

        self.date_column_types = {
            name: type_ for name, type_ in final_types.items() if type_.kind == "date" and name in feature_indices
        }
        parsed_names = [*self.date_column_types, *self._dual_names]
        cycle_indices = [feature_extraction.find_cycle_indices(name, self.features) for name in parsed_names]
        self.cycle_feature_indices = np.array(cycle_indices).reshape(-1, 3)

        supported_count = len(numeric_names) + len(token_names) + len(self.date_column_types)
        has_encoded_column = not self.column_names.isdisjoint(schema.encoders.by_column)
        has_all_features = all(name in feature_indices for name in self._dual_names)
        self.is_usable = 0 < supported_count == len(used_names) and has_all_features and not has_encoded_column

    def parse_row(self, x: dict[Any, Any]) -> tuple[array[float], array[int]] | None:
        """Return the row's numbers and token keys, or None if a value needs the batch path.

        The numbers are those of the numeric columns, then the dates in epoch seconds, then those of the dual columns.
        The keys begin with each token column's key count.
        """
        if self._ignored_names and not self._ignored_names <= x.keys():
            return None
        try:
            numbers = array("d", self._get_numbers(x))
            for name, column_type in self.date_column_types.items():
                seconds = self._parse_date(name, column_type, x[name])
                if seconds is None:
                    return None
                numbers.append(seconds)
            if not self._hashers:
                return numbers, _NO_KEYS
            for name in self._dual_names:
                numbers.append(parse_plain_number(x[name]))
            column_keys = [
                hash_value(value)
                for (hash_value, value_types), value in zip(self._hashers, self._get_token_values(x), strict=True)
                if type(value) in value_types
            ]
        except KeyError, TypeError, ValueError, OverflowError:
            return None
        if len(column_keys) < len(self._hashers):
            return None
        if MISSING_KEY in column_keys:
            column_keys = [b"" if key_bytes == MISSING_KEY else key_bytes for key_bytes in column_keys]
        keys = array("q", [len(key_bytes) // len(MISSING_KEY) for key_bytes in column_keys])
        keys.frombytes(b"".join(column_keys))
        return numbers, keys

    def _parse_date(self, name: Hashable, column_type: ColumnType, value: Any) -> float | None:
        """Return epoch seconds, or None if `value` is invalid, decides the date order or adds a cycle feature."""
        parsed = parse_value(normalize_value(value))
        seconds = column_type.convert_number(parsed)
        if seconds is None or (not column_type.style and not parsed.numbers_by_style.keys().isdisjoint(DATE_ORDERS)):
            return None
        if any(feature_extraction.iter_cycle_features_for_range(name, seconds, seconds, self.features)):
            return None
        return seconds

    @kernel
    def build_row_tokens(self, keys: Any) -> Array:
        """Return the tokens for the keys from `parse_row`."""
        if not len(keys):
            return np.empty(0, TOKEN_DTYPE)
        column_count = len(self.token_columns)
        key_counts = np.empty(column_count, np.int64)
        raw_keys = np.empty(len(keys) - column_count, np.int64)
        for i in range(column_count):
            key_counts[i] = keys[i]
        for i in range(len(raw_keys)):
            raw_keys[i] = keys[column_count + i]
        row_indices = np.zeros(len(raw_keys), np.int64)
        return build_tokens(self.features, self.token_columns, key_counts, row_indices, raw_keys, 1)

    @kernel
    def build_block(self, numbers: Any, tokens: Array, n_classes: int) -> tuple[Block, Array]:
        """Return what `Schema.build_unmasked_block` would for this row."""
        numeric_count = len(self.numeric_feature_indices)
        parsed_count = len(self.cycle_feature_indices)
        values = np.empty((numeric_count, 1))
        for j in range(numeric_count):
            values[j, 0] = numbers[j]
        dense_block = Block(self.numeric_feature_indices, values, tokens)
        if parsed_count == 0 and len(self.token_columns) == 0:
            return dense_block, np.empty(0, np.bool_)
        capacity = feature_extraction.MAX_FEATURES_PER_DATE * parsed_count
        entries = SparseEntries(np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity))
        count = 0
        for j in range(parsed_count):
            number = numbers[numeric_count + j]
            count = feature_extraction.write_cycle_entries(entries, count, 0, number, self.cycle_feature_indices[j])
        entries = SparseEntries(entries.rows[:count], entries.columns[:count], entries.values[:count])
        return assemble_block(dense_block, 0, entries, self.features, self.target_encoder, n_classes)


def _make_item_getter(names: list[Hashable]) -> Callable[[Any], Any]:
    """Unlike `itemgetter`, the result returns a sequence for any number of names."""
    return itemgetter(*names) if len(names) > 1 else lambda x: [x[name] for name in names]


def _get_hasher(column_type: ColumnType) -> tuple[Callable[[Any], bytes], tuple[type, ...]]:
    """Return a hash function and the types that it accepts. It raises ValueError if a value needs the batch path."""
    if column_type.kind == "text":
        return partial(_hash_whole_text, column_type.rounds_integers), _STRING_TYPES
    if column_type.kind == "number":
        return _hash_number, _NUMBER_TYPES
    return hash_exact_category if column_type.subtype == "exact" else hash_category, _STRING_TYPES


def _hash_whole_text(rounds_integers: bool, text: str) -> bytes:
    if is_truncated(text):
        raise ValueError("the batch path counts a truncated text")
    return hash_text(text, rounds_integers)


def _hash_number(number: float) -> bytes:
    if not abs(number) < MAX_MAGNITUDE:
        raise ValueError("the batch path handles a missing number")
    return hash_category(number)
