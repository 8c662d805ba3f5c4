"""A nearest-mean classifier with several means per class, updated by online k-means (MacQueen, 1967)."""

from typing import Any, ClassVar

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.simd import SIMD_WIDTH, broadcast_scalar, load_vector, reduce_min, store_vector
from ..numerics.arrays import Array, pad_array
from .base import Learner, LearnerInputs
from .mixture.pca import BasisChange

MEANS_PER_CLASS = 64
MAX_TOTAL_MEANS = 2**14
"""With many classes each uses fewer means, down to one SIMD vector, because a prediction reads all of them."""
MIN_LEARNING_RATE = 0.15
"""The minimum fraction of the distance to an assigned row that a mean moves, so that it tracks a drifting class."""
COUNT_WINDOW_ROWS = 256
"""The time constant of a mean's count, in rows of its class."""
NEW_MEAN_DISTANCE_RATIO = 3.0
"""A row farther than this multiple of `baseline_distance` from every mean of its class replaces the least used one."""
NEW_MEAN_STEP = 0.7
"""A new mean starts this fraction of the way from the nearest mean to the row, so that no row is stored exactly."""
BASELINE_WINDOW_ROWS = 64
"""The time constant of `baseline_distance`."""
TAIL_EXPONENT = 3.0
DISTANCE_OFFSET = 0.1
"""A score is the Student t log density -TAIL_EXPONENT * log(DISTANCE_OFFSET + squared distance / baseline_distance)."""
MAX_MAGNITUDE = 1e4
"""The limit on relative squared distances, and on the coordinates of a mean after a basis change."""


class MovingMeans(Learner):
    """Scores each class by the distance to its nearest mean, in the space of the principal directions.

    Attributes
    ----------
    means : ndarray of shape (n_classes, n_directions, MEANS_PER_CLASS)
    counts : ndarray of shape (n_classes, MEANS_PER_CLASS)
        The decayed weight of the rows assigned to each mean, or 0 for an unused mean.
    baseline_distance : float
        The moving average of the squared distance from a row to the nearest mean of its class.
    """

    score_channels: ClassVar = {"means": 0.1}
    means = np.zeros((0, 0, MEANS_PER_CLASS), np.float32)
    counts = np.zeros((0, MEANS_PER_CLASS), np.float32)
    baseline_distance = 1.0

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        means = self.means
        counts = self.counts
        distances = np.empty(MEANS_PER_CLASS, np.float32)
        for c in range(scores.shape[2]):
            for row in range(len(inputs.points)):
                min_distance = (
                    _compute_distances(means, counts, c, inputs.points, row, distances) if c < len(means) else np.inf
                )
                relative_distance = min(min_distance / self.baseline_distance, MAX_MAGNITUDE)
                scores[0, row, c] = -TAIL_EXPONENT * np.log(np.float32(DISTANCE_OFFSET + relative_distance))

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        if n_classes > len(self.counts):
            self._add_classes(n_classes)
        means = self.means
        counts = self.counts
        points = inputs.points
        distances = np.empty(MEANS_PER_CLASS, np.float32)
        usable_count = min(max(MAX_TOTAL_MEANS // n_classes // SIMD_WIDTH, 1) * SIMD_WIDTH, MEANS_PER_CLASS)
        for row in range(len(y)):
            c = y[row]
            min_distance = _compute_distances(means, counts, c, points, row, distances)
            for k in range(MEANS_PER_CLASS):
                decayed_count = counts[c, k] * np.float32(1 - 1 / COUNT_WINDOW_ROWS)
                counts[c, k] = max(decayed_count, min(counts[c, k], np.float32(1e-20)))  # a used mean stays nonzero
            nearest = 0
            least_used = 0
            for k in range(MEANS_PER_CLASS - 1, -1, -1):
                if distances[k] == min_distance:
                    nearest = k
                if k < usable_count and counts[c, k] <= counts[c, least_used]:
                    least_used = k

            target = nearest
            rate = min(1.0, max(MIN_LEARNING_RATE * w[row], w[row] / (counts[c, nearest] + w[row])))
            if counts[c, nearest]:
                clipped_distance = min(min_distance, 10 * self.baseline_distance)
                self.baseline_distance += (clipped_distance + 1e-9 - self.baseline_distance) / BASELINE_WINDOW_ROWS
                if not counts[c, least_used] or min_distance > NEW_MEAN_DISTANCE_RATIO * self.baseline_distance:
                    target = least_used
                    rate = NEW_MEAN_STEP
                    counts[c, least_used] = 0
            counts[c, target] += w[row]
            for i in range(means.shape[1]):
                means[c, i, target] = means[c, i, nearest] + rate * (points[row, i] - means[c, i, nearest])

    def _add_classes(self, n_classes: int) -> None:
        self.means = pad_array(self.means, n_classes)
        self.counts = pad_array(self.counts, n_classes)

    def apply_basis_change(self, basis_change: BasisChange) -> None:
        means = np.matmul(basis_change.matrix, self.means) + basis_change.shift[:, None]
        self.means = means.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)


@inline_kernel
def _compute_distances(means: Array, counts: Array, class_index: int, points: Array, row: int, distances: Array) -> Any:
    """Fill `distances` with the squared distances from `points[row]` to a class's means, and return their minimum.

    The distance to an unused mean is infinite.
    """
    direction_count = means.shape[1]
    min_distances = broadcast_scalar(np.inf)
    for k in range(MEANS_PER_CLASS):
        distances[k] = 0 if counts[class_index, k] else np.inf
    for k in range(0, MEANS_PER_CLASS, SIMD_WIDTH):
        if not counts[class_index, k]:  # the means are used in order, so the remaining ones are unused too
            break
        even_sums = load_vector(distances, k, SIMD_WIDTH)
        odd_sums = broadcast_scalar(0)  # two sums, so that consecutive additions do not wait for each other
        for i in range(direction_count):
            offset = (class_index * direction_count + i) * MEANS_PER_CLASS + k
            differences = load_vector(means, offset, SIMD_WIDTH) - points[row, i]
            even_sums, odd_sums = odd_sums, even_sums + differences * differences
        sums = even_sums + odd_sums
        store_vector(distances, k, SIMD_WIDTH, sums)
        min_distances = min(min_distances, sums)
    return reduce_min(min_distances)
