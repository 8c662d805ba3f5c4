"""Track unexpected exceptions across the replays from the last snapshot that they cause."""

from collections import Counter

from liquid_service.errors import FatalError, RejectedError
from liquid_service.log import Record

ISOLATED_STEPS = 256
"""After a fault this many steps train a copy of the model, so that further faults need no replay."""


class FaultTracker:
    """The response escalates with each exception at the same record.

    1. The failed step is repeated in isolation, which rejects only the rows that fail.
    2. The exception was not in training, so the record is dead-lettered without being processed.
    3. The record is not the cause, so the service stops.
    """

    def __init__(self) -> None:
        self._fault_counts: Counter[tuple[str, int]] = Counter()
        self.quarantined_records: dict[tuple[str, int], RejectedError] = {}
        self._isolation_start = 0
        self._remaining_isolated_steps = 0

    def record_fault(self, record: Record | None, rows_learned: int, error: Exception) -> None:
        """Record `error` at `record`. `rows_learned` is the model's count before the step that may have failed."""
        location = (record.partition_key, record.offset) if record else ("", -1)
        self._fault_counts[location] += 1
        if self._fault_counts[location] > 2:
            raise FatalError(f"the trainer fails after each recovery, with {error!r}") from error
        if self._fault_counts[location] == 2:
            self.quarantined_records[location] = RejectedError.from_unexpected(error)
        self._isolation_start = rows_learned
        self._remaining_isolated_steps = ISOLATED_STEPS

    def isolate_step(self, rows_learned: int) -> bool:
        """Count a step by a model that has learned `rows_learned` rows, and return whether to isolate it."""
        is_isolated = self._remaining_isolated_steps > 0 and rows_learned >= self._isolation_start
        if is_isolated:
            self._remaining_isolated_steps -= 1
        return is_isolated
