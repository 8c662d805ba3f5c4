"""A model's topics, and the formats of their records."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from kafka import KafkaAdminClient

from liquid_service.log import DeadLetter, Record
from liquid_service.log.blob_store import MAX_BLOB_BYTES
from liquid_service.log.kafka.client_factory import KafkaClientFactory
from liquid_service.settings import MIB, Settings, list_internal_topics

IDEMPOTENCY_KEY_HEADER = "idempotency-key"
MODEL_NAME_HEADER = "liquid-model"
RETAINED_SNAPSHOT_COUNT = 3
_CHUNK_HEADER = "chunk-v1"
_MAX_FUTURE_SKEW_SECONDS = 3600
_SEGMENT_BYTES = 64 * MIB
_LEASE_RETENTION_MS = 3_600_000
_Headers = list[tuple[str, bytes]]


class ModelTopics(NamedTuple):
    """The names of a model's topics.

    Attributes
    ----------
    input
        Receives the messages that the service accepts over HTTP.
    read_only_topics
        The other input topics. Their order breaks ties between records with the same timestamp.
    waiting
        The blobs of the label join, keyed by digest.
    """

    input: str
    read_only_topics: tuple[str, ...]
    snapshots: str
    waiting: str
    lease: str
    dead_letters: str

    @classmethod
    def from_settings(cls, settings: Settings) -> ModelTopics:
        internal_input, snapshots, waiting, lease, dead_letters = settings.internal_topics
        input_topics = (*settings.topic, *settings.label_topic)
        if settings.label_field:  # the user's event topics are never written to
            input_topics = (internal_input, *filter(None, [settings.champion_topic]), *input_topics)
        return cls(input_topics[0], input_topics[1:], snapshots, waiting, lease, dead_letters)

    @classmethod
    def from_model_name(cls, model_name: str) -> ModelTopics:
        """Return the internal topics of any model. The other topics that it reads are unknown."""
        internal_input, snapshots, waiting, lease, dead_letters = list_internal_topics(model_name)
        return cls(internal_input, (), snapshots, waiting, lease, dead_letters)

    def ensure_topics(self, client_factory: KafkaClientFactory, admin: KafkaAdminClient) -> None:
        """Create the topics that the service writes to, unless they exist."""
        client_factory.ensure_topic(admin, self.input, 1 if self.read_only_topics else -1)
        unlimited_retention = {"cleanup_policy": "delete", "retention_ms": "-1", "retention_bytes": "-1"}
        client_factory.ensure_topic(admin, self.snapshots, 1, segment_bytes=_SEGMENT_BYTES, **unlimited_retention)
        client_factory.ensure_topic(admin, self.waiting, 1, cleanup_policy="compact", segment_bytes=_SEGMENT_BYTES)
        client_factory.ensure_topic(
            admin,
            self.lease,
            1,
            cleanup_policy="delete",
            retention_ms=_LEASE_RETENTION_MS,
            segment_ms=_LEASE_RETENTION_MS,
        )
        client_factory.ensure_topic(admin, self.dead_letters, 1, cleanup_policy="delete")


class Heartbeat(msgspec.Struct):
    """The JSON record that the leader commits to the lease topic every second and with each snapshot.

    Attributes
    ----------
    node
        The leader's host and state directory, so that after a restart it need not wait for its old lease to expire.
    process
        A random id of the leader's process.
    snapshot_end
        The offset after the newest snapshot, or 0 if there is none.
    resigned
        Whether the leader has released the lease.
    """

    node: str
    process: str
    snapshot_end: int
    resigned: bool = False


def split_snapshot(snapshot: bytes) -> Iterator[tuple[bytes, _Headers]]:
    """Yield the value and headers of each chunk. A chunk is within a broker's default message size limit."""
    starts = range(0, len(snapshot), MAX_BLOB_BYTES)
    for number, start in enumerate(starts, 1):
        yield snapshot[start : start + MAX_BLOB_BYTES], [(_CHUNK_HEADER, b"%d/%d" % (number, len(starts)))]


def parse_chunk_header(message: Any) -> tuple[bool, bool]:
    """Return whether `message` is the first chunk of its snapshot, and whether it is the last."""
    header = dict(message.headers).get(_CHUNK_HEADER) or b"0/"
    number, _, chunk_count = header.partition(b"/")
    return number == b"1", number == chunk_count


def convert_to_records(messages: Iterable[Any], partition_key: str) -> list[Record]:
    """Convert one partition's kafka-python messages to records.

    A timestamp far in the future is treated as unknown. Otherwise one wrong clock would release every waiting row.
    """
    max_timestamp_ms = 1000 * (time.time() + _MAX_FUTURE_SKEW_SECONDS)
    records = []
    for message in messages:
        timestamp = message.timestamp / 1000 if 0 < (message.timestamp or 0) < max_timestamp_ms else 0.0
        value = message.value or None  # without -Z, kcat writes a tombstone as an empty value
        record = Record(partition_key, message.offset, timestamp, value, message.key, order_timestamp=timestamp)
        if message.headers:
            headers = dict(message.headers)
            record.writer_model_name = (headers.get(MODEL_NAME_HEADER) or b"").decode(errors="replace") or None
            record.idempotency_key = headers.get(IDEMPOTENCY_KEY_HEADER)
        records.append(record)
    return records


def build_dead_letter_headers(dead_letter: DeadLetter) -> _Headers:
    return [(name, str(value).encode()) for name, value in dead_letter._asdict().items() if name != "value"]


def parse_dead_letter(message: Any) -> DeadLetter:
    headers = {name: (value or b"").decode(errors="replace") for name, value in message.headers}
    topic, partition, offset, code, reason = (headers.get(name, "0") for name in DeadLetter._fields[:-1])
    return DeadLetter(topic, int(partition), int(offset), code, reason, message.value or b"")
