"""`KeyedClassifier`: the public interface of a model per key."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, Self

from river import base

from .. import snapshot
from ..base import make_label_series, make_probability_frame
from ..classifier import LiquidClassifier
from ..errors import InputError, SnapshotError, validate_count
from ..numerics.copying import SynchronizedModel
from ..numerics.locking import ModelLock, synchronized
from ..numerics.parallel import get_cpu_quota
from ..parsing import names
from ..verdict import Verdict
from .batch import KeyedBatch, split_row
from .blobs import BlobReference, BlobStore, Digests, DirectoryBlobStore, write_if_absent
from .key_model import KeyModel
from .keys import normalize_key
from .manifest import MANIFEST_VERSION, Manifest, list_blob_digests, read_index, validate_version, write_index
from .processor import BatchProcessor, check_key_limit
from .results import KeyedResult
from .shared_model import SharedModel
from .spill import SpillDirectory
from .statistics import KeyStatistics
from .table import FrozenKeyTable, KeyTable
from .template import ModelTemplate

_MANIFEST_FILE_NAME = "manifest"
_BLOB_DIRECTORY_NAME = "blobs"
_CODE_OPTIONS = ("device", "module", "mechanism", "encoders")
"""The options of `LiquidClassifier.from_bytes`."""


class KeyedClassifier(SynchronizedModel, base.Classifier):
    """A separate model for each value of `key_field`, such as a customer or a site.

    Keys may appear at any time, each with its own columns and classes. They are isolated by default: nothing that one
    key learns affects another. The least recently used models are moved to disk.

    Parameters
    ----------
    model
        The settings of every key's model. It is copied, and not trained. If it is already trained, each new key starts
        from what it has learned; with `shared`, only the shared model does.
    key_field
        The column that holds the key, which is not a feature. Keys are compared as exact text, and 7 equals "7".
    shared
        Whether one more model learns the rows of all keys. A key delegates to it until its own model predicts better,
        and predicts only the classes that it has seen, once it has any.
    default_key
        The key of a row that has none. By default such a row is refused.
    max_keys
        A new key beyond this number is refused with `LimitError`.
    max_memory_bytes
        The approximate memory of the models that are not on disk.
    spill_directory
        Where a private directory for the other models is created. By default it is the system's temporary directory.
    thread_count
        The number of keys that are processed at once. By default it is the number of cores. It never affects a result.

    Examples
    --------
    >>> model = KeyedClassifier(LiquidClassifier(seed=0), "tenant")
    >>> for amount in range(40):
    ...     model.learn_one({"tenant": "acme", "amount": amount % 10}, "large" if amount % 10 > 4 else "small")
    ...     model.learn_one({"tenant": 7, "amount": amount % 10}, "paid")
    >>> model.predict_one({"tenant": "acme", "amount": 9}), model.predict_one({"tenant": "7", "amount": 9})
    ('large', 'paid')
    """

    def __init__(
        self,
        model: LiquidClassifier,
        key_field: Hashable,
        shared: bool = False,
        default_key: str | None = None,
        max_keys: int = 100_000,
        max_memory_bytes: int = 2**30,
        spill_directory: str | os.PathLike[str] | None = None,
        thread_count: int | None = None,
    ) -> None:
        if not isinstance(model, LiquidClassifier):
            raise TypeError(f"model must be a LiquidClassifier, not {type(model).__name__}")
        if not isinstance(key_field, str | int):
            raise TypeError(f"key_field must be the name of one column, not {key_field!r}")
        validate_count("max_keys", max_keys)
        validate_count("max_memory_bytes", max_memory_bytes, 0)
        if thread_count is not None:
            validate_count("thread_count", thread_count)
        super().__init__()
        self.model = model
        self.key_field = key_field
        self.shared = shared
        self.default_key = None if default_key is None else normalize_key(default_key)
        self.max_keys = max_keys
        self.max_memory_bytes = max_memory_bytes
        self.spill_directory = spill_directory
        self.thread_count = thread_count

        self._cpu_quota = get_cpu_quota()
        self._template = ModelTemplate(model, shared)
        self._template_digests: Digests | None = None
        self._shared_model = SharedModel.from_model(model) if shared else None
        self._table: KeyTable | FrozenKeyTable
        self._table = KeyTable(self._template, max_memory_bytes, SpillDirectory(spill_directory))

    # Learning

    def learn_one(self, x: dict[Any, Any], y: Any, w: float | None = None) -> None:
        """Learn the row `x` with the label `y` and an optional weight `w`."""
        self.learn_many([x], [y], w)

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Learn the rows `X`, of any keys, with the labels `y` and weights `w`. A refused batch changes nothing."""
        self._learn_batch(X, y, w, is_atomic=True)

    def predict_learn_many(self, X: Any, y: Any, w: Any = None) -> Verdict:
        """Learn like `learn_many`, and return each row's prediction from before it was learned. Novelty is NaN."""
        return self._learn_batch(X, y, w, is_atomic=True).merge_verdicts(self._template.model.n_voters)

    def predict_learn_by_key(self, X: Any, y: Any, w: Any = None) -> KeyedResult:
        """Like `predict_learn_many`, with a verdict per key. A key with a bad row learns nothing; the others do."""
        return self._learn_batch(X, y, w, is_atomic=False)

    @synchronized
    def _learn_batch(self, X: Any, y: Any, w: Any, is_atomic: bool) -> KeyedResult:
        table = self._require_mutable_table()
        if y is None:
            raise InputError("y must be one label per row, as a series or a list, not None")
        return self._create_processor(X, y, w).learn_batch(table, self.max_keys, is_atomic)

    def _create_processor(self, X: Any, y: Any = None, w: Any = None) -> BatchProcessor:
        batch = KeyedBatch(X, y, w, self.key_field, self.default_key)
        return BatchProcessor(batch, self._template, self._shared_model, self.thread_count or self._cpu_quota)

    def _require_mutable_table(self) -> KeyTable:
        if isinstance(self._table, FrozenKeyTable):
            raise TypeError("a frozen model only predicts; call this method on the model that it was copied from")
        return self._table

    # Predicting

    def predict_one(self, x: dict[Any, Any], **kwargs: Any) -> Any:
        """Return the predicted label of the row `x`. It is None on an abstention, and for an unknown isolated key."""
        return self._predict_row(x, LiquidClassifier.predict_one, lambda verdict: verdict.predictions[0])

    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> dict[Any, float]:
        """Return the probability of each label of the key of the row `x`."""
        return self._predict_row(x, LiquidClassifier.predict_proba_one, _get_first_probabilities)

    @synchronized
    def _predict_row[Result](
        self,
        x: dict[Any, Any],
        predict: Callable[[LiquidClassifier, dict[Any, Any]], Result],
        read_verdict: Callable[[Verdict], Result],
    ) -> Result:
        """Call `predict` on the model of an isolated key. Any other row, or an invalid one, is a batch of one row."""
        if not self.shared:
            with contextlib.suppress(InputError):
                key_value, features = split_row(x, self.key_field)
                if model := self._table.get_model(normalize_key(key_value, self.default_key)):
                    with contextlib.suppress(OSError):  # a full disk stops only learning
                        self._table.evict_models()
                    return predict(model.classifier, features)
        return read_verdict(self._explain_all([x]).verdicts[0].verdict)

    def predict_many(self, X: Any, **kwargs: Any) -> Any:
        """Return a series of the same library as `X`, with the result of `predict_one` for each row."""
        result = self._explain_all(X)
        return make_label_series(X, result.labels, result.predictions)

    def predict_proba_many(self, X: Any, **kwargs: Any) -> Any:
        """Return a frame with a column for each class of the keys in `X`. Another key's class has probability 0."""
        verdict = self.explain_many(X)
        return make_probability_frame(X, verdict.labels, verdict.probabilities)

    def explain_many(self, X: Any) -> Verdict:
        """Return one verdict over the classes of the keys in `X`. Another key's class has probability 0."""
        return self._explain_all(X).merge_verdicts(self._template.model.n_voters)

    @synchronized
    def explain_by_key(self, X: Any) -> KeyedResult:
        """Return a verdict for each key in `X`, or its failure if it has a bad row."""
        return self._create_processor(X).explain_batch(self._table)

    def _explain_all(self, X: Any) -> KeyedResult:
        result = self.explain_by_key(X)
        result.raise_first_failure()
        return result

    # Keys

    @property
    @synchronized
    def statistics(self) -> dict[str, KeyStatistics]:
        """The statistics of every key that has a model, sorted by key."""
        records = self._table.records
        return {key: records[key].statistics for key in sorted(records)}

    @property
    @synchronized
    def key_count(self) -> int:
        """The number of keys that have a model."""
        return len(self._table.records)

    @property
    @synchronized
    def resident_key_count(self) -> int:
        """The number of keys whose model is in memory."""
        return self._require_mutable_table().resident_key_count

    @property
    @synchronized
    def resident_bytes(self) -> int:
        """The estimated memory of those models, which `max_memory_bytes` limits."""
        return self._require_mutable_table().resident_bytes

    @synchronized
    def has_key(self, key: Any) -> bool:
        """Return whether `key` has a model. The methods that need one raise KeyError otherwise."""
        return normalize_key(key) in self._table.records

    @synchronized
    def get_statistics(self, key: Any) -> KeyStatistics:
        """Return the statistics of `key`, without loading its model."""
        return self._table.records[self._require_key(key)].statistics

    @synchronized
    def inspect_key(self, key: Any) -> LiquidClassifier:
        """Return a frozen copy of the key's own model, for its labels, columns, drifts and explanations."""
        model = self._table.get_model(self._require_key(key))
        assert model is not None
        classifier = model.classifier if self._frozen else model.classifier.frozen()
        self._table.evict_models()
        return classifier

    @synchronized
    def inspect_shared_model(self) -> LiquidClassifier | None:
        """Return a frozen copy of the shared model, or None if the keys are isolated."""
        if self._shared_model is None:
            return None
        return (self._shared_model if self._frozen else self._shared_model.create_frozen_copy()).classifier

    @synchronized
    def export_key(self, key: Any) -> bytes:
        """Return the complete state of `key`, as a snapshot that `LiquidClassifier.from_bytes` also loads."""
        return self._require_mutable_table().read_state(self._require_key(key))

    @synchronized
    def import_key(self, key: Any, data: bytes) -> None:
        """Add or replace the model of `key` with the result of `export_key` or of `LiquidClassifier.to_bytes`."""
        table = self._require_mutable_table()
        key = normalize_key(key)
        if key not in table.records:
            check_key_limit(len(table.records), self.max_keys)
        model = KeyModel.from_bytes(data, self._template)
        n_voters = self._template.model.n_voters
        if model.classifier.n_voters != n_voters:
            raise SnapshotError(f"the snapshot has n_voters={model.classifier.n_voters}, and the model has {n_voters}")
        if not model.classifier.rows_learned:
            raise SnapshotError("the snapshot has learned no rows; to reset a key, call delete_key")
        table.evict_models()
        table.put_model(key, model)

    @synchronized
    def delete_key(self, key: Any) -> None:
        """Delete the model of `key`. A shared model keeps what it has learned from the key's rows."""
        self._require_mutable_table().discard_key(self._require_key(key))

    def _require_key(self, key: Any) -> str:
        normalized_key = normalize_key(key)
        if normalized_key not in self._table.records:
            raise KeyError(f"there is no model for the key {names.abbreviate_name(normalized_key)}")
        return normalized_key

    # Copies and parameters

    @synchronized
    def frozen(self) -> Self:
        """Return a view that only predicts, on any number of threads. Only the keys that have changed are copied."""
        view = self._create_view()
        if isinstance(self._table, KeyTable):
            view._lock = ModelLock()
            view._table = self._table.create_frozen_copy()
            view._shared_model = self._shared_model and self._shared_model.create_frozen_copy()
            view._frozen = True
        return view

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"max_keys", "thread_count"}

    @property
    def _multiclass(self) -> bool:
        return True

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"model": LiquidClassifier(), "key_field": "key", "default_key": "default"}

    def _unit_test_skips(self) -> set[str]:
        return self.model._unit_test_skips()

    # Snapshots

    @synchronized
    def write_manifest(self, store: BlobStore) -> Manifest:
        """Add the state that `store` lacks to it, and return a small JSON object that refers to the whole state."""
        entries = self._require_mutable_table().write_states(store)
        self._template_digests = write_if_absent(store, self._template_digests, self._template.model.to_bytes)
        shared_digests = None
        if (shared_model := self._shared_model) is not None:
            shared_model.digests = write_if_absent(store, shared_model.digests, shared_model.classifier.to_bytes)
            shared_digests = list(shared_model.digests)
        return {
            "version": MANIFEST_VERSION,
            "key_field": self.key_field,
            "shared": self.shared,
            "default_key": self.default_key,
            "max_keys": self.max_keys,
            "template": list(self._template_digests),
            "shared_model": shared_digests,
            "index": write_index(store, entries),
        }

    @synchronized
    def restore_manifest(self, manifest: Manifest, store: BlobStore) -> None:
        """Replace all keys and the shared model with those of `manifest`. The unchanged ones stay in memory.

        A key is read when it is first used, so `store` must keep its blobs until the key changes.
        """
        table = self._require_mutable_table()
        entries = read_index(manifest, store)
        for name in "key_field", "shared":
            if manifest[name] != getattr(self, name):
                raise SnapshotError(f"the manifest has {name}={manifest[name]!r}, not {getattr(self, name)!r}")
        for key, entry in entries.items():
            if not all(map(store.has_blob, entry.digests)):
                raise SnapshotError(f"a blob of the key {names.abbreviate_name(key)} is missing from the store")
        if self._shared_model is not None and self._shared_model.digests != tuple(manifest["shared_model"]):
            reference = BlobReference(store, tuple(manifest["shared_model"]))
            self._shared_model = SharedModel(self._template.load_classifier(reference.read_bytes()), reference.digests)
        table.restore_states(entries, store)

    @classmethod
    def from_manifest(cls, manifest: Manifest, store: BlobStore, **options: Any) -> Self:
        """Create a model, and call `restore_manifest`.

        `options` are `max_keys`, `max_memory_bytes`, `spill_directory`, `thread_count` and those of
        `LiquidClassifier.from_bytes`.
        """
        validate_version(manifest)
        code_options = {name: options.pop(name) for name in _CODE_OPTIONS if name in options}
        template = BlobReference(store, tuple(manifest["template"]))
        model = LiquidClassifier.from_bytes(template.read_bytes(), **code_options)
        options.setdefault("max_keys", manifest["max_keys"])
        classifier = cls(model, manifest["key_field"], manifest["shared"], manifest["default_key"], **options)
        classifier._template_digests = template.digests
        classifier.restore_manifest(manifest, store)
        return classifier

    @synchronized
    def save(self, path: str | os.PathLike[str]) -> None:
        """Save to the directory `path`, writing only what has changed since the last save to it.

        After a crash, it holds either the old model or the new one. No other process may use it during the call.
        """
        store = DirectoryBlobStore(Path(path, _BLOB_DIRECTORY_NAME))
        manifest = self.write_manifest(store)
        data = snapshot.pack_snapshot({"model_class": type(self).__name__}, manifest)
        snapshot.write_atomically(Path(path, _MANIFEST_FILE_NAME), data)
        store.delete_unused(list_blob_digests(manifest, store))

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Load and verify the directory that `save` wrote. `options` are those of `from_manifest`."""
        manifest = snapshot.read_extra(Path(path, _MANIFEST_FILE_NAME).read_bytes())
        classifier = cls.from_manifest(manifest, DirectoryBlobStore(Path(path, _BLOB_DIRECTORY_NAME)), **options)
        classifier._require_mutable_table().spill_stored_states()
        return classifier


def _get_first_probabilities(verdict: Verdict) -> dict[Any, float]:
    return dict(zip(verdict.labels, verdict.probabilities[0].tolist(), strict=True))
