"""Consume prediction requests from one Kafka topic and produce the responses to another."""

import logging
import threading
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import msgspec

from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.log import DeadLetter
from liquid_service.log.kafka.client_factory import KAFKA_TIMEOUT_SECONDS, translate_kafka_errors
from liquid_service.log.kafka.log import KafkaLog
from liquid_service.log.kafka.topics import build_dead_letter_headers, convert_to_records
from liquid_service.log.kafka.writer import TopicWriter
from liquid_service.messages import MessageReader
from liquid_service.node import Node
from liquid_service.serving.keyed_prediction import create_prediction_service
from liquid_stream import InputError

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_SECONDS = 0.5
_POLL_TIMEOUT_MS = 500


class TopicPredictor:
    """Predict the messages of `predict_topic`.

    All processes of a model join one consumer group. Offsets are committed after the responses are acknowledged, so
    delivery is at least once.
    """

    def __init__(self, node: Node, log: KafkaLog) -> None:
        settings = node.settings
        self._node = node
        self._log = log
        self._reader = MessageReader(settings)
        self._prediction_service = create_prediction_service(node)
        self._input_topic = str(settings.predict_topic)
        self._output_topic = settings.predictions_topic or f"{settings.model_name}-predictions"

    def run(self, stop_event: threading.Event) -> None:
        """Consume until `stop_event` is set. Wait for a model first, and reconnect after a broker outage."""
        while not stop_event.wait(_RETRY_INTERVAL_SECONDS):
            try:
                if self._node.view is not None:
                    with translate_kafka_errors():
                        self._consume_requests(stop_event)
            except UnavailableError as error:
                logger.warning("Consuming the topic %s failed and will be retried: %s", self._input_topic, error)

    def _consume_requests(self, stop_event: threading.Event) -> None:
        client_factory = self._log.client_factory
        with closing(client_factory.create_admin()) as admin:
            client_factory.ensure_topic(admin, self._input_topic)
        with ExitStack() as clients:
            response_writer = clients.enter_context(closing(TopicWriter(client_factory, self._output_topic)))
            dead_letter_writer = clients.enter_context(
                closing(TopicWriter(client_factory, self._log.topics.dead_letters))
            )
            consumer = client_factory.create_consumer(
                group_id=f"{self._node.settings.model_name}-predictors",
                auto_offset_reset="earliest",
                session_timeout_ms=9000,
                heartbeat_interval_ms=1000,
            )
            clients.callback(consumer.close, timeout_ms=1000)
            consumer.subscribe([self._input_topic])
            while not stop_event.is_set():
                messages = list(chain.from_iterable(consumer.poll(_POLL_TIMEOUT_MS).values()))
                send_futures = [
                    self._handle_message(message, response_writer, dead_letter_writer)
                    for message in messages
                    if message.value
                ]
                for send_future in send_futures:
                    send_future.get(3 * KAFKA_TIMEOUT_SECONDS)
                if messages:
                    consumer.commit(timeout_ms=KAFKA_TIMEOUT_SECONDS * 1000)

    def _handle_message(self, message: Any, response_writer: TopicWriter, dead_letter_writer: TopicWriter) -> Any:
        """Send the response to `message`, or a dead letter if it is rejected, and return the producer's future."""
        try:
            request = self._reader.read_predict_request(message.value)
            response, served_rows_message = self._prediction_service.handle_request(request)
            request_location = {"partition": message.partition, "offset": message.offset}
            encoded_response = msgspec.json.encode(msgspec.to_builtins(response) | request_location)
            self._reader.limits.check_size(len(encoded_response), "the response")
            if served_rows_message:
                self._log.append_message(served_rows_message).result()
            return response_writer.send_message(encoded_response, message.key)
        except (RejectedError, InputError) as error:
            rejection = RejectedError.from_error(error)
            self._node.monitor.record_rejection(rejection.code, "predict_topic")
            (record,) = convert_to_records([message], str(message.partition))
            dead_letter = DeadLetter.from_record(self._input_topic, record, rejection.code, str(rejection))
            headers = build_dead_letter_headers(dead_letter)
            return dead_letter_writer.send_message(dead_letter.value, headers=headers, partition=0)
