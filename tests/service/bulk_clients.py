"""Send and read many records with librdkafka, which needs a fraction of the CPU time of the Python client."""

import json
from contextlib import closing

from confluent_kafka import Consumer, Producer, TopicPartition

_TIMEOUT_SECONDS = 180


def produce_json_records(broker, records):
    """Send (topic, value, timestamp in seconds, partition) tuples, and wait for the acknowledgements."""
    errors = []
    config = {"bootstrap.servers": broker.address, "enable.idempotence": True, "queue.buffering.max.messages": 0}
    producer = Producer(config | {"delivery.report.only.error": True})
    for topic, value, seconds, partition in records:
        producer.produce(
            topic,
            json.dumps(value),
            partition=partition,
            timestamp=round(1000 * seconds),
            on_delivery=lambda error, _: errors.append(error),
        )
    assert producer.flush(_TIMEOUT_SECONDS) == 0
    assert not any(errors), errors


def consume_json_values(broker, topic, start_offset=0):
    """Return the values of partition 0 of a topic without transactions, from `start_offset` to its current end."""
    config = {"bootstrap.servers": broker.address, "group.id": "bulk-reader", "enable.auto.commit": False}
    values = []
    with closing(Consumer(config)) as consumer:
        _, end_offset = consumer.get_watermark_offsets(TopicPartition(topic, 0), _TIMEOUT_SECONDS)
        consumer.assign([TopicPartition(topic, 0, start_offset)])
        while remaining_count := end_offset - start_offset - len(values):
            messages = consumer.consume(min(remaining_count, 10_000), _TIMEOUT_SECONDS)
            assert messages, f"timed out reading {topic}"
            values += [json.loads(message.value()) for message in messages]
    return values
