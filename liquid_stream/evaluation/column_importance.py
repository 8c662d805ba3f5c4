"""Global column importance: the mean absolute occlusion contribution, on rows that the model has not yet learned."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from liquid_stream.classifier import LiquidClassifier
from liquid_stream.parsing.rows import Rows

MAX_SAMPLE_ROWS = 400
MIN_SAMPLE_ROWS = 20
MAX_PREDICTIONS = 40_000
"""Each sampled row costs one prediction per column. With too many columns for `MIN_SAMPLE_ROWS`, none is sampled."""
MAX_REASONS = 1_000
MAX_LISTED_COLUMNS = 10


class ColumnImportance:
    """Accumulates contributions on a Bernoulli sample of a stream of `total_rows` rows."""

    def __init__(self, total_rows: int, column_count: int, seed: int) -> None:
        sample_size = min(MAX_SAMPLE_ROWS, MAX_PREDICTIONS // column_count)
        self._sampling_rate = sample_size / max(total_rows, 1) if sample_size >= MIN_SAMPLE_ROWS else 0
        self._rng = np.random.default_rng(seed)
        self._contribution_sums: defaultdict[Hashable, float] = defaultdict(float)

    def add_batch(self, model: LiquidClassifier, X: Any) -> None:
        """Add a sample of the rows `X`, which `model` must not have learned."""
        is_sampled = self._rng.random(len(X)) < self._sampling_rate
        if not is_sampled.any():
            return
        for reasons in model.reasons_many(Rows.from_input(X).filter_rows(is_sampled), MAX_REASONS):
            for column, contribution in reasons:
                self._contribution_sums[column] += abs(contribution)

    def build_summary(self) -> list[dict[str, Any]]:
        """Return the most important columns, each with its fraction of all contributions."""
        total = sum(self._contribution_sums.values())
        ranking = sorted(self._contribution_sums.items(), key=lambda item: -item[1])[:MAX_LISTED_COLUMNS]
        return [{"column": str(column), "importance": value / total} for column, value in ranking]
