"""The leader's exclusive access to a model's Kafka topics."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import msgspec
from kafka import IsolationLevel, OffsetAndMetadata, OffsetSpec, TopicPartition, errors

from liquid_service.errors import FatalError, LeaseLostError, UnavailableError
from liquid_service.log import DeadLetter, Offsets, Record, format_partition_key
from liquid_service.log.blob_store import BlobStore
from liquid_service.log.kafka.client_factory import (
    KAFKA_TIMEOUT_SECONDS,
    KafkaClientFactory,
    close_producer,
    describe_topic,
    translate_kafka_errors,
)
from liquid_service.log.kafka.follower import SnapshotFollower
from liquid_service.log.kafka.partition_merger import PartitionMerger
from liquid_service.log.kafka.topics import (
    RETAINED_SNAPSHOT_COUNT,
    Heartbeat,
    ModelTopics,
    build_dead_letter_headers,
    split_snapshot,
)
from liquid_service.log.kafka.writer import TopicWriter
from liquid_service.settings import Settings

logger = logging.getLogger(__name__)

_COMMIT_STALL_TIMEOUT_SECONDS = 30
_SEND_TIMEOUT_SECONDS = 3 * KAFKA_TIMEOUT_SECONDS
_MAX_UNACKNOWLEDGED_PREDICTIONS = 20_000


@contextmanager
def _lose_lease_on_error() -> Iterator[None]:
    """Convert a transient failure to `LeaseLostError`. The next lease starts from the state that Kafka committed."""
    try:
        with translate_kafka_errors():
            yield
    except UnavailableError as error:
        is_fenced = isinstance(error.__cause__, errors.ProducerFencedError | errors.InvalidProducerEpochError)
        raise LeaseLostError("another trainer took over" if is_fenced else str(error)) from error


class KafkaLeaderLease:
    """A `LeaderLease` on Kafka. Constructing one fences every earlier leader.

    Parameters
    ----------
    follower
        Provides the previous leader's snapshots.
    blobs
        Holds the blobs that the snapshots refer to.
    heartbeat
        Identifies this process.
    on_commit
        Called after each committed transaction.
    """

    def __init__(
        self,
        settings: Settings,
        client_factory: KafkaClientFactory,
        follower: SnapshotFollower,
        blobs: BlobStore,
        heartbeat: Heartbeat,
        on_commit: Callable[[], None],
    ) -> None:
        self._topics = ModelTopics.from_settings(settings)
        self.topic = self._topics.input
        self._blobs = blobs
        self._on_commit = on_commit
        self._renewal_seconds = settings.lease_seconds / 4
        transactional_id = f"{settings.model_name}-trainer"
        # With the user's event topics, a consumer group that is named after a topic probably belongs to the user.
        self._group_id = transactional_id if settings.label_field else settings.model_name
        self._has_warned = False
        self._last_commit_time = time.monotonic()
        self._unacknowledged_sends: deque[Any] = deque()
        with ExitStack() as clients, _lose_lease_on_error():
            self._admin = clients.enter_context(closing(client_factory.create_admin()))
            consumer = client_factory.create_consumer()
            clients.callback(consumer.close, timeout_ms=1000)
            self._merger = PartitionMerger(
                consumer, lambda: self._fetch_offsets(OffsetSpec.LATEST), settings.merge_seconds
            )
            self._producer = client_factory.create_producer(transactional_id=transactional_id)
            clients.callback(close_producer, self._producer)
            if settings.is_publishing_predictions:
                assert settings.predictions_topic is not None
                writer = TopicWriter(client_factory, settings.predictions_topic, linger_ms=5)
                self._prediction_writer = clients.enter_context(closing(writer))

            # 1. Fence the earlier leaders, which can no longer commit after this.
            self._producer.init_transactions()
            self._heartbeat = msgspec.structs.replace(heartbeat, snapshot_end=follower.snapshot_end_offset)
            self._renew_lease()

            # 2. Read everything that they committed.
            follower.read_to_end()
            self._heartbeat.snapshot_end = follower.snapshot_end_offset
            self._inherited_snapshots = list(follower.snapshots)
            self._snapshot_start_offsets = deque(follower.snapshot_start_offsets, RETAINED_SNAPSHOT_COUNT)
            self._referenced_blobs = deque([set(follower.blob_digests)], RETAINED_SNAPSHOT_COUNT)

            # 3. Find the input partitions.
            self.topic_ids = self._discover_topics()
            self.log_id = self.topic_ids.pop(self.topic, "")
            self._refresh_metadata()
            for topic in set(self._topics.read_only_topics) - self.topic_ids.keys():
                logger.warning("The topic %s does not exist. It will be read once it is created", topic)
            self._clients = clients.pop_all()

    def _discover_topics(self) -> dict[str, str]:
        """Update `_partitions`, and return the id of each input topic that exists."""
        topic_ids = {}
        partitions = {}
        for topic in self.topic, *self._topics.read_only_topics:
            if description := describe_topic(self._admin, topic):
                topic_ids[topic], partition_numbers = description
                for number in partition_numbers:
                    partitions[format_partition_key(topic, number, self.topic)] = TopicPartition(topic, number)
        if self.topic not in topic_ids:
            raise LeaseLostError(f"the topic {self.topic} no longer exists")
        self._partitions = partitions
        return topic_ids

    def _refresh_metadata(self) -> None:
        """Update `end_offsets`, and raise `LeaseLostError` if a topic was created or deleted.

        A consumer reports no error when its topic is re-created, so this check must precede every commit.
        """
        expected_ids = self.topic_ids | {self.topic: self.log_id}
        current_ids = self._discover_topics()
        for topic in expected_ids | current_ids:
            if expected_ids.get(topic) != current_ids.get(topic):
                raise LeaseLostError(f"the topic {topic} was created or deleted")
        # The lag includes the records after another producer's open transaction, although they are not readable yet.
        self.end_offsets = self._fetch_offsets(OffsetSpec.LATEST, IsolationLevel.READ_UNCOMMITTED)

    def _fetch_offsets(
        self, spec: OffsetSpec | int, isolation_level: IsolationLevel = IsolationLevel.READ_COMMITTED
    ) -> Offsets:
        partitions = self._partitions  # another thread may replace the attribute
        results = self._admin.list_partition_offsets(dict.fromkeys(partitions.values(), spec), isolation_level)
        return {key: results[partition].offset for key, partition in partitions.items()}

    def take_snapshots(self) -> Sequence[bytes]:
        snapshots = self._inherited_snapshots
        self._inherited_snapshots = []
        return snapshots

    def fetch_offset_ranges(self) -> dict[str, range]:
        with _lose_lease_on_error():
            start_offsets = self._fetch_offsets(OffsetSpec.EARLIEST)
            end_offsets = self._fetch_offsets(OffsetSpec.LATEST, IsolationLevel.READ_UNCOMMITTED)
        return {key: range(start_offset, end_offsets[key]) for key, start_offset in start_offsets.items()}

    def find_offsets(self, timestamp: float) -> Offsets:
        with _lose_lease_on_error():
            offsets = self._fetch_offsets(int(1000 * timestamp), IsolationLevel.READ_UNCOMMITTED)
        return {key: offset for key, offset in offsets.items() if offset >= 0}

    def was_trimmed(self) -> bool:
        return False  # retention may have deleted messages before the service first started

    def seek_offsets(self, offsets: Offsets) -> None:
        partitions = self._partitions
        self._merger.assign_partitions(partitions, {key: offsets.get(key, 0) for key in partitions})

    def read_records(self, max_records: int, timeout: float) -> list[Record]:
        with _lose_lease_on_error():
            if len(self._partitions) > len(self._merger.fetched_offsets):
                self.seek_offsets({})  # new partitions start at offset 0
            try:
                return self._merger.read_records(max_records, timeout)
            except errors.CorruptRecordError as error:
                raise FatalError(
                    f"a topic is damaged on the broker ({error}). Restore the partition, "
                    "or delete the records up to that offset and start once with --accept-lost-data"
                ) from error

    def peek_records(self, partition_keys: Collection[str]) -> list[Record]:
        with _lose_lease_on_error():
            return self._merger.peek_records(partition_keys)

    def publish_prediction(self, key: bytes, prediction: bytes) -> None:
        with _lose_lease_on_error():
            future = self._prediction_writer.send_message(prediction, key)
            self._unacknowledged_sends.append(future)
            if len(self._unacknowledged_sends) % _MAX_UNACKNOWLEDGED_PREDICTIONS == 0:
                future.get(_SEND_TIMEOUT_SECONDS)

    def commit_snapshot(
        self, snapshot: bytes | None, blob_digests: set[str], dead_letters: Sequence[DeadLetter]
    ) -> bool:
        with _lose_lease_on_error():
            self._refresh_metadata()
            for _ in range(len(self._unacknowledged_sends)):
                self._unacknowledged_sends.popleft().get(_SEND_TIMEOUT_SECONDS)
            if snapshot:
                self._upload_snapshot(snapshot, blob_digests, dead_letters)
            else:
                self._renew_lease()
        return True

    def _upload_snapshot(self, snapshot: bytes, blob_digests: set[str], dead_letters: Sequence[DeadLetter]) -> None:
        """Send the new blobs and the snapshot's chunks, one at a time, so that none times out under a broker's quota.

        A long upload takes several transactions, each of which renews the lease. Followers use a snapshot only once
        they have its last chunk, which is committed together with the dead letters.
        """
        producer = self._producer
        topics = self._topics
        uploaded_digests = set().union(*self._referenced_blobs)
        self._referenced_blobs.append(blob_digests)
        producer.begin_transaction()
        for digest in blob_digests - uploaded_digests:
            self._send_large_record(topics.waiting, self._blobs.read_blob(digest), key=digest.encode())
        chunk_offsets = [
            self._send_large_record(topics.snapshots, chunk, headers=headers)
            for chunk, headers in split_snapshot(snapshot)
        ]
        self._heartbeat.snapshot_end = chunk_offsets[-1] + 1
        unused_digests = uploaded_digests.difference(*self._referenced_blobs)
        pending_sends = [producer.send(topics.waiting, None, digest.encode(), partition=0) for digest in unused_digests]
        for dead_letter in dead_letters:
            headers = build_dead_letter_headers(dead_letter)
            pending_sends.append(producer.send(topics.dead_letters, dead_letter.value, headers=headers, partition=0))
        self._commit_transaction(*pending_sends)
        self._snapshot_start_offsets.append(chunk_offsets[0])

    def _send_large_record(self, topic: str, value: bytes, **options: Any) -> int:
        """Send a record in the open transaction, or in a new one if a lease renewal is due. Return its offset."""
        if time.monotonic() - self._last_commit_time > self._renewal_seconds:
            self._commit_transaction()
            self._producer.begin_transaction()
        future = self._producer.send(topic, value, partition=0, **options)
        return int(future.get(_SEND_TIMEOUT_SECONDS).offset)

    def check_lease(self) -> None:
        if time.monotonic() - self._last_commit_time > _COMMIT_STALL_TIMEOUT_SECONDS:
            raise LeaseLostError(f"no transaction was committed in {_COMMIT_STALL_TIMEOUT_SECONDS} s")

    def _renew_lease(self) -> None:
        self._producer.begin_transaction()
        self._commit_transaction()

    def _commit_transaction(self, *pending_sends: Any) -> None:
        """Add a heartbeat to the open transaction, wait for `pending_sends`, and commit."""
        heartbeat_send = self._producer.send(self._topics.lease, msgspec.json.encode(self._heartbeat), partition=0)
        for future in *pending_sends, heartbeat_send:
            future.get(_SEND_TIMEOUT_SECONDS)
        self._producer.commit_transaction()
        self._last_commit_time = time.monotonic()
        self._on_commit()

    def get_disk_usage_bytes(self) -> int:
        return 0

    def trim_log(self, newest_offsets: Offsets, oldest_offsets: Offsets) -> None:
        """Delete old snapshots and commit the group's offsets. Either may fail: recovery uses a snapshot's offsets."""
        try:
            self._admin.delete_records({TopicPartition(self._topics.snapshots, 0): self._snapshot_start_offsets[0]})
            group_offsets = {
                partition: OffsetAndMetadata(newest_offsets.get(key, 0), "", -1)
                for key, partition in self._partitions.items()
            }
            for error_class in self._admin.alter_group_offsets(self._group_id, group_offsets).values():
                if error_class is not errors.NoError:
                    raise error_class(f"check that the group {self._group_id} has no other consumer")
            self._has_warned = False
        except errors.KafkaError as error:
            if not self._has_warned:
                logger.warning("Could not trim old snapshots or commit the group's offsets: %s", error)
            self._has_warned = True

    def release_lease(self, resign: bool) -> None:
        with self._clients:
            if resign:
                self._heartbeat.resigned = True
                with suppress(errors.KafkaError):
                    self._renew_lease()
