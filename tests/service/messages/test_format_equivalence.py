"""The same rows produce the same model and the same predictions in every input format."""

import datetime as dt
import io
import json

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.client import encode_arrow, encode_json
from liquid_service.messages import MessageReader
from liquid_service.messages.json_values import to_json_value
from liquid_service.serving.api.tensors import RawTensor, Tensor, decode_tensor_rows
from liquid_service.settings import Settings
from liquid_stream import LiquidClassifier
from liquid_stream.datasets import FileStream

READER = MessageReader(Settings())
NUMBERS = st.floats(-1e6, 1e6, allow_subnormal=False)
VALUE_STRATEGIES = {
    "amount": NUMBERS,
    "count": st.integers(-5, 5),
    "flag": st.booleans(),
    "plan": st.sampled_from(["gold", "Gold ", "früh", "A", "a", "n/a"]),
    "id": st.integers(0, 10**9).map("u{}".format),
    "note": st.lists(st.sampled_from(["where", "is", "my", "card?", "été"]), min_size=3, max_size=6).map(" ".join),
    "born": st.datetimes(dt.datetime(1950, 1, 1), dt.datetime(2030, 1, 1)).map(
        lambda time: time.replace(microsecond=0)
    ),
    "emb": st.lists(NUMBERS, min_size=3, max_size=3),
    "tags": st.lists(st.sampled_from(["red", "big", "on sale"]), min_size=1, max_size=3),
    "user": st.fixed_dictionaries({"age": st.integers(0, 99), "city": st.sampled_from(["Bern", "Rome"])}),
}


@st.composite
def draw_labelled_rows(draw):
    names = draw(st.lists(st.sampled_from(list(VALUE_STRATEGIES)), min_size=1, unique=True))
    complete_row = st.fixed_dictionaries(
        {name: VALUE_STRATEGIES[name].filter(lambda value: value != "n/a") for name in names}
    )
    nullable_row = st.fixed_dictionaries({name: st.none() | VALUE_STRATEGIES[name] for name in names})
    rows = [draw(complete_row), *draw(st.lists(nullable_row, min_size=1, max_size=12))]
    labels = ["yes", "no", *draw(st.lists(st.sampled_from(["yes", "no"]), min_size=12, max_size=12))]
    return rows, labels[: len(rows)]


def decode_training_batch(body):
    batch = READER.read_message(body)
    return batch.rows, batch.y


def read_file(path):
    return next(FileStream(path, "y").batches(1000))


def create_small_model():
    return LiquidClassifier(seed=0, n_voters=2, hidden=(4,))


def convert_to_all_formats(rows, y, directory):
    """Return (X, y) after a round trip through each input format, by the format's name."""
    table = pa.Table.from_pylist(rows)
    labelled_rows = to_json_value([row | {"y": label} for row, label in zip(rows, y, strict=True)])
    pyarrow.parquet.write_table(table.append_column("y", pa.array(y)), directory / "rows.parquet")
    (directory / "rows.json").write_text(json.dumps(labelled_rows))
    flat_frame = pd.json_normalize(labelled_rows).map(
        lambda value: json.dumps(value) if isinstance(value, list) else value
    )
    flat_frame.to_csv(directory / "rows.csv", index=False)
    return {
        "sparse dicts": (
            [{name: value for name, value in reversed(row.items()) if value is not None} for row in rows],
            y,
        ),
        "pandas": (pd.DataFrame(rows), y),
        "polars": (pl.from_arrow(table), y),
        "pyarrow": (table, y),
        "json": decode_training_batch(encode_json(rows, y)),
        "json of a frame": decode_training_batch(encode_json(pd.DataFrame(rows), y)),
        "arrow": decode_training_batch(encode_arrow(rows, y)),
        "served rows": (json.loads(json.dumps(READER.read_predict_request(encode_arrow(rows)).get_json_rows())), y),
        **{name: read_file(directory / f"rows.{name}") for name in ("parquet", "csv")},
        "json file": read_file(directory / "rows.json"),
    }


@settings(max_examples=40)
@given(draw_labelled_rows())
def test_all_input_formats_produce_the_same_model(tmp_path_factory, table):
    def train_model(X, y):
        model = create_small_model()
        for _ in range(3):
            model.learn_many(X, y)
        return model

    rows, y = table
    reference = train_model(rows, y)
    expected = reference.explain_many(rows).probabilities.tolist()
    assert [list(reference.predict_proba_one(row).values()) for row in rows] == expected
    for format_name, (X, labels) in convert_to_all_formats(rows, y, tmp_path_factory.getbasetemp()).items():
        model = train_model(X, labels)
        assert model.kinds == reference.kinds, format_name
        assert model.features == reference.features, format_name
        assert model.explain_many(rows).probabilities.tolist() == expected, format_name
        assert reference.explain_many(X).probabilities.tolist() == expected, format_name


@settings(max_examples=25)
@given(draw_labelled_rows())
def test_learn_one_matches_single_row_messages(table):
    direct_model = create_small_model()
    message_model = create_small_model()
    for row, label in zip(*table, strict=True):
        direct_model.learn_one(row, label)
        message_model.learn_many(*decode_training_batch(encode_json([row], [label])))
    assert (direct_model.kinds, direct_model.features) == (message_model.kinds, message_model.features)
    assert direct_model.predict_proba_many(table[0]).equals(message_model.predict_proba_many(table[0]))


@settings(max_examples=15)
@given(draw_labelled_rows())
def test_open_inference_tensors_match_library_predictions(table):
    rows, y = table
    flat_frame = pd.json_normalize(to_json_value(rows)).astype(object)
    model = create_small_model()
    model.learn_many(rows, y)
    tensors = []
    for name, kind in model.kinds.items():
        values = flat_frame[name].where(flat_frame[name].notna(), None).tolist()
        if kind == "vector":
            tensors.append(Tensor(name, [len(y), 3], "FP64", data=[value or [None] * 3 for value in values]))
        elif kind == "number":
            numbers = [None if value is None else float(value) for value in values]
            tensors.append(Tensor(name, [len(y)], "FP64", data=numbers))
        else:
            texts = [json.dumps(value) if isinstance(value, list) else value for value in values]
            tensors.append(Tensor(name, [len(y)], "BYTES", data=texts))
    raw_tensors = msgspec.json.decode(msgspec.json.encode(tensors), type=list[RawTensor])
    X = decode_tensor_rows(raw_tensors, b"", None, model.kinds, READER.limits)
    assert model.explain_many(X).probabilities.tolist() == model.explain_many(rows).probabilities.tolist()


@pytest.mark.parametrize("index", [["id"], ["id", "shop"]])
def test_pandas_index_is_not_a_feature(index, tmp_path):
    frame = pd.DataFrame({"id": [7, 3], "shop": ["a", "b"], "x": [1.0, 2.0], "y": [0, 1]}).set_index(index)
    frame.to_parquet(tmp_path / "rows.parquet")
    sink = io.BytesIO()
    frame.to_feather(sink)
    table = pa.Table.from_pandas(frame.drop(columns="y"))
    for X, y in decode_training_batch(sink.getvalue()), read_file(tmp_path / "rows.parquet"), (table, [0, 1]):
        model = LiquidClassifier()
        model.learn_many(X, y)
        assert set(model.kinds) == {"x", "shop"} - set(index)


def test_arrow_file_batches_are_located_through_the_footer():
    frame = pl.DataFrame({"plan": ["a", "b"], "y": [0, 1]}, schema_overrides={"plan": pl.Categorical})
    polars_file = frame.write_ipc(None).getvalue()
    sink = io.BytesIO()
    with pa.ipc.new_file(sink, frame.to_arrow().schema) as writer:
        writer.write_table(frame.to_arrow())
    # Arrow JS writes no schema before the batches.
    schema_size = 8 + int.from_bytes(sink.getvalue()[12:16], "little")
    arrow_js_file = sink.getvalue()[:8] + bytes(schema_size) + sink.getvalue()[8 + schema_size :]
    for body in (polars_file, arrow_js_file):
        rows, y = decode_training_batch(body)
        assert rows.non_numeric_columns["plan"].values == ["a", "b"]
        assert y == [0, 1]


@pytest.mark.parametrize("encode", [encode_json, encode_arrow])
def test_sample_weights_do_not_collide_with_a_feature_named_w(encode):
    batch = READER.read_message(encode(pd.DataFrame({"w": [5.0, 6.0]}), [0, 1], w=np.array([0.5, 2])))
    assert batch.w == [0.5, 2]
    assert batch.rows.names == ("w",)
    assert batch.rows.values.tolist() == [[5], [6]]
