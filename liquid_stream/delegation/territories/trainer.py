"""The training step of `Territories`."""

import numpy as np

from ..._jit.dispatcher import borrow_argument, kernel
from ...learners.base import LearnerInputs
from ...learners.mixture.noise_filter import NoiseFeatureFilter
from ...learners.mixture.pca import MAX_DIRECTIONS, SKETCH_ROWS
from ...numerics.arrays import Array, create_index_range, find_nonzero_indices
from ...numerics.parallel import limit_blas_threads
from ...preprocessing.scaler import SCALER_WARMUP_COUNT
from ...schema.block import Block
from ...schema.features import FeatureRegistry
from .. import graph
from ..base import Votes
from ..drift.cusum import compute_error_mask
from ..drift.student_selection import StudentChange
from ..drift.trainer import NO_DRIFT, SingleStudentTrainer
from .class_conflicts import ClassConflicts
from .context_switching import (
    REFIT_DELAY_ROWS,
    coarsen_contradicted_voters,
    deactivate_student,
    prepare_student,
    update_delegations,
)
from .label_shift import LabelShiftTracker
from .posterior import RECENT_MASS_GAIN, MixturePosterior, fill_posterior, update_inverse_temperature
from .prediction_cache import CACHE_DISABLED, PredictionCache
from .predictor import TerritoryPredictor, TransformedBlock
from .stacked_learners import ACTIVE_LEARNERS, INACTIVE_LEARNERS, REVIEW_INTERVAL_ROWS
from .student_schedule import StudentSchedule

VISIT_TOLERANCE = 2.0
"""The number of standard errors by which a component's recent count may fall below its expectation by chance."""
CLASS_WARMUP_ROWS = 16
"""The cross-context stack predicts classes that have been learned, so it ignores this many first rows of each class."""


class TerritoryTrainer(SingleStudentTrainer):
    """Trains a `TerritoryPredictor`, and holds the state that only training needs."""

    predictor: TerritoryPredictor
    prediction_cache: PredictionCache
    class_conflicts: ClassConflicts
    feature_relevance: NoiseFeatureFilter
    label_shift: LabelShiftTracker
    student_schedule: StudentSchedule
    _features_version = -1
    _saved_attributes = (
        *SingleStudentTrainer._saved_attributes,
        "class_conflicts",
        "feature_relevance",
        "label_shift",
        "student_schedule",
    )

    def __init__(self, predictor: TerritoryPredictor) -> None:
        super().__init__(predictor)
        self.prediction_cache = PredictionCache()
        self.class_conflicts = ClassConflicts(len(predictor.voters))
        self.feature_relevance = NoiseFeatureFilter()
        self.label_shift = LabelShiftTracker()
        self.student_schedule = StudentSchedule()
        self._update_delegations()

    def predict_probabilities(self, block: Block, n_classes: int) -> Array:
        return self.predictor.predict_and_cache(block, n_classes, self.prediction_cache)

    @kernel
    def learn_block(
        self, block: Block, y: Array, w: Array, features: FeatureRegistry, n_classes: int, return_votes: bool
    ) -> Votes | None:
        block = borrow_argument(block)
        predictor = self.predictor
        cache = self.prediction_cache
        if n_classes > predictor.voters.n_classes:
            self._add_classes(n_classes)

        # 1. Predict the rows from all active sources, reusing the cached results of a preceding prediction.
        transformed = predictor.transform_block(block)
        net_inputs, _, projections = transformed
        voter_states = predictor.voter_states
        if not cache.lookup_or_reset(block, predictor.source_weights.shape[1], n_classes, len(voter_states)):
            fill_posterior(predictor.mixture, voter_states, predictor.student, projections, cache.get_posterior())
        posterior = cache.get_posterior()
        learner_inputs = predictor.build_learner_inputs(block, projections)
        logits = predictor.voters.nets[predictor.student].compute_logits(net_inputs)
        unscored_rows = find_nonzero_indices(cache.unscored_mask)
        if len(unscored_rows):
            predictor.stacked_learners.fill_scores(learner_inputs, unscored_rows, ACTIVE_LEARNERS, cache.scores)
            predictor.fill_voter_scores(net_inputs, posterior, unscored_rows, logits, cache.scores)
        blended = predictor.blend_scores(cache.scores, posterior, create_index_range(0, len(y)))
        votes = self._build_votes(posterior, blended) if return_votes else None

        # 2. Test for drift. Without one, the errors show how much weight each source deserves.
        drift_row = self._test_student(transformed, logits, posterior, y)
        self.drift_detected = drift_row != NO_DRIFT
        sample_size = len(y)
        if not self.drift_detected:
            sample_size = self.validation_sampler.allocate_sample(len(y))
            if sample_size:
                self._score_validation_sample(transformed, learner_inputs, posterior, y[:sample_size])
            self._update_source_weights(cache.scores, posterior, blended, y, w)

        # 3. Update the scaler and the principal directions.
        if self._update_preprocessing(block, net_inputs, y, features, n_classes):
            transformed = predictor.transform_block(block)
            learner_inputs = predictor.build_learner_inputs(block, transformed.projections)
        if predictor.voters.refit_schedule.next_refit_row - predictor.voters.row_count <= SKETCH_ROWS:
            predictor.pca.update_sketch(transformed.pca_inputs, transformed.projections)

        # 4. Train the student and the shared learners.
        self._train_voters(transformed, sample_size, y, w, drift_row)
        self._train_learners(learner_inputs, sample_size, y, w, n_classes)

        # 5. Inactive voters that the sample's labels contradict delegate to the student.
        if sample_size:
            start = max(drift_row, 0)
            stop = start + sample_size
            self._update_class_conflicts(transformed.projections[start:stop], y[start:stop], True)
        return votes

    def observe_block(self, block: Block, y: Array, n_classes: int) -> None:
        predictor = self.predictor
        self.prediction_cache.digest = CACHE_DISABLED
        transformed = predictor.transform_block(block)
        net_inputs, _, projections = transformed
        self._score_voters(net_inputs, y)
        posterior = predictor.compute_posterior(projections, n_classes)
        logits = predictor.voters.nets[predictor.student].compute_logits(net_inputs)
        drift_row = self._test_student(transformed, logits, posterior, y)
        start = drift_row if drift_row != NO_DRIFT and self._recall_voter() else 0
        self._update_class_conflicts(projections[start:], y[start:], False)

    def _add_classes(self, n_classes: int) -> None:
        voters = self.predictor.voters
        self.predictor.class_priors.resize_classes(n_classes)
        self.class_conflicts.resize_classes(n_classes)
        self.label_shift.resize_classes(n_classes)
        self.student_schedule.begin_trial()
        voters.refit_schedule.shorten_interval(voters.row_count, REFIT_DELAY_ROWS)

    @kernel
    def _build_votes(self, posterior: MixturePosterior, blended: Array) -> Votes:
        """Return what a prediction would have: the mixture's probabilities where it exits early, else `blended`."""
        predictor = self.predictor
        disables_early_exit = predictor.stacked_learners.prefers_discriminant
        uncertain_mask = predictor.early_exit.get_uncertain_mask(posterior.probabilities, disables_early_exit)
        probabilities = blended.copy()
        novelty = np.empty(len(blended))
        for row, is_uncertain in enumerate(uncertain_mask):
            novelty[row] = np.nan
            if not is_uncertain:
                for c in range(blended.shape[1]):
                    probabilities[row, c] = posterior.probabilities[row, c]
        return Votes(probabilities, posterior.voter_responsibilities.copy(), novelty)

    # Source weights

    @kernel
    def _update_source_weights(
        self, scores: Array, posterior: MixturePosterior, blended: Array, y: Array, w: Array
    ) -> None:
        """Update both stacks, the early exit and the mixture's temperature from the block's prediction errors."""
        predictor = self.predictor
        learners = predictor.stacked_learners
        student = predictor.student
        class_mask = predictor.class_priors.active_classes[student]
        class_counts = predictor.class_priors.class_counts[student]
        within_context_w = np.empty(len(y))
        cross_context_w = np.empty(len(y))
        for row, class_index in enumerate(y):
            within_context_w[row] = w[row] if posterior.expert_indices[row] == student else 0
            cross_context_w[row] = w[row] if class_counts[class_index] >= CLASS_WARMUP_ROWS else 0
        learners.within_context_stack.update_weights(scores, class_mask, y, within_context_w)
        predictor.early_exit.update_losses(posterior.probabilities, blended, class_counts, y, w)
        if self.label_runs.is_sorted:  # the remaining sources do not depend on the order of the rows
            class_mask = learners.seen_classes if len(learners.seen_classes) == len(class_mask) else class_mask
        # During a drift warning the rows may belong to the next context, and would bias what all contexts share.
        if not self.student_selector.warning_detected:
            update_inverse_temperature(predictor.voter_states, student, posterior, class_mask, y, w)
            learners.cross_context_stack.update_weights(scores, class_mask, y, cross_context_w)

    def _review_learners(self) -> None:
        predictor = self.predictor
        learners = predictor.stacked_learners
        student = predictor.student
        other_experts = [voter for voter in graph.find_active_voters(predictor.expert_delegations) if voter != student]
        shared_weights = predictor.source_weights[other_experts][:, learners.get_source_mask(order_invariant=True)]
        priors = predictor.class_priors
        class_counts = priors.class_counts[student]
        has_inactive_classes = bool((learners.seen_classes & ~priors.active_classes[student]).any())
        self.student_schedule.update_active_sources(learners, class_counts, has_inactive_classes)
        learners.update_active_learners(class_counts, has_inactive_classes or bool(shared_weights.any()))

    def _review_ensemble(self) -> None:
        self._review_learners()
        coarsen_contradicted_voters(self.predictor, self.class_conflicts)

    # Preprocessing

    @kernel
    def _update_preprocessing(
        self, block: Block, net_inputs: Block, y: Array, features: FeatureRegistry, n_classes: int
    ) -> bool:
        """Update the feature statistics. Return whether the transforms changed, so that `block` must be scaled anew."""
        predictor = self.predictor
        voters = predictor.voters
        scaler = voters.scaler
        old_feature_count = voters.n_features
        old_level_count = len(scaler.level_shifts.levels)
        voters.register_block(block, len(features.roles), n_classes)
        self.feature_relevance.update_statistics(net_inputs, y, predictor.student, voters.n_features)
        has_changed = False
        if features.version != self._features_version or voters.row_count >= voters.refit_schedule.next_refit_row:
            has_changed = self._sync_features(block, features, old_feature_count)
        if voters.row_count <= SCALER_WARMUP_COUNT:
            return True
        if predictor.fixed_scale_features.is_fitting:
            predictor.fixed_scale_features.fit_contrasts(scaler.transform_fixed_scale(block), predictor.feature_roles)
        return has_changed or old_level_count < len(scaler.level_shifts.levels)

    def _sync_features(self, block: Block, features: FeatureRegistry, old_feature_count: int) -> bool:
        """Register any new features, and refit the preprocessing if that is due. Return whether either happened."""
        predictor = self.predictor
        voters = predictor.voters
        predictor.feature_roles = features.roles
        self._features_version = features.version
        has_new_features = len(features) > old_feature_count
        if has_new_features and voters.scaler.enabled:
            for embedding_range in features.find_embedding_ranges(old_feature_count):
                voters.scaler.fix_embedding_scale(block, embedding_range)
                predictor.stacked_learners.prefer_discriminant()
        is_refit_due = voters.row_count >= voters.refit_schedule.next_refit_row
        excluded_mask = self.feature_relevance.compute_excluded_mask(features.context_excluded_mask, is_refit_due)
        has_new_exclusions = predictor.pca.exclude_features(excluded_mask)
        can_add_directions = has_new_features and predictor.pca.direction_count < MAX_DIRECTIONS
        if has_new_exclusions or is_refit_due or can_add_directions:
            self._refit_preprocessing(block)
            return True
        return has_new_features

    def _refit_preprocessing(self, block: Block) -> None:
        """Refit the scaler and the principal directions, and convert the components that depend on them."""
        predictor = self.predictor
        voters = predictor.voters
        pca = predictor.pca
        old_direction_count = pca.direction_count
        gain, shift = voters.refit_scaler([predictor.student], block.values.shape[1])
        with limit_blas_threads():
            pca_inputs = pca.drop_excluded_features(voters.scaler.transform_block(block))
            pooled_moments = predictor.mixture.compute_pooled_moments(pca.direction_count)
            noise_statistics = self.feature_relevance.noise_statistics
            basis_change = pca.refit_basis(gain, shift, pca_inputs, *pooled_moments, noise_statistics, voters.rng)
            predictor.stacked_learners.apply_basis_change(basis_change)
            self.student_selector.rare_class_detector.apply_basis_change(basis_change)
        predictor.mixture.apply_basis_change(basis_change)
        if pca.direction_count > old_direction_count and self.row_count > 2 * REFIT_DELAY_ROWS:
            self.student_selector.drift_detector.ignore_mixture(2 * REFIT_DELAY_ROWS)
        predictor.mixture.reweight_absent_classes(predictor.student, predictor.class_priors.absent_classes)
        self._update_delegations()

    # Training

    @kernel
    def _train_voters(
        self, transformed: TransformedBlock, sample_size: int, y: Array, w: Array, drift_row: int
    ) -> None:
        """Train the student on the rows before `drift_row`, and the next student on the rest."""
        inputs, _, projections = borrow_argument(transformed)
        rows = create_index_range(0, len(y))
        start = max(drift_row, 0)
        if start:
            self._train_student(inputs.select_rows(rows[:start]), projections[:start], start, y[:start], w[:start])
        if drift_row != NO_DRIFT:
            self._begin_context(self.row_count - len(y) + start)
        later_inputs = inputs.select_rows(rows[start:])
        self._train_student(later_inputs, projections[start:], sample_size - start, y[start:], w[start:])

    @kernel
    def _train_student(self, inputs: Block, projections: Array, sample_size: int, y: Array, w: Array) -> None:
        """Train the student's class priors, net and mixture. An inactive one learns the first `sample_size` rows.

        The recent log priors are offsets in the net's loss (logit adjustment; Menon and others, 2021). The net then
        learns likelihoods and not frequencies, so it does not unlearn a class that has left the stream.
        """
        predictor = self.predictor
        student = predictor.student
        state = predictor.voter_states[student]
        state.visit_tolerance = VISIT_TOLERANCE
        state.recent_mass_gain = RECENT_MASS_GAIN
        state.has_shared_learners = True
        priors = predictor.class_priors
        self.label_shift.record_returns(y, priors.missed_counts)
        priors.update_priors(student, y, w)
        self.label_shift.update_active_classes(
            y, self.row_count, priors.class_counts[student], priors.active_classes[student]
        )
        if self.label_runs.is_sorted:  # the stack would predict the class of the current run
            priors.active_classes[student] = False

        if self.student_selector.warning_detected:  # the errors may be due to the sampling
            sample_size = len(y)
        row_count = len(y) if self.student_schedule.is_net_active else sample_size
        if row_count:
            net_inputs = inputs.select_rows(create_index_range(0, row_count))
            log_priors = priors.recent_log_priors[student]
            predictor.voters.train_voter(student, net_inputs, y[:row_count], w[:row_count], log_priors)

        row_count = len(y) if self.student_schedule.is_mixture_active else sample_size
        state.row_count += row_count
        for weight in w[:row_count]:
            state.territory_weight += weight
        predictor.mixture.learn_points(
            projections[:row_count], y[:row_count], w[:row_count], student, state.row_count, predictor.voters.n_classes
        )

    @kernel
    def _train_learners(self, inputs: LearnerInputs, sample_size: int, y: Array, w: Array, n_classes: int) -> None:
        predictor = self.predictor
        learners = predictor.stacked_learners
        learners.train_learners(inputs, sample_size, y, w, n_classes)
        if learners.rows_since_review >= REVIEW_INTERVAL_ROWS:
            self._review_ensemble()
        for source, weight in enumerate(learners.within_context_stack.weights):
            predictor.source_weights[predictor.student, source] = weight

    # Validation

    @kernel
    def _score_validation_sample(
        self, transformed: TransformedBlock, learner_inputs: LearnerInputs, posterior: MixturePosterior, y: Array
    ) -> None:
        """Score every voter and every inactive learner on the first `len(y)` rows, and update the novelty baseline."""
        predictor = self.predictor
        rows = create_index_range(0, len(y))
        self._score_voters(transformed.net_inputs.select_rows(rows), y)
        pca_inputs = transformed.pca_inputs.select_rows(rows)
        residuals = predictor.pca.compute_residuals(pca_inputs, transformed.projections[: len(y)])
        predictor.novelty_scorer.update_baseline(predictor.mixture, posterior, residuals, y)
        predictor.stacked_learners.fill_scores(learner_inputs, rows, INACTIVE_LEARNERS, self.prediction_cache.scores)

    @kernel
    def _accumulate_errors(self, error_counts: Array, inputs: Block, y: Array) -> None:
        """Add the errors of each voter's net to `error_counts`, of shape (n_voters,)."""
        predictor = self.predictor
        for voter in range(len(error_counts)):
            logits = predictor.voters.nets[voter].compute_logits(inputs)
            error_mask = compute_error_mask(logits, predictor.class_priors.compute_unweighted_log_priors(voter), y)
            error_counts[voter] += len(find_nonzero_indices(error_mask))

    @kernel
    def _update_class_conflicts(self, projections: Array, y: Array, is_learned: bool) -> None:
        predictor = self.predictor
        territory_count = 0
        for state in predictor.voter_states:
            if state.territory_weight > 0:
                territory_count += 1
        if territory_count <= 1:
            return
        student = predictor.student
        inverse_temperature = predictor.voter_states[student].inverse_temperature
        if self.class_conflicts.update_evidence(
            predictor.mixture, projections, y, student, inverse_temperature, is_learned
        ):
            self._update_delegations()

    def _update_delegations(self) -> None:
        update_delegations(self.predictor, self.class_conflicts, self.predictor.student)

    # Drift

    @kernel
    def _test_student(self, transformed: TransformedBlock, logits: Array, posterior: MixturePosterior, y: Array) -> int:
        """Return the result of `_detect_drift` for the errors of the student's net and of the mixture."""
        inputs, _, projections = borrow_argument(transformed)
        student = self.predictor.student
        priors = self.predictor.class_priors
        probabilities = posterior.probabilities
        error_mask = compute_error_mask(logits, priors.compute_unweighted_log_priors(student), y)
        self.student_selector.drift_detector.add_mixture_errors(
            error_mask, probabilities, posterior.voter_responsibilities[:, student], priors.mean_weights, y
        )
        return self._detect_drift(inputs, error_mask, logits, projections, y, probabilities.shape[1])

    def _begin_context(self, stream_row: int) -> None:
        super()._begin_context(stream_row)
        self.predictor.stacked_learners.handle_drift()

    def _activate_student(self, change: StudentChange) -> None:
        predictor = self.predictor
        deactivate_student(predictor, change.voter)
        prepare_student(predictor, change)
        self.class_conflicts.reset_for_student(change.voter)
        self.student_schedule.begin_trial()
        update_delegations(predictor, self.class_conflicts, change.voter)
