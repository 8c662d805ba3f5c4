"""Read many partitions as one stream, in timestamp order."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Collection
from itertools import pairwise

from kafka import KafkaConsumer, TopicPartition

from liquid_service.log import Offsets, Record
from liquid_service.log.kafka.topics import convert_to_records

_POLL_TIMEOUT_SECONDS = 0.05
_LOOKAHEAD_RECORDS = 4
_TOLERATED_SKEW_SECONDS = 1
_MAX_FUTURE_WAIT_SECONDS = 2
"""A record whose timestamp is still in the future after this long is no longer delayed."""
_MAX_PEEKED_RECORDS = 5000
_PEEK_TIMEOUT_SECONDS = 0.25


class PartitionMerger:
    """A k-way merge of partitions by `Record.order_timestamp`, so that the order depends only on the records.

    A partition with no buffered records blocks the others while it is known to have more. If it is at its end, the
    records of other partitions are returned once they are stable: they have been in the log for `merge_seconds`, during
    which an earlier record could have arrived. A record is stable if it precedes the older of two samples of the end
    offsets that are at least `merge_seconds` apart.

    Parameters
    ----------
    fetch_end_offsets
        Returns the committed end offset of each partition.

    Attributes
    ----------
    fetched_offsets
        The next offset to fetch from each partition.
    """

    def __init__(self, consumer: KafkaConsumer, fetch_end_offsets: Callable[[], Offsets], merge_seconds: float) -> None:
        self._consumer = consumer
        self._fetch_end_offsets = fetch_end_offsets
        self._merge_seconds = merge_seconds
        self._partitions: dict[str, TopicPartition] = {}
        self._buffers: dict[str, deque[Record]] = {}
        self._stable_offsets: Offsets = {}
        self._end_offsets: Offsets = {}
        self._end_offsets_time = 0.0
        self._future_wait_start_times: dict[str, float] = {}
        self.fetched_offsets: Offsets = {}

    def assign_partitions(self, partitions: dict[str, TopicPartition], start_offsets: Offsets) -> None:
        """Read `partitions`, whose order breaks ties. Only those not yet assigned begin at `start_offsets`."""
        self._partitions = partitions
        self.fetched_offsets = {key: self.fetched_offsets.get(key, start_offsets[key]) for key in partitions}
        self._buffers = {key: self._buffers.get(key, deque()) for key in partitions}
        self._consumer.assign(list(partitions.values()))
        for key, partition in partitions.items():
            self._consumer.seek(partition, self.fetched_offsets[key])

    def read_records(self, max_records: int, timeout: float) -> list[Record]:
        deadline = time.monotonic() + timeout
        while True:
            records = self._merge_buffers(max_records)
            remaining_seconds = deadline - time.monotonic()
            if records or remaining_seconds <= 0:
                return records
            refill_keys = [key for key, buffer in self._buffers.items() if len(buffer) <= _LOOKAHEAD_RECORDS]
            # In a backlog the idle partitions are omitted, because a broker delays a fetch that has no data.
            lagging_keys = [key for key in refill_keys if self._is_behind(key)]
            self._fetch_records(lagging_keys or refill_keys, max_records, remaining_seconds)
            self._update_stable_offsets()

    def _update_stable_offsets(self) -> None:
        has_unstable_head = any(buffer and not self._is_stable(buffer[0]) for buffer in self._buffers.values())
        is_due = time.monotonic() - self._end_offsets_time >= self._merge_seconds
        if len(self._partitions) > 1 and has_unstable_head and is_due:
            self._stable_offsets = self._end_offsets
            self._end_offsets = self._fetch_end_offsets()
            self._end_offsets_time = time.monotonic()

    def peek_records(self, partition_keys: Collection[str]) -> list[Record]:
        """Return the next records of these partitions without consuming them."""
        end_offsets = self._fetch_end_offsets()
        deadline = time.monotonic() + _PEEK_TIMEOUT_SECONDS
        buffers = {key: buffer for key, buffer in self._buffers.items() if key in partition_keys}
        while True:
            refill_keys = [
                key
                for key, buffer in buffers.items()
                if self.fetched_offsets[key] < end_offsets[key] and len(buffer) < _MAX_PEEKED_RECORDS
            ]
            remaining_seconds = deadline - time.monotonic()
            if not refill_keys or remaining_seconds <= 0:
                return [record for buffer in buffers.values() for record in buffer]
            self._fetch_records(refill_keys, _MAX_PEEKED_RECORDS, remaining_seconds)

    def _is_behind(self, key: str) -> bool:
        return self.fetched_offsets[key] < self._end_offsets.get(key, 0)

    def _is_stable(self, record: Record) -> bool:
        return record.offset < self._stable_offsets.get(record.partition_key, 0)

    def _needs_fetch(self, key: str) -> bool:
        """Return whether the partition's next record, or a successor that may correct its timestamp, is unfetched."""
        return len(self._buffers[key]) <= _LOOKAHEAD_RECORDS and self._is_behind(key)

    def _merge_buffers(self, max_records: int) -> list[Record]:
        if any(map(self._needs_fetch, self._buffers)):
            return []
        self._expedite_future_records()
        heads = [
            (buffer[0].order_timestamp, rank, buffer) for rank, buffer in enumerate(self._buffers.values()) if buffer
        ]
        heapq.heapify(heads)
        has_empty_buffer = len(heads) < len(self._buffers)
        records: list[Record] = []
        while heads and len(records) < max_records:
            _, rank, buffer = heads[0]
            if has_empty_buffer and not self._is_stable(buffer[0]):
                break
            record = buffer.popleft()
            records.append(record)
            if self._needs_fetch(record.partition_key):
                break
            if buffer:
                heapq.heapreplace(heads, (buffer[0].order_timestamp, rank, buffer))
            else:
                heapq.heappop(heads)
                has_empty_buffer = True
        return records

    def _expedite_future_records(self) -> None:
        """Prevent busy partitions from starving a partition whose next record has a timestamp in the future."""
        now = time.time()
        heads = [buffer[0] for buffer in self._buffers.values() if buffer]
        has_present_record = any(head.order_timestamp <= now for head in heads)
        for head in heads:
            if head.timestamp <= now:
                self._future_wait_start_times.pop(head.partition_key, None)
                continue
            wait_start_time = self._future_wait_start_times.setdefault(head.partition_key, now)
            if has_present_record and now - wait_start_time > _MAX_FUTURE_WAIT_SECONDS:
                for record in self._buffers[head.partition_key]:
                    if record.order_timestamp > now:
                        record.order_timestamp = 0.0

    def _fetch_records(self, keys: list[str], max_records: int, timeout: float) -> None:
        consumer = self._consumer
        requested = {self._partitions[key]: key for key in keys}
        consumer.pause(*(partition for partition in self._partitions.values() if partition not in requested))
        consumer.resume(*requested)
        messages = consumer.poll(1000 * min(timeout, _POLL_TIMEOUT_SECONDS), max_records)
        for partition, key in requested.items():
            buffer = self._buffers[key]
            if partition in messages:
                records = convert_to_records(messages[partition], key)
                previous_records = [buffer[index] for index in range(-min(len(buffer), _LOOKAHEAD_RECORDS), 0)]
                correct_order_timestamps(previous_records + records)
                buffer += records
            else:
                position = consumer.position(partition, 100) or 0
                if position <= self.fetched_offsets[key]:
                    continue
                buffer.append(Record(key, position - 1))  # skips transaction markers and aborted messages
            self.fetched_offsets[key] = buffer[-1].offset + 1


def correct_order_timestamps(records: list[Record]) -> None:
    """Lower the `order_timestamp` of each record whose timestamp is later than those of two of its successors.

    `records` are consecutive records of one partition. The new value is the later timestamp of the first two such
    successors. One successor is not enough, since its own timestamp may be the wrong one.
    """
    if all(first.timestamp - second.timestamp <= _TOLERATED_SKEW_SECONDS for first, second in pairwise(records)):
        return
    for index, record in enumerate(records):
        successors = records[index + 1 : index + 1 + _LOOKAHEAD_RECORDS]
        earlier_times = [
            other.timestamp for other in successors if 0 < other.timestamp < record.timestamp - _TOLERATED_SKEW_SECONDS
        ]
        if len(earlier_times) >= 2:
            record.order_timestamp = min(record.order_timestamp, max(earlier_times[:2]))
