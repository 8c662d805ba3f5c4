"""Buffer dead letters until the next checkpoint commits them."""

import logging
import time

from liquid_service.errors import RejectedError
from liquid_service.log import DeadLetter, Record
from liquid_service.settings import MIB

logger = logging.getLogger(__name__)

_MAX_BYTES = 8 * MIB
_OVERHEAD_BYTES = 1000
_WARNING_INTERVAL_SECONDS = 1


class DeadLetterBuffer:
    def __init__(self, log_topic: str) -> None:
        self._log_topic = log_topic
        self._dead_letters: list[DeadLetter] = []
        self._size_bytes = 0
        self._last_warning_time = 0.0

    @property
    def is_full(self) -> bool:
        return self._size_bytes > _MAX_BYTES

    def add_record(self, record: Record, rejected: RejectedError) -> None:
        dead_letter = DeadLetter.from_record(self._log_topic, record, rejected.code, str(rejected))
        self._dead_letters.append(dead_letter)
        self._size_bytes += len(dead_letter.value) + _OVERHEAD_BYTES
        if time.monotonic() - self._last_warning_time > _WARNING_INTERVAL_SECONDS:
            self._last_warning_time = time.monotonic()
            logger.warning("Dead-lettered %s partition %d offset %d: %r", *dead_letter[:3], dead_letter.reason)

    def take_all(self) -> list[DeadLetter]:
        dead_letters = self._dead_letters
        self._dead_letters = []
        self._size_bytes = 0
        return dead_letters
