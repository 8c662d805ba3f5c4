"""Prediction for `Territories`: the mixture assigns each row to a voter, and stacking refines the probabilities."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ..._jit.dispatcher import borrow_argument, kernel
from ..._jit.struct import JitStruct
from ...learners.base import LearnerInputs, gather_rows
from ...learners.mixture.gaussian_mixture import GaussianMixture
from ...learners.mixture.pca import StreamingPCA
from ...numerics.arrays import Array, find_argmax, find_nonzero_indices
from ...preprocessing.fixed_scale import FixedScaleTransformer
from ...schema.block import Block
from ..base import Ensemble, Votes
from ..score_history import SCORE_WINDOW
from ..voters import Voters
from .class_priors import ClassPriors
from .early_exit import EarlyExit
from .novelty import NoveltyScorer
from .posterior import VOTER_STATE_DTYPE, MixturePosterior, allocate_posterior, fill_posterior
from .prediction_cache import NO_CACHE, PredictionCache
from .stacked_learners import (
    ACTIVE_LEARNERS,
    BASE_RATES_SOURCE,
    FULL_MIXTURE_SOURCE,
    MIXTURE_SOURCE,
    NET_SOURCE,
    ORDER_INVARIANT_LEARNERS,
    RECENT_PRIORS_SOURCE,
    StackedLearners,
)
from .stacking import redistribute_probabilities

INITIAL_INVERSE_TEMPERATURE = 0.5
INITIAL_MEAN_SQUARED_GRADIENT = 0.3
MIN_RELATIVE_LOGIT = -15.0
"""The lower bound of a net's logits, relative to the largest in the row."""
INACTIVE_VOTER_WEIGHT = 0.25
"""An inactive voter's source weights are stale, so it gets this weight against the cross-context stack."""


class TransformedBlock(NamedTuple):
    """A block after scaling.

    Attributes
    ----------
    net_inputs
        Scaled within a context: level shifts are removed.
    pca_inputs
        Scaled across contexts, without the features that the mixture excludes.
    projections
        `pca_inputs` in the principal directions, of shape (n_rows, n_directions).
    """

    net_inputs: Block
    pca_inputs: Block
    projections: Array


class TerritoryPredictor(Ensemble, JitStruct):
    """The ensemble of `Territories`. Its methods do not modify it; `TerritoryTrainer` does.

    A source is one score per row and class that stacking can weight: the mixture, the net, the class priors, and each
    score channel of each learner.

    Attributes
    ----------
    voter_states
        One record per voter.
    student
        The index of the voter that trains.
    source_weights
        Shape (n_voters, n_sources). An inactive voter has weight 0 for the learners that are not order-invariant.
    feature_roles
        Each feature's role, of shape (n_features,).
    """

    voters: Voters
    pca: StreamingPCA
    mixture: GaussianMixture
    fixed_scale_features: FixedScaleTransformer
    stacked_learners: StackedLearners
    class_priors: ClassPriors
    early_exit: EarlyExit
    novelty_scorer: NoveltyScorer
    voter_states: Array = np.zeros(0, VOTER_STATE_DTYPE)
    student = 0
    source_weights = np.zeros((0, 0))
    feature_roles = np.zeros(0, np.int8)

    def __init__(self, voters: Voters, learner_names: Collection[str]) -> None:
        super().__init__(voters, SCORE_WINDOW)
        self.pca = StreamingPCA()
        self.mixture = GaussianMixture()
        self.fixed_scale_features = FixedScaleTransformer()
        self.stacked_learners = StackedLearners(learner_names)
        self.class_priors = ClassPriors(len(voters))
        self.early_exit = EarlyExit()
        self.novelty_scorer = NoveltyScorer()
        self.voter_states = np.zeros(len(voters), VOTER_STATE_DTYPE)
        self.voter_states["inverse_temperature"] = INITIAL_INVERSE_TEMPERATURE
        self.voter_states["mean_squared_gradient"] = INITIAL_MEAN_SQUARED_GRADIENT
        self.source_weights = np.tile(self.stacked_learners.within_context_stack.weights, (len(voters), 1))

    def set_state(self, state: dict[str, Any]) -> None:
        """Load `state`, matching sources by name. A source that it lacks gets weight 0."""
        for name in self._saved_attributes:
            if name not in ("stacked_learners", "source_weights"):
                setattr(self, name, self._restore_value(getattr(self, name), state[name]))
        self.stacked_learners.restore_state(state["stacked_learners"], self.pca.direction_count)
        saved_sources = self.stacked_learners.find_sources(state["stacked_learners"]["sources"])
        self.source_weights[:] = 0
        self.source_weights[:, saved_sources] = state["source_weights"]

    @property
    def learned_row_counts(self) -> Array:
        return np.asarray(self.voter_states["row_count"])

    def get_learner_weights(self) -> dict[str, float]:
        return self.stacked_learners.get_learner_weights()

    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        return self.predict_and_cache(block, n_classes, NO_CACHE)

    def predict_votes(self, block: Block, n_classes: int) -> Votes:
        return self._compute_votes(block, n_classes, NO_CACHE)

    @kernel
    def predict_and_cache(self, block: Block, n_classes: int, cache: PredictionCache) -> Array:
        """Return the probabilities, and store the intermediate results in `cache` if it is writable."""
        block = borrow_argument(block)
        transformed = self.transform_block(block)
        posterior = self.compute_posterior(transformed.projections, n_classes)
        return self._refine_probabilities(block, transformed, posterior, cache)

    @kernel
    def _compute_votes(self, block: Block, n_classes: int, cache: PredictionCache) -> Votes:
        transformed = self.transform_block(block)
        posterior = self.compute_posterior(transformed.projections, n_classes)
        residuals = self.pca.compute_residuals(transformed.pca_inputs, transformed.projections)
        novelty = self.novelty_scorer.compute_scores(self.mixture, posterior, residuals)
        probabilities = self._refine_probabilities(block, transformed, posterior, cache)
        return Votes(probabilities, posterior.voter_responsibilities, novelty)

    @kernel
    def transform_block(self, block: Block) -> TransformedBlock:
        scaler = self.voters.scaler
        net_inputs = scaler.transform_without_offsets(block)
        scaled = scaler.transform_block(block) if len(scaler.level_shifts.levels) else net_inputs
        pca_inputs = self.pca.drop_excluded_features(scaled)
        return TransformedBlock(net_inputs, pca_inputs, self.pca.project_block(pca_inputs))

    @kernel
    def compute_posterior(self, projections: Array, n_classes: int) -> MixturePosterior:
        posterior = allocate_posterior(len(projections), n_classes, len(self.voter_states))
        fill_posterior(self.mixture, self.voter_states, self.student, projections, posterior)
        return posterior

    @kernel
    def build_learner_inputs(self, block: Block, projections: Array) -> LearnerInputs:
        scaled = self.voters.scaler.transform_fixed_scale(block)
        with_contrasts = self.fixed_scale_features.transform_block(scaled, len(self.feature_roles))
        return LearnerInputs(with_contrasts, self.feature_roles, projections)

    @kernel
    def _refine_probabilities(
        self, block: Block, transformed: TransformedBlock, posterior: MixturePosterior, cache: PredictionCache
    ) -> Array:
        """Return the posterior's probabilities, with stacking applied to the rows where the mixture is uncertain."""
        block = borrow_argument(block)
        transformed = borrow_argument(transformed)
        posterior = borrow_argument(posterior)
        learners = self.stacked_learners
        uncertain_mask = self.early_exit.get_uncertain_mask(posterior.probabilities, learners.prefers_discriminant)
        rows = find_nonzero_indices(uncertain_mask)
        n_sources = self.source_weights.shape[1] if len(rows) else 0
        scores = np.zeros((n_sources, *posterior.probabilities.shape), np.float32)

        # Only the student has weights for the learners that are not order-invariant.
        selection = ORDER_INVARIANT_LEARNERS
        for row in rows:
            if posterior.expert_indices[row] == self.student:
                selection = ACTIVE_LEARNERS
        if len(rows):
            inputs = self.build_learner_inputs(block.select_rows(rows), gather_rows(transformed.projections, rows))
            learners.fill_scores(inputs, rows, selection, scores)
            self.fill_voter_scores(transformed.net_inputs, posterior, rows, np.zeros((0, 0), np.float32), scores)
        cache.store_prediction(block, posterior, scores if selection == ACTIVE_LEARNERS else scores[:0], uncertain_mask)
        return self.blend_scores(scores, posterior, rows)

    @kernel
    def fill_voter_scores(
        self, inputs: Block, posterior: MixturePosterior, rows: Array, student_logits: Array, scores: Array
    ) -> None:
        """Write the scores of the mixture, and of the net and the class priors of each row's expert.

        Parameters
        ----------
        rows
            The indices of the rows to score.
        student_logits
            The student's logits for all rows of the block, if they have been computed, and otherwise empty.
        scores
            The output, of shape (n_sources, n_rows, n_classes).
        """
        priors = self.class_priors
        expert_rows = np.empty(len(rows), np.int64)
        log_counts = np.empty(scores.shape[2], np.float32)
        for row in rows:
            for c in range(scores.shape[2]):
                scores[FULL_MIXTURE_SOURCE, row, c] = np.log(np.float32(posterior.probabilities[row, c]))
        for voter in range(len(self.voter_states)):
            row_count = 0
            for row in rows:
                if posterior.expert_indices[row] == voter:
                    expert_rows[row_count] = row
                    row_count += 1
            if not row_count:
                continue
            has_logits = voter == self.student and len(student_logits) > 0
            if has_logits:
                logits = student_logits
            else:
                logits = self.voters.nets[voter].compute_logits(inputs.select_rows(expert_rows[:row_count]))
            classes = find_nonzero_indices(priors.active_classes[voter])
            for c in classes:
                log_counts[c] = np.log(priors.class_counts[voter, c] + 0.5)
            for i, row in enumerate(expert_rows[:row_count]):
                logit_row = row if has_logits else i
                max_logit = np.float32(-np.inf)
                for c in classes:
                    max_logit = max(max_logit, logits[logit_row, c])
                for c in classes:
                    scores[MIXTURE_SOURCE, row, c] = np.log(np.float32(posterior.adjustable_mass[row, c]))
                    scores[NET_SOURCE, row, c] = max(logits[logit_row, c] - max_logit, MIN_RELATIVE_LOGIT)
                    scores[RECENT_PRIORS_SOURCE, row, c] = priors.recent_log_priors[voter, c]
                    scores[BASE_RATES_SOURCE, row, c] = log_counts[c]

    @kernel
    def blend_scores(self, scores: Array, posterior: MixturePosterior, rows: Array) -> Array:
        """Return the mixture's probabilities, with those of `rows` redistributed by the two stacks.

        The cross-context stack acts first, over all classes. Then the row's expert redistributes its own share of the
        probability mass among its own classes.
        """
        learners = self.stacked_learners
        has_cross_context_learner = learners.has_cross_context_learner
        cross_context_weights = learners.cross_context_stack.weights
        seen_classes = find_nonzero_indices(learners.seen_classes)
        mixture = posterior.probabilities
        probabilities = mixture.copy()
        mass = np.empty(mixture.shape[1])
        expert = self.student
        classes = find_nonzero_indices(self.class_priors.active_classes[expert])
        for row in rows:
            expert_weight = 1.0
            if has_cross_context_learner:
                if posterior.expert_indices[row] != self.student:
                    expert_weight = INACTIVE_VOTER_WEIGHT
                if self.voter_states[find_argmax(posterior.voter_responsibilities[row])].has_shared_learners:
                    redistribute_probabilities(
                        scores, row, cross_context_weights, seen_classes, mixture[row], probabilities[row]
                    )
            if posterior.expert_indices[row] < 0:
                continue
            if posterior.expert_indices[row] != expert:
                expert = posterior.expert_indices[row]
                classes = find_nonzero_indices(self.class_priors.active_classes[expert])
            for c in classes:
                mass[c] = posterior.adjustable_mass[row, c] * (probabilities[row, c] / mixture[row, c]) * expert_weight
            redistribute_probabilities(scores, row, self.source_weights[expert], classes, mass, probabilities[row])
        return probabilities

    def _get_frozen_replacements(self) -> dict[int, Any]:
        replacements = {id(learner): learner.create_frozen_copy() for learner in self.stacked_learners.learners}
        return replacements | {
            id(self.mixture): self.mixture.create_frozen_copy(),
            id(self.pca.sketch): self.pca.sketch[:0].copy(),
        }
