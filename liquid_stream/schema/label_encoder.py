"""Map labels to class indices, and class probabilities back to labels."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, LimitError
from ..numerics.arrays import Array
from ..parsing import names
from ..parsing.column_types import MIN_VOTES_TO_FINALIZE
from ..parsing.labels import (
    are_classes_numeric,
    canonicalize_label,
    find_most_common_literals,
    is_missing_label,
    normalize_label,
    require_valid_labels,
)
from ..state import Stateful


class LabelEncoder(Stateful):
    """Assigns an index to each class.

    Labels with the same canonical form, such as `" Late"` and `"late"`, or `"1"` and `1`, are literals of one class
    unless both are in the initial `classes`. A class is represented by the literal that most of its first rows used,
    which is determined by Boyer and Moore's majority vote.

    Attributes
    ----------
    classes : tuple of length n_classes
        The literal that represents each class.
    indices
        The class index of each literal in `classes`.
    vote_margins
        The margin of the current literal in each vote that is still open, by class index. A vote closes when its
        margin reaches `MIN_VOTES_TO_FINALIZE`.
    """

    def __init__(self, classes: Iterable[Hashable] = (), max_classes: int = 0) -> None:
        self.vote_margins: dict[int, int] = {}
        initial_classes = list(classes)
        require_valid_labels(initial_classes)
        self._set_classes(tuple(dict.fromkeys(initial_classes)))
        _check_class_limit(self.classes, 0, max_classes)

    def _set_classes(self, classes: tuple[Any, ...]) -> None:
        self.classes = classes
        self.indices: dict[Hashable, int] = dict(zip(classes, itertools.count()))
        # Reversed, so that the first of several classes with the same canonical form takes precedence.
        self._indices_by_canonical_label = {
            canonicalize_label(label): index for index, label in reversed(list(enumerate(classes)))
        }

    def find_final_indices(self, labels: list[Any]) -> Array | None:
        """Return the class indices, or None unless every label is in `classes` and its vote is closed."""
        try:
            class_indices = [self.indices[label] for label in labels]
        except KeyError, TypeError:
            return None
        if self.vote_margins and not self.vote_margins.keys().isdisjoint(class_indices):
            return None
        return np.array(class_indices, np.int64)

    def find_final_index(self, label: Any) -> int | None:
        """Return the class index, or None unless `label` is in `classes` and its vote is closed."""
        class_index = self.indices.get(label) if isinstance(label, (int, str, float, np.generic)) else None
        return None if class_index in self.vote_margins else class_index

    def find_indices(self, labels: list[Any]) -> list[int]:
        """Return the class index of each label, or -1 for an unknown class."""
        require_valid_labels(labels)
        indices = self.indices
        canonical_indices = self._indices_by_canonical_label
        return [
            indices[label] if label in indices else canonical_indices.get(canonicalize_label(label), -1)
            for label in labels
        ]

    def find_new_classes(self, labels: list[Any], max_classes: int) -> list[Any]:
        """Return the classes that `labels` would add, sorted, without changing the encoder.

        Raises InputError if a label is invalid or missing, and LimitError if the total would exceed `max_classes`.
        """
        if not labels:
            return []
        class_indices = self.find_indices(labels)
        unknown_counts = Counter(label for label, index in zip(labels, class_indices, strict=True) if index < 0)
        new_classes = list(find_most_common_literals(unknown_counts).values())
        classes_are_numeric = are_classes_numeric([*self.classes, *new_classes])
        for label in unknown_counts:
            if isinstance(label, str) and is_missing_label(label, classes_are_numeric):
                raise InputError(f"the label in row {labels.index(label)} is missing: {label!r} is not a class")
        _check_class_limit(new_classes, len(self.classes), max_classes)
        return names.sort_and_validate_names(new_classes, "label")

    def update_classes(self, labels: list[Any], new_classes: list[Any]) -> Array:
        """Add `new_classes` from `find_new_classes`, count the votes of `labels`, and return their class indices."""
        if new_classes:
            class_count = len(self.classes)
            self.vote_margins |= dict.fromkeys(range(class_count, class_count + len(new_classes)), 0)
            self._set_classes((*self.classes, *new_classes))
        class_indices = self.find_indices(labels)
        for label, class_index in zip(labels, class_indices, strict=True):
            if class_index in self.vote_margins:
                self._vote_on_literal(normalize_label(label), class_index)
        return np.array(class_indices, np.int64)

    def _vote_on_literal(self, label: Any, class_index: int) -> None:
        current_literal = self.classes[class_index]
        is_same_literal = type(label) is type(current_literal) and label == current_literal
        self.vote_margins[class_index] += 1 if is_same_literal else -1
        if self.vote_margins[class_index] < 0:
            self.vote_margins[class_index] = 1
            self._set_classes((*self.classes[:class_index], label, *self.classes[class_index + 1 :]))
        elif self.vote_margins[class_index] >= MIN_VOTES_TO_FINALIZE:
            del self.vote_margins[class_index]

    def get_state(self) -> dict[str, Any]:
        return {"classes": [*map(names.encode_name, self.classes)], "vote_margins": sorted(self.vote_margins.items())}

    def set_state(self, state: dict[str, Any]) -> None:
        self._set_classes(tuple(map(names.decode_name, state["classes"])))
        self.vote_margins = dict(state["vote_margins"])


def _check_class_limit(new_classes: Sequence[Any], class_count: int, max_classes: int) -> None:
    if new_classes and class_count + len(new_classes) > max_classes:
        example = names.abbreviate_name(new_classes[-1])
        raise LimitError(
            f"the model would have more than {max_classes} classes, among them {example}: "
            "check that the label is not an id or a quantity, or raise the limit on classes"
        )


def get_most_probable_labels(labels: Sequence[Any], probabilities: Array) -> list[Any]:
    """Return the most probable label of each row of `probabilities`, of shape (n_rows, n_labels).

    The result is None for every row if `labels` is empty.
    """
    if not labels:
        return [None] * len(probabilities)
    return [labels[index] for index in probabilities.argmax(1).tolist()]


@functools.lru_cache(maxsize=16, typed=True)
def make_label_array(*labels: Any) -> Array:
    """Return `labels` as an array, with a numeric dtype if they share a numeric type and dtype object otherwise."""
    if len(set(map(type, labels))) == 1 and isinstance(labels[0], int | float | np.number | np.bool_):
        array = np.array(labels)
        rounds_integers = array.dtype.kind == "f" and isinstance(labels[0], int)  # if they do not fit an integer dtype
        if not rounds_integers:
            return array
    return np.fromiter(labels, object, len(labels))
