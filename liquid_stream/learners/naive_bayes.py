"""Multinomial naive Bayes on the words and character n-grams of texts (McCallum and Nigam, 1998)."""

from typing import Any, ClassVar

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from ..numerics.arrays import Array, pad_array, splitmix64
from .base import Learner, LearnerInputs

SMOOTHING = 0.05
"""The pseudo-count of every token in every class."""
MIN_CELLS = 2**12
MAX_CELLS = 2**20
MAX_LOAD_FACTOR = 0.2
"""Until the table has `MAX_CELLS`, it doubles when more than this fraction of it is in use."""
MAX_CLASS_TOTAL = 2**22
"""Beyond this all counts are halved, because float32 stops counting at 2^24."""
MIN_SCORE = -15.0
"""The lower bound of a class's score, relative to the largest in the row."""

CELL_DTYPE = np.dtype([("tag", np.uint32), ("count", np.float32)])
"""The count of one token in one class. `tag` is a hash of the token, or 0 in an empty cell."""


class NaiveBayes(Learner):
    """Scores a class by the log-likelihood of a row's tokens, divided by the square root of their number.

    The division compensates for the dependence between a word and its n-grams. Tokens that no class has are ignored.

    Only nonzero counts are stored. A token has two tags, and its count in class c is at index `tag + c` for either of
    them (two-choice hashing). If both cells are taken, the smaller count is decremented, and replaced once it reaches
    zero (Misra and Gries, 1982).

    Attributes
    ----------
    cells : ndarray of CELL_DTYPE, shape (n_cells,)
        `n_cells` is a power of two, and at least twice the number of classes.
    class_totals : ndarray of shape (n_classes,)
        The sum of each class's counts.
    used_cell_count : int
    vocabulary_size : float
        An estimate of the number of distinct tokens in `cells`.
    """

    score_channels: ClassVar = {"naive bayes": 0.0}
    is_order_invariant: ClassVar = True
    cells: Array = np.zeros(0, CELL_DTYPE)
    class_totals = np.zeros(0)
    used_cell_count = 0
    vocabulary_size = 0.0

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        if not self.used_cell_count:
            return
        _, row_count, n_classes = scores.shape
        class_totals = self.class_totals
        counts = np.empty(len(class_totals), np.float32)
        known_counts = np.zeros(row_count)
        for token in inputs.fixed_scale_block.tokens:
            if _is_text_token(token) and self._read_counts(token.key, counts):
                known_counts[token.row] += 1
                for c, count in enumerate(counts):
                    if count:
                        scores[0, token.row, c] += np.log1p(count / np.float32(SMOOTHING))

        log_totals = np.empty(len(class_totals))
        for c, total in enumerate(class_totals):
            log_totals[c] = np.log(total + SMOOTHING * self.vocabulary_size)
        for row, known_count in enumerate(known_counts):
            if known_count:
                row_scores = scores[0, row]
                max_score = -np.inf
                for c in range(n_classes):
                    if c < len(class_totals) and class_totals[c]:
                        row_scores[c] = (row_scores[c] - known_count * log_totals[c]) / np.sqrt(known_count)
                    else:
                        row_scores[c] = -np.inf
                    max_score = max(max_score, row_scores[c])
                for c in range(n_classes):
                    row_scores[c] = max(row_scores[c] - max_score, MIN_SCORE)

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        counts = np.empty(n_classes, np.float32)
        for token in inputs.fixed_scale_block.tokens:
            if not _is_text_token(token) or not np.float32(w[token.row]):
                continue
            is_crowded = self.used_cell_count >= MAX_LOAD_FACTOR * len(self.cells) and len(self.cells) < MAX_CELLS
            if is_crowded or len(self.class_totals) < n_classes:
                self._resize_table(n_classes, is_crowded)
            class_index = y[token.row]
            if not self._increment_count(token.key, class_index, w[token.row]):
                is_new_token = not self._read_counts(token.key, counts)
                self._insert_count(token.key, class_index, w[token.row], is_new_token)
            if self.class_totals[class_index] > MAX_CLASS_TOTAL:
                self._halve_counts()

    @kernel
    def _read_counts(self, key: int, counts: Array) -> bool:
        """Fill `counts` with a token's count in each class. Return whether it has any."""
        cells = self.cells
        index_mask = len(cells) - 1
        counts[:] = 0
        is_known = False
        for tag in _compute_tags(key):
            for c in range(len(counts)):
                cell = cells[np.uint64((tag + c) & index_mask)]
                counts[c] += cell.count if cell.tag == tag else np.float32(0)
                is_known |= cell.tag == tag
        return is_known

    @kernel
    def _increment_count(self, key: int, class_index: int, weight: float) -> bool:
        """Add `weight` to a token's count in a class. Return False if that count has no cell."""
        for tag in _compute_tags(key):
            cell = self.cells[(tag + class_index) & (len(self.cells) - 1)]
            if cell.tag == tag:
                cell.count += weight
                self.class_totals[class_index] += weight
                return True
        return False

    @kernel
    def _insert_count(self, key: int, class_index: int, weight: float, is_new_token: bool) -> None:
        """Give a count the cell with the smaller count of its two, or else subtract `weight` from that cell."""
        cells = self.cells
        index_mask = len(cells) - 1
        tag, other_tag = _compute_tags(key)
        if cells[(other_tag + class_index) & index_mask].count < cells[(tag + class_index) & index_mask].count:
            tag = other_tag
        index = (tag + class_index) & index_mask
        cell = cells[index]
        if cell.tag:
            owner_class = (index - np.int64(cell.tag)) & index_mask
            decrement = min(cell.count, np.float32(weight))
            self.class_totals[owner_class] = max(self.class_totals[owner_class] - decrement, 0.0)
            cell.count -= decrement
            if cell.count > 0:
                return
            self.vocabulary_size -= self.vocabulary_size / self.used_cell_count
        else:
            self.used_cell_count += 1
        cell.tag = tag
        cell.count = weight
        self.class_totals[class_index] += weight
        self.vocabulary_size += is_new_token

    def _resize_table(self, n_classes: int, is_crowded: bool) -> None:
        """Add classes, and rehash the cells into a larger table if it is crowded or too small for the classes."""
        self.class_totals = pad_array(self.class_totals, n_classes)
        old_size = len(self.cells)
        new_size = max(MIN_CELLS, 2 << n_classes.bit_length(), 2 * old_size if is_crowded else old_size)
        if new_size > old_size:
            old_indices = np.flatnonzero(self.cells["tag"])
            used_cells = self.cells[old_indices]
            class_indices = (old_indices - used_cells["tag"]) % max(old_size, 1)
            self.cells = np.zeros(new_size, CELL_DTYPE)
            self.cells[(used_cells["tag"] + class_indices) % new_size] = used_cells

    def _halve_counts(self) -> None:
        self.cells["count"] /= 2
        self.class_totals /= 2


@inline_kernel
def _is_text_token(token: Any) -> bool:
    """Return whether the token is a word, a tag or an n-gram, and not the whole value of its cell."""
    return bool(token.cell_fraction < 1)


@inline_kernel
def _compute_tags(key: int) -> tuple[int, int]:
    """Return a token's two tags, which are in [2^31, 2^32) and therefore never 0."""
    bits = splitmix64(key)
    return bits & 0x7FFFFFFF | 0x80000000, bits >> 31 & 0x7FFFFFFF | 0x80000000
