"""Cholesky factorisation and solution of a symmetric system.

The matrix and its factor share one square array. The lower triangle, including the diagonal, holds the symmetric
matrix. The strict upper triangle holds the Cholesky factor U, whose diagonal is stored in a separate vector.
"""

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.gemm import add_product
from .._jit.simd import add_scaled, dot
from .arrays import Array

_FACTOR_BLOCK_SIZE = 32
_SOLVE_BLOCK_SIZE = 16


@kernel
def factor_cholesky(matrix: Array, scale: float, ridge: float, diagonal: Array) -> None:
    """Compute the upper triangular U with `U.T @ U = scale * matrix + ridge * I`, one panel of rows at a time.

    U is written to the strict upper triangle of `matrix`, of shape (n, n), and to `diagonal`, of shape (n,).
    """
    size = len(matrix)
    panel = np.empty((_FACTOR_BLOCK_SIZE, size), np.float32)  # negated, so that each update is an addition
    for start in range(0, size, _FACTOR_BLOCK_SIZE):
        stop = min(start + _FACTOR_BLOCK_SIZE, size)
        for j in range(start, size):
            for i in range(start, stop):
                panel[i - start, j] = -scale * matrix[j, i]
        add_product(panel[: stop - start, start:], matrix[:start, start:stop].T, matrix[:start, start:])
        for i in range(start, stop):
            panel_row = panel[i - start, i:]
            for k in range(start, i):
                add_scaled(panel_row, matrix[k, i], matrix[k, i:])
            diagonal[i] = np.sqrt(ridge + max(-panel_row[0], 0))  # negative only through rounding error
            matrix[i, i + 1 :] = 0
            add_scaled(matrix[i, i + 1 :], -1 / diagonal[i], panel_row[1:])


@kernel
def solve_cholesky(vectors: Array, matrix: Array, diagonal: Array) -> None:
    """Multiply each row of `vectors` by the inverse of `U.T @ U`, in place.

    Parameters
    ----------
    vectors : array of shape (n_vectors, n)
    matrix : array of shape (m, m)
        The output of `factor_cholesky`. It may have been padded since then, so m >= n.
    diagonal : array of shape (n,)
        The diagonal of U.
    """
    size = len(diagonal)
    # Forward substitution, which leaves the intermediate solution negated.
    for start in range(0, size, _SOLVE_BLOCK_SIZE):
        stop = min(start + _SOLVE_BLOCK_SIZE, size)
        for i in range(start, stop):
            for row in range(len(vectors)):
                vectors[row, i] /= -diagonal[i]
                add_scaled(vectors[row, i + 1 : stop], vectors[row, i], matrix[i, i + 1 :])
        add_product(vectors[:, stop:], vectors[:, start:stop], matrix[start:stop, stop:size])
    # Back substitution.
    for i in range(size - 1, -1, -1):
        for row in range(len(vectors)):
            solved_sum = dot(vectors[row, i + 1 :], matrix[i, i + 1 :])
            vectors[row, i] = -(vectors[row, i] + solved_sum) / diagonal[i]
