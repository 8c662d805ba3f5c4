"""Streaming linear discriminant analysis (Hayes and Kanan, 2020) on the input features and on random features."""

import copy
from typing import ClassVar, Self

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.gemm import add_gram, add_product
from .._jit.simd import SIMD_WIDTH, add_scaled, broadcast_scalar, dot, load_vector, store_vector
from ..numerics import linalg
from ..numerics.arrays import Array, find_nonzero_indices, pad_array, splitmix64
from ..schema.block import LOCAL_ROLE, NUMBER_ROLE
from .base import Learner, LearnerInputs

MAX_FEATURES = 1664
"""The maximum number of random and input features together. Further input features share indices."""
FEATURE_ALIGNMENT = 64
"""The number of features is rounded up to a multiple of this, so that the loops over them have no remainder."""
TRANSPOSE_BLOCK_SIZE = 16
MAX_RANDOM_FEATURES = 768
RANDOM_FEATURES_PER_INPUT = 32
MIN_PROJECTION_TERMS = 4
MAX_PROJECTION_TERMS = 16
PROJECTION_SPARSITY = 16
"""A random projection is a signed sum of about one in this many numeric features (Li, Hastie and Church, 2006)."""
SHRINKAGE = 4.0
MIN_SHRINKAGE = 0.005
"""The covariance's diagonal is increased by the mean variance times `SHRINKAGE * rank / rows + MIN_SHRINKAGE`."""
FULL_SAMPLE_ROWS = 8192
"""After n rows, one block in `1 + n / FULL_SAMPLE_ROWS` updates the covariance, so its cost falls as it converges."""
FACTORIZATION_GROWTH_RATIO = 1.25
"""The covariance is factored again when the row count has grown by this factor."""
SOLVE_GROWTH_RATIO = 1.3
"""A class's weights are solved again when its count has grown by this factor."""
TAIL_EXPONENT = 4.0
"""A class whose discriminant is d below the maximum scores `-t * log(1 + d / t)` for this t, as under a Student t."""
MAX_SCORE_GAP = 60.0
"""The upper limit of that d."""

PROJECTION_TERM_DTYPE = np.dtype([("feature", np.int32), ("coefficient", np.float32)])


class StreamingLDA(Learner):
    """A mean for each class and one shared covariance, which do not depend on the order in which the classes arrive.

    With random features this is RanDumb (Prabhu and others, 2024). A random feature is the absolute value of an offset
    plus a sparse random projection. Below, `width` is the padded number of random and input features.

    Attributes
    ----------
    projection_terms : array of shape (n_random_features, n_terms)
        The input feature and the coefficient of each term of each random projection.
    scatter_and_cholesky : array of shape (width, width)
        The within-class scatter in the lower triangle, and the covariance's Cholesky factor above it; see `linalg`.
    means : array of shape (n_classes, width)
    weights : array of shape (width at the last factorisation, n_classes)
    projection_offsets : array of shape (n_random_features,)
    cholesky_diagonal : array of shape (width at the last factorisation,)
    biases : array of shape (n_classes,)
    class_counts : array of shape (n_classes,)
        The sum of each class's sample weights.
    class_counts_at_solve : array of shape (n_classes,)
        Each class's count when its weights were last solved.
    row_count, sampled_row_count, row_count_at_factorization : int
        The number of rows learned, added to the scatter, and learned before the last factorisation.
    scatter_weight : float
        The divisor that converts the scatter to a covariance.
    sample_budget : float
        In rows. A block is added to the scatter if this is positive after adding the block's length.
    degrees_of_freedom : float
        The covariance's effective degrees of freedom. The squared distance to a mean of n rows is overestimated by
        this divided by n, which the class's bias corrects (McLachlan, 1992).
    """

    score_channels: ClassVar = {"discriminant": 0.0}
    is_order_invariant: ClassVar = True
    projection_terms = np.zeros((0, 0), PROJECTION_TERM_DTYPE)
    scatter_and_cholesky = np.zeros((0, 0), np.float32)
    means = np.zeros((0, 0), np.float32)
    weights = np.zeros((0, 0), np.float32)
    projection_offsets = np.zeros(0, np.float32)
    cholesky_diagonal = np.zeros(0, np.float32)
    biases = np.zeros(0, np.float32)
    class_counts = np.zeros(0)
    class_counts_at_solve = np.zeros(0)
    row_count = 0
    sampled_row_count = 0
    row_count_at_factorization = 0
    scatter_weight = 0.0
    sample_budget = 0.0
    degrees_of_freedom = 0.0

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        biases = self.biases
        if not len(biases):
            return
        products = np.zeros((len(inputs.points), len(biases)), np.float32)
        add_product(products, self._compute_features(inputs, len(self.weights)).T, self.weights)
        for row in range(len(products)):
            max_score = np.float32(-np.inf)
            for c in range(len(biases)):
                max_score = max(max_score, products[row, c] + biases[c])
            for c in range(scores.shape[2]):
                gap = min(max_score - products[row, c] - biases[c], MAX_SCORE_GAP) if c < len(biases) else MAX_SCORE_GAP
                scores[0, row, c] = -TAIL_EXPONENT * np.log(np.float32(1 + gap / TAIL_EXPONENT))

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        """Update the means and the scatter by Welford's algorithm, then the factor and the weights if stale."""
        if not len(inputs.feature_roles):
            return
        if not self.row_count:
            self._sample_projections(inputs)
        n_features = len(self.projection_terms) + len(inputs.feature_roles)
        width = min(MAX_FEATURES, (n_features + FEATURE_ALIGNMENT - 1) // FEATURE_ALIGNMENT * FEATURE_ALIGNMENT)
        if width > len(self.scatter_and_cholesky) or n_classes > len(self.class_counts):
            self._resize_arrays(width, n_classes)
        features = self._compute_features(inputs, width)
        means = self.means
        class_counts = self.class_counts
        sampling_interval = 1 + self.row_count / FULL_SAMPLE_ROWS

        # Transpose the features. An unsigned index omits numba's check for negative indices.
        deviations = np.empty((len(y), width), np.float32)
        for start in range(0, width, TRANSPOSE_BLOCK_SIZE):
            for row in range(len(y)):
                for k in range(start, start + TRANSPOSE_BLOCK_SIZE):
                    deviations[row, np.uint64(k)] = features[np.uint64(k), row]

        # Update the means, and scale each deviation so that its outer product is the update of the scatter.
        block_weight = 0.0
        for row, class_index in enumerate(y):
            previous_count = class_counts[class_index]
            class_counts[class_index] = previous_count + w[row]
            step_size = w[row] / class_counts[class_index]
            deviation_scale = np.sqrt(sampling_interval * w[row] * previous_count / class_counts[class_index])
            for k in range(0, width, SIMD_WIDTH):
                mean = load_vector(means, class_index * width + k, SIMD_WIDTH)
                deviation = load_vector(deviations, row * width + k, SIMD_WIDTH) - mean
                store_vector(means, class_index * width + k, SIMD_WIDTH, mean + step_size * deviation)
                store_vector(deviations, row * width + k, SIMD_WIDTH, deviation_scale * deviation)
            if previous_count > 0:
                block_weight += w[row]

        self.sample_budget += len(y)
        if self.sample_budget > 0:
            add_gram(self.scatter_and_cholesky, deviations)
            self.sample_budget -= sampling_interval * len(y)
            self.scatter_weight += sampling_interval * block_weight
            self.sampled_row_count += len(y)
        self.row_count += len(y)
        if self.row_count >= FACTORIZATION_GROWTH_RATIO * self.row_count_at_factorization:
            self._factor_covariance()
        self._solve_weights()

    def _sample_projections(self, inputs: LearnerInputs) -> None:
        """Draw the random projections. A numeric feature's probability grows with its mean magnitude in `inputs`."""
        feature_indices, values, _ = inputs.fixed_scale_block
        numeric_indices = np.flatnonzero(inputs.feature_roles == NUMBER_ROLE)
        if not len(numeric_indices):
            return
        is_input_feature = feature_indices >= 0
        magnitudes = np.zeros(len(inputs.feature_roles))
        magnitudes[feature_indices[is_input_feature]] = np.abs(values[is_input_feature]).mean(1)
        sampling_weights = magnitudes[numeric_indices] + magnitudes[numeric_indices].mean() / 10 + 1e-9
        projection_count = min(MAX_RANDOM_FEATURES, RANDOM_FEATURES_PER_INPUT * len(numeric_indices))
        term_count = min(max(len(numeric_indices) // PROJECTION_SPARSITY, MIN_PROJECTION_TERMS), MAX_PROJECTION_TERMS)
        self.projection_terms = np.zeros((projection_count, term_count), PROJECTION_TERM_DTYPE)
        self.projection_offsets = np.zeros(projection_count, np.float32)
        self.projection_terms["feature"] = np.random.default_rng(0).choice(
            numeric_indices, self.projection_terms.shape, p=sampling_weights / sampling_weights.sum()
        )
        self._sample_coefficients()

    @kernel
    def _sample_coefficients(self) -> None:
        """Derive each projection's offset and coefficients from a hash of its index.

        Offsets are uniform in [-0.5, 0.5). A coefficient has a random sign, and a magnitude that is uniform in
        [0.5, 1.5) before it is divided by the square root of the number of terms.
        """
        for k, terms in enumerate(self.projection_terms):
            projection_hash = splitmix64(k)
            self.projection_offsets[k] = ((projection_hash >> 40) % 1024 / 512 - 1) / 2
            for m in range(len(terms)):
                # One hash supplies a byte for each of four terms.
                term_hash = projection_hash if m < 4 else splitmix64(projection_hash + m // 4)
                bits = term_hash >> 8 * (m % 4)
                magnitude = 0.5 + (bits >> 1) % 64 / 64
                sign = 1 - 2 * (bits & 1)
                terms[m].coefficient = magnitude * sign / np.sqrt(len(terms))

    def _resize_arrays(self, width: int, n_classes: int) -> None:
        self.scatter_and_cholesky = pad_array(pad_array(self.scatter_and_cholesky, width), width, axis=1)
        self.means = pad_array(pad_array(self.means, n_classes), width, axis=1)
        self.class_counts = pad_array(self.class_counts, n_classes)
        self.class_counts_at_solve = pad_array(self.class_counts_at_solve, n_classes)
        self.weights = pad_array(self.weights, n_classes, axis=1)
        self.biases = pad_array(self.biases, n_classes, fill_value=-1e4)

    @kernel
    def _compute_features(self, inputs: LearnerInputs, width: int) -> Array:
        """Return the random features followed by the input features, with shape (width, n_rows).

        Contrasts and context-local features are omitted. Input features that share an index are summed.
        """
        feature_indices, values, _ = inputs.fixed_scale_block
        roles = inputs.feature_roles
        row_count = len(inputs.points)
        terms = self.projection_terms
        offsets = self.projection_offsets
        projection_count = len(terms)
        features = np.empty((width, row_count), np.float32)
        features[projection_count:] = 0
        value_starts = np.empty(len(roles), np.int64)  # each feature's flat index in `values`, or -1
        value_starts[:] = -1
        for j, feature in enumerate(feature_indices):
            if feature >= 0 and roles[feature] != LOCAL_ROLE:
                value_starts[feature] = j * row_count
                output_index = projection_count + feature % (MAX_FEATURES - projection_count)
                if output_index < width:
                    add_scaled(features[output_index], 1.0, values[j])
        for k in range(projection_count):
            for i in range(0, row_count, 2 * SIMD_WIDTH):  # two vectors of rows at a time
                first_count = row_count - i
                second_count = first_count - SIMD_WIDTH
                first_sums = second_sums = broadcast_scalar(offsets[k])
                for m in range(terms.shape[1]):
                    start = value_starts[np.uint32(terms[k, m].feature)]
                    coefficient = terms[k, m].coefficient
                    if start >= 0:
                        first_sums += coefficient * load_vector(values, start + i, first_count)
                        second_sums += coefficient * load_vector(values, start + i + SIMD_WIDTH, second_count)
                store_vector(features, k * row_count + i, first_count, abs(first_sums))
                store_vector(features, k * row_count + i + SIMD_WIDTH, second_count, abs(second_sums))
        return features

    def _factor_covariance(self) -> None:
        """Factor the shrunk covariance, and mark all weights as stale. With too few rows it is taken as isotropic."""
        matrix = self.scatter_and_cholesky
        width = len(matrix)
        mean_variance = (float(matrix.trace()) / width + 1e-3) / (self.scatter_weight + 1e-3)
        shrinkage = SHRINKAGE * _compute_effective_rank(matrix) / (self.sampled_row_count + 1) + MIN_SHRINKAGE
        ridge = mean_variance * shrinkage + 1e-6
        self.cholesky_diagonal = np.full(width, (mean_variance + ridge) ** 0.5)
        self.weights = pad_array(self.weights, width)
        self.row_count_at_factorization = self.row_count
        self.class_counts_at_solve[:] = 0
        has_scatter = self.scatter_weight > 0  # false until a class has two rows
        if has_scatter and 8 * self.sampled_row_count >= width:
            linalg.factor_cholesky(matrix, 1 / self.scatter_weight, ridge, self.cholesky_diagonal)
        # Estimate the trace of the inverse from random sign vectors (Hutchinson, 1989).
        probes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (4, width))
        solutions = probes.copy()
        linalg.solve_cholesky(solutions, matrix, self.cholesky_diagonal)
        self.degrees_of_freedom = max(0.0, width - ridge * float((solutions * probes).sum()) / len(probes))

    @kernel
    def _solve_weights(self) -> None:
        """Solve the weights and the bias of each class whose count has grown by `SOLVE_GROWTH_RATIO`."""
        class_counts = self.class_counts
        counts_at_solve = self.class_counts_at_solve
        means = self.means
        weights = self.weights
        width = len(self.cholesky_diagonal)
        is_stale = np.empty(len(class_counts), np.bool_)
        for c in range(len(class_counts)):
            is_stale[c] = class_counts[c] > SOLVE_GROWTH_RATIO * counts_at_solve[c]
        stale_classes = find_nonzero_indices(is_stale)
        if not len(stale_classes):
            return
        solutions = np.zeros((len(stale_classes), width), np.float32)
        for i, c in enumerate(stale_classes):
            add_scaled(solutions[i], 1.0, means[c])
        linalg.solve_cholesky(solutions, self.scatter_and_cholesky, self.cholesky_diagonal)
        for i, c in enumerate(stale_classes):
            squared_norm = dot(solutions[i], means[c])
            self.biases[c] = (self.degrees_of_freedom / (class_counts[c] + 1) - squared_norm) / 2
            counts_at_solve[c] = class_counts[c]
            for k in range(width):
                weights[k, c] = solutions[i, k]

    def create_frozen_copy(self) -> Self:
        """Return a copy without the scatter and the means, which only training uses."""
        replacements = {id(array): array[:0].copy() for array in (self.scatter_and_cholesky, self.means)}
        return copy.deepcopy(self, replacements)


@kernel
def _compute_effective_rank(matrix: Array) -> float:
    """Return `trace(S) ** 2 / trace(S @ S)` for the symmetric S in the lower triangle of `matrix`."""
    trace = 0.0
    sum_of_squares = 1e-30
    for i in range(len(matrix)):
        trace += matrix[i, i]
        sum_of_squares += np.float64(matrix[i, i]) ** 2
        for j in range(i):
            sum_of_squares += 2 * np.float64(matrix[i, j]) ** 2
    return trace * trace / sum_of_squares
