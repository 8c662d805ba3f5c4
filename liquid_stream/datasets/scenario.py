"""A stream as a sequence of contexts, each with training rows and test rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

LabelledData = tuple[pd.DataFrame, pd.Series]


@dataclass(frozen=True, eq=False)
class Context:
    """The labelled rows of one segment of a stream.

    Attributes
    ----------
    name
        The name shown in reports.
    raw_features
        The features before `transform`, of shape (n_rows, n_columns).
    y
        The labels, of shape (n_rows,).
    transform
        Applied to the features on access, one batch at a time, so that images can stay in memory as bytes.
    """

    name: str
    raw_features: pd.DataFrame
    y: pd.Series
    transform: Callable[[pd.DataFrame], pd.DataFrame] | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def X(self) -> pd.DataFrame:
        """The features of all rows, after `transform`."""
        return self.transform(self.raw_features) if self.transform else self.raw_features

    def take_rows(self, rows: Any) -> Context:
        """Return a context of the rows that `rows` selects: an array of indices, a boolean mask or a slice."""
        return replace(
            self,
            raw_features=self.raw_features.iloc[rows].reset_index(drop=True),
            y=self.y.iloc[rows].reset_index(drop=True),
        )

    def shuffle_rows(self, seed: int | np.random.Generator = 0) -> Context:
        return self.take_rows(np.random.default_rng(seed).permutation(len(self)))

    def batches(self, size: int = 128) -> Iterator[LabelledData]:
        """Yield `(X, y)` in batches of `size` rows. The last batch may be shorter."""
        if size < 1:
            raise ValueError(f"the batch size must be at least 1, not {size}")
        for start in range(0, len(self), size):
            X = self.raw_features.iloc[start : start + size]
            yield self.transform(X) if self.transform else X, self.y.iloc[start : start + size]

    @staticmethod
    def concatenate(contexts: Sequence[Context], name: str = "all") -> Context:
        """Concatenate the rows of `contexts`, which must have the same `transform`."""
        raw_features = pd.concat([context.raw_features for context in contexts], ignore_index=True)
        y = pd.concat([context.y for context in contexts], ignore_index=True)
        return Context(name, raw_features, y, contexts[0].transform)


@dataclass(frozen=True, eq=False)
class Scenario:
    """A sequence of contexts, in training order.

    Attributes
    ----------
    train
        The training rows of each context.
    test
        The test rows of each context. `test[i]` is held out from the same source as `train[i]`.
    boundaries
        Whether a learner may be told where each context begins. `LiquidClassifier` does not use this.
    task_at_test
        Whether a learner may be told the context of a test row. `LiquidClassifier` does not use this.
    """

    train: tuple[Context, ...]
    test: tuple[Context, ...]
    boundaries: bool = True
    task_at_test: bool = False

    def __len__(self) -> int:
        """Return the number of training rows."""
        return sum(map(len, self.train))

    @property
    def names(self) -> list[str]:
        return [context.name for context in self.train]

    def batches(self, size: int = 128) -> Iterator[LabelledData]:
        """Yield the training rows as `(X, y)` in batches of `size` rows. A context's last batch may be shorter."""
        for context in self.train:
            yield from context.batches(size)

    def mixed_test(self, seed: int = 0) -> Context:
        """Return the test rows of all contexts, shuffled together."""
        return Context.concatenate(self.test).shuffle_rows(seed)

    def prolonged(self, passes: int, seed: int = 0) -> Scenario:
        """Return a scenario in which each context repeats its training rows `passes` times, reshuffled each time."""
        rng = np.random.default_rng(seed)
        train = []
        for context in self.train:
            repetitions = [context.shuffle_rows(rng) for _ in range(passes)]
            train.append(Context.concatenate(repetitions, context.name))
        return replace(self, train=tuple(train))
