"""Decode Avro records with their writer's schema."""

import io
import json
import struct
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from liquid_service.messages.logical_types import (
    CONNECT_DECIMAL,
    TEMPORAL_CONVERTERS,
    VARIABLE_SCALE_DECIMAL,
    convert_decimal,
)
from liquid_service.messages.variants import convert_variant

_CONVERTER_PROPERTY = "liquid-stream.converter"
"""The name of both a schema property that holds a function, and the logical type that applies that function."""
_SECONDS_PER_DAY = 86_400
_DAYS_PER_MONTH = 30


def _apply_converter(value: Any, writer_schema: Any, _reader_schema: Any) -> Any:
    return writer_schema[_CONVERTER_PROPERTY](value)


for _avro_type in ("int", "long", "bytes", "fixed", "string", "enum", "record"):
    LOGICAL_READERS[f"{_avro_type}-{_CONVERTER_PROPERTY}"] = _apply_converter


def build_avro_decoder(schema_text: str, imports: dict[str, str]) -> Callable[[bytes], Any]:
    """Return a function that decodes a payload. `imports` maps names to schemas, in dependency order."""
    named_schemas: dict[str, Any] = {}
    for imported_text in imports.values():
        fastavro.parse_schema(json.loads(imported_text, object_hook=_rewrite_schema_object), named_schemas)
    # fastavro retains `named_schemas` only in a record. A record of one field has the encoding of that field.
    root_field = {"name": "value", "type": json.loads(schema_text, object_hook=_rewrite_schema_object)}
    schema = fastavro.parse_schema({"type": "record", "name": "_Payload", "fields": [root_field]}, named_schemas)

    def decode_payload(payload: bytes) -> Any:
        stream = io.BytesIO(payload)
        record: Any = fastavro.schemaless_reader(stream, schema, None, handle_unicode_errors="replace")
        if stream.read(1):
            raise ValueError("it is longer than the schema says")
        return record["value"]

    return decode_payload


def _rewrite_schema_object(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove the properties that do not affect the encoding, and replace a logical type with its converter.

    Registries hold schemas with invalid defaults, symbols and logical types, which fastavro rejects. Its own logical
    types also fail the whole record if one value is out of range.
    """
    for name in ("default", "aliases"):
        schema.pop(name, None)
    converter = _find_converter(schema)
    schema.pop("logicalType", None)
    if schema.get("type") == "enum" and "symbols" in schema:
        symbols_by_placeholder = {f"s{index}": symbol for index, symbol in enumerate(schema["symbols"])}
        schema["symbols"] = list(symbols_by_placeholder)
        converter = symbols_by_placeholder.__getitem__
    if converter:
        schema |= {"logicalType": _CONVERTER_PROPERTY, _CONVERTER_PROPERTY: converter}
    return schema


def _find_converter(schema: dict[str, Any]) -> Callable[[Any], Any] | None:
    """Return None for an unknown or invalid logical type, which the Avro specification says to ignore."""
    logical_type = str(schema.get("logicalType") or schema.get("connect.name"))
    match schema.get("type"):
        case "int" | "long":
            return TEMPORAL_CONVERTERS.get(logical_type)
        case "bytes" | "fixed" if logical_type in ("decimal", CONNECT_DECIMAL):
            with suppress(TypeError, ValueError):
                scale = schema.get("scale", schema.get("connect.parameters", {}).get("scale", 0))
                return partial(convert_decimal, scale=int(scale))
        case "string" if logical_type == "uuid":
            return _normalize_uuid
        case "fixed" if logical_type == "uuid" and schema.get("size") == 16:
            return lambda value: uuid.UUID(bytes=value)
        case "fixed" if logical_type == "duration" and schema.get("size") == 12:
            return _convert_duration
        case "record" if logical_type == VARIABLE_SCALE_DECIMAL:
            return lambda record: convert_decimal(record["value"], record["scale"])
        case "record" if logical_type == "variant":
            return lambda record: convert_variant(record["value"], record["metadata"])
    return None


def _normalize_uuid(text: str) -> str:
    """Return the canonical form of a UUID, and any other text unchanged."""
    try:
        return str(uuid.UUID(text))
    except ValueError:
        return text


def _convert_duration(value: bytes) -> float:
    """Return the duration in seconds."""
    months, days, milliseconds = struct.unpack("<3I", value)
    return (months * _DAYS_PER_MONTH + days) * _SECONDS_PER_DAY + milliseconds / 1000
