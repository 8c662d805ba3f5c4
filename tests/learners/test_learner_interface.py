"""Test the contract of `Learner` on streams with both numeric features and ids."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream.learners.registry import LEARNER_CLASSES
from liquid_stream.preprocessing.quantiles import BIN_RANGE
from liquid_stream.schema.block import NUMBER_ROLE, Block
from tests.learners.blocks import compute_scores, create_inputs, learn_rows

N_CLASSES = 3

pytestmark = pytest.mark.parametrize("name", ["boosting", "embedding", "factorization"])


def generate_rows(seed, row_count):
    """Return (X, ids, y). Half of the values in `X` are 0."""
    rng = np.random.default_rng(seed)
    X = rng.normal(0, 0.8, (row_count, 4)) * rng.integers(2, size=(row_count, 4))
    ids = rng.integers(10, size=(row_count, 2))
    return X, ids, (X[:, 0] > 0).astype(int) + (X[:, 1] + (ids[:, 0] < 3) > 0.5)


def create_mixed_inputs(X, ids, feature_indices=None):
    inputs = create_inputs(X, ids, feature_indices)
    inputs.fixed_scale_block.tokens["feature_index"] = X.shape[1] + ids.ravel()
    return inputs


def train_learner(learner, seed):
    X, ids, y = generate_rows(seed, 715)  # the last block leaves accumulated gradients in the embedding net
    return learn_rows(learner, create_mixed_inputs(X, ids), y, N_CLASSES)


def compute_test_scores(learner):
    X, ids, _ = generate_rows(99, 50)
    scores = compute_scores(learner, create_mixed_inputs(X, ids), N_CLASSES)
    assert np.ptp(scores, axis=1).all()
    return scores


def test_restored_learner_continues_identically(name):
    learner = train_learner(LEARNER_CLASSES[name](), 0)
    restored = LEARNER_CLASSES[name]()
    restored.set_state(copy.deepcopy(learner.get_state()))  # get_state does not copy the arrays
    for instance in learner, restored:
        train_learner(instance, 1).begin_context()
        train_learner(instance, 2)
    np.testing.assert_array_equal(compute_test_scores(restored), compute_test_scores(learner))
    np.testing.assert_equal(restored.get_state(), learner.get_state())


def test_frozen_copy_scores_identically_and_shares_no_state(name):
    learner = train_learner(LEARNER_CLASSES[name](), 0)
    expected_state = copy.deepcopy(learner.get_state())
    expected = compute_test_scores(learner)
    frozen = learner.create_frozen_copy()
    np.testing.assert_equal(learner.get_state(), expected_state)
    train_learner(learner, 1)
    assert not np.array_equal(compute_test_scores(learner), expected)
    np.testing.assert_array_equal(compute_test_scores(frozen), expected)


def test_row_scores_do_not_depend_on_other_rows_of_block(name):
    learner = train_learner(LEARNER_CLASSES[name](), 0)
    X, ids, _ = generate_rows(1, 70)
    expected = compute_scores(learner, create_mixed_inputs(X, ids), N_CLASSES)
    for row in range(len(X)):
        feature_indices, values, tokens = (inputs := create_mixed_inputs(X[[row]], ids[[row]])).fixed_scale_block
        is_used = X[row] != 0  # a block contains only the features that its rows use
        block = Block(feature_indices[is_used], values[is_used], tokens)
        scores = compute_scores(learner, inputs._replace(fixed_scale_block=block), N_CLASSES)
        np.testing.assert_allclose(scores[:, 0], expected[:, row], atol=1e-5)


BLOCK_PARAMETERS = st.fixed_dictionaries(
    {
        "row_count": st.sampled_from([1, 7, 300]),
        "features": st.sets(st.integers(-2, 11), max_size=5),
        "constant": st.sampled_from([None, 0, -BIN_RANGE, BIN_RANGE]),
        "id_column_count": st.integers(0, 3),
        "new_class_count": st.sampled_from([0, 0, 1, 17]),
        "has_one_class": st.booleans(),
        "weights": st.lists(st.sampled_from([1.0, 0.0, 1e-12, 1e3, 1e6]), min_size=1, max_size=2),
        "begins_context": st.booleans(),
    }
)


@settings(max_examples=20)
@given(stream=st.lists(BLOCK_PARAMETERS, min_size=2, max_size=5))
def test_scores_are_finite_on_degenerate_blocks(name, stream):
    rng = np.random.default_rng(0)
    learner = LEARNER_CLASSES[name]()
    n_classes = 1
    feature_count = 0
    for parameters in stream:
        row_count = parameters["row_count"]
        features = sorted(parameters["features"], key=lambda feature: (feature < 0, abs(feature)))  # contrasts last
        feature_count = max([feature_count, *(feature + 1 for feature in features)])
        n_classes += parameters["new_class_count"]
        X = rng.uniform(-2, 2, (row_count, len(features)))
        if parameters["constant"] is not None:
            X[:] = parameters["constant"]
        inputs = create_mixed_inputs(X, rng.integers(4, size=(row_count, parameters["id_column_count"])), features)
        inputs = inputs._replace(feature_roles=np.full(feature_count, NUMBER_ROLE, np.int8))
        y = rng.integers(n_classes - 1 if parameters["has_one_class"] else 0, n_classes, row_count)
        if parameters["begins_context"]:
            learner.begin_context()
        assert np.isfinite(compute_scores(learner, inputs, n_classes)).all()
        learn_rows(learner, inputs, y, n_classes, rng.choice(parameters["weights"], row_count))
        assert np.isfinite(compute_scores(learner, inputs, n_classes)).all()
