"""Online feature scaling, and the model's robustness to units, outliers and missing values."""

import numpy as np
import pandas as pd
import pytest

from liquid_stream import KBAT, LiquidClassifier, SingleLearner
from liquid_stream.preprocessing.scaler import OnlineScaler
from liquid_stream.schema.block import Block
from tests.streams import compute_accuracy, generate_blobs, train_in_batches


def make_block(*feature_values):
    return Block(np.arange(len(feature_values)), np.array(feature_values, float))


def fit_transform(*feature_values):
    scaler = OnlineScaler()
    scaler.update_statistics(make_block(*feature_values))
    return scaler.transform_block(make_block(*feature_values)).values


def generate_threshold_task(row_count=1500):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 3)), columns=["a", "b", "c"])
    return X, X.a > 0


def test_binary_feature_scales_to_unit_range_regardless_of_frequency():
    rare, frequent = fit_transform(255.0 * (np.arange(1000) < 2), 255.0 * (np.arange(1000) % 2))
    assert (rare.min(), rare.max()) == (frequent.min(), frequent.max()) == (0, 1)


def test_constant_feature_scales_to_zero():
    assert not fit_transform(np.full(100, 0.1), np.full(100, -1e9)).any()


def test_refit_returns_gain_and_shift_of_scaled_values():
    rng = np.random.default_rng(0)
    scaler = OnlineScaler()
    scaler.update_statistics(make_block(rng.normal(10, 1, 500)))
    test_block = make_block(np.linspace(8, 14, 7))
    old_inputs = scaler.transform_block(test_block).values
    scaler.update_statistics(make_block(rng.normal(12, 2, 500)))
    np.testing.assert_array_equal(scaler.transform_block(test_block).values, old_inputs)

    gain, shift = scaler.refit_transforms()
    assert gain < 0.8
    np.testing.assert_allclose(scaler.transform_block(test_block).values, old_inputs * gain + shift, atol=0.02)


@pytest.mark.parametrize(
    "transform",
    [lambda X: X * 1e-9, lambda X: X * 1e12, lambda X: X + 1e10, lambda X: np.exp(3 * X), lambda X: X * [1e-6, 1e6, 1]],
    ids=["small scale", "large scale", "large offset", "heavy tail", "mixed units"],
)
@pytest.mark.parametrize("batch_size", [1, 64])
def test_accuracy_is_independent_of_feature_units(transform, batch_size):
    X, y = generate_threshold_task()
    X = transform(X)
    model = train_in_batches(LiquidClassifier(seed=0), X[:1000], y[:1000], batch_size)
    assert compute_accuracy(model, X[1000:], y[1000:]) > 0.94


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e300, 1e30, -1e18, 1e12, 1e5])
@pytest.mark.parametrize("row_index", [0, 2, 40, 700])
@pytest.mark.parametrize("batch_size", [1, 64])
def test_extreme_value_does_not_corrupt_model(value, row_index, batch_size):
    X, y = generate_threshold_task()
    X.iloc[row_index] = value
    model = train_in_batches(LiquidClassifier(seed=0), X[:1000], y[:1000], batch_size)
    assert compute_accuracy(model, X[1000:], y[1000:]) > 0.94
    assert np.isfinite(model.predict_proba_many(X)).all(axis=None)


def test_extreme_values_do_not_corrupt_unscaled_paper_model():
    X, y = generate_blobs([0, 1], 3000)
    X.iloc[::100] = 1e30
    model = train_in_batches(LiquidClassifier.from_paper(KBAT(), seed=0), X, y)
    assert compute_accuracy(model, *generate_blobs([0, 1], 200, seed=1)) > 0.98


@pytest.mark.parametrize("missing_rate", [0.1, 0.8])
def test_frequently_missing_feature_is_used_where_present(missing_rate):
    X, y = generate_threshold_task(6000)
    X += 1000
    X = X.mask(np.random.default_rng(1).random(X.shape) < missing_rate)
    model = train_in_batches(LiquidClassifier(seed=0), X, y)
    present_mask = X.a.notna()
    assert compute_accuracy(model, X[present_mask], y[present_mask]) > 0.93


def test_refit_preserves_logits_of_inactive_voter():
    X, y = generate_blobs([0, 1], 1000)
    model = train_in_batches(LiquidClassifier(SingleLearner(), seed=0), X, y)
    voters = model._model.ensemble.voters
    test_block = make_block(*X.to_numpy().T.tolist())
    old_logits = voters.nets[0].compute_logits(voters.scaler.transform_block(test_block))
    voters.register_block(make_block(*(X * 1.5 + 3).to_numpy().T.tolist()), 6, 2)
    voters.refit_scaler(students=[], block_row_count=1)
    new_logits = voters.nets[0].compute_logits(voters.scaler.transform_block(test_block))
    np.testing.assert_allclose(new_logits, old_logits, atol=0.1)


@pytest.mark.parametrize(("sentinel", "sentinel_rate"), [(-999, 0.01), (9999, 0.03), (1e15, 0.1)])
@pytest.mark.parametrize("batch_size", [1, 128])
def test_missing_value_sentinel_does_not_determine_scale(sentinel, sentinel_rate, batch_size):
    X, y = generate_threshold_task(8000)
    X += 20
    X_with_sentinels = X.mask(np.random.default_rng(1).random(X.shape) < sentinel_rate, sentinel)
    model = train_in_batches(LiquidClassifier(seed=0), X_with_sentinels, y, batch_size)
    assert compute_accuracy(model, X, y) > 0.96
    assert model.drifts == ()


@pytest.mark.parametrize("factor", [1e-4, 0.01, 0.1, 100])
def test_model_adapts_to_unit_change(factor):
    X, y = generate_blobs(range(4), 8000)
    X += 10
    model = train_in_batches(LiquidClassifier(seed=0), X[:6000], y[:6000])
    train_in_batches(model, X[6000:7500] * factor, y[6000:7500])
    assert compute_accuracy(model, X[7500:] * factor, y[7500:]) > 0.95


@pytest.mark.parametrize(
    "transform", [lambda X: X + 1e4, lambda X: X * 1e4, lambda X: X + 1e4 * (X.x0 > 0).to_numpy()[:, None]]
)
def test_large_unscaled_values_give_finite_probabilities(transform):
    X, y = generate_blobs([0, 1], 3000)
    X = transform(X)
    model = train_in_batches(LiquidClassifier(scale=False, seed=0), X, y)
    assert np.isfinite(model.predict_proba_many(X)).all(axis=None)
    assert compute_accuracy(model, X, y) > 0.9


@pytest.mark.parametrize(
    ("outlier_rows", "value"), [(slice(0, 1), -999), (slice(1, 2), 1e9), (slice(5, 6), -999), (slice(0, 64), -1)]
)
def test_early_outliers_do_not_mask_features_with_large_offset(outlier_rows, value):
    X, y = generate_threshold_task()
    X = X / 100 + 48
    X.iloc[outlier_rows] = value
    model = train_in_batches(LiquidClassifier(seed=0), X[:1000], y[:1000])
    assert compute_accuracy(model, X[1000:], y[1000:]) > 0.94
