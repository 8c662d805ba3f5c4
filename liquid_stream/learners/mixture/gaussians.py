"""A Gaussian as two flat vectors, so that learning a point is one addition and scoring it is one dot product.

The quadratic terms of a point z of length k are its coordinates, followed by all their pairwise products: the element
at `(offset + 1) * k + i` is `z[i] * z[(i + offset) % k]`, for offsets from 0 to k // 2.

A Gaussian's moments are the mean quadratic terms of its points. Its quadratic form is the vector for which
`form @ terms + constant` is the squared Mahalanobis distance.
"""

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.simd import SIMD_WIDTH, add_scaled, dot, load_vector, store_vector
from ...numerics.arrays import Array

_POWER_ITERATIONS = 8


def count_quadratic_terms(size: int) -> int:
    return (size // 2 + 2) * size


@inline_kernel
def _wrap_index(index: int, size: int) -> int:
    """Return `index % size` for an index below `2 * size`, without a division."""
    return index if index < size else index - size


@kernel
def expand_quadratic_terms(point: Array, terms: Array) -> None:
    """Write the quadratic terms of `point` to `terms`."""
    size = len(point)
    repeated_point = np.empty(2 * size, np.float32)  # each rotation of the point is a contiguous slice of this
    for i in range(size):
        terms[i] = repeated_point[i] = repeated_point[size + i] = point[i]
    for i in range(0, size, SIMD_WIDTH):
        count = size - i
        coordinates = load_vector(point, i, count)
        for offset in range(size // 2 + 1):
            products = coordinates * load_vector(repeated_point, offset + i, count)
            store_vector(terms, (offset + 1) * size + i, count, products)


@kernel
def compute_covariance(moments: Array, size: int) -> Array:
    """Return the covariance, of shape (size, size), of the Gaussian with these `moments`."""
    covariance = np.empty((size, size), np.float32)
    for offset in range(size // 2 + 1):
        for i in range(size):
            j = _wrap_index(i + offset, size)
            covariance[i, j] = covariance[j, i] = moments[(offset + 1) * size + i] - moments[i] * moments[j]
    return covariance


@kernel
def set_moments(moments: Array, mean: Array, covariance: Array) -> None:
    """Fill `moments` for the Gaussian with this `mean` and `covariance`."""
    size = len(mean)
    expand_quadratic_terms(mean, moments)
    for offset in range(size // 2 + 1):
        for i in range(size):
            moments[(offset + 1) * size + i] += covariance[i, _wrap_index(i + offset, size)]


@kernel
def set_quadratic_form(form: Array, mean: Array, covariance: Array, ridge: float) -> tuple[float, float]:
    """Fill `form` for the Gaussian with this `mean` and the covariance `covariance + ridge * I`.

    `covariance` is overwritten.

    Returns
    -------
    constant : float
        The form's constant, or -1 if the matrix is not positive definite because of rounding error.
    log_determinant : float
    """
    size = len(mean)
    for i in range(size):
        covariance[i, i] += ridge

    # Gauss-Jordan inversion in place.
    precision = covariance
    pivot_row = np.empty(size, np.float32)
    log_determinant = 0.0
    for k in range(size):
        pivot = precision[k, k]
        if pivot < ridge / 2:
            return -1.0, 0.0
        log_determinant += np.log(pivot)
        precision[k, k] = 1
        for j in range(size):
            pivot_row[j] = precision[k, j] / pivot
        for i in range(size):
            factor = precision[i, k]
            add_scaled(precision[i], -factor, pivot_row)
            precision[i, k] = -factor * pivot_row[k]
        for j in range(size):
            precision[k, j] = pivot_row[j]

    constant = 0.0
    for i in range(size):
        weighted_mean = dot(precision[i], mean)
        form[i] = -2 * weighted_mean
        constant += weighted_mean * mean[i]
    for offset in range(size // 2 + 1):
        # A term represents two symmetric elements, except on the diagonal and where the offset lists each pair twice.
        multiplicity = 1 if offset == 0 or 2 * offset == size else 2
        for i in range(size):
            form[(offset + 1) * size + i] = multiplicity * precision[i, _wrap_index(i + offset, size)]
    return max(constant, 0.0), log_determinant


@kernel
def find_principal_axis(covariance: Array) -> tuple[Array, float]:
    """Approximate the unit eigenvector with the largest variance by power iteration. Return it and that variance."""
    size = len(covariance)
    max_variance_index = 0
    for i in range(size):
        if covariance[i, i] > covariance[max_variance_index, max_variance_index]:
            max_variance_index = i
    axis = np.zeros(size, np.float32)
    axis[max_variance_index] = 1
    product = np.empty(size, np.float32)
    variance = 0.0
    for _ in range(_POWER_ITERATIONS):
        for i in range(size):
            product[i] = dot(covariance[i], axis)
        variance = float(dot(product, axis))
        norm = np.sqrt(dot(product, product)) + np.float32(1e-20)
        for i in range(size):
            axis[i] = product[i] / norm
    return axis, variance
