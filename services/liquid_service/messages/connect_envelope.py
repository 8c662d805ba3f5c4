"""Read the envelope `{"schema": ..., "payload": ...}` of Kafka Connect's JsonConverter."""

import base64
import binascii
from typing import Any

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.messages.logical_types import (
    CONNECT_DECIMAL,
    TEMPORAL_CONVERTERS,
    VARIABLE_SCALE_DECIMAL,
    convert_decimal,
)
from liquid_service.messages.unreadable import UnreadableField, UnreadableValue, encode_document

_CONNECT_TEMPORAL_NAMES = frozenset(name for name in TEMPORAL_CONVERTERS if "." in name)


def is_connect_envelope(document: Any) -> bool:
    """The schema is null if the connector has none."""
    return (
        type(document) is dict
        and len(document) == 2
        and "payload" in document
        and isinstance(document.get("schema", False), dict | None)
    )


def convert_payload(envelope: dict[str, Any], is_nested: bool = False) -> tuple[Any, list[UnreadableField]]:
    """Return the payload with its logical types converted, and its unreadable fields. The envelope may be modified.

    With `is_nested`, the result is `{"payload": payload}`.
    """
    try:
        payload = _convert_value(envelope["payload"], envelope["schema"] or {})
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise RejectedError(f"the payload does not match its Kafka Connect schema: {error!r}", "malformed") from None
    document = {"payload": payload} if is_nested else payload
    json_text, unreadable_fields = encode_document(document)
    return msgspec.json.decode(json_text) if unreadable_fields else document, unreadable_fields


def _convert_value(value: Any, schema: dict[str, Any]) -> Any:
    if value is None:
        return None
    name = schema.get("name", "")
    value_type = type(value)
    if name in _CONNECT_TEMPORAL_NAMES:
        return _convert_temporal(value, name)
    if value_type is str and name == CONNECT_DECIMAL:  # with decimal.format=NUMERIC it is already a number
        return _convert_base64_decimal(value, int(schema["parameters"]["scale"]))
    if value_type is dict and name == VARIABLE_SCALE_DECIMAL:
        return _convert_base64_decimal(value["value"], value["scale"])
    match schema.get("type"):
        case "struct":
            for field in schema["fields"]:
                if ("name" in field or field["type"] in ("struct", "array", "map")) and field["field"] in value:
                    value[field["field"]] = _convert_value(value[field["field"]], field)
        case "array":
            return [_convert_value(item, schema["items"]) for item in value]
        case "map":
            pairs = value.items() if value_type is dict else value  # a list of pairs, unless the keys are strings
            return {str(key): _convert_value(item, schema["values"]) for key, item in pairs}
        case type_name if value_type is dict and "optional" in schema:  # only Connect's schemas have `optional`
            raise ValueError(f"an object has the type {type_name!r}")
    return value


def _convert_temporal(value: Any, name: str) -> Any:
    try:
        return TEMPORAL_CONVERTERS[name](int(value))
    except TypeError, ValueError:
        return UnreadableValue(f"the value of the type {name} is not an integer")


def _convert_base64_decimal(text: str, scale: int) -> int | float | UnreadableValue:
    try:
        return convert_decimal(base64.b64decode(text, validate=True), scale)
    except binascii.Error:
        return UnreadableValue("the decimal is not base64")
