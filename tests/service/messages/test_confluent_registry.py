"""Avro and Protobuf records from Confluent's serializers, with a mock of Confluent's registry."""

import base64
import datetime as dt
import io
import json
import struct
import uuid
from decimal import Decimal

import fastavro
import pytest
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type.variant_utils import parse_json
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField
from google.protobuf import json_format, wrappers_pb2

from liquid_service.messages import Event, protobuf_descriptors
from liquid_stream import LiquidClassifier
from tests.service.messages.canonical_schema import CANONICAL_ROW, CANONICAL_TEXT, create_canonical_message
from tests.service.messages.producers import (
    build_avro_schema,
    compile_protobuf_class,
    create_context,
    create_event_reader,
)

LONG_MAX_VALUE = 2**63 - 1
VARIABLE_SCALE_DECIMAL = json.loads(build_avro_schema("VariableScaleDecimal", scale="int", value="bytes")) | {
    "connect.name": "io.debezium.data.VariableScaleDecimal"
}


@pytest.fixture
def read_record(confluent_registry, topic):
    def read_with_settings(value, key=None, labels_only=False, **settings):
        reader = create_event_reader(schema_registry_url=confluent_registry.url, **settings)
        return reader.read_events(value, key, labels_only, topic)

    return read_with_settings


def frame_avro_value(schema_id, schema, value):
    """Encode `value` with `schema`, which need only have the same encoding as the registered one."""
    payload = io.BytesIO()
    fastavro.schemaless_writer(payload, schema, value)
    return b"\0" + schema_id.to_bytes(4) + payload.getvalue()


# Contexts and subjects


def test_equal_ids_in_different_contexts_name_different_schemas(confluent_registry, topic):
    names_by_subject = {f"{topic}-a-value": "a", f":.eu:{topic}-b-value": "b", f":.us:{topic}-b-key": "id"}
    for subject, name in names_by_subject.items():
        confluent_registry.register_schema(subject, {"schema": build_avro_schema(**{name: "int"})}, schema_id=9000)
    record = frame_avro_value(9000, "int", 7)
    reader = create_event_reader(schema_registry_url=confluent_registry.url, id_field="@key")
    assert reader.read_events(record, None, False, f"{topic}-a").events == [Event(None, {"a": 7}, None)]
    assert reader.read_events(record, record, False, f"{topic}-b").events == [Event("7", {"b": 7}, None)]


def test_references_are_resolved_in_the_context_of_their_schema(confluent_registry, topic, read_record):
    def register_record(subject, name, reference_name=None, **fields):
        references = [{"name": reference_name, "subject": f"{topic}-{reference_name}", "version": 1}]
        definition = {"schema": build_avro_schema(name, **fields), "references": references if reference_name else []}
        return confluent_registry.register_schema(subject, definition)

    register_record(f"{topic}-Address", "Address", floor="int")
    register_record(f"{topic}-User", "User", age="int")
    register_record(f":.eu:{topic}-Address", "Address", zip="int")
    register_record(f":.eu:{topic}-User", "User", "Address", address="Address")
    schema_id = register_record(f":.eu:{topic}-value", "Event", "User", user="User")
    assert read_record(frame_avro_value(schema_id, "int", 7)).events[0].row == {"user": {"address": {"zip": 7}}}


@pytest.mark.parametrize("is_topic_subject_forbidden", [False, True])
def test_subject_may_be_named_after_the_record(confluent_registry, topic, read_record, is_topic_subject_forbidden):
    config = {"subject.name.strategy.type": "RECORD"}
    serializer = AvroSerializer(confluent_registry.create_client(), build_avro_schema(a="int"), conf=config)
    if is_topic_subject_forbidden:
        confluent_registry.forbidden_subjects.add(f"{topic}-value")
    assert read_record(serializer({"a": 7}, create_context(topic))).events[0].row == {"a": 7}


def test_service_learns_from_a_schema_outside_the_default_context(
    start_service, broker, kafka_settings, topic, confluent_registry
):
    schema = build_avro_schema(a="int", fraud="boolean")
    schema_id = confluent_registry.register_schema(f":.eu:{topic}-value", {"schema": schema}, schema_id=9001)
    rows = [{"a": index % 100, "fraud": index % 100 >= 50} for index in range(0, 256 * 37, 37)]
    broker.create_topic(topic)
    broker.produce_messages(topic, [frame_avro_value(schema_id, json.loads(schema), row) for row in rows])
    service = start_service(**kafka_settings, label_field="fraud", schema_registry_url=confluent_registry.url)
    service.wait_for_status(rows_learned=256, rejected=0)
    assert service.post_and_parse("/predict", {"X": [{"a": 5}, {"a": 95}]})["predictions"] == [False, True]


# Avro


@pytest.mark.parametrize(
    ("field", "physical_type", "value", "expected"),
    [
        ({"type": "string", "default": None}, "string", "x", "x"),
        ({"type": ["null", "int"], "default": "null"}, ["null", "int"], 7, 7),
        ({"type": "int", "aliases": "b"}, "int", 7, 7),
        ({"type": {"type": "enum", "name": "E", "symbols": ["a-1", "b 2"], "default": "c"}}, "int", 1, "b 2"),
        ({"type": {"type": "bytes", "logicalType": "decimal", "scale": 2}}, "bytes", b"\x04\xe2", 12.5),
        ({"type": {"type": "bytes", "logicalType": "decimal", "precision": 1, "scale": "2"}}, "bytes", b"\x05", 0.05),
        ({"type": {"type": "bytes", "logicalType": "decimal", "scale": "two"}}, "bytes", b"\x05", "BQ=="),
        ({"type": {"type": "double", "logicalType": "decimal"}}, "double", 1.5, 1.5),
        ({"type": {"type": "string", "logicalType": "timestamp-millis"}}, "string", "soon", "soon"),
        ({"type": {"type": "string", "logicalType": "uuid"}}, "string", "order-7", "order-7"),
        ({"type": "string"}, "bytes", b"caf\xe9", "caf\ufffd"),
    ],
    ids=str,
)
def test_avro_that_fastavro_rejects_is_read(
    confluent_registry, topic, read_record, field, physical_type, value, expected
):
    schema = {"type": "record", "name": "Event", "fields": [{"name": "a"} | field]}
    schema_id = confluent_registry.register_schema(f"{topic}-value", {"schema": json.dumps(schema)})
    assert read_record(frame_avro_value(schema_id, physical_type, value)).events[0].row == {"a": expected}


@pytest.mark.parametrize(
    ("field_type", "value", "expected"),
    [
        ({"type": "int", "logicalType": "date"}, dt.date(1961, 4, 12), "1961-04-12"),
        ({"type": "int", "logicalType": "time-millis"}, dt.time(8, 30), 30_600),
        ({"type": "long", "logicalType": "timestamp-nanos"}, 60 * 10**9, "1970-01-01T00:01:00Z"),
        ({"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}, 60 * 10**6, "1970-01-01T00:01:00Z"),
        (
            {"type": "fixed", "name": "F", "size": 4, "logicalType": "decimal", "precision": 9, "scale": 2},
            Decimal("-12.50"),
            -12.5,
        ),
        ({"type": "fixed", "name": "F", "size": 16, "logicalType": "uuid"}, uuid.UUID(int=7), str(uuid.UUID(int=7))),
        (
            {"type": "fixed", "name": "F", "size": 12, "logicalType": "duration"},
            struct.pack("<3I", 0, 1, 500),
            86_400.5,
        ),
        (["null", VARIABLE_SCALE_DECIMAL], {"scale": 2, "value": b"\x04\xe2"}, 12.5),
        (
            json.loads(build_avro_schema("Variant", metadata="bytes", value="bytes")) | {"logicalType": "variant"},
            parse_json('{"risk": 7}'),
            {"risk": 7},
        ),
        ([{"type": "int", "logicalType": "date"}, "long"], 2**40, 2**40),
    ],
    ids=lambda _: "",
)
def test_avro_logical_types_are_converted(confluent_registry, topic, read_record, field_type, value, expected):
    serializer = AvroSerializer(confluent_registry.create_client(), build_avro_schema(a=field_type))
    assert read_record(serializer({"a": value}, create_context(topic))).events[0].row == {"a": expected}


def test_avro_topic_may_hold_a_union_of_referenced_records(confluent_registry, topic, read_record):
    references = []
    for name in "Payment", "Refund":
        confluent_registry.register_schema(f"{topic}-{name}", {"schema": build_avro_schema(name, **{name: "int"})})
        references.append({"name": name, "subject": f"{topic}-{name}", "version": 1})
    definition = {"schema": '["Payment", "Refund"]', "references": references}
    schema_id = confluent_registry.register_schema(f"{topic}-value", definition)
    assert read_record(frame_avro_value(schema_id, ["null", "int"], 7)).events[0].row == {"Refund": 7}


@pytest.mark.parametrize(
    ("field_type", "value"),
    [
        ({"type": "long", "logicalType": "timestamp-millis"}, LONG_MAX_VALUE),
        (["null", {"type": "long", "logicalType": "local-timestamp-micros"}], -LONG_MAX_VALUE),
        ({"type": "int", "logicalType": "date"}, 2**31 - 1),
    ],
)
def test_out_of_range_avro_value_loses_only_its_field(confluent_registry, topic, read_record, field_type, value):
    schema = build_avro_schema(valid_to=field_type, amount="double", fraud="boolean")
    event = {"valid_to": value, "amount": 1.5, "fraud": True}
    batch = read_record(AvroSerializer(confluent_registry.create_client(), schema)(event, create_context(topic)))
    assert batch.events == [Event(None, {"valid_to": None, "amount": 1.5}, True)]
    assert batch.unreadable_fields == ("valid_to",)


def test_string_branch_of_a_numeric_union_loses_only_its_field(confluent_registry, topic):
    schema = build_avro_schema(score=["double", "string"], amount="double", fraud="boolean")
    serializer = AvroSerializer(confluent_registry.create_client(), schema)
    reader = create_event_reader(schema_registry_url=confluent_registry.url)
    model = LiquidClassifier(seed=0)
    for index in range(41):
        fields = {"score": index % 7 / 2 if index < 40 else "pending", "amount": index % 2, "fraud": index % 2 == 1}
        (event,) = reader.read_events(serializer(fields, create_context(topic)), None, False, topic).events
        model.learn_many([event.row], [event.label])
    assert (model.rows_learned, model.kinds["score"], model.missing["score"]) == (41, "number", 1)


# Protobuf

ORDER_SCHEMA = """syntax = "proto3";
    import "google/protobuf/any.proto";
    import "google/protobuf/struct.proto";
    import "google/protobuf/timestamp.proto";
    import "google/type/decimal.proto";
    message Envelope { Order before = 1; Order after = 2; string op = 3; int64 id = 4; optional bool fraud = 5; }
    message Order {
        double amount = 1; google.protobuf.Any details = 2; google.protobuf.Timestamp valid_to = 3;
        google.protobuf.Value score = 4; google.type.Decimal price = 5; repeated google.protobuf.Any notes = 6;
    }"""


@pytest.fixture(scope="module")
def envelope_class():
    return compile_protobuf_class(ORDER_SCHEMA, "Envelope")


@pytest.fixture
def serialize_message(confluent_registry, topic):
    def serialize_with_registry(message, field=MessageField.VALUE):
        serializer = ProtobufSerializer(type(message), confluent_registry.create_client())
        return serializer(message, create_context(topic, field))

    return serialize_with_registry


def test_protobuf_is_read_from_its_serialized_descriptor(serialize_message, read_record, monkeypatch):
    record = serialize_message(create_canonical_message(compile_protobuf_class(CANONICAL_TEXT, "shop.Order")))
    monkeypatch.delattr(protobuf_descriptors, "_run_protoc")
    assert read_record(record).events == [Event(None, CANONICAL_ROW, None)]


def test_protobuf_references_are_read_from_their_serialized_descriptors(confluent_registry, topic, read_record):
    imports = {"user.proto": 'syntax = "proto3"; message User { int32 age = 1; }'}
    text = 'syntax = "proto3"; import "user.proto"; message Event { User user = 1; }'
    event_file = protobuf_descriptors.build_file_descriptor(text, imports)

    def register_file(subject, file, references):
        schema = base64.b64encode(file.serialized_pb).decode()
        definition = {"schemaType": "PROTOBUF", "schema": schema, "references": references}
        return confluent_registry.register_schema(f":.eu:{topic}-{subject}", definition)

    register_file("user", event_file.dependencies[0], [])
    schema_id = register_file("value", event_file, [{"name": "user.proto", "subject": f"{topic}-user", "version": 1}])
    record = b"\0" + schema_id.to_bytes(4) + bytes([0, 10, 2, 8, 30])
    assert read_record(record).events[0].row == {"user": {"age": 30}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("details", {"type_url": "type.googleapis.com/shop.Unregistered", "value": b"\x08\x01"}),
        ("details", {"type_url": "type.googleapis.com/Order", "value": b"\xff"}),
        ("valid_to", {"seconds": LONG_MAX_VALUE}),
        ("score", {"number_value": float("nan")}),
        ("price", {"value": "free"}),
    ],
)
def test_unreadable_protobuf_value_loses_only_its_field(envelope_class, serialize_message, read_record, name, value):
    message = envelope_class(fraud=True, after={"amount": 1.5})
    field_message = getattr(message.after, name)
    field_message.MergeFrom(type(field_message)(**value))
    batch = read_record(serialize_message(message), features_field="after")
    (event,) = batch.events
    assert (event.label, event.row["amount"], event.row[name]) == (True, 1.5, None)
    assert batch.unreadable_fields == (f"after.{name}",)


def test_registered_any_is_unpacked(envelope_class, serialize_message, read_record):
    message = envelope_class()
    message.after.notes.add().Pack(wrappers_pb2.Int64Value(value=7))
    message.after.notes.add(type_url="type.googleapis.com/shop.Unregistered")
    (event,) = read_record(serialize_message(message), features_field="after").events
    assert event.row["notes"] == [{"@type": "type.googleapis.com/google.protobuf.Int64Value", "value": 7}, None]


@pytest.mark.parametrize("labels_only", [False, True])
def test_protobuf_deletion_is_skipped(envelope_class, serialize_message, read_record, labels_only):
    deletion = envelope_class(before={"amount": 1.5}, op="d")
    for record in serialize_message(deletion), json_format.MessageToJson(deletion).encode():
        assert read_record(record, labels_only=labels_only, features_field="after").events == []


def test_protobuf_label_needs_no_features(envelope_class, serialize_message, read_record):
    record = serialize_message(envelope_class(id=7, fraud=False))
    batch = read_record(record, labels_only=True, features_field="after", id_field="id")
    assert batch.events == [Event("7", None, False)]
