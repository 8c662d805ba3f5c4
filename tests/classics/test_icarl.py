"""iCaRL and its exemplar memory."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream import InputError
from liquid_stream.classics import ICaRL
from liquid_stream.classics.exemplars import ExemplarMemory, select_by_herding
from liquid_stream.datasets import load_stream
from liquid_stream.evaluation import score_on
from liquid_stream.schema.block import Block


@settings(derandomize=True, deadline=None, max_examples=30)
@given(budget=st.integers(6, 40), batches=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=40), max_size=8))
def test_exemplar_count_stays_within_the_budget(budget, batches):
    rng = np.random.default_rng(0)
    model = ICaRL(exemplars=budget, hidden=(4,), seed=0)
    for y in batches:
        model.learn_many([{"a": rng.normal(label), f"only {label}": 1} for label in y], y)
        assert len(model.labels) <= model.rows_stored <= budget


def test_predicts_old_and_new_classes_in_mid_task():
    digits = load_stream("split-digits", seed=0)
    model = ICaRL(exemplars=100, seed=0)
    for context in (digits.train[0], digits.train[1].take_rows(slice(140))):
        model.begin_task()
        model.learn_many(context.X, context.y)
    assert 90 <= model.rows_stored <= 100
    assert min(score_on(model, context).accuracy for context in digits.test[:2]) > 0.85


def test_more_classes_than_exemplars_raises_input_error():
    model = ICaRL(exemplars=2)
    with pytest.raises(InputError, match="more than 2 classes"):
        model.learn_many([{"a": 1}] * 3, [0, 1, 2])
    assert model.labels == ()


def test_exemplars_do_not_alias_the_input():
    context = load_stream("split-digits", seed=0).train[0]
    model = ICaRL(seed=0)
    X = context.X.copy()
    model.learn_many(X, context.y)
    before = pickle.dumps(model)
    X.iloc[:] = 0
    assert pickle.dumps(model) == before


@settings(derandomize=True, deadline=None, max_examples=30)
@given(seed=st.integers(0, 1000), count=st.integers(1, 12))
def test_herding_matches_brute_force_greedy_selection(seed, count):
    features = np.random.default_rng(seed).normal(size=(12, 3))
    expected = []
    for _ in range(count):
        candidates = sorted(set(range(12)) - set(expected))
        distances = [np.linalg.norm(features[[*expected, i]].mean(0) - features.mean(0)) for i in candidates]
        expected.append(candidates[np.argmin(distances)])
    assert select_by_herding(features, count).tolist() == expected


def test_exemplars_are_sampled_from_the_whole_stream():
    rng = np.random.default_rng(0)
    memory = ExemplarMemory(100)
    for timestamps in np.linspace(0, 1, 5000).reshape(-1, 1, 20):
        memory.add_candidates(Block(np.arange(1), timestamps), np.zeros(20, int), lambda block: block.values.T, rng)
    assert memory.rows_by_class[0].values.mean() == pytest.approx(0.5, abs=0.1)
