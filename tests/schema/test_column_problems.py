"""The report of the columns that a model cannot use."""

import base64

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from liquid_stream import Limits, LiquidClassifier
from tests.streams import train_in_batches

RNG = np.random.default_rng(0)
ROW_COUNT = 320
Y = RNG.integers(2, size=ROW_COUNT)


def encode_connect_decimal(unscaled_value):
    return base64.b64encode(unscaled_value.to_bytes(unscaled_value.bit_length() // 8 + 1, signed=True)).decode()


def generate_row(index):
    cents = int(RNG.integers(100, 100_000))
    unusable_values = {
        "price": encode_connect_decimal(cents),
        "total": {"scale": 2, "value": encode_connect_decimal(cents * 1000)},
        "null": None,
        "marker": "n/a",
        "request": f"r{index}",
        "sequence": index,
        "version": "v1",
    }
    usable_values = {
        "amount": cents / 100,
        "quoted": str(cents),
        "brand": ["iPad", "eBay", "Acme", "IKEA"][index % 4],
        "shop": f"s{cents % 200}",
        "at": f"2026-03-01T{index // 60:02}:{index % 60:02}:00Z",
        "rare": 1 if index % 9 == 0 else None,
        "user": {"age": cents % 80} if index > 40 else None,
        "note": f"order {index} is late",
        "secret": None,
    }
    return unusable_values | usable_values


ROWS = [generate_row(index) for index in range(ROW_COUNT)]


@pytest.mark.parametrize(
    ("X", "batch_size"), [(ROWS, 1), (ROWS, ROW_COUNT), (pd.DataFrame(ROWS), 32), (pa.Table.from_pylist(ROWS), 32)]
)
def test_only_unusable_columns_are_reported_with_their_cause(X, batch_size):
    model = LiquidClassifier(seed=0, hidden=(4,), columns={"secret": "ignore"})
    problems = train_in_batches(model, X, Y, batch_size).column_problems
    assert {problem.column: problem.cause for problem in problems} == {
        "price": "base64",
        "total.value": "base64",
        "total.scale": "constant",
        "null": "missing",
        "marker": "missing",
        "request": "unique",
        "sequence": "clock",
        "version": "constant",
    }
    assert "decimal.handling.mode" in problems[0].message
    assert LiquidClassifier.from_bytes(model.to_bytes()).column_problems == model.frozen().column_problems == problems


def test_empty_numeric_column_is_reported_until_it_has_a_value():
    model = LiquidClassifier()
    assert model.column_problems == []
    model.learn_many(pd.DataFrame({"x": RNG.normal(size=40), "empty": np.nan}), Y[:40])
    assert [problem[:2] for problem in model.column_problems] == [("empty", "missing")]
    model.learn_one({"empty": 1.5}, 0)
    assert model.column_problems == []


def test_feature_limit_is_reported():
    model = LiquidClassifier(limits=Limits(features=1))
    model.learn_one({"a": 1}, 0)
    model.learn_one({"b": 1, "c": None}, 1)
    assert [problem[:2] for problem in model.column_problems] == [("(other columns)", "limit")]
