"""Test whether rows with equal values agree on the label much more than rows with adjacent values do.

The excess is the nugget effect of geostatistics (Matheron, 1963). A row's residual is its one-hot label minus the base
rates, and each covariance here is the mean dot product of the residuals of two rows.
"""

import numpy as np

from .._jit.dispatcher import kernel
from ..numerics.arrays import Array

MIN_Z_SCORE = 3.5
MIN_NUGGET_RATIO = 0.5
"""The nugget's minimum share of the variance of the label rates between values."""
MIN_EXPLAINED_VARIANCE = 0.02
"""The nugget's minimum share of the variance of the labels."""
MAX_VALUE_WEIGHT = 32
"""A value's weight is its count up to this limit, so that a very frequent value, such as zero, does not dominate."""

_ROUNDING_TOLERANCE = 1e-9


@kernel
def has_nugget_effect(class_counts: Array) -> bool:
    """Test `class_counts`, of shape (n_values, n_classes), which is in ascending order of value."""
    counts, mean_residuals, variances = _compute_residuals(class_counts)
    nugget = 0.0
    nugget_variance = 0.0  # its sampling variance, if the labels were independent of the values
    between_value_variance = 0.0
    label_variance = 0.0
    for i in range(1, len(counts) - 1):
        if counts[i] < 2:
            continue
        squared_norm = 0.0
        adjacent_covariance = 0.0
        for k in range(class_counts.shape[1]):
            squared_norm += mean_residuals[i, k] ** 2
            adjacent_covariance += mean_residuals[i, k] * (mean_residuals[i - 1, k] + mean_residuals[i + 1, k]) / 2
        equal_covariance = (counts[i] * squared_norm - variances[i]) / (counts[i] - 1)
        adjacent_variance = (variances[i - 1] / counts[i - 1] + variances[i + 1] / counts[i + 1]) / 2
        term_variance = variances[i] / counts[i] * (2 * variances[i] / (counts[i] - 1) + adjacent_variance)

        weight = min(counts[i] - 1, MAX_VALUE_WEIGHT)
        nugget += weight * (equal_covariance - adjacent_covariance)
        nugget_variance += weight**2 * term_variance
        between_value_variance += weight * equal_covariance
        label_variance += weight * variances[i]
    return bool(
        nugget > max(MIN_Z_SCORE * np.sqrt(nugget_variance), _ROUNDING_TOLERANCE)
        and nugget > MIN_NUGGET_RATIO * between_value_variance
        and nugget > MIN_EXPLAINED_VARIANCE * label_variance
    )


@kernel
def _compute_residuals(class_counts: Array) -> tuple[Array, Array, Array]:
    """Return each value's row count, the mean of its residuals, and the mean of their squared norms."""
    n_values, n_classes = class_counts.shape
    counts = np.zeros(n_values)
    weighted_rates = np.zeros(n_classes)
    total_weight = 0.0
    for i in range(n_values):
        counts[i] = class_counts[i].sum()
        weight = min(counts[i], MAX_VALUE_WEIGHT)
        total_weight += weight
        for k in range(n_classes):
            weighted_rates[k] += weight * (class_counts[i, k] / counts[i])

    mean_residuals = np.empty((n_values, n_classes))
    variances = np.zeros(n_values)
    for i in range(n_values):
        for k in range(n_classes):
            rate = class_counts[i, k] / counts[i]
            base_rate = weighted_rates[k] / total_weight
            mean_residuals[i, k] = rate - base_rate
            variances[i] += rate * (1 - base_rate) ** 2 + (1 - rate) * base_rate**2
    return counts, mean_residuals, variances
