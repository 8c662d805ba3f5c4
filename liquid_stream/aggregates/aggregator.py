"""The state behind `WindowAggregates`, with the low-level operations that the service also uses."""

import copy
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..errors import InputError, validate_count
from ..numerics.arrays import Array
from ..numerics.copying import SynchronizedModel
from ..numerics.locking import synchronized
from ..parsing.labels import canonicalize_label
from ..parsing.names import get_natural_sort_key
from .durations import Duration, format_duration, parse_duration
from .events import Events, EventSource, combine_keys, find_first_value, search_id_suffix
from .statistics import NO_CLASS, EntityStatistics
from .table import MODIFIED, EntityTable

DEFAULT_WINDOWS = ("1h", "1d", "7d", "30d")
DEFAULT_MAX_ENTITIES = 10_000_000
MAX_ENTITY_LIMIT = 2**31 - 1
"""Slots are 32-bit integers."""
MAX_WINDOWS = 8
MAX_NUMBERS = 256
MAX_INFERRED_NUMBERS = 8
MAX_INSPECTED_COLUMNS = 1_000
MAX_CLASSES = 8
"""Only this many classes get a count and a rate."""

_NEGATIVE_LABELS = frozenset(map(canonicalize_label, (False, "no", "n", "N")))
"""The rate of such a class would only mirror that of the positive one."""

type Entity = str | Sequence[str]
type NamedFeatures = tuple[Sequence[str], Array]
"""The names of the features, and their values with shape (n_rows, n_features)."""


class Aggregator(SynchronizedModel):
    """Turns events into a matrix of features. `WindowAggregates` documents the parameters.

    Attributes
    ----------
    feature_names
        The name of each column of the matrix. Names are only ever appended.
    number_columns
        The columns that are averaged.
    """

    def __init__(
        self,
        entities: Iterable[Entity],
        time_field: str | None,
        windows: Iterable[Duration] = DEFAULT_WINDOWS,
        numbers: Iterable[str] | None = None,
        max_entities: int = DEFAULT_MAX_ENTITIES,
    ) -> None:
        super().__init__()
        validate_count("max_entities", max_entities)
        if max_entities > MAX_ENTITY_LIMIT:
            raise ValueError(f"max_entities must be at most {MAX_ENTITY_LIMIT}, not {max_entities}")
        if not isinstance(time_field, str | None):
            raise ValueError(f"time_field must be a column name, not {time_field!r}")
        window_seconds = _parse_windows(windows)
        entity_columns = _parse_entities(entities)
        self.entities = [columns[0] if len(columns) == 1 else columns for columns in entity_columns]
        self.time_field = time_field
        self.windows = list(map(format_duration, window_seconds))
        self.numbers = None if numbers is None else list(_parse_column_names("numbers", numbers))
        if len(self.numbers or ()) > MAX_NUMBERS:
            raise ValueError(f"numbers must have at most {MAX_NUMBERS} columns")

        self.key_columns = list(itertools.chain.from_iterable(entity_columns))
        self._entity_names = ["+".join(columns) for columns in entity_columns]
        self._entity_ends = np.cumsum(list(map(len, entity_columns)))
        self._statistics = EntityStatistics(window_seconds, max_entities)
        self._class_indices: dict[str, int] = {}
        self._inspected_columns: dict[Hashable, None] = dict.fromkeys([*self.key_columns, time_field])
        """An ordered set of the columns for which it is decided whether they are numbers."""
        self._excluded_prefixes: tuple[str, ...] = ()
        self.number_columns: list[str] = []
        self._add_numbers(self.numbers or [])

    @property
    def max_entities(self) -> int:
        """The capacity, which can be changed. A lower one stops growth, and frees no memory."""
        return self.table.max_entities

    @max_entities.setter
    def max_entities(self, max_entities: int) -> None:
        self.table.max_entities = max_entities

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"max_entities"}

    @property
    def entity_count(self) -> int:
        """The number of entity values that are stored."""
        return self.table.entity_count

    @property
    def last_event_time(self) -> float | None:
        """The time of the event that was recorded last, in seconds."""
        return self._statistics.get_last_event_time() if self._statistics.event_count else None

    @property
    def table(self) -> EntityTable:
        """The entities' records. Only the thread that records events may use it directly."""
        return self._statistics.table

    def select_input_kinds(self, model_kinds: Mapping[Hashable, str]) -> dict[Hashable, str]:
        """Return the columns of a model's `kinds` that come with an event, and are not computed here."""
        computed_names = set(self.feature_names)
        return {name: kind for name, kind in model_kinds.items() if name not in computed_names}

    # Events

    def parse_events(
        self, source: EventSource, number_columns: Sequence[str], default_time: float = math.nan
    ) -> Events:
        """Extract the events of `source`, or raise InputError. Without a `time_field`, all have `default_time`."""
        keys = combine_keys(source.read_keys(self.key_columns), self._entity_ends)
        times = np.full(len(keys), default_time) if self.time_field is None else source.read_times(self.time_field)
        return Events(keys, times, source.read_numbers(number_columns))

    @synchronized
    def check_events(self, source: EventSource, default_time: float = math.nan) -> None:
        """Raise the `InputError` with which `record_events` would refuse these events, if any."""
        self._require_first_time(self.parse_events(source, [], default_time).times)

    @synchronized
    def read_features(self, source: EventSource, default_time: float = math.nan) -> NamedFeatures:
        """Return the features that each row would have as the next event."""
        events = self.parse_events(source, self.number_columns, default_time)
        return self.feature_names, self._process_events(events, is_recorded=False)

    @synchronized
    def record_events(self, source: EventSource, default_time: float = math.nan) -> tuple[Events, Array]:
        """Record the events in order. Return them, and the features of each from just before it was recorded."""
        new_columns = self._inspect_columns(source)
        new_numbers = [name for name, is_number in new_columns.items() if is_number]
        events = self.parse_events(source, self.number_columns + new_numbers, default_time)
        self._require_first_time(events.times)
        self._lock.begin_update()
        self._inspected_columns |= dict.fromkeys(new_columns)
        if new_numbers:
            self._add_numbers(new_numbers)
        self.table.reserve_slots(events.keys.size)
        features = self._process_events(events, is_recorded=True)
        self._lock.end_update()
        return events, features

    @synchronized
    def preview_events(self, source: EventSource, default_time: float = math.nan) -> NamedFeatures:
        """Return the features that `record_events` would give, without recording anything."""
        scratch = self._create_view()
        scratch._statistics = self._statistics.extract_entities(self.parse_events(source, [], default_time).keys)
        scratch._inspected_columns = self._inspected_columns.copy()
        _, features = scratch.record_events(source, default_time)
        return scratch.feature_names, features

    def _require_first_time(self, times: Array) -> None:
        """A missing time is that of the previous event, so the first event must have one."""
        if not self._statistics.event_count and len(times) and math.isnan(times[0]):
            raise InputError(f"the first event has no value at time_field ({self.time_field})")

    def _process_events(self, events: Events, is_recorded: bool) -> Array:
        row_count, entity_count = events.keys.shape
        features = np.empty((row_count, len(self._statistics.name_templates), entity_count), np.float32)
        self._statistics.process_events(*events, features, is_recorded)
        return features.reshape(row_count, len(self.feature_names))

    # Numbers

    def exclude_columns(self, names: Collection[str]) -> None:
        """Do not infer that these columns, or the fields nested in them, are numbers."""
        self._excluded_prefixes = tuple(f"{name}." for name in names)

    def _inspect_columns(self, source: EventSource) -> dict[str, bool]:
        """Return, in order of appearance, whether each column that has its first value is to be averaged."""
        number_capacity = MAX_INFERRED_NUMBERS - len(self.number_columns)
        column_capacity = MAX_INSPECTED_COLUMNS - len(self._inspected_columns)
        if self.numbers is not None or number_capacity <= 0 or column_capacity <= 0:
            return {}
        candidates = []
        for name in source.columns:
            is_new = name not in self._inspected_columns and isinstance(name, str)
            if is_new and (first_value := find_first_value(source, str(name))):
                row_index, is_number = first_value
                candidates.append((row_index, get_natural_sort_key(name), str(name), is_number))
        new_columns = {}
        for _, _, name, is_number in sorted(candidates)[:column_capacity]:
            new_columns[name] = is_number and number_capacity > 0 and not self._is_excluded(name)
            number_capacity -= new_columns[name]
        return new_columns

    def _is_excluded(self, column: str) -> bool:
        is_excluded_by_caller = f"{column}.".startswith(self._excluded_prefixes)
        return is_excluded_by_caller or bool(search_id_suffix(column)) or column in self.feature_names

    def _add_numbers(self, columns: list[str]) -> None:
        for name in columns:
            self._statistics.add_number(name)
        self.number_columns = self.number_columns + columns
        self._update_feature_names()

    def _update_feature_names(self) -> None:
        self.feature_names = tuple(
            f"{prefix} by {entity_name}{suffix}"
            for prefix, suffix in self._statistics.name_templates
            for entity_name in self._entity_names
        )

    # Labels

    @synchronized
    def record_labels(self, keys: Array, times: Array, labels: Sequence[Any], is_retraction: bool = False) -> None:
        """Count valid `labels` for the events with these `keys` and `times`, or retract labels that were counted."""
        self._require_first_time(times)
        self._lock.begin_update()
        class_indices = {label: self._register_class(label) for label in dict.fromkeys(labels)}
        self.table.reserve_slots(keys.size)
        label_classes = np.array([class_indices[label] for label in labels], np.int64)
        self._statistics.process_labels(keys, times, label_classes, -1.0 if is_retraction else 1.0)
        self._lock.end_update()

    def _register_class(self, label: Any) -> int:
        """Return the index of the label's class, which is added if it is new, or `NO_CLASS` if it gets no features."""
        canonical_label = canonicalize_label(label)
        key = str(canonical_label)
        is_new = key not in self._class_indices and canonical_label not in _NEGATIVE_LABELS
        if is_new and len(self._class_indices) < MAX_CLASSES:
            self._class_indices[key] = len(self._class_indices)
            self._statistics.add_class(str(label))
            self._update_feature_names()
        return self._class_indices.get(key, NO_CLASS)

    # State

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON."""
        return {
            "entities": [entity if isinstance(entity, str) else list(entity) for entity in self.entities],
            "time_field": self.time_field,
            "windows": self.windows,
            "numbers": self.numbers,
            "max_entities": self.max_entities,
        }

    @synchronized
    def get_metadata(self) -> dict[str, Any]:
        """Return a copy of all state except the entities' records, which `table.export_records` returns."""
        metadata = {
            "settings": self.settings,
            "number_columns": self.number_columns,
            "inspected_columns": list(self._inspected_columns),
            "classes": list(self._class_indices),
            "statistics": self._statistics.get_state(),
        }
        return copy.deepcopy(metadata)

    @synchronized
    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Restore `get_metadata` of a later state of these aggregates."""
        self.number_columns = metadata["number_columns"]
        self._inspected_columns = dict.fromkeys(metadata["inspected_columns"])
        self._class_indices = {key: index for index, key in enumerate(metadata["classes"])}
        self._statistics.set_state(metadata["statistics"])
        self._update_feature_names()

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Create aggregates whose records are empty until `import_records`."""
        aggregates = cls(**metadata["settings"])
        aggregates.set_metadata(metadata)
        return aggregates

    @synchronized
    def import_records(self, records: dict[str, Array], version: int = MODIFIED) -> None:
        """Restore records from `table.export_records`, after the metadata that was saved with them or later."""
        self.table.import_records(records, version)


def _parse_windows(windows: Iterable[Duration]) -> list[float]:
    """Return the distinct windows in seconds, ascending."""
    durations = windows if isinstance(windows, Iterable) and not isinstance(windows, str) else [windows]
    try:
        seconds = sorted(set(map(parse_duration, durations)))
    except ValueError as error:
        raise ValueError(f"windows: {error}") from None
    if not 1 <= len(seconds) <= MAX_WINDOWS:
        raise ValueError(f"windows must have 1 to {MAX_WINDOWS} durations, not {len(seconds)}")
    return seconds


def _parse_entities(entities: Iterable[Entity]) -> list[tuple[str, ...]]:
    """Return the columns of each distinct entity."""
    entity_list = [entities] if isinstance(entities, str) else entities
    entity_columns = list(dict.fromkeys(_parse_column_names("entities", entity) for entity in entity_list))
    if not entity_columns or not all(entity_columns):
        raise ValueError(f"entities must list columns or tuples of columns, such as ['card_id'], not {entities!r}")
    return entity_columns


def _parse_column_names(parameter: str, names: Any) -> tuple[str, ...]:
    """Return the distinct names in `names`, which may also be one name."""
    name_list = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) and name for name in name_list):
        raise ValueError(f"{parameter} must hold column names as strings, not {names!r}")
    return tuple(dict.fromkeys(name_list))
