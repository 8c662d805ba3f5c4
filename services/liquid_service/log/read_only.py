"""The log of a process that only serves published models."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from threading import Event

from liquid_service.errors import RejectedError
from liquid_service.log import DeadLetter
from liquid_service.log.blob_store import BlobStore


class ReadOnlyLog:
    """A `MessageLog` that is empty, refuses every message and has no leader.

    Attributes
    ----------
    last_current_time
        The `time.monotonic` at which the served models were last known to be the latest.
    """

    topic = ""
    is_available = True

    def __init__(self) -> None:
        self.last_current_time: float | None = None

    @property
    def staleness_seconds(self) -> float | None:
        return None if self.last_current_time is None else time.monotonic() - self.last_current_time

    def append_message(self, body: bytes, key: bytes | None = None) -> Future[tuple[int, int]]:
        raise RejectedError(
            'with models_from the service only predicts, without "ids": send labelled events to the Spark job\'s topic',
            "conflict",
        )

    def read_dead_letters(self, count: int) -> list[DeadLetter]:
        return []

    def follow_leader(
        self, on_snapshots: Callable[[Sequence[bytes]], bool], stop_event: Event, blobs: BlobStore | None
    ) -> None:
        stop_event.wait()

    def close(self) -> None:
        pass
