"""A file's columns have the kinds that the library infers from the same table."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.cli import main
from liquid_stream import LiquidClassifier
from liquid_stream.datasets import FileStream
from liquid_stream.datasets.files import csv_reader


def learn_table(X, y):
    model = LiquidClassifier(seed=0, n_voters=2, hidden=(4,))
    model.learn_many(X, y)
    return model


def write_frame(frame, path):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False)
    return path


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32 - 1), word_count=st.integers(0, 40), word=st.sampled_from(["A/5 21171", "LINE"]))
def test_csv_with_digits_and_words_gives_the_model_of_its_data_frame(tmp_path_factory, seed, word_count, word):
    rng = np.random.default_rng(seed)
    tickets = rng.permutation([word] * word_count + list(map(str, rng.integers(113_800, 113_810, 40 - word_count))))
    table = pd.DataFrame({"ticket": tickets, "label": rng.integers(0, 2, 40)})
    path = write_frame(table, tmp_path_factory.getbasetemp() / "tickets.csv")
    X = pd.read_csv(path).drop(columns="label")
    expected_model = learn_table(X, table["label"])
    model = learn_table(*next(FileStream(path, "label").batches()))
    assert model.features == expected_model.features
    assert model.predict_proba_many(X).equals(expected_model.predict_proba_many(X))


def test_late_code_makes_a_column_of_digits_a_category(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "MAX_ROW_BYTES", 256)
    tickets = [*map(str, range(500)), "A/5 21171"]
    stream = FileStream(write_frame(pd.DataFrame({"ticket": tickets, "label": "a"}), tmp_path / "data.csv"), "label")
    assert stream.columns == {"ticket": "category"}
    assert stream.notes == ["Column 'ticket' was read as categories, because 'A/5 21171' is not a number."]
    assert [ticket for X, _ in stream.batches() for ticket in X["ticket"]] == tickets


@pytest.mark.parametrize("name", ["data.csv", "data.jsonl", "data.parquet"])
def test_large_integers_are_exact(tmp_path, name):
    ids = [1_800_000_000_000_000_001, 1_800_000_000_000_000_002, None, 7]
    frame = pd.DataFrame({"card_id": pd.Series(ids, dtype=object), "label": "a"})
    X, _ = next(FileStream(write_frame(frame, tmp_path / name), "label").batches())
    assert X["card_id"].tolist() == ids


@pytest.mark.parametrize(
    ("name", "encode_amount"),
    [
        ("quoted.jsonl", str),
        ("object.csv", lambda amount: json.dumps({"risk": amount})),
        ("list.jsonl", lambda amount: [{"price": amount}]),
    ],
)
def test_commands_learn_and_predict_from_encoded_amounts(tmp_path, name, encode_amount):
    amounts = np.random.default_rng(0).integers(0, 100_000, 600)
    frame = pd.DataFrame({"x": list(map(encode_amount, amounts.tolist())), "label": amounts > 50_000})
    train_path = write_frame(frame[:400], tmp_path / name)
    test_path = write_frame(frame[400:], tmp_path / f"test-{name}")
    snapshot = str(tmp_path / "model.liquid")
    output_path = tmp_path / "predictions.csv"
    assert main(["evaluate", str(train_path), "--forest-rows", "0", "--save", snapshot]) == 0
    assert main(["predict", str(test_path), "--snapshot", snapshot, "--output", str(output_path)]) == 0
    assert np.mean(pd.read_csv(output_path)["prediction"] == (amounts[400:] > 50_000)) > 0.9


def test_field_of_a_json_string_can_be_declared(tmp_path):
    path = write_frame(pd.DataFrame({"details": ['{"zip": 10115}'], "label": "a"}), tmp_path / "data.csv")
    stream = FileStream(path, "label", columns={"details.zip": "category"})
    assert (stream.columns, stream.declared_kinds) == ({"details": "object"}, {"details.zip": "category"})
