"""The models of all keys, and their incremental snapshots."""

from collections.abc import Iterable
from typing import Any

from liquid_service.errors import UnavailableError
from liquid_service.log.blob_store import BlobStore
from liquid_service.state.model_blobs import ModelBlobStore
from liquid_stream import KeyedClassifier, LiquidClassifier
from liquid_stream.keyed import KeyedResult, KeyStatistics, Manifest, list_blob_digests
from liquid_stream.keyed.blobs import BlobReference
from liquid_stream.keyed.manifest import read_index


class KeyedModels:
    """A `KeyedClassifier`, with totals that do not require a pass over its keys. Change it only through this class.

    `options` are the arguments of `KeyedClassifier` that follow `template`.

    Attributes
    ----------
    statistics
        The statistics of each key that has a model.
    rows_learned, multiclass_key_count
        The sum of the keys' row counts, and the number of keys that have at least two classes.
    """

    def __init__(self, template: LiquidClassifier, options: dict[str, Any], blobs: BlobStore) -> None:
        self.classifier = KeyedClassifier(template, **options)
        self._store = ModelBlobStore(blobs)
        self.statistics: dict[str, KeyStatistics] = {}
        self.rows_learned = 0
        self.multiclass_key_count = 0

    def learn_rows(self, rows: list[dict[str, Any]], y: list[Any], w: list[float] | None) -> KeyedResult:
        result = self.classifier.predict_learn_by_key(rows, y, w)
        self._update_statistics(key for key, _, _ in result.verdicts)
        return result

    def export_key(self, key: str) -> bytes | None:
        """Return the model of `key`, or None if it has none. Any thread may call this."""
        try:
            return self.classifier.export_key(key)
        except KeyError:
            return None

    def replace_key(self, key: str, data: bytes | None) -> None:
        """Set the model of `key` to a result of `export_key`. None deletes it."""
        if data is not None:
            self.classifier.import_key(key, data)
        elif self.classifier.has_key(key):
            self.classifier.delete_key(key)
        self._update_statistics([key])

    def _update_statistics(self, keys: Iterable[str]) -> None:
        for key in keys:
            if previous := self.statistics.pop(key, None):
                self._add_to_totals(previous, -1)
            if self.classifier.has_key(key):
                self.statistics[key] = self.classifier.get_statistics(key)
                self._add_to_totals(self.statistics[key], 1)

    def _add_to_totals(self, statistics: KeyStatistics, sign: int) -> None:
        self.rows_learned += sign * statistics.rows_learned
        self.multiclass_key_count += sign * (statistics.class_count > 1)

    # Snapshots

    def write_manifest(self) -> tuple[Manifest, set[str]]:
        """Write the models that have changed. Return the manifest, and the digests of all blobs that it needs."""
        manifest = self.classifier.write_manifest(self._store)
        self._store.replace_digests(list_blob_digests(manifest, self._store))
        return manifest, self._store.digests

    def load_for_serving(self, manifest: Manifest) -> None:
        """Replace the models that differ. Raise `UnavailableError`, and change nothing, if a blob is unreadable."""
        self._store.verify_blobs(list_blob_digests(manifest, self._store))
        self._restore_manifest(manifest)

    def load_for_training(self, manifest: Manifest) -> bool:
        """Load the models that are readable, and return whether all are."""
        try:
            entries = read_index(manifest, self._store)
            unreadable_keys = [key for key, entry in entries.items() if not self._is_readable(entry.digests)]
            self._restore_manifest(manifest)
        except UnavailableError:
            self._store.digests = set()
            return False
        for key in unreadable_keys:
            self.replace_key(key, None)
        return not unreadable_keys

    def _is_readable(self, digests: Iterable[str]) -> bool:
        try:
            self._store.verify_blobs(digests)
        except UnavailableError:
            return False
        return True

    def _restore_manifest(self, manifest: Manifest) -> None:
        self._store.digests = list_blob_digests(manifest, self._store)
        self.classifier.restore_manifest(manifest, self._store)
        self._update_statistics(self.statistics.keys() | self.classifier.statistics.keys())


def read_saved_key(manifest: Manifest, blobs: BlobStore, key: str) -> bytes | None:
    """Return the model that `manifest` has for `key`, or None if it has none."""
    store = ModelBlobStore(blobs)
    entry = read_index(manifest, store).get(key)
    return BlobReference(store, entry.digests).read_bytes() if entry else None
