"""Log the problems and the data loss of the label join."""

import logging
import math
import time
from collections import Counter

from liquid_service.state.trainer_state import ServingView

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_SECONDS = 60
_UNLABELLED_ROWS_THRESHOLD = 1000
_CAPACITY_ADVICE = "the label join is full. Raise max_waiting_rows or max_waiting_bytes"
_COUNT_MESSAGES = {
    "expired": "rows were dropped with no label: they are older than max_waiting_seconds",
    "unknown": "labels were dropped because their row never arrived: check id_field",
    "evicted": f"rows were dropped with no label: {_CAPACITY_ADVICE}",
    "premature": f"rows were learned before they were mature: {_CAPACITY_ADVICE}",
}


class JoinWarnings:
    """Logs each problem when it appears, and each kind of loss at most once in `_WARNING_INTERVAL_SECONDS`."""

    def __init__(self, counts: Counter[str]) -> None:
        self._logged_counts = counts.copy()
        self._logged_times: dict[str, float] = {}
        self._problems: set[str] = set()

    def log_changes(self, view: ServingView) -> None:
        now = time.monotonic()
        for outcome, message in _COUNT_MESSAGES.items():
            new_count = view.counts[outcome] - self._logged_counts[outcome]
            last_logged_time = self._logged_times.get(outcome, -math.inf)
            if new_count and now - last_logged_time > _WARNING_INTERVAL_SECONDS:
                logger.warning("%d %s", new_count, message)
                self._logged_counts[outcome] = view.counts[outcome]
                self._logged_times[outcome] = now
        problems = set(view.label_health.problems.values())
        if view.counts["waiting"] >= _UNLABELLED_ROWS_THRESHOLD and not (view.version or view.counts["joined"]):
            problems.add(
                f"Over {_UNLABELLED_ROWS_THRESHOLD} rows are waiting, and none has received a label. "
                "Check label_field and id_field."
            )
        for problem in sorted(problems - self._problems):
            logger.warning("%s", problem)
        self._problems = problems
