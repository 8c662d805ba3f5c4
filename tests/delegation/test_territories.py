"""The Territories mechanism: retention, drift detection, recall, calibration and novelty."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from river import evaluate, metrics
from river.datasets import synth

from liquid_stream import LiquidClassifier, SingleLearner
from liquid_stream.classics import ICaRL
from liquid_stream.datasets import load_stream
from liquid_stream.evaluation import retained, score_on, train
from liquid_stream.learners.forest.trees import MAX_NODES
from liquid_stream.learners.mixture import gaussians
from liquid_stream.learners.mixture.gaussian_mixture import MAX_COMPONENTS
from tests.streams import compute_accuracy, decompress_snapshot, generate_blobs, load_shuffled_digits, train_in_batches


@pytest.mark.parametrize("stream_name", ["split-digits", "blurred-digits", "rotated-digits"])
@pytest.mark.parametrize("batch_size", [1, 32, 100_000])
def test_all_contexts_are_retained_at_any_batch_size(stream_name, batch_size):
    scenario = load_stream(stream_name, seed=0)
    model = train(LiquidClassifier(seed=0), scenario, batch_size)
    assert min(score_on(model, context).accuracy for context in scenario.test) > 0.93
    assert retained(model, scenario).calibration_error < 0.05


@pytest.mark.parametrize("seed", range(4))
def test_inactive_voters_stay_calibrated(seed):
    scenario = load_stream("rotated-digits", seed=seed)
    model = train(LiquidClassifier(seed=seed), scenario, 32)
    assert max(score_on(model, context).calibration_error for context in scenario.test) < 0.06


def test_single_learner_forgets_earlier_contexts():
    scenario = load_stream("split-digits", seed=0)
    model = train(LiquidClassifier(SingleLearner(), seed=0), scenario, 32)
    assert retained(model, scenario).accuracy < 0.5


def test_drift_is_reported_once_and_rows_are_routed_to_their_voter():
    model = train_in_batches(LiquidClassifier(seed=0), *generate_blobs([0, 1], 1024))
    drift_flags = []
    for step in range(10):
        model.learn_many(*generate_blobs([2, 3], 64, seed=step))
        drift_flags.append(model.drift_detected)
    assert drift_flags == [True] + [False] * 9
    assert model.drifts == ((1024, "new", 1),)
    assert model.students == (1,)
    assert model.experts == (0, 1)
    assert model.weights == (1, 7, 0, 0, 0, 0, 0, 0)
    assert [set(counts) for counts in model.learned[:3]] == [{0, 1}, {2, 3}, set()]

    X, y = generate_blobs(range(4), 200, seed=99)
    verdict = model.explain_many(X)
    assert verdict.experts.argmax(1).tolist() == (y // 2).tolist()
    np.testing.assert_allclose(verdict.experts.sum(1), 1)


@pytest.mark.parametrize("batch_size", [1, 64])
def test_voter_delegates_on_concept_drift_and_is_recalled_on_recurrence(batch_size):
    model = LiquidClassifier(seed=0)
    for phase in range(4):
        concept = phase % 2
        X, y = generate_blobs(range(5), 1000, seed=phase)
        y = (y + concept) % 5
        train_in_batches(model, X, y, batch_size)
        assert compute_accuracy(model, X, y) > 0.98
        assert model.experts == model.students == (concept,)
    assert [drift.kind for drift in model.drifts] == ["new", "recalled", "recalled"]


def test_observe_many_recalls_earlier_concept_without_training():
    X, y = generate_blobs(range(5), 1000)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    train_in_batches(model, X, (y + 1) % 5)
    class_counts = model.learned
    model.observe_many(X[:128], y[:128])
    assert compute_accuracy(model, X, y) > 0.98
    assert model.drift_detected is True
    assert model.drifts[-1].kind == "recalled"
    assert model.learned == class_counts


def test_concept_drift_in_some_classes_preserves_the_others():
    model = train_in_batches(LiquidClassifier(seed=0), *generate_blobs(range(6), 2000))
    X, y = generate_blobs([0, 1], 1000, seed=1)
    train_in_batches(model, X, 1 - y)
    assert compute_accuracy(model, X, 1 - y) > 0.98
    assert compute_accuracy(model, *generate_blobs(range(2, 6), 400, seed=2)) > 0.98


def test_relabelled_classes_are_predicted_with_new_labels():
    X, y = generate_blobs(range(4), 2000)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    X_new, y_new = generate_blobs(range(4), 2000, seed=1)
    train_in_batches(model, X_new, y_new + 10)
    assert compute_accuracy(model, X, y + 10) > 0.95


def test_new_overlapping_class_does_not_erase_old_class():
    rng = np.random.default_rng(0)
    model = LiquidClassifier(seed=0)
    X_by_class = [pd.DataFrame(rng.normal([1.2 * label, 0, 0, 0], size=(3000, 4))) for label in range(2)]
    for label, X in enumerate(X_by_class):
        train_in_batches(model, X, [label] * 3000)
    assert min(compute_accuracy(model, X, [label] * 3000) for label, X in enumerate(X_by_class)) > 0.65


@pytest.mark.parametrize("n_voters", [1, 3])
def test_contexts_are_retained_when_they_outnumber_voters(n_voters):
    model = LiquidClassifier(n_voters=n_voters, seed=0)
    for first_class in range(0, 24, 2):
        train_in_batches(model, *generate_blobs([first_class, first_class + 1], 400, feature_count=12))
    assert compute_accuracy(model, *generate_blobs(range(24), 1000, seed=1, feature_count=12)) > 0.98


@pytest.mark.parametrize("noise_rate", [0, 0.1, 0.5])
def test_stationary_stream_has_no_drifts(noise_rate):
    X, y = generate_blobs([0, 1], 60_000)
    flip_mask = np.random.default_rng(0).random(len(y)) < noise_rate
    model = train_in_batches(LiquidClassifier(seed=0), X, y ^ flip_mask, 128)
    assert model.drifts == ()


def test_memory_is_bounded_under_repeated_drift():
    rng = np.random.default_rng(0)
    model = LiquidClassifier(seed=0)
    snapshot_sizes = []
    component_counts = []
    for context in range(240):
        X = pd.DataFrame(rng.normal(size=(1500, 2)) + rng.normal(0, 20, 2))
        y = (X[0] > X[0].mean()) ^ (context % 2 == 0)
        model.learn_many(X, y.tolist())
        if context == 120:  # the forest reaches its limit in a few large steps, at times that depend on its weight
            forest = model._model.ensemble.stacked_learners.learners[2]
            forest._resize_arrays(MAX_NODES, 2, 2)
        if context in (120, 239):
            snapshot_sizes.append(len(decompress_snapshot(model.to_bytes())))
        component_counts.append(model._model.ensemble.mixture.component_count)
    assert MAX_COMPONENTS * 0.8 < max(component_counts) <= MAX_COMPONENTS
    assert snapshot_sizes[-1] < 1.01 * snapshot_sizes[0]


def compute_stored_row_fraction(model, X):
    """Return the fraction of rows whose values all occur in the model's pickle, as float32 or float64, in any order."""
    data = pickle.dumps(model)

    def read_words(dtype):
        """Return the word of `dtype` at every byte offset."""
        word_size = np.dtype(dtype).itemsize
        return np.concatenate(
            [np.frombuffer(data, dtype, (len(data) - offset) // word_size, offset) for offset in range(word_size)]
        )

    values = X.to_numpy(np.float32)
    stored_mask = np.isin(values.view(np.uint32), read_words(np.uint32))
    stored_mask |= np.isin(values.astype(float).view(np.uint64), read_words(np.uint64))
    return stored_mask.all(1).mean()


def test_model_does_not_store_training_rows():
    X, y = generate_blobs([0, 1], 2000)
    X = X.astype(np.float32)
    model = train_in_batches(LiquidClassifier(seed=0), X, y, 1)
    assert compute_stored_row_fraction(model, X) < 0.002
    replay_model = train_in_batches(ICaRL(exemplars=2000, seed=0), X, y)
    assert compute_stored_row_fraction(replay_model, X) > 0.5


def test_novelty_is_high_for_out_of_distribution_rows():
    X, y = load_shuffled_digits()
    model = train_in_batches(LiquidClassifier(seed=0), X[:1400], y[:1400])
    X_transposed = pd.DataFrame(X.to_numpy().reshape(-1, 8, 8).transpose(0, 2, 1).reshape(-1, 64), columns=X.columns)
    assert model.explain_many(X[1400:]).novelty.mean() < 0.15
    assert model.explain_many(X_transposed).novelty.mean() > 0.8


def test_label_relative_to_random_walk_is_learned():
    rng = np.random.default_rng(0)
    trend = rng.normal(0, 0.08, 8000).cumsum()
    residuals = rng.normal(size=8000)
    stream = [({"x": level + residual}, residual > 0) for level, residual in zip(trend, residuals, strict=True)]
    assert evaluate.progressive_val_score(stream, LiquidClassifier(seed=0), metrics.Accuracy()).get() > 0.85


def test_model_adapts_to_abrupt_drift_in_stagger():
    stream = itertools.chain(*(synth.STAGGER(concept % 3, seed=concept).take(1000) for concept in range(6)))
    assert evaluate.progressive_val_score(stream, LiquidClassifier(seed=0), metrics.Accuracy()).get() > 0.97


@given(st.integers(1, 9))
def test_quadratic_form_matches_mahalanobis_distance(dimension):
    rng = np.random.default_rng(dimension)
    points = rng.standard_normal((40, dimension), np.float32) + 1
    terms = np.empty((40, gaussians.count_quadratic_terms(dimension)), np.float32)
    for point, point_terms in zip(points, terms, strict=True):
        gaussians.expand_quadratic_terms(point, point_terms)
    covariance = gaussians.compute_covariance(terms.mean(0), dimension)
    np.testing.assert_allclose(covariance, np.cov(points.T, bias=True).reshape(dimension, dimension), atol=1e-5)

    regularized_covariance = covariance + 0.1 * np.eye(dimension)
    deviations = points - points.mean(0)
    expected_distances = (deviations @ np.linalg.inv(regularized_covariance) * deviations).sum(1)
    quadratic_form = np.empty_like(terms[0])
    constant, log_determinant = gaussians.set_quadratic_form(quadratic_form, points.mean(0), covariance, 0.1)
    np.testing.assert_allclose(terms @ quadratic_form + constant, expected_distances, atol=1e-3)
    assert log_determinant == pytest.approx(np.linalg.slogdet(regularized_covariance)[1], abs=1e-4)


def test_predict_one_does_not_affect_learn_one():
    X, y = generate_blobs(range(3), 600)
    rows = X.to_dict("records")
    drifting_labels = y.where(y.index < 300, y + 1)
    reference_model = LiquidClassifier(seed=0)
    queried_model = LiquidClassifier(seed=0)
    for i, (x, label) in enumerate(zip(rows, drifting_labels, strict=True)):
        queried_model.predict_one(x if i % 3 else rows[i - 1])
        repeat_count = 2 if i % 5 == 0 else 1
        for _ in range(repeat_count):
            reference_model.learn_one(x, label)
            queried_model.learn_one(x, label)
    assert queried_model.to_bytes() == reference_model.to_bytes()


def test_novelty_is_maximal_when_columns_are_missing_or_renamed():
    X, y = generate_blobs([0, 1], 500)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    assert model.explain_many(X).novelty.mean() < 0.1
    for X_corrupted in X.rename(columns=str.upper), X * np.nan:
        assert model.explain_many(X_corrupted).novelty.min() == 1


@pytest.mark.parametrize("seed", range(3))
def test_long_single_class_run_preserves_overlapping_classes(seed):
    rng = np.random.default_rng(seed)
    class_means = rng.normal(0, 0.8, (4, 8))

    def sample_rows(y):
        return pd.DataFrame(class_means[y] + rng.normal(size=(len(y), 8))), y

    model = train_in_batches(LiquidClassifier(seed=0), *sample_rows(rng.integers(4, size=4000)))
    X_test, y_test = sample_rows(rng.integers(4, size=4000))
    initial_accuracy = compute_accuracy(model, X_test, y_test)
    train_in_batches(model, *sample_rows(np.zeros(50_000, int)), 128)
    assert compute_accuracy(model, X_test, y_test) > initial_accuracy - 0.06


@pytest.mark.parametrize("batch_size", [16, 50])
def test_context_similar_to_previous_one_is_recalled(batch_size):
    batches = list(load_stream("rotated-digits", seed=0).batches(batch_size))
    model = LiquidClassifier(seed=0)
    for X, y in batches + batches[: len(batches) // 5]:
        model.learn_many(X, y)
    assert model.drifts[-1].kind == "recalled"
    assert model.drifts[-1].voter == 0


def test_few_shot_class_incremental_embeddings_are_classified():
    rng = np.random.default_rng(0)
    class_means = rng.normal(size=(10, 128))
    model = LiquidClassifier(seed=0)

    def sample_rows(labels):
        return [{"v": class_means[label] + 1.5 * rng.normal(size=128)} for label in labels]

    for label in range(10):
        model.learn_many(sample_rows([label] * 5), [label] * 5)
    y_test = np.arange(500) % 10
    assert np.mean(model.predict_many(sample_rows(y_test)) == y_test) > 0.95
