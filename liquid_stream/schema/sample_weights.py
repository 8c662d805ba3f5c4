"""Validation and normalization of sample weights."""

from collections.abc import Sized
from typing import Any

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.struct import JitStruct
from ..errors import InputError
from ..numerics.arrays import Array
from ..parsing.values import MAX_MAGNITUDE

MIN_RELATIVE_WEIGHT = 1e-9
MAX_RELATIVE_WEIGHT = 1000.0
"""A weight is clipped to this multiple of the geometric mean, so that one outlier cannot outweigh the whole stream."""
MAX_MEAN_RATIO = 30.0
"""The limit on the mean over the geometric mean. It corrects for an outlier among the very first weights."""
MIN_POSITIVE_WEIGHT = 1e-300
"""A smaller positive weight is raised to this, because the reciprocal of the mean weight could overflow."""


class WeightNormalizer(JitStruct):
    """Divides sample weights by their running mean, so that their scale has no effect.

    Attributes
    ----------
    total_weight : float
        The sum of all weights so far.
    total_log_weight : float
        The sum of their logarithms, before clipping.
    row_count : int
        The number of weights so far.
    """

    total_weight = 0.0
    total_log_weight = 0.0
    row_count = 0

    def normalize_weights(self, weights: Array | None, row_count: int) -> Array:
        """Update the mean, and return `weights` divided by it. None stands for `row_count` weights of 1."""
        if weights is None:
            return self.normalize_unit_weights(row_count)
        return self._update_and_rescale(np.array(weights))

    @kernel
    def normalize_unit_weights(self, row_count: int) -> Array:
        weights = np.empty(row_count)
        weights[:] = 1
        return self._update_and_rescale(weights)

    @kernel
    def _update_and_rescale(self, weights: Array) -> Array:
        """Clip `weights`, add them to the mean, and divide them by it, in place."""
        if not len(weights):
            return weights
        for weight in weights:
            self.total_log_weight += np.log(weight) if weight != 1 else 0.0
        self.row_count += len(weights)
        geometric_mean = np.exp(self.total_log_weight / self.row_count)
        for row in range(len(weights)):
            weights[row] = min(weights[row], MAX_RELATIVE_WEIGHT * geometric_mean)
            self.total_weight += weights[row]
        self.total_weight = min(self.total_weight, MAX_MEAN_RATIO * geometric_mean * self.row_count)
        for row in range(len(weights)):
            weights[row] = max(weights[row] * self.row_count / self.total_weight, MIN_RELATIVE_WEIGHT)
        return weights


def validate_sample_weights(rows: Sized, w: Any) -> Array | None:
    """Return `w`, a scalar or one number per row, as an array of shape (n_rows,). Return None if `w` is None."""
    if w is None:
        return None
    try:
        weights = np.asarray(w, float)
    except TypeError, ValueError, OverflowError:
        raise InputError("w must be a number, or one number per row") from None
    if weights.ndim and weights.shape != (len(rows),):
        raise InputError(f"X has {len(rows)} rows but w has the shape {weights.shape}")
    weights = np.full(len(rows), weights)
    invalid_rows = np.flatnonzero(~((weights >= 0) & (weights < MAX_MAGNITUDE)))
    if len(invalid_rows):
        row = invalid_rows[0]
        raise InputError(f"the weight in row {row} is {weights[row]}: it must be finite, and at least 0")
    return np.where(weights > 0, np.maximum(weights, MIN_POSITIVE_WEIGHT), weights)
