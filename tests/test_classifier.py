import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from river import checks, compose, datasets, evaluate, feature_extraction, metrics, preprocessing

from liquid_stream import KBAT, FullEnsemble, LiquidClassifier, SingleLearner, StudentExpert, Territories
from tests.streams import compute_accuracy, generate_blobs, load_shuffled_digits, train_in_batches

MECHANISMS = [Territories(), StudentExpert(window=5), KBAT(window=5), FullEnsemble(), SingleLearner()]
parametrize_mechanisms = pytest.mark.parametrize("mechanism", MECHANISMS, ids=str)


@pytest.mark.parametrize("mechanism", MECHANISMS[:3], ids=str)
def test_passes_river_estimator_checks(mechanism):
    checks.check_estimator(LiquidClassifier(mechanism, seed=0))


def test_default_model_learns_the_phishing_dataset():
    score = evaluate.progressive_val_score(datasets.Phishing(), LiquidClassifier(), metrics.Accuracy())
    assert score.get() > 0.85


@parametrize_mechanisms
def test_untrained_model_and_empty_batches_return_empty_predictions(mechanism):
    model = LiquidClassifier(mechanism)
    X, y = generate_blobs([0, 1], 40)
    assert model.predict_one({"a": 1}) is None
    assert model.predict_proba_one({"a": 1}) == {}
    assert model.predict_many(X).tolist() == model.explain_many(X).predictions == [None] * 40
    assert model.predict_proba_many(X).shape == (40, 0)
    model.observe_many(X, y)
    model.learn_many(X[:0], y[:0])
    assert (model.rows_learned, model.features) == (0, ())
    model.learn_many(X, y)
    assert model.predict_proba_many(X[:0]).shape == model.explain_many(X[:0]).probabilities.shape == (0, 2)
    assert len(model.predict_many(pd.DataFrame())) == len(model.predict_many(pl.DataFrame())) == 0
    assert sum(model.predict_proba_one({}).values()) == pytest.approx(1)


@parametrize_mechanisms
def test_declared_classes_are_equally_likely_before_learning(mechanism):
    model = LiquidClassifier(mechanism, classes=["b", "a"])
    assert model.predict_proba_one({"x": 1}) == {"b": 0.5, "a": 0.5}
    assert model.clone().labels == ("b", "a")


@parametrize_mechanisms
def test_rows_without_features_train_the_class_priors(mechanism):
    model = LiquidClassifier(mechanism, seed=0)
    for i in range(400):
        model.learn_one({}, "rare" if i % 10 == 0 else "common")
    assert model.predict_one({}) == "common"


@parametrize_mechanisms
def test_prediction_does_not_modify_the_model(mechanism):
    X, y = generate_blobs([0, 1, 2], 300)
    model = train_in_batches(LiquidClassifier(mechanism, seed=0), X, y)
    before = pickle.dumps(model), model.to_bytes()
    model.predict_many(X.assign(unseen=1.0, kind="new"))
    model.explain_many(X[X.columns[::-1]])
    model.predict_one({"other": 3})
    assert (pickle.dumps(model), model.to_bytes()) == before


@parametrize_mechanisms
def test_row_probabilities_are_independent_of_the_batch(mechanism):
    X, y = load_shuffled_digits()
    model = train_in_batches(LiquidClassifier(mechanism, seed=0), X[:600], y[:600])
    row_probabilities = [model.predict_proba_one(x) for x in X[600:900].to_dict("records")]
    np.testing.assert_allclose(model.predict_proba_many(X[600:900]), pd.DataFrame(row_probabilities), rtol=1e-9)


@parametrize_mechanisms
def test_predict_learn_many_matches_explain_many_then_learn_many(mechanism):
    model = LiquidClassifier(mechanism, seed=0)
    reference = LiquidClassifier(mechanism, seed=0)
    for step in range(20):
        X, y = generate_blobs([0, 1], 32, seed=step)
        y = y if step < 12 else 1 - y
        expected = reference.explain_many(X)
        reference.learn_many(X, y)
        verdict = model.predict_learn_many(X, y)
        assert verdict.predictions == expected.predictions
        np.testing.assert_allclose(verdict.probabilities, expected.probabilities, rtol=1e-9)
    assert model.to_bytes() == reference.to_bytes()


def test_seed_is_reproducible_and_leaves_global_random_state_unchanged():
    X, y = load_shuffled_digits()
    before = random.getstate(), pickle.dumps(np.random.get_state())
    first, repeated, other = (
        train_in_batches(LiquidClassifier(seed=seed), X, y).predict_proba_many(X) for seed in (1, 1, 2)
    )
    assert first.equals(repeated)
    assert not first.equals(other)
    assert (random.getstate(), pickle.dumps(np.random.get_state())) == before


def test_models_that_share_a_mechanism_do_not_share_state():
    mechanism = KBAT(window=2)
    trained = LiquidClassifier(mechanism, seed=0)
    untrained = LiquidClassifier(mechanism, seed=0)
    train_in_batches(trained, *load_shuffled_digits())
    assert len(trained.students) < len(untrained.students) == 8


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_output_uses_the_dataframe_backend_of_the_input(create_frame):
    X, y = generate_blobs([3, 7], 200)
    frame = create_frame(X.to_dict("list"))
    model = LiquidClassifier(seed=0)
    reference = LiquidClassifier(seed=0)
    model.learn_many(frame, pl.Series(y.tolist()))
    reference.learn_many(X, y)
    assert type(model.predict_proba_many(frame)) is type(frame)
    assert np.asarray(model.predict_many(frame)).tolist() == y.tolist()
    assert model.to_bytes() == reference.to_bytes()


def test_pandas_index_is_preserved():
    X, y = generate_blobs([0, 1], 50)
    X.index = [f"row {i}" for i in range(50)]
    model = train_in_batches(LiquidClassifier(), X, y)
    assert model.predict_many(X).index.equals(X.index)
    assert model.predict_proba_many(X).index.equals(X.index)


@pytest.mark.parametrize(
    "classes",
    [
        (True, False),
        (2, -1),
        (0.5, 1.5),
        ("a", "b"),
        (1, "one"),
        (2**63, -1),
        (np.int8(1), np.int8(2)),
        ((1, 2), (3, 4)),
    ],
)
def test_label_types_are_preserved(classes):
    X, y = generate_blobs([0, 1], 100)
    labels = [classes[i] for i in y]
    model = LiquidClassifier.from_bytes(train_in_batches(LiquidClassifier(seed=0), X, labels).to_bytes())
    predicted = [model.predict_one(x) for x in X.to_dict("records")]
    assert [(type(label), label) for label in predicted] == [(type(label), label) for label in labels]
    assert model.predict_many(X).tolist() == labels
    assert set(model.predict_proba_many(X).columns) == set(classes)


def test_frozen_copy_is_unaffected_by_further_training():
    X, y = load_shuffled_digits()
    model = train_in_batches(LiquidClassifier(seed=0), X[:500], y[:500])
    frozen = model.frozen()
    expected = model.predict_proba_many(X)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(frozen.predict_proba_many, [X] * 6)
        train_in_batches(model, X.assign(extra=1.0), 9 - y)
        assert all(result.equals(expected) for result in results)
    assert frozen.rows_learned == 500
    for labels in y, y + 10:
        with pytest.raises(TypeError, match="frozen"):
            frozen.learn_many(X, labels)
    assert len(frozen.labels) == 10


def test_pipeline_with_a_scaler_is_accurate():
    X, y = load_shuffled_digits()
    pipeline = train_in_batches(preprocessing.StandardScaler() | LiquidClassifier(seed=0), X[:1400], y[:1400])
    assert compute_accuracy(pipeline, X[1400:], y[1400:]) > 0.93


def test_pipeline_with_a_one_hot_encoder_is_accurate_by_batch_and_by_row():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"colour": rng.choice(list("rgbk"), 600, p=[0.7, 0.1, 0.1, 0.1]), "size": rng.choice(list("sl"), 600)}
    )
    y = (X.colour == "r") ^ (X["size"] == "s")
    by_batch = train_in_batches(preprocessing.OneHotEncoder() | LiquidClassifier(seed=0), X, y)
    by_row = preprocessing.OneHotEncoder() | LiquidClassifier(seed=0)
    for x, label in zip(X.to_dict("records"), y, strict=True):
        by_row.learn_one(x, label)
    for pipeline in by_batch, by_row:
        assert compute_accuracy(pipeline, X, y) == 1
        assert [pipeline.predict_one(x) for x in X.to_dict("records")] == y.tolist()


@pytest.mark.parametrize("vectoriser", [feature_extraction.BagOfWords, feature_extraction.TFIDF])
def test_pipeline_with_text_features_is_accurate(vectoriser):
    rng = np.random.default_rng(0)
    y = pd.Series(rng.choice(["sport", "money"], 800))
    texts = pd.Series(
        [" ".join([f"{label}{rng.integers(8)}", *(f"word{i}" for i in rng.integers(300, size=6))]) for label in y]
    )
    pipeline = train_in_batches(compose.Pipeline(vectoriser(), LiquidClassifier(seed=0)), texts[:700], y[:700])
    assert compute_accuracy(pipeline, texts[700:], y[700:]) > 0.95
    assert [pipeline.predict_one(text) for text in texts[700:]] == pipeline.predict_many(texts[700:]).tolist()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"n_voters": 0}, "n_voters"),
        ({"hidden": ()}, "hidden layers"),
        ({"learning_rate": -1.0}, "learning_rate"),
        ({"mechanism": "kbat"}, "mechanism"),
        ({"mechanism": KBAT(k=3), "n_voters": 2}, "n_voters"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_invalid_parameter_is_named_in_the_error(settings, expected_message):
    with pytest.raises((ValueError, TypeError), match=expected_message):
        LiquidClassifier(**settings)


def test_library_imports_neither_torch_nor_the_service():
    code = (
        "import sys, liquid_stream; print({'torch', 'kafka', 'prometheus_client', 'liquid_service'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_no_kernel_is_compiled_after_warm_up():
    code = """
import numpy as np, liquid_stream as ls, numba.core.dispatcher
from liquid_stream.datasets import load_stream
from liquid_stream.evaluation import retained, train
ls.warm_up()
numba.core.dispatcher.Dispatcher.compile = lambda kernel, signature: exit(f"{kernel} {signature}")
for name in "rotated-digits", "split-segments":
    for size in 1, 200:
        for mechanism in None, ls.StudentExpert():
            scenario = load_stream(name, seed=0)
            model = ls.LiquidClassifier.from_bytes(train(ls.LiquidClassifier(mechanism), scenario, size).to_bytes())
            retained(model.frozen(), scenario)
            for rows in [{"new": 1, "kind": "a"}], [{f"w{i}": 1} for i in range(500)]:
                model.predict_learn_many(rows, ["x"] * len(rows))
                model.observe_many(rows, ["x"] * len(rows))
model = ls.LiquidClassifier(abstain=0.6)
for X, y in load_stream("payments", seed=0).batches(500):
    model.predict_learn_many(X, y, 2), model.predict_many(X), model.reasons_many(X[:3]), model.shifts(X)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
