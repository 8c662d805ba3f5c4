"""Conversion of class probabilities to predicted labels."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .errors import InputError
from .numerics.arrays import Array
from .parsing.labels import is_same_label
from .schema.label_encoder import get_most_probable_labels

_DEFAULT_POSITIVE_LABELS = (1, "true", "yes", "y", "Y")


@dataclasses.dataclass(frozen=True)
class DecisionRule:
    """The `threshold`, `abstain` and `positive` parameters of `LiquidClassifier`."""

    threshold: float | None = None
    abstain: float | None = None
    positive: Hashable | None = None

    def __post_init__(self) -> None:
        for name, value in ("threshold", self.threshold), ("abstain", self.abstain):
            if value is not None and not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {value!r}")

    def find_positive_index(self, labels: Sequence[Any], class_counts: Sequence[float]) -> int | None:
        """Return the index of the positive class in `labels`.

        If `positive` is None, that is a label such as 1, "true" or "yes", or otherwise the minority class. The result
        is None if there are not exactly two labels, or if `positive` matches neither.
        """
        if len(labels) != 2:
            return None
        positive_labels = _DEFAULT_POSITIVE_LABELS if self.positive is None else (self.positive,)
        for positive_label in positive_labels:
            for index, label in enumerate(labels):
                if is_same_label(label, positive_label):
                    return index
        if self.positive is not None:
            return None
        return 1 if class_counts[1] <= class_counts[0] else 0

    def select_labels(self, labels: Sequence[Any], probabilities: Array, positive_index: int | None) -> list[Any]:
        """Return the predicted label, or None to abstain, for each row of `probabilities` (n_rows, n_classes).

        Raises InputError if `threshold` is set, there are at least two labels and `positive_index` is None.
        """
        if self.threshold is None or len(labels) < 2:
            predictions = get_most_probable_labels(labels, probabilities)
        elif positive_index is None:
            cause = f"there are {len(labels)}" if len(labels) > 2 else f"neither is the positive {self.positive!r}"
            raise InputError(f"a threshold needs two classes, one of them positive, but {cause}")
        else:
            positive_mask = probabilities[:, positive_index] >= self.threshold
            predictions = [
                labels[positive_index if is_positive else 1 - positive_index] for is_positive in positive_mask
            ]
        if self.abstain and labels:
            confident_mask = probabilities.max(1) >= self.abstain
            predictions = [
                label if is_confident else None for label, is_confident in zip(predictions, confident_mask, strict=True)
            ]
        return predictions

    def compute_uncertainty(self, probabilities: Array, positive_index: int | None) -> Array:
        """Return 1 minus each row's margin, for margin sampling (Scheffer and others, 2001).

        With a `threshold`, the classes are first reweighted so that the margin is 0 at that threshold.
        """
        if probabilities.shape[1] < 2:
            return np.zeros(len(probabilities))
        if self.threshold is not None and positive_index is not None:
            class_weights = np.where(np.arange(2) == positive_index, 1 - self.threshold, self.threshold)
            probabilities = probabilities * class_weights
            probabilities /= probabilities.sum(1, keepdims=True) + 1e-300
        second_largest, largest = np.sort(probabilities, 1).T[-2:]
        return np.asarray(1 - (largest - second_largest))
