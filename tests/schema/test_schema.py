"""The conversion of input rows to features."""

import datetime as dt
import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from liquid_stream import InputError, LimitError, Limits, LiquidClassifier
from liquid_stream.schema.features import DerivedFeature
from liquid_stream.schema.schema import Schema
from tests.streams import compute_accuracy, generate_blobs, train_in_batches

VALUES = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["a", "b", "1.5", ""])
ROWS = st.dictionaries(st.sampled_from(["a", "b", "p2", "p10", 3, ("a", "b")]), VALUES)
BATCHES = st.lists(st.tuples(ROWS, st.sampled_from([0, 1, "x"])), min_size=1, max_size=5)
STREAMS = st.lists(BATCHES, min_size=1, max_size=6)


def decode_features(X):
    """Return the non-missing features of each row as a dict. A derived feature is named by its column and "="."""
    schema = Schema()
    row_count = X.shape[0] if hasattr(X, "shape") else len(X)
    batch, _, _ = schema.encode_training_batch(X, [0] * row_count)
    names = [f"{name.column}=" if isinstance(name, DerivedFeature) else name for name in schema.features.indices]
    block, _ = schema.build_unmasked_block(batch, slice(0, len(batch)))
    return [
        {names[index]: value for index, value in zip(block.feature_indices, row, strict=True) if not np.isnan(value)}
        for row in block.values.T
    ]


@given(STREAMS)
def test_any_stream_gives_valid_probabilities_regardless_of_key_order(stream):
    model = LiquidClassifier(seed=0)
    reversed_model = LiquidClassifier(seed=0)
    for batch in stream:
        X = [x for x, _ in batch]
        y = [label for _, label in batch]
        model.learn_many(X, y)
        reversed_model.learn_many([dict(reversed(x.items())) for x in X], y)
        verdict = model.explain_many(X)
        assert verdict.probabilities.min() >= 0
        np.testing.assert_allclose(verdict.probabilities.sum(1), 1, rtol=1e-9)
        np.testing.assert_array_equal(verdict.probabilities, reversed_model.explain_many(X).probabilities)
        assert ((verdict.novelty >= 0) & (verdict.novelty <= 1)).all()


def test_all_backends_decode_to_the_same_values():
    day = dt.datetime(1970, 1, 2)
    records = [
        {"n": 1, "f": 0.5, "b": True, "s": "v1.5", "t": day, "d": day.date(), "gap": dt.timedelta(minutes=1)},
        dict.fromkeys(["n", "f", "b", "s", "t", "d", "gap"]),
    ]
    expected = [{"n": 1, "f": 0.5, "b": 1, "s=": 1, "t": 86400, "d": 86400, "gap": 60}, {}]
    frame = pd.DataFrame(records)
    with_time_zone = frame.assign(t=frame.t.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    arrow = pa.Table.from_pylist(records)
    for X in (
        records,
        frame,
        with_time_zone,
        frame.convert_dtypes(),
        frame.astype({"s": "category"}),
        pl.DataFrame(records),
        pl.from_pandas(with_time_zone),
        arrow,
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
    ):
        assert decode_features(X) == expected


def test_sparse_frames_decode_to_their_non_zeros():
    matrix = sparse.random(300, 2000, density=0.002, random_state=0, format="csr")
    expected = [dict(zip(row.indices.tolist(), row.data.tolist(), strict=True)) for row in matrix]
    assert (
        decode_features(pd.DataFrame.sparse.from_spmatrix(matrix))
        == decode_features(matrix)
        == decode_features(expected)
        == expected
    )


def test_sparse_block_contains_only_the_features_of_its_rows():
    X = [{f"w{i * 10 + j}": 1.0 for j in range(10)} for i in range(1000)]
    schema = Schema()
    batch, _, _ = schema.encode_training_batch(X, [0] * 1000)
    assert max(block.values.size for block in schema.iter_blocks(batch, 128)) <= 32 * 320


def test_features_are_indexed_in_natural_order():
    model = LiquidClassifier()
    model.learn_one({"p10": 1, "P3": 1, "p2": 1}, 0)
    model.learn_one({"a": 1}, 0)
    assert model.features == ("p2", "P3", "p10", "a")


def test_category_feature_differs_from_ngram_tuple():
    assert decode_features([{"a": "b", ("a", "b"): 2.0}]) == [{"a=": 1, ("a", "b"): 2}]


def test_new_features_and_classes_preserve_accuracy_on_old_ones():
    X, y = generate_blobs([5, 6], 600)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    X_new, y_new = generate_blobs([0, 1], 600)
    X_new = X_new.assign(a=np.arange(600.0), kind="new")[["kind", "a", *X_new.columns[::-1]]]
    train_in_batches(model, X_new, y_new)
    assert compute_accuracy(model, X, y) > 0.98


@pytest.mark.parametrize(
    ("X", "y", "error", "message"),
    [
        ([{"new": 1}, {"new": 2}], ["c"], InputError, "2 rows but y has 1"),
        ([{"new": 1}, {"new": 2}], ["c", None], InputError, "row 1 is missing"),
        ([{"new": 1}], [float("nan")], InputError, "row 0 is missing"),
        ([{"new": 1}], pd.Series([pd.NA]), InputError, "row 0 is missing"),
        ([{"new": 1}], [["c"]], InputError, "is a list"),
        ([{"new": 1}], "c", InputError, "one label per row"),
        ([{"new": 1}, *[{"x0": [1, 2]}] * 8], ["c"] * 9, InputError, "'x0' in row 1 is a list"),
        ([{"new": 1j}], [0], InputError, "'new' in row 0 is a complex"),
        ([{"new": 1}, 5], ["c", "c"], InputError, "row 1 must be a dict"),
        (np.zeros(1), ["c"], InputError, "two dimensions"),
        ("new", ["c"], InputError, "a data frame, a list of dicts or a matrix"),
        ([{"new": 1, "x0": "many"}] * 8, ["c"] * 8, InputError, "row 0 is 'many', but the column holds numbers"),
        ([{"new": {"a": 1}, "new.a": 2}], ["c"], InputError, "appears more than once"),
        ([{"new": 1}], ["n/a"], InputError, "row 0 is missing"),
        (pd.DataFrame([[1, 2]], columns=["n", "n"]), ["c"], InputError, "'n' appears more than once"),
        ([{"n" * 1001: 1}], ["c"], InputError, "longer than 1000"),
        ([{"new": [1] * 21}], ["c"], LimitError, "more than 20 features"),
        ([{f"f{i}": 1 for i in range(21)}], ["c"], LimitError, "more than 20 features"),
        ([{"new": 1}] * 4, list("cdef"), LimitError, "more than 5 classes"),
    ],
)
def test_rejected_batch_reports_its_cause_and_leaves_the_model_unchanged(X, y, error, message):
    model = train_in_batches(LiquidClassifier(limits=Limits(20, 5, 5), seed=0), *generate_blobs([0, 1], 64))
    before = pickle.dumps(model)
    for call in model.learn_many, model.predict_learn_many, model.check_many, model.frozen().check_many:
        with pytest.raises(error, match=message):
            call(X, y)
    assert pickle.dumps(model) == before


def test_limits_can_be_raised_on_a_trained_model():
    model = LiquidClassifier(limits=Limits(classes=1))
    model.learn_one({"x": 1}, "a")
    model.limits = Limits(classes=2)
    model.learn_one({"x": 2}, "b")
    assert LiquidClassifier.from_bytes(model.to_bytes()).limits.classes == len(model.labels) == 2


def test_large_integers_and_decimals_decode_alongside_text():
    records = [{"ns": 1700000000123456789, "price": decimal.Decimal("1.25"), "s": "x"}]
    for X in records, pd.DataFrame(records), pl.DataFrame(records), pa.Table.from_pylist(records):
        assert decode_features(X) == [{"ns": pytest.approx(1.7000000001e18), "price": 1.25, "s=": 1}]


def test_numpy_datetime_labels_are_predicted_as_timestamps():
    model = LiquidClassifier()
    model.learn_many([{"x": 1}], np.array(["2024-01-01"], "M8[ns]"))
    assert model.predict_one({"x": 1}) == pd.Timestamp("2024-01-01")


def test_mixed_label_types_raise_for_polars_output():
    model = LiquidClassifier()
    model.learn_many([{"x": 1}, {"x": 2}], [1, "a"])
    with pytest.raises(InputError, match="mix int and str"):
        model.predict_many(pl.DataFrame({"x": [1]}))
