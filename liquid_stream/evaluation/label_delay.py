"""Hold predicted batches until their labels would have arrived."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquid_stream.aggregates.events import BatchSource
from liquid_stream.parsing.rows import Rows


class TimeDelay(NamedTuple):
    """Labels arrive `seconds` after the time in the column `time_field`."""

    seconds: float
    time_field: str


@dataclass
class _PendingBatch:
    X: Any
    y: pd.Series
    end_time: float


class LabelQueue:
    """A first-in, first-out queue of batches. `delay` is a number of rows or a `TimeDelay`."""

    def __init__(self, delay: int | TimeDelay) -> None:
        self._delay = delay
        self._batches: deque[_PendingBatch] = deque()
        self._row_count = 0
        self._start_time = -math.inf
        self._end_time = -math.inf

    def advance_time(self, X: Any) -> None:
        """Move to the times of the batch that is predicted next. A batch without any time leaves them unchanged."""
        if not isinstance(self._delay, TimeDelay):
            return
        times = BatchSource(Rows.from_input(X)).read_times(self._delay.time_field)
        times = times[np.isfinite(times)]
        if len(times):
            self._start_time = times.min()
            self._end_time = times.max()
            if self._batches:  # otherwise one timestamp in the future would block the queue
                self._batches[-1].end_time = min(self._batches[-1].end_time, self._end_time)

    def add_batch(self, X: Any, y: pd.Series) -> None:
        self._batches.append(_PendingBatch(X, y, self._end_time))
        self._row_count += len(y)

    def pop_batches(self, is_stream_finished: bool = False) -> Iterator[tuple[Any, pd.Series]]:
        """Remove and yield the batches whose labels have all arrived."""
        while self._batches and (is_stream_finished or self._is_due(self._batches[0])):
            batch = self._batches.popleft()
            self._row_count -= len(batch.y)
            yield batch.X, batch.y

    def _is_due(self, batch: _PendingBatch) -> bool:
        if isinstance(self._delay, TimeDelay):
            return batch.end_time + self._delay.seconds <= self._start_time
        return self._row_count - len(batch.y) >= self._delay
