"""Split a batch of mixed keys into the rows of each key."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_integer_dtype, is_string_dtype

from ..errors import InputError
from ..numerics.arrays import Array
from ..parsing.labels import validate_labels
from ..parsing.rows import Rows
from ..parsing.rows_builder import flatten_row
from ..schema.sample_weights import validate_sample_weights
from .keys import normalize_key
from .results import KeyFailure
from .row_selector import RowSelector


class Examples(NamedTuple):
    """Rows with their labels and optional weights. `labels` is empty if the rows are only predicted."""

    rows: Rows
    labels: list[Any]
    weights: Array | None

    @property
    def learned_mask(self) -> Array:
        """Whether each row has a positive weight. The other rows are only predicted."""
        return np.ones(len(self.rows), bool) if self.weights is None else self.weights > 0

    @property
    def learned_row_count(self) -> int:
        return len(self.rows) if self.weights is None else int(np.count_nonzero(self.weights))

    def slice_rows(self, start: int, stop: int) -> Examples:
        rows = RowSelector(self.rows).select_rows(np.arange(start, stop))
        return Examples(rows, self.labels[start:stop], None if self.weights is None else self.weights[start:stop])


class KeyGroup(NamedTuple):
    """The rows of one key, whose ascending indices in the batch are `row_indices`."""

    key: str
    row_indices: Array
    examples: Examples


class KeyedBatch:
    """A batch that is grouped by `key_field`, which is removed from the features.

    Raises InputError for a fault of the whole batch, such as a missing column. `y` is None if it is only predicted.

    Attributes
    ----------
    groups
        The keys whose rows could be decoded, in the order of their first rows.
    failures
        The other keys, and each row without a valid key.
    """

    def __init__(self, X: Any, y: Any, w: Any, key_field: Hashable, default_key: str | None) -> None:
        self._key_field = key_field
        self._select_rows: Callable[[Array], Rows]
        if isinstance(X, list | tuple):
            key_values: Sequence[Any] = X
            read_key: Callable[[Any], Any] = self._read_dict_key
            self._select_rows = lambda row_indices: self._decode_dicts([X[index] for index in row_indices.tolist()])
        else:
            X = _collect_lazy_frame(X)
            rows = Rows.from_input(X)
            key_values = _read_key_column(X, rows, key_field, is_required=default_key is None)
            read_key = _return_argument
            self._select_rows = RowSelector(rows.drop_columns({key_field})).select_rows
        self.row_count = len(key_values)
        self._labels = [] if y is None else validate_labels(key_values, y)
        self._weights = validate_sample_weights(key_values, w)
        self.groups: list[KeyGroup] = []
        self.failures: list[KeyFailure] = []

        indices_by_key: dict[str, list[int]] = {}
        for row_index, value in enumerate(key_values):
            try:
                indices_by_key.setdefault(normalize_key(read_key(value), default_key), []).append(row_index)
            except InputError as error:
                field_error = type(error)(f"{error} (key_field is {key_field!r})")
                self.failures.append(KeyFailure(None, np.array([row_index]), field_error))
        for key, indices in indices_by_key.items():
            row_indices = np.array(indices)
            try:
                self.groups.append(KeyGroup(key, row_indices, self._select_examples(row_indices)))
            except InputError as error:
                self.failures.append(KeyFailure(key, row_indices, error))

    def _select_examples(self, row_indices: Array) -> Examples:
        labels = [self._labels[index] for index in row_indices.tolist()] if self._labels else []
        weights = None if self._weights is None else self._weights[row_indices]
        return Examples(self._select_rows(row_indices), labels, weights)

    def merge_groups(self, groups: list[KeyGroup]) -> tuple[Array, Examples]:
        """Return the row indices and the examples of `groups`, with their own labels, in the order of the batch."""
        row_indices = np.concatenate([group.row_indices for group in groups])
        labels = [label for group in groups for label in group.examples.labels]
        order = row_indices.argsort()
        sorted_labels = [labels[index] for index in order.tolist()] if labels else []
        return row_indices[order], self._select_examples(row_indices[order])._replace(labels=sorted_labels)

    def _read_dict_key(self, row: Any) -> Any:
        return _expose_key(row, self._key_field).get(self._key_field)

    def _decode_dicts(self, dicts: list[Mapping[Any, Any]]) -> Rows:
        return Rows.from_input([split_row(row, self._key_field)[1] for row in dicts])


def split_row(row: Any, key_field: Hashable) -> tuple[Any, dict[Any, Any]]:
    """Return the value of `key_field` in the dict `row`, or None, and the other fields."""
    features = dict(_expose_key(row, key_field))
    return features.pop(key_field, None), features


def _expose_key(row: Any, key_field: Hashable) -> Mapping[Any, Any]:
    """Return `row`, flattened if the key may be a nested field such as `account.id`."""
    if not isinstance(row, dict | Mapping):  # the test for `dict` is faster
        raise InputError(f"a row must be a dict of features, not {type(row).__name__}")
    return row if key_field in row else flatten_row(row)


def _collect_lazy_frame(X: Any) -> Any:
    frame = None if isinstance(X, pd.DataFrame) else nw.from_native(X, pass_through=True)
    return frame.collect().to_native() if isinstance(frame, nw.LazyFrame) else X


def _return_argument(value: Any) -> Any:
    return value


def _read_key_column(X: Any, rows: Rows, key_field: Hashable, is_required: bool) -> list[Any]:
    """Return each row's value of `key_field`. A frame's column is read directly, since `rows` loses its dtype."""
    if isinstance(X, pd.DataFrame):
        if key_field in X.columns:
            series = X[key_field]
            # `tolist` is faster, but it would convert a float32, whose precision limits the keys that are exact.
            return series.tolist() if is_integer_dtype(series) or is_string_dtype(series.dtype) else list(series.array)
    elif not isinstance(X, Rows):
        frame = nw.from_native(pa.table(X) if isinstance(X, pa.RecordBatch) else X, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame) and key_field in frame.columns:
            return frame.get_column(str(key_field)).to_list()
    key_values: list[Any] = [None] * len(rows)
    column = rows.split_columns({key_field})[1].get(key_field)
    if column is not None:
        for row_index, value in zip(column.rows, column.to_list(), strict=True):
            key_values[row_index] = value
    elif is_required and len(rows):
        raise InputError(f"X has no column {key_field!r}, which is the key_field")
    return key_values
