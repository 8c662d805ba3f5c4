"""`WindowAggregates`: the public interface of the aggregates."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from river import base

from .. import snapshot
from ..errors import SnapshotError
from ..numerics.locking import synchronized
from ..parsing.labels import require_valid_labels, validate_labels
from .aggregator import Aggregator
from .events import BatchSource, EventSource, RowSource
from .frames import append_to_batch, append_to_row, decode_batch

_SNAPSHOT_KEY = "aggregates"


class SerializableModel(Protocol):
    def to_bytes(self) -> bytes: ...


class WindowAggregates(Aggregator, base.Transformer):
    """Adds the recent history of an event's entities to the event: counts, means, ratios and label rates.

    Call `add_events` when events occur and `add_labels` when their labels arrive, and train on the rows that
    `add_events` returned. A row then never sees its own label or an event that arrives after it. With labels that have
    no delay, this class can also be a step of a River pipeline. All methods are thread-safe.

    Parameters
    ----------
    entities
        The columns that identify what has a history, such as a card. A tuple of columns is one entity.
    time_field
        The column of the event's time: a date, or a Unix time in seconds or a smaller unit.
    windows
        The time scales, as strings such as `"12h"`, timedeltas or seconds. An event of age `a` has the weight
        `exp(-a / window)`.
    numbers
        The columns to average. By default these are the first eight numeric columns that are not named like an id.
    max_entities
        The maximum number of entity values, over all entities. Beyond it, a new one replaces an inactive one.

    Examples
    --------
    >>> aggregates = WindowAggregates(entities=["card"], time_field="time")
    >>> payments = [
    ...     {"card": "c1", "time": "2026-03-01T09:00:00Z", "amount": 20},
    ...     {"card": "c1", "time": "2026-03-04T09:00:00Z", "amount": 90},
    ... ]
    >>> first, second = aggregates.add_events(payments)
    >>> first["count by card, 7d"], second["amount / mean(amount) by card, 30d"]
    (0.0, 4.5)
    >>> aggregates.add_labels(payments[1:], [True])
    >>> aggregates.transform_one({"card": "c1", "time": "2026-03-05T09:00:00Z"})["rate(label=True) by card, 7d"]
    0.5

    References
    ----------
    [^1]: Whitrow, Hand, Juszczak, Weston and Adams (2009). Transaction aggregation as a strategy for credit card fraud
        detection.
    """

    @synchronized
    def add_events(self, X: Any) -> Any:
        """Return `X` with the aggregates from just before each row, and record the rows in order.

        `X` is a data frame or a list of dicts, and the result has the same type. A refused batch changes nothing.
        """
        _, features = self.record_events(self._decode_batch(X))
        return append_to_batch(X, self.feature_names, features)

    def add_labels(self, X: Any, y: Any) -> None:
        """Record the labels `y` of earlier events `X`, which need only their entities and their time."""
        self._add_source_labels(self._decode_batch(X), y)

    def get_features(self, X: Any) -> Any:
        """Return `X` with the aggregates that each row would get as the next event. Nothing is recorded."""
        return append_to_batch(X, *self.read_features(self._decode_batch(X)))

    def _decode_batch(self, X: Any) -> BatchSource:
        return BatchSource(decode_batch(X, filter(None, [*self.key_columns, self.time_field])))

    def _add_source_labels(self, source: EventSource, y: Any) -> None:
        keys, times, _ = self.parse_events(source, [])
        labels = validate_labels(times, y)
        require_valid_labels(labels)
        self.record_labels(keys, times, labels)

    # River

    @property
    def _supervised(self) -> bool:
        return True  # a pipeline then transforms a row before it calls `learn_one`

    def transform_one(self, x: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return the row `x` with its aggregates. Nothing is recorded, and missing aggregates are omitted."""
        names, features = self.read_features(RowSource(x))
        return append_to_row(x, names, features[0])

    def transform_many(self, X: Any) -> Any:
        """Return what `add_events` would, so that a row sees the earlier rows of `X`. Nothing is recorded."""
        return append_to_batch(X, *self.preview_events(self._decode_batch(X)))

    def learn_one(self, x: Mapping[Any, Any], y: Any = None) -> None:
        """Record the event `x` and, unless `y` is None, its label."""
        self._learn_source(RowSource(x), 1, None if y is None else [y])

    def learn_many(self, X: Any, y: Any = None) -> None:
        """Record the events `X` and then, unless `y` is None, their labels."""
        self._learn_source(self._decode_batch(X), len(X), y)

    @synchronized
    def _learn_source(self, source: EventSource, row_count: int, y: Any) -> None:
        labels = [] if y is None else validate_labels(range(row_count), y)
        require_valid_labels(labels)
        events, _ = self.record_events(source)
        if labels:
            self.record_labels(events.keys, events.times, labels)

    # Snapshots

    @synchronized
    def to_bytes(self, model: SerializableModel | None = None) -> bytes:
        """Return a snapshot. With `model`, it also holds that model, and `LiquidClassifier.from_bytes` loads it."""
        model_state = {} if model is None else snapshot.unpack_snapshot(model.to_bytes())
        state = self.get_metadata() | {"records": self.table.export_records(np.arange(self.entity_count))}
        return snapshot.pack_snapshot(model_state | {_SNAPSHOT_KEY: state}, {})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load the result of `to_bytes`, or raise `SnapshotError`."""
        aggregates = cls.find_in_snapshot(data)
        if aggregates is None:
            raise SnapshotError("the snapshot has no window aggregates")
        return aggregates

    @classmethod
    def find_in_snapshot(cls, data: bytes) -> Self | None:
        """Like `from_bytes`, but return None for a snapshot that holds only a model."""
        state = snapshot.unpack_snapshot(data).get(_SNAPSHOT_KEY)
        if state is None:
            return None
        aggregates = cls.from_metadata(state)
        aggregates.import_records(state["records"])
        return aggregates

    def save(self, path: str | os.PathLike[str], model: SerializableModel | None = None) -> None:
        """Write `to_bytes(model)` atomically. `predict` and `serve --start-from` read such a file with a model."""
        snapshot.write_atomically(path, self.to_bytes(model))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a file from `save`."""
        return cls.from_bytes(Path(path).read_bytes())
