"""The learned state of a `LiquidClassifier`, and the flow of batches through it."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..delegation.base import Ensemble, Trainer, Votes
from ..delegation.drift.trainer import SingleStudentTrainer
from ..explanations import ContextTracker
from ..numerics.arrays import Array
from ..numerics.interrupts import handle_pending_signals
from ..numerics.locking import ModelLock
from ..numerics.parallel import MIN_PARALLEL_VALUES, map_on_two_threads
from ..schema.batch import Batch
from ..schema.column_presence import Missingness
from ..schema.schema import PREDICTION_CHUNK_ROWS, Schema
from ..state import Stateful
from .drift_log import DriftLog
from .row_order import find_clock_features, find_interleaved_order
from .single_row import RowTrainer, create_row_predictor, create_row_trainer
from .training_pipeline import TrainingPipeline

CHUNKS_PER_SIGNAL_CHECK = 32
"""A long prediction can be interrupted after this many chunks of `PREDICTION_CHUNK_ROWS` rows."""


class OnlineModel(Stateful):
    """Owns the schema, the ensemble with its trainer, the context profiles and the drift log.

    It does not validate parameters, and its caller holds the model's lock. A method that modifies it takes that lock,
    and marks each block as one update.

    Attributes
    ----------
    trainer
        None in a frozen model.
    row_predictor
        The fast path for one dict, if the mechanism has one.
    """

    _saved_attributes = ("schema", "ensemble", "trainer", "context_tracker", "drift_log")

    def __init__(
        self,
        schema: Schema,
        ensemble: Ensemble,
        trainer: Trainer | None,
        context_tracker: ContextTracker,
        drift_log: DriftLog,
    ) -> None:
        self.schema = schema
        self.ensemble = ensemble
        self.trainer = trainer
        self.context_tracker = context_tracker
        self.drift_log = drift_log
        self.row_predictor = create_row_predictor(schema, ensemble, trainer)
        self._row_trainer: RowTrainer | None = None
        if trainer is not None:
            self._pipeline = TrainingPipeline(schema, trainer, context_tracker)
            self._row_trainer = create_row_trainer(self._pipeline)

    @property
    def n_classes(self) -> int:
        return len(self.schema.label_encoder.classes)

    def create_frozen_copy(self) -> OnlineModel:
        """Return an independent copy without a trainer."""
        context_tracker = copy.deepcopy(self.context_tracker)
        ensemble = self.ensemble.create_frozen_copy()
        return OnlineModel(self.schema.copy(), ensemble, None, context_tracker, copy.copy(self.drift_log))

    def require_trainer(self) -> Trainer:
        if self.trainer is None:
            raise TypeError("a frozen model only predicts; call this method on the model that it was copied from")
        return self.trainer

    # Learning

    def try_learn_row(self, x: Any, y: Any, lock: ModelLock) -> bool:
        """Learn one dict through the fast path. If it needs the batch path, change nothing and return False."""
        row_trainer = self._row_trainer
        if row_trainer is None or self.row_predictor is None:
            return False
        class_index = self.schema.label_encoder.find_final_index(y)
        if class_index is None:
            return False
        row = self.row_predictor.encode_row(x)
        if row is None:
            return False
        lock.begin_update()
        is_learned = row_trainer.learn_row(*row, class_index, self.schema.limits.categories)
        if is_learned:
            self.drift_log.drift_detected = False
            self._log_drifts(row_trainer.trainer)
        lock.end_update()
        return is_learned

    def learn_batch(
        self, batch: Batch, y: Array, w: Array, lock: ModelLock, missingness: list[Missingness] | None = None
    ) -> list[Votes]:
        """Learn class indices `y` with normalized weights `w`.

        If `missingness` is a list, append each block's missing values to it, and return each block's votes from before
        it was learned. `Territories` interleaves the classes of a batch that is sorted by label. The votes are then
        one block in the given row order.
        """
        order = find_interleaved_order(y) if isinstance(self.trainer, SingleStudentTrainer) else None
        if order is None:
            return self._learn_blocks(batch, y, w, lock, missingness)
        # A permuted clock would not be detected, and would predict the label. The learners never receive a clock.
        clock_features = find_clock_features(batch, self.schema.features.trends)
        interleaved_batch = batch.permute_rows(order, clock_features)
        block_votes = self._learn_blocks(interleaved_batch, y[order], w[order], lock, missingness)
        return [_restore_row_order(block_votes, order)] if block_votes else []

    def _learn_blocks(
        self, batch: Batch, y: Array, w: Array, lock: ModelLock, missingness: list[Missingness] | None
    ) -> list[Votes]:
        trainer = self.require_trainer()
        block_votes = []
        self.drift_log.drift_detected = False
        for rows in batch.get_block_slices(trainer.max_block_rows):
            lock.begin_update()
            block, known_mask = self.schema.build_unmasked_block(batch, rows, missingness)
            if votes := self._pipeline.run_step(block, known_mask, y[rows], w[rows], missingness is not None):
                block_votes.append(votes)
            self._finish_block(trainer, lock)
        return block_votes

    def observe_batch(self, batch: Batch, y: Array, lock: ModelLock) -> None:
        """Score the voters on class indices `y`, in which -1 is an unknown class, without training."""
        trainer = self.require_trainer()
        self.drift_log.drift_detected = False
        if not trainer.row_count:
            return
        for rows in batch.get_block_slices(trainer.max_block_rows):
            block = self.schema.build_block(batch, rows)
            lock.begin_update()
            trainer.observe_block(block, y[rows], self.n_classes)
            if trainer.pending_drifts:
                self._pipeline.update_contexts(block.select_rows(np.arange(0)), trainer.row_count)
            self._finish_block(trainer, lock)

    def _finish_block(self, trainer: Trainer, lock: ModelLock) -> None:
        """Complete the update for one block, then run the handlers of any pending signals."""
        self._log_drifts(trainer)
        lock.end_update()
        handle_pending_signals()

    def _log_drifts(self, trainer: Trainer) -> None:
        if trainer.pending_drifts:
            self.drift_log.add_drifts(trainer.pending_drifts)
            trainer.pending_drifts.clear()

    # Predicting

    def predict_probabilities(self, batch: Batch, allow_threads: bool) -> Array:
        """Return probabilities of shape (n_rows, n_classes), for at least one row and one class."""
        n_classes = self.n_classes
        row_count = len(batch)

        def predict_chunk(rows: slice) -> Array:
            # A batch of one chunk may be learned next, so it goes through the trainer, which caches the result.
            source = self.trainer if self.trainer and rows.stop - rows.start == row_count else self.ensemble
            return source.predict_probabilities(self.schema.build_block(batch, rows), n_classes)

        chunks = _map_chunks(predict_chunk, batch, allow_threads)
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def predict_votes(self, batch: Batch, allow_threads: bool) -> tuple[list[Votes], list[Missingness]]:
        """Return the votes and the missing values of each chunk. Both lists are empty if no class is known."""

        def predict_chunk(rows: slice) -> tuple[Votes, Missingness]:
            missingness: list[Missingness] = []
            votes = self.ensemble.predict_votes(self.schema.build_block(batch, rows, missingness), self.n_classes)
            # A missing value is imputed as the mean, which is never novel, so the missing fraction is a lower bound.
            novelty = np.maximum(votes.novelty, missingness[0].missing_fractions)
            return votes._replace(novelty=novelty), missingness[0]

        results = _map_chunks(predict_chunk, batch, allow_threads) if self.n_classes else []
        return [votes for votes, _ in results], [missingness for _, missingness in results]


def _restore_row_order(block_votes: list[Votes], order: Array) -> Votes:
    """Concatenate the votes for the rows at `order`, and sort them by row index."""
    inverse_order = order.argsort()
    return Votes(*(np.concatenate(arrays)[inverse_order] for arrays in zip(*block_votes, strict=True)))


def _map_chunks[Result](predict_chunk: Callable[[slice], Result], batch: Batch, allow_threads: bool) -> list[Result]:
    """Call `predict_chunk` on consecutive slices of the batch's rows, on two threads if the batch is large."""
    is_parallel = allow_threads and batch.values.size >= MIN_PARALLEL_VALUES
    chunk_rows = min(PREDICTION_CHUNK_ROWS, (len(batch) + 1) // 2) if is_parallel else PREDICTION_CHUNK_ROWS
    results: list[Result] = []
    for chunks in itertools.batched(batch.get_block_slices(chunk_rows), CHUNKS_PER_SIGNAL_CHECK, strict=False):
        if results:
            handle_pending_signals()
        results += map_on_two_threads(predict_chunk, chunks) if is_parallel else map(predict_chunk, chunks)
    return results
