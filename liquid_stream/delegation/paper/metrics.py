"""Classification metrics, computed for all voters at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...numerics.arrays import Array
from ...schema.label_encoder import make_label_array

Metric = str | Callable[[Array, Array], float]
METRIC_NAMES = ("accuracy", "balanced_accuracy", "f1", "precision", "recall")


def require_metric(metric: Metric) -> None:
    if not callable(metric) and metric not in METRIC_NAMES:
        raise ValueError(
            f"metric must be a function of (y_true, y_pred) or one of {', '.join(METRIC_NAMES)}, not {metric!r}"
        )


def compute_voter_scores(metric: Metric, y: Array, predictions: Array, labels: tuple[Any, ...]) -> Array:
    """Return each voter's score on one batch.

    As in scikit-learn, F1, precision and recall are macro averages over the classes that occur in `y` or in the voter's
    predictions, and balanced accuracy is the mean recall over the classes in `y`.

    Parameters
    ----------
    metric
        One of METRIC_NAMES, or a function of the true and predicted labels. A non-finite result counts as 0.
    y : ndarray of shape (n_rows,)
        Indices into `labels`, with -1 for a label that was never learned.
    predictions : ndarray of shape (n_voters, n_rows)
        Indices into `labels`.
    """
    if callable(metric):
        label_array = make_label_array(*labels) if y.min() >= 0 else make_label_array(*labels, None)
        scores = [float(metric(label_array[y], label_array[y_pred])) for y_pred in predictions]
        return np.array([score if math.isfinite(score) else 0.0 for score in scores])
    correct_mask = predictions == y
    if metric == "accuracy":
        return np.asarray(correct_mask.sum(1) / len(y))

    n_voters = len(predictions)
    n_classes = len(labels) + 1  # the last class stands for index -1
    shape = (n_voters, n_classes)
    flat_indices = predictions + n_classes * np.arange(n_voters)[:, None]
    predicted_counts = np.bincount(flat_indices.ravel(), minlength=n_voters * n_classes).reshape(shape)
    true_positives = np.bincount(flat_indices[correct_mask], minlength=n_voters * n_classes).reshape(shape)
    true_counts = np.broadcast_to(np.bincount(y % n_classes, minlength=n_classes), shape)
    denominators = {"f1": (predicted_counts + true_counts) / 2, "precision": predicted_counts}.get(metric, true_counts)
    class_mask = true_counts > 0 if metric == "balanced_accuracy" else predicted_counts + true_counts > 0
    return np.asarray((true_positives / np.maximum(denominators, 0.5)).sum(1) / class_mask.sum(1))
