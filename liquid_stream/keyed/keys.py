"""Convert the values of a key field to strings that identify a model."""

import math
import numbers
from decimal import Decimal
from typing import Any

import numpy as np

from ..errors import InputError
from ..parsing.hashing import canonicalize_category
from ..parsing.names import MAX_NAME_LENGTH, abbreviate_name
from ..parsing.values import normalize_value

_MAX_INTEGER_KEY = 10**MAX_NAME_LENGTH
_MIN_INTEGER_KEY = -_MAX_INTEGER_KEY


def normalize_key(value: Any, default_key: str | None = None) -> str:
    """Return the string that identifies the key `value`. Text is exact, and a number equals its decimal literal.

    None, NaN and the empty string are missing, and give `default_key`. Raises InputError if that is None, or if `value`
    is not a string, a number or an identifier such as a UUID.

    >>> [normalize_key(value) for value in (7, 7.0, "7", "007", "Acme")]
    ['7', '7', '7', '007', 'Acme']
    """
    key = value if type(value) is str else _convert_to_text(value)
    if len(key) > MAX_NAME_LENGTH:
        raise InputError(f"the key {abbreviate_name(key)} is longer than {MAX_NAME_LENGTH} characters")
    if key:
        return key
    if default_key is None:
        raise InputError("the key is missing")
    return default_key


def _convert_to_text(value: Any) -> str:
    """Return the empty string if `value` is missing."""
    if type(value) is int or _is_exact_integer(value):
        if not _MIN_INTEGER_KEY < value < _MAX_INTEGER_KEY:
            raise InputError(f"the key has more than {MAX_NAME_LENGTH} digits")
        return str(int(value))
    normalized = normalize_value(value)
    if isinstance(normalized, str):
        return normalized
    if normalized is None or (isinstance(normalized, float) and math.isnan(normalized)):
        return ""
    if not isinstance(value, numbers.Real | np.bool_ | Decimal):
        raise InputError(f"the key is a {type(value).__name__}: use a string or an integer")
    significand_bits = np.finfo(value.dtype if isinstance(value, np.floating) else float).nmant + 1
    if abs(normalized) >= 2**significand_bits:  # distinct ids may have been rounded to this value
        raise InputError(f"the key {normalized!r} is too large for a float to be exact: use a string or an integer")
    return canonicalize_category(normalized)


def _is_exact_integer(value: Any) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and value == value.to_integral_value()
    return isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64)
