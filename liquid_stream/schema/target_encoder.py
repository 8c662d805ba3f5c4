"""Frequencies and target encodings of categories and words, in a table of bounded size.

A row's encoding uses only the labels of earlier rows (Prokhorenkova and others, 2018).
"""

from typing import Any

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array
from .slot_table import ASSOCIATIVITY, SLOT_DTYPE, allocate_slot, double_table, find_slot

MAX_SLOTS = 2**17
TARGET_ENCODING_SIZE = 8
"""The length of a class code. The first classes have one-hot codes, and later ones have random unit vectors."""
TARGET_PRIOR_WEIGHT = 8
"""Each rate is shrunk towards zero with the weight of this many rows."""
RATE_WINDOW_ROWS = 512
"""A key's rate averages over about this many of its occurrences."""
BASE_RATE_WINDOW_ROWS = 128
"""The base rate averages over about this many rows of the stream."""


class TargetEncoder(JitStruct):
    """The label rates of tokens.

    A token's rate is the mean residual of its rows: the class code minus the stream's base rate at that time. So the
    rate of an uninformative token stays at zero even if the class distribution drifts.

    Attributes
    ----------
    slots : ndarray of shape (n_slots,) and dtype SLOT_DTYPE
        `weight` is the decayed sum of the key's sample weights.
    residual_sums : ndarray of shape (n_slots, TARGET_ENCODING_SIZE)
        The decayed, weighted sum of the residuals of each slot's key.
    base_rates : ndarray of shape (TARGET_ENCODING_SIZE,)
        The moving average of the class codes.
    used_slot_count : int
    row_count : int
        The number of rows that have updated `base_rates`.
    """

    slots: Array = np.zeros(ASSOCIATIVITY, SLOT_DTYPE)
    residual_sums: Array = np.zeros((ASSOCIATIVITY, TARGET_ENCODING_SIZE), np.float32)
    base_rates: Array = np.zeros(TARGET_ENCODING_SIZE, np.float32)
    _class_codes: Array = np.zeros((0, TARGET_ENCODING_SIZE), np.float32)
    used_slot_count = 0
    row_count = 0

    @kernel
    def find_slots(self, tokens: Any) -> Array:
        """Return the slot index of each token, or -1 if it has none."""
        slots = self.slots
        slot_indices = np.empty(len(tokens), np.int64)
        for i in range(len(tokens)):
            slot_indices[i] = find_slot(slots, tokens[i].key)
        return slot_indices

    @kernel
    def update_rates(self, tokens: Any, y: Array, w: Array, n_classes: int) -> None:
        """Count a block's `tokens`, given its class indices `y` and sample weights `w`, both of shape (n_rows,)."""
        if not len(tokens):
            return
        while len(self.slots) < min(MAX_SLOTS, 4 * self.used_slot_count + len(tokens)):
            self._double_capacity()
        if len(self._class_codes) < n_classes:
            self._generate_class_codes(n_classes)
        slots = self.slots
        residual_sums = self.residual_sums
        base_rates = self.base_rates
        codes = self._class_codes
        token_index = 0
        for row in range(len(y)):
            self.row_count += 1
            for k in range(TARGET_ENCODING_SIZE):
                residual = codes[y[row], k] - base_rates[k]
                base_rates[k] += residual * min(1.0, w[row] / min(self.row_count, BASE_RATE_WINDOW_ROWS))
            while token_index < len(tokens) and tokens[token_index].row == row:
                key = tokens[token_index].key
                token_index += 1
                if not key & 1:  # character n-grams are not counted
                    continue
                slot = find_slot(slots, key)
                if slot < 0:
                    slot, was_empty = allocate_slot(slots, residual_sums, key)
                    if was_empty:
                        self.used_slot_count += 1
                decay = min(1.0, RATE_WINDOW_ROWS / (slots[slot].weight + w[row]))
                slots[slot].frequency += 1
                slots[slot].weight = decay * (slots[slot].weight + w[row])
                for k in range(TARGET_ENCODING_SIZE):
                    residual = codes[y[row], k] - base_rates[k]
                    residual_sums[slot, k] = decay * (residual_sums[slot, k] + w[row] * residual)

    def _double_capacity(self) -> None:
        self.slots, self.residual_sums = double_table(self.slots, self.residual_sums)

    def _generate_class_codes(self, n_classes: int) -> None:
        random_count = max(n_classes - TARGET_ENCODING_SIZE, 0)
        random_codes = np.random.default_rng(0).standard_normal((random_count, TARGET_ENCODING_SIZE))
        random_codes /= np.linalg.norm(random_codes, axis=1, keepdims=True)
        self._class_codes = np.vstack([np.eye(TARGET_ENCODING_SIZE), random_codes])
