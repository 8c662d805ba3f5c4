"""Read the snapshots, blobs and heartbeats that the leader publishes."""

import time
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
from kafka import TopicPartition

from liquid_service.errors import UnavailableError
from liquid_service.log.blob_store import BlobStore
from liquid_service.log.kafka.client_factory import KAFKA_TIMEOUT_SECONDS, KafkaClientFactory, translate_kafka_errors
from liquid_service.log.kafka.topics import RETAINED_SNAPSHOT_COUNT, Heartbeat, ModelTopics, parse_chunk_header

_OFFSET_REQUEST_TIMEOUT_MS = 3000
_POLL_TIMEOUT_MS = 100
_LEASE_LOOKBACK_OFFSETS = 20


class SnapshotFollower:
    """Consumes a model's snapshot and lease topics and, if `blobs` is given, its blob topic.

    Attributes
    ----------
    snapshots
        The latest complete snapshots, newest first.
    snapshot_start_offsets
        The offset of the first chunk of each of these snapshots, oldest first.
    snapshot_end_offset
        The offset after the last chunk of the newest snapshot.
    blob_digests
        The blobs that are on Kafka. They are also stored and pinned in `blobs`.
    heartbeat, heartbeat_timestamp, heartbeat_count
        The latest heartbeat, its record's timestamp in seconds, and the number of heartbeats read.
    """

    def __init__(self, client_factory: KafkaClientFactory, topics: ModelTopics, blobs: BlobStore | None) -> None:
        self._blobs = blobs
        self._consumer = client_factory.create_consumer(auto_offset_reset="earliest")
        self._snapshots_partition = TopicPartition(topics.snapshots, 0)
        self._lease_partition = TopicPartition(topics.lease, 0)
        self._waiting_partition = TopicPartition(topics.waiting, 0)
        self._partitions = [self._snapshots_partition, self._lease_partition]
        if blobs:
            self._partitions.append(self._waiting_partition)
            blobs.unpin_blobs()
        self._consumer.assign(self._partitions)
        self._chunks: list[bytes] = []
        self._first_chunk_offset = 0
        self._is_started = False
        self._high_watermarks: dict[TopicPartition, int] = {}
        self.snapshots: deque[bytes] = deque(maxlen=RETAINED_SNAPSHOT_COUNT)
        self.snapshot_start_offsets: deque[int] = deque(maxlen=RETAINED_SNAPSHOT_COUNT)
        self.snapshot_end_offset = 0
        self.blob_digests: set[str] = set()
        self.heartbeat: Heartbeat | None = None
        self.heartbeat_timestamp = 0.0
        self.heartbeat_count = 0

    def read_to_end(self) -> None:
        """Read all committed records. Unlike a plain poll, raise `UnavailableError` in an outage."""
        with translate_kafka_errors():
            try:
                end_offsets = self._consumer.end_offsets(self._partitions, _OFFSET_REQUEST_TIMEOUT_MS)
            except KeyError as error:  # kafka-python raises this if only some of the topics exist
                raise UnavailableError(f"no trainer has created the topic {error.args[0].topic} yet") from None
            if not self._is_started:
                self._skip_old_heartbeats(end_offsets[self._lease_partition])
                self._is_started = True
            deadline = time.monotonic() + KAFKA_TIMEOUT_SECONDS
            while self._is_behind(end_offsets):
                if self._poll_records(_POLL_TIMEOUT_MS):
                    deadline = time.monotonic() + KAFKA_TIMEOUT_SECONDS
                elif time.monotonic() > deadline:
                    raise UnavailableError(f"timed out after {KAFKA_TIMEOUT_SECONDS} s reading snapshots from Kafka")

    def _skip_old_heartbeats(self, end_offset: int) -> None:
        partition = self._lease_partition
        start_offset = self._consumer.beginning_offsets([partition], _OFFSET_REQUEST_TIMEOUT_MS)[partition]
        self._consumer.seek(partition, max(start_offset, end_offset - _LEASE_LOOKBACK_OFFSETS))

    def _is_behind(self, end_offsets: dict[TopicPartition, int]) -> bool:
        return any(
            (self._consumer.position(partition, _OFFSET_REQUEST_TIMEOUT_MS) or 0) < end_offset
            for partition, end_offset in end_offsets.items()
        )

    def has_new_writes(self) -> bool:
        """Return whether records were written since the last call, committed or not.

        A broker's quota can delay a trainer's commits for longer than the lease while its upload makes progress.
        """
        with translate_kafka_errors():
            self._poll_records(0)  # only a fetch reports the high watermarks
        previous_offsets = self._high_watermarks
        offsets = {partition: self._consumer.highwater(partition) for partition in self._partitions}
        self._high_watermarks = {partition: offset for partition, offset in offsets.items() if offset is not None}
        return any(
            offset > previous_offsets.get(partition, offset) for partition, offset in self._high_watermarks.items()
        )

    def _poll_records(self, timeout_ms: int) -> bool:
        """Poll once, and return whether any record arrived."""
        messages_by_partition = self._consumer.poll(timeout_ms)
        for message in messages_by_partition.get(self._snapshots_partition, ()):
            self._handle_snapshot_chunk(message)
        for message in messages_by_partition.get(self._waiting_partition, ()):
            self._handle_blob(message)
        for message in messages_by_partition.get(self._lease_partition, ()):
            self._handle_heartbeat(message)
        return bool(messages_by_partition)

    def _handle_snapshot_chunk(self, message: Any) -> None:
        is_first, is_last = parse_chunk_header(message)
        if is_first:
            self._chunks = []
            self._first_chunk_offset = message.offset
        elif not self._chunks:  # the snapshot's first chunk was not read
            return
        self._chunks.append(message.value or b"")
        if is_last:
            self.snapshots.appendleft(b"".join(self._chunks))
            self.snapshot_start_offsets.append(self._first_chunk_offset)
            self.snapshot_end_offset = message.offset + 1
            self._chunks = []

    def _handle_blob(self, message: Any) -> None:
        assert self._blobs is not None
        if message.value:
            self.blob_digests.add(self._blobs.add_blob(message.value))
        else:  # a tombstone
            digest = (message.key or b"").decode(errors="replace")
            self.blob_digests.discard(digest)
            self._blobs.unpin_blobs([digest])

    def _handle_heartbeat(self, message: Any) -> None:
        with suppress(msgspec.MsgspecError):
            self.heartbeat = msgspec.json.decode(message.value or b"", type=Heartbeat)
            self.heartbeat_timestamp = message.timestamp / 1000
            self.heartbeat_count += 1

    def close(self) -> None:
        self._consumer.close(timeout_ms=1000)
