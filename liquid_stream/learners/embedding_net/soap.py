"""SOAP (Vyas and others, 2024): Adam in the eigenbasis of Shampoo's preconditioner."""

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.gemm import add_gram, add_product, multiply_matrices
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, pad_array
from ...numerics.parallel import limit_blas_threads

BLOCK_SIZE = 128
FIRST_MOMENT_DECAY = 0.5
SECOND_MOMENT_DECAY = 0.99
COVARIANCE_DECAY = 0.98
COVARIANCE_INTERVAL_STEPS = 2
MAX_BASIS_INTERVAL_STEPS = 64
"""The eigenbases are recomputed whenever the step count has doubled, and at least this often."""
EPSILON = 1e-6
_SUBNORMAL_GUARD = 1e-25

_BLOCKS = np.zeros((0, BLOCK_SIZE, BLOCK_SIZE), np.float32)


class SoapOptimizer(JitStruct):
    """The optimiser of a matrix with `BLOCK_SIZE` columns, which it treats as independent square blocks of rows.

    Attributes
    ----------
    left_covariances, right_covariances : ndarray of shape (n_blocks, BLOCK_SIZE, BLOCK_SIZE)
        The decayed sums of G @ G.T and G.T @ G over each block's gradients G.
    left_bases, right_bases : ndarray of shape (n_blocks, BLOCK_SIZE, BLOCK_SIZE)
        Their eigenvectors, in columns.
    first_moments, second_moments : ndarray of shape (n_blocks, BLOCK_SIZE, BLOCK_SIZE)
        Adam's moments of the rotated gradients.
    step_counts, basis_step_counts : ndarray of shape (n_blocks,)
        Each block's number of steps, now and when its eigenbases were last computed.
    """

    left_covariances = _BLOCKS
    right_covariances = _BLOCKS
    left_bases = _BLOCKS
    right_bases = _BLOCKS
    first_moments = _BLOCKS
    second_moments = _BLOCKS
    step_counts = np.zeros(0, np.int64)
    basis_step_counts = np.zeros(0, np.int64)

    def resize_blocks(self, block_count: int) -> None:
        for name in self._saved_attributes:
            setattr(self, name, pad_array(getattr(self, name), block_count))

    @kernel
    def convert_to_directions(self, gradients: Array) -> None:
        """Replace `gradients`, of shape (n_blocks * BLOCK_SIZE, BLOCK_SIZE), with the preconditioned directions.

        A block whose gradient is zero takes no step.
        """
        for block in range(len(self.step_counts)):
            gradient = gradients[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]
            has_gradient = False
            for value in gradient.flat:
                has_gradient |= value != 0
            if has_gradient:
                self._convert_block(block, gradient)

    @kernel
    def _convert_block(self, block: int, gradient: Array) -> None:
        self.step_counts[block] += 1
        step = self.step_counts[block]
        basis_step = self.basis_step_counts[block]
        is_basis_due = step - basis_step >= min(basis_step, MAX_BASIS_INTERVAL_STEPS)
        transposed = np.empty((BLOCK_SIZE, BLOCK_SIZE), np.float32)
        if is_basis_due or step % COVARIANCE_INTERVAL_STEPS == 0:
            transpose_block(gradient, transposed)
            _accumulate_gram(self.left_covariances[block], transposed)
            _accumulate_gram(self.right_covariances[block], gradient)
        if is_basis_due:
            self._update_bases(block)

        left_basis = self.left_bases[block]
        right_basis = self.right_bases[block]
        rotated = multiply_matrices(multiply_matrices(left_basis.T, gradient), right_basis)
        _apply_adam(rotated, self.first_moments[block], self.second_moments[block], step)
        transpose_block(right_basis, transposed)
        gradient[:] = 0
        add_product(gradient, multiply_matrices(left_basis, rotated), transposed)

    def _update_bases(self, block: int) -> None:
        """Recompute a block's eigenbases, and convert its moments to them."""
        with limit_blas_threads():
            left_basis = np.linalg.eigh(self.left_covariances[block]).eigenvectors
            right_basis = np.linalg.eigh(self.right_covariances[block]).eigenvectors
            left_rotation = left_basis.T @ self.left_bases[block]
            right_rotation = self.right_bases[block].T @ right_basis
            self.first_moments[block] = left_rotation @ self.first_moments[block] @ right_rotation
            self.second_moments[block] = left_rotation**2 @ self.second_moments[block] @ right_rotation**2
        self.left_bases[block] = left_basis
        self.right_bases[block] = right_basis
        self.basis_step_counts[block] = self.step_counts[block]


@kernel
def _apply_adam(gradient: Array, first_moment: Array, second_moment: Array, step: int) -> None:
    """Update both moments, and replace `gradient` with Adam's bias-corrected direction."""
    first_correction = np.float32(1 / (1 - FIRST_MOMENT_DECAY**step))
    second_correction = np.float32(1 / (1 - SECOND_MOMENT_DECAY**step))
    guard = np.float32(_SUBNORMAL_GUARD)
    for i in range(BLOCK_SIZE):
        for j in range(BLOCK_SIZE):
            value = gradient[i, j] if abs(gradient[i, j]) > np.float32(1e-12) else np.float32(0)
            first = first_moment[i, j] + np.float32(1 - FIRST_MOMENT_DECAY) * (value - first_moment[i, j]) + guard
            second = second_moment[i, j] + np.float32(1 - SECOND_MOMENT_DECAY) * (value * value - second_moment[i, j])
            first_moment[i, j] = first
            second_moment[i, j] = second + guard
            direction = first * first_correction / (np.sqrt(second * second_correction) + np.float32(EPSILON))
            gradient[i, j] = direction if abs(direction) > np.float32(1e-12) else np.float32(0)


@kernel
def _accumulate_gram(covariance: Array, matrix: Array) -> None:
    """Decay `covariance`, and add `matrix.T @ matrix` to its lower triangle, which is all that `eigh` reads."""
    for i in range(BLOCK_SIZE):
        for j in range(BLOCK_SIZE):
            value = covariance[i, j]
            covariance[i, j] = np.float32(COVARIANCE_DECAY) * value if abs(value) > _SUBNORMAL_GUARD else np.float32(0)
    add_gram(covariance, matrix)


@kernel
def transpose_block(matrix: Array, transposed: Array) -> None:
    """Copy `matrix.T` to `transposed`."""
    for start in range(0, BLOCK_SIZE, 16):  # in strips, which stay in the first-level cache
        for j in range(BLOCK_SIZE):
            for i in range(16):
                transposed[j, np.uint64(start + i)] = matrix[np.uint64(start + i), j]
