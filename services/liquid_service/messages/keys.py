"""Decode Kafka record keys into event ids."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from liquid_service.errors import RejectedError
from liquid_service.messages.connect_envelope import convert_payload, is_connect_envelope
from liquid_service.messages.message_types import is_confluent_framed
from liquid_service.messages.type_tags import remove_type_tags
from liquid_service.settings import KeyFormat
from liquid_stream.parsing.json_depth import check_json_depth

if TYPE_CHECKING:
    from liquid_service.messages.schema_registry import SchemaRegistry

_INTEGER_SIZES = (4, 8)
"""The output sizes of Kafka's IntegerSerializer and LongSerializer, in bytes."""
_PLAUSIBLE_SCHEMA_IDS = range(1, 1 << 20)
"""Registries number schemas sequentially from 1, or from 100,001 in Confluent Cloud."""


class KeyDecoder:
    """Decodes text, JSON, schema registry records and big-endian signed integers."""

    def __init__(self, key_format: KeyFormat, registry: SchemaRegistry | None) -> None:
        self._key_format = key_format
        self._registry = registry

    def decode_key(self, key: bytes, topic: str | None, is_value_framed: bool) -> Any:
        """Return the id in `key`. Raises UnavailableError if it needs the schema registry during an outage.

        `is_value_framed` is whether the value of the same record is in Confluent's wire format.
        """
        may_be_integer = len(key) in _INTEGER_SIZES and self._key_format != "text"
        if (
            self._registry
            and is_confluent_framed(key)
            and (not may_be_integer or self._may_have_schema(key, is_value_framed))
        ):
            with suppress(RejectedError, ValueError):
                return _decode_json_key(self._registry.decode_record(key, topic, is_key=True).json_text)
        if may_be_integer and (self._key_format == "integer" or not _is_printable_text(key)):
            return int.from_bytes(key, signed=True)
        if key.startswith((b"{", b'"')):
            with suppress(ValueError):
                return _decode_json_key(key)
        return key.decode(errors="backslashreplace")

    def _may_have_schema(self, key: bytes, is_value_framed: bool) -> bool:
        """Whether to look up an 8-byte `key`, which is either a Long or a 5-byte header with a 3-byte record."""
        return self._key_format == "auto" and is_value_framed and int.from_bytes(key[1:5]) in _PLAUSIBLE_SCHEMA_IDS


def normalize_id(value: Any) -> Any:
    """Reduce an object to its only value, or to compact JSON with sorted field names. Other values are unchanged."""
    if type(value) is dict:
        value = remove_type_tags(value)
    while type(value) is dict and len(value) <= 1:
        value = next(iter(value.values()), None)
    return msgspec.json.encode(value, order="sorted").decode() if type(value) is dict else value


def _decode_json_key(document: bytes) -> Any:
    check_json_depth(document)
    value = msgspec.json.decode(document)
    if is_connect_envelope(value):
        value, _ = convert_payload(value)
    return normalize_id(value)


def _is_printable_text(key: bytes) -> bool:
    """Whether `key` is UTF-8 without control characters, except for a trailing line terminator."""
    try:
        return key.decode().removesuffix("\n").removesuffix("\r").isprintable()
    except UnicodeDecodeError:
        return False
