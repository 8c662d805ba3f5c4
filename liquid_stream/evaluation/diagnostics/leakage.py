"""Detect target leakage (Kaufman and others, 2012): a column that predicts the label almost perfectly by itself."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from liquid_stream.evaluation.diagnostics.words import build_word_matrix
from liquid_stream.numerics.arrays import Array

MIN_CLASS_ROWS = 10
"""Classes with fewer rows in the sample are excluded."""
MIN_DISTINCT_VALUES = 100
MIN_LEAK_SCORE = 0.9
MIN_KEYWORD_PURITY = 0.95
MIN_KEYWORD_RECALL = 0.1
MIN_PRESENCE_PURITY = 0.99
MIN_PRESENCE_RECALL = 0.5


class Leak(NamedTuple):
    """A column that reveals the label.

    Attributes
    ----------
    column
        The column's name.
    kind
        What reveals the label: the column's `"value"`, its `"missingness"`, or `"keywords"` in its text.
    score
        The balanced accuracy of a rule on that column alone, rescaled so that chance is 0 and perfect is 1. For
        missingness, the rule separates one class from the rest.
    """

    column: str
    kind: Literal["value", "missingness", "keywords"]
    score: float


def find_leaks(sample: pd.DataFrame, class_indices: Array) -> list[Leak]:
    """Return the likely leaks by descending score. `sample` has float and string columns, and is in random order."""
    # A duplicate is its original's nearest neighbour. With few distinct values, rows are equal by chance.
    is_distinct = ~sample.duplicated().to_numpy()
    if sample.nunique().max() >= MIN_DISTINCT_VALUES:
        sample = sample[is_distinct]
        class_indices = class_indices[is_distinct]
    is_frequent = np.bincount(class_indices)[class_indices] >= MIN_CLASS_ROWS
    classes, class_indices = np.unique(class_indices[is_frequent], return_inverse=True)
    if len(classes) < 2:
        return []
    leaks = (_test_column(str(name), values, class_indices) for name, values in sample[is_frequent].items())
    return sorted(filter(None, leaks), key=lambda leak: -leak.score)


def _test_column(name: str, values: pd.Series, class_indices: Array) -> Leak | None:
    if score := _score_missingness(values.isna().to_numpy(), class_indices):
        return Leak(name, "missingness", score)
    score = _score_predictions(class_indices, _predict_by_nearest_neighbour(values, class_indices))
    if score >= MIN_LEAK_SCORE:
        return Leak(name, "value", score)
    if values.dtype != float and values.nunique() >= MIN_CLASS_ROWS:
        score = _score_predictions(class_indices, _predict_by_keywords(values, class_indices))
        if score >= MIN_LEAK_SCORE:
            return Leak(name, "keywords", score)
    return None


def _score_missingness(is_missing: Array, class_indices: Array) -> float:
    """Return Youden's J if the column is missing, or present, in most rows of a class and in almost no other row.

    Return 0 otherwise. Such a column is typically filled in after the outcome, like the date of a refund.
    """
    class_counts = np.bincount(class_indices)
    best_score = 0.0
    for indicator in is_missing, ~is_missing:
        counts = np.bincount(class_indices, indicator)
        recalls = counts / class_counts
        false_positive_rates = (counts.sum() - counts) / (len(class_indices) - class_counts)
        is_pure = (counts >= MIN_PRESENCE_PURITY * counts.sum()) & (counts >= MIN_CLASS_ROWS)
        is_leak = is_pure & (recalls >= MIN_PRESENCE_RECALL) & (false_positive_rates <= 1 - MIN_PRESENCE_PURITY)
        best_score = max(best_score, float((recalls - false_positive_rates)[is_leak].max(initial=0)))
    return best_score


def _predict_by_nearest_neighbour(values: pd.Series, class_indices: Array) -> Array:
    """Return the leave-one-out predictions of 1-nearest-neighbour classification (Cover and Hart, 1967)."""
    positions = values.to_numpy() if values.dtype == float else pd.factorize(values)[0]
    order = np.argsort(positions, kind="stable")
    is_missing = np.isnan(positions[order])
    gaps = np.diff(positions[order])
    gaps = np.where(is_missing[1:], np.where(is_missing[:-1], 0, np.inf), gaps)  # NaN sorts last
    is_next_nearer = np.concatenate([[True], gaps[1:] < gaps[:-1], [False]])
    neighbours = np.arange(len(order)) + np.where(is_next_nearer, 1, -1)
    predictions = np.empty_like(class_indices)
    predictions[order] = class_indices[order[neighbours]]
    return predictions


def _predict_by_keywords(texts: pd.Series, class_indices: Array) -> Array:
    """Return the two-fold cross-validated predictions of a decision list (Rivest, 1987) of frequent, pure words."""
    words = build_word_matrix(texts)
    class_count = class_indices.max() + 1
    folds = pd.Series(class_indices).groupby(class_indices).cumcount().to_numpy() % 2
    predictions = np.empty_like(class_indices)
    for is_train in folds == 0, folds == 1:
        train_classes = class_indices[is_train]
        train_words = words[is_train].tocoo()
        recalls = np.zeros((class_count, words.shape[1]))
        np.add.at(recalls, (train_classes[train_words.row], train_words.col), 1)
        recalls /= np.bincount(train_classes)[:, None]
        recalls *= (recalls >= MIN_KEYWORD_RECALL) & (recalls >= MIN_KEYWORD_PURITY * recalls.sum(0))
        default_class = recalls.max(1, initial=0).argmin()
        test_words = words[~is_train]
        fold_predictions = np.full(test_words.shape[0], default_class)
        strengths = recalls.max(0)
        keywords = np.flatnonzero(strengths)
        if len(keywords):
            matches = test_words[:, keywords].multiply(strengths[keywords]).tocsr()
            has_keyword = np.diff(matches.indptr) > 0
            fold_predictions[has_keyword] = recalls.argmax(0)[keywords][matches.argmax(1)][has_keyword]
        predictions[~is_train] = fold_predictions
    return predictions


def _score_predictions(class_indices: Array, predictions: Array) -> float:
    """Return the balanced accuracy, adjusted for chance."""
    recalls = np.bincount(class_indices, predictions == class_indices) / np.bincount(class_indices)
    chance = 1 / len(recalls)
    return float((recalls.mean() - chance) / (1 - chance))
