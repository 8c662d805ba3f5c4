"""A batch that is sorted by label is learned with its classes interleaved."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from liquid_stream import KBAT, InputError, LiquidClassifier
from liquid_stream.model import online_model
from liquid_stream.model.row_order import find_interleaved_order
from tests.streams import compute_accuracy, train_in_batches

LABEL_RUNS = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 500)), min_size=1, max_size=6)
INPUT_BUILDERS = {
    "array": lambda X: X.astype(np.float32),
    "frame": lambda X: pd.DataFrame(X, columns=list("dcba")),
    "dicts": lambda X: [{"a": a, "shop": f"s{b:.0f}"} | ({"c": f"{c:.2f}"} if c > 0 else {}) for a, b, c, _ in X],
    "sparse": lambda X: sparse.csr_array(np.maximum(X, 0)),
    "text": lambda X: [{"note": f"paid by {'card' if a > 0 else 'cash at the till'} in store today"} for a in X[:, 0]],
}
CLOCK_BUILDERS = {
    "sequence": lambda ticks: ticks,
    "timestamp": lambda ticks: 1.7e9 + ticks,
    "jittered": lambda ticks: 1.7e9 + ticks + np.random.default_rng(0).normal(0, 3, len(ticks)),
    "date": lambda ticks: pd.to_datetime(1.7e9 + ticks, unit="s"),
}


def generate_stream(row_count, seed=0, threshold=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    return X, X[:, 0] + X[:, 1] + rng.normal(size=row_count) > threshold


def compute_sorted_order(y, block_rows):
    return np.lexsort((y, np.arange(len(y)) // block_rows))


def generate_sorted_stream(row_count, block_rows, seed=0, threshold=0):
    X, y = generate_stream(row_count, seed, threshold)
    order = compute_sorted_order(y, block_rows)
    return X[order], y[order]


def disable_interleaving():
    return patch.object(online_model, "find_interleaved_order", return_value=None)


@pytest.mark.parametrize(("threshold", "block_rows"), [(0, 1000), (4, 2000)])
def test_sorted_stream_matches_shuffled_stream(threshold, block_rows):
    row_count = 5 * block_rows
    shuffled_model = train_in_batches(LiquidClassifier(seed=0), *generate_stream(row_count, 0, threshold), block_rows)
    X, y = generate_sorted_stream(row_count, block_rows, 0, threshold)
    model = train_in_batches(LiquidClassifier(seed=0), X, y, block_rows)
    test_X, test_y = generate_stream(5000, 9, threshold)
    assert compute_accuracy(model, test_X, test_y) > compute_accuracy(shuffled_model, test_X, test_y) - 0.03
    assert model.predict_proba_many(test_X)[True].mean() == pytest.approx(test_y.mean(), rel=0.25)
    assert not model.drifts


@given(LABEL_RUNS)
def test_order_is_a_permutation_that_is_stable_within_each_class(runs):
    y = np.repeat(*zip(*runs, strict=True))
    order = find_interleaved_order(y)
    if order is not None:
        np.testing.assert_array_equal(order[y[order].argsort(kind="stable")], y.argsort(kind="stable"))


@pytest.mark.parametrize("mean_run_rows", [1, 7, 30])
@pytest.mark.parametrize("row_count", [32, 1000, 20_000])
def test_autocorrelated_labels_keep_their_order(mean_run_rows, row_count):
    change_mask = np.random.default_rng(0).random(row_count) < 0.5 / mean_run_rows
    assert find_interleaved_order(change_mask.cumsum() % 2) is None


@pytest.mark.parametrize("input_kind", INPUT_BUILDERS)
@settings(max_examples=2)
@given(seed=st.integers(0, 99))
def test_verdict_is_in_the_given_row_order(input_kind, seed):
    build_input = INPUT_BUILDERS[input_kind]
    X, y = generate_sorted_stream(400, 400, seed)
    w = np.random.default_rng(seed).integers(1, 3, len(y))
    order = find_interleaved_order(y.astype(np.int64))
    model = LiquidClassifier(seed=0)
    model.learn_many(build_input(X[order]), y[order])
    reference_model = model.clone(include_attributes=True)
    verdict = model.predict_learn_many(build_input(X), y, w)
    expected = reference_model.predict_learn_many(build_input(X[order]), y[order], w[order])
    np.testing.assert_allclose(verdict.probabilities[order], expected.probabilities, atol=1e-5)
    np.testing.assert_allclose(verdict.experts[order], expected.experts, atol=1e-5)
    assert [verdict.predictions[row] for row in order] == expected.predictions
    assert verdict.missing == expected.missing


def test_drift_in_a_sorted_batch_keeps_its_row_index():
    X, y = generate_sorted_stream(8000, 1000)
    X[4000:] *= -1
    model = LiquidClassifier(seed=0)
    model.learn_many(X, y)
    assert [drift.row for drift in model.drifts] == [pytest.approx(4000, abs=128)]


@pytest.mark.parametrize("clock_kind", CLOCK_BUILDERS)
def test_clock_in_the_given_order_is_detected(clock_kind):
    X, y = generate_sorted_stream(3000, 1000)
    frame = pd.DataFrame(X).assign(time=CLOCK_BUILDERS[clock_kind](np.arange(len(y))))
    model = train_in_batches(LiquidClassifier(seed=0), frame, y, 1000)
    assert model.kinds["time"] == "clock"
    assert not model.drifts


def test_timestamp_from_before_sorting_is_detected():
    X, y = generate_stream(3000)
    order = compute_sorted_order(y, 1000)
    frame = pd.DataFrame(X[order]).assign(time=1.7e9 + order)
    model = train_in_batches(LiquidClassifier(seed=0), frame, y[order], 1000)
    assert model.kinds["time"] == "clock"
    assert not model.drifts


def test_level_shift_within_a_segment_is_detected():
    X, y = generate_sorted_stream(4000, 1000)
    X[1700:, 3] += 1000
    model = train_in_batches(LiquidClassifier(seed=0), X, y, 1000)
    assert model._model.ensemble.voters.scaler.level_shifts.levels["feature"].tolist() == [3, 3]


def test_paper_mechanism_keeps_the_given_order():
    X, y = generate_sorted_stream(400, 400)
    model = train_in_batches(LiquidClassifier(KBAT(), seed=0), X, y, 400)
    with disable_interleaving():
        reference_model = train_in_batches(LiquidClassifier(KBAT(), seed=0), X, y, 400)
    assert model.to_bytes() == reference_model.to_bytes()


def test_refused_batch_reports_the_given_row_index():
    X, y = generate_sorted_stream(400, 400)
    model = train_in_batches(LiquidClassifier(seed=0), X, y, 400)
    expected_snapshot = model.to_bytes()
    with pytest.raises(InputError, match="row 7 "):
        model.learn_many(X, y, np.where(np.arange(400) == 7, -1, 1))
    assert model.to_bytes() == expected_snapshot
