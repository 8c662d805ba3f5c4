"""Detect a batch whose column names do not match those that a model has learned."""

import itertools
import os
import warnings
from collections.abc import Collection, Hashable
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..errors import ColumnMismatchWarning, InputError
from ..parsing.names import abbreviate_name
from ..parsing.rows import Rows
from .columns import OVERFLOW_COLUMN, ColumnRegistry

MAX_LISTED_NAMES = 5
_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


def decode_and_check_columns(X: Any, columns: ColumnRegistry) -> Rows:
    """Return `Rows.from_input(X)`, after checking the column names of `X` against `columns`.

    Raise `InputError` for an array if `columns` has only named columns, and warn if a frame's columns seem renamed.
    The keys of dicts and the columns of sparse frames vary between batches, so they are not checked.
    """
    rows = Rows.from_input(X)
    if not columns.indices or not len(rows) or isinstance(X, list | tuple | Rows):
        return rows
    if (isinstance(X, np.ndarray) and not X.dtype.names) or sparse.issparse(X):
        _require_positional_columns(columns)
    else:
        input_names = itertools.chain(rows.names, rows.sparse_names, rows.non_numeric_columns)
        if not all(map(columns.indices.__contains__, input_names)):
            _warn_if_renamed(X, rows, columns)
    return rows


def _require_positional_columns(columns: ColumnRegistry) -> None:
    if not any(isinstance(name, Integral) for name in columns.indices):
        raise InputError(
            f"X is an array with no column names, but the model learned only named columns "
            f"({_format_names(columns.indices)}); pass a data frame or dicts with those names"
        )


def _warn_if_renamed(X: Any, rows: Rows, columns: ColumnRegistry) -> None:
    if isinstance(X, pd.DataFrame) and any(isinstance(dtype, pd.SparseDtype) for dtype in X.dtypes):
        return
    records = columns.presence.records
    is_frequent = 2 * records["present_count"] >= columns.presence.row_count
    present_names = {*rows.columns, *rows.null_names, OVERFLOW_COLUMN}
    field_prefixes = tuple(f"{name}." for name in (*rows.non_numeric_columns, *rows.null_names))
    frequent_names = itertools.compress(columns.indices, is_frequent.tolist())
    absent_names = [
        name
        for name in frequent_names
        if not (name in present_names or columns.is_ignored(name) or str(name).startswith(field_prefixes))
    ]
    if not absent_names:
        return
    unknown_names = [
        name
        for name, value_count in rows.count_values().items()
        if value_count and name not in columns.indices and not columns.is_ignored(name)
    ]
    if unknown_names:
        warnings.warn(
            f"X lacks columns that the model usually gets ({_format_names(absent_names)}) and has unknown columns "
            f"({_format_names(unknown_names)}); columns are matched by name, so check whether they were renamed",
            ColumnMismatchWarning,
            skip_file_prefixes=(_PACKAGE_PREFIX,),
        )


def _format_names(names: Collection[Hashable]) -> str:
    listed = ", ".join(map(abbreviate_name, itertools.islice(names, MAX_LISTED_NAMES)))
    return listed if len(names) <= MAX_LISTED_NAMES else f"{listed} and {len(names) - MAX_LISTED_NAMES} more"
