"""The outcome of a batch for each of its keys."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..numerics.arrays import Array
from ..parsing.names import abbreviate_name
from ..verdict import Verdict


class KeyVerdict(NamedTuple):
    """The predictions for the rows of one key, whose ascending indices in the batch are `row_indices`."""

    key: str
    row_indices: Array
    verdict: Verdict


class KeyFailure(NamedTuple):
    """The refusal of all rows of one key, or of one row without a valid key, for which `key` is None.

    A row number in the message of `error` is an index into `row_indices`.
    """

    key: str | None
    row_indices: Array
    error: InputError


class KeyedResult(NamedTuple):
    """Each row of a batch is in exactly one of `verdicts` and `failures`. Both are ordered by their first row."""

    row_count: int
    verdicts: list[KeyVerdict]
    failures: list[KeyFailure]

    @classmethod
    def from_outcomes(cls, row_count: int, outcomes: list[KeyVerdict | KeyFailure]) -> KeyedResult:
        outcomes = sorted(outcomes, key=lambda outcome: outcome.row_indices[0])
        verdicts = [outcome for outcome in outcomes if isinstance(outcome, KeyVerdict)]
        failures = [outcome for outcome in outcomes if isinstance(outcome, KeyFailure)]
        return cls(row_count, verdicts, failures)

    @property
    def labels(self) -> tuple[Any, ...]:
        """The union of the verdicts' labels."""
        return tuple(dict.fromkeys(label for _, _, verdict in self.verdicts for label in verdict.labels))

    @property
    def predictions(self) -> list[Any]:
        """Each row's predicted label. It is None for a row that was refused."""
        predictions = [None] * self.row_count
        for _, row_indices, verdict in self.verdicts:
            for row_index, label in zip(row_indices.tolist(), verdict.predictions, strict=True):
                predictions[row_index] = label
        return predictions

    def raise_first_failure(self) -> None:
        """Raise the error of the first failure, if there is one, with its key or its row in the message."""
        if not self.failures:
            return
        key, row_indices, error = self.failures[0]
        location = f"row {row_indices[0]}" if key is None else f"the rows of the key {abbreviate_name(key)}"
        raise type(error)(f"in {location}: {error}") from None

    def merge_verdicts(self, n_voters: int) -> Verdict:
        """Return one verdict over `labels`. A row has probability 0 for each class that its key does not predict."""
        labels = self.labels
        label_indices = {label: index for index, label in enumerate(labels)}
        probabilities = np.zeros((self.row_count, len(labels)))
        experts = np.zeros((self.row_count, n_voters))
        novelty = np.full(self.row_count, np.nan)
        missing: Counter[Hashable] = Counter()
        for _, row_indices, verdict in self.verdicts:
            columns = np.array([label_indices[label] for label in verdict.labels], np.int64)
            probabilities[row_indices[:, None], columns] = verdict.probabilities
            experts[row_indices] = verdict.experts
            novelty[row_indices] = verdict.novelty
            missing.update(verdict.missing)
        return Verdict(labels, probabilities, self.predictions, experts, novelty, dict(missing))
