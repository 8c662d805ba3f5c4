"""The learning step for one block, which both the batch path and the single-row path call."""

from typing import Any

from .._jit.dispatcher import kernel
from .._jit.struct import JitStruct
from ..delegation.base import Trainer, Votes
from ..explanations import ContextTracker
from ..numerics.arrays import Array
from ..schema.block import Block
from ..schema.column_presence import ColumnPresence
from ..schema.features import FeatureRegistry
from ..schema.schema import Schema, update_input_statistics
from ..schema.target_encoder import TargetEncoder


class TrainingPipeline(JitStruct):
    """References to the components that a training block updates. It has no learned state of its own."""

    features: FeatureRegistry
    target_encoder: TargetEncoder
    column_presence: ColumnPresence
    context_tracker: ContextTracker

    def __init__(self, schema: Schema, trainer: Trainer, context_tracker: ContextTracker) -> None:
        self.schema = schema
        self.trainer = trainer
        self.features = schema.features
        self.target_encoder = schema.target_encoder
        self.column_presence = schema.columns.presence
        self.context_tracker = context_tracker

    def run_step(self, block: Block, known_mask: Array, y: Array, w: Array, return_votes: bool) -> Votes | None:
        """Call `learn_block`, compiled if the trainer is a `JitStruct` and otherwise as plain Python."""
        learn_block = _LEARN_BLOCK if isinstance(self.trainer, JitStruct) else _LEARN_BLOCK.py_func
        n_classes = len(self.schema.label_encoder.classes)
        return learn_block(self, self.trainer, block, known_mask, y, w, n_classes, return_votes)

    @kernel
    def learn_block(
        self, trainer: Any, block: Block, known_mask: Array, y: Array, w: Array, n_classes: int, return_votes: bool
    ) -> Votes | None:
        """Update the input statistics, the ensemble and the context profiles from one block.

        Parameters
        ----------
        trainer
            `self.trainer`. It is an argument because its type depends on the mechanism.
        block, known_mask
            The rows with all features, and whether the model has seen each of their tokens.
        y, w
            Class indices and normalized sample weights, of shape (n_rows,).
        return_votes
            Whether to return the votes from before the update.
        """
        block = update_input_statistics(
            self.target_encoder, self.column_presence, self.features, block, known_mask, y, w, n_classes
        )
        votes = trainer.learn_block(block, y, w, self.features, n_classes, return_votes)
        tracker = self.context_tracker
        if trainer.drift_detected or tracker.current_profile.row_count + len(y) >= tracker.next_update_row_count:
            self.update_contexts(block, trainer.row_count)
        else:  # all that `update_contexts` would do, without the call into Python
            tracker.current_profile.add_block(block)
        return votes

    def update_contexts(self, block: Block, row_count: int) -> None:
        """Record the trainer's pending drifts, and `block`, which ends after `row_count` rows of the stream."""
        self.context_tracker.update_profiles(block, self.trainer.pending_drifts, row_count, self.schema)


_LEARN_BLOCK = vars(TrainingPipeline)["learn_block"]
