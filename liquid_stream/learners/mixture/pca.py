"""Streaming principal component analysis, which finds the low-dimensional subspace of the mixture."""

from typing import NamedTuple

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.gemm import add_projection, multiply_matrices
from ..._jit.simd import add_scaled, dot
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, pad_array
from ...schema.block import Block

MAX_DIRECTIONS = 48
OVERSAMPLING_DIRECTIONS = 16
"""Further directions that are only sketched, so that a refit finds a direction whose variance has grown."""
SKETCH_ROWS = 4096
"""The number of rows before a refit that suffices to choose the directions."""
MIN_RECENT_WEIGHT = 0.05
"""The minimum weight of the recent rows in a refit. The mixture's components have the remaining weight."""


class BasisChange(NamedTuple):
    """The affine map of points to new principal directions: `new_point = matrix @ old_point + shift`.

    Attributes
    ----------
    matrix : array of shape (n_new_directions, n_old_directions)
    shift : array of shape (n_new_directions,)
    residual_covariance : array of shape (n_new_directions, n_new_directions)
        The covariance outside the old subspace, which the components have not observed.
    """

    matrix: Array
    shift: Array
    residual_covariance: Array

    @classmethod
    def from_no_directions(cls, direction_count: int) -> BasisChange:
        """Return the basis change that gives an empty learner `direction_count` directions."""
        return cls(
            np.zeros((direction_count, 0), np.float32),
            np.zeros(direction_count, np.float32),
            np.zeros((direction_count, direction_count), np.float32),
        )


class StreamingPCA(JitStruct):
    """Maps inputs to points: their principal components or, with at most `MAX_DIRECTIONS` features, the centred inputs.

    It stores no rows. Between refits it accumulates a sketch: the inputs' second moments times the directions. A refit
    is one step of the power method with the Nyström approximation (Tropp and others, 2017).

    Attributes
    ----------
    basis : array of shape (n_features, n_directions)
    oversampling_basis : array of shape (n_features, n_oversampling_directions)
    sketch : array of shape (n_features, n_directions + n_oversampling_directions)
        The sum of `outer(x, x @ both_bases)` since the last refit. It has no rows if the inputs are not reduced.
    input_mean : array of shape (n_features,)
        The input that maps to the origin.
    projected_mean : array of shape (n_directions,)
        `input_mean @ basis`.
    input_sums : array of shape (len(sketch),)
        The sum of the rows in the sketch.
    sketch_row_count : int
    excluded_mask : array of shape (n_features,) or (0,)
        The features to omit. It is empty if there are none.
    """

    basis: Array = np.zeros((0, 0), np.float32)
    oversampling_basis: Array = np.zeros((0, 0), np.float32)
    sketch: Array = np.zeros((0, 0), np.float32)
    input_mean = np.zeros(0, np.float32)
    projected_mean = np.zeros(0, np.float32)
    input_sums = np.zeros(0, np.float32)
    sketch_row_count = 0
    excluded_mask = np.zeros(0, bool)

    @property
    def direction_count(self) -> int:
        return len(self.projected_mean)

    def exclude_features(self, excluded_mask: Array) -> bool:
        """Set `excluded_mask`, and return whether it changed for a feature that existed at the last refit."""
        fitted_count = len(self.input_mean)
        previous_mask = pad_array(self.excluded_mask, fitted_count)
        has_changed = not np.array_equal(previous_mask[:fitted_count], excluded_mask[:fitted_count])
        self.excluded_mask = excluded_mask if excluded_mask.any() else excluded_mask[:0]
        return has_changed

    @kernel
    def drop_excluded_features(self, inputs: Block) -> Block:
        return inputs.drop_features(self.excluded_mask) if len(self.excluded_mask) else inputs

    @kernel
    def project_block(self, inputs: Block) -> Array:
        """Return the points of `inputs`, with shape (n_rows, n_directions)."""
        points = np.zeros((inputs.values.shape[1], self.direction_count), np.float32)
        add_projection(points, inputs.feature_indices, inputs.values, self.basis)
        for row in range(len(points)):
            add_scaled(points[row], -1.0, self.projected_mean)
        return points

    @kernel
    def compute_residuals(self, inputs: Block, points: Array) -> Array:
        """Return each row's squared distance from the subspace, given its projection in `points`."""
        feature_indices, values, _ = inputs
        input_mean = self.input_mean
        residuals = np.zeros(len(points), np.float32)
        absent_squares = dot(input_mean, input_mean)  # becomes the contribution of the features that the block lacks
        for j, feature in enumerate(feature_indices):
            mean = input_mean[feature] if feature < len(input_mean) else np.float32(0)
            absent_squares -= mean * mean
            for i in range(len(residuals)):
                residuals[i] += (values[j, i] - mean) * (values[j, i] - mean)
        for i in range(len(residuals)):
            point = points[i]
            residuals[i] = max(residuals[i] - dot(point, point) + absent_squares, np.float32(0))
        return residuals

    @kernel
    def update_sketch(self, inputs: Block, points: Array) -> None:
        """Add the rows of `inputs`, whose projections are `points`, to the sketch."""
        feature_indices, values, _ = inputs
        sketch = self.sketch
        input_sums = self.input_sums
        direction_count = self.direction_count
        if not len(sketch):
            return
        self.sketch_row_count += len(points)
        projections = np.zeros((len(points), sketch.shape[1]), np.float32)  # on both bases, and not centred
        add_projection(projections[:, direction_count:], feature_indices, values, self.oversampling_basis)
        for i in range(len(points)):
            principal_projection = projections[i, :direction_count]
            add_scaled(principal_projection, 1.0, points[i])
            add_scaled(principal_projection, 1.0, self.projected_mean)
        products = multiply_matrices(values, projections)
        for j, feature in enumerate(feature_indices):
            if feature < len(sketch):
                add_scaled(sketch[feature], 1.0, products[j])
                feature_sum = np.float32(0)
                for i in range(len(points)):
                    feature_sum += values[j, i]
                input_sums[feature] += feature_sum

    def refit_basis(
        self,
        gain: Array,
        shift: Array,
        inputs: Block,
        mixture_mean: Array,
        mixture_covariance: Array,
        mixture_row_count: float,
        noise_statistics: Array,
        rng: np.random.Generator,
    ) -> BasisChange:
        """Fit the directions to the mixture and the recent rows together, and reset the sketch.

        Parameters
        ----------
        gain, shift : arrays of shape (n_features,)
            The change of scale since the last refit: `new_input = old_input * gain + shift`.
        inputs : Block
            The current block, on the new scale.
        mixture_mean, mixture_covariance, mixture_row_count
            The pooled moments of the mixture's components in the old basis, and the number of rows that they represent.
        noise_statistics : array of NOISE_STATISTICS_DTYPE
            The mean and variance that the components assume for a feature that is no longer excluded as noise.
        rng : Generator

        Returns
        -------
        BasisChange
            The map from the old points to the new ones.
        """
        # 1. Express the old subspace on the new scale.
        n_features = len(gain)
        is_included = ~pad_array(self.excluded_mask, n_features)
        included_count = int(np.count_nonzero(is_included))
        gain = gain * is_included
        shift = shift * is_included
        noise_statistics = pad_array(noise_statistics, n_features)
        padded_basis = pad_array(self.basis, n_features)
        is_newly_included = is_included & ~padded_basis.any(1)
        old_basis = padded_basis * gain[:, None]
        old_origin = pad_array(self.input_mean, n_features) + is_newly_included * noise_statistics["mean"]
        old_origin = old_origin * gain + shift
        origin = old_origin + old_basis @ mixture_mean

        # 2. Choose the new directions.
        oversampling_basis: Array
        if included_count <= MAX_DIRECTIONS:
            # New features are centred immediately, to preserve float32 precision.
            is_new = inputs.feature_indices >= len(self.input_mean)
            new_indices = inputs.feature_indices[is_new]
            origin[new_indices] = old_origin[new_indices] = inputs.values[is_new].mean(1)
            basis = np.arange(n_features)[:, None] == np.flatnonzero(is_included)
            oversampling_basis = np.zeros((n_features, 0))
            sketched_feature_count = 0
            residual_variance = 0
        else:
            recent_factor, recent_mean, recent_row_count = self._estimate_recent_moments(gain, shift, inputs)
            min_recent_weight = MIN_RECENT_WEIGHT * min(1, recent_row_count / 256)
            recent_weight = max(min_recent_weight, recent_row_count / (recent_row_count + mixture_row_count))
            eigenvalues, eigenvectors = np.linalg.eigh(mixture_covariance)
            mixture_factor = (eigenvectors * np.sqrt(eigenvalues.clip(0) * (1 - recent_weight))).astype(np.float32)
            mean_difference = recent_mean - origin
            # `factor @ factor.T` is the covariance of the weighted union of the mixture and the recent rows.
            factor = np.hstack(
                [
                    old_basis @ mixture_factor,
                    recent_factor * recent_weight**0.5,
                    mean_difference[:, None] * (recent_weight * (1 - recent_weight)) ** 0.5,
                ],
                dtype=np.float32,
            )
            origin = origin + recent_weight * mean_difference
            total_count = min(included_count, MAX_DIRECTIONS + OVERSAMPLING_DIRECTIONS)
            included_directions, variances = _compute_principal_directions(factor[is_included], total_count, rng)
            directions = np.zeros((n_features, total_count), np.float32)
            directions[is_included] = included_directions
            basis = directions[:, :MAX_DIRECTIONS]
            oversampling_basis = directions[:, MAX_DIRECTIONS:]
            # A random perturbation lets the sketch detect inputs that are orthogonal to all current directions.
            perturbation = 0.3 * n_features**-0.5 * rng.standard_normal(oversampling_basis.shape, np.float32)
            oversampling_basis = oversampling_basis + perturbation
            sketched_feature_count = n_features
            residual_variance = variances[MAX_DIRECTIONS - 1]

        # 3. Store them. Assigning a field converts it to float32.
        self.basis = basis
        self.oversampling_basis = oversampling_basis
        self.input_mean = origin
        self.projected_mean = self.input_mean @ self.basis
        self.sketch = np.zeros((sketched_feature_count, self.direction_count + oversampling_basis.shape[1]), np.float32)
        self.input_sums = np.zeros(sketched_feature_count, np.float32)
        self.sketch_row_count = 0

        # 4. Estimate the covariance in the part of the new subspace that the old one did not span.
        overlap = self.basis.T @ (old_basis / np.linalg.norm(old_basis, axis=0).clip(1e-30))
        eigenvalues, eigenvectors = np.linalg.eigh(np.eye(self.direction_count) - overlap @ overlap.T)
        residual_covariance = (eigenvectors * eigenvalues.clip(0) * residual_variance) @ eigenvectors.T
        noise_variances = noise_statistics["variance"][is_newly_included]
        residual_covariance += (self.basis[is_newly_included].T * noise_variances) @ self.basis[is_newly_included]
        return BasisChange(
            matrix=self.basis.T @ old_basis,
            shift=(old_origin - self.input_mean) @ self.basis,
            residual_covariance=residual_covariance.astype(np.float32),
        )

    def _estimate_recent_moments(self, gain: Array, shift: Array, inputs: Block) -> tuple[Array, Array, int]:
        """Estimate the moments of the recent rows on the new scale, from the sketch or from the block `inputs`.

        Returns
        -------
        factor : array of shape (n_features, rank)
            `factor @ factor.T` approximates the covariance.
        mean : array of shape (n_features,)
        row_count : int
        """
        feature_indices, values, _ = inputs
        n_features = len(gain)
        block_row_count = values.shape[1]
        mean: Array
        if self.sketch_row_count <= block_row_count:  # the block is more informative than the sketch
            mean = np.zeros(n_features, np.float32)
            mean[feature_indices] = values.mean(1)
            factor = np.zeros((n_features, block_row_count), np.float32)
            factor[feature_indices] = (values - mean[feature_indices, None]) / block_row_count**0.5
            return factor, mean, block_row_count
        directions = np.hstack([self.basis, self.oversampling_basis])
        mean = self.input_sums / self.sketch_row_count
        centred_sketch = self.sketch / self.sketch_row_count - np.outer(mean, mean @ directions)
        # The Nyström approximation.
        eigenvalues, eigenvectors = np.linalg.eigh((directions.T @ centred_sketch).astype(float))
        is_significant = eigenvalues > 1e-4 * max(eigenvalues[-1], 1e-6)
        whitening = eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant])
        factor = centred_sketch @ whitening.astype(np.float32)
        rescaled_factor = pad_array(factor, n_features) * gain[:, None]
        rescaled_mean = pad_array(mean, n_features) * gain + shift
        return rescaled_factor, rescaled_mean, self.sketch_row_count


def _compute_principal_directions(factor: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the `count` leading eigenvectors of `factor @ factor.T`, as columns, and their eigenvalues.

    If the rank is below `count`, the remaining columns are random orthonormal directions with eigenvalue zero.
    """
    eigenvalues, eigenvectors = np.linalg.eigh((factor.T @ factor).astype(float))
    leading_indices = np.flatnonzero(eigenvalues > 1e-5 * max(eigenvalues[-1], 1e-6))[::-1][:count]
    directions = factor @ (eigenvectors[:, leading_indices] / np.sqrt(eigenvalues[leading_indices])).astype(np.float32)
    if len(leading_indices) < count:
        random_directions = rng.standard_normal((len(factor), count - len(leading_indices)), np.float32)
        directions = np.linalg.qr(np.hstack([directions, random_directions]))[0]
    return directions, pad_array(eigenvalues[leading_indices], count)
