"""The registry of features. Features are only ever appended, so an index always refers to the same feature."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, pad_array
from ..parsing.column_types import ColumnType
from ..parsing.hashing import hash_token
from ..parsing.names import decode_name, encode_name
from . import monotonic_features
from .aggregated_ids import find_aggregated_names
from .block import LOCAL_ROLE, NUMBER_ROLE, TOKEN_ROLE, Block
from .columns import ColumnRegistry

TEXT_HASH_BUCKETS = 2_048
"""The words and character n-grams of a text column are hashed into at most this many features."""
MIN_EMBEDDING_SIZE = 128
"""A vector of at least this length is treated as the output of an encoder."""
CYCLE_PERIODS = {"day": 86_400, "week": 7 * 86_400}
"""In seconds."""
LOCAL_ROLES = ("rate", *CYCLE_PERIODS)
"""These features vary with time, like a clock. They are used to predict within a context, not to identify it."""
_TOKEN_ROLES = ("value", "word")


class DerivedFeature(NamedTuple):
    """The name of a feature that is derived from a column, such as a one-hot indicator.

    Attributes
    ----------
    column
        The name of the source column.
    role
        `value` (one-hot), `word` (hash bucket), `vector:LENGTH`, `rate` (target encoding), `day` or `week`.
    identifier
        The category's key for `value`, the bucket for `word`, and otherwise the index of the component.
    """

    column: Hashable
    role: str
    identifier: int

    # Never equal to a plain tuple, which is how River names an n-gram.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, DerivedFeature) and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return tuple.__hash__(self)


@functools.lru_cache(2**12, typed=True)
def compute_column_salt(name: Hashable) -> int:
    """Return the value that is XORed with a column's keys, so that equal tokens of different columns differ.

    The salt is even, so it preserves a key's lowest bit, which marks a whole token.
    """
    return int.from_bytes(hash_token(str(name), is_whole_token=False), "little", signed=True)


class FeatureRegistry(JitStruct):
    """The features of a schema. That of a number or date column has the column's name, and others a `DerivedFeature`.

    Attributes
    ----------
    indices : dict
        The index of each feature, by name, in ascending order.
    trends : ndarray of shape (n_features,) and dtype TREND_DTYPE
        The state of the clock detection.
    roles : ndarray of shape (n_features,)
        `NUMBER_ROLE`, `TOKEN_ROLE` or `LOCAL_ROLE`.
    token_keys : ndarray of shape (n_token_features,)
        The salted identifiers of the `value` and `word` features, in ascending order.
    token_feature_indices : ndarray of shape (n_token_features,)
        The feature index for each of `token_keys`.
    presence_columns : ndarray of shape (n_features,)
        The index of the column whose presence each feature indicates, or -1. A column's tokens take precedence.
    source_columns : ndarray of shape (n_features,)
        The index of the column from which each feature is derived.
    one_hot_counts : ndarray of shape (n_columns,)
        The number of `value` features of each column.
    rate_feature_starts : ndarray of shape (n_columns,)
        The index of each column's first `rate` feature, or -1.
    aggregated_columns : ndarray of shape (n_columns,)
        Whether each column is an id that other columns aggregate; see `aggregated_ids`.
    obsolete_mask : ndarray of shape (n_features,)
        The features of a column's former kind, of ignored columns, and the raw values of declared clocks.
    excluded_mask : ndarray of shape (n_features,)
        The features that the learners do not receive: the obsolete ones and the detected clocks.
    context_excluded_mask : ndarray of shape (n_features,)
        The features that must not identify a context: the excluded ones and those with `LOCAL_ROLE`.
    version : int
        Incremented whenever the features or the masks change.
    has_excluded : bool
        Whether `excluded_mask` marks any feature.
    """

    trends: Array = np.zeros(0, monotonic_features.TREND_DTYPE)
    roles: Array = np.zeros(0, np.int8)
    token_keys: Array = np.zeros(0, np.int64)
    token_feature_indices: Array = np.zeros(0, np.int64)
    presence_columns: Array = np.zeros(0, np.int64)
    source_columns: Array = np.zeros(0, np.int64)
    one_hot_counts: Array = np.zeros(0, np.int64)
    rate_feature_starts: Array = np.zeros(0, np.int64)
    aggregated_columns: Array = np.zeros(0, bool)
    obsolete_mask: Array = np.zeros(0, bool)
    excluded_mask: Array = np.zeros(0, bool)
    context_excluded_mask: Array = np.zeros(0, bool)
    version = 0
    has_excluded = False

    def __init__(self) -> None:
        self.indices: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.indices)

    def find_embedding_ranges(self, start: int) -> list[range]:
        """Return the index range of each embedding that begins at feature index `start` or later."""
        ranges = []
        for index, name in enumerate(itertools.islice(self.indices, start, None), start):
            if isinstance(name, DerivedFeature) and name.identifier == 0 and name.role.startswith("vector:"):
                vector_length = int(name.role.removeprefix("vector:"))
                if vector_length >= MIN_EMBEDDING_SIZE:
                    ranges.append(range(index, index + vector_length))
        return ranges

    def find_indices(self, names: Iterable[Hashable]) -> Array:
        """Return the index of each feature, or -1 for an unknown name."""
        return np.array([self.indices.get(name, -1) for name in names], np.int64)

    def add_features(self, names: list[Hashable], columns: ColumnRegistry) -> None:
        old_count = len(self)
        self.indices.update(zip(names, itertools.count(old_count)))
        self.trends = pad_array(self.trends, len(self))
        for name, trend in zip(names, self.trends[old_count:], strict=True):
            trend["is_monitored"] = not isinstance(name, DerivedFeature)
            if trend["is_monitored"] and columns.get_column_type(name).kind == "date":
                monotonic_features.initialize_as_clock(trend)
        self._extend_metadata(names, columns)

    def rebuild_metadata(self, columns: ColumnRegistry) -> None:
        """Recompute the metadata of all features. Call it when a column's kind has changed."""
        self.roles = np.zeros(0, np.int8)
        self.token_keys = np.zeros(0, np.int64)
        self.token_feature_indices = np.zeros(0, np.int64)
        self.presence_columns = np.zeros(0, np.int64)
        self.source_columns = np.zeros(0, np.int64)
        self.one_hot_counts = np.zeros(0, np.int64)
        self.rate_feature_starts = np.zeros(0, np.int64)
        self.obsolete_mask = np.zeros(0, bool)
        self._extend_metadata(list(self.indices), columns)
        self.update_aggregated_columns(columns)

    def update_aggregated_columns(self, columns: ColumnRegistry) -> None:
        """Recompute `aggregated_columns`. A column that has target encodings keeps them."""
        has_rates = pad_array(self.rate_feature_starts, len(columns.indices), fill_value=-1) >= 0
        id_names = [
            name
            for name, column_type in columns.column_types.items()
            if "rate" in _get_valid_roles(column_type) and not has_rates[columns.indices[name]]
        ]
        aggregated_names = find_aggregated_names(id_names, columns.indices) if id_names else []
        self.aggregated_columns = np.zeros(len(columns.indices), bool)
        self.aggregated_columns[[columns.indices[name] for name in aggregated_names]] = True

    @kernel
    def is_aggregated(self, column: int) -> bool:
        return column < len(self.aggregated_columns) and bool(self.aggregated_columns[column])

    def _extend_metadata(self, names: list[Hashable], columns: ColumnRegistry) -> None:
        """Append the metadata of the last features, `names`. The arrays are replaced, never modified in place."""
        self.rate_feature_starts = pad_array(self.rate_feature_starts, len(columns.indices), fill_value=-1).copy()
        self.one_hot_counts = pad_array(self.one_hot_counts, len(columns.indices)).copy()
        presence_columns = []
        source_columns = []
        role_codes = []
        obsolete_flags = []
        indices_by_key = {}
        for feature_index, name in enumerate(names, len(self) - len(names)):
            column, role, identifier = name if isinstance(name, DerivedFeature) else (name, "", 0)
            column_index = columns.indices[column]
            column_type = columns.get_column_type(column)
            declared_kind = columns.declared_kinds.get(column)
            is_current = role in _get_valid_roles(column_type) and not columns.is_ignored(column)
            is_first_value = identifier == 0 and role in ("", column_type.subtype)
            indicates_presence = is_current and is_first_value and not column_type.has_tokens

            presence_columns.append(column_index if indicates_presence else -1)
            source_columns.append(column_index)
            role_codes.append(_get_role_code(role))
            obsolete_flags.append(not is_current or (declared_kind == "clock" and not role))
            if role in _TOKEN_ROLES:
                indices_by_key[identifier ^ compute_column_salt(column)] = feature_index
            if role == "value":
                self.one_hot_counts[column_index] += 1
            elif role == "rate" and is_current and identifier == 0:
                self.rate_feature_starts[column_index] = feature_index
            elif not role and declared_kind == "number":  # a declared number is never detected as a clock
                self.trends[feature_index] = np.zeros((), monotonic_features.TREND_DTYPE)

        self.presence_columns = np.append(self.presence_columns, np.array(presence_columns, np.int64))
        self.source_columns = np.append(self.source_columns, np.array(source_columns, np.int64))
        self.roles = np.append(self.roles, np.array(role_codes, np.int8))
        self.obsolete_mask = np.append(self.obsolete_mask, np.array(obsolete_flags, bool))
        if indices_by_key:
            keys = np.append(self.token_keys, np.array(list(indices_by_key), np.int64))
            feature_indices = np.append(self.token_feature_indices, list(indices_by_key.values()))
            order = keys.argsort(kind="stable")
            self.token_keys = keys[order]
            self.token_feature_indices = feature_indices[order]
        self.update_masks()

    def update_masks(self) -> None:
        self.excluded_mask = self.obsolete_mask | self.trends["is_clock"]
        self.context_excluded_mask = self.excluded_mask | (self.roles == LOCAL_ROLE)
        self.has_excluded = bool(self.excluded_mask.any())
        self.version += 1

    @kernel
    def drop_excluded(self, block: Block) -> Block:
        return block.drop_features(self.excluded_mask) if self.has_excluded else block

    def get_state(self) -> dict[str, Any]:
        return {"names": list(map(_encode_feature_name, self.indices)), "trends": self._export_value(self.trends)}

    def restore_state(self, state: dict[str, Any], columns: ColumnRegistry) -> None:
        """Restore the result of `get_state`. The metadata is rebuilt from `columns`, which must be restored first."""
        self.indices = dict(zip(map(_decode_feature_name, state["names"]), itertools.count()))
        self.trends = self._restore_value(self.trends, state["trends"])
        self.rebuild_metadata(columns)


def _get_valid_roles(column_type: ColumnType) -> tuple[str, ...]:
    """Return the roles of the features that a column of this type produces. "" stands for its numeric value."""
    if column_type.is_dual:
        return ("", "value", "rate")
    match column_type.kind:
        case "category":
            return ("value", "rate")
        case "text":
            return ("word",)
        case "vector":
            return (column_type.subtype,)
        case "date":
            return ("", *CYCLE_PERIODS)
        case _:
            return ("",)


def _get_role_code(role: str) -> int:
    if role in LOCAL_ROLES:
        return LOCAL_ROLE
    return TOKEN_ROLE if role in _TOKEN_ROLES else NUMBER_ROLE


def _encode_feature_name(name: Hashable) -> Any:
    if isinstance(name, DerivedFeature):
        return {"part": [encode_name(name.column), name.role, name.identifier]}
    return encode_name(name)


def _decode_feature_name(encoded_name: Any) -> Hashable:
    if isinstance(encoded_name, dict):
        column, role, identifier = encoded_name["part"]
        return DerivedFeature(decode_name(column), role, identifier)
    return decode_name(encoded_name)
