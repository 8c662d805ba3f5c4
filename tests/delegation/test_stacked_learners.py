"""Stacking, and the activation and deactivation of the stacked learners."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from liquid_stream import LiquidClassifier, Territories
from liquid_stream.delegation.territories.stacking import StackingCombiner
from liquid_stream.learners.registry import LEARNER_CLASSES
from tests.streams import compute_accuracy, generate_blobs, train_in_batches


def compute_prequential_probabilities(model, X, y, batch_size):
    """Predict and then learn each batch, and return the true labels' probabilities for the second half of the rows."""
    X = pd.DataFrame(X)
    probabilities = []
    for start in range(0, len(y), batch_size):
        rows = slice(start, start + batch_size)
        verdict = model.predict_learn_many(X[rows], y[rows])
        if start >= len(y) // 2:
            class_indices = [verdict.labels.index(label) for label in y[rows]]
            probabilities += verdict.probabilities[np.arange(len(class_indices)), class_indices].tolist()
    return np.array(probabilities)


def generate_threshold_rules(rng):
    X = rng.uniform(size=(6000, 10))
    return X, ((X[:, 0] > 0.3) & (X[:, 1] < 0.6) ^ (X[:, 2] > 0.8)).astype(int)


def generate_additive_sines(rng):
    X = rng.normal(size=(6000, 12))
    return X, (np.sin(5 * X).sum(1) > 0).astype(int)


def generate_moving_clusters(rng):
    clusters = rng.integers(60, size=6000)
    origins, velocities = rng.normal(size=(2, 60, 4))
    centers = origins[clusters] + velocities[clusters] * np.arange(6000)[:, None] / 2000
    return centers + rng.normal(0, 0.05, (6000, 4)), clusters % 4


def generate_random_walk(rng):
    trend = rng.normal(0, 0.08, 6000).cumsum()
    residuals = rng.normal(size=6000)
    return (trend + residuals)[:, None], (residuals > 0).astype(int)


def test_stacking_weights_match_logistic_regression():
    rng = np.random.default_rng(0)
    margins = rng.normal(size=(3, 4000))
    y = (rng.logistic(size=4000) < np.array([1.5, 0.5, 0]) @ margins).astype(int)
    scores = np.stack([np.zeros_like(margins), margins], 2).astype(np.float32)
    combiner = StackingCombiner(np.full(3, 0.3), np.ones(3, bool))
    combiner.update_weights(scores, np.ones(2, bool), y, np.ones(len(y)))
    full_model = LogisticRegression(fit_intercept=False).fit(margins.T, y)
    np.testing.assert_allclose(combiner.weights, full_model.coef_[0].clip(0), atol=0.12)

    ablated_model = LogisticRegression(fit_intercept=False).fit(margins[[0, 2]].T, y)
    ablated_loss = log_loss(y, ablated_model.predict_proba(margins[[0, 2]].T))
    full_loss = log_loss(y, full_model.predict_proba(margins.T))
    assert combiner.compute_loss_reduction(slice(1, 2)) == pytest.approx(ablated_loss - full_loss, rel=0.4)


@pytest.mark.parametrize(
    ("learner_name", "generate_stream"),
    [
        ("forest", generate_threshold_rules),
        ("linear", generate_additive_sines),
        ("means", generate_moving_clusters),
        ("detrended", generate_random_walk),
    ],
)
def test_ablating_a_learner_increases_log_loss_on_its_stream(learner_name, generate_stream):
    X, y = generate_stream(np.random.default_rng(0))
    full_model = LiquidClassifier(seed=0)
    ablated_model = LiquidClassifier(Territories(LEARNER_CLASSES.keys() - {learner_name}), seed=0)
    full_loss = -np.log(compute_prequential_probabilities(full_model, X, y, batch_size=8)).mean()
    ablated_loss = -np.log(compute_prequential_probabilities(ablated_model, X, y, batch_size=8)).mean()
    assert full_loss < 0.95 * ablated_loss
    assert full_model.learner_weights[learner_name] > 0.1
    assert sum(full_model.learner_weights.values()) == pytest.approx(1)


def test_ablating_discriminant_reduces_accuracy_on_high_dimensional_class_incremental_stream():
    rng = np.random.default_rng(0)
    y_train = np.arange(3000) // 1000 * 2 + np.arange(3000) % 2
    y = np.r_[y_train, rng.integers(6, size=1000)]
    factor_loadings = rng.normal(size=(60, 200))
    class_means = rng.normal(0, 0.4, (6, 200))
    independent_noise = rng.normal(size=(4000, 200))
    correlated_noise = rng.normal(size=(4000, 60)) @ factor_loadings / 2
    X = pd.DataFrame(class_means[y] + independent_noise + correlated_noise)

    def evaluate_learners(learner_names):
        model = train_in_batches(LiquidClassifier(Territories(learner_names), seed=0), X[:3000], y_train, 128)
        return compute_accuracy(model, X[3000:], y[3000:])

    assert evaluate_learners(None) > evaluate_learners(LEARNER_CLASSES.keys() - {"discriminant"}) + 0.1


def test_redundant_learners_are_deactivated_and_skipped_until_a_drift():
    boosting = LEARNER_CLASSES["boosting"]
    X, y = generate_blobs(range(4), boosting.first_trial_row + boosting.trial_rows + 2000, feature_count=10)
    model = train_in_batches(LiquidClassifier(seed=0), X, y, 512)
    delegating_names = [name for name, learner_class in LEARNER_CLASSES.items() if not learner_class.is_always_active]
    assert [model.learner_weights[name] for name in delegating_names] == [0] * len(delegating_names)

    # If any learner were evaluated, its NaN state would reach the predictions.
    corrupted_model = model.frozen()
    for learner in corrupted_model._model.ensemble.stacked_learners.learners:
        for array in vars(learner).values():
            if getattr(array, "dtype", None) == np.float32:
                array[:] = np.nan
    assert compute_accuracy(corrupted_model, X, y) > 0.99
    np.testing.assert_array_equal(corrupted_model.predict_proba_many(X * 0), model.predict_proba_many(X * 0))

    X_new, y_new = generate_threshold_rules(np.random.default_rng(0))
    train_in_batches(model, pd.DataFrame(X_new, columns=X.columns), y_new)
    assert model.learner_weights["forest"] > 0.2


def get_slot(model, learner_name):
    return model._model.ensemble.stacked_learners.learner_slots[list(LEARNER_CLASSES).index(learner_name)]


def test_learner_allocates_nothing_before_its_first_trial():
    model = train_in_batches(LiquidClassifier(seed=0), *generate_threshold_rules(np.random.default_rng(0)), 512)
    boosted_trees = model._model.ensemble.stacked_learners.learners[list(LEARNER_CLASSES).index("boosting")]
    assert not len(boosted_trees.nodes)


def test_inactive_learner_gets_another_trial():
    X, y = generate_blobs(range(4), 42_000, feature_count=3)
    model = train_in_batches(LiquidClassifier(Territories(["detrended"]), seed=0), X[:6144], y[:6144], 512)
    assert not get_slot(model, "detrended")["active"]
    trial_row = get_slot(model, "detrended")["next_trial_row"]
    train_in_batches(model, X[6144 : trial_row + 2048], y[6144 : trial_row + 2048], 512)
    assert get_slot(model, "detrended")["active"]


def test_trial_is_longer_with_a_rare_class():
    rng = np.random.default_rng(0)
    model = LiquidClassifier(Territories(["forest"]), seed=0)
    train_in_batches(model, rng.normal(size=(20_000, 3)), rng.random(20_000) < 0.01, 512)
    assert get_slot(model, "forest")["grace_rows"] > 1024


def test_mixture_and_net_without_weight_learn_only_the_sample_until_a_drift():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(32_000, 4))
    y = np.sin(12 * X[:, 0]) > 0
    model = train_in_batches(LiquidClassifier(Territories(["linear"]), seed=0), X[:30_000], y[:30_000], 512)
    ensemble = model._model.ensemble
    assert compute_accuracy(model, X[30_000:], y[30_000:]) > 0.9
    assert ensemble.voter_states["row_count"][0] < 22_000
    assert ensemble.voters.class_counts[0].sum() < 22_000

    train_in_batches(model, X[:2000] + 20, np.where(X[:2000, 1] > 0, "up", "down"), 128)
    assert ensemble.voter_states["row_count"][ensemble.student] > 1800


def test_ablating_naive_bayes_reduces_accuracy_on_text_with_many_classes():
    rng = np.random.default_rng(0)
    vocabulary = np.array(["".join(characters) for characters in rng.choice(list("abcdefghijklmnop"), (6000, 7))])
    y = rng.integers(60, size=3000)
    topic_words = y[:, None] * 100 + rng.integers(100, size=(3000, 3))
    word_indices = np.hstack([topic_words, rng.integers(6000, size=(3000, 4))])
    X = pd.DataFrame({"text": [" ".join(words) for words in vocabulary[word_indices]]})
    order = np.argsort(y[:2500] // 10, kind="stable")

    def evaluate_learners(learner_names):
        model = LiquidClassifier(Territories(learner_names), seed=0)
        return compute_accuracy(train_in_batches(model, X.iloc[order], y[order], 128), X[2500:], y[2500:])

    assert evaluate_learners(["discriminant", "bayes"]) > evaluate_learners(["discriminant"]) + 0.05


def test_autocorrelated_labels_are_predicted_from_the_previous_label():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400).repeat(rng.geometric(0.2, 400))
    model = LiquidClassifier(seed=0)
    probabilities = compute_prequential_probabilities(model, rng.normal(size=(len(y), 3)), y, batch_size=1)
    assert np.mean(probabilities > 0.5) > 0.82
    assert model.learner_weights["persistence"] > 0.5


@pytest.mark.parametrize(("positive_rate", "row_count"), [(0.3, 20_000), (0.02, 50_000), (0.001, 200_000)])
def test_log_loss_on_random_labels_matches_base_rate(positive_rate, row_count):
    rng = np.random.default_rng(0)
    y = (rng.random(row_count) < positive_rate).astype(int)
    X = rng.normal(size=(row_count, 8))
    probabilities = compute_prequential_probabilities(LiquidClassifier(seed=0), X, y, batch_size=100)
    y_scored = y[-len(probabilities) :]
    assert -np.log(probabilities).mean() < 1.01 * log_loss(y_scored, np.full(len(y_scored), y.mean()))


def test_unknown_learner_is_named_in_error():
    with pytest.raises(ValueError, match="no learner 'woods'"):
        Territories(["woods"])
