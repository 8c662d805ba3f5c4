"""The ensemble of `preset="fast"`: each voter is one Bayesian additive model, and the student predicts every row."""

import copy
from typing import Any

import numpy as np

from .._jit.dispatcher import borrow_argument, kernel
from .._jit.struct import JitStruct
from ..learners.base import LearnerInputs
from ..learners.linear import STANDALONE_SETTINGS, BayesianLinear
from ..numerics.arrays import Array, create_index_range, find_nonzero_indices, softmax
from ..preprocessing.fixed_scale import FixedScaleTransformer
from ..preprocessing.scaler import SCALER_WARMUP_COUNT
from ..schema.block import Block
from ..schema.features import FeatureRegistry
from ..schema.label_encoder import LabelEncoder
from .base import Ensemble, Mechanism, Votes
from .drift.cusum import compute_error_mask
from .drift.student_selection import StudentChange
from .drift.trainer import NO_DRIFT, SingleStudentTrainer
from .score_history import SCORE_WINDOW
from .voters import Voters


class LinearExperts(Mechanism):
    """The drift handling of `Territories`, without its mixture, nets and stacked learners."""

    title = "Fast preset"

    def create_ensemble(self, voters: Voters) -> LinearPredictor:
        return LinearPredictor(voters)

    def create_trainer(self, ensemble: LinearPredictor, label_encoder: LabelEncoder) -> LinearTrainer:
        return LinearTrainer(ensemble)


class LinearPredictor(Ensemble, JitStruct):
    """One model per voter. Every voter delegates to the student, both to learn and to predict.

    Attributes
    ----------
    voters
        Holds the scaler and the class counts. Its nets are unused and have no weights.
    feature_roles
        Each feature's role, of shape (n_features,).
    """

    voters: Voters
    models: tuple[BayesianLinear, ...]
    fixed_scale_features: FixedScaleTransformer
    student = 0
    feature_roles = np.zeros(0, np.int8)

    def __init__(self, voters: Voters) -> None:
        super().__init__(voters, SCORE_WINDOW)
        self.models = tuple(BayesianLinear(STANDALONE_SETTINGS) for _ in range(len(voters)))
        self.fixed_scale_features = FixedScaleTransformer()
        self.delegate_to(0)

    @property
    def learned_row_counts(self) -> Array:
        return np.asarray(self.voters.class_counts.sum(1))

    def delegate_to(self, student: int) -> None:
        self.student = student
        self.student_delegations[:] = student
        self.expert_delegations[:] = student

    def get_learner_weights(self) -> dict[str, float]:
        return {"linear": 1.0}

    @kernel
    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        return _convert_to_probabilities(self.compute_logits(self.student, self.build_inputs(block), n_classes))

    def predict_votes(self, block: Block, n_classes: int) -> Votes:
        return self.build_votes(self.predict_probabilities(block, n_classes))

    @kernel
    def build_votes(self, probabilities: Array) -> Votes:
        """Add the voters' shares to the student's `probabilities`. Without a mixture, no row is novel."""
        voter_shares = np.zeros((len(probabilities), len(self.voters.class_counts)))
        voter_shares[:, self.student] = 1
        return Votes(probabilities, voter_shares, np.zeros(len(probabilities)))

    @kernel
    def build_inputs(self, block: Block) -> LearnerInputs:
        scaled = self.voters.scaler.transform_fixed_scale(borrow_argument(block))
        with_contrasts = self.fixed_scale_features.transform_block(scaled, len(self.feature_roles))
        return LearnerInputs(with_contrasts, self.feature_roles, np.empty((block.values.shape[1], 0), np.float32))

    @kernel
    def compute_logits(self, voter: int, inputs: LearnerInputs, n_classes: int) -> Array:
        scores = np.zeros((1, len(inputs.points), n_classes), np.float32)
        self.models[voter].compute_scores(inputs, scores)
        return scores[0]

    def _get_frozen_replacements(self) -> dict[int, Any]:
        return {id(model): BayesianLinear() for voter, model in enumerate(self.models) if voter != self.student}


class LinearTrainer(SingleStudentTrainer):
    """Trains a `LinearPredictor`."""

    predictor: LinearPredictor
    _features_version = -1
    _saved_attributes = SingleStudentTrainer._saved_attributes

    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        return self.predictor.predict_probabilities(block, n_classes)

    @kernel
    def learn_block(
        self, block: Block, y: Array, w: Array, features: FeatureRegistry, n_classes: int, return_votes: bool
    ) -> Votes | None:
        block = borrow_argument(block)
        predictor = self.predictor
        votes = predictor.build_votes(predictor.predict_probabilities(block, n_classes)) if return_votes else None
        self._update_preprocessing(block, features, n_classes)
        inputs = predictor.build_inputs(block)

        drift_row = self._test_student(inputs, y)
        self.drift_detected = drift_row != NO_DRIFT
        if self.drift_detected:
            self._train_student(inputs, y, w, 0, drift_row)
            self._begin_context(self.row_count - len(y) + drift_row)
        else:
            sample_size = self.validation_sampler.allocate_sample(len(y))
            if sample_size:
                self._score_voters(inputs.select_rows(create_index_range(0, sample_size)), y[:sample_size])
        self._train_student(inputs, y, w, max(drift_row, 0), len(y))
        return votes

    def observe_block(self, block: Block, y: Array, n_classes: int) -> None:
        inputs = self.predictor.build_inputs(block)
        self._score_voters(inputs, y)
        if self._test_student(inputs, y) != NO_DRIFT:
            self._recall_voter()

    @kernel
    def _update_preprocessing(self, block: Block, features: FeatureRegistry, n_classes: int) -> None:
        predictor = self.predictor
        voters = predictor.voters
        voters.register_block(block, len(features.roles), n_classes)
        if features.version != self._features_version:
            self._sync_features(features)
        if voters.row_count >= voters.refit_schedule.next_refit_row:
            self._refit_scaler(block.values.shape[1])
        if predictor.fixed_scale_features.is_fitting and voters.row_count > SCALER_WARMUP_COUNT:
            scaled = voters.scaler.transform_fixed_scale(block)
            predictor.fixed_scale_features.fit_contrasts(scaled, predictor.feature_roles)

    def _sync_features(self, features: FeatureRegistry) -> None:
        self.predictor.feature_roles = features.roles
        self._features_version = features.version

    def _refit_scaler(self, block_row_count: int) -> None:
        voters = self.predictor.voters
        voters.refit_scaler(range(len(voters)), block_row_count)

    @kernel
    def _test_student(self, inputs: LearnerInputs, y: Array) -> int:
        """Return the result of `_detect_drift` for the student's errors."""
        predictor = self.predictor
        logits = predictor.compute_logits(predictor.student, inputs, predictor.voters.n_classes)
        log_priors = np.empty(logits.shape[1], np.float32)
        for c, count in enumerate(predictor.voters.class_counts[predictor.student]):
            log_priors[c] = np.log(np.float32(count + 0.5))
            for row in range(len(y)):
                logits[row, c] -= log_priors[c]
        error_mask = compute_error_mask(logits, log_priors, y)
        return self._detect_drift(inputs, error_mask, logits, inputs.points, y, len(log_priors))

    @kernel
    def _train_student(self, inputs: LearnerInputs, y: Array, w: Array, start: int, stop: int) -> None:
        """Train the student on the rows from `start` up to `stop`."""
        if start == stop:
            return
        predictor = self.predictor
        voters = predictor.voters
        selected_inputs = inputs if stop - start == len(y) else inputs.select_rows(create_index_range(start, stop))
        predictor.models[predictor.student].learn_block(selected_inputs, y[start:stop], w[start:stop], voters.n_classes)
        for class_index in y[start:stop]:
            voters.class_counts[predictor.student, class_index] += 1

    @kernel
    def _accumulate_errors(self, error_counts: Array, inputs: LearnerInputs, y: Array) -> None:
        predictor = self.predictor
        n_classes = predictor.voters.n_classes
        no_offsets = np.zeros(n_classes, np.float32)
        for voter in range(len(error_counts)):
            if predictor.models[voter].used_weight_count:
                error_mask = compute_error_mask(predictor.compute_logits(voter, inputs, n_classes), no_offsets, y)
                error_counts[voter] += len(find_nonzero_indices(error_mask))
            else:
                error_counts[voter] += len(y)

    def _activate_student(self, change: StudentChange) -> None:
        predictor = self.predictor
        model = predictor.models[change.voter]
        if change.voter != change.source_voter:
            model.set_state(copy.deepcopy(predictor.models[change.source_voter].get_state()))
            predictor.voters.class_counts[change.voter] = 0
        if change.kind == "new":
            model.begin_context()
        predictor.delegate_to(change.voter)


@kernel
def _convert_to_probabilities(logits: Array) -> Array:
    """Return the softmax of each row, in float64."""
    probabilities = np.empty(logits.shape)
    for row in range(len(logits)):
        for c in range(logits.shape[1]):
            probabilities[row, c] = logits[row, c]
        softmax(probabilities[row])
    return probabilities
