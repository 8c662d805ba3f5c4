"""A factorization machine (Rendle, 2010) on the category columns, trained by AdaGrad."""

from typing import Any, ClassVar

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.simd import SIMD_WIDTH, broadcast_scalar, load_vector, reduce_sum, store_vector
from ..numerics.arrays import Array, pad_array, softmax, splitmix64
from ..schema.block import TOKEN_DTYPE
from ..schema.slot_table import ASSOCIATIVITY, SLOT_DTYPE, allocate_slot, double_table, find_slot
from .base import Learner, LearnerInputs

FACTOR_COUNT = SIMD_WIDTH
MAX_SLOTS = 2**15
MAX_IDS_PER_ROW = 64
INITIAL_SCALE = 0.05
"""The standard deviation of a new id's factors."""
LEARNING_RATE = 0.3
L2_PENALTY = 0.005
INITIAL_SQUARED_GRADIENT = 0.3
BIAS_PRIOR_PRECISION = 4.0
ID_WINDOW_ROWS = 4096
"""An id's accumulated gradients decay over this many of its rows, so that its step size never reaches 0."""
MIN_INTERCEPT_RATE = 0.001

# The offsets in an id's parameters: its factors, its biases, and the accumulated curvature of the biases.
_FACTORS = 0
_BIASES = FACTOR_COUNT
_BIAS_CURVATURE = 2 * FACTOR_COUNT
_PARAMETER_COUNT = _BIAS_CURVATURE + 1


class FactorizationMachine(Learner):
    """Learns interactions between ids, such as a user and an item, including pairs that it has never seen.

    A row's latent vector is the sum of its ids' biases, plus the elementwise product of the factors of each pair of
    its ids. A class's score is its intercept plus the dot product of that vector with the class's fixed code. The codes
    of the first two classes are opposite, so with two classes this is the standard factorization machine.

    Attributes
    ----------
    slots : ndarray of SLOT_DTYPE, shape (n_slots,)
        `weight` is the id's accumulated squared gradient.
    parameters : ndarray of shape (n_slots, _PARAMETER_COUNT)
    class_codes : ndarray of shape (n_classes, FACTOR_COUNT)
    intercepts : ndarray of shape (n_classes,)
    """

    score_channels: ClassVar = {"factorization": 0.0}
    is_always_active: ClassVar = True
    slots: Array = np.zeros(ASSOCIATIVITY, SLOT_DTYPE)
    parameters = np.zeros((ASSOCIATIVITY, _PARAMETER_COUNT), np.float32)
    class_codes = np.zeros((0, FACTOR_COUNT), np.float32)
    intercepts = np.zeros(0, np.float32)
    used_slot_count = 0
    row_count = 0

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        if not self.row_count:
            return
        tokens = inputs.fixed_scale_block.tokens
        id_tokens = np.empty(MAX_IDS_PER_ROW, TOKEN_DTYPE)
        row_slots = np.empty(MAX_IDS_PER_ROW, np.int64)
        factor_sums = np.empty(FACTOR_COUNT, np.float32)
        next_token = 0
        for row in range(scores.shape[1]):
            id_count, next_token = _collect_ids(tokens, next_token, row, id_tokens)
            known_count = 0
            for token in id_tokens[:id_count]:
                row_slots[known_count] = find_slot(self.slots, token.key)
                known_count += row_slots[known_count] >= 0
            self._compute_logits(row_slots[:known_count], factor_sums, scores[0, row])

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        """Learn the rows that have at least two ids."""
        tokens = inputs.fixed_scale_block.tokens
        if len(tokens) < 2:
            return
        id_tokens = np.empty(MAX_IDS_PER_ROW, TOKEN_DTYPE)
        next_token = 0
        for row in range(len(y)):
            id_count, next_token = _collect_ids(tokens, next_token, row, id_tokens)
            if id_count >= 2:
                if len(self.intercepts) < n_classes:
                    self._add_classes(n_classes)
                self._learn_row(id_tokens[:id_count], y[row], w[row])

    @kernel
    def _ensure_slots(self, id_tokens: Any) -> Array:
        """Return the slot of each id. A new id gets random factors."""
        while len(self.slots) < min(MAX_SLOTS, 3 * (self.used_slot_count + len(id_tokens))):
            self._double_capacity()
        parameters = self.parameters
        row_slots = np.empty(len(id_tokens), np.int64)
        for i, token in enumerate(id_tokens):
            key = token.key
            slot = find_slot(self.slots, key)
            if slot < 0:
                slot, was_empty = allocate_slot(self.slots, parameters, key)
                self.used_slot_count += was_empty
                sign_bits = splitmix64(key)
                for k in range(FACTOR_COUNT):
                    parameters[slot, _FACTORS + k] = INITIAL_SCALE if sign_bits >> k & 1 else -INITIAL_SCALE
            self.slots[slot].frequency += 1
            row_slots[i] = slot
        return row_slots

    @kernel
    def _compute_logits(self, row_slots: Array, factor_sums: Array, logits: Array) -> None:
        """Write one row's `logits`, and the sum of its ids' factors."""
        parameters = self.parameters
        sums = broadcast_scalar(0)
        latent = broadcast_scalar(0)
        for slot in row_slots:
            factors = load_vector(parameters, slot * _PARAMETER_COUNT + _FACTORS, FACTOR_COUNT)
            latent += sums * factors + load_vector(parameters, slot * _PARAMETER_COUNT + _BIASES, FACTOR_COUNT)
            sums += factors
        store_vector(factor_sums, 0, FACTOR_COUNT, sums)
        for c, intercept in enumerate(self.intercepts):
            logits[c] = intercept + reduce_sum(latent * load_vector(self.class_codes, c * FACTOR_COUNT, FACTOR_COUNT))

    @kernel
    def _learn_row(self, id_tokens: Any, class_index: int, sample_weight: float) -> None:
        row_slots = self._ensure_slots(id_tokens)
        parameters = self.parameters
        intercepts = self.intercepts
        factor_sums = np.empty(FACTOR_COUNT, np.float32)
        probabilities = np.empty(len(intercepts), np.float32)
        self._compute_logits(row_slots, factor_sums, probabilities)
        softmax(probabilities)

        # The negative gradient of the loss with respect to the latent vector, and its expected square.
        self.row_count += 1
        intercept_rate = max(MIN_INTERCEPT_RATE, (self.row_count + 10) ** -0.7)
        descent = broadcast_scalar(0)
        curvature: Any = 0.0
        for c, probability in enumerate(probabilities):
            residual = sample_weight * ((c == class_index) - probability)
            intercepts[c] += intercept_rate * residual
            descent += residual * load_vector(self.class_codes, c * FACTOR_COUNT, FACTOR_COUNT)
            curvature += sample_weight * probability * (1 - probability) / 2

        decay = 1 - 1 / ID_WINDOW_ROWS
        sums = load_vector(factor_sums, 0, FACTOR_COUNT)
        for i, slot in enumerate(row_slots):
            offset = slot * _PARAMETER_COUNT
            factors = load_vector(parameters, offset + _FACTORS, FACTOR_COUNT)
            factor_descent = descent * (sums - factors) - L2_PENALTY * factors
            record = self.slots[slot]
            record.weight = decay * record.weight + reduce_sum(factor_descent * factor_descent) / FACTOR_COUNT
            step_size = LEARNING_RATE / np.sqrt(INITIAL_SQUARED_GRADIENT + record.weight)
            store_vector(parameters, offset + _FACTORS, FACTOR_COUNT, factors + step_size * factor_descent)
            if id_tokens[i].is_aggregated:  # a bias is a label statistic of the id
                continue

            parameters[slot, _BIAS_CURVATURE] = decay * parameters[slot, _BIAS_CURVATURE] + curvature
            bias_rate = 1 / (FACTOR_COUNT * (BIAS_PRIOR_PRECISION + parameters[slot, _BIAS_CURVATURE]))
            biases = load_vector(parameters, offset + _BIASES, FACTOR_COUNT)
            store_vector(parameters, offset + _BIASES, FACTOR_COUNT, biases + bias_rate * descent)

    def _double_capacity(self) -> None:
        self.slots, self.parameters = double_table(self.slots, self.parameters)

    def _add_classes(self, n_classes: int) -> None:
        codes = np.random.default_rng(0).integers(2, size=(max(n_classes, 2), FACTOR_COUNT)) - 0.5
        codes[0] = -0.5
        codes[1] = 0.5
        self.class_codes = codes
        self.intercepts = pad_array(self.intercepts, n_classes)


@inline_kernel
def _collect_ids(tokens: Any, start: int, row: int, id_tokens: Any) -> tuple[int, int]:
    """Fill `id_tokens` from the tokens of `row`, which begin at `start`. Return their count and the next row's start.

    An id is the whole value of its cell, and not one word of a text.
    """
    id_count = 0
    index = start
    while index < len(tokens) and tokens[index].row == row:
        if tokens[index].cell_fraction == 1 and id_count < len(id_tokens):
            id_tokens[id_count] = tokens[index]
            id_count += 1
        index += 1
    return id_count, index
