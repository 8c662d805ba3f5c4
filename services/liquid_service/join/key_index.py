"""A map from 64-bit keys to sequence numbers, at 16 bytes for each entry."""

from bisect import bisect_left
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

MAX_RECENT_KEYS = 1 << 17
_SHARD_SHIFT = 58
_SHARD_COUNT = 1 << (64 - _SHARD_SHIFT)


def hash_id(row_id: str) -> int:
    """Return the key of an id. Among ten million keys, a lookup matches a wrong one with probability 5e-13."""
    return int.from_bytes(blake2b(row_id.encode(errors="surrogatepass"), digest_size=8).digest())


class KeyIndex:
    """Recent entries are in a dict, and the rest in sorted arrays. Sharding bounds the memory that a merge needs.

    Entries are never removed. A lookup finds the newest entry of its key.
    """

    def __init__(self) -> None:
        self._recent_entries: dict[int, int] = {}
        self._keys = [np.zeros(0, np.uint64).data] * _SHARD_COUNT
        self._sequences = [np.zeros(0, np.int64).data] * _SHARD_COUNT

    def __len__(self) -> int:
        return len(self._recent_entries) + sum(map(len, self._keys))

    def get_sequence(self, key: int) -> int | None:
        if (sequence := self._recent_entries.get(key)) is not None:
            return sequence
        shard = key >> _SHARD_SHIFT
        keys = self._keys[shard]
        index = bisect_left(keys, key)
        return self._sequences[shard][index] if index < len(keys) and keys[index] == key else None

    def add_key(self, key: int, sequence: int) -> None:
        recent = self._recent_entries
        recent[key] = sequence
        if len(recent) >= MAX_RECENT_KEYS:
            self.merge_keys(np.fromiter(recent, np.uint64), np.fromiter(recent.values(), np.int64))
            recent.clear()

    def merge_keys(self, keys: NDArray[np.uint64], sequences: NDArray[np.int64]) -> None:
        """Add entries, given oldest first, that are newer than all those in the sorted arrays."""
        order = len(keys) - 1 - keys[::-1].argsort(kind="stable")  # the newest first among equal keys
        keys = keys[order]
        sequences = sequences[order]
        bounds = (keys >> _SHARD_SHIFT).searchsorted(np.arange(_SHARD_COUNT + 1, dtype=np.uint64))
        for shard in range(_SHARD_COUNT):
            part = slice(bounds[shard], bounds[shard + 1])
            positions = np.searchsorted(self._keys[shard], keys[part])
            self._keys[shard] = np.insert(self._keys[shard], positions, keys[part]).data
            self._sequences[shard] = np.insert(self._sequences[shard], positions, sequences[part]).data
