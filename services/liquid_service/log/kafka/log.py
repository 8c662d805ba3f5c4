"""The message log as a Kafka topic, shared by trainers and replicas.

Leader election has two parts. The lease determines when a standby may try to become the leader. One transactional id
decides the outcome: the trainer that initializes it last fences all the others, and only then reads the snapshot from
which it resumes.
"""

import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from kafka import TopicPartition, errors

from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.log import DeadLetter
from liquid_service.log.blob_store import BlobStore
from liquid_service.log.kafka.client_factory import (
    KAFKA_TIMEOUT_SECONDS,
    KafkaClientFactory,
    describe_topic,
    translate_kafka_errors,
)
from liquid_service.log.kafka.follower import SnapshotFollower
from liquid_service.log.kafka.leader_lease import KafkaLeaderLease
from liquid_service.log.kafka.topics import (
    IDEMPOTENCY_KEY_HEADER,
    MODEL_NAME_HEADER,
    Heartbeat,
    ModelTopics,
    parse_dead_letter,
)
from liquid_service.log.kafka.writer import TopicWriter
from liquid_service.settings import Settings

_FOLLOW_INTERVAL_SECONDS = 0.2
_SAMPLED_RECORD_COUNT = 4


class KafkaLog:
    """A `MessageLog` on Kafka.

    Parameters
    ----------
    is_service_topic
        Receives the last record values of a topic, and returns whether the service may write its messages there.
    """

    def __init__(self, settings: Settings, is_service_topic: Callable[[list[bytes]], bool]) -> None:
        self.client_factory = KafkaClientFactory(settings)
        self.topics = ModelTopics.from_settings(settings)
        self.topic = self.topics.input
        self._settings = settings
        self._is_service_topic = is_service_topic
        node_id = f"{socket.gethostname()}:{settings.state_dir.resolve()}"
        self._local_heartbeat = Heartbeat(node=node_id, process=uuid.uuid4().hex, snapshot_end=0)
        self._has_been_leader = False
        self._last_contact_time = time.monotonic()
        self._up_to_date_timestamp: float | None = None
        self._writer: TopicWriter | None = None
        self._send_executor = ThreadPoolExecutor(1, "log-writer")  # a producer's `send` may block

    @property
    def is_available(self) -> bool:
        return time.monotonic() - self._last_contact_time < KAFKA_TIMEOUT_SECONDS

    @property
    def staleness_seconds(self) -> float | None:
        return None if self._up_to_date_timestamp is None else max(0.0, time.time() - self._up_to_date_timestamp)

    def _record_contact(self) -> None:
        self._last_contact_time = time.monotonic()

    def append_message(self, body: bytes, key: bytes | None = None) -> Future[tuple[int, int]]:
        future: Future[tuple[int, int]] = Future()
        future.set_running_or_notify_cancel()
        self._send_executor.submit(self._send_message, body, key, future)
        return future

    def _send_message(self, body: bytes, idempotency_key: bytes | None, future: Future[tuple[int, int]]) -> None:
        def on_success(metadata: Any) -> None:
            future.set_result((metadata.partition, metadata.offset))

        def on_error(error: Exception) -> None:
            # An idempotent producer may remain unusable after a failure.
            with suppress(RuntimeError):  # the executor has been shut down
                self._send_executor.submit(self._discard_writer, writer)
            reason = f"Kafka did not acknowledge the message, but may have stored it: {error}"
            if isinstance(error, errors.UnsupportedCompressionTypeError):
                reason += "; change kafka_compression"
            future.set_exception(UnavailableError(reason))

        try:
            if not self.is_available:
                raise UnavailableError("Kafka is not available")
            if self._writer is None:
                self._writer = self._open_writer()
            writer = self._writer
            headers = [(MODEL_NAME_HEADER, self._settings.model_name.encode())]
            if idempotency_key:
                headers.append((IDEMPOTENCY_KEY_HEADER, idempotency_key))
            send_future = writer.append_message(body, headers=headers)
        except Exception as error:
            future.set_exception(error)
        else:
            send_future.add_callback(on_success).add_errback(on_error)

    def _open_writer(self) -> TopicWriter:
        messages = self._read_last_messages(self.topic, _SAMPLED_RECORD_COUNT)
        if not self._is_service_topic([message.value for message in messages if message.value]):
            hint = "choose another --name" if self._settings.label_field else "set --label-field to learn from them"
            raise RejectedError(
                f"cannot write to the topic {self.topic}, which holds another application's events: {hint}", "conflict"
            )
        return TopicWriter(self.client_factory, self.topic)

    def _discard_writer(self, writer: TopicWriter) -> None:
        if writer is self._writer:
            self._writer = None
            threading.Thread(target=writer.close, args=(2 * KAFKA_TIMEOUT_SECONDS,), daemon=True).start()

    def read_dead_letters(self, count: int) -> list[DeadLetter]:
        # Each dead letter may be followed by a transaction marker, which also takes an offset.
        messages = self._read_last_messages(self.topics.dead_letters, 2 * count)
        return [parse_dead_letter(message) for message in messages[-count:]]

    def _read_last_messages(self, topic: str, offset_count: int) -> list[Any]:
        """Return the messages among the last `offset_count` offsets of each partition."""
        with translate_kafka_errors(), closing(self.client_factory.create_admin()) as admin:
            _, partition_numbers = describe_topic(admin, topic) or ("", [])
        partitions = [TopicPartition(topic, number) for number in partition_numbers]
        if not partitions:
            return []
        messages: list[Any] = []
        with (
            translate_kafka_errors(),
            closing(self.client_factory.create_consumer(auto_offset_reset="earliest")) as consumer,
        ):
            consumer.assign(partitions)
            start_offsets = consumer.beginning_offsets(partitions)
            end_offsets = consumer.end_offsets(partitions)
            for partition in partitions:
                consumer.seek(partition, max(start_offsets[partition], end_offsets[partition] - offset_count))
            deadline = time.monotonic() + KAFKA_TIMEOUT_SECONDS
            while any((consumer.position(partition, 1000) or 0) < end_offsets[partition] for partition in partitions):
                if time.monotonic() > deadline:
                    raise UnavailableError(f"timed out after {KAFKA_TIMEOUT_SECONDS} s reading the topic {topic}")
                for partition_messages in consumer.poll(100).values():
                    messages += partition_messages
        return messages

    def read_snapshots(self, model_name: str, blobs: BlobStore | None) -> Sequence[bytes]:
        """Return the latest snapshots of any model on this cluster, newest first, and add their blobs to `blobs`."""
        topics = ModelTopics.from_model_name(model_name)
        with translate_kafka_errors(), closing(self.client_factory.create_admin()) as admin:
            if describe_topic(admin, topics.snapshots) is None:
                raise RejectedError(f"there is no model named {model_name}: no topic {topics.snapshots}", "not_found")
        with closing(SnapshotFollower(self.client_factory, topics, blobs)) as follower:
            follower.read_to_end()
            return follower.snapshots

    def follow_leader(
        self, on_snapshots: Callable[[Sequence[bytes]], bool], stop_event: threading.Event, blobs: BlobStore | None
    ) -> KafkaLeaderLease | None:
        if self._has_been_leader and self._up_to_date_timestamp is None:
            # This process's model was the newest until its last contact with the broker.
            self._up_to_date_timestamp = time.time() - (time.monotonic() - self._last_contact_time)
        can_lead = self._settings.role != "replica"
        if can_lead:
            with closing(self.client_factory.create_admin()) as admin:
                self.topics.ensure_topics(self.client_factory, admin)
        with closing(SnapshotFollower(self.client_factory, self.topics, blobs)) as follower:
            read_position = 0, 0  # the snapshots' end offset and the blob count at the last call of `on_snapshots`
            loaded_end_offset = 0  # of the newest snapshot that it loaded
            heartbeat_count = 0
            last_activity_time = time.monotonic()
            while not stop_event.is_set():
                read_start_time = time.monotonic()
                follower.read_to_end()
                self._record_contact()
                if follower.has_new_writes():
                    last_activity_time = time.monotonic()
                if follower.heartbeat_count != heartbeat_count:
                    last_activity_time = time.monotonic()
                    if heartbeat_count == 0:  # hosts' clocks may differ, so later heartbeats are timed on arrival
                        last_activity_time -= max(0.0, time.time() - follower.heartbeat_timestamp)
                    heartbeat_count = follower.heartbeat_count

                is_expired = read_start_time - last_activity_time > self._settings.lease_seconds
                if blobs and can_lead and (is_expired or self._is_lease_free(follower.heartbeat)):
                    return self._acquire_lease(follower, blobs)

                position = follower.snapshot_end_offset, len(follower.blob_digests)  # a blob may follow its snapshot
                if position != read_position and follower.snapshot_end_offset != loaded_end_offset:
                    read_position = position
                    if on_snapshots(follower.snapshots):
                        loaded_end_offset = follower.snapshot_end_offset
                if follower.heartbeat and loaded_end_offset and loaded_end_offset >= follower.heartbeat.snapshot_end:
                    self._up_to_date_timestamp = follower.heartbeat_timestamp
                stop_event.wait(_FOLLOW_INTERVAL_SECONDS)
        return None

    def _is_lease_free(self, heartbeat: Heartbeat | None) -> bool:
        """Return whether the lease has no holder, or is held by this process or by this node before a restart."""
        if heartbeat is None or heartbeat.resigned or heartbeat.process == self._local_heartbeat.process:
            return True
        return heartbeat.node == self._local_heartbeat.node and not self._has_been_leader

    def _acquire_lease(self, follower: SnapshotFollower, blobs: BlobStore) -> KafkaLeaderLease:
        self._has_been_leader = True
        self._up_to_date_timestamp = None
        return KafkaLeaderLease(
            self._settings, self.client_factory, follower, blobs, self._local_heartbeat, self._record_contact
        )

    def close(self) -> None:
        self._send_executor.shutdown(cancel_futures=True)
        if self._writer:
            self._writer.close()
