"""Detect clocks: columns that keep reaching new extremes, such as timestamps and sequence numbers.

Every future value of a clock lies outside its training range, so a model that used it would assign every new row to
the latest context. Detection uses a records test (Foster and Stuart, 1954): a value is a record if it lies beyond all
values that are older than a lag.
"""

from typing import Any

import numpy as np

from .._jit.dispatcher import kernel
from ..numerics.arrays import Array
from ..parsing.values import MAX_MAGNITUDE

CLOCK_ENTRY_THRESHOLD = 0.95
"""A column becomes a clock when more than this fraction of its recent changes are records."""
CLOCK_EXIT_THRESHOLD = 0.5
"""A column remains a clock until the fraction of records falls to this value."""
MIN_LAG = 4
MAX_LAG = 32
"""The lag, counted in changes of value, is a quarter of the changes so far, clipped to `MIN_LAG` and `MAX_LAG`.

A longer lag would classify a feature that only drifts as a clock.
"""
MIN_TIMESTAMP = 1e8
"""Larger magnitudes may be timestamps, which arrive much further out of order. `MAX_LAG` does not apply to them."""
MAX_MONITORED_CHANGES = 256
"""Monitoring stops for a column that is neither a clock nor a possible timestamp after this many changes."""

TREND_DTYPE = np.dtype(
    [
        ("last_value", float),
        ("high", float),
        ("next_high_threshold", float),
        ("high_threshold", float),
        ("high_record_rate", float),
        ("low", float),
        ("next_low_threshold", float),
        ("low_threshold", float),
        ("low_record_rate", float),
        ("change_count", np.int64),
        ("next_threshold_update", np.int64),
        ("is_monitored", np.bool_),
        ("is_clock", np.bool_),
    ],
    align=True,
)
"""The state of the test for one feature.

`high` is the highest level that two consecutive values have reached, so a single outlier does not raise it.
`high_threshold` is the value that `high` had one to two lags ago, and `high_record_rate` is the fraction of recent
changes that exceeded it. The `low` fields are symmetric.
"""


def initialize_as_clock(trend: Any) -> None:
    """Treat a date as a clock until the test rejects it, because a date without a time of day changes rarely."""
    trend["is_clock"] = True
    trend["high_record_rate"] = 1.0


@kernel
def update_trend(trend: Any, values: Array, is_frequent: bool) -> bool:
    """Update `trend` with the next `values` of its column, and return whether `trend.is_clock` changed.

    `is_frequent` says whether at least half of the rows have the column. If not, only possible timestamps are used,
    because the TF-IDF weight of a rare word also increases steadily.
    """
    for value in values:
        may_be_timestamp = abs(value) > MIN_TIMESTAMP
        if not (is_frequent or may_be_timestamp) or not abs(value) < MAX_MAGNITUDE:
            continue
        if not trend.change_count:
            trend.high = -np.inf
            trend.low = np.inf
            trend.next_threshold_update = MIN_LAG
        else:
            trend.high = max(trend.high, min(value, trend.last_value))
            trend.low = min(trend.low, max(value, trend.last_value))
            if value == trend.last_value:
                continue
        lag = trend.change_count // 4
        if not may_be_timestamp:
            lag = min(lag, MAX_LAG)
        lag = max(MIN_LAG, lag)
        if trend.change_count >= 2 * MIN_LAG:
            is_high_record = value > trend.high_threshold
            is_low_record = value < trend.low_threshold
            trend.high_record_rate += (is_high_record - trend.high_record_rate) / lag
            trend.low_record_rate += (is_low_record - trend.low_record_rate) / lag
        trend.last_value = value
        trend.change_count += 1
        if trend.change_count >= trend.next_threshold_update:
            trend.high_threshold = trend.next_high_threshold
            trend.next_high_threshold = trend.high
            trend.low_threshold = trend.next_low_threshold
            trend.next_low_threshold = trend.low
            trend.next_threshold_update = trend.change_count + lag

    was_clock = trend.is_clock
    record_rate = max(trend.high_record_rate, trend.low_record_rate)
    trend.is_clock = record_rate > (CLOCK_EXIT_THRESHOLD if was_clock else CLOCK_ENTRY_THRESHOLD)
    if (
        trend.change_count >= MAX_MONITORED_CHANGES
        and record_rate < CLOCK_EXIT_THRESHOLD
        and abs(trend.last_value) <= MIN_TIMESTAMP
    ):
        trend.is_monitored = False
        trend.last_value = 0
    return bool(trend.is_clock != was_clock)
