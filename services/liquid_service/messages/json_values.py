"""Convert rows to JSON-serializable values."""

import datetime as dt
from typing import Any

_JSON_SCALAR_TYPES = {int, float, bool, str, type(None)}
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def to_json_value(value: Any) -> Any:
    """Convert rows, or any value in them, to JSON types from which the model derives the same features."""
    from liquid_stream.parsing.values import LIST_TYPES, EpochSeconds, normalize_value

    if type(value) in _JSON_SCALAR_TYPES:
        return value
    value = normalize_value(value)
    if hasattr(value, "tolist") and value.dtype.kind in "fiub":
        return value.tolist()
    if isinstance(value, dict):
        if {*map(type, value.values())} <= _JSON_SCALAR_TYPES:
            return value
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, LIST_TYPES):
        if type(value) is list and {*map(type, value)} <= _JSON_SCALAR_TYPES:
            return value
        return list(map(to_json_value, value))
    if isinstance(value, EpochSeconds):
        return (_EPOCH + dt.timedelta(seconds=value)).isoformat()
    return value
