"""Bayesian softmax regression on hashed tokens, and on a linear spline of each numeric feature."""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.simd import SIMD_WIDTH, broadcast_scalar, load_vector, store_vector
from ..numerics.arrays import Array, splitmix64
from ..schema.block import NUMBER_ROLE, TOKEN_ROLE
from .adf import SUBNORMAL_GUARD, compute_adf_update
from .base import Learner, LearnerInputs

INTERCEPT_PRIOR_VARIANCE = 4.0
NUMERIC_PRIOR_VARIANCE = 0.08
KNOTS_PER_UNIT = (1.0, 4.0, 16.0)
"""A feature's spline is the sum of one spline for each of these knot densities."""
SPLINE_VARIANCE_RATIO = 0.5
"""The prior variance of each spline relative to the next coarser one, so that the prior favours smooth functions."""
CONTEXT_CHANGE_DECAY = 0.5
"""The fraction of its variance reduction that a weight keeps at a drift."""
MAX_SPLINE_FEATURES = 128
"""With more non-token features than this, each gets only a linear term."""
MAX_WEIGHTS = 2**19
WEIGHTS_PER_SPLINE = 32
"""A typical number of knots in use. Splines are also omitted if those of all classes would not fit in the table."""

# The columns of the per-feature table in `_compute_terms`.
_BLOCK_INDEX, _FEATURE_HASH, _ROLE = range(3)


class LinearSettings(NamedTuple):
    """The settings that depend on whether the model predicts alone.

    Attributes
    ----------
    token_variance, local_variance, spline_variance
        The prior variances of a token's weights, of those of a feature that is informative only within a context, and
        of those of the coarsest spline.
    spline_count
        How many of `KNOTS_PER_UNIT` are used.
    forgetting_rate
        The fraction of its variance reduction that a weight loses at each update.
    """

    token_variance: float
    local_variance: float
    spline_variance: float
    spline_count: int
    forgetting_rate: float


STACKED_SETTINGS = LinearSettings(0.1, 0.08, 0.08, spline_count=3, forgetting_rate=1e-5)
STANDALONE_SETTINGS = LinearSettings(0.04, 0.01, 0.02, spline_count=2, forgetting_rate=1e-6)
"""Without a stack to discount its scores when they are noisy, the model needs a tighter prior and a longer memory."""


class BayesianLinear(Learner):
    """An additive model whose weights, for all terms and classes, share one hash table that doubles as it fills.

    A term's weights, one per class, are contiguous from the index of its hash, and are truncated at the table's end.

    Attributes
    ----------
    weight_means : ndarray of shape (table_size,)
        The posterior means, in units of the prior standard deviation. `table_size` is a power of two.
    variance_reductions : ndarray of shape (table_size,)
        1 - posterior variance / prior variance.
    used_weight_count : int
        An estimate of the number of weights that have been updated.
    max_spline_features : int
        `MAX_SPLINE_FEATURES`, or fewer if there are many classes.
    """

    score_channels: ClassVar = {"linear": 0.2}
    weight_means = np.zeros(1, np.float32)
    variance_reductions = np.zeros(1, np.float32)
    used_weight_count = 0
    max_spline_features = MAX_SPLINE_FEATURES
    _token_std = 0.0
    _local_std = 0.0
    _spline_std = 0.0
    _spline_count = 0
    _retention_rate = 0.0

    def __init__(self, settings: LinearSettings = STACKED_SETTINGS) -> None:
        self._token_std = math.sqrt(settings.token_variance)
        self._local_std = math.sqrt(settings.local_variance)
        self._spline_std = math.sqrt(settings.spline_variance)
        self._spline_count = settings.spline_count
        self._retention_rate = 1 - settings.forgetting_rate

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        if not self.used_weight_count:
            return
        row_offsets, hashes, values = _compute_terms(inputs, self)
        means = self.weight_means
        n_classes = scores.shape[2]
        for row in range(len(row_offsets) - 1):
            for c in range(0, n_classes, SIMD_WIDTH):
                logit_sums = broadcast_scalar(0)
                for term in range(row_offsets[row], row_offsets[row + 1]):
                    index = (hashes[term] + c) & (len(means) - 1)
                    logit_sums += values[term] * load_vector(means, index, min(n_classes - c, len(means) - index))
                store_vector(scores, row * n_classes + c, n_classes - c, logit_sums)

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        self.max_spline_features = min(MAX_SPLINE_FEATURES, MAX_WEIGHTS // (WEIGHTS_PER_SPLINE * n_classes))
        row_offsets, hashes, values = _compute_terms(inputs, self)
        estimated_size = 16 * self.used_weight_count if self.used_weight_count else 4 * n_classes * row_offsets[-1]
        required_size = max(min(MAX_WEIGHTS, estimated_size + 2**12), 2 * n_classes)
        while len(self.weight_means) < required_size:
            self._double_table()
        means = self.weight_means
        reductions = self.variance_reductions
        table_size = len(means)
        retention_rate = self._retention_rate
        logits = np.empty(n_classes, np.float32)
        variances = np.empty(n_classes, np.float32)
        for row in range(len(y)):
            for c in range(0, n_classes, SIMD_WIDTH):
                logit_sums = broadcast_scalar(0)
                variance_sums = broadcast_scalar(0)
                for term in range(row_offsets[row], row_offsets[row + 1]):
                    index = (hashes[term] + c) & (table_size - 1)
                    count = min(n_classes - c, table_size - index)
                    logit_sums += values[term] * load_vector(means, index, count)
                    variance_sums += values[term] * values[term] * (1 - load_vector(reductions, index, count))
                store_vector(logits, c, n_classes - c, logit_sums)
                store_vector(variances, c, n_classes - c, variance_sums)

            # From here on, `logits` and `variances` hold the update coefficients.
            compute_adf_update(logits, variances, y[row], w[row])
            for term in range(row_offsets[row], row_offsets[row + 1]):
                is_new_term = reductions[(hashes[term] + y[row]) & (table_size - 1)] == 0
                self.used_weight_count += n_classes if is_new_term else 0
                for c in range(0, n_classes, SIMD_WIDTH):
                    index = (hashes[term] + c) & (table_size - 1)
                    count = min(n_classes - c, table_size - index)
                    reduction = load_vector(reductions, index, count)
                    gain = values[term] * (1 - reduction)
                    new_means = load_vector(means, index, count) + gain * load_vector(logits, c, count)
                    store_vector(means, index, count, new_means)
                    reduction += gain * gain * load_vector(variances, c, count)
                    store_vector(reductions, index, count, reduction * retention_rate + SUBNORMAL_GUARD)

    def _double_table(self) -> None:
        """Repeat the table, so that every hash maps to the same weights under the longer index mask."""
        self.weight_means = np.tile(self.weight_means, 2)
        self.variance_reductions = np.tile(self.variance_reductions, 2)

    def begin_context(self) -> None:
        self.variance_reductions *= CONTEXT_CHANGE_DECAY


@kernel
def _compute_terms(inputs: LearnerInputs, model: BayesianLinear) -> tuple[Array, Array, Array]:
    """Expand the rows into sparse terms, in CSR layout.

    Returns
    -------
    row_offsets : ndarray of shape (n_rows + 1,)
        The terms of row i are those from `row_offsets[i]` up to `row_offsets[i + 1]`.
    hashes : ndarray of shape (term_capacity,)
    values : ndarray of shape (term_capacity,)
        Each term's value times its prior standard deviation.
    """
    feature_indices, feature_values, tokens = inputs.fixed_scale_block
    roles = inputs.feature_roles
    non_token_count = 0
    for role in roles:
        non_token_count += role != TOKEN_ROLE
    spline_count = model._spline_count if non_token_count <= model.max_spline_features else 0

    # List the block's non-token features. The compaction is branchless: a token's entry is overwritten by the next.
    features = np.empty((len(feature_indices), 3), np.int64)
    feature_count = 0
    for j, feature in enumerate(feature_indices):
        role = NUMBER_ROLE if feature < 0 else roles[feature]  # contrasts have negative indices
        features[feature_count, _BLOCK_INDEX] = j
        features[feature_count, _FEATURE_HASH] = splitmix64(feature + 2**32)
        features[feature_count, _ROLE] = role
        feature_count += role != TOKEN_ROLE

    row_count = feature_values.shape[1]
    term_capacity = row_count * (1 + feature_count * (1 + 2 * spline_count)) + len(tokens) + 1
    row_offsets = np.zeros(row_count + 1, np.int64)
    hashes = np.empty(term_capacity, np.int64)
    values = np.empty(term_capacity, np.float32)
    term = 0
    token = 0
    for row in range(row_count):
        hashes[term] = 0
        values[term] = np.sqrt(INTERCEPT_PRIOR_VARIANCE)
        term += 1
        for i in range(feature_count):
            value = feature_values[features[i, _BLOCK_INDEX], row]
            feature_hash = features[i, _FEATURE_HASH]
            is_number = features[i, _ROLE] == NUMBER_ROLE
            hashes[term] = feature_hash
            values[term] = value * (np.sqrt(NUMERIC_PRIOR_VARIANCE) if is_number else model._local_std)
            term += value != 0  # branchless: a zero has no terms
            active_spline_count = spline_count if is_number and value else 0
            prior_std = model._spline_std
            for k in range(active_spline_count):
                position = value * KNOTS_PER_UNIT[k]
                knot = int(np.floor(position))
                for side, basis_value in ((0, knot + 1 - position), (1, position - knot)):
                    hashes[term] = splitmix64(feature_hash + 1024 * (k + 1) + knot + side)
                    values[term] = basis_value * prior_std
                    term += 1
                prior_std *= np.sqrt(SPLINE_VARIANCE_RATIO)
        while token < len(tokens) and tokens[token].row == row:
            hashes[term] = tokens[token].key >> 1
            values[term] = model._token_std
            term += not tokens[token].is_aggregated
            token += 1
        row_offsets[row + 1] = term
    return row_offsets, hashes, values
