"""No valid batch makes a model raise, or predict anything but finite probabilities that sum to 1."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream import KBAT, FullEnsemble, LiquidClassifier, SingleLearner, StudentExpert
from liquid_stream.classics import ICaRL, LwF, ProgressiveNet
from tests.streams import compute_accuracy, generate_blobs

MODEL_FACTORIES = {
    "default": lambda: LiquidClassifier(seed=0),
    "unscaled": lambda: LiquidClassifier(scale=False, n_voters=2, seed=0),
    "fast": lambda: LiquidClassifier(preset="fast", seed=0),
    "kbat": lambda: LiquidClassifier.from_paper(KBAT(window=2), seed=0),
    "max_diversity": lambda: LiquidClassifier(KBAT(window=2, metric="f1", delegation="max_diversity"), seed=0),
    "student_expert": lambda: LiquidClassifier.from_paper(StudentExpert(window=2), seed=0),
    "full_ensemble": lambda: LiquidClassifier(FullEnsemble(), n_voters=2, seed=0),
    "single_learner": lambda: LiquidClassifier(SingleLearner(), seed=0),
    "lwf": lambda: LwF(hidden=(8,), seed=0),
    "icarl": lambda: ICaRL(hidden=(8,), seed=0),
    "progressive": lambda: ProgressiveNet(hidden=(8,), seed=0),
}
EXTREME_VALUES = [0.0, 5e-324, 1e-30, 9e5, 9e18, -9e18, 1e308, np.inf, -np.inf, np.nan]
VALUE_GENERATORS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "zero": lambda rng, shape: np.zeros(shape),
    "constant": lambda rng, shape: np.full(shape, 7.0),
    "missing": lambda rng, shape: np.full(shape, np.nan),
    "duplicate_columns": lambda rng, shape: rng.normal(size=(shape[0], 1)).repeat(shape[1], 1),
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-30,
    "huge": lambda rng, shape: rng.normal(size=shape) * 1e18,
    "extreme": lambda rng, shape: rng.choice(EXTREME_VALUES, shape),
}
LABEL_GENERATORS = {
    "distinct": lambda rng, row_count, offset: (offset + np.arange(row_count)) % 70,
    "one_class": lambda rng, row_count, offset: np.zeros(row_count, int),
    "random": lambda rng, row_count, offset: rng.integers(3, size=row_count),
}
WEIGHT_GENERATORS = {
    "none": lambda rng, row_count: None,
    "tiny": lambda rng, row_count: np.full(row_count, 5e-324),
    "huge": lambda rng, row_count: np.full(row_count, 9e18),
    "mixed": lambda rng, row_count: rng.choice([0, 1e-300, 1, 9e18], row_count),
}
SEGMENTS = st.fixed_dictionaries(
    {
        "row_count": st.sampled_from([1, 2, 30, 70, 300]),
        "column_count": st.sampled_from([0, 1, 2, 7, 40]),
        "values": st.sampled_from(list(VALUE_GENERATORS)),
        "labels": st.sampled_from(list(LABEL_GENERATORS)),
        "weights": st.sampled_from(list(WEIGHT_GENERATORS)),
        "has_category": st.booleans(),
        "is_row_by_row": st.booleans(),
    }
)


def generate_segment(segment, rng, offset):
    row_count = segment["row_count"]
    values = VALUE_GENERATORS[segment["values"]](rng, (row_count, segment["column_count"]))
    rows = [{f"x{index}": value for index, value in enumerate(row)} for row in values.tolist()]
    if segment["has_category"]:
        rows = [row | {"id": f"id{offset + index}"} for index, row in enumerate(rows)]
    labels = LABEL_GENERATORS[segment["labels"]](rng, row_count, offset).tolist()
    return rows, labels, WEIGHT_GENERATORS[segment["weights"]](rng, row_count)


def assert_valid_probabilities(model, rows):
    probabilities = model.predict_proba_many(rows).to_numpy()
    assert probabilities.shape == (len(rows), len(model.labels))
    if model.labels:
        assert np.isfinite(probabilities).all() and (probabilities >= 0).all()
        np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    return probabilities


def check_stream(model, segments):
    rng = np.random.default_rng(0)
    offset = 0
    probe_rows = [{}, {"x0": 1.0, "x1": -9e18}]
    for segment in segments:
        rows, labels, weights = generate_segment(segment, rng, offset)
        if segment["is_row_by_row"]:
            for index, row in enumerate(rows[:70]):
                model.learn_one(row, labels[index], None if weights is None else weights[index])
        else:
            model.learn_many(rows, labels, weights)
        offset += len(rows)
        probe_rows += rows[:4]
        probabilities = assert_valid_probabilities(model, probe_rows)
    if isinstance(model, LiquidClassifier):
        restored = LiquidClassifier.from_bytes(model.to_bytes())
        np.testing.assert_array_equal(restored.predict_proba_many(probe_rows), probabilities)
        for classifier in model, restored:
            classifier.observe_many(rows, labels)
            classifier.predict_learn_many(rows, labels, weights)
        assert restored.to_bytes() == model.to_bytes()
        assert_valid_probabilities(model, probe_rows)


@settings(max_examples=40)
@given(st.lists(SEGMENTS, min_size=1, max_size=4))
def test_default_model_learns_degenerate_streams(segments):
    check_stream(LiquidClassifier(seed=0), segments)


@pytest.mark.parametrize("model_name", list(MODEL_FACTORIES)[1:])
@settings(max_examples=8)
@given(st.lists(SEGMENTS, min_size=1, max_size=3))
def test_other_models_learn_degenerate_streams(model_name, segments):
    check_stream(MODEL_FACTORIES[model_name](), segments)


@pytest.mark.parametrize("weight", [5e-324, 9e18])
def test_extreme_weights_are_learned(weight):
    X, y = generate_blobs(range(3), 200)
    model = LiquidClassifier(seed=0)
    model.learn_many(X, y, weight)
    assert compute_accuracy(model, X, y) > 0.95


@pytest.mark.parametrize("batch_size", [1, 30])
def test_one_row_per_class_is_learned(batch_size):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=list("abcd"))
    model = LiquidClassifier(seed=0)
    for start in range(0, 30, batch_size):
        model.learn_many(X[start : start + batch_size], range(start, start + batch_size))
    assert_valid_probabilities(model, X)
    for _ in range(20):
        model.learn_many(X, range(30))
    assert model.predict_many(X).tolist() == list(range(30))
