"""Stacking (Wolpert, 1992): the prediction is the softmax of a weighted sum of the sources' scores.

The weights are non-negative. They are learned from scores computed before the labels were seen, by the online Newton
step in its follow-the-leader form (Hazan, Agarwal and Kale, 2007).
"""

from typing import Any

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, find_nonzero_indices, softmax

LOSS_WINDOW_NATS = 2000.0
"""The time constant of the statistics, in nats of log loss. A window counted in rows that suits common classes would
hold only a few rows of a rare class."""
MAX_ROW_LOSS = 4.0
"""The maximum that one row contributes to that window, in nats."""
REGULARIZATION_STRENGTH = 10.0
"""The strength of the L2 penalty on the distance from the prior weights."""
DESCENT_SWEEPS = 2
"""The maximum number of coordinate descent sweeps after each row."""
CONVERGENCE_TOLERANCE = 1e-4
"""Coordinate descent stops after a sweep in which every weight changes by less than this."""
MIN_TRUE_CLASS_PROBABILITY = 0.02
"""A floor on the true class's probability in the Hessian, which bounds the step after a confident error."""


class StackingCombiner(JitStruct):
    """Learns the sources' weights w by minimising w @ hessian @ w / 2 - linear_term @ w, which approximates the loss.

    Parameters
    ----------
    prior_weights : ndarray of shape (n_sources,)
        The initial weights, and the centre of the L2 penalty.
    eligible : ndarray of shape (n_sources,)
        A mask of the sources that can ever be active.

    Attributes
    ----------
    weights : ndarray of shape (n_sources,)
    linear_term : ndarray of shape (n_sources,)
    row_counts : ndarray of shape (n_sources,)
        The decayed number of rows since each source was last deactivated.
    hessian : ndarray of shape (n_sources, n_sources)
    loss : float
        The decayed sum of the log loss, over the longest of the spans in `row_counts`.
    active : ndarray of shape (n_sources,)
        A mask of the sources that may currently have a nonzero weight.
    """

    prior_weights = np.zeros(0)
    weights = np.zeros(0)
    linear_term = np.zeros(0)
    row_counts = np.zeros(0)
    hessian = np.zeros((0, 0))
    loss = 0.0
    active = np.zeros(0, bool)
    eligible = np.zeros(0, bool)

    def __init__(self, prior_weights: Array, eligible: Array) -> None:
        n_sources = len(prior_weights)
        self.prior_weights = prior_weights
        self.weights = prior_weights * eligible
        self.eligible = eligible
        self.active = eligible.copy()
        self.linear_term = np.zeros(n_sources)
        self.row_counts = np.zeros(n_sources)
        self.hessian = np.zeros((n_sources, n_sources))

    @kernel
    def update_weights(self, scores: Array, class_mask: Array, y: Array, w: Array) -> None:
        """Learn from `scores`, of shape (n_sources, n_rows, n_classes), restricted to the classes in `class_mask`."""
        classes = find_nonzero_indices(class_mask)
        if len(classes) <= 1:  # with one class, the weights would only learn to favour it
            return
        weights = self.weights
        hessian = self.hessian
        linear_term = self.linear_term
        row_counts = self.row_counts
        active = self.active
        sources = find_nonzero_indices(self.eligible)
        probabilities = np.empty(len(classes))
        mean_scores = np.empty(len(weights))
        centered_scores = np.zeros(len(weights))
        for row in range(len(y)):
            if not class_mask[y[row]] or not w[row]:
                continue
            _compute_weighted_softmax(scores, weights, classes, row, probabilities)
            loss = 0.0
            for i, c in enumerate(classes):
                if c == y[row]:
                    loss = -np.log(probabilities[i] + 1e-9)
            decay = np.exp(-min(loss, MAX_ROW_LOSS) / LOSS_WINDOW_NATS)
            self.loss = decay * self.loss + w[row] * loss

            # Add the negative gradient.
            for source in sources:
                mean_score = 0.0
                for i, c in enumerate(classes):
                    mean_score += probabilities[i] * scores[source, row, c]
                mean_scores[source] = mean_score
                row_counts[source] = decay * row_counts[source] + w[row] * active[source]
                linear_term[source] = decay * linear_term[source] + w[row] * (scores[source, row, y[row]] - mean_score)

            # Add the Hessian, and its product with the current weights.
            for i in range(hessian.size):
                hessian.flat[i] *= decay
            for i, c in enumerate(classes):
                min_probability = MIN_TRUE_CLASS_PROBABILITY if c == y[row] else 0.0
                class_weight = w[row] * max(probabilities[i], min_probability)
                if class_weight > 1e-6:
                    centered_logit = 0.0
                    for source in sources:
                        centered_scores[source] = scores[source, row, c] - mean_scores[source]
                        centered_logit += centered_scores[source] * weights[source]
                    for source in sources:
                        weighted_score = class_weight * centered_scores[source]
                        linear_term[source] += weighted_score * centered_logit
                        if weighted_score:
                            for other_source in range(len(centered_scores)):
                                hessian[source, other_source] += weighted_score * centered_scores[other_source]
            self._run_coordinate_descent(weights, active, DESCENT_SWEEPS)

    @kernel
    def _run_coordinate_descent(self, weights: Array, active: Array, max_sweeps: int) -> None:
        """Minimise the penalised loss in place over the `active` entries of `weights`, subject to weights >= 0."""
        hessian = self.hessian
        linear_term = self.linear_term
        prior_weights = self.prior_weights
        for _ in range(max_sweeps):
            max_step = 0.0
            for source in range(len(weights)):
                if active[source]:
                    descent = linear_term[source] + REGULARIZATION_STRENGTH * (prior_weights[source] - weights[source])
                    for other_source in range(len(weights)):
                        descent -= hessian[source, other_source] * weights[other_source]
                    inverse_curvature = 1 / (hessian[source, source] + REGULARIZATION_STRENGTH)
                    step = max(-weights[source], descent * inverse_curvature)
                    weights[source] += step
                    max_step = max(max_step, abs(step))
            if max_step < CONVERGENCE_TOLERANCE:
                break

    def restore_state(self, state: dict[str, Any], source_indices: Array) -> None:
        """Load the state of the sources at `source_indices`. Any other source starts with weight 0."""
        self.weights[:] = 0
        self.linear_term = -REGULARIZATION_STRENGTH * self.prior_weights
        for name in "prior_weights", "weights", "linear_term", "row_counts", "active", "eligible":
            getattr(self, name)[source_indices] = state[name]
        self.hessian[np.ix_(source_indices, source_indices)] = state["hessian"]
        self.loss = state["loss"]

    def set_prior_weights(self, prior_weights: Array) -> None:
        """Replace the prior and the current weights, unless any row has been learned."""
        if not self.hessian.any():
            self.prior_weights = prior_weights
            self.weights = prior_weights * self.active

    def decay_evidence(self, decay: float) -> None:
        """Multiply the accumulated statistics by `decay`, leaving the weights unchanged."""
        for statistic in self.hessian, self.linear_term, self.row_counts:
            statistic *= decay
        self.loss *= decay

    def deactivate_sources(self, sources: slice) -> None:
        """Set the weights of `sources` to 0, refit the other weights, and clear the statistics of `sources`."""
        self.weights = self.solve_weights_without(sources)
        self.active[sources] = False
        self.linear_term[sources] = 0
        self.row_counts[sources] = 0
        self.hessian[sources] = 0
        self.hessian[:, sources] = 0

    def compute_contributions(self) -> Array:
        """Return each source's weight times the standard deviation of its scores, normalised to sum to 1."""
        contributions = self.weights * np.sqrt(self.hessian.diagonal() + 1e-9)
        return np.asarray(contributions / (contributions.sum() or 1))

    def compute_score_statistics(self) -> Array:
        """Return each source's statistic for Rao's score test: a z-score, positive if more weight lowers the loss."""
        return np.asarray((self.linear_term - self.hessian @ self.weights) / np.sqrt(self.hessian.diagonal() + 1))

    def compute_loss_reduction(self, sources: slice) -> float:
        """Return the log loss per row that `sources` save, compared with the best weights for the other sources."""
        current_loss = self._compute_quadratic_loss(self.weights)
        ablated_loss = self._compute_quadratic_loss(self.solve_weights_without(sources))
        return float((ablated_loss - current_loss) / (self.row_counts[sources.start] + 1))

    def _compute_quadratic_loss(self, weights: Array) -> float:
        return float(weights @ (self.hessian @ weights / 2 - self.linear_term))

    def solve_weights_without(self, excluded_sources: Array | slice) -> Array:
        """Refit the weights with `excluded_sources` at 0, as in Optimal Brain Surgeon (Hassibi and Stork, 1993)."""
        weights = self.weights.copy()
        active = self.active.copy()
        weights[excluded_sources] = 0
        active[excluded_sources] = False
        self._run_coordinate_descent(weights, active, 100 * DESCENT_SWEEPS)
        return weights


@inline_kernel
def _compute_weighted_softmax(scores: Array, weights: Array, classes: Array, row: int, probabilities: Array) -> None:
    """Fill `probabilities`, of shape (len(classes),), with the softmax of one row's weighted scores."""
    probabilities[:] = 0
    for source in range(len(weights)):
        if weights[source]:
            for i in range(len(classes)):
                probabilities[i] += weights[source] * scores[source, row, classes[i]]
    softmax(probabilities)


@kernel
def redistribute_probabilities(
    scores: Array, row: int, weights: Array, classes: Array, adjustable_mass: Array, probabilities: Array
) -> None:
    """Redistribute the `adjustable_mass` of `classes` in proportion to the stacked prediction for `row`.

    `adjustable_mass` and `probabilities` have shape (n_classes,), and `probabilities` is updated in place.
    """
    if not len(classes):
        return
    stacked_probabilities = np.empty(len(classes))
    total_mass = 0.0
    _compute_weighted_softmax(scores, weights, classes, row, stacked_probabilities)
    for c in classes:
        total_mass += adjustable_mass[c]
    for i, c in enumerate(classes):
        fixed_mass = max(probabilities[c] - adjustable_mass[c], 0.0)
        probabilities[c] = min(fixed_mass + total_mass * stacked_probabilities[i], 1.0)
