"""Record keys as event ids."""

from http.server import BaseHTTPRequestHandler

import pytest

from tests.service.harness import run_http_server
from tests.service.messages.test_events import parse_events

NUMBERS = [0, 7, -1, -7, 2**24 - 1, 2**24, 20_000_000, 0x7B000001, 2**31 - 1, -(2**31)]
NUMBERS += [1_800_000_000_000, 2**56 - 1, 2**56, 1_541_815_603_606_036_480, 2**63 - 1, -(2**63)]


def read_key_id(key, **settings):
    return parse_events({"a": 1}, key, id_field="@key", **settings)[0].id


def test_java_integer_keys_match_the_id_field_without_registry_requests(java_producers):
    request_paths = []

    class EmptyRegistry(BaseHTTPRequestHandler):
        def get_response(self):
            request_paths.append(self.path)
            return 404, b'{"error_code": 40403, "message": "Schema not found"}'

    integers = [number for number in NUMBERS if -(2**31) <= number < 2**31]
    keys = java_producers.serialize_keys("Long", NUMBERS) + java_producers.serialize_keys("Integer", integers)
    pairs = list(zip(map(str, NUMBERS + integers), keys, strict=True))
    assert len(pairs) == 26
    with run_http_server(EmptyRegistry) as url:
        for number, key in pairs:
            assert parse_events({"id": int(number)}, id_field="id")[0].id == number
            assert read_key_id(key) == read_key_id(key, key_format="integer") == number
            assert read_key_id(key, schema_registry_url=url) == number
    assert request_paths == []


@pytest.mark.parametrize("text", ["1234", "p101", "a b!", "order-17", "Zoë", "東京12", "p17\n", "p1\r\n"])
def test_printable_keys_are_text_unless_key_format_is_integer(text):
    key = text.encode()
    assert read_key_id(key) == read_key_id(key, key_format="text") == text.strip()
    assert read_key_id(key, key_format="integer") == str(int.from_bytes(key, signed=True))


def test_key_format_applies_only_to_keys_of_4_or_8_bytes():
    assert read_key_id(b"a\x01b2", key_format="text") == "a\x01b2"
    assert read_key_id(b"12345", key_format="integer") == "12345"


@pytest.mark.parametrize(
    "key",
    [
        b'{"shop": 1, "order": 7}',
        b'{"order":7,"shop":1}',
        b'{"schema": {}, "payload": {"shop": 1, "order": 7}}',
        b'{"id": {"shop": 1, "order": 7}}',
    ],
)
def test_composite_ids_do_not_depend_on_field_order(key):
    event = parse_events({"id": {"shop": 1, "order": 7}}, id_field="id")[0]
    assert read_key_id(key) == event.id == '{"order":7,"shop":1}'


@pytest.mark.parametrize("blank_id", [None, "", " ", {}])
def test_key_replaces_a_blank_id(blank_id):
    assert parse_events({"id": blank_id}, b"p1", id_field="id", label_topic="labels")[0].id == "p1"
