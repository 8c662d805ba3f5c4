"""Each optimization gives the same bits as the plain path, and is really taken."""

import copy
import datetime as dt
import pickle
import threading
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream import InputError, LiquidClassifier, StudentExpert, get_cpu_quota
from liquid_stream.delegation import voters
from liquid_stream.delegation.territories.predictor import TerritoryPredictor
from tests.streams import generate_blobs, train_in_batches

START_TIME = dt.datetime(2024, 1, 13)
VALUE_GENERATORS = {
    "amount": lambda rng, i, y: rng.lognormal(y),
    "count": lambda rng, i, y: int(rng.poisson(2 + y)),
    "clock": lambda rng, i, y: 1.7e9 + i,
    "shop": lambda rng, i, y: f"s{rng.integers(5) + y}",
    "id": lambda rng, i, y: f"p{i}",
    "note": lambda rng, i, y: f"paid by {['card', 'cash', 'cheque'][y]} at the till",
    "at": lambda rng, i, y: START_TIME + dt.timedelta(hours=2 * i + y),
    "day": lambda rng, i, y: (START_TIME + dt.timedelta(days=i // 20)).strftime("%d/%m/%Y"),
}
UNUSUAL_VALUES = [None, np.nan, np.inf, "n/a", "", 1e30, 10**400, True, "7", ["a"], {"inner": 1}, b"raw"]


def get_result_or_error(function, *arguments):
    try:
        return function(*arguments)
    except InputError as error:
        return str(error)


@settings(max_examples=25)
@given(st.sets(st.sampled_from(sorted(VALUE_GENERATORS)), min_size=1), st.integers(0, 9))
def test_learn_one_matches_single_row_learn_many(names, seed):
    rng = np.random.default_rng(seed)
    columns = {"count": ["ignore", "category", "number"][seed % 3]} if seed < 6 else None
    row_model = LiquidClassifier(seed=0, columns=columns)
    batch_model = LiquidClassifier(seed=0, columns=columns)
    for i in range(600):
        y = int(rng.integers(3))
        x = {name: VALUE_GENERATORS[name](rng, i, y) for name in rng.permutation(sorted(names)).tolist()}
        if rng.random() < 0.1:
            x[str(rng.choice([*sorted(names), "rare"]))] = UNUSUAL_VALUES[rng.integers(len(UNUSUAL_VALUES))]
        y = (y + i // 400) % 3
        expected = get_result_or_error(batch_model.explain_many, [x])
        if isinstance(expected, str):
            assert get_result_or_error(row_model.predict_one, x) == expected
        else:
            assert row_model.predict_one(x) == expected.predictions[0]
            assert list(row_model.predict_proba_one(x).values()) == expected.probabilities[0].tolist()
        assert get_result_or_error(row_model.learn_one, x, y) == get_result_or_error(batch_model.learn_many, [x], [y])
    assert row_model.to_bytes() == batch_model.to_bytes()


def test_copies_use_the_single_row_path():
    rng = np.random.default_rng(0)
    model = LiquidClassifier(seed=0)
    rows = [{name: generate(rng, i, i % 3) for name, generate in VALUE_GENERATORS.items()} for i in range(1000)]
    for i, x in enumerate(rows[:990]):
        model.learn_one(x, i % 3)
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model]
    for duplicate in copies:
        for x in rows[990:]:
            duplicate.learn_one(x, 0)
        assert duplicate._model.row_predictor.encode_row(x)
    assert len({duplicate.to_bytes() for duplicate in copies}) == 1


def test_frozen_model_has_no_trainer_and_predicts_single_rows_identically():
    X, y = generate_blobs(range(4), 500)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    frozen = model.frozen()
    rows = X[:5].to_dict("records")
    assert [frozen.predict_proba_one(x) for x in rows] == [model.predict_proba_one(x) for x in rows]
    assert frozen._model.trainer is None
    assert frozen._model.row_predictor.encode_row(rows[0])


@pytest.mark.parametrize("feature_count", [6, 300])
@pytest.mark.parametrize("predicted", ["same rows", "other rows", "rows modified afterwards"])
def test_prediction_cache_hits_only_for_the_same_rows_and_does_not_change_learning(feature_count, predicted):
    X, y = generate_blobs(range(4), 3000, feature_count=feature_count)
    X = X + np.random.default_rng(0).normal(0, 4, X.shape)
    y = (y + np.arange(len(y)) // 2000) % 4
    reference = LiquidClassifier(seed=0)
    model = LiquidClassifier(seed=0)
    for start in range(0, len(y), 50):
        rows = X[start : start + 50].to_numpy().copy()
        model.predict_many(rows[::-1] if predicted == "other rows" else rows)
        if predicted == "rows modified afterwards":
            rows[7, 1] += 1
        reference.learn_many(rows, y[start : start + 50])
        model.learn_many(rows, y[start : start + 50])
    assert model.to_bytes() == reference.to_bytes()
    assert model._model.trainer.prediction_cache.hit_count == (59 if predicted == "same rows" else 0)


@pytest.mark.skipif(get_cpu_quota() < 2, reason="needs two cores")
def test_large_batch_is_predicted_on_two_threads_with_identical_results(monkeypatch):
    X, y = generate_blobs(range(4), 1000, feature_count=300)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    X = X + np.random.default_rng(0).normal(0, 4, X.shape)
    expected = pd.concat(model.predict_proba_many(X[start : start + 10]) for start in range(0, len(X), 10))
    np.testing.assert_array_equal(model.explain_many(X).probabilities, expected)

    predict_probabilities = TerritoryPredictor.predict_probabilities
    barrier = threading.Barrier(2, timeout=60)

    def predict_with_other_thread(*arguments):
        barrier.wait()  # raises unless a second thread predicts a chunk at the same time
        return predict_probabilities(*arguments)

    monkeypatch.setattr(TerritoryPredictor, "predict_probabilities", predict_with_other_thread)
    pd.testing.assert_frame_equal(model.predict_proba_many(X), expected, check_exact=True)


@pytest.mark.skipif(get_cpu_quota() < 2, reason="needs two cores")
def test_students_train_on_two_threads_with_identical_results(monkeypatch):
    def train_model():
        model = LiquidClassifier.from_paper(StudentExpert(students=3), seed=0)
        train_in_batches(model, *generate_blobs([0, 1], 600, feature_count=300), 128)
        train_in_batches(model, *generate_blobs([2, 3], 600, feature_count=400), 128)
        return model.to_bytes()

    map_on_two_threads = Mock(wraps=voters.map_on_two_threads)
    monkeypatch.setattr(voters, "map_on_two_threads", map_on_two_threads)
    parallel_snapshot = train_model()
    assert map_on_two_threads.called
    map_on_two_threads.reset_mock()
    monkeypatch.setattr(voters, "MIN_PARALLEL_VALUES", np.inf)
    assert train_model() == parallel_snapshot
    assert not map_on_two_threads.called


@pytest.mark.parametrize(
    "labels", [[1, 2], [True, False], ["a", "b"], [1, "b"], [0.5, 1.5], [START_TIME, START_TIME.date()]]
)
def test_predict_many_returns_the_series_that_pandas_would_construct(labels):
    X, y = generate_blobs([0, 1], 200)
    X.index += 5
    model = LiquidClassifier(seed=0)
    model.learn_many(X, [labels[class_index] for class_index in y])
    pd.testing.assert_series_equal(model.predict_many(X), pd.Series(model.explain_many(X).predictions, X.index))
