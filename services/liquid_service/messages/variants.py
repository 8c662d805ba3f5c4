"""Decode Confluent's Variant type, which Avro and Protobuf schemas can both contain."""

from typing import Any

import msgspec
from confluent_kafka.schema_registry.confluent.type.variant_utils import Variant

from liquid_service.messages.unreadable import UnreadableValue


def convert_variant(value: bytes, metadata: bytes) -> Any:
    try:
        return msgspec.json.decode(Variant(value, metadata).to_json())
    except ValueError as error:
        return UnreadableValue(f"the variant cannot be converted to JSON: {error}")
