"""The contents of a snapshot: the model and its position in the log."""

import copy
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import msgspec

from liquid_service.errors import NEW_MODEL_HINT, FatalError
from liquid_service.join.aggregation import EventAggregator, RowAggregator
from liquid_service.join.health import LabelHealth
from liquid_service.join.label_join import LabelJoin, SavedJoin
from liquid_service.join.settings import JoinSettings
from liquid_service.log import Offsets
from liquid_service.log.blob_store import BlobStore
from liquid_service.state.aggregate_settings import AggregateSettings, apply_aggregate_settings, create_aggregates
from liquid_service.state.aggregate_store import AggregateStore, SavedAggregates
from liquid_service.state.batch_training import BatchTrainer, OutcomeCallback, TrainingExample
from liquid_service.state.idempotency import IdempotencyKeyCache
from liquid_service.state.keyed_aggregates import SavedKeyedAggregates
from liquid_service.state.keyed_view import KeyedView
from liquid_service.state.log_state import LogState
from liquid_service.state.migrations import MIGRATIONS, read_format_2_entries
from liquid_service.state.score_log import SavedScores, ScoreLog
from liquid_stream import LiquidClassifier, SnapshotError, WindowAggregates
from liquid_stream.keyed import Manifest
from liquid_stream.snapshot import read_extra

FORMAT_VERSION = 3
UNJOINED_LABEL_COUNT = "unjoined"
"""The key in `TrainerState.counts` of the labels that reached the window aggregates without the label join."""
DELETED_KEY_COUNT = "deleted_keys"
"""The entry of `TrainerState.counts` for deletions. A snapshot with a lower count may hold a deleted key's data."""

SnapshotMark = Literal["", "before rollback", "after rollback", "before promotion", "after promotion"]


class StateSettings(JoinSettings, AggregateSettings, Protocol):
    """The subset of `liquid_service.settings.Settings` that is needed to load the state and apply records to it."""

    device: str
    encoder: dict[str, str]
    max_idempotency_keys: int
    max_keys: int
    shared_model: bool

    @property
    def key_column(self) -> str: ...

    @property
    def key_options(self) -> dict[str, Any]: ...

    @property
    def model_name(self) -> str: ...

    @property
    def excluded_columns(self) -> set[str]: ...

    @property
    def is_publishing_predictions(self) -> bool: ...

    @property
    def is_comparable(self) -> bool: ...

    @property
    def input_settings(self) -> dict[str, Any]: ...

    def omit_model_settings(self, replaced_columns: dict[str, str]) -> Self: ...


class SnapshotInfo(msgspec.Struct, frozen=True):
    id: int
    time: float
    model_version: int
    rows_learned: int
    log_id: str
    offsets: Offsets
    mark: SnapshotMark = ""
    generation: int = 0
    has_only_models: bool = False
    """Whether the deletion of a key has removed the snapshot's label join and window aggregates."""


class Promotion(msgspec.Struct, frozen=True):
    """The origin of a promoted model.

    Attributes
    ----------
    challenger
        The name under which it was trained.
    replaced_generation, replaced_columns
        The `ModelState.generation` of the model that it replaced, and the setting `columns` for that model.
    """

    challenger: str
    replaced_generation: int
    replaced_columns: dict[str, str]


class PendingRelease(msgspec.Struct):
    """How to treat the rows that the last record made due, which may be more than one call releases.

    Attributes
    ----------
    is_skipped
        Whether a rollback skips the record, so that the rows are not learned.
    ends_step
        Whether the partial step is learned after the last of the rows.
    """

    is_skipped: bool
    ends_step: bool


class SavedKeys(msgspec.Struct):
    """The part of a snapshot that only a service with a model per key has. `KeyedModelState` describes it."""

    manifest: Manifest
    step_window: int
    aggregates: SavedKeyedAggregates | None = None
    deleted_key_hashes: list[str] = []


class _SavedState(msgspec.Struct):
    """The service's section of the library's snapshot. `format_2_stores` is set only by a migration."""

    format: int
    info: SnapshotInfo
    log: LogState
    idempotency_keys: bytes
    counts: dict[str, int]
    partial_step: bytes
    pending_release: PendingRelease | None
    initial_model_digest: str
    history: bytes
    join: SavedJoin
    label_health: LabelHealth
    blob_digests: list[str]
    aggregates: SavedAggregates | None = None
    keys: SavedKeys | None = None
    format_2_stores: list | None = None
    input_settings: dict[str, Any] = {}
    scores: SavedScores | None = None
    promotion: Promotion | None = None


class ServingView(NamedTuple):
    """The state that requests are served from. The trainer replaces it atomically.

    Only `aggregates` continue to change. They have their own lock. With `keys`, `model` is the shared model or the
    template of the keys' models.
    """

    model: LiquidClassifier
    version: int
    offsets: Offsets
    counts: Counter[str]
    label_health: LabelHealth
    aggregates: WindowAggregates | None
    keys: KeyedView | None = None

    @property
    def rows_learned(self) -> int:
        return (self.keys or self.model).rows_learned


class SerializedSnapshot(NamedTuple):
    info: SnapshotInfo
    data: bytes
    blob_digests: set[str]
    deleted_key_count: int


@dataclass
class ModelState:
    """The model, and the rows that it has yet to learn.

    Attributes
    ----------
    initial_model_digest
        The digest of the file that the model started from, if any.
    version
        Increases with every change of the model.
    partial_step
        The examples of the incomplete step. Events are learned in steps of a fixed size, regardless of timing.
    aggregate_store
        The window aggregates, if any. They count the join's rows and labels, so the two are always replaced together.
    generation
        Increases with every rollback and promotion.
    promotion
        None unless the model was a challenger.
    join
        Set by `TrainerState.open_join`, which only a trainer needs.
    """

    classifier: LiquidClassifier
    initial_model_digest: str = ""
    version: int = 0
    partial_step: list[TrainingExample] = field(default_factory=list)
    pending_release: PendingRelease | None = None
    aggregate_store: AggregateStore | None = None
    generation: int = 0
    promotion: Promotion | None = None
    scores: ScoreLog = field(default_factory=ScoreLog)
    join: LabelJoin = field(init=False, repr=False)

    @property
    def aggregates(self) -> WindowAggregates | None:
        return self.aggregate_store.aggregates if self.aggregate_store else None

    @property
    def rows_learned(self) -> int:
        return self.classifier.rows_learned

    @property
    def is_trained(self) -> bool:
        """Whether the model has at least two classes."""
        return len(self.classifier.labels) > 1

    def adopt_join(self, source: Self) -> None:
        """Take the label join and the window aggregates of `source`."""
        self.join = source.join
        self.aggregate_store = source.aggregate_store

    @property
    def has_only_first_class(self) -> bool:
        """Whether an untrained model has only late labels of one class, which may be the class with the least delay."""
        examples = self.partial_step
        return not self.classifier.labels and all(
            example.sequence is not None and example.label == examples[0].label for example in examples
        )


@dataclass
class TrainerState:
    """Everything that the trainer derives from the log. `KeyedTrainerState` extends it to a model per key.

    Attributes
    ----------
    counts
        The numbers of rejected and retried messages, of each outcome of the label join, and of the entries in it.
    history
        The serialized metric history of the live page.
    snapshot_info
        The snapshot that this state was loaded from, if any.
    saved_input_settings
        The `Settings.input_settings` with which that snapshot was written. Empty before format 3.
    """

    settings: StateSettings
    model: ModelState
    idempotency_keys: IdempotencyKeyCache
    log: LogState = field(default_factory=LogState)
    counts: Counter[str] = field(default_factory=Counter)
    label_health: LabelHealth = field(default_factory=LabelHealth)
    history: bytes = b"{}"
    snapshot_info: SnapshotInfo | None = None
    saved_input_settings: dict[str, Any] = field(default_factory=dict)
    _saved_state: _SavedState | None = None
    _model_state_class: ClassVar[type[ModelState]] = ModelState

    @classmethod
    def from_classifier(cls, settings: StateSettings, classifier: LiquidClassifier, initial_model_digest: str) -> Self:
        model = cls._model_state_class(classifier, initial_model_digest)
        return cls(settings, model, IdempotencyKeyCache(settings.max_idempotency_keys))

    @classmethod
    def from_bytes(cls, data: bytes, settings: StateSettings) -> Self:
        saved = _read_saved_state(data)
        _check_key_settings(saved.keys, settings)
        model = cls._model_state_class(
            LiquidClassifier.from_bytes(data, device=settings.device, encoders=settings.encoder),
            saved.initial_model_digest,
            saved.info.model_version,
            msgspec.json.decode(saved.partial_step, type=list[TrainingExample]),
            saved.pending_release,
            generation=saved.info.generation,
            promotion=saved.promotion,
            scores=ScoreLog(saved.scores),
        )
        return cls(
            settings=settings.omit_model_settings(saved.promotion.replaced_columns) if saved.promotion else settings,
            model=model,
            idempotency_keys=IdempotencyKeyCache(settings.max_idempotency_keys, saved.idempotency_keys),
            log=saved.log,
            counts=Counter(saved.counts),
            label_health=saved.label_health,
            history=saved.history,
            snapshot_info=saved.info,
            saved_input_settings=saved.input_settings,
            _saved_state=saved,
        )

    def begin_lineage(self, settings: StateSettings, log: LogState, initial_model_digest: str) -> None:
        """Make another service's snapshot the initial state of this one, without that service's history and scores."""
        self.settings = settings
        self.log = log
        self.history = b"{}"
        self.snapshot_info = None
        self.model.initial_model_digest = initial_model_digest
        self.model.promotion = None
        self.model.scores = ScoreLog(SavedScores(start_offsets=log.offsets))

    @property
    def saved_aggregates(self) -> SavedAggregates | None:
        """The window aggregates of the snapshot that this state was loaded from, until `open_join`."""
        return self._saved_state.aggregates if self._saved_state else None

    @property
    def has_only_models(self) -> bool:
        """That field of the snapshot that this state was loaded from, until `open_join`."""
        return self._saved_state is not None and self._saved_state.info.has_only_models

    def open_for_serving(self, blobs: BlobStore, previous: Self | None) -> None:
        """Load what a follower needs. Usually only the changes since `previous`, its last state, are applied.

        Raise `UnavailableError` if a blob is missing or damaged.
        """
        if saved := self.saved_aggregates:
            store = AggregateStore.load_for_serving(saved, blobs, previous.model.aggregate_store if previous else None)
            apply_aggregate_settings(store.aggregates, self.settings)
            self.model.aggregate_store = store

    def open_models(self, blobs: BlobStore) -> bool:
        """Load the models that the snapshot file does not hold. Return False if some are missing or damaged."""
        return True

    def open_join(self, blobs: BlobStore) -> bool:
        """Load the label join and the window aggregates. Return False if parts of them are missing or damaged."""
        aggregator, are_aggregates_complete = self._open_aggregates(blobs)
        saved = self._saved_state
        self._saved_state = None
        self.model.join = self._create_join(blobs, saved.join if saved else None, aggregator)
        if not (saved and saved.format_2_stores):
            return self.model.join.is_complete and are_aggregates_complete
        unreadable_digests: list[str] = []
        self.model.join.import_entries(
            read_format_2_entries(saved.format_2_stores, blobs.read_blob, unreadable_digests)
        )
        return not unreadable_digests

    def _create_join(self, blobs: BlobStore, saved: SavedJoin | None, aggregator: EventAggregator | None) -> LabelJoin:
        return LabelJoin(self.settings, blobs, saved, aggregator)

    def _open_aggregates(self, blobs: BlobStore) -> tuple[EventAggregator | None, bool]:
        """Return the join's aggregator, if any, and whether all of the saved aggregates were loaded."""
        model = self.model
        is_complete = True
        if self.saved_aggregates:
            model.aggregate_store, is_complete = AggregateStore.load_for_training(self.saved_aggregates, blobs)
        elif model.aggregate_store is None and (new_aggregates := create_aggregates(self.settings)):
            model.aggregate_store = AggregateStore(new_aggregates)
        if model.aggregates is None:
            return None, is_complete
        apply_aggregate_settings(model.aggregates, self.settings)
        return RowAggregator(model.aggregates), is_complete

    def _export_keys(self) -> tuple[SavedKeys | None, set[str]]:
        """Return the snapshot's part for the keys, and the digests of its blobs."""
        return None, set()

    def create_snapshot(
        self, snapshot_id: int, mark: SnapshotMark = "", include_aggregates: bool = True
    ) -> SerializedSnapshot:
        model = self.model
        unlearned_count = sum(not (example.is_rejected or example.observe) for example in model.partial_step)
        row_count = model.rows_learned + unlearned_count
        offsets = dict(self.log.offsets)
        info = SnapshotInfo(
            snapshot_id, time.time(), model.version, row_count, self.log.log_id, offsets, mark, model.generation
        )
        join = model.join.export_state()
        blob_digests = [digest for segment in join.buffer.segments for digest in segment.digests]
        aggregates = None
        if model.aggregate_store and include_aggregates:
            aggregates = model.aggregate_store.export_state(model.join.blobs)
            blob_digests += [segment.digest for segment in aggregates.segments]
        keys, key_digests = self._export_keys()
        blob_digests += sorted(key_digests)
        saved = _SavedState(
            format=FORMAT_VERSION,
            info=info,
            log=self.log,
            idempotency_keys=self.idempotency_keys.to_bytes(),
            counts=dict(self.counts),
            partial_step=msgspec.json.encode(model.partial_step),
            pending_release=model.pending_release,
            initial_model_digest=model.initial_model_digest,
            history=self.history,
            join=join,
            label_health=self.label_health,
            blob_digests=blob_digests,
            aggregates=aggregates,
            keys=keys,
            input_settings=self.settings.input_settings,
            scores=model.scores.export_state(),
            promotion=model.promotion,
        )
        data = model.classifier.to_bytes(extra={"service": msgspec.to_builtins(saved, str_keys=True)})
        return SerializedSnapshot(info, data, set(blob_digests), self.counts[DELETED_KEY_COUNT])

    def build_provisional_model(self, on_outcome: OutcomeCallback = lambda *_: None) -> LiquidClassifier:
        """Return a copy of the model that has learned the partial step, so that steps never depend on timing."""
        classifier = self.model.classifier
        examples = self.model.partial_step
        if not examples or (self.counts["waiting"] and self.model.has_only_first_class):
            return classifier
        try:
            trainer = BatchTrainer(copy.deepcopy(classifier), is_isolated=False)
            trainer.train_examples(examples, self.settings.excluded_columns, on_outcome)
        except Exception:  # retry in isolation, which rejects only the rows that fail
            trainer = BatchTrainer(classifier, is_isolated=True)
            trainer.train_examples(examples, self.settings.excluded_columns, on_outcome)
        return trainer.model

    def export_model(self) -> bytes:
        """Return a file for `LiquidClassifier.load` and, if there are window aggregates, `WindowAggregates.load`."""
        classifier = self.build_provisional_model()
        return self.model.aggregates.to_bytes(classifier) if self.model.aggregates else classifier.to_bytes()

    def create_view(self, classifier: LiquidClassifier | None = None) -> ServingView:
        """Create a view that serves `classifier`, by default the provisional model."""
        frozen = (classifier or self.build_provisional_model()).frozen()
        return ServingView(
            frozen,
            self.model.version,
            dict(self.log.offsets),
            self.counts.copy(),
            self.label_health,
            self.model.aggregates,
        )


def parse_snapshot_metadata(data: bytes) -> SerializedSnapshot:
    """Read a snapshot's metadata without loading its model."""
    saved = _read_saved_state(data)
    return SerializedSnapshot(saved.info, data, set(saved.blob_digests), saved.counts.get(DELETED_KEY_COUNT, 0))


def read_snapshot_position(data: bytes) -> LogState:
    return _read_saved_state(data).log


def read_snapshot_input_settings(data: bytes) -> dict[str, Any]:
    return _read_saved_state(data).input_settings


def read_snapshot_manifest(data: bytes) -> Manifest:
    """Read the manifest of the keys' models in a snapshot."""
    keys = _read_saved_state(data).keys
    if keys is None:
        raise SnapshotError("it was written without key_field")
    return keys.manifest


def read_snapshot_aggregates(data: bytes, blobs: BlobStore) -> WindowAggregates | None:
    """Load the window aggregates of a service's snapshot or of a model file, if it has any.

    Raise `UnavailableError` if some of them are missing from `blobs`.
    """
    if "service" not in read_extra(data):
        return WindowAggregates.find_in_snapshot(data)
    saved = _read_saved_state(data)
    if saved.keys:
        raise SnapshotError("the snapshot has a model per key: save one of them with `liquid-stream keys export`")
    return AggregateStore.load_for_serving(saved.aggregates, blobs).aggregates if saved.aggregates else None


def _check_key_settings(keys: SavedKeys | None, settings: StateSettings) -> None:
    saved = (keys.manifest["key_field"], keys.manifest["shared"]) if keys else (None, False)
    configured = settings.key_column or None, settings.shared_model
    for name, saved_value, value in zip(("key_field", "shared_model"), saved, configured, strict=True):
        if value != saved_value:
            raise FatalError(
                f"the setting {name} is {value}, but the snapshot was trained with {saved_value}. "
                f"Restore that value. {NEW_MODEL_HINT}"
            )


def _read_saved_state(data: bytes) -> _SavedState:
    saved = read_extra(data).get("service")
    if saved is None:
        raise SnapshotError("the file is from model.save() and has no service state: pass it as --start-from")
    if saved["format"] > FORMAT_VERSION:
        raise FatalError("the snapshot was written by a newer liquid-stream: upgrade to read it")
    for version in range(saved["format"], FORMAT_VERSION):
        MIGRATIONS[version](saved)
    return msgspec.convert(saved, _SavedState, str_keys=True)
