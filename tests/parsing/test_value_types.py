"""Python and Arrow types, scripts without spaces, and the limits on the length of a value."""

import datetime as dt
import enum
import ipaddress

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from liquid_stream import LiquidClassifier
from liquid_stream.parsing.hashing import MAX_TAGS, hash_text
from liquid_stream.parsing.literals import MAX_TEXT_LENGTH, parse_literal
from tests.streams import compute_accuracy, train_in_batches

Plan = enum.Enum("Plan", ["FREE", "PAID"])
Colour = enum.Enum("Colour", {"R": "red", "B": "blue"})
Y = np.random.default_rng(0).integers(2, size=200).tolist()


@pytest.mark.parametrize(
    ("values", "equivalent_values", "expected_kind"),
    [
        (pd.cut([0, 1], [-1, 0, 1]), ["(-1, 0]", "(0, 1]"], "category"),
        ([pd.Interval(0, 1, "both"), pd.Interval(2, 3, "both")], ["[0; 1]", "[2; 3]"], "category"),
        (pd.PeriodIndex(["2024-01", "2024-06"], freq="M"), ["2024-01-01", "2024-06-01"], "date"),
        (list(Plan), ["FREE", "PAID"], "category"),
        (list(Colour), ["red", "blue"], "category"),
        (list(map(ipaddress.ip_address, ["10.0.0.1", "::1"])), ["10.0.0.1", "::1"], "category"),
        (["192.168.100.101", "192.168.100.102"], ["192.168.100.101", "192.168.100.102"], "category"),
        ([dt.timedelta(0), dt.timedelta.max], [0, 8.64e13], "number"),
        (pd.array([1, 2], pd.ArrowDtype(pa.decimal128(9, 2))), [1, 2], "number"),
    ],
)
def test_value_is_read_like_its_plain_equivalent(values, equivalent_values, expected_kind):
    model = train_in_batches(LiquidClassifier(seed=0), pd.DataFrame({"x": values}).take(Y), Y)
    assert (model.kinds, model.secondary_kinds) == ({"x": expected_kind}, {})
    assert model.predict_many([{"x": value} for value in equivalent_values]).tolist() == [0, 1]


def test_lazy_frame_is_collected():
    frame = pl.DataFrame({"plan": [["free", "paid"][label] for label in Y]})
    model = LiquidClassifier(seed=0)
    model.learn_many(frame.lazy(), Y)
    assert model.predict_many(frame.lazy()).to_list() == Y
    assert model.predict_proba_many(frame.lazy()).equals(model.predict_proba_many(frame))


@pytest.mark.parametrize(
    ("data_type", "extreme_value"),
    [(pa.timestamp("ms"), 2**63 - 1), (pa.timestamp("s", "UTC"), 2**62), (pa.date32(), 2**31 - 1)],
)
def test_out_of_range_date_in_a_frame_is_dropped(data_type, extreme_value):
    table = pa.table({"at": pa.array([*range(9), extreme_value], data_type)})
    for X in table, table.to_pandas(date_as_object=False):
        model = LiquidClassifier()
        model.learn_many(X, Y[:10])
        assert model.missing == {"at": 1}
        assert [problem[:2] for problem in model.column_problems] == [("at", "invalid")]


@pytest.mark.parametrize(
    ("text", "expected_type"),
    [
        ("很好\uff0c喜欢", "sentence"),
        ("物流太慢了", "sentence"),
        ("这个app很好用", "sentence"),
        ("遅い、返金して", "sentence"),
        ("ส่งช้า มากเลย", "sentence"),
        ("ខ្ញុំចង់បានលុយវិញ", "sentence"),
        ("ပိုက်ဆံပြန်လိုချင်တယ်", "sentence"),
        ("北京市", "word"),
        ("家用电器", "word"),
        ("ภูเก็ต", "word"),
    ],
)
def test_sentence_without_spaces_is_distinguished_from_a_name(text, expected_type):
    assert parse_literal(text).value_type == expected_type


@pytest.mark.parametrize(("first_letter", "separator"), [(0x4E00, "\uff0c"), (0x1780, " "), (0x1000, "\u104a")])
def test_short_clauses_without_spaces_are_learned_as_text(first_letter, separator):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=700)
    keywords = [chr(first_letter + 30) * 4, chr(first_letter + 31) * 4]
    fillers = ["".join(map(chr, first_letter + rng.integers(30, size=5))) for _ in y]
    rows = [{"review": filler + separator + keywords[label]} for filler, label in zip(fillers, y, strict=True)]
    model = train_in_batches(LiquidClassifier(seed=0), rows[:600], y[:600])
    assert model.kinds == {"review": "text"}
    assert compute_accuracy(model, rows[600:], y[600:]) > 0.95


def test_long_text_and_long_list_are_truncated_and_counted():
    text = "where is my card ".ljust(MAX_TEXT_LENGTH)
    assert hash_text(text + "unread") == hash_text(text) != hash_text(text[:-4] + "read")
    assert hash_text(["a"] * MAX_TAGS + ["b"]) == hash_text(["a"])
    model = train_in_batches(LiquidClassifier(), [{"note": "where is my card"}] * 20, Y[:20], 10)
    for value in [text] * 4 + [text + "unread"] * 2:
        model.learn_one({"note": value}, 0)
    (problem,) = model.column_problems
    assert str(problem).startswith("note: 2 value(s) were truncated to 100,000 characters")
