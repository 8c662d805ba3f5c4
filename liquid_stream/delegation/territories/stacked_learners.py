"""Delegation among the learners. One that has earned no weight is inactive: it sees only the validation sample."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numba import literal_unroll
from scipy.special import entr

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.simd import add_scaled
from ..._jit.struct import JitStruct
from ...learners.base import Learner, LearnerInputs
from ...learners.discriminant import StreamingLDA
from ...learners.mixture.pca import BasisChange
from ...learners.registry import LEARNER_CLASSES
from ...numerics.arrays import Array, create_index_range, pad_array
from .stacking import StackingCombiner

VOTER_SOURCE_WEIGHTS = {"mixture": 0.3, "net": 0.2, "recent shares": 0.0, "base rates": 0.0, "whole mixture": 0.0}
"""The prior weights of the sources that are not learners. All but the last belong to the row's expert."""
MIXTURE_SOURCE, NET_SOURCE, RECENT_PRIORS_SOURCE, BASE_RATES_SOURCE, FULL_MIXTURE_SOURCE = range(5)
FIRST_LEARNER_SOURCE = len(VOTER_SOURCE_WEIGHTS)

REVIEW_INTERVAL_ROWS = 512
MIN_ACTIVE_ROWS = 1024
"""A learner stays active for this many effective rows after it is activated, and after each review that it passes."""
MIN_EFFECTIVE_FRACTION = 1 / 64
MIN_CONTRIBUTION = 0.02
"""A learner with a smaller share of the predictions is underperforming."""
MIN_RELATIVE_LOSS_REDUCTION = 0.002
"""So is a learner that accounts for a smaller fraction of the stack's log loss reduction over the base rates."""
ACTIVATION_THRESHOLD = 3.0
"""An inactive learner is activated when its score statistic on the sample exceeds this many standard errors."""
TRIAL_BACKOFF_FACTOR = 8
"""A learner that is deactivated after n rows has its next trial after this many times n rows. One that learns slowly
gains too little from the sample ever to pass that threshold."""
DISCRIMINANT_PRIOR_WEIGHT = 1.0
"""With an embedding, the prior weight of the discriminant."""
OTHER_PRIOR_WEIGHT_SCALE = 0.2
"""With an embedding, the factor on the prior weights of the other sources."""
EVIDENCE_DECAY = 0.5
"""The fraction of each stack's evidence that remains after a drift."""

LEARNER_SLOT_DTYPE = np.dtype(
    [
        ("source_start", np.int64),
        ("source_stop", np.int64),
        ("grace_rows", np.int64),
        ("first_trial_row", np.int64),
        ("next_trial_row", np.int64),
        ("order_invariant", bool),
        ("active", bool),
    ],
    align=True,
)
"""A learner's score channels are the sources `source_start:source_stop`, which is empty if the settings exclude it."""
_SAVED_SLOT_FIELDS = ("grace_rows", "next_trial_row", "active")

ACTIVE_LEARNERS, ORDER_INVARIANT_LEARNERS, INACTIVE_LEARNERS = range(3)
"""Selections of learners to score: the active ones, the order-invariant ones among those, or the inactive ones."""
_LEARNER_NAMES = {learner_class: name for name, learner_class in LEARNER_CLASSES.items()}


class StackedLearners(JitStruct):
    """The learners that all voters share, and two stacks over their scores and the voters' own.

    Attributes
    ----------
    within_context_stack
        Predicts among the student's classes, from all sources.
    cross_context_stack
        Predicts among all classes, from the mixture and the order-invariant learners only, because recent rows would
        favour any learner that forgets. It is also trained among the student's classes; otherwise it would favour
        whichever source is biased towards them.
    seen_classes
        Whether the learners have been trained on each class, of shape (n_classes,).
    """

    learners = tuple(learner_class() for learner_class in LEARNER_CLASSES.values())
    learner_slots = np.zeros(0, LEARNER_SLOT_DTYPE)
    within_context_stack: StackingCombiner
    cross_context_stack: StackingCombiner
    seen_classes = np.zeros(0, bool)
    row_count = 0
    rows_since_review = 0
    _saved_attributes = (
        "within_context_stack",
        "cross_context_stack",
        "seen_classes",
        "row_count",
        "rows_since_review",
    )

    def __init__(self, names: Collection[str]) -> None:
        prior_weights = list(VOTER_SOURCE_WEIGHTS.values())
        self.learner_slots = np.zeros(len(LEARNER_CLASSES), LEARNER_SLOT_DTYPE)
        for slot, (name, learner_class) in zip(self.learner_slots, LEARNER_CLASSES.items(), strict=True):
            slot["source_start"] = len(prior_weights)
            if name in names:
                prior_weights += learner_class.score_channels.values()
            slot["source_stop"] = len(prior_weights)
            slot["grace_rows"] = learner_class.trial_rows
            slot["first_trial_row"] = learner_class.first_trial_row
            slot["next_trial_row"] = learner_class.first_trial_row
            slot["order_invariant"] = learner_class.is_order_invariant
            slot["active"] = name in names and not learner_class.first_trial_row
        full_mixture_mask = np.arange(len(prior_weights)) == FULL_MIXTURE_SOURCE
        cross_context_mask = full_mixture_mask | self.get_source_mask(order_invariant=True)
        self.within_context_stack = StackingCombiner(np.array(prior_weights), ~full_mixture_mask)
        self.cross_context_stack = StackingCombiner(full_mixture_mask.astype(float), cross_context_mask)
        for _, slot, sources in self._iter_enabled_learners():
            self.within_context_stack.active[sources] = slot["active"]

    @property
    def source_names(self) -> list[str]:
        """The name of each source, in the order of the stacks' weights."""
        channel_names = [name for learner, _, _ in self._iter_enabled_learners() for name in learner.score_channels]
        return [*VOTER_SOURCE_WEIGHTS, *channel_names]

    @property
    def has_cross_context_learner(self) -> bool:
        """Whether any learner has weight in the cross-context stack."""
        return _has_learner_weight(self.cross_context_stack.weights)

    @property
    def prefers_discriminant(self) -> bool:
        """Whether `prefer_discriminant` has taken effect."""
        return _has_learner_weight(self.cross_context_stack.prior_weights)

    def get_source_mask(self, order_invariant: bool) -> Array:
        """Return a mask of the sources that belong to learners with this value of `order_invariant`."""
        slots = self.learner_slots
        channel_counts = slots["source_stop"] - slots["source_start"]
        channel_mask = np.repeat(slots["order_invariant"] == order_invariant, channel_counts)
        return np.append(np.zeros(FIRST_LEARNER_SOURCE, bool), channel_mask)

    def find_sources(self, names: list[str]) -> Array:
        """Return the index of each of the named sources."""
        return np.array([self.source_names.index(name) for name in names])

    def get_learner_weights(self) -> dict[str, float]:
        """Return each type of learner's contribution to the within-context stack. They sum to 1."""
        contributions = self.within_context_stack.compute_contributions()
        sources_by_name: dict[str, list[int] | slice] = {
            "mixture": [MIXTURE_SOURCE],
            "net": [NET_SOURCE],
            "class shares": [RECENT_PRIORS_SOURCE, BASE_RATES_SOURCE],
        }
        for learner, _, sources in self._iter_enabled_learners():
            sources_by_name[_LEARNER_NAMES[type(learner)]] = sources
        return {name: float(contributions[sources].sum()) for name, sources in sources_by_name.items()}

    def _iter_enabled_learners(self) -> Iterator[tuple[Learner, Any, slice]]:
        """Yield each learner that the settings include, with its slot and its sources."""
        for learner, slot in zip(self.learners, self.learner_slots, strict=True):
            if slot["source_stop"] > slot["source_start"]:
                yield learner, slot, slice(slot["source_start"], slot["source_stop"])

    # Scoring and training

    @kernel
    def fill_scores(self, inputs: LearnerInputs, rows: Array, selection: int, scores: Array) -> None:
        """Write the scores of the selected learners for the rows with indices `rows`.

        `inputs` holds either those rows or all rows. `scores` has shape (n_sources, n_rows, n_classes), and is zero
        where this writes.
        """
        if len(rows) == scores.shape[1]:
            self._run_learners(inputs, selection, scores)
            return
        row_scores = np.zeros((len(scores), len(rows), scores.shape[2]), np.float32)
        row_inputs = inputs if len(inputs.points) == len(rows) else inputs.select_rows(rows)
        self._run_learners(row_inputs, selection, row_scores)
        for source in range(FIRST_LEARNER_SOURCE, len(scores)):
            for i, row in enumerate(rows):
                add_scaled(scores[source, row], 1.0, row_scores[source, i])

    @kernel
    def _run_learners(self, inputs: LearnerInputs, selection: int, scores: Array) -> None:
        slot_index = 0
        for learner in literal_unroll(self.learners):
            slot = self.learner_slots[slot_index]
            slot_index += 1  # noqa: SIM113 (numba cannot enumerate an unrolled tuple)
            if slot.source_stop > slot.source_start and _is_selected(slot, selection):
                learner.compute_scores(inputs, scores[slot.source_start : slot.source_stop])

    @kernel
    def train_learners(self, inputs: LearnerInputs, sample_size: int, y: Array, w: Array, n_classes: int) -> None:
        """Train the active learners on all rows, and the inactive ones on the first `sample_size`."""
        for class_index in y:
            if len(self.seen_classes) < n_classes or not self.seen_classes[class_index]:
                self._register_classes(y, n_classes)
        sample = inputs.select_rows(create_index_range(0, sample_size)) if sample_size else inputs
        slot_index = 0
        for learner in literal_unroll(self.learners):
            slot = self.learner_slots[slot_index]
            slot_index += 1  # noqa: SIM113 (numba cannot enumerate an unrolled tuple)
            row_count = len(y) if slot.active else sample_size
            if row_count and slot.source_stop > slot.source_start and self.row_count >= slot.first_trial_row:
                learner.learn_block(inputs if slot.active else sample, y[:row_count], w[:row_count], n_classes)
        self.row_count += len(y)
        self.rows_since_review += len(y)

    def apply_basis_change(self, basis_change: BasisChange) -> None:
        for learner, _, _ in self._iter_enabled_learners():
            learner.apply_basis_change(basis_change)

    # Activation

    def update_active_learners(self, class_counts: Array, needs_order_invariant: bool) -> None:
        """Deactivate the learners that contribute nothing, and activate those that would reduce the loss.

        Parameters
        ----------
        class_counts
            The student's row counts, of shape (n_classes,).
        needs_order_invariant
            Whether other classes or other voters depend on the order-invariant learners. The student's rows cannot show
            that value, so these learners then stay active.
        """
        stacks = self.within_context_stack, self.cross_context_stack
        score_statistics = np.maximum(*(stack.compute_score_statistics() for stack in stacks))
        self.learner_slots["grace_rows"] -= count_effective_rows(self.rows_since_review, class_counts)
        self.rows_since_review = 0

        promising_learners = []
        for learner, slot, sources in self._iter_enabled_learners():
            if slot["active"]:
                if not (learner.is_always_active or (learner.is_order_invariant and needs_order_invariant)):
                    self._review_learner(slot, sources, class_counts)
            elif self.row_count >= slot["next_trial_row"]:
                slot["grace_rows"] = learner.trial_rows
                promising_learners.append((slot, sources))
            elif score_statistics[sources].max() > ACTIVATION_THRESHOLD:
                promising_learners.append((slot, sources))
        for slot, sources in promising_learners:
            self._activate_learner(slot, sources)

    def _review_learner(self, slot: Any, sources: slice, class_counts: Array) -> None:
        if slot["grace_rows"] >= MIN_ACTIVE_ROWS - REVIEW_INTERVAL_ROWS // 2:  # a pass would change little
            return
        if not self.is_underperforming(sources, class_counts):
            slot["grace_rows"] = MIN_ACTIVE_ROWS
        elif slot["grace_rows"] <= 0:
            self._deactivate_learner(slot, sources)

    def is_underperforming(self, sources: slice, class_counts: Array) -> bool:
        """Return whether `sources` contribute too little to both stacks, given the student's `class_counts`."""
        stacks = self.within_context_stack, self.cross_context_stack
        if max(stack.compute_contributions()[sources].sum() for stack in stacks) < MIN_CONTRIBUTION:
            return True
        stack_loss = self.within_context_stack.loss / (self.within_context_stack.row_counts[MIXTURE_SOURCE] + 1)
        min_loss_reduction = MIN_RELATIVE_LOSS_REDUCTION * (_compute_entropy(class_counts) - stack_loss)
        return all(stack.compute_loss_reduction(sources) < min_loss_reduction for stack in stacks)

    def handle_drift(self) -> None:
        """Discount the stacks' evidence, and activate every learner for the new context."""
        self.within_context_stack.decay_evidence(EVIDENCE_DECAY)
        self.cross_context_stack.decay_evidence(EVIDENCE_DECAY)
        for learner, slot, sources in self._iter_enabled_learners():
            if self.row_count >= learner.first_trial_row:
                self._activate_learner(slot, sources)
                learner.begin_context()

    def prefer_discriminant(self) -> None:
        """Move the prior weights to the discriminant.

        It is usually the best learner on embeddings, and classes that arrive one at a time give the
        stacks no evidence of that.
        """
        source_mask = np.isin(self.source_names, list(StreamingLDA.score_channels))
        if self.prefers_discriminant or not source_mask.any():
            return
        for stack in self.within_context_stack, self.cross_context_stack:
            other_weights = stack.prior_weights * OTHER_PRIOR_WEIGHT_SCALE
            stack.set_prior_weights(np.where(source_mask, DISCRIMINANT_PRIOR_WEIGHT, other_weights))

    def _register_classes(self, y: Array, n_classes: int) -> None:
        """Mark the classes in `y` as seen. A new class activates the order-invariant learners."""
        self.seen_classes = pad_array(self.seen_classes, n_classes)
        for learner, slot, sources in self._iter_enabled_learners():
            if learner.is_order_invariant and not self.seen_classes[y].all():
                self._activate_learner(slot, sources)
        self.seen_classes[y] = True

    def _activate_learner(self, slot: Any, sources: slice) -> None:
        slot["active"] = True
        slot["grace_rows"] = max(slot["grace_rows"], MIN_ACTIVE_ROWS)
        for stack in self.within_context_stack, self.cross_context_stack:
            stack.active[sources] = stack.eligible[sources]

    def _deactivate_learner(self, slot: Any, sources: slice) -> None:
        slot["active"] = False
        if slot["next_trial_row"] <= self.row_count:
            slot["next_trial_row"] = TRIAL_BACKOFF_FACTOR * self.row_count
        for stack in self.within_context_stack, self.cross_context_stack:
            stack.deactivate_sources(sources)

    # Snapshots

    def get_state(self) -> dict[str, Any]:
        """Learners and sources are stored by name, so that a snapshot stays valid when a learner is added."""
        learners = {
            _LEARNER_NAMES[type(learner)]: {
                "state": learner.get_state(),
                "slot": {field: int(slot[field]) for field in _SAVED_SLOT_FIELDS},
            }
            for learner, slot, _ in self._iter_enabled_learners()
        }
        return super().get_state() | {"learners": learners, "sources": self.source_names}

    def restore_state(self, state: dict[str, Any], direction_count: int) -> None:
        """Load `state`. A learner that it lacks starts empty, over `direction_count` directions, with weight 0."""
        self.seen_classes = state["seen_classes"]
        self.row_count = state["row_count"]
        self.rows_since_review = state["rows_since_review"]
        source_indices = self.find_sources(state["sources"])
        self.within_context_stack.restore_state(state["within_context_stack"], source_indices)
        self.cross_context_stack.restore_state(state["cross_context_stack"], source_indices)
        for learner, slot, _ in self._iter_enabled_learners():
            if saved := state["learners"].get(_LEARNER_NAMES[type(learner)]):
                learner.set_state(saved["state"])
                for field, value in saved["slot"].items():
                    slot[field] = value
            else:
                learner.apply_basis_change(BasisChange.from_no_directions(direction_count))


def count_effective_rows(row_count: int, class_counts: Array) -> int:
    """Return the number of rows of two balanced classes, at most `row_count`, whose labels have the same entropy.

    With a rare class most rows say little about a learner, so its trial must be longer.
    """
    fraction = min(max(_compute_entropy(class_counts) / math.log(2), MIN_EFFECTIVE_FRACTION), 1)
    return math.ceil(fraction * row_count)


def _compute_entropy(class_counts: Array) -> float:
    return float(entr(class_counts / (class_counts.sum() or 1)).sum())


@inline_kernel
def _is_selected(slot: Any, selection: int) -> bool:
    if selection == INACTIVE_LEARNERS:
        return not slot.active
    return slot.active and (selection == ACTIVE_LEARNERS or slot.order_invariant)


@inline_kernel
def _has_learner_weight(weights: Array) -> bool:
    has_weight = False
    for weight in weights[FIRST_LEARNER_SOURCE:]:
        has_weight |= weight > 0
    return has_weight
