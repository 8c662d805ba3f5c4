"""Write to a topic whose configuration the service may not control."""

import uuid
from contextlib import closing
from typing import Any

from kafka import codec
from kafka.admin import ConfigResource

from liquid_service.errors import RejectedError
from liquid_service.log.kafka.client_factory import KafkaClientFactory, close_producer, translate_kafka_errors

_RECORD_OVERHEAD_BYTES = 512


class TopicWriter:
    """A producer for one topic, which is created if it does not exist.

    An oversized message is rejected before it is sent, because a rejection by the broker would also fail every other
    message in flight.
    """

    def __init__(self, client_factory: KafkaClientFactory, topic: str, **config: Any) -> None:
        self._topic = topic
        with translate_kafka_errors(), closing(client_factory.create_admin()) as admin:
            client_factory.ensure_topic(admin, topic)
            configs = admin.describe_configs([ConfigResource("topic", topic)], config_filter="all")
            topic_config = configs["topic"][topic]  # empty without the permission to describe it
        topic_limit = topic_config.get("max.message.bytes", {}).get("value")
        self._max_message_bytes = int(topic_limit or client_factory.max_message_bytes)
        compression = None if client_factory.compression == "none" else client_factory.compression
        self._compress = getattr(codec, f"{compression}_encode") if compression else bytes
        self._producer = client_factory.create_producer(compression_type=compression, **config)

    def append_message(self, value: bytes, **options: Any) -> Any:
        """Send to partition 0, which preserves order. A unique key makes a compacted topic accept and retain it."""
        return self.send_message(value, uuid.uuid4().hex.encode(), partition=0, **options)

    def send_message(self, value: bytes, key: bytes | None = None, **options: Any) -> Any:
        """Return kafka-python's future. Raise `RejectedError` if `value` is too large for the topic."""
        max_value_bytes = self._max_message_bytes - _RECORD_OVERHEAD_BYTES - len(key or b"")
        if len(value) > max_value_bytes and len(self._compress(value)) > max_value_bytes * 0.99:
            raise RejectedError(
                f"the message exceeds max.message.bytes ({self._max_message_bytes}) of the topic {self._topic}, "
                "even when compressed: send fewer rows at a time",
                "limit",
            )
        with translate_kafka_errors():
            return self._producer.send(self._topic, value, key, **options)

    def close(self, timeout: float = 1) -> None:
        close_producer(self._producer, timeout)
