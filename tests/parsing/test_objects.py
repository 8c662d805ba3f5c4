"""JSON objects in strings, and lists of objects."""

import json
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_stream import LiquidClassifier
from liquid_stream.parsing.objects import extract_fields
from tests.streams import compute_accuracy, train_in_batches


def test_json_string_is_read_like_the_object():
    risks = np.random.default_rng(0).uniform(0, 1000, 800).round(1)
    y = risks > 500
    details = [{"risk": risk, "device": {"os": "ab"[i % 2]}} for i, risk in enumerate(risks.tolist())]
    nested_rows = [{"details": value} for value in details]
    frame = pd.DataFrame({"details": map(json.dumps, details)})
    string_model = train_in_batches(LiquidClassifier(seed=0), frame[:600], y[:600])
    nested_model = train_in_batches(LiquidClassifier(seed=0), nested_rows[:600], y[:600])
    assert string_model.kinds == {"details": "object", "details.device.os": "category", "details.risk": "number"}
    assert (string_model.missing, string_model.column_problems) == ({}, [])
    assert compute_accuracy(string_model, frame[600:], y[600:]) > 0.97
    expected = nested_model.explain_many(nested_rows).probabilities
    for model in string_model, nested_model:
        for X in frame, nested_rows:
            with warnings.catch_warnings(action="error"):
                np.testing.assert_array_equal(model.explain_many(X).probabilities, expected)


@pytest.mark.parametrize(
    "convert_rows",
    [
        lambda rows: rows,
        pa.Table.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_pandas(),
        lambda rows: [{"items": json.dumps(row["items"])} for row in rows],
        lambda rows: [{"order": json.dumps(row)} for row in rows],
    ],
    ids=["dicts", "arrow", "pandas", "json", "json in json"],
)
def test_total_of_a_list_of_objects_is_learned(convert_rows):
    rng = np.random.default_rng(0)
    prices = [rng.uniform(1, 100, rng.integers(5)).round(2).tolist() for _ in range(800)]
    rows = [{"items": [{"price": price} for price in row_prices]} for row_prices in prices]
    y = np.array([sum(row_prices) > 100 for row_prices in prices])
    model = train_in_batches(LiquidClassifier(seed=0), convert_rows(rows[:600]), y[:600], 100)
    names = [name.removeprefix("order.") for name in model.features]
    assert names == ["items", "items.price.max", "items.price.mean", "items.price.min", "items.price.sum"]
    assert compute_accuracy(model, convert_rows(rows[600:]), y[600:]) > 0.95


@given(st.lists(st.none() | st.integers(-(10**6), 10**6), max_size=6), st.sampled_from([int, float, str]))
def test_aggregates_match_numpy(values, convert_number):
    items = [{"fee": {"cents": None if value is None else convert_number(value)}, "sku": 7} for value in values]
    item_count, fields = extract_fields("items", items)
    numbers = [value for value in values if value is not None]
    functions = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max} if numbers else {}
    assert item_count == len(values)
    assert fields.pop("items.sku", []) == ["7"] * len(values)
    assert fields == {f"items.fee.cents.{name}": function(numbers) for name, function in functions.items()}


def test_list_of_objects_gives_its_latest_date_and_its_words():
    items = [{"at": "1970-01-03", "tags": ["red", "n/a"]}, None, {"at": "1970-01-02", "tags": ["big"]}]
    assert extract_fields("x", items) == (3, {"x.at.latest": 2 * 86_400, "x.tags": ["red", "big"]})


@pytest.mark.parametrize("kind", ["text", "category", "ignored"])
def test_declared_kind_keeps_a_json_string_whole(kind):
    model = LiquidClassifier(columns={"details": kind})
    model.learn_many([{"details": '{"risk": 1}'}] * 10, [0, 1] * 5)
    assert model.kinds == {"details": kind}


@pytest.mark.parametrize(("majority", "odd", "expected_kind"), [(1.5, '{"a": 1}', "number"), ('{"a": 1}', 1.5, "object")])
def test_minority_value_is_dropped_and_counted(majority, odd, expected_kind):
    model = LiquidClassifier()
    model.learn_many([{"x": odd}, *[{"x": majority}] * 9], [0, 1] * 5)
    model.learn_one({"x": odd}, 0)
    assert model.kinds["x"] == expected_kind
    (problem,) = model.column_problems
    assert str(problem).startswith("x: 2 value(s) did not match")
