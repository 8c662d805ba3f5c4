"""Normalize arbitrary Python values to a few basic types, and parse them."""

import datetime as dt
import decimal
import enum
import ipaddress
import math
import numbers
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ..numerics.arrays import Array
from .literals import (
    MISSING,
    VECTOR_PREFIX,
    ParsedValue,
    parse_json_list,
    parse_json_object,
    parse_literal,
    to_epoch_seconds,
)

MAX_MAGNITUDE = 1e19
"""Numbers of at least this magnitude, including infinities, count as missing."""
MIN_LARGE_INTEGER = 2.0**53
"""From this magnitude on, different integers can round to the same float, so an integer remains an `int`."""
MAX_INTEGER = 2**128
"""Integers of at least this magnitude count as missing, even as categories."""
LIST_TYPES = (list, tuple, np.ndarray)

_TYPES_READ_AS_STRINGS = (
    uuid.UUID,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)
_ONE_SECOND = np.timedelta64(1, "s")
_UNIX_EPOCH = np.datetime64(0, "s")


class EpochSeconds(float):
    """A date, as seconds since the Unix epoch."""


class CategoryCode(str):
    """The text of a number from a column whose dtype is categorical."""

    __slots__ = ()


def normalize_value(value: Any) -> Any:
    """Convert `value` to None, a float, a large int, `EpochSeconds`, a str, a list or a dict.

    Values of other types are returned unchanged.
    """
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, np.timedelta64):  # checked first, because np.timedelta64 is a numbers.Real
        return None if np.isnat(value) else float(value / _ONE_SECOND)
    if isinstance(value, numbers.Real | np.bool_ | decimal.Decimal):
        return value if isinstance(value, EpochSeconds) else _normalize_number(value)
    if isinstance(value, dt.date | np.datetime64 | pd.Period):
        return _normalize_date(value)
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    if isinstance(value, dt.time):
        return float(value.hour * 3600 + value.minute * 60 + value.second)
    if isinstance(value, _TYPES_READ_AS_STRINGS):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value if type(value.value) is str else value.name
    if isinstance(value, pd.Interval):  # the text of a closed interval would be a JSON list
        return str(value).replace(",", ";") if value.closed == "both" else str(value)
    if isinstance(value, np.ndarray) and not value.ndim:
        return normalize_value(value[()])
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return dict(value) if isinstance(value, Mapping) else value


def _normalize_number(value: Any) -> float | int | None:
    with suppress(OverflowError, ValueError):
        number = float(value)
        has_exact_type = isinstance(value, numbers.Integral | decimal.Decimal)
        is_large = MIN_LARGE_INTEGER <= abs(number) < MAX_INTEGER
        return int(value) if is_large and has_exact_type and value == int(value) else number
    return None


def _normalize_date(value: dt.date | np.datetime64 | pd.Period) -> EpochSeconds | None:
    if isinstance(value, pd.Period):
        value = value.start_time
    if isinstance(value, pd.Timestamp):  # its year can exceed that of a datetime
        value = value.to_datetime64()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else EpochSeconds(convert_to_epoch_seconds(np.asarray(value)))
    timestamp = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
    return EpochSeconds(to_epoch_seconds(timestamp))


def convert_to_epoch_seconds(dates: Array) -> Array:
    """Convert datetime64 values of any unit to float seconds, truncated to microseconds and without overflow."""
    if np.can_cast("M8[ns]", dates.dtype):
        dates = dates.astype("M8[us]")
    return np.asarray((dates - _UNIX_EPOCH) / _ONE_SECOND)


def has_large_magnitude(values: Array) -> bool:
    """Return whether a numeric array has a value of magnitude `MIN_LARGE_INTEGER` or more. NaN is ignored."""
    maximum = np.fmax.reduce(values, axis=None, initial=0)
    minimum = np.fmin.reduce(values, axis=None, initial=0)
    return max(float(maximum), -float(minimum)) >= MIN_LARGE_INTEGER


def parse_value(value: Any) -> ParsedValue:
    """Return the type and the numeric interpretations of a normalized value."""
    if isinstance(value, str):
        if type(value) is CategoryCode:
            return ParsedValue("code", {None: float(value)})
        if parse_json_object(value) is not None:
            return ParsedValue("object")
        items = parse_json_list(value)
        return parse_literal(value) if items is None else parse_value(items)
    if isinstance(value, int) and MAX_MAGNITUDE <= abs(value) < MAX_INTEGER:  # it can only be a category
        return ParsedValue("code", {None: float(value)})
    if isinstance(value, int | float):
        value_type = "moment" if isinstance(value, EpochSeconds) else "number"
        return ParsedValue(value_type, {None: float(value)}) if abs(value) < math.inf else MISSING
    if isinstance(value, LIST_TYPES):
        if not len(value):
            return MISSING
        if is_object_list(value):
            return ParsedValue("object")
        vector = parse_vector(value)
        return ParsedValue("tags" if vector is None else f"{VECTOR_PREFIX}{len(vector)}")
    return MISSING if value is None else ParsedValue("unreadable")


def is_object_list(items: Any) -> bool:
    """Return whether the first item of a list that is not None is a mapping."""
    return isinstance(next((item for item in items if item is not None), None), Mapping)


def parse_plain_number(value: Any) -> float:
    """Return a category as a number if `float` accepts it, and otherwise NaN."""
    try:
        return float(value)
    except TypeError, ValueError:
        return math.nan


def parse_vector(value: Any) -> Array | None:
    """Flatten a possibly nested list of numbers, or its JSON, to a 1-D float array. Return None for other values."""
    items = parse_json_list(value) if isinstance(value, str) else value
    if isinstance(items, LIST_TYPES) and not (len(items) and isinstance(items[0], str)):
        with suppress(TypeError, ValueError, OverflowError):
            array = np.asarray(items)
            if array.dtype.kind != "f":
                array = np.asarray(items, float)
            return array.ravel()
    return None
