"""A typed table is learned equally well as a frame and from every producer."""

import datetime as dt
import json
from decimal import Decimal
from itertools import batched

import numpy as np
import pandas as pd
import pytest
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf import json_format
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from liquid_stream import LiquidClassifier
from tests.service.messages.producers import (
    build_avro_schema,
    compile_protobuf_class,
    create_context,
    create_event_reader,
)

TRAINING_ROW_COUNT = 3000
TEST_ROW_COUNT = 1500
TOPIC = "orders"
START_TIME = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
CHANNELS = ["WEB", "APP", "SHOP", "PHONE"]
TENANTS = range(1_800_000_000_000_000_000, 1_800_000_000_000_000_020)
PREDICATES = {
    "quantity": lambda quantity: quantity >= 5,
    "cents": lambda cents: cents > 50_000,
    "price": lambda price: price > 500,
    "tenant": lambda tenant: tenant % 2 == 0,
    "channel": lambda channel: channel in CHANNELS[::2],
    "created": lambda created: created.hour >= 12,
    "gift": bool,
    "discount": lambda discount: discount is None,
    "customer": lambda customer: customer is not None and customer["age"] >= 45,
}
CONNECT_COLUMNS = {
    "quantity": "INT32",
    "cents": "INT64",
    "price": "Decimal(2)",
    "tenant": "INT64",
    "channel": "STRING",
    "created": "MicroTimestamp",
    "gift": "BOOLEAN",
    "discount": "FLOAT64",
    "customer": {"age": "INT32", "country": "STRING"},
    "fraud": "BOOLEAN",
}
AVRO_SCHEMA = build_avro_schema(
    quantity="int",
    cents="long",
    price={"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2},
    tenant="long",
    channel={"type": "enum", "name": "Channel", "symbols": CHANNELS},
    created={"type": "long", "logicalType": "timestamp-micros"},
    gift="boolean",
    discount=["null", "double"],
    customer=["null", json.loads(build_avro_schema("Customer", age="int", country="string"))],
    fraud="boolean",
)
PROTOBUF_SCHEMA = """syntax = "proto3";
    import "google/protobuf/timestamp.proto";
    import "google/type/decimal.proto";
    enum Channel { CHANNEL_UNSPECIFIED = 0; WEB = 1; APP = 2; SHOP = 3; PHONE = 4; }
    message Customer { int32 age = 1; string country = 2; }
    message Order {
        int32 quantity = 1; int64 cents = 2; google.type.Decimal price = 3; int64 tenant = 4; Channel channel = 5;
        google.protobuf.Timestamp created = 6; bool gift = 7; optional double discount = 8; Customer customer = 9;
        optional bool fraud = 10;
    }"""


@pytest.fixture(scope="module")
def order_class():
    return compile_protobuf_class(PROTOBUF_SCHEMA, "Order")


def generate_rows(seed):
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(TRAINING_ROW_COUNT + TEST_ROW_COUNT):
        customer = {"age": int(rng.integers(18, 80)), "country": ["DE", "FR", "US"][rng.integers(3)]}
        row = {
            "quantity": int(rng.integers(10)),
            "cents": int(rng.integers(100_000)),
            "price": Decimal(int(rng.integers(100_000))).scaleb(-2),
            "tenant": TENANTS[rng.integers(20)],
            "channel": CHANNELS[rng.integers(4)],
            "created": START_TIME + dt.timedelta(days=index, seconds=int(rng.integers(86_400))),
            "gift": rng.random() < 0.5,
            "discount": rng.random() if rng.random() < 0.5 else None,
            "customer": customer if rng.random() < 0.9 else None,
        }
        rows.append(row)
    return rows


def compute_labels(rows, signal_columns):
    """Return the majority of three columns' predicates. Without one of the columns, accuracy is at most about 75%."""
    return [sum(PREDICATES[name](row[name]) for name in signal_columns) >= 2 for row in rows]


def serialize_rows(rows, java_producers, registry_client, order_class):
    """Return the records of each producer, by its name."""
    context = create_context(TOPIC)
    serialize_avro = AvroSerializer(registry_client, AVRO_SCHEMA)
    serialize_protobuf = ProtobufSerializer(order_class, registry_client)
    messages = [order_class(**row | {"price": {"value": str(row["price"])}}) for row in rows]
    return {
        "Connect JSON": java_producers.convert_rows(CONNECT_COLUMNS, rows),
        "proto3 JSON": [json_format.MessageToJson(message, indent=None).encode() for message in messages],
        "Avro": [serialize_avro(row, context) for row in rows],
        "Protobuf": [serialize_protobuf(message, context) for message in messages],
    }


def compute_accuracy(X, y):
    model = LiquidClassifier(seed=0)
    model.learn_many(X[:TRAINING_ROW_COUNT], y[:TRAINING_ROW_COUNT])
    return np.mean(np.asarray(model.predict_many(X[TRAINING_ROW_COUNT:])) == y[TRAINING_ROW_COUNT:])


@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32), columns=st.permutations(list(PREDICATES)))
def test_accuracy_is_within_one_point_of_a_frame(java_producers, confluent_registry, order_class, seed, columns):
    rows = generate_rows(seed)
    label_lists = [compute_labels(rows, signal_columns) for signal_columns in batched(columns, 3, strict=True)]
    labelled_rows = [row | {"fraud": label} for row, label in zip(rows, label_lists[0], strict=True)]
    frame = pd.DataFrame(rows)
    frame_accuracies = [compute_accuracy(frame, labels) for labels in label_lists]
    assert min(frame_accuracies) > 0.95

    reader = create_event_reader(schema_registry_url=confluent_registry.url)
    records_by_producer = serialize_rows(labelled_rows, java_producers, confluent_registry.create_client(), order_class)
    for producer, records in records_by_producer.items():
        events = [event for record in records for event in reader.read_events(record, None, False, TOPIC).events]
        assert [event.label for event in events] == label_lists[0], producer
        accuracies = [compute_accuracy([event.row for event in events], labels) for labels in label_lists]
        assert accuracies == pytest.approx(frame_accuracies, abs=0.01), producer
