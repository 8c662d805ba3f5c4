"""The default model on long streams: learning, recovery at any age, rare classes, label shift and sample weights."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from liquid_stream import LiquidClassifier, Territories
from liquid_stream.delegation.territories.context_switching import MAX_CONTRADICTED_COMPONENTS
from tests.streams import compute_accuracy, train_in_batches


def generate_linear_stream(row_count, seed, threshold=1.5, is_drifted=False, noise=0.5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    margins = X[:, 2] - X[:, 1] if is_drifted else X[:, 0] + X[:, 1]
    return X, margins + noise * rng.normal(size=row_count) > threshold


def train_with_weights(model, X, y, w):
    for start in range(0, len(y), 128):
        model.learn_many(X[start : start + 128], y[start : start + 128], w[start : start + 128])
    return model


def test_interaction_between_ids_is_learned_without_a_false_drift():
    rng = np.random.default_rng(0)
    user_factors = rng.normal(size=(300, 2))
    item_factors = rng.normal(size=(100, 2))
    users = rng.integers(300, size=32_000)
    items = rng.integers(100, size=32_000)
    probabilities = expit(2 * (user_factors[users] * item_factors[items]).sum(1))
    X = pd.DataFrame({"user": [f"u{user}" for user in users], "item": [f"i{item}" for item in items]})
    y = rng.random(len(X)) < probabilities
    model = train_in_batches(LiquidClassifier(seed=0), X[:30_000], y[:30_000], 128)
    best_auc = roc_auc_score(y[30_000:], probabilities[30_000:])
    assert roc_auc_score(y[30_000:], model.predict_proba_many(X[30_000:])[True]) > best_auc - 0.03
    assert model.drifts == ()


def test_old_model_recovers_from_a_drift_and_reclaims_components():
    model = train_in_batches(LiquidClassifier(seed=0), *generate_linear_stream(100_000, 0), 4096)
    train_in_batches(model, *generate_linear_stream(5000, 1, is_drifted=True), 128)
    X, y = generate_linear_stream(5000, 9, is_drifted=True)
    assert log_loss(y, model.predict_proba_many(X)[True]) < 0.16
    component_voters = model._model.ensemble.mixture.active_components["voter"]
    assert np.count_nonzero(component_voters == 0) <= MAX_CONTRADICTED_COMPONENTS


@pytest.mark.parametrize(
    ("threshold", "max_positive_rate", "row_count"), [(2.5, 0.05, 10_000), (3.1, 0.025, 15_000), (3.9, 0.006, 15_000)]
)
def test_drift_in_a_rare_class_is_detected(threshold, max_positive_rate, row_count):
    X, y = generate_linear_stream(row_count, 0, threshold)
    assert y.mean() < max_positive_rate
    model = train_in_batches(LiquidClassifier(seed=0), X, y, 128)
    assert model.drifts == ()
    train_in_batches(model, *generate_linear_stream(int(30 / max_positive_rate), 1, threshold, is_drifted=True), 128)
    assert [drift.kind for drift in model.drifts] == ["new"]


@pytest.mark.parametrize("batch_size", [32, 125])
def test_labels_sorted_across_batches_cause_no_drift_or_bias(batch_size):
    X, y = generate_linear_stream(8000, 0, threshold=0, noise=1)
    order = np.lexsort((y, np.arange(len(y)) // 1000))
    model = train_in_batches(LiquidClassifier(seed=0), X[order], y[order], batch_size)
    X, y = generate_linear_stream(3000, 9, threshold=0, noise=1)
    assert model.drifts == ()
    assert compute_accuracy(model, X, y) > np.mean((X[:, 0] + X[:, 1] > 0) == y) - 0.02


def test_rare_positives_that_arrive_together_keep_probabilities_calibrated():
    X, y = generate_linear_stream(20_000, 0, threshold=4, noise=1)
    order = np.lexsort((y, np.arange(len(y)) // 2000))
    model = train_in_batches(LiquidClassifier(seed=0), X[order], y[order], 125)
    X, y = generate_linear_stream(20_000, 9, threshold=4, noise=1)
    assert model.drifts == ()
    assert model.predict_proba_many(X)[True].mean() == pytest.approx(y.mean(), rel=0.5)


def test_class_that_has_left_and_returned_is_label_shift():
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.integers(2, size=1000), np.zeros(200, int), rng.integers(2, size=1000), np.zeros(200, int)])
    model = train_in_batches(LiquidClassifier(seed=0), y[:, None] + rng.normal(size=(len(y), 2)), y, 1)
    assert compute_accuracy(model, rng.normal(size=(500, 2)), np.zeros(500, int)) > 0.95


def test_ids_beside_their_aggregates_do_not_displace_them():
    """In training an id's earlier labels predict its next one. In serving, those labels have not arrived yet."""
    rng = np.random.default_rng(0)

    def generate_bursts(burst_count):
        y = (rng.random(burst_count) < 0.2).repeat(8)
        X = pd.DataFrame({"card_count_1d": y + rng.normal(size=len(y)), "card_mean_7d": y + rng.normal(size=len(y))})
        order = np.argsort(np.arange(len(y)) + rng.uniform(0, 600, len(y)))
        return X.assign(card_id=[f"c{card}" for card in rng.integers(3000, size=burst_count).repeat(8)]).iloc[order], y[
            order
        ]

    X, y = generate_bursts(1000)
    X_test, y_test = generate_bursts(300)

    def compute_loss(columns):
        model = train_in_batches(LiquidClassifier(seed=0), X[columns], y, 128)
        return log_loss(y_test, model.predict_proba_many(X_test[columns])[True])

    assert compute_loss(list(X)) < 1.1 * compute_loss(["card_count_1d", "card_mean_7d"])


def test_many_classes_use_fewer_means_and_no_splines():
    rng = np.random.default_rng(0)
    y = np.r_[np.arange(1000), np.zeros(100, int)]
    model = LiquidClassifier(Territories(["linear", "means"]), seed=0)
    model.learn_many(rng.normal(size=(len(y), 20)), y)
    _, linear, _, moving_means, *_ = model._model.ensemble.stacked_learners.learners
    assert linear.max_spline_features < 20
    assert np.count_nonzero(moving_means.counts, axis=1).max() == 16


def test_class_weights_cause_no_drift():
    X, y = generate_linear_stream(15_000, 0, threshold=3.5)
    model = train_with_weights(LiquidClassifier(seed=0), X, y, np.where(y, 99.0, 1.0))
    X, y = generate_linear_stream(10_000, 9, threshold=3.5)
    assert model.drifts == ()
    assert roc_auc_score(y, model.predict_proba_many(X)[True]) > 0.98


@pytest.mark.parametrize("outlier_row", [0, 2000])
def test_one_huge_weight_does_not_slow_recovery(outlier_row):
    X, y = generate_linear_stream(4000, 0, threshold=0, noise=0)
    model = train_with_weights(LiquidClassifier(seed=0), X, y, np.where(np.arange(4000) == outlier_row, 1e9, 1))
    train_in_batches(model, *generate_linear_stream(4000, 1, threshold=0, is_drifted=True, noise=0), 128)
    assert compute_accuracy(model, *generate_linear_stream(2000, 9, threshold=0, is_drifted=True, noise=0)) > 0.975


def test_label_shift_removes_an_overlapping_class_and_keeps_a_separate_one():
    rng = np.random.default_rng(0)
    class_means = np.array([[0, 0], [0.5, 0], [6, 0], [0, 12]])

    def generate_rows(classes, row_count):
        y = rng.choice(classes, row_count)
        return class_means[y] + rng.normal(size=(row_count, 2)), y

    model = train_in_batches(LiquidClassifier(seed=0), *generate_rows([0, 1, 2, 3], 4000), 32)
    train_in_batches(model, *generate_rows([0, 2], 4000), 32)
    assert compute_accuracy(model, *generate_rows([0, 2], 1000)) > 0.97
    assert compute_accuracy(model, *generate_rows([3], 1000)) > 0.97


def test_forest_halves_its_counts_before_float32_stops_counting():
    X, y = generate_linear_stream(2000, 0)
    model = train_in_batches(LiquidClassifier(Territories(["forest"]), seed=0), X, y, 128)
    forest = model._model.ensemble.stacked_learners.learners[2]
    scale = 2**23 / forest.nodes["total_weight"][0, 0]
    forest.class_counts *= scale
    forest.nodes["total_weight"] *= scale
    forest.row_count = 2**24 - 1
    model.learn_many(X[:100], y[:100])
    assert forest.class_counts[0, 0].sum() == pytest.approx(2**22 + 100, abs=1)
    assert forest.nodes["total_weight"][0, 0] == pytest.approx(2**22 + 100, abs=1)
