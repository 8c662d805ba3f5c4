"""Separate window aggregates for each key."""

from typing import Any

import msgspec

from liquid_service.errors import UnavailableError
from liquid_service.join.aggregation import RowAggregator
from liquid_service.join.segment import StoredRow
from liquid_service.log.blob_store import BlobStore
from liquid_service.messages import Label
from liquid_service.messages.row_keys import KEY_HASH_BYTES, RowKeyReader, hash_key
from liquid_service.state.aggregate_settings import AggregateSettings, apply_aggregate_settings
from liquid_service.state.aggregate_store import AggregateStore, SavedAggregates
from liquid_service.state.model_blobs import ModelBlobStore
from liquid_stream import WindowAggregates
from liquid_stream.keyed.blobs import BlobReference, write_chunks
from liquid_stream.keyed.processor import check_key_limit


class SavedEntry(msgspec.Struct, array_like=True):
    """The blobs of one key's `SavedAggregates`, and those of the segments that it refers to."""

    digests: tuple[str, ...]
    segment_digests: list[str]


class SavedKeyedAggregates(msgspec.Struct):
    """`settings` are the arguments of `WindowAggregates`. `entries` is by the hexadecimal hash of the key."""

    settings: dict[str, Any]
    entries: dict[str, SavedEntry] = {}


class _Entry:
    """One key's aggregates. `saved` is None if they have changed since they were last written."""

    def __init__(self, store: AggregateStore, saved: SavedEntry | None = None) -> None:
        self.store = store
        self.aggregator = RowAggregator(store.aggregates)
        self.saved = saved


class KeyedAggregates:
    """An `EventAggregator` that routes each row to the aggregates of its key, which are created on first use."""

    def __init__(
        self,
        prototype: WindowAggregates,
        settings: AggregateSettings,
        key_reader: RowKeyReader,
        max_keys: int,
        blobs: BlobStore,
    ) -> None:
        apply_aggregate_settings(prototype, settings)
        self._options = prototype.settings
        self._settings = settings
        self._key_reader = key_reader
        self._max_keys = max_keys
        self._store = ModelBlobStore(blobs)
        self._entries: dict[bytes, _Entry] = {}

    def get_aggregates(self, key: str) -> WindowAggregates | None:
        """Return the aggregates of `key`, if it has had an event. Any thread may call this."""
        entry = self._entries.get(hash_key(key))
        return entry.store.aggregates if entry else None

    def create_aggregates(self) -> WindowAggregates:
        """Return the aggregates of a key that has had no event."""
        aggregates = WindowAggregates(**self._options)
        aggregates.exclude_columns(self._settings.non_numeric_columns)
        return aggregates

    def delete_key(self, key: str) -> bool:
        """Return whether `key` had aggregates."""
        return self._entries.pop(hash_key(key), None) is not None

    # Events

    def add_event(self, row: StoredRow, features: dict[str, Any], timestamp: float) -> bytes:
        key_hash = self._hash_row_key(features)
        entry = self._entries.get(key_hash)
        if entry is None:
            check_key_limit(len(self._entries), self._max_keys)
            entry = _Entry(AggregateStore(self.create_aggregates()))
        reference = entry.aggregator.add_event(row, features, timestamp)
        entry.saved = None
        self._entries[key_hash] = entry
        return key_hash + reference

    def add_label(self, reference: bytes, label: Label, is_retraction: bool = False) -> None:
        if entry := self._entries.get(reference[:KEY_HASH_BYTES]):
            entry.aggregator.add_label(reference[KEY_HASH_BYTES:], label, is_retraction)
            entry.saved = None

    def extend_features(self, features: dict[str, Any], row: StoredRow) -> dict[str, Any]:
        entry = self._entries.get(self._hash_row_key(features))
        return entry.aggregator.extend_features(features, row) if entry else features

    def unpack_served_aggregates(self, field_value: Any, features: dict[str, Any]) -> bytes:
        entry = self._entries.get(self._hash_row_key(features))
        return entry.aggregator.unpack_served_aggregates(field_value, features) if entry else b""

    def _hash_row_key(self, features: dict[str, Any]) -> bytes:
        return hash_key(self._key_reader.read_key(features))

    # Snapshots

    def export_state(self) -> tuple[SavedKeyedAggregates, set[str]]:
        """Write the aggregates that have changed. Return the snapshot's part, and the digests of all its blobs."""
        saved = SavedKeyedAggregates(self._options)
        digests: set[str] = set()
        for key_hash, entry in self._entries.items():
            if entry.saved is None:
                state = entry.store.export_state(self._store.blobs)
                state_digests = write_chunks(self._store, msgspec.msgpack.encode(state))
                entry.saved = SavedEntry(state_digests, [segment.digest for segment in state.segments])
            saved.entries[key_hash.hex()] = entry.saved
            digests.update(entry.saved.digests, entry.saved.segment_digests)
        self._store.replace_digests(digests)
        return saved, digests

    def load_for_training(self, saved: SavedKeyedAggregates) -> bool:
        """Load the aggregates that are readable, and return whether all are."""
        is_complete = True
        for hexadecimal_hash, saved_entry in saved.entries.items():
            try:
                state = self._read_state(saved_entry)
            except UnavailableError:
                is_complete = False
                continue
            store, is_store_complete = AggregateStore.load_for_training(state, self._store.blobs)
            apply_aggregate_settings(store.aggregates, self._settings)
            self._entries[bytes.fromhex(hexadecimal_hash)] = _Entry(store, saved_entry if is_store_complete else None)
            self._store.digests.update(saved_entry.segment_digests)  # loading has pinned them
            is_complete &= is_store_complete
        return is_complete

    def load_for_serving(self, saved: SavedKeyedAggregates) -> None:
        """Update the aggregates that differ. Raise `UnavailableError` if a blob is missing or damaged."""
        entries = {}
        for hexadecimal_hash, saved_entry in saved.entries.items():
            key_hash = bytes.fromhex(hexadecimal_hash)
            entry = self._entries.get(key_hash)
            if entry is None or entry.saved != saved_entry:
                previous_store = entry.store if entry else None
                state = self._read_state(saved_entry)
                store = AggregateStore.load_for_serving(state, self._store.blobs, previous_store)
                apply_aggregate_settings(store.aggregates, self._settings)
                entry = _Entry(store, saved_entry)
            entries[key_hash] = entry
        self._entries = entries

    def _read_state(self, entry: SavedEntry) -> SavedAggregates:
        return msgspec.msgpack.decode(BlobReference(self._store, entry.digests).read_bytes(), type=SavedAggregates)
