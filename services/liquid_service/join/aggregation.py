"""Connect the rows and labels of the label join to the window aggregates."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import numpy as np
from crc32c import crc32c

from liquid_service.join.segment import StoredRow
from liquid_service.messages import Label
from liquid_stream import WindowAggregates
from liquid_stream.aggregates.events import RowSource
from liquid_stream.aggregates.frames import append_to_row

logger = logging.getLogger(__name__)

SERVED_AGGREGATES_FIELD = "@aggregates"
"""The field of a served row that holds the result of `pack_served_aggregates`."""
_CHECKSUM_BYTES = 4
_ENTITY_CHECK_EVENTS = 1000
"""A warning names each entity that has no value in this many of the first events."""


def pack_served_aggregates(names: Sequence[str], features: np.ndarray) -> list[bytes]:
    """Encode each row of `features`, after a checksum of the names that the trainer compares with its own."""
    checksum = _compute_checksum(names)
    return [checksum + row_features.tobytes() for row_features in features]


def _compute_checksum(names: Sequence[str]) -> bytes:
    return crc32c("\0".join(names).encode(errors="surrogatepass")).to_bytes(_CHECKSUM_BYTES)


class EventAggregator(Protocol):
    """Records one row or label at a time.

    A row's *reference* is its entity keys and its time. The join holds it in memory, so that a label reaches the
    aggregates without a read from disk.
    """

    def add_event(self, row: StoredRow, features: dict[str, Any], timestamp: float) -> bytes:
        """Record an event and return its reference, or raise `InputError`. Set `row.aggregates` unless it is set."""

    def add_label(self, reference: bytes, label: Label, is_retraction: bool = False) -> None:
        """Count the label of the event with `reference`, or retract one that was counted."""

    def extend_features(self, features: dict[str, Any], row: StoredRow) -> dict[str, Any]:
        """Return `features` with the aggregates that are stored in `row`."""

    def unpack_served_aggregates(self, field_value: Any, features: dict[str, Any]) -> bytes:
        """Convert a row's `SERVED_AGGREGATES_FIELD` to `StoredRow.aggregates`. It is empty if the names differ."""


class RowAggregator:
    """An `EventAggregator` that records all rows in `aggregates`."""

    def __init__(self, aggregates: WindowAggregates) -> None:
        self.aggregates = aggregates
        self._event_count = 0
        self._has_entity_value = np.zeros(len(aggregates.entities), bool)

    def add_event(self, row: StoredRow, features: dict[str, Any], timestamp: float) -> bytes:
        events, values = self.aggregates.record_events(RowSource(features), timestamp)
        row.aggregates = row.aggregates or values.tobytes()
        if self._event_count < _ENTITY_CHECK_EVENTS:
            self._check_entities(events.keys[0])
        return events.keys.tobytes() + events.times.tobytes()

    def _check_entities(self, keys: np.ndarray) -> None:
        self._event_count += 1
        self._has_entity_value |= keys.astype(bool)
        if self._event_count == _ENTITY_CHECK_EVENTS:
            for index in np.flatnonzero(~self._has_entity_value):
                entity = self.aggregates.entities[index]
                logger.warning("None of %d events had the entity %r: check --entities", self._event_count, entity)

    def add_label(self, reference: bytes, label: Label, is_retraction: bool = False) -> None:
        words = np.frombuffer(bytearray(reference), np.int64)
        self.aggregates.record_labels(words[None, :-1], words[-1:].view(float), [label], is_retraction)

    def extend_features(self, features: dict[str, Any], row: StoredRow) -> dict[str, Any]:
        return append_to_row(features, self.aggregates.feature_names, np.frombuffer(row.aggregates, np.float32))

    def unpack_served_aggregates(self, field_value: Any, features: dict[str, Any]) -> bytes:
        try:
            data = msgspec.convert(field_value, bytes)
        except msgspec.ValidationError:
            return b""
        values = data[_CHECKSUM_BYTES:]
        feature_count, remainder = divmod(len(values), np.dtype(np.float32).itemsize)
        expected_checksum = _compute_checksum(self.aggregates.feature_names[:feature_count])
        return values if data.startswith(expected_checksum) and not remainder else b""
