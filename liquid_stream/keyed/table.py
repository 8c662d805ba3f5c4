"""The models of all keys: the recently used ones in memory, and the others on disk."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from .blobs import BlobReference, BlobStore, Digests, write_if_absent
from .key_model import KeyModel
from .manifest import IndexEntry
from .spill import SpillDirectory, StoredBytes
from .statistics import KeyStatistics
from .template import ModelTemplate

VIEW_CACHE_FRACTION = 0.25
"""The frozen views of a table together load at most this fraction of its memory limit from disk."""


class KeyRecord(NamedTuple):
    """One version of a key's state. Each optional field is a form of that version, or None if there is none yet."""

    statistics: KeyStatistics
    stored: StoredBytes | None = None
    digests: Digests | None = None
    frozen_model: KeyModel | None = None


class ModelCache[Key: Hashable]:
    """Models in the order of their last use, with their total size."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.total_bytes = 0
        self.entries: OrderedDict[Key, tuple[KeyModel, int]] = OrderedDict()

    def get_model(self, key: Key) -> KeyModel | None:
        if key not in self.entries:
            return None
        self.entries.move_to_end(key)
        return self.entries[key][0]

    def put_model(self, key: Key, model: KeyModel, size_bytes: int) -> None:
        self.discard_model(key)
        self.entries[key] = model, size_bytes
        self.total_bytes += size_bytes

    def resize_model(self, key: Key, size_bytes: int) -> None:
        """Change a model's size, but not its position in the order."""
        model, previous_bytes = self.entries[key]
        self.entries[key] = model, size_bytes
        self.total_bytes += size_bytes - previous_bytes

    def discard_model(self, key: Key) -> None:
        if key in self.entries:
            self.total_bytes -= self.entries.pop(key)[1]

    def evict_models(self, save_model: Callable[[Key, KeyModel], None] | None = None) -> None:
        """Remove the least recently used models until the rest fit. A model stays if `save_model` raises for it."""
        while self.total_bytes > self.max_bytes:
            key, (model, _) = next(iter(self.entries.items()))
            if save_model is not None:
                save_model(key, model)
            self.discard_model(key)


class ViewCache:
    """The frozen models that the views of one table have loaded from disk. It is thread-safe."""

    def __init__(self, template: ModelTemplate, max_bytes: int) -> None:
        self._template = template
        self._lock = threading.Lock()
        self._cache = ModelCache[StoredBytes](max_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return ViewCache, (self._template, self._cache.max_bytes)

    def load_model(self, stored: StoredBytes) -> KeyModel:
        with self._lock:
            model = self._cache.get_model(stored)
        if model is None:
            model = KeyModel.from_bytes(stored.read_bytes(), self._template).create_frozen_copy()
            size_bytes = model.estimate_memory_bytes()
            with self._lock:
                self._cache.put_model(stored, model, size_bytes)
                self._cache.evict_models()
        return model

    def discard_model(self, stored: StoredBytes) -> None:
        with self._lock:
            self._cache.discard_model(stored)


class FrozenKeyTable:
    """The records of a `KeyTable` at one time. It is thread-safe."""

    def __init__(self, records: dict[str, KeyRecord], view_cache: ViewCache) -> None:
        self.records = records
        self._view_cache = view_cache

    def get_model(self, key: str) -> KeyModel | None:
        record = self.records.get(key)
        if record is None:
            return None
        return record.frozen_model or self._view_cache.load_model(_require_stored(record))

    def evict_models(self) -> None:
        """Do nothing, because the view cache evicts when it loads."""


class KeyTable:
    """A write-back LRU cache of the keys' models. It is not thread-safe.

    Every key has a record. Its state is in the cache, in the record's `stored`, or in both.
    """

    def __init__(self, template: ModelTemplate, max_bytes: int, spill_directory: SpillDirectory) -> None:
        self.records: dict[str, KeyRecord] = {}
        self._template = template
        self._spill_directory = spill_directory
        self._cache = ModelCache[str](max_bytes)
        self._view_cache = ViewCache(template, int(VIEW_CACHE_FRACTION * max_bytes))

    @property
    def resident_bytes(self) -> int:
        return self._cache.total_bytes

    @property
    def resident_key_count(self) -> int:
        return len(self._cache.entries)

    def get_model(self, key: str) -> KeyModel | None:
        """Return the key's model, loading it if necessary. After changing it, call `put_model`."""
        model = self._cache.get_model(key)
        if model is None and key in self.records:
            model = KeyModel.from_bytes(self.read_state(key), self._template)
            self._cache.put_model(key, model, model.estimate_memory_bytes())
        return model

    def put_model(self, key: str, model: KeyModel) -> None:
        record = KeyRecord(model.compute_statistics())
        size_bytes = model.estimate_memory_bytes()
        self.discard_key(key)
        self.records[key] = record
        self._cache.put_model(key, model, size_bytes)

    def discard_key(self, key: str) -> None:
        record = self.records.pop(key, None)
        self._cache.discard_model(key)
        if record is not None and record.stored is not None:
            self._view_cache.discard_model(record.stored)

    def read_state(self, key: str) -> bytes:
        """Return the result of the model's `to_bytes`, without loading it or changing the order of eviction."""
        stored = self.records[key].stored
        return self._cache.entries[key][0].to_bytes() if stored is None else stored.read_bytes()

    def evict_models(self) -> None:
        """Move models to disk until the others fit in memory. Raises OSError, without losing any, if a write fails."""
        self._cache.evict_models(self._spill_model)

    def _spill_model(self, key: str, model: KeyModel) -> None:
        record = self.records[key]
        stored = record.stored or self._spill_directory.write_file(model.to_bytes())
        self.records[key] = record._replace(stored=stored, frozen_model=None)

    def create_frozen_copy(self) -> FrozenKeyTable:
        """Return a view. Only the models in memory that have no frozen copy yet are copied."""
        for key, (model, _) in self._cache.entries.items():
            if self.records[key].frozen_model is None:
                frozen_model = model.create_frozen_copy()
                self.records[key] = self.records[key]._replace(frozen_model=frozen_model)
                self._cache.resize_model(key, model.estimate_memory_bytes() + frozen_model.estimate_memory_bytes())
        return FrozenKeyTable(self.records.copy(), self._view_cache)

    def write_states(self, store: BlobStore) -> dict[str, IndexEntry]:
        """Add the states that `store` lacks, and return every key's entry."""
        entries = {}
        for key, record in self.records.items():
            digests = write_if_absent(store, record.digests, functools.partial(self.read_state, key))
            self.records[key] = record._replace(digests=digests)
            entries[key] = IndexEntry(digests, record.statistics)
        return entries

    def restore_states(self, entries: Mapping[str, IndexEntry], store: BlobStore) -> None:
        """Replace all keys with `entries`, which are read from `store` on demand. Unchanged keys stay in memory."""
        for key, record in self.records.copy().items():
            if key not in entries or entries[key].digests != record.digests:
                self.discard_key(key)
        for key, (digests, statistics) in entries.items():
            record = self.records.get(key, KeyRecord(statistics, digests=digests))
            self.records[key] = record._replace(stored=BlobReference(store, digests))

    def spill_stored_states(self) -> None:
        """Copy the stored states to the spill directory, so that they no longer depend on a blob store."""
        for key, record in self.records.items():
            self.records[key] = record._replace(stored=self._spill_directory.write_file(self.read_state(key)))


def _require_stored(record: KeyRecord) -> StoredBytes:
    assert record.stored is not None, "a key that is not in memory must be stored"
    return record.stored
