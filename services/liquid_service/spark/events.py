"""Decode Kafka records, split them by key, and restore their order after the shuffle."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

from liquid_service.errors import RejectedError, UnavailableError
from liquid_service.log import DeadLetter, Record, format_partition_key
from liquid_service.messages import Event, EventReader
from liquid_service.messages.row_keys import RowKeyReader
from liquid_service.spark.settings import SparkSettings
from liquid_stream import InputError

logger = logging.getLogger(__name__)

NO_LOG_TOPIC = ""
"""The job has no topic of its own, so every partition key includes the name of its topic."""


class KafkaRecord(NamedTuple):
    """A row of Spark's Kafka source, with `timestamp` in milliseconds."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class KeyRecord(msgspec.Struct, array_like=True, gc=False):
    """The events of one key in one record, with `timestamp` in seconds."""

    partition_key: str
    offset: int
    timestamp: float
    events: list[Event]


_KEY_RECORDS_DECODER = msgspec.json.Decoder(list[KeyRecord])


def merge_records(encoded_lists: Iterable[bytes]) -> list[KeyRecord]:
    """Decode one key's records, order those of each partition by offset, and merge the partitions by timestamp."""
    records = chain.from_iterable(map(_KEY_RECORDS_DECODER.decode, encoded_lists))
    sorted_records = sorted(records, key=attrgetter("partition_key", "offset"))
    partitions = [list(group) for _, group in groupby(sorted_records, attrgetter("partition_key"))]
    return list(heapq.merge(*partitions, key=attrgetter("timestamp")))


class RecordDecoder:
    """Decodes records with the service's `EventReader`, and finds the key of each event."""

    def __init__(self, settings: SparkSettings) -> None:
        self._reader = EventReader(settings)
        self._key_reader = RowKeyReader(settings.key_column, settings.excluded_columns)
        self._label_topics = settings.label_topic

    def decode_records(self, records: Iterable[KafkaRecord]) -> tuple[dict[str, bytes], list[DeadLetter]]:
        """Return each key's records for `merge_records`, and a dead letter for each record with an invalid event.

        Raise `UnavailableError` if a record needs a schema and the schema registry is unavailable.
        """
        records_by_key: defaultdict[str, list[KeyRecord]] = defaultdict(list)
        dead_letters = []
        for record in records:
            partition_key = format_partition_key(record.topic, record.partition, NO_LOG_TOPIC)
            events_by_key, errors = self._decode_record(record, partition_key)
            for key, events in events_by_key.items():
                records_by_key[key].append(KeyRecord(partition_key, record.offset, record.timestamp / 1000, events))
            if errors:
                source = Record(partition_key, record.offset, value=record.value)
                dead_letters.append(_create_dead_letter(source, errors))
        return {key: msgspec.json.encode(key_records) for key, key_records in records_by_key.items()}, dead_letters

    def _decode_record(
        self, record: KafkaRecord, partition_key: str
    ) -> tuple[dict[str, list[Event]], list[RejectedError]]:
        """Return the valid events of each key, and the errors of the other events."""
        if record.value is None:
            return {}, []
        try:
            batch = self._reader.read_events(record.value, record.key, record.topic in self._label_topics, record.topic)
        except RejectedError as error:
            return {}, [error]
        except UnavailableError, MemoryError:
            raise
        except Exception as error:
            logger.exception("Decoding a record failed unexpectedly")
            return {}, [RejectedError.from_unexpected(error)]
        events_by_key: dict[str, list[Event]] = {}
        errors = batch.validation_errors
        for index, event in enumerate(batch.events):
            try:
                key_events = events_by_key.setdefault(self._read_key(event), [])
            except InputError as error:
                errors.append(RejectedError.from_error(error))
                continue
            if event.id is None and index != len(key_events):  # the processor would derive it from the wrong index
                event.id = f"{partition_key}:{record.offset}:{index}"
            key_events.append(event)
        return events_by_key, errors

    def _read_key(self, event: Event) -> str:
        """A label needs a key too, because that selects the machine which holds its row."""
        return self._key_reader.read_key({self._key_reader.key_column: event.key_value})


def _create_dead_letter(record: Record, errors: list[RejectedError]) -> DeadLetter:
    error = errors[0]
    if len(errors) > 1:
        error = RejectedError(f"{len(errors)} events were rejected. The first: {error}", error.code)
    return DeadLetter.from_record(NO_LOG_TOPIC, record, error.code, str(error))
