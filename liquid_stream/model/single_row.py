"""The fast path for one dict: one compiled call predicts it, and one learns it."""

import abc
from array import array
from typing import Any

import numpy as np

from .._jit.dispatcher import kernel, unchecked_kernel
from .._jit.struct import JitStruct
from ..delegation.base import Ensemble, Trainer
from ..delegation.linear_experts import LinearPredictor, LinearTrainer
from ..delegation.territories.prediction_cache import NO_CACHE, PredictionCache
from ..delegation.territories.predictor import TerritoryPredictor
from ..delegation.territories.trainer import TerritoryTrainer
from ..numerics.arrays import Array, find_argmax
from ..numerics.interrupts import defer_signals, resume_signals
from ..schema.block import Block
from ..schema.feature_extraction import find_token_candidates
from ..schema.identifier_detector import IdentifierDetector
from ..schema.row_encoder import RowEncoder
from ..schema.sample_weights import WeightNormalizer
from ..schema.schema import Schema
from .training_pipeline import TrainingPipeline

type EncodedRow = tuple[RowEncoder, array[float], array[int]]
"""The arguments of the kernels below: an encoder, and the numbers and token keys that it parsed."""


class RowPredictor(JitStruct, abc.ABC):
    """Encodes and predicts single rows. It has no learned state of its own."""

    predictor: Any
    _encoder: Any = None
    _previous_keys: Any = None

    def __init__(self, schema: Schema, predictor: Ensemble) -> None:
        self.schema = schema
        self.predictor = predictor

    @abc.abstractmethod
    def _predict_block(self, block: Block, n_classes: int) -> Array:
        """Return probabilities of shape (1, n_classes). It must be a kernel."""

    def encode_row(self, x: Any) -> EncodedRow | None:
        """Return None if `x` needs the batch path. An encoder is built when two consecutive rows have the same keys."""
        if type(x) is not dict:
            return None
        encoder = self._encoder
        if encoder and len(x) == len(encoder.column_names) and encoder.version == encoder.features.version:
            if encoder.is_usable and (parsed_row := encoder.parse_row(x)):
                return encoder, *parsed_row
            if encoder.column_names == x.keys():
                return None
        keys = frozenset(x)
        if keys == self._previous_keys:
            self._encoder = RowEncoder(keys, self.schema)
        self._previous_keys = keys
        return None

    def predict_label(self, row: EncodedRow) -> Any:
        """Return the most probable label. The caller need not defer signals, which saves system calls.

        No signal handler can run inside a kernel that makes no callback and returns an int. Signals are deferred only
        for the call that loads the kernel.
        """
        must_resume = type(self) not in _LOADED_PREDICTOR_CLASSES and defer_signals()
        try:
            return self.schema.label_encoder.classes[self._predict_class_index(*row)]
        finally:
            if must_resume:
                resume_signals()

    @unchecked_kernel
    def predict_probabilities(self, encoder: RowEncoder, numbers: Any, keys: Any) -> Array:
        """Return probabilities of shape (1, n_classes)."""
        n_classes = self.predictor.voters.n_classes
        block, _ = encoder.build_block(numbers, encoder.build_row_tokens(keys), n_classes)
        return self._predict_block(encoder.features.drop_excluded(block), n_classes)

    @unchecked_kernel
    def _predict_class_index(self, encoder: RowEncoder, numbers: Any, keys: Any) -> int:
        return find_argmax(self.predict_probabilities(encoder, numbers, keys)[0])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_encoder", "_previous_keys")}


_LOADED_PREDICTOR_CLASSES = vars(RowPredictor)["_predict_class_index"].entry_points.keys()


class TerritoryRowPredictor(RowPredictor):
    predictor: TerritoryPredictor
    cache: PredictionCache

    def __init__(self, schema: Schema, predictor: TerritoryPredictor, cache: PredictionCache) -> None:
        super().__init__(schema, predictor)
        self.cache = cache

    @kernel
    def _predict_block(self, block: Block, n_classes: int) -> Array:
        return self.predictor.predict_and_cache(block, n_classes, self.cache)


class LinearRowPredictor(RowPredictor):
    predictor: LinearPredictor

    @kernel
    def _predict_block(self, block: Block, n_classes: int) -> Array:
        return self.predictor.predict_probabilities(block, n_classes)


class RowTrainer(JitStruct):
    """Learns the rows that `RowPredictor.encode_row` encodes. It has no learned state of its own."""

    pipeline: TrainingPipeline
    trainer: Any
    weight_normalizer: WeightNormalizer
    identifier_detector: IdentifierDetector

    def __init__(self, pipeline: TrainingPipeline) -> None:
        self.pipeline = pipeline
        self.trainer = pipeline.trainer
        self.weight_normalizer = pipeline.schema.weight_normalizer
        self.identifier_detector = pipeline.schema.identifier_detector

    @unchecked_kernel
    def learn_row(self, encoder: RowEncoder, numbers: Any, keys: Any, class_index: int, max_categories: int) -> bool:
        """Learn a row with weight 1. If it may add a feature, which needs the batch path, return False instead."""
        pipeline = self.pipeline
        tokens = encoder.build_row_tokens(keys)
        if len(tokens):
            _, _, growing_columns = find_token_candidates(
                tokens, pipeline.column_presence, pipeline.features, pipeline.target_encoder, max_categories, False
            )
            if len(growing_columns):
                return False
        n_classes = self.trainer.predictor.voters.n_classes
        block, known_mask = encoder.build_block(numbers, tokens, n_classes)
        y = np.empty(1, np.int64)
        y[0] = class_index
        if not self.identifier_detector.try_add_row(block, y):
            return False
        w = self.weight_normalizer.normalize_unit_weights(1)
        pipeline.learn_block(self.trainer, block, known_mask, y, w, n_classes, False)
        return True


class TerritoryRowTrainer(RowTrainer):
    trainer: TerritoryTrainer


class LinearRowTrainer(RowTrainer):
    trainer: LinearTrainer


def create_row_predictor(schema: Schema, ensemble: Ensemble, trainer: Trainer | None) -> RowPredictor | None:
    """Return None if `ensemble` is not compiled."""
    if isinstance(ensemble, TerritoryPredictor):
        cache = trainer.prediction_cache if isinstance(trainer, TerritoryTrainer) else NO_CACHE
        return TerritoryRowPredictor(schema, ensemble, cache)
    return LinearRowPredictor(schema, ensemble) if isinstance(ensemble, LinearPredictor) else None


def create_row_trainer(pipeline: TrainingPipeline) -> RowTrainer | None:
    """Return None if the pipeline's trainer is not compiled."""
    if isinstance(pipeline.trainer, TerritoryTrainer):
        return TerritoryRowTrainer(pipeline)
    return LinearRowTrainer(pipeline) if isinstance(pipeline.trainer, LinearTrainer) else None
