"""Sort column names and labels, and encode them as JSON without losing their type."""

import datetime as dt
import decimal
import re
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, SnapshotError

MAX_NAME_LENGTH = 1_000

_search_identifier_suffix = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:id|key|code|sku|zip|(?:zip|post)code)$"
).search

_STRING_CODECS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "float": (float, float),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "timestamp": (pd.Timestamp, pd.Timestamp),
    "datetime": (dt.datetime, dt.datetime.fromisoformat),
    "date": (dt.date, dt.date.fromisoformat),
    "uuid": (uuid.UUID, uuid.UUID),
}
"""The type and the parser for each tag whose values are stored as `str(name)`."""


def encode_name(name: Any) -> Any:
    """Return None, a str, an int or a bool unchanged, and any other name as a list that starts with a type tag."""
    if name is None or type(name) in (str, int, bool):
        return name
    if isinstance(name, np.bool_ | np.integer | np.floating | np.str_):
        return ["numpy", name.dtype.str, encode_name(name.item())]
    if isinstance(name, tuple):
        return ["tuple", *map(encode_name, name)]
    if isinstance(name, bytes):
        return ["bytes", name.hex()]
    for tag, (name_type, _) in _STRING_CODECS.items():
        if type(name) is name_type:
            return [tag, str(name)]
    raise SnapshotError(f"a snapshot cannot hold {name!r}, a {type(name).__name__}: use strings or numbers as names")


def decode_name(encoded_name: Any) -> Any:
    """Invert `encode_name`."""
    if not isinstance(encoded_name, list):
        return encoded_name
    tag, *arguments = encoded_name
    if tag == "numpy":
        return np.dtype(arguments[0]).type(decode_name(arguments[1]))
    if tag == "tuple":
        return tuple(map(decode_name, arguments))
    if tag == "bytes":
        return bytes.fromhex(arguments[0])
    _, parse_string = _STRING_CODECS[tag]
    return parse_string(arguments[0])


def get_natural_sort_key(name: Any) -> tuple[list[str], str, str]:
    """Return a key that orders runs of digits numerically, so that p2 sorts before p10."""
    parts = re.split(r"([0-9]+)", str(name).casefold())
    parts[1::2] = [f"{len(digits):04}{digits}" for digits in parts[1::2]]
    return parts, repr(name), type(name).__name__


def sort_and_validate_names(names: list[Any], description: str) -> list[Any]:
    """Sort `names`, so that the model does not depend on their input order.

    Raises InputError if a name exceeds `MAX_NAME_LENGTH`. The message calls it a `description`, such as "label".
    """
    for name in names:
        if len(str(name)) > MAX_NAME_LENGTH:
            raise InputError(f"the {description} {abbreviate_name(name)} is longer than {MAX_NAME_LENGTH} characters")
    return sorted(names, key=get_natural_sort_key)


def is_identifier_name(name: Any) -> bool:
    """Return whether the last word of a column's name says that it holds ids or codes.

    >>> [is_identifier_name(name) for name in ("card_id", "user.tenantID", "zip", "paid", "id_count")]
    [True, True, True, False, False]
    """
    return isinstance(name, str) and _search_identifier_suffix(name) is not None


def abbreviate_name(name: Any) -> str:
    text = repr(name)
    return text if len(text) <= 60 else f"{text[:57]}..."
