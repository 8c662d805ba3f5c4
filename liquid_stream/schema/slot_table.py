"""A bounded hash table from token keys to rows of a payload array.

The table is set-associative, and a new key evicts the least frequent key of its set, much as in Space-Saving (Metwally,
Agrawal and El Abbadi, 2005). The number of slots is a power of two.
"""

from typing import Any

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from ..numerics.arrays import Array

ASSOCIATIVITY = 8
"""The number of slots in a set. A key can occupy any slot of its set."""
EVICTION_DECAY = 1 - 1 / 64
"""Each eviction multiplies the frequencies of its set by this factor, so that stale keys are eventually evicted."""

SLOT_DTYPE = np.dtype([("key", np.int64), ("frequency", np.float32), ("weight", np.float32)])
"""`key` is 0 in an empty slot. `weight` is the owner's sum over the key's rows."""


@inline_kernel
def _get_first_slot(slots: Array, key: int) -> int:
    """Return the index of the first slot in the set of `key`."""
    return ((key >> 8) & (len(slots) // ASSOCIATIVITY - 1)) * ASSOCIATIVITY


@inline_kernel
def find_slot(slots: Array, key: int) -> int:
    """Return the index of the slot of `key`, or -1."""
    if key & 1:  # character n-grams have even keys, and no slots
        first_slot = _get_first_slot(slots, key)
        for slot in range(first_slot, first_slot + ASSOCIATIVITY):
            if slots[slot].key == key:
                return slot
    return -1


@kernel
def allocate_slot(slots: Any, payload: Array, key: int) -> tuple[int, bool]:
    """Clear the least frequent slot of its set for `key`. Return the slot's index, and whether it was empty."""
    first_slot = _get_first_slot(slots, key)
    victim = first_slot
    for slot in range(first_slot, first_slot + ASSOCIATIVITY):
        if slots[slot].frequency < slots[victim].frequency:
            victim = slot
    was_empty = slots[victim].key == 0
    if not was_empty:
        for slot in range(first_slot, first_slot + ASSOCIATIVITY):
            slots[slot].frequency *= EVICTION_DECAY
    slots[victim].key = key
    slots[victim].frequency = 0
    slots[victim].weight = 0
    payload[victim] = 0
    return victim, was_empty


@kernel
def double_table(slots: Array, payload: Array) -> tuple[Array, Array]:
    """Return `slots` and `payload` rehashed into a table of twice the size."""
    new_slots = np.zeros(2 * len(slots), slots.dtype)
    new_payload = np.zeros((2 * len(slots), payload.shape[1]), np.float32)
    for old_slot in range(len(slots)):
        if slots[old_slot].key:
            new_slot, _ = allocate_slot(new_slots, new_payload, slots[old_slot].key)
            new_slots[new_slot] = slots[old_slot]
            for k in range(payload.shape[1]):
                new_payload[new_slot, k] = payload[old_slot, k]
    return new_slots, new_payload
