"""Read and decode the log for the trainer."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.log import LeaderLease, Offsets, Record, parse_partition_key
from liquid_service.messages import EventBatch, EventReader, Message, MessageReader
from liquid_service.messages.key_commands import decode_key_command, is_key_command
from liquid_service.settings import Settings
from liquid_service.training.embedding import embed_messages
from liquid_stream.encoders import ColumnEncoders

logger = logging.getLogger(__name__)

DecodedRecord = tuple[Record, Message | RejectedError | None]

_MAX_BATCH_BYTES = 2048 * 1024
_MAX_THROTTLED_BATCH_BYTES = _MAX_BATCH_BYTES // 16
"""Smaller, because a throttled trainer yields the CPU only between batches."""
_MAX_BATCH_RECORDS = 500
_MAX_EMBEDDING_BATCH_RECORDS = 128
_PREFETCH_BATCHES = 4
_MIN_PREFETCH_RECORD_BYTES = 8 * 1024
_RETRY_SECONDS = 1
_MAX_LIVE_EVENT_AGE_SECONDS = 3600
"""An older event is part of a backlog. It gains little from an early prediction, which a staler model would make."""


class RecordPrefetcher:
    """Reads and decodes records in batches.

    Large messages are decoded in advance on another thread. For small ones, the overhead would exceed the gain.

    Attributes
    ----------
    pause_reason
        Why reading is paused, or None if it is not.
    """

    def __init__(self, lease: LeaderLease, settings: Settings, encoders: ColumnEncoders) -> None:
        self._lease = lease
        self._encoders = encoders
        self._max_batch_records = _MAX_EMBEDDING_BATCH_RECORDS if encoders else _MAX_BATCH_RECORDS
        self._message_reader = MessageReader(settings)
        self._event_reader = EventReader(settings) if settings.label_field else None
        self._model_name = settings.model_name
        self._champion_topic = settings.champion_topic
        self._label_topics = settings.label_topic
        self._event_topics = settings.topic if settings.label_field else ()
        self._undecoded_records: deque[Record] = deque()
        self._peeked_offsets: Offsets = {}
        self._retry_time = 0.0
        self.pause_reason: str | None = None
        self._batches = map(self._embed_batch, self._read_batches()) if encoders else self._read_batches()
        self._executor = ThreadPoolExecutor(1, "record-prefetcher")
        self._prefetched_batches: deque[Future[list[DecodedRecord]]] = deque()
        self._last_batch: list[DecodedRecord] = []
        self._timeout_seconds = 0.0
        self._max_batch_bytes = _MAX_BATCH_BYTES

    def poll_records(self, timeout: float, is_throttled: bool) -> list[DecodedRecord]:
        """Return the next batch of records, which is empty if none arrives within about `timeout` seconds."""
        self._timeout_seconds = timeout
        self._max_batch_bytes = _MAX_THROTTLED_BATCH_BYTES if is_throttled else _MAX_BATCH_BYTES
        prefetch_count = self._get_prefetch_count(is_throttled)
        while len(self._prefetched_batches) < prefetch_count:
            self._prefetched_batches.append(self._executor.submit(next, self._batches))
        if not self._prefetched_batches:
            self._last_batch = next(self._batches)
        elif wait([self._prefetched_batches[0]], 2 * timeout).done:
            self._last_batch = self._prefetched_batches.popleft().result()
        else:
            return []
        return self._last_batch

    def _get_prefetch_count(self, is_throttled: bool) -> int:
        """Return how many batches to read on the background thread. With 0, the caller's thread reads them."""
        if not self._last_batch:
            return 1
        if not self._encoders and (is_throttled or _get_record_size(self._last_batch[0]) < _MIN_PREFETCH_RECORD_BYTES):
            return 0
        return _PREFETCH_BATCHES

    def is_event_partition(self, partition_key: str) -> bool:
        """Return whether the partition holds the user's events, and not labels or the service's messages."""
        return partition_key.rpartition(":")[0] in self._event_topics

    def peek_events(self, pending_records: Iterable[DecodedRecord]) -> list[tuple[Record, EventBatch]]:
        """Return the upcoming live events that no earlier call has returned.

        `pending_records` are those that `poll_records` has returned and the trainer has not yet processed.
        """
        return self._executor.submit(self._peek_events, [record for record, _ in pending_records]).result()

    def _peek_events(self, records: list[Record]) -> list[tuple[Record, EventBatch]]:
        records += [record for future in self._prefetched_batches for record, _ in future.result()]
        records += self._undecoded_records
        records += self._lease.peek_records(set(filter(self.is_event_partition, self._lease.end_offsets)))
        min_timestamp = time.time() - _MAX_LIVE_EVENT_AGE_SECONDS
        event_records = []
        for record in records:
            is_live_event = self.is_event_partition(record.partition_key) and record.timestamp > min_timestamp
            if is_live_event and record.offset >= self._peeked_offsets.get(record.partition_key, 0):
                self._peeked_offsets[record.partition_key] = record.offset + 1
                with suppress(RejectedError, UnavailableError):  # handled when the record is consumed
                    message = self._decode_record(record)
                    if isinstance(message, EventBatch):
                        event_records.append((record, message))
        if self._encoders:
            embed_messages([events for _, events in event_records], self._encoders)
        return event_records

    def _read_batches(self) -> Iterator[list[DecodedRecord]]:
        max_records = 1
        while True:
            batch: list[DecodedRecord] = []
            size_bytes = 0
            if not self._undecoded_records:
                self._undecoded_records += self._lease.read_records(max_records, self._timeout_seconds)
            while self._undecoded_records and size_bytes <= self._max_batch_bytes:
                decoded = self._decode_next()
                if decoded is None:
                    break
                batch.append(decoded)
                size_bytes += _get_record_size(decoded)
            if size_bytes:  # a read decompresses every record that it returns, so request about one batch
                records_per_batch = self._max_batch_bytes * len(batch) // size_bytes
                max_records = min(max(1, records_per_batch), self._max_batch_records)
            yield batch

    def _embed_batch(self, batch: list[DecodedRecord]) -> list[DecodedRecord]:
        embed_messages([message for _, message in batch], self._encoders)
        return batch

    def _decode_next(self) -> DecodedRecord | None:
        """Return None, after a short wait, while the next record needs a schema registry that is unavailable."""
        if time.monotonic() < self._retry_time:
            time.sleep(self._timeout_seconds)
            return None
        try:
            message: Message | RejectedError | None = self._decode_record(self._undecoded_records[0])
        except RejectedError as rejected:
            message = rejected.with_traceback(None)
        except UnavailableError as error:
            if self.pause_reason != str(error):
                logger.warning("Learning is paused: %s", error)
            self.pause_reason = str(error)
            self._retry_time = time.monotonic() + _RETRY_SECONDS
            return None
        self.pause_reason = None
        return self._undecoded_records.popleft(), message

    def _decode_record(self, record: Record) -> Message | None:
        try:
            return self._parse_message(record)
        except RejectedError, UnavailableError:
            raise
        except Exception as error:
            logger.exception("Decoding a record failed unexpectedly")
            raise RejectedError.from_unexpected(error) from None

    def _parse_message(self, record: Record) -> Message | None:
        if record.value is None:
            return None
        if record.writer_model_name and is_key_command(record.value):  # several models may read one topic
            return decode_key_command(record.value) if record.writer_model_name == self._model_name else None
        topic, _ = parse_partition_key(record.partition_key, "")
        if self._event_reader is None or topic in ("", self._champion_topic):
            return self._message_reader.read_logged_message(record.value)
        is_label_topic = topic in self._label_topics
        return self._event_reader.read_events(record.value, record.key, is_label_topic, topic)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _get_record_size(decoded: DecodedRecord) -> int:
    record, _ = decoded
    return len(record.value or b"")
