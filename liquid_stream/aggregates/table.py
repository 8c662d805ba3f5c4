"""A bounded hash table with one fixed-size record for each entity."""

import math
from typing import Any

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, splitmix64

EVENTS = 0
LABELS = 1
"""The two groups of an entity's sums. Each group has its own time."""
NEVER = -1e18
"""The time of a group that has had no update."""
NO_KEY = 0
NO_SLOT = -1
MODIFIED = 0
"""The version of a record that has changed since it was last assigned one."""
EVICTION_SAMPLE_SIZE = 16

_GROWTH_FACTOR = 4
_ALIGNMENT_BYTES = 64
_RECORD_FIELDS = ("keys", "times", "update_counts", "sums")


class EntityTable(JitStruct):
    """Records in consecutive slots, with a chained hash index. A record keeps its slot until it is evicted.

    When the table is full, a new entity replaces the one with the oldest event among `EVICTION_SAMPLE_SIZE`
    pseudorandom slots, which approximates least-recently-used eviction.

    Attributes
    ----------
    keys : ndarray of shape (capacity,)
    times : ndarray of shape (capacity, 2)
        For `EVENTS` and `LABELS`, the time to which the sums are decayed.
    update_counts : ndarray of shape (capacity, 2)
        The number of updates of each group, modulo 2**32.
    sums : ndarray of shape (capacity, n_statistics, n_time_scales)
    versions : ndarray of shape (capacity,)
        `MODIFIED`, or the number that an incremental writer assigned to the record when it saved it.
    """

    _saved_attributes = ("entity_count", "eviction_count")

    keys = np.zeros(0, np.int64)
    times = np.zeros((0, 2))
    update_counts = np.zeros((0, 2), np.uint32)
    sums = np.zeros((0, 0, 0), np.float32)
    versions = np.zeros(0, np.int32)
    entity_count = 0
    max_entities = 0
    eviction_count = 0
    _next_slots = np.zeros(0, np.int32)
    _bucket_heads = np.full(1, NO_SLOT, np.int32)

    def __init__(self, max_entities: int, time_scale_count: int) -> None:
        self.max_entities = max_entities
        self.sums = np.zeros((0, 0, time_scale_count), np.float32)

    @property
    def record_bytes(self) -> int:
        """The size of one record in `export_records`."""
        field_sizes = (
            getattr(self, name).itemsize * math.prod(getattr(self, name).shape[1:]) for name in _RECORD_FIELDS
        )
        return sum(field_sizes) + np.dtype(np.int32).itemsize

    def reserve_slots(self, new_count: int) -> None:
        """Allocate slots for `new_count` more entities, up to `max_entities` in all."""
        capacity = max(self.max_entities, self.entity_count)
        required_capacity = min(self.entity_count + new_count, capacity)
        if required_capacity <= len(self.keys):
            return
        # The last copy is then of a quarter of `max_entities`, so it does not raise the peak memory of a full table.
        while capacity // _GROWTH_FACTOR >= required_capacity:
            capacity //= _GROWTH_FACTOR
        for name in *_RECORD_FIELDS, "versions", "_next_slots":
            array = getattr(self, name)
            setattr(self, name, _enlarge_array(array, (capacity, *array.shape[1:])))
        self._bucket_heads = np.full(1 << capacity.bit_length(), NO_SLOT, np.int32)
        self._rebuild_index()

    def reserve_statistics(self, statistic_count: int) -> None:
        """Widen every record to `statistic_count` statistics. The new ones are zero."""
        capacity, current_count, time_scale_count = self.sums.shape
        if statistic_count > current_count:
            self.sums = _enlarge_array(self.sums[: self.entity_count], (capacity, statistic_count, time_scale_count))

    def export_records(self, slots: Array) -> dict[str, Array]:
        """Return copies of the records in `slots`."""
        return {"slots": slots.astype(np.int32)} | {name: getattr(self, name)[slots] for name in _RECORD_FIELDS}

    def import_records(self, records: dict[str, Array], version: int = MODIFIED) -> None:
        """Overwrite slots below `entity_count` with `records`, which may have fewer statistics than this table."""
        slots = records["slots"].astype(np.int64)
        self.sums[slots] = 0
        self.sums[slots, : records["sums"].shape[1]] = records["sums"]
        self.times[slots] = records["times"]
        self.update_counts[slots] = records["update_counts"]
        self.versions[slots] = version
        self._assign_keys(slots, records["keys"])

    def extract_entities(self, keys: Array) -> EntityTable:
        """Return an independent table with the records of `keys`, and with capacity for those of them that are new."""
        unique_keys = np.unique(keys)
        slots = self.find_slots(unique_keys)
        records = self.export_records(slots[slots != NO_SLOT])
        table = EntityTable(len(unique_keys), self.sums.shape[2])
        table.reserve_statistics(self.sums.shape[1])
        table.reserve_slots(len(unique_keys))
        table.entity_count = len(records["slots"])
        table.import_records(records | {"slots": np.arange(table.entity_count)})
        return table

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the counters. The records follow through `import_records`."""
        super().set_state(state)
        self.reserve_slots(0)

    @kernel
    def find_slot(self, key: int) -> int:
        slot = self._bucket_heads[self._get_bucket(key)]
        while slot != NO_SLOT and self.keys[slot] != key:
            slot = self._next_slots[slot]
        return np.int64(slot)  # type: ignore[return-value]

    @kernel
    def find_slots(self, keys: Array) -> Array:
        slots = np.empty(len(keys), np.int64)
        for index in range(len(keys)):
            slots[index] = self.find_slot(keys[index])
        return slots

    @kernel
    def insert_key(self, key: int) -> int:
        """Create an empty record for a new key, and return its slot. Call `reserve_slots` first."""
        if self.entity_count < self.max_entities:
            slot = self.entity_count
            self.entity_count += 1
        else:
            slot = self._select_evicted_slot()
        self._assign_key(slot, key)
        self.times[slot] = NEVER
        self.update_counts[slot] = 0
        self.sums[slot] = 0
        return slot

    @kernel
    def _select_evicted_slot(self) -> int:
        self.eviction_count += 1
        oldest_slot = NO_SLOT
        for sample_index in range(EVICTION_SAMPLE_SIZE):
            slot = splitmix64(EVICTION_SAMPLE_SIZE * self.eviction_count + sample_index) % self.entity_count
            if oldest_slot == NO_SLOT or self.times[slot, EVENTS] < self.times[oldest_slot, EVENTS]:
                oldest_slot = slot
        return oldest_slot

    @kernel
    def _get_bucket(self, key: int) -> int:
        return (key >> 1) & (len(self._bucket_heads) - 1)  # the lowest bit of every key is 1

    @kernel
    def _assign_key(self, slot: int, key: int) -> None:
        """Remove the previous key of `slot` from the index, and add `key`."""
        if self.keys[slot] != NO_KEY:
            bucket = self._get_bucket(self.keys[slot])
            previous_slot = self._bucket_heads[bucket]
            if previous_slot == slot:
                self._bucket_heads[bucket] = self._next_slots[slot]
            else:
                while self._next_slots[previous_slot] != slot:
                    previous_slot = self._next_slots[previous_slot]
                self._next_slots[previous_slot] = self._next_slots[slot]
        self.keys[slot] = key
        self._link_slot(slot)

    @kernel
    def _assign_keys(self, slots: Array, keys: Array) -> None:
        for index in range(len(slots)):
            self._assign_key(slots[index], keys[index])

    @kernel
    def _link_slot(self, slot: int) -> None:
        if self.keys[slot] != NO_KEY:
            bucket = self._get_bucket(self.keys[slot])
            self._next_slots[slot] = self._bucket_heads[bucket]
            self._bucket_heads[bucket] = slot

    @kernel
    def _rebuild_index(self) -> None:
        for slot in range(self.entity_count):
            self._link_slot(slot)


def _enlarge_array(array: Array, shape: tuple[int, ...]) -> Array:
    """Copy `array` into the start of a zeroed array, whose other pages take no memory until they are written.

    The result is aligned, because `JitStruct` would copy all pages of an unaligned array.
    """
    byte_count = math.prod(shape) * array.itemsize
    buffer = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES
    enlarged = buffer[start : start + byte_count].view(array.dtype).reshape(shape)
    enlarged[tuple(map(slice, array.shape))] = array
    return enlarged
