"""A two-layer net on piecewise-linear encodings of the numeric features (Gorishniy, Rubachev and Babenko, 2022)."""

import copy
from typing import Any, ClassVar, Self

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.gemm import add_product, multiply_matrices
from ..._jit.simd import add_scaled, dot
from ...numerics.arrays import Array, pad_array, softmax_rows
from ...preprocessing.quantiles import QuantileTransformer, count_numeric_features
from ...schema.block import LOCAL_ROLE
from ..base import Learner, LearnerInputs
from .soap import BLOCK_SIZE, SoapOptimizer, transpose_block

WIDTH = BLOCK_SIZE
"""The number of units in each hidden layer. The last is the constant 1, which gives the next layer its biases."""
MAX_CLASSES = BLOCK_SIZE - 1
MAX_KNOTS = 64
MIN_KNOTS = 8
LOCAL_KNOTS = 3
"""A target encoding or a date's cycle uses only this many knots, since more would fit its noise."""
KNOT_BUDGET = 640
"""The knots that the first block's numeric features share, unless each would have fewer than `MIN_KNOTS`."""
MAX_KNOT_ROWS = 1024
"""The limit on the knots of all features. The net ignores a stream that needs more from the start."""
TOKEN_ROWS = 2 * BLOCK_SIZE
"""A token's input is its feature index modulo this number."""
TOKEN_SCALE = 0.3
"""The input of a category. It is below 1 because the weights of rare categories overfit first."""
MIN_STEP_ROWS = 64
MAX_STEP_ROWS = 256
"""Within these limits, a step takes the square root of the context's row count, rounded up to whole blocks. Growing
the batch size reduces the gradient's noise as the net converges (Smith and others, 2018)."""
LEARNING_RATE = 0.0016
"""The initial step size is this times the square root of the step's rows."""
LEARNING_RATE_DECAY_ROWS = 30_000
MIN_LEARNING_RATE_FACTOR = 0.06
"""After n rows of a context the step size is divided by 1 + n / LEARNING_RATE_DECAY_ROWS, down to this factor."""
WARMUP_STEPS = 10
WEIGHT_DECAY = 0.06
AVERAGING_FRACTION = 0.06
"""Predictions use a moving average of the weights over this fraction of the context's rows."""
MAX_AVERAGING_ROWS = 20_000

# The first row of each part of the weight matrix.
_HIDDEN_START = 0
_OUTPUT_START = BLOCK_SIZE
_BIAS_ROW = _OUTPUT_START + MAX_CLASSES
_TOKEN_START = _BIAS_ROW + 1
_KNOT_START = _TOKEN_START + TOKEN_ROWS
_NO_WEIGHTS = np.zeros((0, WIDTH), np.float32)


class EmbeddingNet(Learner):
    """A net that keeps improving on long streams of tabular data.

    Each numeric feature has a vector at each of `knot_count` equally spaced quantiles, and the first layer interpolates
    between the two nearest. Gradients are accumulated row by row, so no row is stored.

    Attributes
    ----------
    weights : ndarray of shape (n_blocks * BLOCK_SIZE, WIDTH)
        The rows are those of the hidden layer, the classes, the first layer's bias, the token inputs and the knots.
    averaged_weights, gradients : ndarray of the same shape
    transposed_hidden : ndarray of shape (WIDTH, WIDTH)
        A copy of the hidden layer for the backward pass.
    knot_count : int
        Per feature. It is 0 until the first row is learned.
    pending_row_count : int
        The number of rows in `gradients`.
    """

    score_channels: ClassVar = {"embedding net": 0.0}
    first_trial_row: ClassVar = 2048
    trial_rows: ClassVar = 8192
    quantiles: QuantileTransformer
    optimizer: SoapOptimizer
    weights = _NO_WEIGHTS
    averaged_weights = _NO_WEIGHTS
    gradients = _NO_WEIGHTS
    transposed_hidden = _NO_WEIGHTS
    knot_count = 0
    pending_row_count = 0
    context_row_count = 0
    step_count = 0

    def __init__(self) -> None:
        self.quantiles = QuantileTransformer()
        self.optimizer = SoapOptimizer()

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        if not self.step_count or scores.shape[2] > MAX_CLASSES:
            return
        block = inputs.fixed_scale_block
        ranks = self.quantiles.transform_block(block)
        self._run_forward_pass(self.averaged_weights, ranks, block.tokens, scores[0])

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        block = inputs.fixed_scale_block
        if not self.knot_count:
            feature_count = count_numeric_features(block, inputs.feature_roles)
            if feature_count * MIN_KNOTS > MAX_KNOT_ROWS or n_classes > MAX_CLASSES:
                return
            if not feature_count and _has_text(block.tokens):  # other learners suit text better
                return
            self._initialize_weights(feature_count)
        if n_classes > MAX_CLASSES:
            return
        self.quantiles.update_histograms(block, inputs.feature_roles)
        ranks = self.quantiles.transform_block(block)
        if len(self.weights) < _KNOT_START + len(ranks) * self.knot_count:
            self._resize_weights(_KNOT_START + len(ranks) * self.knot_count)
        self._accumulate_gradients(ranks, block.tokens, y, w, n_classes)
        self.pending_row_count += len(y)
        self.context_row_count += len(y)
        if self.pending_row_count >= min(max(np.sqrt(self.context_row_count), MIN_STEP_ROWS), MAX_STEP_ROWS):
            self._take_step()

    @kernel
    def _run_forward_pass(self, weights: Array, ranks: Array, tokens: Any, logits: Array) -> tuple[Array, Array]:
        """Write `logits`, of shape (n_rows, n_classes), and return the activations of both hidden layers."""
        row_count, n_classes = logits.shape
        columns = self.quantiles.columns
        first_layer = np.zeros((row_count, WIDTH), np.float32)
        for row in range(row_count):
            add_scaled(first_layer[row], 1.0, weights[_BIAS_ROW])
            for column in range(len(ranks)):
                knot, fraction = _find_knot(ranks[column, row], column, columns[column].role, self.knot_count)
                add_scaled(first_layer[row], 1 - fraction, weights[knot])
                add_scaled(first_layer[row], fraction, weights[knot + 1])
        for token in tokens:
            if token.feature_index >= 0 and token.cell_fraction:
                add_scaled(first_layer[token.row], TOKEN_SCALE * token.cell_fraction, weights[_get_token_row(token)])
        _apply_relu(first_layer)
        second_layer = multiply_matrices(first_layer, weights[_HIDDEN_START:_OUTPUT_START])
        _apply_relu(second_layer)
        for row in range(row_count):
            for c in range(n_classes):
                logits[row, c] = dot(second_layer[row], weights[_OUTPUT_START + c])
        return first_layer, second_layer

    @kernel
    def _accumulate_gradients(self, ranks: Array, tokens: Any, y: Array, w: Array, n_classes: int) -> None:
        """Add the gradient of the block's summed, weighted cross-entropy to `gradients`."""
        weights = self.weights
        gradients = self.gradients
        columns = self.quantiles.columns
        errors = np.empty((len(y), n_classes), np.float32)
        first_layer, second_layer = self._run_forward_pass(weights, ranks, tokens, errors)
        softmax_rows(errors)
        for row in range(len(y)):
            for c in range(n_classes):
                error = w[row] * (errors[row, c] - (c == y[row]))
                errors[row, c] = error if abs(error) > 1e-9 else 0  # products of smaller ones would be subnormal

        add_product(gradients[_OUTPUT_START : _OUTPUT_START + n_classes], errors.T, second_layer)
        second_errors = multiply_matrices(errors, weights[_OUTPUT_START : _OUTPUT_START + n_classes])
        _apply_relu_derivative(second_errors, second_layer)
        add_product(gradients[_HIDDEN_START:_OUTPUT_START], first_layer.T, second_errors)
        first_errors = multiply_matrices(second_errors, self.transposed_hidden)
        _apply_relu_derivative(first_errors, first_layer)
        for row in range(len(y)):
            add_scaled(gradients[_BIAS_ROW], 1.0, first_errors[row])
            for column in range(len(ranks)):
                knot, fraction = _find_knot(ranks[column, row], column, columns[column].role, self.knot_count)
                add_scaled(gradients[knot], 1 - fraction, first_errors[row])
                add_scaled(gradients[knot + 1], fraction, first_errors[row])
        for token in tokens:
            if token.feature_index >= 0 and token.cell_fraction:
                add_scaled(gradients[_get_token_row(token)], TOKEN_SCALE * token.cell_fraction, first_errors[token.row])

    @kernel
    def _take_step(self) -> None:
        """Apply the accumulated gradients, and clear them.

        The optimiser works on the increments between consecutive knots, so a step changes a feature's function
        smoothly and not at single knots.
        """
        weights = self.weights
        averaged_weights = self.averaged_weights
        gradients = self.gradients
        knot_count = self.knot_count
        knot_stop = _KNOT_START + len(self.quantiles.columns) * knot_count
        encoding = _create_encoding_matrix(knot_count)
        for i in range(gradients.size):
            gradients.flat[i] /= np.float32(self.pending_row_count)
        for start in range(_KNOT_START, knot_stop, knot_count):
            _left_multiply_rows(encoding.T, gradients[start : start + knot_count])
        self.optimizer.convert_to_directions(gradients)
        for start in range(_KNOT_START, knot_stop, knot_count):
            _left_multiply_rows(encoding, gradients[start : start + knot_count])

        self.step_count += 1
        warmup_factor = min(1.0, self.step_count / WARMUP_STEPS)
        decay_factor = max(1 / (1 + self.context_row_count / LEARNING_RATE_DECAY_ROWS), MIN_LEARNING_RATE_FACTOR)
        step_size = np.float32(LEARNING_RATE * np.sqrt(self.pending_row_count) * warmup_factor * decay_factor)
        averaging_rows = min(AVERAGING_FRACTION * self.context_row_count, MAX_AVERAGING_ROWS)
        averaging_rate = np.float32(self.pending_row_count / max(averaging_rows, self.pending_row_count))
        for i in range(len(weights)):
            for j in range(WIDTH):
                weight = weights[i, j] - step_size * (gradients[i, j] + np.float32(WEIGHT_DECAY) * weights[i, j])
                weights[i, j] = weight + np.float32(1e-15)  # so that an unused weight never becomes subnormal
                averaged_weights[i, j] += averaging_rate * (weight - averaged_weights[i, j])
                gradients[i, j] = 0
        transpose_block(weights[_HIDDEN_START:_OUTPUT_START], self.transposed_hidden)
        self.pending_row_count = 0

    def _initialize_weights(self, feature_count: int) -> None:
        self.knot_count = min(max(KNOT_BUDGET // max(feature_count, 1), MIN_KNOTS), MAX_KNOTS)
        self.quantiles.max_columns = MAX_KNOT_ROWS // self.knot_count
        self._resize_weights(_KNOT_START + feature_count * self.knot_count)
        rng = np.random.default_rng(0)
        input_scale = (feature_count * self.knot_count + BLOCK_SIZE) ** -0.5
        increments = rng.normal(0, input_scale, (feature_count, self.knot_count, WIDTH))
        knot_weights = np.einsum("jk,fkw->fjw", _create_encoding_matrix(self.knot_count), increments).reshape(-1, WIDTH)
        self.weights[_HIDDEN_START:_BIAS_ROW] = rng.normal(0, WIDTH**-0.5, (_BIAS_ROW, WIDTH))
        self.weights[_TOKEN_START:_KNOT_START] = rng.normal(0, input_scale, (TOKEN_ROWS, WIDTH))
        self.weights[_KNOT_START : _KNOT_START + len(knot_weights)] = knot_weights
        self.transposed_hidden = self.weights[_HIDDEN_START:_OUTPUT_START].T.copy()

    def _resize_weights(self, row_count: int) -> None:
        """Add whole blocks of zeros, up to at least `row_count` rows."""
        block_count = -(-row_count // BLOCK_SIZE)
        self.weights = pad_array(self.weights, block_count * BLOCK_SIZE)
        self.averaged_weights = pad_array(self.averaged_weights, block_count * BLOCK_SIZE)
        self.gradients = pad_array(self.gradients, block_count * BLOCK_SIZE)
        self.optimizer.resize_blocks(block_count)

    def begin_context(self) -> None:
        self.context_row_count = 0

    def create_frozen_copy(self) -> Self:
        training_arrays = self.weights, self.gradients, self.transposed_hidden, self.quantiles.histograms
        replacements: dict[int, Any] = {id(array): array[:0].copy() for array in training_arrays}
        return copy.deepcopy(self, replacements | {id(self.optimizer): SoapOptimizer()})


@kernel
def _create_encoding_matrix(knot_count: int) -> Array:
    """Return the matrix that maps increments to knot values: a cumulative sum, centred over the knots."""
    matrix = np.empty((knot_count, knot_count), np.float32)
    for knot in range(knot_count):
        for increment in range(knot_count):
            matrix[knot, increment] = (increment <= knot) - (knot_count - increment) / knot_count
    return matrix


@inline_kernel
def _left_multiply_rows(matrix: Array, rows: Array) -> None:
    product = multiply_matrices(matrix, rows)
    rows[:] = 0
    for i in range(len(rows)):
        add_scaled(rows[i], 1.0, product[i])


@inline_kernel
def _find_knot(rank: float, column: int, role: int, knot_count: int) -> tuple[int, float]:
    """Return the weight row of the knot below `rank`, and the distance from it as a fraction of the knot spacing."""
    used_knot_count = LOCAL_KNOTS if role == LOCAL_ROLE else knot_count
    position = rank * (used_knot_count - 1)
    knot = min(int(position), used_knot_count - 2)
    return _KNOT_START + column * knot_count + knot, position - knot


@inline_kernel
def _has_text(tokens: Any) -> bool:
    """Return whether any token is a character n-gram."""
    has_ngram = False
    for token in tokens:
        has_ngram |= token.cell_fraction == 0
    return has_ngram


@inline_kernel
def _get_token_row(token: Any) -> int:
    return int(_TOKEN_START + token.feature_index % TOKEN_ROWS)


@kernel
def _apply_relu(layer: Array) -> None:
    """Apply ReLU in place, and set the last unit to 1."""
    for row in range(len(layer)):
        for unit in range(WIDTH):
            layer[row, unit] = max(layer[row, unit], np.float32(0))
        layer[row, WIDTH - 1] = 1


@kernel
def _apply_relu_derivative(errors: Array, layer: Array) -> None:
    for row in range(len(layer)):
        for unit in range(WIDTH):
            errors[row, unit] = errors[row, unit] if layer[row, unit] > 0 else np.float32(0)
        errors[row, WIDTH - 1] = 0
