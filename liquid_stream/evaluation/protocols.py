"""Evaluation protocols for classifiers on a stream.

A model needs `learn_many` and `predict_proba_many`; `RowByRow` adds them to any River classifier. A model with a
`begin_task` method or a `task` parameter receives the task information that the scenario allows.
"""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquid_stream.datasets import Context, LabelledData, Scenario
from liquid_stream.evaluation.scores import Score
from liquid_stream.parsing.hashing import canonicalize_category
from liquid_stream.parsing.rows_builder import flatten_row
from liquid_stream.parsing.values import LIST_TYPES, parse_vector
from liquid_stream.schema.label_encoder import get_most_probable_labels

MAX_ONE_HOT_CATEGORIES = 64


class BatchPrediction(NamedTuple):
    """A model's output for a batch, in the order of the arguments of `Score.update` after `y`.

    Attributes
    ----------
    predictions
        The most probable label of each row.
    confidence
        The probability of each prediction, with shape (n_rows,), or None if `probabilities` is empty.
    labels
        The class of each column of `probabilities`.
    probabilities
        Shape (n_rows, n_classes).
    """

    predictions: list[Any]
    confidence: np.ndarray | None
    labels: Sequence[Any]
    probabilities: np.ndarray


class RowByRow:
    """Adapts a River classifier that has only `learn_one` and `predict_proba_one` to the batch methods.

    The model receives only numbers. The first `MAX_ONE_HOT_CATEGORIES` strings of a column are one-hot encoded, a date
    becomes a Unix timestamp, each element of a vector becomes a feature, and missing values are omitted.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._one_hot_defaults: dict[Any, Any] = {}
        self._category_counts: Counter[Any] = Counter()

    def learn_many(self, X: pd.DataFrame, y: pd.Series) -> None:
        for x, label in zip(self._iter_encoded_rows(X), y.tolist(), strict=True):
            self.model.learn_one(x, label)

    def predict_proba_many(self, X: pd.DataFrame) -> pd.DataFrame:
        probabilities = [self.model.predict_proba_one(x) for x in self._iter_encoded_rows(X)]
        return pd.DataFrame(probabilities, index=X.index).fillna(0)

    def _iter_encoded_rows(self, X: pd.DataFrame) -> Iterator[dict[Any, Any]]:
        column_names = X.columns.tolist()
        for values, is_present in zip(X.to_numpy(object).tolist(), X.notna().to_numpy().tolist(), strict=True):
            row = self._one_hot_defaults.copy()
            present_values = dict(compress(zip(column_names, values, strict=True), is_present))
            for name, value in flatten_row(present_values).items():
                if isinstance(value, str):
                    key = f"{name}={canonicalize_category(value)}"
                    if key not in self._one_hot_defaults and self._category_counts[name] < MAX_ONE_HOT_CATEGORIES:
                        self._category_counts[name] += 1
                        self._one_hot_defaults[key] = 0.0
                    if key in self._one_hot_defaults:
                        row[key] = 1.0
                elif isinstance(value, LIST_TYPES):
                    vector = parse_vector(value)
                    if vector is not None:
                        row |= {f"{name}[{i}]": element for i, element in enumerate(vector.tolist())}
                elif value is not None:
                    row[name] = float(value)
            yield row


def predict_batch(model: Any, X: pd.DataFrame, task: int | None = None) -> BatchPrediction:
    """Predict a batch. `task` is passed only if the model's `predict_proba_many` accepts it."""
    if task is not None and "task" in inspect.signature(model.predict_proba_many).parameters:
        probabilities = model.predict_proba_many(X, task=task)
    else:
        probabilities = model.predict_proba_many(X)
    return _build_prediction(probabilities.columns.tolist(), probabilities.to_numpy(float))


def predict_then_learn(model: Any, X: pd.DataFrame, y: pd.Series) -> BatchPrediction:
    """Learn a batch, and return the model's prediction from before it learned the batch."""
    if hasattr(model, "predict_learn_many"):
        verdict = model.predict_learn_many(X, y)
        return _build_prediction(verdict.labels, verdict.probabilities)
    prediction = predict_batch(model, X)
    model.learn_many(X, y)
    return prediction


def prequential(model: Any, batches: Iterable[LabelledData]) -> Score:
    """Predict each batch and then learn it. Rows that are predicted before the model has any class count as errors."""
    score = Score()
    for X, y in batches:
        score.update(y, *predict_then_learn(model, X, y))
    return score


def score_on(model: Any, context: Context, *, task: int | None = None, batch_size: int = 1024) -> Score:
    """Score the predictions for a context's rows. The model neither learns the rows nor receives their labels."""
    score = Score()
    for X, y in context.batches(batch_size):
        score.update(y, *predict_batch(model, X, task))
    return score


def train(model: Any, scenario: Scenario, batch_size: int = 128) -> Any:
    """Train the model in one pass over the scenario's training contexts, and return it."""
    for _ in _learn_contexts(model, scenario, batch_size):
        pass
    return model


def retained(model: Any, scenario: Scenario, *, seed: int = 0, batch_size: int = 128) -> Score:
    """Score a trained model on the shuffled test rows of all contexts, without giving it labels or tasks."""
    return score_on(model, scenario.mixed_test(seed), batch_size=batch_size)


def ordered(model: Any, scenario: Scenario, batch_size: int = 128) -> list[float]:
    """Return a trained model's accuracy on each test context, with the contexts in order, as in the paper.

    After each batch is predicted, a model with `observe_many` receives its labels and may select other experts.
    """
    accuracies = []
    for task, context in enumerate(scenario.test):
        score = Score()
        for X, y in context.batches(batch_size):
            score.update(y, *predict_batch(model, X, task if scenario.task_at_test else None))
            if hasattr(model, "observe_many"):
                model.observe_many(X, y)
        accuracies.append(score.accuracy)
    return accuracies


def accuracy_matrix(model: Any, scenario: Scenario, batch_size: int = 128) -> np.ndarray:
    """Train an untrained model, and return its test accuracies with shape (n_contexts, n_contexts).

    Entry [i, j] is the accuracy on the test rows of context j after learning context i.
    """
    accuracies = []
    for context_index in _learn_contexts(model, scenario, batch_size):
        known_task_count = context_index + 1 if scenario.task_at_test else 0
        accuracies.append(compute_context_accuracies(model, scenario.test, known_task_count))
    return np.array(accuracies)


def compute_context_accuracies(model: Any, contexts: Iterable[Context], known_task_count: int = 0) -> list[float]:
    """Return the accuracy on each context. The model receives the task of the first `known_task_count` contexts."""
    return [
        score_on(model, context, task=task if task < known_task_count else None).accuracy
        for task, context in enumerate(contexts)
    ]


def begin_task(model: Any) -> None:
    """Signal a task boundary to a model that supports tasks."""
    if hasattr(model, "begin_task"):
        model.begin_task()


def _learn_contexts(model: Any, scenario: Scenario, batch_size: int) -> Iterator[int]:
    """Learn the training contexts in order, and yield the index of each one after it is learned."""
    for context_index, context in enumerate(scenario.train):
        if scenario.boundaries or context_index == 0:
            begin_task(model)
        for X, y in context.batches(batch_size):
            model.learn_many(X, y)
        yield context_index


def _build_prediction(labels: Any, probabilities: np.ndarray) -> BatchPrediction:
    confidence = probabilities.max(axis=1) if probabilities.size else None
    return BatchPrediction(get_most_probable_labels(labels, probabilities), confidence, labels, probabilities)
