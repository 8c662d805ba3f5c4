"""A random sample of a stream's rows that includes its rare classes."""

import numpy as np
import pandas as pd

from liquid_stream.numerics.arrays import Array


class StratifiedReservoir:
    """Keeps a uniform sample of at most `rows_per_class` rows of each class, by bottom-k sampling."""

    def __init__(self, rows_per_class: int, seed: int) -> None:
        self._rows_per_class = rows_per_class
        self._rng = np.random.default_rng(seed)
        self._rows: pd.DataFrame | None = None
        self._class_indices = np.empty(0, int)
        self._priorities = np.empty(0)

    def add_rows(self, X: pd.DataFrame, class_indices: Array) -> None:
        rows = pd.concat([self._rows, X], ignore_index=True)
        priorities = np.concatenate([self._priorities, self._rng.random(len(X))])
        class_indices = np.concatenate([self._class_indices, class_indices])
        ranks = pd.Series(priorities).groupby(class_indices).rank().to_numpy()
        is_retained = ranks <= self._rows_per_class
        self._rows = rows[is_retained]
        self._priorities = priorities[is_retained]
        self._class_indices = class_indices[is_retained]

    def get_sample(self) -> tuple[pd.DataFrame, Array]:
        """Return the rows and their class indices, in random order."""
        assert self._rows is not None
        permutation = self._rng.permutation(len(self._rows))
        return self._rows.iloc[permutation].reset_index(drop=True), self._class_indices[permutation]
