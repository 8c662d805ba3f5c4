"""Columns are matched by name, so a batch whose names do not match is reported."""

import pickle

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from river import feature_extraction, preprocessing
from scipy import sparse

from liquid_stream import ColumnMismatchWarning, InputError, LiquidClassifier, Rows
from tests.safety.models import MODEL_FACTORIES
from tests.streams import compute_accuracy, generate_blobs, train_in_batches

pytestmark = pytest.mark.filterwarnings("error::liquid_stream.ColumnMismatchWarning")
X, y = generate_blobs(range(3), 320)
RENAMED_X = X.rename(columns={"x1": "renamed"})


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
@pytest.mark.parametrize("array", [X.to_numpy(), sparse.csr_array(X.to_numpy())], ids=["dense", "sparse"])
def test_array_is_rejected_after_training_on_named_columns(model_name, array):
    model = train_in_batches(MODEL_FACTORIES[model_name](), X, y)
    expected = pickle.dumps(model)
    calls = [model.predict_many, model.predict_proba_many, lambda rows: model.learn_many(rows, y)]
    if isinstance(model, LiquidClassifier):
        calls += [model.explain_many, model.reasons_many, model.shifts, model.frozen().predict_many]
        calls += [lambda rows, call=call: call(rows, y) for call in (model.observe_many, model.check_many)]
        calls += [lambda rows: model.predict_learn_many(rows, y, 1)]
    for call in calls:
        with pytest.raises(InputError, match=r"no column names.*'x0'"):
            call(array)
    assert pickle.dumps(model) == expected


def test_array_is_accepted_after_learning_numbered_columns():
    model = train_in_batches(LiquidClassifier(seed=0), pd.DataFrame(X.to_numpy()), y)
    assert compute_accuracy(model, X.to_numpy(), y) > 0.95
    with pytest.warns(ColumnMismatchWarning, match=r"\(0, 1, .*'x0'"):
        model.predict_many(X)


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_renamed_column_warns_with_both_names(create_frame):
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    frame = create_frame(RENAMED_X.to_dict("list"))
    for call in model.predict_many, lambda rows: model.learn_many(rows, y):
        with pytest.warns(ColumnMismatchWarning, match=r"\('x1'\).*\('renamed'\)") as caught:
            call(frame)
        assert [warning.filename for warning in caught] == [__file__]


def test_other_column_changes_do_not_warn():
    model = train_in_batches(LiquidClassifier(seed=0, columns={"note": "ignore"}), X, y)
    for rows in (
        X.drop(columns="x1"),
        X.assign(extra=1.0),
        X.assign(x1=None, extra=1.0),
        X.drop(columns="x1").assign(note="text"),
        X.to_records(index=False),
        RENAMED_X.to_dict("records"),
        Rows.from_input(RENAMED_X),
    ):
        assert compute_accuracy(model, rows, y) > 0.9


def test_sparse_frames_do_not_warn():
    words = pd.Series(["red"] * 64 + ["green"] * 64)
    for transformer, rows in (
        (feature_extraction.BagOfWords(), words),
        (preprocessing.OneHotEncoder(), words.to_frame("colour")),
    ):
        assert compute_accuracy(train_in_batches(transformer | LiquidClassifier(seed=0), rows, words), rows, words) == 1
