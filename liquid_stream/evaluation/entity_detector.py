"""Detect recurring ids and an event time in a file, which suggest that window aggregates would help."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from liquid_stream.aggregates.events import BatchSource, search_id_suffix
from liquid_stream.datasets import LabelledData
from liquid_stream.parsing.rows import Rows

SAMPLE_ROWS = 10_000
MAX_CANDIDATES = 50
MAX_ENTITIES = 3
MIN_DISTINCT_IDS = 10
MIN_DISTINCT_UNNAMED_IDS = 100
"""A category whose name does not suggest an id needs this many values."""
MIN_REPEATED_FRACTION = 0.05
MIN_ORDERED_FRACTION = 0.9

_search_entity_name = re.compile(
    r"(?i)(?:account|card|customer|device|merchant|terminal|user)(?:.?(?:num|no))?$"
).search
_search_time_name = re.compile(r"(?i)(?:time|timestamp|(?:^|_)(?:ts|at))$").search


class EntityDetector:
    """Samples the first rows of a stream. `kinds` is `FileStream.columns`."""

    def __init__(self, kinds: Mapping[str, str | None]) -> None:
        self._time_columns = find_time_columns(kinds)
        self._id_columns = [
            name for name, kind in kinds.items() if kind == "category" or (kind == "number" and _is_named_as_id(name))
        ][:MAX_CANDIDATES]
        self._samples: list[pd.DataFrame] = []
        self._row_count = 0

    def observe_batches(self, batches: Iterable[LabelledData]) -> Iterator[LabelledData]:
        """Yield `batches` unchanged."""
        for X, y in batches:
            if self._time_columns and self._id_columns and self._row_count < SAMPLE_ROWS:
                self._samples.append(X[list(dict.fromkeys(self._time_columns + self._id_columns))])
                self._row_count += len(X)
            yield X, y

    def find_entities(self) -> tuple[list[str], str] | None:
        """Return the likely entities and the time column, or None unless there are both."""
        if not self._samples:
            return None
        sample = pd.concat(self._samples)
        time_field = next((name for name in self._time_columns if _is_time_ordered(sample, name)), None)
        entities = [name for name in self._id_columns if _has_recurring_ids(sample, name)]
        entities.sort(key=lambda name: not _is_named_as_id(name))
        return (entities[:MAX_ENTITIES], time_field) if entities and time_field else None


def find_time_columns(kinds: Mapping[str, str | None]) -> list[str]:
    """Return the first date columns and numeric columns whose names suggest a time."""
    names = [name for name, kind in kinds.items() if kind == "date" or (kind == "number" and _search_time_name(name))]
    return names[:MAX_CANDIDATES]


def _is_named_as_id(name: str) -> bool:
    return bool(search_id_suffix(name) or _search_entity_name(name))


def _is_time_ordered(sample: pd.DataFrame, name: str) -> bool:
    times = BatchSource(Rows.from_input(sample[[name]])).read_times(name)
    steps = np.diff(times[np.isfinite(times)])
    return bool(np.count_nonzero(steps > 0) > MIN_ORDERED_FRACTION * np.count_nonzero(steps))


def _has_recurring_ids(sample: pd.DataFrame, name: str) -> bool:
    distinct_count = sample[name].nunique()
    min_distinct_count = MIN_DISTINCT_IDS if _is_named_as_id(name) else MIN_DISTINCT_UNNAMED_IDS
    return bool(min_distinct_count <= distinct_count <= (1 - MIN_REPEATED_FRACTION) * sample[name].count())
