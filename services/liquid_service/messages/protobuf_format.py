"""Decode Protobuf records from their schema, without generated classes."""

import io
from collections.abc import Callable
from typing import Any

from confluent_kafka.schema_registry.confluent.meta_pb2 import DESCRIPTOR as META_FILE
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor, FileDescriptor
from google.protobuf.message import DecodeError, Message

from liquid_service.messages.field_presence import FieldPaths, clear_unset_fields
from liquid_service.messages.logical_types import TEMPORAL_CONVERTERS, convert_decimal
from liquid_service.messages.protobuf_descriptors import build_file_descriptor
from liquid_service.messages.unreadable import UnreadableValue
from liquid_service.messages.variants import convert_variant

_FIELD_META_OPTION = META_FILE.extensions_by_name["field_meta"]
_INTEGER_TYPES = frozenset(
    {FieldDescriptor.CPPTYPE_INT32, FieldDescriptor.CPPTYPE_INT64, FieldDescriptor.CPPTYPE_UINT64}
)


def _convert_decimal_message(message: Any) -> Any:
    return convert_decimal(message.value, message.scale)


_MESSAGE_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "confluent.type.Decimal": _convert_decimal_message,
    "confluent.type.Variant": lambda message: convert_variant(message.value, message.metadata),
    "google.protobuf.Duration": lambda message: message.seconds + message.nanos / 1e9,
    "google.type.Decimal": lambda message: float(message.value or 0),
}


class ProtobufDecoder:
    """Decodes the records of one schema. `imports` maps file names to schemas, in dependency order."""

    def __init__(self, schema_text: str, imports: dict[str, str], field_paths: FieldPaths) -> None:
        self._root_file = build_file_descriptor(schema_text, imports)
        self._printer = _EventPrinter(self._root_file)
        self._field_paths = field_paths

    def decode_record(self, record: bytes) -> Any:
        """Decode a record in Confluent's wire format, whose header selects a possibly nested message type."""
        header = SchemaId("PROTOBUF")
        payload = header.from_bytes(io.BytesIO(record)).read()
        first_index, *nested_indices = header.message_indexes or [0]
        descriptor = list(self._root_file.message_types_by_name.values())[first_index]
        for index in nested_indices:
            descriptor = descriptor.nested_types[index]
        message = message_factory.GetMessageClass(descriptor).FromString(payload)
        event = self._printer._MessageToJsonObject(message)
        clear_unset_fields(event, descriptor, self._field_paths)
        return event


class _EventPrinter(json_format._Printer):
    """The printer of `MessageToDict`, which has no public means to convert one type or to continue after an error."""

    def __init__(self, root_file: FileDescriptor) -> None:
        super().__init__(
            preserving_proto_field_name=True, descriptor_pool=root_file.pool, always_print_fields_with_no_presence=True
        )
        self._converters: dict[FieldDescriptor, Callable[[Any], Any] | None] = {}

    def _RegularMessageToJsonObject(self, message: Message, fields: dict[str, Any]) -> Any:
        """An unset message field is null, as `after` is in the JSON of a Debezium deletion."""
        super()._RegularMessageToJsonObject(message, fields)
        for field in message.DESCRIPTOR.fields:
            if field.message_type:
                fields.setdefault(field.name, None)
        return fields

    def _FieldToJsonObject(self, field: FieldDescriptor, value: Any) -> Any:
        if field not in self._converters:
            self._converters[field] = _find_converter(field)
        converter = self._converters[field]
        try:
            return converter(value) if converter else super()._FieldToJsonObject(field, value)
        except (json_format.Error, DecodeError, OverflowError, TypeError, ValueError) as error:
            return UnreadableValue(str(error))


def _find_converter(field: FieldDescriptor) -> Callable[[Any], Any] | None:
    """Return None if the field's proto3 JSON form is the value to learn."""
    if field.cpp_type in _INTEGER_TYPES:
        connect_name = field.GetOptions().Extensions[_FIELD_META_OPTION].params.get("connect.name", "")
        return TEMPORAL_CONVERTERS.get(connect_name, int)  # proto3 JSON would quote a 64-bit integer
    message_type = field.message_type
    if message_type is None:
        return None
    # Kafka Connect's ProtobufConverter declares Debezium's type in the package of the table.
    if message_type.name == "VariableScaleDecimal" and set(message_type.fields_by_name) == {"scale", "value"}:
        return _convert_decimal_message
    return _MESSAGE_CONVERTERS.get(message_type.full_name)
