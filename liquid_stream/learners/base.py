"""The interface of the learners that are stacked with the nets and the mixture."""

import abc
import copy
from typing import ClassVar, NamedTuple, Self

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.simd import add_scaled
from .._jit.struct import JitStruct
from ..numerics.arrays import Array
from ..schema.block import Block
from .mixture.pca import BasisChange


class LearnerInputs(NamedTuple):
    """A block of rows in each representation that a learner may use.

    Attributes
    ----------
    fixed_scale_block : Block
        The tokens, and the features on a fixed scale, compressed to lie mostly in [-2, 2]. Missing values are zero.
        Contrasts come last, with negative feature indices.
    feature_roles : array of shape (n_features,)
        The role of each feature: `NUMBER_ROLE`, `TOKEN_ROLE` or `LOCAL_ROLE`.
    points : array of shape (n_rows, n_directions)
        The rows projected on the principal directions of the mixture.
    """

    fixed_scale_block: Block
    feature_roles: Array
    points: Array

    @kernel
    def select_rows(self, row_indices: Array) -> LearnerInputs:
        """Return the rows at `row_indices`, which must be strictly ascending."""
        block = self.fixed_scale_block.select_rows(row_indices)
        return LearnerInputs(block, self.feature_roles, gather_rows(self.points, row_indices))


@kernel
def gather_rows(points: Array, row_indices: Array) -> Array:
    """Return `points[row_indices]` for strictly ascending indices. If they select every row, nothing is copied."""
    if len(row_indices) == len(points):
        return points
    selected_points = np.zeros((len(row_indices), points.shape[1]), np.float32)
    for i, row in enumerate(row_indices):
        add_scaled(selected_points[i], 1.0, points[row])
    return selected_points


class Learner(JitStruct, abc.ABC):
    """A learner with one or more score channels. Each gives a score for every class, which the stack weights.

    `compute_scores` and `learn_block` must be kernels. A row's scores must not depend on the other rows of its block.

    Attributes
    ----------
    score_channels
        The name of each channel, with its initial stacking weight.
    is_order_invariant
        Whether the learned state is independent of the order of the rows. If so, the learner contributes to predictions
        in every territory; otherwise only in the student's.
    is_always_active
        Whether the learner never delegates, because it costs almost nothing and cannot learn from a sample.
    first_trial_row
        The learner is unused, and allocates nothing, until the stream has this many rows.
    trial_rows
        The learner stays active for this many effective rows of a trial, whatever its weight.
    """

    score_channels: ClassVar[dict[str, float]]
    is_order_invariant: ClassVar = False
    is_always_active: ClassVar = False
    first_trial_row: ClassVar = 0
    trial_rows: ClassVar = 4096

    @abc.abstractmethod
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        """Fill `scores`, a zeroed array of shape (n_channels, n_rows, n_classes), without modifying the learner."""

    @abc.abstractmethod
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        """Learn from rows with the class indices `y` and the sample weights `w`, which are about 1."""

    def apply_basis_change(self, basis_change: BasisChange) -> None:
        """Transform the learned state to new principal directions."""

    def begin_context(self) -> None:
        """Handle the start of a new context."""

    def create_frozen_copy(self) -> Self:
        """Return a copy that needs to support only `compute_scores`."""
        return copy.deepcopy(self)
