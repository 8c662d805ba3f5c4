"""The message log, through which every change to the model passes, and the interface of its backends."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from threading import Event
from typing import NamedTuple, Protocol

from msgspec import Struct

from liquid_service.log.blob_store import BlobStore

Offsets = dict[str, int]
"""The next offset to read, by partition key (see `format_partition_key`)."""

_MAX_DEAD_LETTER_BYTES = 512 * 1024


def format_partition_key(topic: str, partition: int, log_topic: str) -> str:
    """Return a key such as "0" for a partition of `log_topic`, and "payments:0" for one of another topic."""
    return str(partition) if topic == log_topic else f"{topic}:{partition}"


def parse_partition_key(partition_key: str, log_topic: str) -> tuple[str, int]:
    """Return the topic and the partition number."""
    topic, _, partition = partition_key.rpartition(":")
    return topic or log_topic, int(partition)


def compute_lag(offsets: Offsets, end_offsets: Offsets) -> Offsets:
    """Count the records of each partition from `offsets` to `end_offsets`."""
    return {key: max(0, end_offset - offsets.get(key, 0)) for key, end_offset in end_offsets.items()}


class Record(Struct, gc=False):
    """An entry of the log.

    Attributes
    ----------
    timestamp
        Seconds since the Unix epoch, or 0 if unknown.
    value
        None if the record only advances the offset: a tombstone or a transaction marker.
    writer_model_name
        The model whose service validated and wrote the message, if any.
    order_timestamp
        The sort key for merging partitions. It equals `timestamp`, unless that is detected as too late.
    """

    partition_key: str
    offset: int
    timestamp: float = 0.0
    value: bytes | None = None
    key: bytes | None = None
    idempotency_key: bytes | None = None
    writer_model_name: str | None = None
    order_timestamp: float = 0.0


class DeadLetter(NamedTuple):
    """A message that was rejected in whole or in part. The field names are also Kafka headers and JSON fields."""

    topic: str
    partition: int
    offset: int
    code: str
    reason: str
    value: bytes

    @classmethod
    def from_record(cls, log_topic: str, record: Record, code: str, reason: str) -> DeadLetter:
        topic, partition = parse_partition_key(record.partition_key, log_topic)
        value = (record.value or b"")[:_MAX_DEAD_LETTER_BYTES]
        return cls(topic, partition, record.offset, code, reason, value)


class LeaderLease(Protocol):
    """One trainer's exclusive access to the log. Any method may raise `LeaseLostError`.

    Attributes
    ----------
    log_id
        Changes when the log is replaced by another of the same name. Empty if the broker has no topic ids.
    topic_ids
        The id of every other input topic that exists.
    end_offsets
        The last known end offset of each partition.
    """

    topic: str
    log_id: str
    topic_ids: dict[str, str]
    end_offsets: Offsets

    def take_snapshots(self) -> Sequence[bytes]:
        """Return the snapshots that are stored in the log, newest first. Only the first call returns any."""

    def fetch_offset_ranges(self) -> dict[str, range]:
        """Return the offsets that each partition still retains."""

    def find_offsets(self, timestamp: float) -> Offsets:
        """Return the first offset at or after `timestamp`, in seconds, for each partition that has one."""

    def was_trimmed(self) -> bool:
        """Return whether `trim_log` has deleted messages, in which case a snapshot that includes them must exist."""

    def seek_offsets(self, offsets: Offsets) -> None: ...

    def read_records(self, max_records: int, timeout: float) -> list[Record]:
        """Return the next records in timestamp order across partitions, waiting up to `timeout` seconds."""

    def peek_records(self, partition_keys: Collection[str]) -> list[Record]:
        """Return some of the next records of these partitions without consuming them."""

    def publish_prediction(self, key: bytes, prediction: bytes) -> None:
        """Send a prediction to the predictions topic. It is acknowledged before any later snapshot is committed."""

    def commit_snapshot(
        self, snapshot: bytes | None, blob_digests: set[str], dead_letters: Sequence[DeadLetter]
    ) -> bool:
        """Commit a snapshot with the dead letters that precede it. If `snapshot` is None, only send a heartbeat.

        Return whether the log stores the snapshot itself, in which case the snapshot file is only a copy.
        """

    def check_lease(self) -> None:
        """Raise `LeaseLostError` if commits have stalled for so long that another trainer may be the leader."""

    def get_disk_usage_bytes(self) -> int:
        """Return the size of the log in the state directory."""

    def trim_log(self, newest_offsets: Offsets, oldest_offsets: Offsets) -> None:
        """Delete data that is no longer needed, given the offsets of the newest and oldest retained snapshots."""

    def release_lease(self, resign: bool) -> None:
        """Release the lease. With `resign`, a standby can take over without waiting for it to expire."""


class MessageLog(Protocol):
    topic: str

    @property
    def is_available(self) -> bool:
        """Whether the log was writable when last contacted."""

    @property
    def staleness_seconds(self) -> float | None:
        """On a follower, the time since the loaded snapshot was last known to be the leader's newest."""

    def append_message(self, body: bytes, key: bytes | None = None) -> Future[tuple[int, int]]:
        """Append `body` with the idempotency key `key`. The future yields its partition and offset once durable."""

    def read_dead_letters(self, count: int) -> list[DeadLetter]:
        """Return the newest `count` dead letters, oldest first."""

    def follow_leader(
        self, on_snapshots: Callable[[Sequence[bytes]], bool], stop_event: Event, blobs: BlobStore | None
    ) -> LeaderLease | None:
        """Follow the leader until this process acquires the lease, or until `stop_event` is set.

        Parameters
        ----------
        on_snapshots
            Receives the leader's snapshots, newest first, and returns whether it loaded the newest.
        stop_event
            Once it is set, None is returned.
        blobs
            Receives the snapshots' blobs. None for a replica that needs none. A replica never acquires the lease.
        """

    def close(self) -> None: ...
