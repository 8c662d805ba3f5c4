"""Assumed-density filtering (ADF) for softmax regression: each weight has a mean and a variance, updated row by row.

This is the update of AdPredictor (Graepel and others, 2010) with a Laplace step for the softmax. A weight's step is
proportional to its variance, so the weights of rare features adapt in a few rows and those of common ones converge.
"""

import numpy as np

from .._jit.dispatcher import kernel
from ..numerics.arrays import Array, softmax

MIN_DAMPING = np.float32(0.05)
"""A lower bound on the curvature, relative to the gradient. The curvature vanishes for a confident misprediction, where
a Laplace step would overshoot."""
SUBNORMAL_GUARD = np.float32(1e-20)
"""Keeps a decaying variance reduction out of the subnormal range, where arithmetic is slow."""


@kernel
def compute_adf_update(logits: Array, variances: Array, class_index: int, sample_weight: float) -> None:
    """Overwrite one row's `logits` and their `variances`, both of shape (n_classes,), with the update coefficients.

    For a weight of class c with variance s and feature value v, the caller then adds v s `logits[c]` to the mean and
    subtracts (v s)² `variances[c]` from the variance.
    """
    softmax(logits)
    for c in range(len(logits)):
        probability = logits[c]
        curvature = sample_weight * probability * (1 - probability)
        residual = (c == class_index) - probability
        damping = 1 / (1 + 2 * variances[c] * max(curvature, MIN_DAMPING * sample_weight * abs(residual)))
        logits[c] = sample_weight * residual * damping
        variances[c] = curvature * damping
