"""The changes to the ensemble when another voter becomes the student."""

import numpy as np

from .. import graph
from ..drift.student_selection import StudentChange
from .class_conflicts import ClassConflicts
from .predictor import TerritoryPredictor

REFIT_DELAY_ROWS = 256
"""After a drift or a new class, the scaler and the principal directions are refitted within this many rows."""
MAX_CONTRADICTED_COMPONENTS = 96
"""The limit on the components of a voter that the labels contradict. A row is scored on its nearest components only, so
a much finer territory over the same inputs would hide the student's."""


def deactivate_student(predictor: TerritoryPredictor, next_student: int) -> None:
    """Fix the student's predictions, so that they no longer depend on the learners that go on to the next context."""
    student = predictor.student
    learners = predictor.stacked_learners
    predictor.mixture.reweight_absent_classes(student, predictor.class_priors.absent_classes)
    if predictor.voter_states["has_shared_learners"][student]:
        order_dependent_sources = learners.get_source_mask(order_invariant=False)
        predictor.source_weights[student] = learners.within_context_stack.solve_weights_without(order_dependent_sources)
    if next_student != student:
        net = predictor.voters.nets[student]
        net.copy_from(net, inference_only=True)


def prepare_student(predictor: TerritoryPredictor, change: StudentChange) -> None:
    """Prepare the voter of `change` for training. Its net starts from that of the change's source voter."""
    kind, voter, source_voter = change
    voters = predictor.voters
    voter_states = predictor.voter_states
    mixture = predictor.mixture
    voter_states["inverse_temperature"][voter] = voter_states["inverse_temperature"][predictor.student]
    if voter != source_voter:
        # The voter's suppressed components are dropped. Its others still predict, though its old net is overwritten.
        components = mixture.active_components
        mixture.retain_components((components["voter"] != voter) | ~components["is_suppressed"])
        voters.nets[voter].copy_from(voters.nets[source_voter])
        voters.class_counts[voter] = 0
        voter_states["mean_squared_gradient"][voter] = voter_states["mean_squared_gradient"][source_voter]
    if kind == "new":
        components = mixture.active_components
        components["recent_count"][components["voter"] == voter] = 0
        predictor.class_priors.reset_voter(voter)
        voters.refit_schedule.shorten_interval(voters.row_count, REFIT_DELAY_ROWS)
    predictor.class_priors.missed_counts[:] = 0


def coarsen_contradicted_voters(predictor: TerritoryPredictor, class_conflicts: ClassConflicts) -> None:
    """Reclaim mixture components from the voters that have the student's inputs but not its labels."""
    is_contradicted = (class_conflicts.class_delegates >= 0).any(1)
    for voter in np.flatnonzero(is_contradicted & class_conflicts.overlaps_student).tolist():
        predictor.mixture.coarsen_territory(voter, MAX_CONTRADICTED_COMPONENTS)


def update_delegations(predictor: TerritoryPredictor, class_conflicts: ClassConflicts, student: int) -> None:
    """Make `student` the guru for learning, and derive the expert delegations from the class conflicts."""
    predictor.student = student
    predictor.student_delegations[:] = student
    predictor.expert_delegations = class_conflicts.apply_delegations(predictor.mixture, student)
    components = predictor.mixture.active_components
    territory_weights = np.bincount(components["voter"], components["weight"], len(predictor.voters))
    predictor.voter_states["territory_weight"] = territory_weights
    predictor.voter_states["guru"] = graph.resolve_gurus(predictor.expert_delegations)
