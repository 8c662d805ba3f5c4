"""Invariants of all three classics."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from river import checks

from liquid_stream import InputError, Limits
from liquid_stream.classics import ICaRL, LwF, ProgressiveNet
from liquid_stream.datasets import load_stream
from liquid_stream.evaluation import ordered, prequential, retained, train

pytestmark = pytest.mark.parametrize("model_class", [LwF, ICaRL, ProgressiveNet])

NUMBERS = st.one_of(st.none(), st.booleans(), st.floats())
COLUMN_VALUES = dict.fromkeys("abc", NUMBERS) | dict.fromkeys("de", st.sampled_from([None, "red", "blue"]))
ROWS = st.tuples(st.fixed_dictionaries({}, optional=COLUMN_VALUES), st.sampled_from([0, 1, "x", "y", 2.5]))


def test_passes_river_estimator_checks(model_class):
    checks.check_estimator(model_class(hidden=(8, 8), seed=0))


@pytest.mark.parametrize("stream", ["split-digits", "split-segments"])
def test_retains_accuracy_on_earlier_tasks(model_class, stream):
    scenario = load_stream(stream, seed=1)
    model = train(model_class(seed=1), scenario)
    if model_class is ICaRL:
        assert retained(model, scenario).accuracy > 0.78
    else:
        assert np.mean(ordered(model, replace(scenario, task_at_test=True))) > 0.94


def test_learns_unscaled_features_without_begin_task(model_class):
    model = model_class(seed=0)
    assert prequential(model, load_stream("segments", seed=0).batches(32)).accuracy > 0.75
    assert len(model.tasks) == 1


@settings(derandomize=True, deadline=None, max_examples=40)
@given(calls=st.lists(st.none() | st.lists(ROWS, max_size=6), max_size=8))
def test_any_stream_gives_valid_and_reproducible_probabilities(model_class, calls):
    model = model_class(hidden=(4,), seed=3)
    replica = model_class(hidden=(4,), seed=3)
    X_test = [x for call in calls if call is not None for x, _ in call] + [{}, {"unknown": 1}]
    for call in calls:
        for learner in (model, replica):
            if call is None:
                learner.begin_task()
            else:
                learner.learn_many([x for x, _ in call], [y for _, y in call])
        replica = pickle.loads(pickle.dumps(replica))
        before = pickle.dumps(model)
        probabilities = model.predict_proba_many(X_test)
        assert pickle.dumps(model) == before
        assert probabilities.shape == (len(X_test), len(model.labels))
        assert probabilities.equals(replica.predict_proba_many(X_test))
        if model.labels:
            np.testing.assert_allclose(probabilities.sum(axis=1, skipna=False), 1, atol=1e-9)


def test_global_random_state_is_unchanged(model_class):
    scenario = load_stream("split-digits", seed=0)
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    retained(train(model_class(hidden=(4,)), scenario), scenario)
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before


def test_predictions_use_the_backend_of_the_input_frame(model_class):
    model = model_class(seed=0)
    data = {"a": [0.0, 9.0] * 50}
    model.learn_many(pl.DataFrame(data), pl.Series(["low", "high"] * 50))
    assert model.predict_many(pl.DataFrame(data)).to_list()[:2] == ["low", "high"]
    assert model.predict_many(pd.DataFrame(data, index=range(7, 107)))[8] == "high"


def test_rejected_batch_leaves_the_model_unchanged(model_class):
    model = model_class(limits=Limits(classes=2), seed=0)
    model.learn_many([{"a": 1}, {"a": 2}], [0, 1])
    model.begin_task()
    before = pickle.dumps(model)
    with pytest.raises(InputError, match="more than 2 classes"):
        model.learn_many([{"b": 1}], [2])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("params", [{"hidden": ()}, {"learning_rate": 0}, {"rows_per_step": 0}])
def test_invalid_parameter_is_named_in_the_error(model_class, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        model_class(**params)
