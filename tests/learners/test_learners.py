"""Compare each learner with a reference implementation."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

from liquid_stream.learners import detrended
from liquid_stream.learners.base import LearnerInputs
from liquid_stream.learners.mixture.pca import BasisChange
from liquid_stream.learners.registry import LEARNER_CLASSES
from liquid_stream.schema.block import NO_TOKENS, NUMBER_ROLE, TOKEN_ROLE, Block
from tests.learners.blocks import create_tokens

BLOCK_SIZE = 32


def create_inputs(X, role=NUMBER_ROLE, has_ids=False):
    """With `has_ids`, each value's nearest integer is also a token: a category, or a word in the first column."""
    X = X.astype(np.float32)
    n_features = X.shape[1]
    tokens = create_tokens(X.round().astype(int)) if has_ids else NO_TOKENS
    tokens["cell_fraction"][tokens["column"] == 0] = 0.5
    return LearnerInputs(Block(np.arange(n_features), X.T.copy(), tokens), np.full(n_features, role, np.int8), X)


def train_learner(name, X, y, role=NUMBER_ROLE, has_ids=False):
    learner = LEARNER_CLASSES[name]()
    learner.apply_basis_change(BasisChange.from_no_directions(X.shape[1]))
    w = np.ones(len(y))
    for start in range(0, len(y), BLOCK_SIZE):
        rows = slice(start, start + BLOCK_SIZE)
        learner.learn_block(create_inputs(X[rows], role, has_ids), y[rows], w[rows], y.max() + 1)
    return learner


def compute_scores(learner, X, n_classes, role=NUMBER_ROLE, has_ids=False):
    scores = np.zeros((len(learner.score_channels), len(X), n_classes), np.float32)
    learner.compute_scores(create_inputs(X, role, has_ids), scores)
    return scores


def make_gaussian_classes(rng, row_count):
    """Draw rows from four classes that share an anisotropic covariance."""
    parameter_rng = np.random.default_rng(1)
    means = parameter_rng.normal(0, 0.8, (4, 6))
    mixing_matrix = np.eye(6) / 2 + parameter_rng.normal(0, 0.1, (6, 6))
    y = rng.integers(4, size=row_count)
    X = (means[y] + rng.normal(size=(row_count, 6))) @ mixing_matrix
    return X, y


def make_axis_aligned_classes(rng, row_count):
    X = rng.uniform(-1, 1, (row_count, 4))
    y = (X[:, 0] > 0.2) + 2 * ((X[:, 1] > 0) ^ (X[:, 2] > 0.5))
    return X, y


def test_discriminant_matches_scikit_learn_in_any_class_order():
    X, y = make_gaussian_classes(np.random.default_rng(0), 4000)
    expected_means = [X[y == c].mean(0) for c in range(4)]
    expected_covariance = np.cov(np.concatenate([X[y == c] - expected_means[c] for c in range(4)]).T)
    expected_labels = LinearDiscriminantAnalysis(priors=[0.25] * 4).fit(X, y).predict(X)
    for order in np.arange(len(y)), np.argsort(y), np.argsort(-y):
        # With TOKEN_ROLE there are no random features.
        learner = train_learner("discriminant", X[order], y[order], TOKEN_ROLE)
        np.testing.assert_allclose(learner.means[:, :6], expected_means, atol=1e-4)
        covariance = np.tril(learner.scatter_and_cholesky[:6, :6]) / len(y)  # from a sample of the blocks
        np.testing.assert_allclose(covariance, np.tril(expected_covariance), atol=0.05)
        assert np.mean(compute_scores(learner, X, 4, TOKEN_ROLE)[0].argmax(1) == expected_labels) > 0.97


def test_discriminant_learns_nonlinear_boundary_with_random_features():
    X = np.random.default_rng(0).normal(size=(3000, 3))
    y = (np.linalg.norm(X, axis=1) > 1.5).astype(int)
    learner = train_learner("discriminant", X, y)
    assert np.mean(compute_scores(learner, X, 2)[0].argmax(1) == y) > 0.9


def test_linear_probabilities_match_logistic_regression_on_splines():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1.5, 1.5, (20_000, 3))
    y = (rng.logistic(size=len(X)) < 2 * np.sin(3 * X[:, 0]) + X[:, 1] ** 2 - 1).astype(int)
    expected = make_pipeline(SplineTransformer(10), LogisticRegression(C=10)).fit(X, y).predict_proba(X)
    probabilities = softmax(compute_scores(train_learner("linear", X, y), X, 2)[0], axis=1)
    assert np.abs(probabilities - expected).mean() < 0.04


def test_every_forest_channel_approaches_batch_random_forest_accuracy():
    rng = np.random.default_rng(0)
    X, y = make_axis_aligned_classes(rng, 6000)
    X_test, y_test = make_axis_aligned_classes(rng, 2000)
    reference_accuracy = RandomForestClassifier(16, random_state=0).fit(X, y).score(X_test, y_test)
    scores = compute_scores(train_learner("forest", X, y), X_test, 4)
    channel_accuracies = (scores.argmax(2) == y_test).mean(1)
    assert channel_accuracies.min() > reference_accuracy - 0.04


def test_moving_means_match_nearest_neighbor_on_recent_rows():
    rng = np.random.default_rng(0)
    y = rng.integers(6, size=3200)
    angles = np.arange(len(y)) / 3000 + y * np.pi / 3
    X = np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.03, (len(y), 2))
    X_test = X[2000:2100]
    expected = KNeighborsClassifier(1).fit(X[1900:2000], y[1900:2000]).predict(X_test)
    learner = train_learner("means", X[:2000], y[:2000])
    assert np.mean(compute_scores(learner, X_test, 6)[0].argmax(1) == expected) > 0.98


def test_detrended_regression_matches_normalized_gradient_descent():
    X, y = make_gaussian_classes(np.random.default_rng(0), 300)
    moving_mean = np.zeros(6)
    weights = np.zeros((4, 6))
    biases = np.zeros(4)
    for point, label in zip(X, y, strict=True):
        deviation = point - moving_mean
        errors = softmax(weights @ deviation + biases) - np.eye(4)[label]
        weights -= np.outer(errors, deviation) / (1 / detrended.LEARNING_RATE + deviation @ deviation)
        biases -= detrended.LEARNING_RATE * errors
        moving_mean += deviation / detrended.MEAN_WINDOW_ROWS
    expected = (X - moving_mean) @ weights.T + biases
    np.testing.assert_allclose(compute_scores(train_learner("detrended", X, y), X, 4)[0], expected, atol=1e-3)


@pytest.mark.parametrize("name", LEARNER_CLASSES)
def test_scores_are_identical_when_repeated_frozen_or_restored(name):
    X, y = make_gaussian_classes(np.random.default_rng(0), 500)
    if name == "persistence":  # it needs runs of labels
        y = np.arange(500) // 128
    has_ids = name in ("factorization", "bayes")  # they ignore numeric features
    trained = train_learner(name, X, y, has_ids=has_ids)
    expected = compute_scores(trained, X, 4, has_ids=has_ids)
    assert expected.any()
    restored = LEARNER_CLASSES[name]()
    restored.set_state(trained.get_state())
    for learner in trained, trained.create_frozen_copy(), restored:
        np.testing.assert_array_equal(compute_scores(learner, X, 4, has_ids=has_ids), expected)
