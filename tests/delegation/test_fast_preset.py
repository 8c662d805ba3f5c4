import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from river import checks

from liquid_stream import KBAT, KeyedClassifier, LiquidClassifier, Territories
from tests.streams import compute_accuracy, generate_blobs, train_in_batches


def create_fast_model(**parameters):
    return LiquidClassifier(preset="fast", seed=0, **parameters)


def generate_orders(row_count, seed):
    """Return (X, y, probabilities). The log odds are a sum of a nonlinear function of a number and a shop's effect."""
    rng = np.random.default_rng(seed)
    amounts = rng.normal(size=row_count)
    shops = rng.integers(200, size=row_count)
    shop_effects = np.random.default_rng(0).normal(size=200)
    probabilities = 1 / (1 + np.exp(2 - 2 * np.abs(amounts) - shop_effects[shops]))
    X = pd.DataFrame({"amount": np.where(shops % 50, amounts, np.nan), "shop": [f"s{shop}" for shop in shops]})
    return X, pd.Series(rng.random(row_count) < probabilities), probabilities


def test_passes_river_estimator_checks():
    checks.check_estimator(create_fast_model())


def test_probabilities_approach_those_of_an_additive_concept():
    X, y, _ = generate_orders(20_000, seed=1)
    model = train_in_batches(create_fast_model(), X, y, 250)
    X_test, _, expected = generate_orders(2000, seed=2)
    assert np.abs(model.predict_proba_many(X_test)[True] - expected).mean() < 0.07
    assert model.drifts == ()
    assert model.learner_weights == {"linear": 1.0}


def test_drift_starts_a_new_voter_and_a_recurring_concept_recalls_the_first():
    model = create_fast_model()
    X_test, y_test = generate_blobs(range(3), 300, seed=9)
    for seed, offset in enumerate([0, 1, 0]):
        X, y = generate_blobs(range(3), 1500 if seed < 2 else 96, seed=seed)
        train_in_batches(model, X, (y + offset) % 3)
        assert compute_accuracy(model, X_test, (y_test + offset) % 3) > 0.98
    assert [(drift.kind, drift.voter) for drift in model.drifts] == [("new", 1), ("recalled", 0)]
    np.testing.assert_allclose([drift.row for drift in model.drifts], [1500, 3000], atol=32)
    assert model.students == model.experts == (0,)
    assert model.explain_many(X_test[:1]).experts.tolist() == [[1, 0, 0, 0, 0, 0, 0, 0]]

    row_count = model.rows_learned
    model.observe_many(X_test, (y_test + 1) % 3)
    assert (model.students, model.rows_learned) == ((1,), row_count)


@settings(max_examples=3)
@given(st.integers(0, 1000), st.integers(1, 599))
def test_rows_batches_of_one_and_reloaded_snapshots_give_the_same_model(seed, reload_index):
    X, y, _ = generate_orders(600, seed)
    row_model = create_fast_model()
    batch_model = create_fast_model()
    for index, (x, label) in enumerate(zip(X.to_dict("records"), y.tolist(), strict=True)):
        label ^= index > 400
        if index == reload_index:
            row_model = LiquidClassifier.from_bytes(row_model.to_bytes())
        assert list(row_model.predict_proba_one(x).values()) == batch_model.explain_many([x]).probabilities[0].tolist()
        row_model.learn_one(x, label)
        batch_model.predict_learn_many([x], [label])
    assert row_model.preset == "fast"
    assert row_model.to_bytes() == batch_model.to_bytes()


def test_copies_predict_identically_beside_a_default_model():
    X, y = generate_blobs(range(4), 600)
    default_model = train_in_batches(LiquidClassifier(seed=0), X, y)
    model = train_in_batches(create_fast_model(), X, y)
    expected = model.predict_many(X[:20]).tolist()
    for duplicate in model.frozen(), pickle.loads(pickle.dumps(model)), default_model, model:
        assert [duplicate.predict_one(x) for x in X[:20].to_dict("records")] == expected == y[:20].tolist()


def test_each_key_can_have_a_fast_model():
    X, y = generate_blobs([0, 1], 600)
    X["tenant"] = ["a", "b"] * 300
    y = y.where(X["tenant"] == "a", 1 - y)
    model = KeyedClassifier(create_fast_model(), "tenant")
    assert compute_accuracy(train_in_batches(model, X, y, 100), X, y) > 0.98


def test_clone_can_change_the_preset():
    X, y = generate_blobs([0, 1], 50)
    model = train_in_batches(LiquidClassifier().clone({"preset": "fast"}), X, y)
    assert model.learner_weights == {"linear": 1.0}
    assert "mixture" in model.clone({"preset": "default"}).learner_weights


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"preset": "quick"}, "not 'quick'"),
        ({"preset": "fast", "mechanism": KBAT()}, "mechanism=KBAT"),
        ({"preset": "fast", "mechanism": Territories(["forest"])}, "selects the learners"),
        ({"preset": "fast", "module": object()}, "with a module"),
    ],
)
def test_invalid_preset_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        LiquidClassifier(**parameters)
