"""Exponentially decayed sums for each entity, and the features that are derived from them.

An event of age `a` has the weight `exp(-a / window)`. A sum is stored as of the entity's latest event, so it takes
constant memory and does not depend on the order in which the events arrive.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, splitmix64
from ..parsing.values import MAX_MAGNITUDE
from .durations import format_duration
from .table import EVENTS, LABELS, MODIFIED, NEVER, NO_KEY, NO_SLOT, EntityTable

GUARD_WINDOW_DIVISOR = 30
"""The guard window is the longest window divided by this."""
GUARD_DISCOUNT = 0.999
"""The fraction of the guard window's sums that is subtracted from the longest window's to give an entity's mean.

A burst therefore does not raise the mean with which it is compared. The remainder defines a new entity's mean.
"""
MIN_MEAN_WEIGHT = 1e-20
"""A mean with less weight is missing, because its float32 sums may have underflowed."""
RECENT_EVENT_COUNT = 16
"""An entity's time is wrong if it is more than the guard window ahead of this many of the stream's latest events."""
RECENT_LABEL_COUNT = 31
"""The label time is the median event time of this many of the latest labels."""
NO_CLASS = -1

_EVENT_COUNT = 0
_LABEL_COUNT = 1
"""The indices of the two statistics that every record has."""
_DISCARDED_BITS_MASK = (1 << 29) - 1
"""The bits of a float64's significand that a float32 does not have."""


class EntityStatistics(JitStruct):
    """Updates the sums in an `EntityTable`, and computes features from them.

    Statistics and features are only ever appended, so their indices stay valid when a number or a class is added.

    Attributes
    ----------
    time_scales : ndarray of shape (n_time_scales,)
        The windows in seconds, ascending, and then the guard window if it is not one of them.
    groups : ndarray of shape (n_statistics,)
        `EVENTS` or `LABELS` for each statistic.
    number_offsets : ndarray of shape (n_numbers, 2)
        For each number, the index of its count, which its sum follows, and the index of its first feature.
    class_offsets : ndarray of shape (n_classes, 2)
        For each class, the index of its count and the index of its first feature.
    name_templates
        For each feature of an entity, the parts of its name before and after the entity's name.
    recent_event_times, recent_label_times
        Ring buffers, which have received `event_count` and `label_count` times.
    label_time
        The time to which label counts are decayed when they are read. It trails the events by the label delay.
    """

    _saved_attributes = (
        "groups",
        "number_offsets",
        "class_offsets",
        "name_templates",
        "recent_event_times",
        "recent_label_times",
        "event_count",
        "label_count",
        "label_time",
        "table",
    )

    table: EntityTable
    time_scales = np.zeros(0)
    window_count = 0
    guard_index = 0
    groups = np.array([EVENTS, LABELS])
    number_offsets = np.zeros((0, 2), np.int64)
    class_offsets = np.zeros((0, 2), np.int64)
    recent_event_times = np.full(RECENT_EVENT_COUNT, NEVER)
    recent_label_times = np.full(RECENT_LABEL_COUNT, NEVER)
    event_count = 0
    label_count = 0
    label_time = NEVER

    def __init__(self, windows: Sequence[float], max_entities: int) -> None:
        guard_window = windows[-1] / GUARD_WINDOW_DIVISOR
        time_scales = list(dict.fromkeys([*windows, guard_window]))
        self.time_scales = np.array(time_scales)
        self.window_count = len(windows)
        self.guard_index = time_scales.index(guard_window)
        self.table = EntityTable(max_entities, len(time_scales))
        self.table.reserve_statistics(len(self.groups))
        self._window_names = list(map(format_duration, windows))
        self.name_templates = [
            *(["count", f", {window}"] for window in self._window_names),
            ["seconds since the last event", ""],
            ["count(labels)", f", {self._window_names[-1]}"],
        ]

    def add_number(self, column: str) -> None:
        """Add the statistics and the features of a numeric column, in the order of `_write_number_features`."""
        *shorter_windows, longest_window = self._window_names
        mean = f"mean({column})"
        ratio = f"{column} / {mean}"
        name_templates = [[prefix, f", {longest_window}"] for prefix in (mean, ratio, f"log({ratio})")]
        for window in shorter_windows:
            suffix = f", {window} / {mean}, {longest_window}"
            name_templates += [[f"sum({column})", suffix], [mean, suffix]]
        self.number_offsets = self._append_statistics(self.number_offsets, [EVENTS, EVENTS], name_templates)

    def add_class(self, label: str) -> None:
        """Add the statistic and the features of a class, in the order of `_write_label_features`."""
        name_templates = [
            [f"{function}(label={label})", f", {window}"]
            for window in self._window_names
            for function in ("count", "rate")
        ]
        self.class_offsets = self._append_statistics(self.class_offsets, [LABELS], name_templates)

    def _append_statistics(self, offsets: Array, groups: list[int], name_templates: list[list[str]]) -> Array:
        """Append statistics and features, and return `offsets` with a row for their first indices."""
        extended_offsets = np.vstack([offsets, [len(self.groups), len(self.name_templates)]])
        self.groups = np.append(self.groups, groups)
        self.name_templates = self.name_templates + name_templates
        self.table.reserve_statistics(len(self.groups))
        return extended_offsets

    def extract_entities(self, keys: Array) -> EntityStatistics:
        """Return an independent copy that has only the entities in `keys`."""
        return copy.deepcopy(self, {id(self.table): self.table.extract_entities(keys)})

    def set_state(self, state: dict[str, Any]) -> None:
        self.table.reserve_statistics(len(state["groups"]))
        super().set_state(state)

    @kernel
    def process_events(self, keys: Array, times: Array, numbers: Array, features: Array, is_recorded: bool) -> None:
        """Compute each event's features, and then add the event to its entities' sums if `is_recorded`.

        Parameters
        ----------
        keys : ndarray of shape (n_rows, n_entities)
        times : ndarray of shape (n_rows,)
            A NaN is replaced, in place, with the time of the last recorded event.
        numbers : ndarray of shape (n_rows, n_numbers)
        features : ndarray of shape (n_rows, n_features_per_entity, n_entities)
            The output.
        """
        sums = np.empty(self.table.sums.shape[1:])
        for row in range(len(times)):
            times[row] = self._impute_time(times[row])
            time = times[row]
            if is_recorded:
                self.recent_event_times[self.event_count % RECENT_EVENT_COUNT] = time
                self.event_count += 1
            stream_time = self._get_stream_time(time)
            for entity in range(keys.shape[1]):
                entity_features = features[row, :, entity]
                entity_features[:] = np.nan
                if keys[row, entity] == NO_KEY:
                    continue
                slot = self.table.find_slot(keys[row, entity])
                last_event_time = self._load_sums(slot, EVENTS, time, stream_time, sums)
                self._load_sums(slot, LABELS, self.label_time, stream_time, sums)
                self._write_event_features(sums, time, last_event_time, entity_features)
                self._write_number_features(sums, numbers[row], entity_features)
                self._write_label_features(sums, entity_features)
                if is_recorded:
                    sums_time = max(time, last_event_time)
                    self._add_event(sums, sums_time - time, numbers[row])
                    self._store_sums(slot, keys[row, entity], EVENTS, sums_time, sums)

    @kernel
    def process_labels(self, keys: Array, times: Array, class_indices: Array, weight: float) -> None:
        """Add labels with the weight 1, or retract them with the weight -1. `times` are those of their events."""
        sums = np.empty(self.table.sums.shape[1:])
        for row in range(len(times)):
            time = self._impute_time(times[row])
            stream_time = self._get_stream_time(time) if self.event_count else np.inf
            if weight > 0:
                self.recent_label_times[self.label_count % RECENT_LABEL_COUNT] = time
                self.label_count += 1
            for key in keys[row]:
                if key == NO_KEY:
                    continue
                slot = self.table.find_slot(key)
                sums_time = max(time, self._load_sums(slot, LABELS, time, stream_time, sums))
                self._add_label(sums, sums_time - time, class_indices[row], weight)
                self._store_sums(slot, key, LABELS, sums_time, sums)
        if self.label_count:
            sorted_times = np.sort(self.recent_label_times[: self.label_count])
            self.label_time = sorted_times[(len(sorted_times) - 1) // 2]

    @kernel
    def get_last_event_time(self) -> float:
        return self.recent_event_times[(self.event_count - 1) % RECENT_EVENT_COUNT]

    @kernel
    def _impute_time(self, time: float) -> float:
        return self.get_last_event_time() if np.isnan(time) else time

    @kernel
    def _get_stream_time(self, time: float) -> float:
        """Return the latest of `time` and the times of the recent events."""
        for recent_time in self.recent_event_times:
            time = max(time, recent_time)
        return time

    @kernel
    def _load_sums(self, slot: int, group: int, time: float, stream_time: float, sums: Array) -> float:
        """Copy the sums of a group into `sums`, decayed to `time` if that is later. Return the group's time."""
        group_time = NEVER if slot == NO_SLOT else self.table.times[slot, group]
        if group_time > stream_time + self.time_scales[self.guard_index]:
            group_time = stream_time  # otherwise one wrong timestamp would give all later events the weight 0
        for scale in range(len(self.time_scales)):
            decay = _compute_decay(time - group_time, self.time_scales[scale])
            for statistic in range(len(self.groups)):
                if self.groups[statistic] == group:
                    sums[statistic, scale] = 0 if slot == NO_SLOT else decay * self.table.sums[slot, statistic, scale]
        return group_time

    @kernel
    def _store_sums(self, slot: int, key: int, group: int, time: float, sums: Array) -> None:
        table = self.table
        if slot == NO_SLOT:
            slot = table.insert_key(key)
        table.times[slot, group] = time
        table.update_counts[slot, group] += 1
        table.versions[slot] = MODIFIED
        random_bits = splitmix64(table.update_counts[slot, group])
        for statistic in range(len(self.groups)):
            if self.groups[statistic] == group:
                for scale in range(len(self.time_scales)):
                    table.sums[slot, statistic, scale] = _round_stochastically(sums[statistic, scale], random_bits)

    @kernel
    def _add_event(self, sums: Array, age: float, numbers: Array) -> None:
        for scale in range(len(self.time_scales)):
            weight = _compute_decay(age, self.time_scales[scale])
            sums[_EVENT_COUNT, scale] += weight
            for index in range(len(numbers)):
                if abs(numbers[index]) < MAX_MAGNITUDE:
                    statistic = self.number_offsets[index, 0]
                    sums[statistic, scale] += weight
                    sums[statistic + 1, scale] += weight * numbers[index]

    @kernel
    def _add_label(self, sums: Array, age: float, class_index: int, weight: float) -> None:
        """Counts are clipped at 0, because a retracted label may have been evicted with its entity."""
        for scale in range(len(self.time_scales)):
            increment = weight * _compute_decay(age, self.time_scales[scale])
            sums[_LABEL_COUNT, scale] = max(sums[_LABEL_COUNT, scale] + increment, 0)
            if class_index != NO_CLASS:
                statistic = self.class_offsets[class_index, 0]
                sums[statistic, scale] = max(sums[statistic, scale] + increment, 0)

    @kernel
    def _write_event_features(self, sums: Array, time: float, last_event_time: float, features: Array) -> None:
        for window in range(self.window_count):
            features[window] = sums[_EVENT_COUNT, window]
        if last_event_time != NEVER:
            features[self.window_count] = max(time - last_event_time, 0)

    @kernel
    def _write_number_features(self, sums: Array, numbers: Array, features: Array) -> None:
        longest_window = self.window_count - 1
        for index in range(len(numbers)):
            counts = sums[self.number_offsets[index, 0]]
            totals = sums[self.number_offsets[index, 0] + 1]
            start = self.number_offsets[index, 1]
            mean_weight = counts[longest_window] - GUARD_DISCOUNT * counts[self.guard_index]
            if mean_weight < MIN_MEAN_WEIGHT:
                continue
            mean = (totals[longest_window] - GUARD_DISCOUNT * totals[self.guard_index]) / mean_weight
            value = numbers[index] if abs(numbers[index]) < MAX_MAGNITUDE else np.nan
            ratio = _compute_ratio(value, mean)
            features[start] = mean
            features[start + 1] = ratio
            features[start + 2] = np.log(ratio) if ratio > 0 else np.nan
            for window in range(longest_window):
                shrunk_mean = (totals[window] + mean) / (counts[window] + 1)
                features[start + 3 + 2 * window] = _compute_ratio(totals[window] + value, mean)
                features[start + 4 + 2 * window] = _compute_ratio(shrunk_mean, mean)

    @kernel
    def _write_label_features(self, sums: Array, features: Array) -> None:
        features[self.window_count + 1] = sums[_LABEL_COUNT, self.window_count - 1]
        for class_index in range(len(self.class_offsets)):
            counts = sums[self.class_offsets[class_index, 0]]
            start = self.class_offsets[class_index, 1]
            for window in range(self.window_count):
                features[start + 2 * window] = counts[window]
                features[start + 2 * window + 1] = counts[window] / (sums[_LABEL_COUNT, window] + 1)


@inline_kernel
def _compute_decay(age: float, time_scale: float) -> float:
    return np.exp(-age / time_scale) if age > 0 else 1.0


@inline_kernel
def _compute_ratio(numerator: float, denominator: float) -> float:
    """Return NaN if the ratio is undefined or too large for a model."""
    ratio = numerator / denominator
    return ratio if abs(ratio) < MAX_MAGNITUDE else np.nan


@inline_kernel
def _round_stochastically(value: float, random_bits: int) -> Any:
    """Round to float32 without bias. Rounding to the nearest would stop a count at 2**24, and lose small decays."""
    bits = np.float64(value).view(np.int64) + (random_bits & _DISCARDED_BITS_MASK)
    return np.float32(np.int64(bits & ~_DISCARDED_BITS_MASK).view(np.float64))
