"""The state of a service with a model per key."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

from liquid_service.errors import NEW_MODEL_HINT, FatalError
from liquid_service.join.aggregation import EventAggregator
from liquid_service.join.keyed_join import KeyedLabelJoin
from liquid_service.join.label_join import LabelJoin, SavedJoin
from liquid_service.log.blob_store import BlobStore
from liquid_service.messages.row_keys import RowKeyReader, hash_key
from liquid_service.state.aggregate_settings import create_aggregates
from liquid_service.state.batch_training import OutcomeCallback
from liquid_service.state.keyed_aggregates import KeyedAggregates
from liquid_service.state.keyed_models import KeyedModels
from liquid_service.state.keyed_view import KeyedView
from liquid_service.state.trainer_state import ModelState, SavedKeys, ServingView, StateSettings, TrainerState
from liquid_stream import LiquidClassifier, WindowAggregates

MAX_RECORDED_DELETIONS = 10_000
"""A snapshot that precedes more deletions than this is deleted, because the keys to erase from it are not known."""
_FIXED_SETTINGS = ("limits", "columns", "threshold", "abstain", "positive")
"""The settings that one model can change at a restart, but that each key's model has copied from the template."""


@dataclass
class KeyedModelState(ModelState):
    """Its `classifier` is the template from which the model of a new key is copied. It is never trained.

    Attributes
    ----------
    models
        Set by `KeyedTrainerState.open_models` or `open_for_serving`.
    key_aggregates
        The window aggregates of isolated keys. Those of keys with a shared model are in `aggregate_store`.
    step_window
        The interval of the records' timestamps that `partial_step` belongs to.
    deleted_key_hashes
        The hexadecimal hashes of the latest deleted keys, oldest first, which are erased from earlier snapshots.
    """

    models: KeyedModels | None = None
    key_aggregates: KeyedAggregates | None = None
    step_window: int = 0
    deleted_key_hashes: list[str] = field(default_factory=list)

    def require_models(self) -> KeyedModels:
        assert self.models is not None, "the models have not been opened"
        return self.models

    @property
    def rows_learned(self) -> int:
        return self.require_models().rows_learned

    @property
    def is_trained(self) -> bool:
        return self.require_models().multiclass_key_count > 0

    def adopt_join(self, source: Self) -> None:
        super().adopt_join(source)
        self.key_aggregates = source.key_aggregates
        self.deleted_key_hashes = source.deleted_key_hashes

    def delete_key(self, key: str) -> bool:
        """Delete the key's model, its rows in the join and its aggregates. Return whether it had any of them."""
        models = self.require_models()
        assert isinstance(self.join, KeyedLabelJoin)
        had_model = key in models.statistics
        row_count = self.join.remove_key(key)
        had_aggregates = self.key_aggregates is not None and self.key_aggregates.delete_key(key)
        models.replace_key(key, None)
        if not (had_model or had_aggregates or row_count):
            return False
        self.deleted_key_hashes.append(hash_key(key).hex())
        del self.deleted_key_hashes[:-MAX_RECORDED_DELETIONS]
        return True


@dataclass
class KeyedTrainerState(TrainerState):
    """The snapshot file holds the template and a manifest. The models of the keys are in blobs."""

    model: KeyedModelState
    _model_state_class: ClassVar[type[ModelState]] = KeyedModelState

    def __post_init__(self) -> None:
        self.key_reader = RowKeyReader(self.settings.key_column, self.settings.excluded_columns)
        self._saved_keys = self._saved_state.keys if self._saved_state else None
        self._template_digests = self._saved_keys.manifest["template"] if self._saved_keys else None
        self._template_settings = self.model.classifier.settings

    # Loading

    def open_models(self, blobs: BlobStore) -> bool:
        self._check_template()
        models = self.model.models = KeyedModels(self.model.classifier, self.settings.key_options, blobs)
        if self._saved_keys is None:
            return True
        self.model.step_window = self._saved_keys.step_window
        return models.load_for_training(self._saved_keys.manifest)

    def open_join(self, blobs: BlobStore) -> bool:
        has_only_models = self.has_only_models
        if self._saved_keys:
            self.model.deleted_key_hashes = self._saved_keys.deleted_key_hashes
        return super().open_join(blobs) and not has_only_models

    def open_for_serving(self, blobs: BlobStore, previous: Self | None) -> None:
        self._check_template()
        super().open_for_serving(blobs, previous)
        saved = self._saved_keys
        assert saved is not None
        model = self.model
        if previous and previous._template_digests == self._template_digests:
            model.models = previous.model.models
            model.key_aggregates = previous.model.key_aggregates
        if saved.aggregates:
            model.key_aggregates = model.key_aggregates or self._create_key_aggregates(
                WindowAggregates(**saved.aggregates.settings), blobs
            )
            model.key_aggregates.load_for_serving(saved.aggregates)
        else:
            model.key_aggregates = None
        model.models = model.models or KeyedModels(model.classifier, self.settings.key_options, blobs)
        model.models.load_for_serving(saved.manifest)

    def _check_template(self) -> None:
        current_settings = self.model.classifier.settings
        for name in _FIXED_SETTINGS:
            if current_settings[name] != self._template_settings[name]:
                raise FatalError(
                    f"with key_field, {name} cannot change from {self._template_settings[name]} to "
                    f"{current_settings[name]}. Restore the settings. {NEW_MODEL_HINT}"
                )

    def _open_aggregates(self, blobs: BlobStore) -> tuple[EventAggregator | None, bool]:
        if self.settings.shared_model:
            return super()._open_aggregates(blobs)
        model = self.model
        saved = self._saved_keys.aggregates if self._saved_keys else None
        # Of the aggregates in `start_from`, isolated keys take only the settings.
        prototype = (
            WindowAggregates(**saved.settings) if saved else model.aggregates or create_aggregates(self.settings)
        )
        model.aggregate_store = None
        if prototype is None:
            return None, True
        model.key_aggregates = self._create_key_aggregates(prototype, blobs)
        return model.key_aggregates, saved is None or model.key_aggregates.load_for_training(saved)

    def _create_key_aggregates(self, prototype: WindowAggregates, blobs: BlobStore) -> KeyedAggregates:
        return KeyedAggregates(prototype, self.settings, self.key_reader, self.settings.max_keys, blobs)

    def _create_join(self, blobs: BlobStore, saved: SavedJoin | None, aggregator: EventAggregator | None) -> LabelJoin:
        return KeyedLabelJoin(self.settings, blobs, saved, aggregator, self.key_reader)

    # Snapshots and views

    def _export_keys(self) -> tuple[SavedKeys | None, set[str]]:
        model = self.model
        manifest, digests = model.require_models().write_manifest()
        saved = SavedKeys(manifest, model.step_window, deleted_key_hashes=model.deleted_key_hashes)
        if model.key_aggregates:
            saved.aggregates, aggregate_digests = model.key_aggregates.export_state()
            digests = digests | aggregate_digests
        return saved, digests

    def build_provisional_model(self, on_outcome: OutcomeCallback = lambda *_: None) -> LiquidClassifier:
        """Return the template. Copying the models would be too slow, so the partial step ends after a time instead."""
        return self.model.classifier

    def create_view(self, classifier: LiquidClassifier | None = None) -> ServingView:
        """Create a view whose `model` is the shared model or, if the keys are isolated, the template."""
        models = self.model.require_models()
        frozen = models.classifier.frozen()
        keys = KeyedView(
            frozen, models.statistics.copy(), models.rows_learned, models.export_key, self.model.key_aggregates
        )
        view = super().create_view(classifier)
        return view._replace(model=frozen.inspect_shared_model() or view.model, keys=keys)


def get_state_class(settings: StateSettings) -> type[TrainerState]:
    return KeyedTrainerState if settings.key_column else TrainerState
