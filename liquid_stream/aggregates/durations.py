"""Parse and format durations such as 90s, 12h and 7d."""

import datetime as dt
import math
import re
from contextlib import suppress
from numbers import Real

type Duration = str | float | dt.timedelta

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_match_duration = re.compile(
    r"([\d.e+-]+) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)?"
).fullmatch


def parse_duration(duration: Duration) -> float:
    """Return a positive duration in seconds, or raise ValueError. A number without a unit is in seconds.

    >>> parse_duration("1.5h")
    5400.0
    """
    seconds = math.nan
    if isinstance(duration, dt.timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, Real):
        seconds = float(duration)
    elif isinstance(duration, str) and (match := _match_duration(duration.strip().lower())):
        number, unit = match.groups(default="s")
        with suppress(ValueError):
            seconds = float(number) * _SECONDS_PER_UNIT[unit[0]]
    if not 0 < seconds < math.inf:
        raise ValueError(f"expected a positive duration such as 90s, 30m, 12h or 7d, not {duration!r}")
    return seconds


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit, up to days, that divides it.

    >>> format_duration(5400)
    '90m'
    """
    unit = next((unit for unit in "dhm" if seconds % _SECONDS_PER_UNIT[unit] == 0), "s")
    return f"{seconds / _SECONDS_PER_UNIT[unit]!r}".removesuffix(".0") + unit
