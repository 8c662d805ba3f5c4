"""Decoding and validation of JSON and Arrow messages."""

import datetime as dt
import io
import itertools
import json
import math
import random

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.client import encode_arrow, encode_json
from liquid_service.errors import RejectedError
from liquid_service.messages import MessageReader
from liquid_service.settings import Settings
from liquid_stream import LiquidClassifier, Rows
from liquid_stream.parsing.values import parse_value

deterministic_settings = settings(derandomize=True, max_examples=150, deadline=None)
X = [{"a": 1.5, "b": 2, "c": "é"}, {"a": None, "b": 3, "c": "y"}]
Y = ["p", "q"]
TABLE = pa.Table.from_pylist(X).append_column("y", pa.array(Y))


def create_reader(**limits):
    return MessageReader(Settings(**limits))


def get_values(rows):
    """Return the values that are present, by (row index, column name). Strings are parsed if they are numeric."""
    values = {
        (i, name): value
        for i, row in enumerate(rows.values.tolist())
        for name, value in zip(rows.names, row, strict=True)
        if not math.isnan(value)
    }
    if rows.sparse_entries is not None:
        values |= {(i, rows.sparse_names[j]): value for i, j, value in zip(*rows.sparse_entries, strict=True)}
    for name, column in rows.non_numeric_columns.items():
        values |= {
            (i, name): parse_value(value).resolve_number() or value
            for i, value in zip(column.rows, column.to_list(), strict=True)
        }
    return values


def serialize_table(table, create_writer=pa.ipc.new_stream, max_chunksize=None, **options):
    sink = io.BytesIO()
    with create_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize)
    return sink.getvalue()


def serialize_feather():
    sink = io.BytesIO()
    TABLE.to_pandas().set_axis([7, 3]).sort_index(ascending=False).to_feather(sink)
    return sink.getvalue()


JSON_TEXT = json.dumps({"X": X, "y": Y}, ensure_ascii=False, indent=2)
BODIES_BY_ENCODING = {
    "crlf": JSON_TEXT.replace("\n", "\r\n").encode(),
    "byte-order-mark": JSON_TEXT.encode("utf-8-sig"),
    "powershell": JSON_TEXT.encode("utf-16"),
    "python-nan": JSON_TEXT.replace("null", "NaN").encode(),
    "client-json": encode_json(pd.DataFrame(X), pd.Series(Y)),
    "client-arrow": encode_arrow(pl.DataFrame(X), pl.Series(Y)),
    "client-arrow-of-dicts": encode_arrow(X, np.array(Y)),
    "row-by-row": serialize_table(TABLE, max_chunksize=1),
    "zstd": serialize_table(TABLE, compression="zstd"),
    "file": serialize_table(TABLE, pa.ipc.new_file),
    "feather": serialize_feather(),
    "dictionary": serialize_table(
        TABLE.set_column(2, "c", TABLE["c"].dictionary_encode()).set_column(3, "y", TABLE["y"].dictionary_encode())
    ),
    "polars-stream": pl.from_arrow(TABLE).write_ipc_stream(None).getvalue(),
    "polars-file": pl.from_arrow(TABLE).write_ipc(None, compression="lz4").getvalue(),
}


@pytest.mark.parametrize("encoding", BODIES_BY_ENCODING)
def test_all_encodings_decode_to_the_same_training_batch(encoding):
    batch = create_reader().read_message(BODIES_BY_ENCODING[encoding])
    assert (get_values(batch.rows), batch.y, batch.observe) == (get_values(Rows.from_input(X)), Y, False)


@pytest.mark.parametrize("encode", [encode_json, encode_arrow])
def test_dates_observe_flag_and_feature_named_y_round_trip(encode):
    frame = pd.DataFrame({"y": [1.0, 2.0], "when": [dt.datetime(2020, 1, 2), None]})
    batch = create_reader().read_message(encode(frame, np.array([True, False]), observe=True))
    assert (get_values(batch.rows), batch.y, batch.observe) == (get_values(Rows.from_input(frame)), [True, False], True)
    served_rows = msgspec.json.decode(
        msgspec.json.encode(create_reader().read_predict_request(encode(frame)).get_json_rows())
    )
    assert get_values(Rows.from_input(served_rows)) == get_values(Rows.from_input(frame))


def test_arrow_columns_of_mixed_number_types_keep_their_values():
    values = {"i1": -128, "u1": 255, "i4": -(2**31), "u8": 2**63, "i8": -(2**40), "f4": 0.5, "f8": 0.1}
    for pair in itertools.combinations(values, 2):
        table = pa.table({"y": [0, 1]} | {dtype: pa.array([values[dtype], None], dtype) for dtype in pair})
        assert get_values(create_reader().read_message(serialize_table(table)).rows) == {
            (0, dtype): values[dtype] for dtype in pair
        }


@pytest.mark.parametrize("encode", [encode_json, encode_arrow])
def test_iso_date_strings_parse_as_dates(encode):
    texts = ["2024-03-01", "2024-03-01T02:00:00+02:00", "2024-03-01 00:00:00Z", "2024-13-01"]
    actual = get_values(create_reader().read_predict_request(encode([{"when": text} for text in texts])).rows)
    assert actual == get_values(Rows.from_input([{"when": dt.date(2024, 3, 1)}] * 3 + [{"when": "2024-13-01"}]))


@deterministic_settings
@given(
    st.integers(0, 20),
    st.integers(1, 9),
    st.sampled_from(["f2", "f4", "f8", "u1", "i2", "i8"]),
    st.sampled_from([[1, 2], ["a", "bb"], [True, False], [0.5, 2.0]]),
    st.booleans(),
)
def test_arrow_block_fast_path_matches_pyarrow(row_count, column_count, dtype, labels, has_null):
    values = np.random.default_rng(row_count).integers(0, 100, (row_count, column_count)).astype(dtype)
    reader = create_reader()
    mask = np.arange(row_count) == 1 if has_null else None
    table = pa.table({f"p{i}": pa.array(values[:, i], mask=mask) for i in range(column_count)})
    y = (labels * row_count)[:row_count]
    for row_slice in (slice(None), slice(3, None)):  # the second slice uses the cached schema with other buffer sizes
        batch = reader.read_message(
            serialize_table(table.append_column("y", pa.array(labels * 20)[:row_count])[row_slice])
        )
        assert (get_values(batch.rows), batch.y) == (
            get_values(Rows.from_input(table[row_slice].to_pylist())),
            y[row_slice],
        )
        assert [*map(type, batch.y)] == [*map(type, y[row_slice])]


@deterministic_settings
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["a", "b", 'q"']), st.sampled_from([0, 2.5, 10**30, True, None, "t"])),
        max_size=3,
    )
)
def test_reader_cache_does_not_affect_the_trained_model(rows):
    """Otherwise a replay after a restart, which starts with a fresh reader, would not be exact."""
    models = []
    warm_reader = create_reader()
    for _ in range(2):
        warm_reader.read_message(encode_json([{"b": 1.0, "a": 2.0}], [0]))
    for reader in (warm_reader, create_reader()):
        batch = reader.read_message(encode_json(rows, [*range(len(rows))]))
        models.append(LiquidClassifier(seed=0, n_voters=2, hidden=(4,)))
        models[-1].learn_many(batch.rows, batch.y)
    assert models[0].to_bytes() == models[1].to_bytes()


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"", "malformed", "line 1"),
        (b'{"X": [\n{"a": 1,}], "y": [1]}', "malformed", "line 2"),
        (b'{"x": {"a": "\\ud800"}, "y": 1}', "malformed", "surrogate"),
        (b'[{"a": 1}]', "invalid", "object"),
        (b'{"X": [{"a": 1}]}', "invalid", '"y"'),
        (b'{"y": [1]}', "invalid", '"X"'),
        (b'{"X": {"a": 1}, "y": 1}', "invalid", "$.X"),
        (b'{"X": [[1, 2]], "y": [1]}', "invalid", "X[0]"),
        (b'{"X": [{"a": 1}], "x": {"a": 1}, "y": [1]}', "invalid", "not both"),
        (b'{"X": [{"a": 1}], "y": [1, 2]}', "invalid", '"y" has 2 values for 1 rows'),
        (b'{"X": [{"a": 1}], "y": [NaN]}', "invalid", "$.y[0]"),
        (b'{"X": [{"a": 1}], "y": [1], "observ": true}', "invalid", "observ"),
        (b'{"x": ' + b'{"a": ' * 40 + b"1" + b"}" * 40 + b', "y": 1}', "limit", "nested more than 32"),
        (b'{"X": [{"a": 1}], "y": [1], "w": [1, 2]}', "invalid", '"w" has 2 values for 1 labels'),
        (b'{"x": {"a": 1}, "y": 1, "w": -1}', "invalid", "$.w"),
        (b'{"ids": [1, 2], "y": [1]}', "invalid", "2 ids"),
        (b'{"x": {"a": ' + b"[" * 5000 + b"]" * 5000 + b'}, "y": 1}', "limit", "nested"),
        (b'{"x": {"a": ' + b"[" * 10**6, "limit", "nested"),
        (encode_json([{}] * 10_001, [1] * 10_001), "limit", "max_rows"),
        (encode_arrow([{"a": 1}] * 10_001, [1] * 10_001), "limit", "max_rows"),
        (serialize_table(TABLE.drop_columns("y")), "invalid", '"y"'),
        (serialize_table(TABLE.set_column(3, "y", pa.array([1, None]))), "invalid", "labels"),
        (
            serialize_table(TABLE.append_column("list", pa.array([[1], [2]], pa.list_view(pa.int8())))),
            "invalid",
            "'list'",
        ),
        (serialize_table(pa.table({"a": pa.ListArray.from_arrays([0, 10**8], pa.nulls(10**8))})), "limit", "unpacked"),
        (serialize_table(TABLE.append_column("a", TABLE["a"])), "invalid", "same name"),
        (serialize_table(TABLE)[:-20], "malformed", "Arrow"),
        (serialize_table(TABLE) * 2, "malformed", "follow the end"),
        (serialize_table(pa.table({"a": np.zeros(3 * 10**6)}), compression="zstd"), "limit", "unpacked"),
        (
            serialize_table(pa.table({"a": pa.DictionaryArray.from_arrays([0] * 9000, ["w" * 10**5])})),
            "limit",
            "unpacked",
        ),
        (pl.DataFrame({"a": ["w" * 10**5]})[[0] * 9000].write_ipc_stream(None).getvalue(), "limit", "max_body_bytes"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_invalid_message_error_states_code_and_cause(body, code, cause):
    with pytest.raises(RejectedError) as exc_info:
        create_reader().read_message(body)
    assert exc_info.value.code == code, exc_info.value
    assert cause in str(exc_info.value)


def test_brackets_inside_strings_do_not_count_as_nesting():
    rows = [{"text": '\\"{[' * 2000 + "\\"}] * 10
    assert len(create_reader(max_rows=10).read_message(encode_json(rows, [0] * 10)).rows) == 10


@pytest.mark.parametrize("encoding", [*BODIES_BY_ENCODING, "block"])
def test_corrupted_message_is_decoded_or_raises_rejected_error(encoding):
    rng = random.Random(0)
    reader = create_reader()
    valid_body = BODIES_BY_ENCODING.get(encoding) or encode_arrow([{"a": 1.0, "b": 2.0}] * 2, Y)
    rejected_count = 0
    for _ in range(300):
        body = bytearray(valid_body)
        for _ in range(rng.randint(1, 3)):
            body[rng.randrange(len(body))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        try:
            batch = reader.read_message(bytes(body))
            assert len(batch.rows) == len(batch.y)
        except RejectedError:
            rejected_count += 1
    assert rejected_count
