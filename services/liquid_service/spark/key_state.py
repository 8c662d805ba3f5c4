"""Keep each key's state in Spark's state store, as a snapshot of the service and the blobs that it refers to."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import methodcaller
from typing import override

from cachetools import LRUCache
from pyspark.sql.streaming.stateful_processor import MapState, StatefulProcessorHandle

from liquid_service.checkpoints.snapshot_directory import load_file_aggregates
from liquid_service.errors import FatalError, UnavailableError
from liquid_service.log.blob_store import BlobStore, compute_digest
from liquid_service.published.directory import PublishedModel
from liquid_service.spark.settings import SparkSettings
from liquid_service.state.aggregate_store import AggregateStore
from liquid_service.state.keyed_models import read_saved_key
from liquid_service.state.keyed_state import KeyedTrainerState
from liquid_service.state.trainer_state import parse_snapshot_metadata, read_snapshot_manifest
from liquid_stream import LiquidClassifier
from liquid_stream.keyed.memory import estimate_memory_bytes

_JOIN_BYTES_PER_ROW = 150
"""The typical memory of a row in the label join, with its entry in the index of recent ids."""
_TEMPLATE_COPIES = 2
"""Each key's `KeyedClassifier` has a copy of the initial model, and a frozen copy."""


class StateBlobStore(BlobStore):
    """One key's blobs in `map_state`, which only `commit_blobs` modifies, so that a failed attempt has no effect."""

    def __init__(self, map_state: MapState, stored_digests: set[str]) -> None:
        self.map_state = map_state
        self._stored_digests = stored_digests
        self._buffered_blobs: dict[str, bytes] = {}

    @override
    def add_blob(self, data: bytes) -> str:
        digest = compute_digest(data)
        self._buffered_blobs[digest] = data
        return digest

    @override
    def read_blob(self, digest: str) -> bytes:
        if digest not in self._buffered_blobs:
            value = self.map_state.getValue((digest,))
            if value is None:
                raise UnavailableError(f"the blob {digest} is missing from Spark's state")
            self._buffered_blobs[digest] = bytes(value[0])
        return self._buffered_blobs[digest]

    @override
    def pin_blobs(self, digests: Iterable[str]) -> None:
        """Do nothing, because blobs are deleted only after a snapshot, which refers to all that are in use."""

    @override
    def unpin_blobs(self, digests: Iterable[str] | None = None) -> None:
        """Do nothing, like `pin_blobs`."""

    def commit_blobs(self, referenced_digests: set[str]) -> None:
        """Store the new blobs of `referenced_digests`, and delete all others."""
        for digest in referenced_digests - self._stored_digests:
            self.map_state.updateValue((digest,), (self._buffered_blobs[digest],))
        for digest in self._stored_digests - referenced_digests:
            self.map_state.removeKey((digest,))
        self._stored_digests = referenced_digests
        self._buffered_blobs.clear()


@dataclass
class KeyState:
    """The state of a service that has read only the records of `key`.

    Attributes
    ----------
    snapshot
        The snapshot that was last loaded or saved, or None for a new key.
    saved_version
        The number of rows that the model of that snapshot has learned.
    """

    key: str
    trainer_state: KeyedTrainerState
    blobs: StateBlobStore
    snapshot: bytes | None
    saved_version: int

    def estimate_memory_bytes(self) -> int:
        model = self.trainer_state.model
        classifier = model.require_models().classifier
        size_bytes = classifier.resident_bytes + _TEMPLATE_COPIES * estimate_memory_bytes(classifier.model)
        size_bytes += len(self.snapshot or b"")
        size_bytes += sum(model.join.buffer.state_counts) * _JOIN_BYTES_PER_ROW
        if aggregates := model.key_aggregates and model.key_aggregates.get_aggregates(self.key):
            size_bytes += aggregates.entity_count * aggregates.table.record_bytes
        return size_bytes


class KeyStateLoader:
    """Deserializes snapshots. It outlives a task, and caches the latest states of the keys that its process trains.

    A cached state is used only if its snapshot equals the one in Spark's state, which may differ after a retry.
    """

    def __init__(self, settings: SparkSettings, initial_model: LiquidClassifier) -> None:
        self._settings = settings
        self._initial_model = initial_model
        self._untrained_model = initial_model.clone()
        self._initial_aggregates = load_file_aggregates(settings.start_from) if settings.start_from else None
        self._cache = LRUCache[str, KeyState](settings.max_key_memory_bytes, methodcaller("estimate_memory_bytes"))

    def load_state(self, key: str, snapshot: bytes | None, map_state: MapState) -> KeyState:
        """Return a state that the caller may modify. It is not in the cache until `cache_state`."""
        state = self._cache.pop(key, None)
        if state and state.snapshot == snapshot:
            state.blobs.map_state = map_state
            return state
        if snapshot is None:
            trainer_state = KeyedTrainerState.from_classifier(self._settings, self._untrained_model, "")
            if self._initial_aggregates:
                trainer_state.model.aggregate_store = AggregateStore(self._initial_aggregates)
            blobs = StateBlobStore(map_state, set())
        else:
            trainer_state = KeyedTrainerState.from_bytes(snapshot, self._settings)
            blobs = StateBlobStore(map_state, parse_snapshot_metadata(snapshot).blob_digests)
        trainer_state.model.classifier = self._initial_model
        if not (trainer_state.open_models(blobs) and trainer_state.open_join(blobs)):
            raise FatalError(f"the checkpoint lacks a part of the state of the key {key!r}")
        # Every snapshot includes this model, of which only the settings are needed. A trained one takes megabytes.
        trainer_state.model.classifier = self._untrained_model
        return KeyState(key, trainer_state, blobs, snapshot, trainer_state.model.rows_learned)

    def cache_state(self, state: KeyState) -> None:
        if state.estimate_memory_bytes() <= self._cache.maxsize:
            self._cache[state.key] = state


class KeyStateStore:
    """The state variables of a task. They always refer to the key that Spark is processing."""

    def __init__(self, handle: StatefulProcessorHandle) -> None:
        self._snapshot_state = handle.getValueState("snapshot", "data binary")
        self._blob_state = handle.getMapState("blobs", "digest string", "data binary")

    def load_state(self, key: str, loader: KeyStateLoader) -> KeyState:
        value = self._snapshot_state.get()
        return loader.load_state(key, None if value is None else bytes(value[0]), self._blob_state)

    def save_state(self, state: KeyState) -> PublishedModel | None:
        """Write the parts of `state` that have changed, and return its model if that is one of them."""
        snapshot = state.trainer_state.create_snapshot(snapshot_id=0)
        version = state.trainer_state.model.rows_learned
        model = None
        if version != state.saved_version:
            data = read_saved_key(read_snapshot_manifest(snapshot.data), state.blobs, state.key)
            assert data is not None
            model = PublishedModel(state.key, version, data)
        state.blobs.commit_blobs(snapshot.blob_digests)
        self._snapshot_state.update((snapshot.data,))
        state.snapshot = snapshot.data
        state.saved_version = version
        return model
