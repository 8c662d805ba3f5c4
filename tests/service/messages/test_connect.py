"""Records from Kafka Connect's JsonConverter, with Connect's and Debezium's logical types."""

import json
import logging
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_service.errors import RejectedError
from liquid_service.messages import Event
from tests.service.messages.producers import create_event_reader
from tests.service.messages.test_events import parse_events

LONG_MAX_VALUE = 2**63 - 1
ORDER_COLUMNS = {"id": "INT64", "price": "Decimal(2)", "fraud": "BOOLEAN"}
ORDER = {"id": 7, "price": "454.42", "fraud": True}
ORDER_EVENT = Event("7", {"price": 454.42}, True)


@pytest.mark.parametrize(
    ("column_type", "value", "expected"),
    [
        ("Decimal(2)", "-12.50", -12.5),
        ("Decimal(0)", str(10**30 + 1), 10**30 + 1),
        ("VariableScaleDecimal", "0.00125", 0.00125),
        ("VariableScaleDecimal", "1.2E+5", 120_000),
        ("Timestamp", "2026-01-02T03:04:05.678Z", "2026-01-02T03:04:05.678000Z"),
        ("MicroTimestamp", "1969-12-31T23:59:59.000001Z", "1969-12-31T23:59:59.000001Z"),
        ("NanoTimestamp", "2026-01-02T03:04:05.123456789Z", "2026-01-02T03:04:05.123456Z"),
        ("Date", "1961-04-12", "1961-04-12"),
        ("MicroTime", "08:30:00.5", 30_600.5),
        ("INT64", LONG_MAX_VALUE, LONG_MAX_VALUE),
        ("STRING", "BOI=", "BOI="),
        ("Decimal(2)", None, None),
        ([{"price": "Decimal(2)"}], [{"price": "1.25"}, None], [{"price": 1.25}, None]),
        (["STRING", "Decimal(2)"], {"net": "1.25"}, {"net": 1.25}),
        (["INT32", "Decimal(2)"], {"19": "1.25"}, {"19": 1.25}),
    ],
    ids=str,
)
def test_logical_types_are_converted(java_producers, column_type, value, expected):
    (record,) = java_producers.convert_rows({"a": column_type}, [{"a": value}])
    assert parse_events(record) == [Event(None, {"a": expected}, None)]


@given(st.integers(-(10**20), 10**20), st.integers(-3, 12))
def test_decimals_equal_the_nearest_float(java_producers, unscaled_value, scale):
    row = {"fixed": Decimal(unscaled_value).scaleb(-2), "variable": Decimal(unscaled_value).scaleb(-scale)}
    columns = {"fixed": "Decimal(2)", "variable": "VariableScaleDecimal"}
    for decimal_format in "BASE64", "NUMERIC":
        (record,) = java_producers.convert_rows(columns, [row], config={"decimal.format": decimal_format})
        (event,) = parse_events(record)
        assert [*map(float, event.row.values())] == [*map(float, row.values())]


@pytest.mark.parametrize(
    ("operation", "settings"),
    [
        (None, {}),
        (None, {"features_field": "payload"}),
        ("create", {"features_field": "after"}),
        ("update", {"features_field": "after", "label_field": "after.fraud"}),
        ("create", {"features_field": "payload.after"}),
        ("create", {"features_field": "payload.after", "label_field": "payload.after.fraud"}),
    ],
)
def test_paths_start_at_the_envelope_or_at_its_payload(java_producers, operation, settings):
    (record,) = java_producers.convert_rows(ORDER_COLUMNS, [ORDER], operation)
    assert parse_events(record, id_field="id", **settings) == [ORDER_EVENT]


def test_columns_keep_the_payload_prefix_if_the_label_has_it(java_producers):
    (record,) = java_producers.convert_rows(ORDER_COLUMNS, [ORDER])
    assert parse_events(record, label_field="payload.fraud")[0].row == {"payload": {"id": 7, "price": 454.42}}


@pytest.mark.parametrize("operation", ["delete", "truncate"])
@pytest.mark.parametrize("has_schema", [True, False])
@pytest.mark.parametrize("labels_only", [False, True])
def test_deletion_is_skipped(java_producers, operation, has_schema, labels_only):
    (record,) = java_producers.convert_rows(ORDER_COLUMNS, [ORDER], operation, {"schemas.enable": has_schema})
    assert parse_events(record, labels_only=labels_only, features_field="after", id_field="id") == []


def test_decimal_key_equals_the_id_field(java_producers):
    order_id = str(10**25 + 1)
    (record,) = java_producers.convert_rows({"id": "Decimal(0)"}, [{"id": order_id}])
    assert parse_events(record, id_field="id")[0].id == parse_events({}, record, id_field="@key")[0].id == order_id


def test_mongodb_document_in_a_string_is_read(java_producers):
    document = {
        "_id": {"$oid": "65f1c0ffee"},
        "cents": {"$numberLong": "45442"},
        "price": {"$numberDecimal": "454.42"},
        "created": {"$date": 86_400_000},
        "fraud": {"$numberLong": "1"},
    }
    (record,) = java_producers.convert_rows({"after": "Json"}, [{"after": json.dumps(document)}])
    row = {"cents": 45442, "price": 454.42, "created": "1970-01-02T00:00:00Z"}
    assert parse_events(record, features_field="after", id_field="_id") == [Event("65f1c0ffee", row, 1)]


def test_out_of_range_timestamp_loses_only_its_field(java_producers, caplog):
    row = ORDER | {"valid_to": LONG_MAX_VALUE}
    (record,) = java_producers.convert_rows(ORDER_COLUMNS | {"valid_to": "Timestamp"}, [row], "update")
    reader = create_event_reader(features_field="after", id_field="id")
    with caplog.at_level(logging.WARNING):
        batches = [reader.read_events(record, None, False) for _ in range(2)]
    for batch in batches:
        assert batch.events == [Event("7", {"price": 454.42, "valid_to": None}, True)]
        assert batch.unreadable_fields == ("after.valid_to",)
    assert sum("'after.valid_to'" in message and "9999" in message for message in caplog.messages) == 1


def test_number_of_named_unreadable_fields_is_bounded(java_producers):
    row = {"times": dict.fromkeys(map(str, range(300)), LONG_MAX_VALUE)}
    (record,) = java_producers.convert_rows({"times": ["STRING", "Timestamp"]}, [row])
    paths = create_event_reader().read_events(record, None, False).unreadable_fields
    assert (len(paths), len(set(paths))) == (300, 101)


@pytest.mark.parametrize("price", ["454.42", "AAAA" * 1000])
def test_invalid_decimal_loses_only_its_field(java_producers, price):
    envelope = json.loads(java_producers.convert_rows(ORDER_COLUMNS, [ORDER])[0])
    envelope["payload"]["price"] = price
    batch = create_event_reader().read_events(json.dumps(envelope).encode(), None, False)
    assert (batch.events, batch.unreadable_fields) == ([Event(None, {"id": 7, "price": None}, True)], ("price",))


@pytest.mark.parametrize(
    ("value", "expected"), [(60_000.0, "1970-01-01T00:01:00Z"), ("60000", "1970-01-01T00:01:00Z"), ("soon", None)]
)
def test_timestamp_is_never_read_as_a_plain_number(java_producers, value, expected):
    envelope = json.loads(java_producers.convert_rows({"created": "Timestamp"}, [{}])[0])
    envelope["payload"]["created"] = value
    assert parse_events(envelope)[0].row == {"created": expected}


@pytest.mark.parametrize("schema", [{"name": "date", "version": 2}, {"type": "record", "fields": [{"name": "a"}]}])
def test_schema_of_another_format_is_ignored(schema):
    assert parse_events({"schema": schema, "payload": {"a": 1}}, features_field="payload")[0].row == {"a": 1}


@pytest.mark.parametrize(
    "schema",
    [{"type": "struct"}, {"type": "struct", "fields": [7]}, {"type": "array"}, {"type": "Struct", "optional": False}],
)
def test_malformed_schema_is_rejected(schema):
    with pytest.raises(RejectedError, match="Kafka Connect schema"):
        parse_events({"schema": schema, "payload": {"a": 1}})


def test_service_learns_debezium_decimals_and_counts_unreadable_fields(
    start_service, broker, kafka_settings, topic, java_producers
):
    prices = [Decimal(index * 7919 % 100_000).scaleb(-2) for index in range(512)]
    rows = [{"price": price, "valid_to": LONG_MAX_VALUE, "fraud": price > 500} for price in prices]
    columns = {"price": "Decimal(2)", "valid_to": "Timestamp", "fraud": "BOOLEAN"}
    records = java_producers.convert_rows(columns, rows[:1], "delete")
    records += java_producers.convert_rows(columns, rows, "create")
    broker.create_topic(topic)
    broker.produce_messages(topic, records)
    service = start_service(**kafka_settings, label_field="fraud", features_field="after")
    service.wait_for_status(rows_learned=512, rejected=0, unreadable_fields={"after.valid_to": 512})
    response = service.post_and_parse("/predict", {"X": [{"price": 123.45}, {"price": 876.54}]})
    assert response["predictions"] == [False, True]
