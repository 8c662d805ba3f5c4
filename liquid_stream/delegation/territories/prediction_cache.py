"""Intermediate results of a prediction, for reuse when the same rows are learned next."""

from typing import Any

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, splitmix64
from ...schema.block import Block
from .posterior import MixturePosterior

CACHE_WRITABLE = -1
CACHE_DISABLED = -2


class PredictionCache(JitStruct):
    """The mixture posterior and the source scores of one block. The trainer also uses it as its work buffer.

    Only `lookup_or_reset` makes the cache writable, for one prediction of the same shape. So a cache that no trainer
    owns is never written.

    Attributes
    ----------
    digest
        The non-negative hash of the cached block, or `CACHE_WRITABLE`, or `CACHE_DISABLED`.
    class_arrays
        The posterior's probabilities, log likelihoods and adjustable mass, of shape (3, n_rows, n_classes).
    scores
        Shape (n_sources, n_rows, n_classes). Zero for the rows in `unscored_mask`.
    hit_count
        The number of successful lookups.
    """

    class_arrays = np.zeros((3, 0, 0))
    voter_responsibilities = np.zeros((0, 0))
    min_distances = np.zeros(0)
    expert_indices = np.zeros(0, np.int64)
    unscored_mask = np.zeros(0, bool)
    scores = np.zeros((0, 0, 0), np.float32)
    digest = CACHE_DISABLED
    hit_count = 0

    @kernel
    def get_posterior(self) -> MixturePosterior:
        """Return a view of the cache's arrays."""
        return MixturePosterior(
            self.class_arrays[0],
            self.class_arrays[1],
            self.class_arrays[2],
            self.voter_responsibilities,
            self.min_distances,
            self.expert_indices,
        )

    @kernel
    def store_prediction(self, block: Block, posterior: MixturePosterior, scores: Array, scored_mask: Array) -> None:
        """Copy a prediction, if the cache is writable. `scores` is valid for the rows in `scored_mask`, or empty."""
        if self.digest != CACHE_WRITABLE or posterior.probabilities.shape != self.scores.shape[1:]:
            return
        self.digest = CACHE_DISABLED
        _copy_zero_padded(posterior.probabilities, self.class_arrays[0])
        _copy_zero_padded(posterior.log_likelihoods, self.class_arrays[1])
        _copy_zero_padded(posterior.adjustable_mass, self.class_arrays[2])
        _copy_zero_padded(posterior.voter_responsibilities, self.voter_responsibilities)
        _copy_zero_padded(scores, self.scores)
        for row in range(len(self.unscored_mask)):
            self.min_distances[row] = posterior.min_distances[row]
            self.expert_indices[row] = posterior.expert_indices[row]
            self.unscored_mask[row] = not (scores.size > 0 and scored_mask[row])
        self.digest = _hash_block(block)

    @kernel
    def lookup_or_reset(self, block: Block, n_sources: int, n_classes: int, n_voters: int) -> bool:
        """Return whether the cache holds `block`. If it does not, size the buffers for it and clear the scores."""
        row_count = block.values.shape[1]
        if self.scores.shape != (n_sources, row_count, n_classes):
            self._resize_buffers(n_sources, row_count, n_classes, n_voters)
        is_hit = self.digest >= 0 and self.digest == _hash_block(block)
        self.digest = CACHE_WRITABLE
        if is_hit:
            self.hit_count += 1
        else:
            self.scores[:] = 0
            self.unscored_mask[:] = True
        return is_hit

    def _resize_buffers(self, n_sources: int, row_count: int, n_classes: int, n_voters: int) -> None:
        self.digest = CACHE_DISABLED
        self.class_arrays = np.zeros((3, row_count, n_classes))
        self.voter_responsibilities = np.zeros((row_count, n_voters))
        self.min_distances = np.zeros(row_count)
        self.expert_indices = np.zeros(row_count, np.int64)
        self.unscored_mask = np.ones(row_count, bool)
        self.scores = np.zeros((n_sources, row_count, n_classes), np.float32)

    def __getstate__(self) -> dict[str, Any]:
        return {}


NO_CACHE = PredictionCache()
"""Permanently disabled, so any number of threads can pass it to a prediction."""


@kernel
def _copy_zero_padded(source: Array, target: Array) -> None:
    """Copy `source` to the start of `target` in flat order, and fill the remainder with zeros."""
    source_items = source.flat
    target_items = target.flat
    for i in range(source.size):
        target_items[i] = source_items[i]
    for i in range(source.size, target.size):
        target_items[i] = 0


@kernel
def _hash_block(block: Block) -> int:
    """Return a non-negative hash of the block's feature indices, tokens, dtype and values."""
    feature_indices, values, tokens = block
    digest = values.itemsize
    for feature in feature_indices:
        digest = splitmix64(digest + feature)
    for token in tokens:
        digest = splitmix64(splitmix64(digest + token.row) + token.key)
    flat_values = values.flat
    value_hash_sum = 0
    for i in range(values.size):
        value_bits = int(np.float64(flat_values[i]).view(np.int64))
        value_hash_sum += splitmix64(value_bits + digest * (2 * i + 1))
    return splitmix64(digest + value_hash_sum)
