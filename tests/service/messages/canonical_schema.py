"""A Protobuf schema in the canonical text form of Confluent's registry and Java serializers, with a sample message."""

from confluent_kafka.schema_registry.confluent.type.variant_utils import parse_json

CANONICAL_TEXT = """syntax = "proto3";
package shop;

import "confluent/type/decimal.proto";
import "confluent/type/variant.proto";
import "google/protobuf/duration.proto";
import "google/type/decimal.proto";
import "google/type/interval.proto";
import "google/type/phone_number.proto";

message Order {
  int64 card_id = 1;
  repeated FeesEntry fees = 2;
  .confluent.type.Decimal total = 3 [(confluent.field_meta) = {
    params: [{key: "precision", value: "9"}, {key: "scale", value: "2"}]
  }];
  int64 created_at = 4 [(confluent.field_meta) = {
    params: [{key: "connect.name", value: "io.debezium.time.MicroTimestamp"}]
  }];
  .google.type.Decimal price = 5;
  .google.type.Interval validity = 6;
  .google.type.PhoneNumber phone = 7;
  .confluent.type.Variant details = 8;
  .google.protobuf.Duration delay = 9;
  VariableScaleDecimal rate = 10;

  message FeesEntry {
    option map_entry = true;

    string key = 1;
    double value = 2;
  }
  message VariableScaleDecimal {
    int32 scale = 1;
    bytes value = 2;
  }
}
"""

CANONICAL_ROW = {
    "card_id": 1_800_000_000_000_000_001,
    "fees": {"shipping": 4.5},
    "total": 12.5,
    "created_at": "1970-01-01T00:01:00Z",
    "price": 454.42,
    "validity": {"start_time": "1970-01-01T00:00:01Z", "end_time": None},
    "phone": {"e164_number": "+15550100", "extension": "", "short_code": None},
    "details": {"risk": 7},
    "delay": 1.5,
    "rate": 0.125,
}


def create_canonical_message(order_class):
    """Return the message that is read as `CANONICAL_ROW`."""
    details = parse_json('{"risk": 7}')
    order = order_class(
        card_id=1_800_000_000_000_000_001,
        fees={"shipping": 4.5},
        total={"value": b"\x04\xe2", "scale": 2},
        created_at=60 * 10**6,
        price={"value": "454.42"},
        phone={"e164_number": "+15550100"},
        details={"value": details.value, "metadata": details.metadata},
        rate={"value": b"\x7d", "scale": 3},
    )
    order.validity.start_time.FromSeconds(1)
    order.delay.FromMilliseconds(1500)
    return order
