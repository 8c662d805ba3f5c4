"""The loop that all of the paper's mechanisms share: train the gurus, score every voter, resample the delegations."""

import numpy as np

from ...numerics.arrays import Array
from ...schema.block import Block
from ...schema.features import FeatureRegistry
from ...schema.label_encoder import LabelEncoder
from .. import graph
from ..base import Ensemble, Mechanism, Trainer, Votes
from ..voters import Voters
from . import metrics


class BatchMechanism(Mechanism):
    """A mechanism whose ensemble is a `BatchEnsemble`."""

    def create_trainer(self, ensemble: BatchEnsemble, label_encoder: LabelEncoder) -> Trainer:
        return BatchEnsembleTrainer(ensemble, label_encoder)


class BatchEnsemble(Ensemble):
    """An ensemble whose delegations hold for whole batches. No voter delegates unless a subclass selects gurus."""

    def __init__(self, voters: Voters, window: int = 50, metric: metrics.Metric = "accuracy") -> None:
        super().__init__(voters, window)
        self.metric = metric

    def select_students(self, probabilities: Array) -> None:
        """Set `student_delegations` from the score history and the last batch's `probabilities`.

        `probabilities` has shape (n_voters, n_rows, n_classes).
        """

    def select_experts(self, accuracy: Array, probabilities: Array) -> None:
        """Set `expert_delegations` from each voter's `accuracy` and `probabilities` on the last batch."""

    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        experts = graph.find_active_voters(self.expert_delegations)
        expert_weights = graph.compute_guru_weights(self.expert_delegations)[list(experts)].astype(float)
        inputs = self.voters.scaler.transform_block(block)
        expert_probabilities = self.voters.predict_probabilities(experts, inputs, n_classes)
        weighted_sums = np.einsum("v,vrc->rc", expert_weights, expert_probabilities)
        return np.asarray(weighted_sums / weighted_sums.sum(1, keepdims=True))

    def predict_votes(self, block: Block, n_classes: int) -> Votes:
        row_count = block.values.shape[1]
        voter_shares = graph.compute_guru_weights(self.expert_delegations) / len(self.voters)
        probabilities = self.predict_probabilities(block, n_classes)
        return Votes(probabilities, np.tile(voter_shares, (row_count, 1)), np.full(row_count, np.nan))


class BatchEnsembleTrainer(Trainer):
    """Trains a `BatchEnsemble`. It has no learned state of its own."""

    max_block_rows = 1024

    def __init__(self, ensemble: BatchEnsemble, label_encoder: LabelEncoder) -> None:
        super().__init__()
        self._ensemble = ensemble
        self._label_encoder = label_encoder

    @property
    def row_count(self) -> int:
        return self._ensemble.voters.row_count

    def learn_block(
        self, block: Block, y: Array, w: Array, features: FeatureRegistry, n_classes: int, return_votes: bool
    ) -> Votes | None:
        ensemble = self._ensemble
        voters = ensemble.voters
        votes = ensemble.predict_votes(block, n_classes) if return_votes else None
        students = graph.find_active_voters(ensemble.student_delegations)
        voters.register_block(block, len(features), n_classes)
        if voters.row_count >= voters.refit_schedule.next_refit_row:
            voters.refit_scaler(students, len(y))
        inputs = voters.scaler.transform_block(block)
        voters.train_students(students, inputs, y, w)
        scores, probabilities = self._score_voters(inputs, y, n_classes)
        ensemble.score_history.record_scores(scores)
        ensemble.select_students(probabilities)
        return votes

    def observe_block(self, block: Block, y: Array, n_classes: int) -> None:
        inputs = self._ensemble.voters.scaler.transform_block(block)
        self._ensemble.score_history.latest_scores, _ = self._score_voters(inputs, y, n_classes)

    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        return self._ensemble.predict_probabilities(block, n_classes)

    def _score_voters(self, inputs: Block, y: Array, n_classes: int) -> tuple[Array, Array]:
        """Select the experts, and return each voter's score by the ensemble's metric, and its probabilities."""
        ensemble = self._ensemble
        labels = self._label_encoder.classes
        probabilities = ensemble.voters.predict_probabilities(range(len(ensemble.voters)), inputs, n_classes)
        predicted = probabilities.argmax(2)
        accuracy = metrics.compute_voter_scores("accuracy", y, predicted, labels)
        ensemble.select_experts(accuracy, probabilities)
        if ensemble.metric == "accuracy":
            return accuracy, probabilities
        return metrics.compute_voter_scores(ensemble.metric, y, predicted, labels), probabilities
