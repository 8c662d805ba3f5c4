"""With two cores or fewer, limit training to one core while prediction requests are arriving."""

import os
import time

from liquid_stream import get_cpu_quota

_THROTTLE_SECONDS = 1


class CpuThrottle:
    """Throttles the trainer for `_THROTTLE_SECONDS` after each request.

    A thread that wakes on a busy core waits for the scheduler's next tick, which takes longer than ten predictions.
    """

    def __init__(self) -> None:
        self._is_cpu_limited = get_cpu_quota() <= 2
        self._last_request_time = -float("inf")

    def record_request(self) -> None:
        self._last_request_time = time.monotonic()

    def yield_if_throttled(self) -> bool:
        """Yield the CPU if throttled, and return whether the trainer must use only one core. Call between steps."""
        is_throttled = self._is_cpu_limited and time.monotonic() - self._last_request_time < _THROTTLE_SECONDS
        if is_throttled and hasattr(os, "sched_yield"):
            os.sched_yield()
        return is_throttled
