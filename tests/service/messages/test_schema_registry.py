"""Records from Confluent's serializers, decoded with a real schema registry behind basic authentication."""

import base64
import datetime as dt
from decimal import Decimal
from http.server import BaseHTTPRequestHandler

import httpx
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField

from liquid_service.errors import RejectedError
from liquid_service.messages import Event, EventReader
from liquid_service.settings import Settings
from tests.processes import wait_until
from tests.service.drifting_stream import assert_serves_model, generate_labelled_rows, train_reference_model_on_events
from tests.service.harness import SchemaRegistryProcess, run_http_server, run_server
from tests.service.messages.canonical_schema import CANONICAL_ROW, CANONICAL_TEXT, create_canonical_message
from tests.service.messages.producers import build_avro_schema, compile_protobuf_class, create_context

CREDENTIALS = {"schema_registry_username": "key", "schema_registry_password": "se:cret"}
ANY_OBJECT_SCHEMA = '{"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}'


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with run_server(SchemaRegistryProcess(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry


@pytest.fixture
def client(registry):
    return SchemaRegistryClient({"url": registry.url})


@pytest.fixture
def registry_proxy(registry):
    """A proxy to the registry that requires `CREDENTIALS`, and responds with 503 while `is_unavailable` is set."""

    class RegistryProxy(BaseHTTPRequestHandler):
        is_unavailable = False

        def get_response(self):
            if self.is_unavailable:
                return 503, b"down"
            if self.headers["Authorization"] != "Basic " + base64.b64encode(b"key:se:cret").decode():
                return 401, b'{"error_code": 401, "message": "Unauthorized"}'
            response = httpx.get(registry.url + self.path, trust_env=False)
            return response.status_code, response.content

    with run_http_server(RegistryProxy) as url:
        RegistryProxy.url = url
        yield RegistryProxy


def create_reader(registry, **settings):
    return EventReader(Settings(kafka="127.0.0.1:1", label_field="kind", schema_registry_url=registry.url, **settings))


def test_training_spans_all_schema_types_and_pauses_during_a_registry_outage(
    start_service, broker, kafka_settings, topic, client, registry_proxy
):
    labelled_rows = generate_labelled_rows(range(16))
    feature_types = dict.fromkeys("abc", "double")
    proto = "syntax = 'proto3'; message Event { double a = 1; double b = 2; double c = 3; optional string kind = 4; }"
    event_class = compile_protobuf_class(proto, "Event")
    old_avro_schema = build_avro_schema(**feature_types, kind="string")
    new_avro_schema = build_avro_schema(kind=["null", "string"], note=["null", "int"], **feature_types)
    serialize_old_avro = AvroSerializer(client, old_avro_schema)
    serialize_new_avro = AvroSerializer(client, new_avro_schema)
    serialize_json = JSONSerializer(ANY_OBJECT_SCHEMA, client)
    serialize_protobuf = ProtobufSerializer(event_class, client)
    serializers = [
        lambda event: serialize_old_avro(event, create_context(topic)),
        lambda event: serialize_new_avro(event | {"note": None}, create_context(topic)),
        lambda event: serialize_json(event, create_context(f"{topic}-json")),
        lambda event: serialize_protobuf(event_class(**event), create_context(f"{topic}-protobuf")),
    ]
    records = [(topic, serializers[i // 64](x | {"kind": y})) for i, (x, y) in enumerate(labelled_rows)]
    broker.create_topic(topic)
    broker.produce_records(records[:64])
    service = start_service(**kafka_settings, label_field="kind", schema_registry_url=registry_proxy.url, **CREDENTIALS)
    service.wait_for_status(rows_learned=64)
    registry_proxy.is_unavailable = True
    broker.produce_records(records[64:])
    assert "schema registry" in wait_until(lambda: service.get_status()["paused"], "the pause")
    service.wait_for_status(rows_learned=64, lag=192, rejected=0, role="trainer")
    registry_proxy.is_unavailable = False
    assert_serves_model(service, train_reference_model_on_events(labelled_rows))
    broker.produce_records([(topic, b"\0\0\xff\xff\xff\0"), (topic, records[0][1][:-2])])
    service.wait_for_status(rejected=2, paused=None)

    wrong_credentials = CREDENTIALS | {"schema_registry_password": "guess"}
    unauthorized_service = start_service(
        **kafka_settings,
        name=f"{topic}-2",
        label_field="kind",
        schema_registry_url=registry_proxy.url,
        **wrong_credentials,
    )
    assert "Unauthorized" in wait_until(lambda: unauthorized_service.get_status()["paused"], "the pause")
    assert unauthorized_service.get_status()["rejected"] == 0


def test_avro_keys_references_and_logical_types_are_decoded(registry, client, topic):
    client.register_schema(f"{topic}-user", Schema(build_avro_schema("User", age="int"), "AVRO"))
    timestamp_type = {"type": "long", "logicalType": "timestamp-millis"}
    decimal_type = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    schema = Schema(
        build_avro_schema(user="User", time=timestamp_type, sum=decimal_type),
        "AVRO",
        [SchemaReference("User", f"{topic}-user", 1)],
    )
    event = {"user": {"age": 3}, "time": dt.datetime(2026, 1, 2, 3, tzinfo=dt.UTC), "sum": Decimal("12.50")}
    value = AvroSerializer(client, schema)(event, create_context(topic))
    key = AvroSerializer(client, build_avro_schema("Key", id="long"))(
        {"id": 7}, create_context(topic, MessageField.KEY)
    )
    events = create_reader(registry, id_field="@key").read_events(value, key, False).events
    assert events == [Event("7", {"user": {"age": 3}, "time": "2026-01-02T03:00:00Z", "sum": 12.5}, None)]
    with pytest.raises(RejectedError, match="longer than the schema"):
        create_reader(registry).read_events(value + b"x", None, False)


def test_protobuf_text_schema_with_imports_and_nested_types_is_decoded(registry, client, topic):
    user_proto = 'syntax = "proto3"; package shop; message User { int64 age = 1; }'
    event_proto = """syntax = "proto3"; import "shop/user.proto"; import "google/protobuf/timestamp.proto";
        message Other {}
        message Outer { message Event { shop.User user = 1; google.protobuf.Timestamp time = 2; int32 zero = 3; } }"""
    client.register_schema(f"{topic}-user", Schema(user_proto, "PROTOBUF"))
    references = [SchemaReference("shop/user.proto", f"{topic}-user", 1)]
    schema_id = client.register_schema(topic, Schema(event_proto, "PROTOBUF", references))
    value = b"\0" + schema_id.to_bytes(4) + bytes([4, 2, 0]) + bytes([10, 2, 8, 3, 18, 2, 8, 60])
    row = {"user": {"age": 3}, "time": "1970-01-01T00:01:00Z", "zero": 0}
    assert create_reader(registry).read_events(value, None, False).events == [Event(None, row, None)]


def test_protobuf_text_that_confluents_java_serializers_register_is_decoded(registry, client, topic):
    schema_id = client.register_schema(f"{topic}-value", Schema(CANONICAL_TEXT, "PROTOBUF"))
    message = create_canonical_message(compile_protobuf_class(CANONICAL_TEXT, "shop.Order"))
    value = b"\0" + schema_id.to_bytes(4) + b"\0" + message.SerializeToString()
    assert create_reader(registry).read_events(value, None, False, topic).events == [Event(None, CANONICAL_ROW, None)]


def test_8_byte_keys_are_registry_records_only_if_they_fit_their_schema(registry, client, topic):
    value = AvroSerializer(client, build_avro_schema(a="int"))({"a": 1}, create_context(topic))
    key = AvroSerializer(client, build_avro_schema("Key", id="long"))(
        {"id": 10_000}, create_context(topic, MessageField.KEY)
    )
    json_schema_id = client.register_schema(f"{topic}-json", Schema(ANY_OBJECT_SCHEMA, "JSON"))
    assert len(key) == 8

    def read_key_id(key, key_format="auto", value=value):
        return (
            create_reader(registry, id_field="@key", key_format=key_format).read_events(value, key, False).events[0].id
        )

    assert read_key_id(key) == read_key_id(key, "text", b"{}") == "10000"
    assert read_key_id(key, "integer") == str(int.from_bytes(key))
    for number in 7, int.from_bytes(key[:5]) << 24, json_schema_id << 24, 1_800_000_000_000, 2**56 - 1:
        assert read_key_id(number.to_bytes(8)) == str(number)


VERDICT_SCHEMA = """syntax = "proto3";
    enum Verdict { VERDICT_UNSPECIFIED = 0; VERDICT_FRAUD = 1; VERDICT_UNKNOWN = 2; }
    enum Outcome { LEGIT = 0; FRAUD = 1; }
    enum State { UNKNOWN = 0; OPEN = 1; }
    message Payment {
        int64 id = 1; string reference = 2; optional int64 optional_id = 3; Verdict verdict = 4; Outcome outcome = 5;
        State state = 6; optional Verdict optional_verdict = 7; bool flagged = 8; Payment after = 9;
    }"""


@pytest.fixture
def serialize_payment(client, topic):
    payment_class = compile_protobuf_class(VERDICT_SCHEMA, "Payment")
    serializer = ProtobufSerializer(payment_class, client)
    return lambda **fields: serializer(payment_class(**fields), create_context(topic))


def read_event(registry, value, key=None, **settings):
    event_reader = EventReader(Settings(kafka="127.0.0.1:1", schema_registry_url=registry.url, **settings))
    return event_reader.read_events(value, key, False).events[0]


@pytest.mark.parametrize(
    ("settings", "fields", "expected_label"),
    [
        ({"label_field": "verdict"}, {}, None),
        ({"label_field": "state"}, {}, None),
        ({"label_field": "optional_verdict"}, {"optional_verdict": 0}, None),
        ({"label_field": "After.Verdict"}, {"after": {"id": 1}}, None),
        ({"label_field": "verdict", "features_field": "after"}, {"after": {"id": 1}}, None),
        ({"label_field": "verdict"}, {"verdict": 1}, "VERDICT_FRAUD"),
        ({"label_field": "verdict"}, {"verdict": 2}, "VERDICT_UNKNOWN"),
        ({"label_field": "outcome"}, {}, "LEGIT"),
        ({"label_field": "flagged"}, {}, False),
    ],
)
def test_only_an_unspecified_zero_enum_means_no_label(registry, serialize_payment, settings, fields, expected_label):
    assert read_event(registry, serialize_payment(**fields), **settings).label == expected_label


@pytest.mark.parametrize(
    ("id_field", "fields", "expected_id"),
    [("id", {}, "key"), ("reference", {}, "key"), ("id", {"id": 5}, "5"), ("optional_id", {"optional_id": 0}, "0")],
)
def test_key_replaces_an_unset_protobuf_id(registry, serialize_payment, id_field, fields, expected_id):
    settings = {"id_field": id_field, "label_field": "outcome", "label_topic": "labels"}
    event = read_event(registry, serialize_payment(**fields), b"key", **settings)
    assert (event.id, event.row["verdict"]) == (expected_id, "VERDICT_UNSPECIFIED")


def test_late_label_joins_an_event_with_an_unset_enum(
    start_service, broker, kafka_settings, topic, registry, serialize_payment
):
    label_topic = f"{topic}-labels"
    broker.create_topic(topic)
    broker.create_topic(label_topic)
    labels = [(label_topic, serialize_payment(id=1, verdict=verdict)) for verdict in (0, 1)]
    broker.produce_records([(topic, serialize_payment(id=1)), *labels])
    fields = {"id_field": "id", "label_field": "verdict", "label_topic": label_topic}
    service = start_service(**kafka_settings, **fields, schema_registry_url=registry.url)
    assert service.wait_for_status(rows_learned=1, rejected=1)["late_labels"]["joined"] == 1
    assert service.post_and_parse("/predict", {"x": {"flagged": False}})["labels"] == ["VERDICT_FRAUD"]
