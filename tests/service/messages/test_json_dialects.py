"""Events in Avro's JSON encoding, and events that hold JSON in a string."""

import io
import json

import fastavro
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_service.errors import RejectedError
from liquid_service.messages import Event, MessageReader
from liquid_service.settings import Settings
from tests.service.messages.producers import build_avro_schema
from tests.service.messages.test_events import parse_events

NULLABLE_TYPES = {
    "id": "long",
    "amount": "double",
    "note": "string",
    "sizes": {"type": "array", "items": ["null", "int"]},
    "fees": {"type": "map", "values": "double"},
    "channel": {"type": "enum", "name": "shop.Channel", "symbols": ["WEB", "APP"]},
    "fraud": "boolean",
}
ORDER_SCHEMA = json.loads(
    build_avro_schema("shop.orders.Value", **{name: ["null", type_] for name, type_ in NULLABLE_TYPES.items()})
)
ENVELOPE_SCHEMA = fastavro.parse_schema(json.loads(build_avro_schema(after=["null", ORDER_SCHEMA])))
VALUE_STRATEGIES = {
    "id": st.integers(0, 2**63 - 1),
    "amount": st.floats(allow_nan=False, allow_infinity=False),
    "note": st.text(),
    "sizes": st.lists(st.none() | st.integers(0, 9), max_size=3),
    "fees": st.dictionaries(st.sampled_from(["tax", "shipping"]), st.floats(0, 9)),
    "channel": st.sampled_from(["WEB", "APP"]),
    "fraud": st.booleans(),
}


@given(st.fixed_dictionaries({name: st.none() | strategy for name, strategy in VALUE_STRATEGIES.items()}))
def test_avro_json_is_read_like_plain_json(order):
    text = io.StringIO()
    fastavro.json_writer(text, ENVELOPE_SCHEMA, [{"after": order}])
    settings = {"features_field": "after", "id_field": "id"}
    assert parse_events(text.getvalue().encode(), **settings) == parse_events({"after": order}, **settings)


@pytest.mark.parametrize(
    ("field", "expected"), [('{"double": "NaN"}', "NaN"), ('{"double": NaN}', None), ('{"long": "45442"}', 45442)]
)
def test_tagged_number_keeps_its_column_in_any_notation(field, expected):
    assert parse_events(f'{{"amount": {field}}}'.encode())[0].row == {"amount": expected}


@pytest.mark.parametrize(
    "row",
    [
        {"long": 5},
        {"position": {"lat": 1, "long": 5}},
        {"position": {"long": 5.5}},
        {"clicks": {"map": 3}},
        {"tags": {"app.Version": "1.2"}},
        {"valid_to": {"$date": 2**63 - 1}},
    ],
    ids=str,
)
def test_objects_that_only_resemble_a_type_tag_are_unchanged(row):
    assert parse_events(row | {"fraud": {"boolean": True}}) == [Event(None, row, True)]


@pytest.mark.parametrize(
    "settings", [{"label_field": "fraud.boolean"}, {"features_field": "after.shop.Value", "label_field": "paid"}]
)
def test_type_tags_are_retained_if_a_path_contains_one(settings):
    fields = {"amount": {"double": 1.5}, "fraud": {"boolean": True}, "paid": True}
    (event,) = parse_events(fields | {"after": {"shop.Value": fields}}, **settings)
    assert (event.row["amount"], event.label) == ({"double": 1.5}, True)


@pytest.mark.parametrize(("settings", "column"), [({"label_field": "fraud"}, "amount"), ({}, "amount.double")])
def test_request_rows_have_the_column_names_of_events(settings, column):
    reader = MessageReader(Settings(kafka="127.0.0.1:1", **settings))
    rows = reader.read_predict_request(b'{"x": {"amount": {"double": 1.5}}}').rows
    assert (*rows.names, *rows.sparse_names) == (column,)


ORDER_TEXT = json.dumps({"id": 7, "amount": 1.5, "fraud": True})


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        (ORDER_TEXT, {}),
        ({"schema": {"type": "string", "optional": True}, "payload": ORDER_TEXT}, {}),
        ({"schema": None, "payload": json.loads(ORDER_TEXT)}, {}),
        ({"after": ORDER_TEXT}, {"features_field": "after"}),
        ({"body": json.dumps({"after": ORDER_TEXT})}, {"features_field": "body.after"}),
    ],
)
def test_json_in_a_string_is_read(value, settings):
    assert parse_events(value, id_field="id", **settings) == [Event("7", {"amount": 1.5}, True)]


def test_label_inside_a_json_string_is_not_a_feature():
    (event,) = parse_events({"review": ORDER_TEXT}, label_field="review.fraud")
    assert event == Event(None, {"review": {"id": 7, "amount": 1.5}}, True)


@pytest.mark.parametrize("text", ["{not JSON", "[]", '{"a":' * 500 + "1" + "}" * 500], ids=len)
def test_features_in_a_string_must_be_a_json_object(text):
    with pytest.raises(RejectedError, match="no object at features_field"):
        parse_events({"after": text}, features_field="after")


@pytest.mark.parametrize(
    ("event", "features_field"),
    [({"payload": {"op": "d"}}, "payload.after"), ({"amount": 1.5, "fraud": True, "__deleted": "true"}, None)],
)
def test_deletion_without_a_null_row_is_skipped(event, features_field):
    assert parse_events(event, features_field=features_field) == []
