"""Check a batch's columns, and append features to it without changing its type."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import InputError
from ..numerics.arrays import Array
from ..parsing.rows import Rows

_MAX_LISTED_COLUMNS = 20


def decode_batch(X: Any, required_columns: Iterable[str]) -> Rows:
    """Return `Rows.from_input(X)`. Raise InputError if `X` is a matrix, or a frame without one of the columns.

    The keys of dicts vary between rows, so they are not checked.
    """
    rows = Rows.from_input(X)
    if isinstance(X, list | tuple | Rows):
        return rows
    present_columns = rows.columns  # it omits a column that has no values
    for name in required_columns:
        if name in present_columns:
            continue
        frame_columns = _get_frame_columns(X)
        if not any(f"{name}.".startswith(f"{column}.") for column in frame_columns):
            listing = ", ".join(map(repr, frame_columns[:_MAX_LISTED_COLUMNS]))
            raise InputError(f"X has no column {name!r}; its columns are {listing}")
    return rows


def _get_frame_columns(X: Any) -> list[Any]:
    columns = getattr(X, "column_names", getattr(X, "columns", None))
    if columns is None:
        raise InputError(f"X must be a data frame or a list of dicts, which have named columns, not {type(X).__name__}")
    return list(columns)


def append_to_row(row: Mapping[Any, Any], names: Sequence[str], features: Array) -> dict[Any, Any]:
    """Return a copy of `row` with `features`, of shape (n_features,). Missing features are omitted."""
    extended_row = dict(row)
    for name, value in zip(names, features.tolist(), strict=False):
        if value == value:
            extended_row[name] = value
    return extended_row


def append_to_batch(X: Any, names: Sequence[str], features: Array) -> Any:
    """Return a copy of `X` with `features`, of shape (n_rows, n_features). They replace columns of the same name."""
    if isinstance(X, list | tuple):
        return [append_to_row(row, names, row_features) for row, row_features in zip(X, features, strict=True)]
    if isinstance(X, Rows):
        rows = copy.copy(X.drop_columns(set(names)))
        rows.names = (*rows.names, *names)
        rows.values = np.hstack([rows.values, features])
        return rows
    if isinstance(X, pd.DataFrame):
        if not set(names).isdisjoint(X.columns.tolist()):
            X = X.drop(columns=list(names), errors="ignore")
        return pd.concat([X, pd.DataFrame(features, X.index, _create_index(tuple(names)), copy=False)], axis=1)
    frame = nw.from_native(pa.table(X) if isinstance(X, pa.RecordBatch) else X, eager_only=True)
    columns = zip(names, np.ascontiguousarray(features.T), strict=True)
    series = [nw.new_series(name, values, backend=frame.implementation) for name, values in columns]
    return frame.with_columns(series).to_native()


_create_index = functools.lru_cache(8)(pd.Index)
