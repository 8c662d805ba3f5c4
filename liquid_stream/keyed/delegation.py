"""Delegation of one key's vote between the shared model and its own model."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from ..numerics.arrays import Array, pad_array
from ..parsing.labels import canonicalize_label
from ..verdict import Verdict

SOURCE_NAMES = ("shared", "translated", "own")
INITIAL_LOSSES = (0.0, 2.0, 2.0)
"""In nats. A new key starts with a preference for the shared model."""
LOSS_WINDOW_ROWS = 50
CONFUSION_WINDOW_ROWS = 100
"""The time constants of the sources' losses and of the confusion counts."""
LEARNING_RATE = 0.3
"""The exponent of the likelihood in a source's weight. It is below 1 because no source is the true model (Grünwald,
2012), so that sources of similar quality are averaged."""
CONFUSION_PRIOR_COUNT = 2.0
"""The total of the Dirichlet prior on each row of the confusion matrix."""
SMOOTHING_MASS = 0.002
"""This much uniform probability is added to each source, which bounds its loss on one row."""
ALIGNMENT_STANDARD_ERRORS = 1.0
"""In `align_classes`, the count of each class's match with itself is increased by this many standard errors."""
UPDATE_INTERVAL_ROWS = 16
"""Within a batch, the weights are updated after this many rows."""


class Delegation:
    """Dynamic model averaging (Raftery, Kárný and Ettler, 2010) of three sources, over one key's classes.

    The sources are the shared model; the shared model's most probable class, translated by the key's confusion matrix
    (Dawid and Skene, 1979); and the key's own model.

    Attributes
    ----------
    losses : ndarray of shape (3,)
        The discounted sum of each source's log loss.
    confusion_rows : dict
        The row of `confusion_counts` for each class that the shared model has predicted, by `get_class_id`.
    confusion_counts : ndarray of shape (len(confusion_rows), n_classes)
        The discounted number of rows with each prediction of the shared model and each label.
    seen_classes : ndarray of shape (n_classes,)
        Whether the key has had a row of each class.
    """

    def __init__(self) -> None:
        self.losses = np.array(INITIAL_LOSSES)
        self.confusion_rows: dict[str, int] = {}
        self.confusion_counts = np.zeros((0, 0))
        self.seen_classes = np.zeros(0, bool)

    @property
    def weights(self) -> Array:
        """The weight of each of `SOURCE_NAMES`."""
        return np.asarray(softmax(-LEARNING_RATE * self.losses))

    def predict_probabilities(self, labels: Sequence[Any], own: Array, shared: Verdict) -> Array:
        """Combine `shared` with the key's probabilities `own`, of shape (n_rows, len(labels))."""
        sources = self._compute_sources(own, select_classes(shared, labels), _get_predicted_class_ids(shared))
        return np.asarray(np.einsum("s,src->rc", self.weights, sources))

    def predict_learn(self, labels: Sequence[Any], own: Array, shared: Verdict, y: Array) -> Array:
        """Return `predict_probabilities`, and learn from the class indices `y`, in which -1 is a row to skip."""
        shared_probabilities = select_classes(shared, labels)
        class_ids = _get_predicted_class_ids(shared)
        self.seen_classes = pad_array(self.seen_classes, len(labels))
        probabilities = np.empty_like(own)
        for start in range(0, len(y), UPDATE_INTERVAL_ROWS):
            rows = slice(start, start + UPDATE_INTERVAL_ROWS)
            sources = self._compute_sources(own[rows], shared_probabilities[rows], class_ids[rows])
            probabilities[rows] = np.einsum("s,src->rc", self.weights, sources)
            self._update_losses(sources, y[rows])
            self._update_confusion(class_ids[rows], y[rows])
        return probabilities

    def align_classes(self, labels: Sequence[Any]) -> Array:
        """Return, for each of the key's `labels`, the index of the one as which the shared model should learn it.

        This is the permutation that agrees best with the shared model's predictions, beyond the agreement that is
        expected by chance (Kuhn, 1955). Training on it is the hard EM step of learning from crowds (Raykar and others,
        2010): a key that uses the labels differently then improves the shared model instead of contradicting it.
        """
        counts = self._select_counts([get_class_id(label) for label in labels], len(labels))
        expected_counts = np.outer(counts.sum(1), counts.sum(0)) / (counts.sum() or 1)
        margins = ALIGNMENT_STANDARD_ERRORS * np.sqrt(expected_counts.diagonal() + 1)
        _, class_indices = linear_sum_assignment((counts - expected_counts).T + np.diag(margins), maximize=True)
        return np.asarray(class_indices)

    def _select_counts(self, class_ids: list[str], n_classes: int) -> Array:
        """Return the confusion counts of the shared model's classes `class_ids`, with shape (n_ids, n_classes)."""
        counts = np.zeros((len(self.confusion_rows) + 1, n_classes))  # the last row is for any other class
        counts[:-1, : self.confusion_counts.shape[1]] = self.confusion_counts
        return counts[[self.confusion_rows.get(class_id, -1) for class_id in class_ids]]

    def _compute_sources(self, own: Array, shared: Array, class_ids: list[str]) -> Array:
        """Return each source's distribution over the seen classes, with shape (3, n_rows, n_classes)."""
        n_classes = own.shape[1]
        class_mask = self.seen_classes if self.seen_classes.any() else np.ones(n_classes, bool)
        translated = self._select_counts(class_ids, n_classes) + CONFUSION_PRIOR_COUNT / class_mask.sum()
        sources = (np.stack([shared, translated, own]) + SMOOTHING_MASS / class_mask.sum()) * class_mask
        return np.asarray(sources / sources.sum(2, keepdims=True))

    def _update_losses(self, sources: Array, y: Array) -> None:
        rows = np.flatnonzero((y >= 0) & self.seen_classes[y])
        self.losses *= (1 - 1 / LOSS_WINDOW_ROWS) ** len(rows)
        self.losses -= np.log(sources[:, rows, y[rows]]).sum(1)

    def _update_confusion(self, class_ids: list[str], y: Array) -> None:
        rows = np.flatnonzero(y >= 0)
        confusion_rows = self.confusion_rows
        count_rows = np.array([confusion_rows.setdefault(class_ids[row], len(confusion_rows)) for row in rows], int)
        counts = pad_array(pad_array(self.confusion_counts, len(confusion_rows)), len(self.seen_classes), axis=1)
        self.confusion_counts = counts * (1 - 1 / CONFUSION_WINDOW_ROWS) ** len(rows)
        np.add.at(self.confusion_counts, (count_rows, y[rows]), 1)
        self.seen_classes[y[rows]] = True

    def to_json(self) -> dict[str, Any]:
        return {
            "losses": self.losses.tolist(),
            "confusion_counts": dict(zip(self.confusion_rows, self.confusion_counts.tolist(), strict=True)),
            "seen_classes": self.seen_classes.tolist(),
        }

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        delegation = cls()
        delegation.losses = np.array(state["losses"])
        delegation.seen_classes = np.array(state["seen_classes"], bool)
        counts = state["confusion_counts"]
        delegation.confusion_rows = {class_id: index for index, class_id in enumerate(counts)}
        delegation.confusion_counts = np.reshape([*counts.values()], (len(counts), len(delegation.seen_classes)))
        return delegation

    @classmethod
    def from_trained_model(cls, n_classes: int) -> Self:
        """Return the delegation of a model that was trained without a shared model. It starts with its own vote."""
        delegation = cls()
        delegation.losses = delegation.losses[::-1].copy()
        delegation.seen_classes = np.ones(n_classes, bool)
        return delegation


def get_class_id(label: Any) -> str:
    """Return a string that identifies the class of `label` in every model."""
    return str(canonicalize_label(label))


def find_class_indices(classes: Sequence[Any], labels: Sequence[Any]) -> Array:
    """Return the index in `classes` of each of `labels`, or -1. An exact match precedes an equivalent literal."""
    indices = {label: index for index, label in enumerate(classes)}
    if unmatched_labels := set(labels) - indices.keys():
        indices_by_id = {get_class_id(label): index for label, index in indices.items()}
        indices |= {label: indices_by_id.get(get_class_id(label), -1) for label in unmatched_labels}
    return np.array([indices[label] for label in labels], np.int64)


def select_classes(verdict: Verdict, labels: Sequence[Any]) -> Array:
    """Return the probabilities of `labels`, of shape (n_rows, len(labels)). They are 0 for an unknown class."""
    padded = pad_array(verdict.probabilities, len(verdict.labels) + 1, axis=1)
    return np.asarray(padded[:, find_class_indices(verdict.labels, labels)])


def _get_predicted_class_ids(verdict: Verdict) -> list[str]:
    """Return the id of each row's prediction, or the empty string if there is none."""
    ids_by_label = {label: "" if label is None else get_class_id(label) for label in set(verdict.predictions)}
    return [ids_by_label[label] for label in verdict.predictions]
