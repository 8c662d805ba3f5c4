"""Remove the objects with which Avro's JSON encoding and MongoDB's Extended JSON tag a value with its type."""

import re
from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Any

from liquid_service.messages.logical_types import TEMPORAL_CONVERTERS
from liquid_service.messages.unreadable import UnreadableValue
from liquid_service.settings import Settings

_VALUE_TYPES_BY_TAG: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    "int": (int,),
    "long": (int,),
    "float": (int, float, str, NoneType),  # Java writes NaN as a string, and `decode_json` reads a bare NaN as null
    "double": (int, float, str, NoneType),
    "string": (str,),
    "bytes": (str,),
    "array": (list,),
    "map": (dict,),
    "$oid": (str,),
    "$date": (str,),
}
_CONVERTERS_BY_TAG: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "long": int,
    "$numberInt": int,
    "$numberLong": int,
    "$numberDouble": float,
    "$numberDecimal": float,
}
"""The parsers of numbers that are written as strings."""
_AVRO_FULL_NAME = r"(?:\w++\.)+[A-Z]\w*+"
"""The tag of a record or an enum, such as `com.shop.User`."""
_TAG_PATTERN = "|".join([*map(re.escape, _VALUE_TYPES_BY_TAG | _CONVERTERS_BY_TAG), _AVRO_FULL_NAME])
_search_tag = re.compile(rf'\{{\s*"(?:{_TAG_PATTERN})"'.encode()).search
_search_tag_in_path = re.compile(rf"\.(?:{_TAG_PATTERN})(?:\.|$)").search
_match_avro_full_name = re.compile(_AVRO_FULL_NAME).fullmatch


def may_have_type_tags(json_text: bytes) -> bool:
    """A fast test on UTF-8 text. The outermost object is not tested, because its keys are field names."""
    start = json_text.find(b"{", 1)
    return start > 0 and _search_tag(json_text, start) is not None


def should_remove_type_tags(settings: Settings) -> bool:
    """Tags are removed from events, unless a path in `settings` contains one, as `is_fraud.boolean` does."""
    paths = [settings.label_field, settings.id_field, settings.features_field, *settings.columns, *settings.encoder]
    return bool(settings.label_field) and not any(_search_tag_in_path(path) for path in paths if path)


def remove_type_tags(document: Any) -> Any:
    """Return a copy of `document` in which each field such as `{"double": 1.5}` is replaced with its value."""
    if type(document) is dict:
        return {name: _remove_tag(remove_type_tags(value)) for name, value in document.items()}
    if type(document) is list:
        return [_remove_tag(remove_type_tags(item)) for item in document]
    return document


def _remove_tag(tagged_value: Any) -> Any:
    if type(tagged_value) is not dict or len(tagged_value) != 1:
        return tagged_value
    ((tag, value),) = tagged_value.items()
    if type(value) in _VALUE_TYPES_BY_TAG.get(tag, ()):
        return value
    if tag == "$date" and type(value) is int:
        timestamp = TEMPORAL_CONVERTERS["timestamp-millis"](value)
        return tagged_value if isinstance(timestamp, UnreadableValue) else timestamp
    if tag in _CONVERTERS_BY_TAG and type(value) is str:
        with suppress(ValueError):
            return _CONVERTERS_BY_TAG[tag](value)
    is_record_or_enum = type(value) is dict or (type(value) is str and value.isidentifier())
    return value if is_record_or_enum and _match_avro_full_name(tag) else tagged_value
