"""Integers that may be ids and quoted digits that may be amounts, which are read both as numbers and as categories."""

import decimal
import json

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.messages import MessageReader
from liquid_service.serving.api.tensors import RawTensor, Tensor, decode_tensor_rows
from liquid_service.settings import Settings
from liquid_stream import LiquidClassifier
from liquid_stream.parsing.hashing import hash_category
from liquid_stream.parsing.rows import Rows
from liquid_stream.schema.columns import ColumnRegistry
from liquid_stream.schema.identifier_detector import MAX_MINORITY_ROWS
from liquid_stream.schema.schema import Schema
from tests.streams import compute_accuracy, load_shuffled_digits, train_in_batches

LARGE_ID = 1_800_000_000_000_000_000


def generate_ids(row_count, id_count=100):
    """Return integer ids, and labels that are a random function of the id."""
    rng = np.random.default_rng(0)
    ids = rng.integers(id_count, size=row_count)
    return ids, rng.integers(2, size=id_count)[ids]


def encode_stream(X, y, batch_size=256):
    schema = Schema()
    for start in range(0, len(y), batch_size):
        schema.encode_training_batch(X[start : start + batch_size], y[start : start + batch_size])
    return schema


@pytest.mark.parametrize("batch_size", [64, 1200])
@pytest.mark.parametrize(
    "convert_ids", [lambda ids: 7 * ids, lambda ids: ids.astype(float), lambda ids: LARGE_ID + ids]
)
def test_integer_ids_are_learned_like_quoted_ids(convert_ids, batch_size):
    ids, y = generate_ids(1500)
    X = pd.DataFrame({"tenant": convert_ids(ids)})
    model = train_in_batches(LiquidClassifier(seed=0), X[:1200], y[:1200], batch_size)
    assert (model.kinds, model.secondary_kinds, model.missing) == ({"tenant": "number"}, {"tenant": "category"}, {})
    assert compute_accuracy(model, X[1200:], y[1200:]) > 0.98


def test_name_is_sufficient_for_a_recurring_id_even_in_a_wide_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(256, size=(200, 784))).assign(card_id=rng.integers(50, size=200))
    X = X.assign(order_id=rng.permutation(200), paid=rng.integers(50, size=200))
    schema = encode_stream(X, rng.integers(2, size=200), 50)
    assert schema.get_secondary_kinds() == {"card_id": "category"}
    assert len(schema.identifier_detector.candidates) == 1


@pytest.mark.parametrize(
    "compute_rate",
    [
        lambda x: 0.5,
        lambda x: 0.02,
        lambda x: x / 200,
        lambda x: x > 90,
        lambda x: np.sin(x / 5) ** 2,
        lambda x: x == 0,
    ],
    ids=["noise", "rare", "linear", "step", "periodic", "zero"],
)
def test_integer_measurement_remains_a_number(compute_rate):
    rng = np.random.default_rng(0)
    x = rng.integers(200, size=6000) * (rng.random(6000) < 0.7)
    assert encode_stream(pd.DataFrame({"x": x}), rng.random(6000) < compute_rate(x)).get_secondary_kinds() == {}


def test_pixels_remain_numbers():
    assert encode_stream(*load_shuffled_digits()).get_secondary_kinds() == {}


def test_detector_releases_a_column_that_has_fractions_or_enough_evidence():
    rng = np.random.default_rng(0)
    row_count = 3 * MAX_MINORITY_ROWS
    X = pd.DataFrame({"count": rng.integers(99, size=row_count), "amount": np.arange(row_count) // 300 / 2})
    detector = encode_stream(X, rng.integers(2, size=row_count)).identifier_detector
    assert len(detector.candidates) == len(detector.entries) == 0


def test_declared_kind_is_the_only_reading():
    ids, y = generate_ids(300)
    X = pd.DataFrame({"card_id": ids, "cents": ids.astype(str), "shop_id": ids.astype(str)})
    columns = {"card_id": "number", "cents": "category"}
    assert train_in_batches(LiquidClassifier(columns=columns), X, y, 100).secondary_kinds == {}
    model = train_in_batches(LiquidClassifier(), X, y, 100)
    assert model.secondary_kinds == {"card_id": "category", "cents": "number"}
    model.columns = columns
    assert train_in_batches(model, X, y, 100).secondary_kinds == {}


def test_quoted_amount_is_learned_as_a_number_and_a_quoted_sequence_is_not_used():
    cents = np.random.default_rng(0).integers(100_000, size=1500)
    X = pd.DataFrame({"amountCents": cents, "offset": 10**12 + np.arange(1500)}).astype(str)
    y = cents > 40_000
    model = train_in_batches(LiquidClassifier(seed=0), X[:1200], y[:1200])
    assert compute_accuracy(model, X[1200:], y[1200:]) > 0.98
    assert [problem[:2] for problem in model.column_problems] == [("offset", "unique")]


def test_shift_between_ids_has_no_direction():
    X = pd.DataFrame({"shop_id": np.random.default_rng(0).integers(5, size=600)})
    model = train_in_batches(LiquidClassifier(seed=0), X, X["shop_id"] % 2)
    assert list(map(str, model.shifts(X.replace({0: 1, 4: 3})))) == ["shop_id: other values"]


def test_single_rows_batches_of_one_and_reloaded_models_are_identical():
    ids, y = generate_ids(400, 30)
    rows = [{"tenant": int(value), "cents": str(value * 7 % 11), "n": i % 3} for i, value in enumerate(ids)]
    rows[350]["tenant"] = "guest"
    rows[360]["tenant"] = np.nan
    rows[370]["cents"] = "free"
    row_model = LiquidClassifier(seed=0, hidden=(4,))
    batch_model = LiquidClassifier(seed=0, hidden=(4,))
    for index, (row, label) in enumerate(zip(rows, y.tolist(), strict=True)):
        row_model.learn_one(row, label)
        batch_model.learn_many([row], [label])
        if index == 40:
            batch_model = LiquidClassifier.from_bytes(batch_model.to_bytes())
    assert row_model.secondary_kinds == {"cents": "number", "tenant": "category"}
    assert row_model._model.row_predictor.encode_row(rows[0]) is not None
    assert row_model.to_bytes() == batch_model.to_bytes()
    assert row_model.missing == {"tenant": 1}


@settings(max_examples=20)
@given(st.lists(st.integers(2**53, 2**63 - 1) | st.integers(0, 9), min_size=2, max_size=4), st.booleans())
def test_integer_categories_equal_their_text_in_every_format(ids, is_negative):
    ids = [-value for value in ids] if is_negative else ids
    frame = pd.DataFrame({"id": ids, "x": 0.5})
    with_null = pa.table({"id": [*ids, None]})
    for X in (
        frame.to_dict("records"),
        [{"id": np.int64(value), "x": 1} for value in ids],
        [{"id": decimal.Decimal(value)} for value in ids],
        frame,
        frame[["id"]],
        frame.assign(note="a"),
        frame.astype({"id": "category"}),
        pl.from_pandas(frame),
        pa.table(frame),
        with_null,
        with_null.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
    ):
        parsed = ColumnRegistry({"id": "category", "note": "ignore"}).parse_rows(Rows.from_input(X), 10)
        (column,) = parsed.column_keys
        keys = np.frombuffer(column.keys, np.int64)[column.rows.argsort()]
        assert keys.tobytes() == b"".join(hash_category(str(value)) for value in ids)


def test_large_integers_are_exact_in_json_messages_and_tensors():
    ids = [LARGE_ID + 1, LARGE_ID + 2]
    reader = MessageReader(Settings())
    body = json.dumps({"X": [{"id": value, "x": 0.5} for value in ids], "y": [0, 1]}).encode()
    batches = [reader.read_message(body).rows for _ in range(3)]  # repeated names select the numeric decoder
    tensors = [Tensor("id", [2], "INT64", data=ids), Tensor("x", [2], "FP64", data=[0.5, 0.5])]
    raw_tensors = msgspec.json.decode(msgspec.json.encode(tensors), type=list[RawTensor])
    batches.append(decode_tensor_rows(raw_tensors, b"", None, {"id": "category"}, reader.limits))
    assert [rows.get_non_numeric_values("id") for rows in batches] == [ids] * 4


@pytest.mark.parametrize("make_value", [lambda i: 2**100 + i, lambda i: [LARGE_ID + i] * (i % 5 + 1)])
def test_ids_beyond_the_numeric_range_and_lists_of_large_ids_are_exact(make_value):
    ids, y = generate_ids(500, 20)
    rows = [{"x": make_value(int(value))} for value in ids]
    assert compute_accuracy(train_in_batches(LiquidClassifier(seed=0), rows, y), rows, y) == 1


@pytest.mark.parametrize("convert_frame", [lambda frame: frame, pa.table])
def test_categorical_dtype_of_integers_is_a_category(convert_frame):
    ids, y = generate_ids(800)
    frame = pd.DataFrame({"shop": pd.Categorical([None, *ids[1:]])})
    model = LiquidClassifier(seed=0)
    model.learn_many(convert_frame(frame), y)
    assert (model.kinds, model.secondary_kinds, model.missing) == ({"shop": "category"}, {}, {"shop": 1})
    assert compute_accuracy(model, pd.DataFrame({"shop": ids}), y) > 0.98


def test_repeated_rows_do_not_make_measurements_look_like_ids():
    X, y = load_shuffled_digits()
    is_selected = np.asarray(y) < 2
    model = LiquidClassifier(seed=0)
    for _ in range(5):
        train_in_batches(model, X[is_selected], y[is_selected])
    assert model.secondary_kinds == {}
