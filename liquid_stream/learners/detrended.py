"""Softmax regression on detrended points, for streams whose mean moves faster than the other learners can adapt."""

from typing import Any, ClassVar

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.simd import SIMD_WIDTH, add_scaled, broadcast_scalar, dot, load_vector, reduce_sum
from ..numerics.arrays import Array, pad_array, softmax
from .base import Learner, LearnerInputs
from .mixture.pca import BasisChange

LEARNING_RATE = 0.05
MEAN_WINDOW_ROWS = 32
"""The time constant, in rows, of the exponential moving mean."""
MAX_LOGIT = 8.0
"""Scores are clipped to this magnitude."""


class DetrendedRegression(Learner):
    """Softmax regression on a point's deviation from the moving mean, trained by normalised gradient descent.

    Attributes
    ----------
    moving_mean : array of shape (n_directions,)
    biases : array of shape (n_classes,)
    weights : array of shape (n_classes, n_directions)
    """

    score_channels: ClassVar = {"detrended": 0.0}
    moving_mean = np.zeros(0, np.float32)
    biases = np.zeros(0, np.float32)
    weights = np.zeros((0, 0), np.float32)

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        moving_mean = self.moving_mean
        weights = self.weights
        biases = self.biases
        for row in range(len(inputs.points)):
            for c in range(len(biases)):
                logit = _compute_logit(moving_mean, weights, biases, inputs.points, row, c)
                scores[0, row, c] = min(max(logit, -MAX_LOGIT), MAX_LOGIT)

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        if n_classes > len(self.biases):
            self._add_classes(n_classes)
        moving_mean = self.moving_mean
        weights = self.weights
        biases = self.biases
        points = inputs.points
        errors = np.empty(len(biases), np.float32)
        deviation = np.empty(len(moving_mean), np.float32)
        for row in range(len(y)):
            for k in range(len(moving_mean)):
                deviation[k] = points[row, k] - moving_mean[k]
            for c in range(len(errors)):
                errors[c] = _compute_logit(moving_mean, weights, biases, points, row, c)
            softmax(errors)
            errors[y[row]] -= 1
            step_size = LEARNING_RATE * w[row] / (1 + LEARNING_RATE * w[row] * dot(deviation, deviation))
            for c in range(len(errors)):
                add_scaled(weights[c], -step_size * errors[c], deviation)
                biases[c] -= min(LEARNING_RATE * w[row], 1) * errors[c]
            add_scaled(moving_mean, 1 / MEAN_WINDOW_ROWS, deviation)

    def _add_classes(self, n_classes: int) -> None:
        self.weights = pad_array(self.weights, n_classes)
        self.biases = pad_array(self.biases, n_classes)

    def apply_basis_change(self, basis_change: BasisChange) -> None:
        self.moving_mean = basis_change.matrix @ self.moving_mean + basis_change.shift
        self.weights = self.weights @ basis_change.matrix.T


@inline_kernel
def _compute_logit(mean: Array, weights: Array, biases: Array, points: Array, row: int, class_index: int) -> Any:
    """Return `biases[class_index] + weights[class_index] @ (points[row] - mean)`."""
    size = len(mean)
    sums = broadcast_scalar(0)
    for k in range(0, size, SIMD_WIDTH):
        count = size - k
        class_weights = load_vector(weights, class_index * size + k, count)
        deviation = load_vector(points, row * size + k, count) - load_vector(mean, k, count)
        sums += class_weights * deviation
    return biases[class_index] + reduce_sum(sums)
