"""The trainer's position in the log."""

from typing import Self

import msgspec

from liquid_service.join.watermark import Watermark
from liquid_service.log import Offsets, format_partition_key, parse_partition_key


class LogState(msgspec.Struct):
    """The position in the log. Its partition keys are relative to `topic`.

    Attributes
    ----------
    topic
        The log's topic. Empty in a snapshot of format 1 or 2.
    log_id, topic_ids
        Identify the log and the other topics, so that a re-created one is detected.
    skip_until
        After a rollback, the records before these offsets are replayed only for their unlabelled rows.
    start_at
        The value of that setting at the first start.
    min_timestamps
        By partition key, the time from `start_at`. A record with an earlier timestamp is ignored.
    publish_from
        No prediction is published for a record before these offsets. It precedes the first start, or it is replayed.
    published_ahead
        The partition key and offset of each later record whose predictions were published before the replay began.
    """

    topic: str = ""
    log_id: str = ""
    offsets: Offsets = {}
    topic_ids: dict[str, str] = {}
    skip_until: Offsets = {}
    watermark: Watermark = msgspec.field(default_factory=Watermark)
    start_at: dict[str, str] = {}
    min_timestamps: dict[str, float] = {}
    publish_from: Offsets = {}
    published_ahead: set[tuple[str, int]] = set()

    @property
    def all_topic_ids(self) -> dict[str, str]:
        """The id of every input topic, including the log's."""
        return self.topic_ids | {self.topic: self.log_id}

    def get_topic(self, partition_key: str) -> str:
        return parse_partition_key(partition_key, self.topic)[0]

    def should_publish(self, partition_key: str, offset: int) -> bool:
        return offset >= self.publish_from.get(partition_key, 0) and (partition_key, offset) not in self.published_ahead

    def get_unpublished_offsets(self) -> Offsets:
        """Return the offsets before which no prediction remains to be published."""
        return {key: max(offset, self.publish_from.get(key, 0)) for key, offset in self.offsets.items()}

    def continue_publishing(self, previous: Self, lookahead_records: set[tuple[str, int]]) -> Self:
        """Return a copy that publishes only what `previous`, the position that it replaces, has yet to publish.

        `lookahead_records` are those after `previous.offsets` that were predicted ahead of their turn.
        """
        publish_from = previous.get_unpublished_offsets()
        records = previous.published_ahead | lookahead_records
        published_ahead = {(key, offset) for key, offset in records if offset >= publish_from.get(key, 0)}
        return msgspec.structs.replace(self, publish_from=publish_from, published_ahead=published_ahead)

    def translate_keys(self, target: Self) -> dict[str, str]:
        """Return `target`'s key for each partition of a topic that both read, by this state's key."""
        is_same_log = not self.topic and self.log_id == target.log_id
        log_topic = target.topic if is_same_log else self.topic
        topic_ids = self.topic_ids | {log_topic: self.log_id}
        target_ids = target.all_topic_ids
        target_keys = {}
        for key in self.offsets:
            topic, partition = parse_partition_key(key, log_topic)
            if topic in target_ids and is_same_topic(topic_ids.get(topic, ""), target_ids[topic]):
                target_keys[key] = format_partition_key(topic, partition, target.topic)
        return target_keys

    def transfer_position(self, target: Self) -> Self:
        """Return `target` with this state's position in the topics that both read, and none in its other topics."""
        target_keys = self.translate_keys(target)

        def translate_mapping[T](values: dict[str, T]) -> dict[str, T]:
            return {target_keys[key]: value for key, value in values.items() if key in target_keys}

        return msgspec.structs.replace(
            target,
            offsets=translate_mapping(self.offsets),
            skip_until=translate_mapping(self.skip_until),
            min_timestamps=translate_mapping(self.min_timestamps),
            watermark=self.watermark,
        )


def is_same_topic(first_id: str, second_id: str) -> bool:
    """Compare two ids of one topic name. An empty id, from a broker without topic ids, matches any other."""
    return first_id == second_id or not (first_id and second_id)
