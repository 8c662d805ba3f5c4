"""Records from the real serializers: Kafka's, Kafka Connect's, Debezium's and Confluent's."""

import base64
import json

import msgspec
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import message_factory

from liquid_service.messages import EventReader
from liquid_service.messages.protobuf_descriptors import build_file_descriptor
from liquid_service.settings import Settings


class JavaProducers:
    """A client of the process that runs Producers.java, which documents the column types."""

    def __init__(self, process):
        self._process = process

    def serialize_keys(self, key_type, numbers):
        """`key_type` is Integer or Long."""
        return self._send_request(key_type=key_type, numbers=numbers)

    def convert_rows(self, columns, rows, operation=None, config=None):
        """Return JsonConverter's records. With `operation`, each row is inside Debezium's envelope."""
        return self._send_request(columns=columns, rows=rows, operation=operation, config=config or {})

    def _send_request(self, **request):
        self._process.stdin.write(msgspec.json.encode(request) + b"\n")
        self._process.stdin.flush()
        response = self._process.stdout.readline()
        assert response, "Producers.java has exited"
        return [base64.b64decode(record) for record in json.loads(response)]


def build_avro_schema(name="Event", **fields):
    field_schemas = [{"name": field_name, "type": field_type} for field_name, field_type in fields.items()]
    return json.dumps({"type": "record", "name": name, "fields": field_schemas})


def create_context(topic, field=MessageField.VALUE):
    return SerializationContext(topic, field)


def compile_protobuf_class(text, name):
    return message_factory.GetMessageClass(build_file_descriptor(text, {}).pool.FindMessageTypeByName(name))


def create_event_reader(**settings):
    return EventReader(Settings(kafka="127.0.0.1:1", **{"label_field": "fraud"} | settings))
