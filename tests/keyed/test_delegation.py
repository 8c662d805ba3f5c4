import numpy as np
import pandas as pd
import pytest

from liquid_stream import KeyedClassifier, Limits
from liquid_stream.keyed.delegation import Delegation
from tests.keyed.streams import create_keyed, create_template, generate_tenants
from tests.streams import compute_accuracy, load_shuffled_digits, train_in_batches


def get_delegate(model, key):
    weights = model.get_statistics(key).delegation_weights
    return max(weights, key=weights.get)


def generate_digit_tenants(label_mappings):
    """Fold the digits into three classes, which each tenant relabels. There are too few rows for a model each."""
    X, digits = load_shuffled_digits()
    tenants = np.arange(len(X)) % len(label_mappings)
    return X.assign(tenant=tenants), np.array(label_mappings)[tenants, digits % 3]


def test_agreeing_keys_delegate_to_the_shared_model_and_beat_isolated_keys():
    X, y = generate_digit_tenants([(0, 1, 2)] * 15)
    shared_model = train_in_batches(create_keyed(shared=True), X[:450], y[:450], 150)
    isolated_model = train_in_batches(create_keyed(), X[:450], y[:450], 150)
    assert compute_accuracy(shared_model, X[450:], y[450:]) > 0.9
    assert compute_accuracy(isolated_model, X[450:], y[450:]) < 0.8
    assert sum(get_delegate(shared_model, key) == "shared" for key in range(15)) >= 12


def test_keys_that_permute_the_labels_are_translated_and_do_not_contradict_the_shared_model():
    X, y = generate_digit_tenants([(0, 1, 2)] * 5 + [(1, 2, 0), (2, 0, 1), (1, 0, 2)])
    model = train_in_batches(create_keyed(shared=True), X[:800], y[:800], 80)
    assert compute_accuracy(model, X[800:], y[800:]) > 0.92
    for key in 5, 6, 7:
        weights = model.get_statistics(key).delegation_weights
        assert weights["translated"] > 100 * weights["shared"]
    features = X.drop(columns="tenant")
    unaligned_model = train_in_batches(create_template(), features[:800], y[:800], 80)
    aligned_confidence, unaligned_confidence = (
        classifier.predict_proba_many(features[800:]).max(axis=1).mean()
        for classifier in (model.inspect_shared_model(), unaligned_model)
    )
    assert aligned_confidence > unaligned_confidence + 0.1


@pytest.mark.parametrize(
    ("confusion_counts", "expected_indices"),
    [
        ({"x": [2, 40], "y": [40, 2]}, [1, 0]),
        ({"x": [0, 1], "y": [1, 0]}, [0, 1]),
        ({"x": [10, 80], "y": [0, 5]}, [0, 1]),
    ],
    ids=["swapped", "too-few-rows", "another-base-rate"],
)
def test_classes_are_aligned_only_on_evidence_of_a_permutation(confusion_counts, expected_indices):
    delegation = Delegation.from_json(
        {"losses": [0, 0, 0], "confusion_counts": confusion_counts, "seen_classes": [True, True]}
    )
    assert delegation.align_classes(["x", "y"]).tolist() == expected_indices


def test_key_with_its_own_concept_earns_its_vote_within_one_batch():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["u", "v"]).assign(tenant=rng.choice(list("abcdz"), 1500))
    y = np.where(X["tenant"] == "z", X["v"] > 0, X["u"] > 0)
    model = create_keyed(shared=True)
    model.learn_many(X[:1000], y[:1000])
    assert get_delegate(model, "z") == "own"
    assert compute_accuracy(model, X[1000:], y[1000:]) > 0.9


def test_key_predicts_shared_classes_only_until_it_has_its_own():
    X, y = generate_tenants({"a": "xyz"}, 200)
    model = train_in_batches(create_keyed(shared=True), X, y)
    X = X.assign(tenant="new")
    assert compute_accuracy(model, X, y) > 0.95
    assert model.predict_learn_many(X[y == "x"][:1], ["x"]).predictions == ["x"]
    assert model.predict_proba_many(X).to_dict("list") == {"x": [1.0] * 200}
    assert model.predict_learn_many(X[y == "y"][:1], ["y"]).predictions == ["x"]
    assert set(model.predict_many(X)) == {"x", "y"}


def test_equivalent_labels_of_two_keys_are_one_shared_class():
    X, y = generate_tenants({"a": ["Low", "Middle", "High"]}, 200)
    model = train_in_batches(create_keyed(shared=True), X, y)
    X, y = generate_tenants({"b": ["low", "middle", "high"]}, 100, seed=1)
    train_in_batches(model, X[:12], y[:12], 3)
    assert get_delegate(model, "b") == "shared"
    assert compute_accuracy(model, X, y) > 0.95


def test_keys_keep_learning_when_the_shared_model_reaches_its_class_limit():
    tenants = {"a": "xyz", "b": "pqr"}
    model = KeyedClassifier(create_template(limits=Limits(classes=3)), "tenant", shared=True)
    train_in_batches(model, *generate_tenants(tenants, 200))
    assert len(model.inspect_shared_model().labels) == 3
    assert compute_accuracy(model, *generate_tenants(tenants, 100, seed=1)) > 0.95


def test_threshold_applies_to_the_combined_probabilities():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"u": rng.normal(size=400), "tenant": rng.choice(["a", "b"], 400)})
    y = X["u"] + rng.normal(size=400) > 0
    model = train_in_batches(KeyedClassifier(create_template(threshold=0.8), "tenant", shared=True), X, y, 100)
    for rows in X, X.assign(tenant="unknown"):
        assert model.predict_many(rows).tolist() == (model.predict_proba_many(rows)[True] >= 0.8).tolist()


def test_key_imported_from_an_isolated_model_keeps_its_vote():
    X, y = generate_tenants({"a": "xyz"}, 100)
    model = train_in_batches(create_keyed(shared=True), *generate_tenants({"b": "yzx"}, 100))
    model.import_key("a", train_in_batches(create_keyed(), X, y).export_key("a"))
    assert compute_accuracy(model, X, y) > 0.95
    train_in_batches(model, X, y)
    assert model.get_statistics("a").accuracy > 0.95
