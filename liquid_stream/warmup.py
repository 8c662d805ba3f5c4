"""Compile the kernels ahead of the first real batch."""

import functools

import numpy as np

from .aggregates import WindowAggregates
from .classifier import LiquidClassifier
from .delegation import KBAT
from .learners.mixture.pca import MAX_DIRECTIONS
from .numerics.arrays import Array
from .parsing.rows import Rows


@functools.cache
def warm_up() -> None:
    """Compile every kernel, or load it from the cache, so that no later call waits for the compiler."""
    rng = np.random.default_rng(0)
    y = np.arange(256) % 2
    for n_features in 1, 2, MAX_DIRECTIONS + 2:
        default_model = LiquidClassifier(hidden=(4,), seed=0)
        paper_model = LiquidClassifier.from_paper(KBAT(), hidden=(4,), seed=0)
        fast_model = LiquidClassifier(preset="fast", seed=0)
        for model in default_model, paper_model, fast_model:
            _run_numeric_batches(model, n_features, y, rng)
            _run_single_rows(model, n_features)
            _run_mixed_type_batches(model, y)
    aggregates = WindowAggregates(["id"], "time")
    events = [{"id": "u0", "time": 0, "amount": 1}]
    aggregates.learn_many(events, [True])
    aggregates.transform_many(events)


def _run_numeric_batches(model: LiquidClassifier, n_features: int, y: Array, rng: np.random.Generator) -> None:
    """Cover both float dtypes, a concept drift after which a second voter becomes the student, and a level shift."""
    columns = range(n_features)
    flipped_y = 1 - y
    for dtype, labels, level in (
        (np.float32, y, 0.0),
        (np.float64, y, 0.0),
        (np.float32, flipped_y, 0.0),
        (np.float64, flipped_y, 1e4),
    ):
        values = (rng.normal(size=(len(y), n_features)) + 9 * y[:, None] + level).astype(dtype)
        model.predict_learn_many(Rows(columns, values), labels)
        model.predict_learn_many(Rows(columns, np.full((1, n_features), 4.5, dtype)), y[:1])
        model.explain_many(Rows(columns, np.linspace(0, 9, values.size, dtype=dtype).reshape(values.shape)))


def _run_single_rows(model: LiquidClassifier, n_features: int) -> None:
    row = dict.fromkeys(range(n_features), 4.5)
    for _ in range(4):
        model.predict_one(row)
        model.predict_proba_one(row)
        model.learn_one(row, 0, 2)
        model.learn_one(row, 0)


def _run_mixed_type_batches(model: LiquidClassifier, y: Array) -> None:
    """Cover identifiers, integers, text, dates and missing values."""
    rows = [
        {"id": f"u{i}", "note": "a few words", "at": np.datetime64(i, "D"), 0: None, "n": i % 3} for i in range(len(y))
    ]
    for _ in range(2):
        model.predict_learn_many(rows, y)
        model.observe_many(rows, y)
        model.reasons_many(rows[:2])
