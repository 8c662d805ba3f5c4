"""Select the few keys that the metrics and the live page show, so that their size does not depend on the key count."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from liquid_stream.keyed import KeyStatistics
from liquid_stream.keyed.delegation import SOURCE_NAMES

MAX_LISTED_KEYS = 10
MIN_RANKED_ROWS = 50
"""The accuracy of a key with fewer rows is too uncertain to rank."""
RECENT_DRIFT_ROWS = 500
"""A key is drifting until it has learned this many rows after a drift."""


class KeyOverview(NamedTuple):
    """Totals over all keys, and at most `MAX_LISTED_KEYS` keys in each ranking.

    Attributes
    ----------
    source_counts
        For each source of predictions, the number of keys in which it has the largest weight.
    worst
        The lowest recent accuracies, ascending.
    drifting
        The numbers of rows since the latest drifts, ascending.
    delegating
        The largest weights on the shared model, directly or translated, descending. Empty if the keys are isolated.
    """

    key_count: int
    max_keys: int
    is_shared: bool
    drift_count: int
    drifting_count: int
    source_counts: dict[str, int]
    worst: dict[str, float]
    drifting: dict[str, float]
    delegating: dict[str, float]

    @classmethod
    def from_statistics(cls, statistics: Mapping[str, KeyStatistics], max_keys: int, is_shared: bool) -> Self:
        accuracies = {}
        rows_since_drift: dict[str, float] = {}
        delegated_weights = {}
        source_counts = Counter(dict.fromkeys(SOURCE_NAMES, 0))
        for key, key_statistics in statistics.items():
            row_count = key_statistics.rows_learned
            last_drift_row = key_statistics.last_drift_row
            accuracy = key_statistics.accuracy
            weights = key_statistics.delegation_weights
            if accuracy is not None and row_count >= MIN_RANKED_ROWS:
                accuracies[key] = accuracy
            if last_drift_row is not None and row_count - last_drift_row < RECENT_DRIFT_ROWS:
                rows_since_drift[key] = row_count - last_drift_row
            source_counts[max(weights, key=weights.__getitem__)] += 1
            if is_shared:
                delegated_weights[key] = 1 - weights["own"]
        return cls(
            key_count=len(statistics),
            max_keys=max_keys,
            is_shared=is_shared,
            drift_count=sum(key_statistics.drift_count for key_statistics in statistics.values()),
            drifting_count=len(rows_since_drift),
            source_counts=dict(source_counts),
            worst=_select_keys(accuracies, heapq.nsmallest),
            drifting=_select_keys(rows_since_drift, heapq.nsmallest),
            delegating=_select_keys(delegated_weights, heapq.nlargest),
        )


def _select_keys(values: dict[str, float], select: Callable[..., Iterable[tuple[float, str]]]) -> dict[str, float]:
    pairs = select(MAX_LISTED_KEYS, ((value, key) for key, value in values.items()))
    return {key: value for value, key in pairs}
