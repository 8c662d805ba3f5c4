import json

import pytest

from liquid_service.errors import RejectedError
from liquid_service.messages import Event, EventReader
from liquid_service.settings import Settings


def parse_events(value, key=None, labels_only=False, **settings):
    reader = EventReader(Settings(kafka="127.0.0.1:1", **{"label_field": "fraud"} | settings))
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    return reader.read_events(body, key, labels_only).events


DEBEZIUM_EVENT = {"payload": {"op": "c", "before": None, "after": {"id": 7, "sum": 3, "fraud": True}}}
CLOUD_EVENT = {"specversion": "1.0", "id": "7", "data": {"sum": 3, "fraud": True}}


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        ({"id": 7, "sum": 3, "fraud": True}, {}),
        ([{"ID": 7.0, "sum": 3, "Fraud": True}], {}),
        (b'\xef\xbb\xbf{"id": " 7", "sum": 3, "fraud": true}\r\n', {}),
        ({"id": 7, "sum": 3, "is.fraud": True}, {"label_field": "is.fraud"}),
        (DEBEZIUM_EVENT, {"features_field": "payload.after"}),
        (DEBEZIUM_EVENT, {"features_field": "payload.after", "label_field": "payload.after.fraud"}),
        (CLOUD_EVENT, {"features_field": "data", "label_field": "data.fraud"}),
    ],
)
def test_id_and_label_are_extracted_from_the_features(value, settings):
    assert parse_events(value, id_field="id", **settings) == [Event("7", {"sum": 3}, True)]


def test_nested_id_and_label_are_removed_from_the_row():
    event = {"user": {"id": 1, "age": 30}, "review": {"fraud": False}}
    events = parse_events(event, id_field="user.id", label_field="review.fraud")
    assert events == [Event("1", {"user": {"age": 30}, "review": {}}, False)]


@pytest.mark.parametrize(
    "key",
    [b"7", b'"7"', b'{"id": 7}', b'{"schema": {}, "payload": {"id": 7}}', (7).to_bytes(4), (7).to_bytes(8)],
)
def test_key_is_the_id_only_if_the_settings_require_it(key):
    assert parse_events({"a": 1}, key, id_field="@key")[0].id == "7"
    assert parse_events({"a": 1}, key, label_topic="l")[0].id == "7"
    assert parse_events({"a": 1}, key)[0].id is None


@pytest.mark.parametrize("label", [None, "", " N/A "])
def test_blank_label_is_none(label):
    assert parse_events({"a": 1, "fraud": label}) == [Event(None, {"a": 1}, None)]


def test_deletion_yields_no_event():
    assert parse_events({"after": None, "before": {"a": 1}}, features_field="after") == []


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [
        ({"a": 1}, {"features_field": "after"}, "features_field"),
        ({"fraud": [1]}, {}, "the label must be"),
        ({"id": 1}, {"id_field": "id", "labels_only": True}, "no label at label_field"),
        ({"fraud": 1}, {"id_field": "id", "labels_only": True}, "has no id"),
        ([{}] * 3, {"max_rows": 2}, "max_rows"),
        (b"[" * 100_000, {}, "nested"),
        (b'{"a":' * 500 + b"1" + b"}" * 500, {}, "nested"),
        (b"\0\0\0\0\1\2", {}, "schema_registry_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_event_error_states_the_cause(value, options, cause):
    with pytest.raises(RejectedError, match=cause):
        parse_events(value, **options)


@pytest.mark.parametrize("label", ["VERDICT_UNSPECIFIED", "REVIEW_VERDICT_UNKNOWN", "UNSPECIFIED"])
def test_unset_proto3_json_enum_is_not_a_label(label):
    assert parse_events({"a": 1, "fraud": label}) == [Event(None, {"a": 1}, None)]
    with pytest.raises(RejectedError, match="no label at label_field"):
        parse_events({"id": 1, "fraud": label}, labels_only=True, id_field="id")


@pytest.mark.parametrize("label", ["LEGIT", "UNKNOWN", "unknown", "cause_unknown", "UNKNOWN_DEVICE", 0, False])
def test_other_json_values_remain_labels(label):
    assert parse_events({"a": 1, "fraud": label}) == [Event(None, {"a": 1}, label)]
