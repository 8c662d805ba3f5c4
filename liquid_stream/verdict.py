"""Predictions with their probabilities and diagnostics."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .delegation.base import Votes
from .numerics.arrays import Array
from .schema.label_encoder import get_most_probable_labels


class Verdict(NamedTuple):
    """A model's predictions and diagnostics for a batch of rows.

    Attributes
    ----------
    labels : tuple
        The class of each column of `probabilities`. Empty for an untrained model.
    probabilities : ndarray of shape (n_rows, n_classes)
    predictions : list
        Each row's predicted label. None for an untrained model, and where the model abstains.
    experts : ndarray of shape (n_rows, n_voters)
        Each voter's weight in each prediction.
    novelty : ndarray of shape (n_rows,)
        From 0 for a row like the training data to 1 for a row unlike all of it. NaN under the paper's mechanisms, and
        from `predict_learn_many`.
    missing : dict
        For each column that usually has a value, the number of these rows in which it was parsed as missing, if any.
    """

    labels: tuple[Any, ...]
    probabilities: Array
    predictions: list[Any]
    experts: Array
    novelty: Array
    missing: dict[Hashable, int]

    @classmethod
    def from_votes(
        cls,
        labels: tuple[Any, ...],
        n_voters: int,
        row_count: int,
        votes: Sequence[Votes],
        missing: dict[Hashable, int],
    ) -> Verdict:
        """Concatenate the `votes` of consecutive blocks. `votes` is empty for an untrained model or an empty batch."""
        if not votes:
            labels = () if row_count else labels
            return cls(
                labels=labels,
                probabilities=np.empty((row_count, len(labels))),
                predictions=[None] * row_count,
                experts=np.zeros((row_count, n_voters)),
                novelty=np.full(row_count, np.nan),
                missing=missing,
            )
        probabilities, experts, novelty = votes[0] if len(votes) == 1 else map(np.concatenate, zip(*votes, strict=True))
        return cls(labels, probabilities, get_most_probable_labels(labels, probabilities), experts, novelty, missing)
