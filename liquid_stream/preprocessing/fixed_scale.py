"""Features for the learners whose state cannot be adjusted when the scaling is refitted."""

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.simd import SIMD_WIDTH, load_vector, sqrt_vector, store_vector
from .._jit.struct import JitStruct
from ..numerics.arrays import Array
from ..schema.block import NUMBER_ROLE, Block

CONTRAST_SAMPLE_ROWS = 256
"""Contrasts are selected once, after this many rows."""
MAX_CONTRAST_INPUTS = 64
"""Fitting stops at the first numeric feature whose index reaches this limit."""
MAX_CONTRASTS = 8
MIN_CORRELATION = 0.9
"""The absolute correlation above which a pair of features gets a contrast."""
CONTRAST_CLIP_LIMIT = 6
"""In standard deviations of the residual."""

# contrast = (response - slope * predictor - intercept) * gain
CONTRAST_DTYPE = np.dtype(
    [
        ("response_feature", np.int64),
        ("predictor_feature", np.int64),
        ("slope", float),
        ("intercept", float),
        ("gain", float),
    ]
)


class FixedScaleTransformer(JitStruct):
    """Squash each feature z to z / sqrt(1 + |z|), so that equal-width bins are finest where most values lie.

    It also appends contrasts: the residual of a feature after regression on a highly correlated one. The information
    in two nearly equal features lies in their difference, which no bin or split of either can capture. This is the
    idea of Rotation Forest (Rodríguez, Kuncheva and Alonso, 2006), applied to pairs.

    Attributes
    ----------
    contrasts : ndarray of CONTRAST_DTYPE, shape (n_contrasts,)
    gram_matrix : ndarray of shape (MAX_CONTRAST_INPUTS + 1, MAX_CONTRAST_INPUTS + 1)
        Summed products of the numeric features and a trailing constant 1. Empty once the contrasts are selected.
    row_count : int
        The number of rows in `gram_matrix`.
    """

    contrasts: Array = np.zeros(0, CONTRAST_DTYPE)
    gram_matrix = np.zeros((MAX_CONTRAST_INPUTS + 1, MAX_CONTRAST_INPUTS + 1))
    row_count = 0

    @property
    def is_fitting(self) -> bool:
        return len(self.gram_matrix) > 0

    @kernel
    def transform_block(self, scaled_block: Block, n_features: int) -> Block:
        """Squash the features of `scaled_block` and append contrast k at feature index -1 - k.

        Features with an index of `n_features` or more have not been learned yet, and are dropped.
        """
        feature_indices, values, tokens = scaled_block
        contrasts = self.contrasts
        feature_count, row_count = values.shape
        while feature_count and feature_indices[feature_count - 1] >= n_features:
            feature_count -= 1
        output_indices = np.empty(feature_count + len(contrasts), np.int64)
        output_values = np.empty((feature_count + len(contrasts), row_count), np.float32)

        for k, contrast in enumerate(contrasts):
            response_index = predictor_index = -1
            for j in range(feature_count):
                if feature_indices[j] == contrast.response_feature:
                    response_index = j
                if feature_indices[j] == contrast.predictor_feature:
                    predictor_index = j
            output_indices[feature_count + k] = -1 - k
            output_values[feature_count + k] = 0
            if response_index < 0 or predictor_index < 0:
                continue
            for i in range(row_count):
                response = values[response_index, i]
                predictor = values[predictor_index, i]
                if response and predictor:
                    residual = response - contrast.slope * predictor - contrast.intercept
                    z = min(max(residual * contrast.gain, -CONTRAST_CLIP_LIMIT), CONTRAST_CLIP_LIMIT)
                    output_values[feature_count + k, i] = z / np.sqrt(1 + abs(z))

        for j in range(feature_count):
            output_indices[j] = feature_indices[j]
        value_count = feature_count * row_count
        for offset in range(0, value_count, SIMD_WIDTH):
            scaled = load_vector(values, offset, value_count - offset)
            store_vector(output_values, offset, value_count - offset, scaled / sqrt_vector(abs(scaled) + 1))
        return Block(output_indices, output_values, tokens)

    @kernel
    def fit_contrasts(self, scaled_block: Block, feature_roles: Array) -> None:
        """Add the numeric features to `gram_matrix`, and select the contrasts after CONTRAST_SAMPLE_ROWS rows."""
        feature_indices, values, _ = scaled_block
        row_count = values.shape[1]
        inputs = np.ones((MAX_CONTRAST_INPUTS + 1, row_count))
        gram_indices = np.empty(MAX_CONTRAST_INPUTS + 1, np.int64)
        input_count = 0
        self.row_count += row_count
        for j, feature in enumerate(feature_indices):
            if feature_roles[feature] != NUMBER_ROLE:
                continue
            if feature >= MAX_CONTRAST_INPUTS:
                self._finish_fitting()
                return
            gram_indices[input_count] = feature
            for row in range(row_count):
                inputs[input_count, row] = values[j, row]
            input_count += 1

        gram_indices[input_count] = MAX_CONTRAST_INPUTS  # the constant
        for i in range(input_count + 1):
            for j in range(input_count + 1):
                for row in range(row_count):
                    self.gram_matrix[gram_indices[i], gram_indices[j]] += inputs[i, row] * inputs[j, row]
        if self.row_count >= CONTRAST_SAMPLE_ROWS:
            self._finish_fitting()

    def _finish_fitting(self) -> None:
        self.contrasts = _select_contrasts(self.gram_matrix / self.row_count)
        self.gram_matrix = np.zeros((0, 0))


def _select_contrasts(second_moments: Array) -> Array:
    """Return the contrasts of the most correlated pairs. Each feature is the response of at most one."""
    means = second_moments[-1, :-1]
    covariance = second_moments[:-1, :-1] - np.outer(means, means)
    variances = np.maximum(covariance.diagonal(), 1e-12)
    squared_correlations = np.tril(covariance**2 / np.outer(variances, variances), -1)
    squared_correlations[squared_correlations > 1 - 1e-5] = 0  # the same column in another unit
    contrasts = []
    for response in np.argsort(-squared_correlations.max(1), kind="stable")[:MAX_CONTRASTS]:
        predictor = squared_correlations[response].argmax()
        r_squared = squared_correlations[response, predictor]
        if r_squared > MIN_CORRELATION**2:
            slope = covariance[response, predictor] / variances[predictor]
            intercept = means[response] - slope * means[predictor]
            gain = (variances[response] * (1 - r_squared)) ** -0.5
            contrasts.append((response, predictor, slope, intercept, gain))
    return np.array(contrasts, CONTRAST_DTYPE)
