"""What the forest and the boosted trees share: the indices, the sampling and the bin ranges of their features."""

from typing import Any

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from ..numerics.arrays import Array, splitmix64
from ..preprocessing.fixed_scale import MAX_CONTRASTS
from ..schema.block import Block

BIN_RANGE = 1.5
"""A feature's bins cover [-BIN_RANGE, BIN_RANGE], unless the splits of the leaf's ancestors bound that feature."""
TOURNAMENT_SIZE_FACTOR = 5
"""The maximum tournament size grows by this much each time the number of features doubles."""
TOURNAMENT_FEATURE_COUNT = 8
"""The unit in which features are counted for that."""


@inline_kernel
def get_tree_feature_index(feature_index: int) -> int:
    """Offset a block's feature index, which is negative for a contrast, so that it is non-negative."""
    return feature_index + MAX_CONTRASTS


@kernel
def map_features_to_block(block: Block, tree_feature_count: int) -> Array:
    """Return each tree feature's index into the block's `values`, or -1 if the block lacks that feature."""
    block_indices = np.empty(tree_feature_count, np.int64)
    block_indices[:] = -1
    for j, feature_index in enumerate(block.feature_indices):
        tree_feature = get_tree_feature_index(feature_index)
        if tree_feature < tree_feature_count:
            block_indices[tree_feature] = j
    return block_indices


@inline_kernel
def get_feature_value(block_indices: Array, values: Array, tree_feature: int, row: int) -> np.float32:
    """Return a feature's value in a row, or 0 if the block lacks the feature, without a branch that depends on it."""
    if not len(values):
        return np.float32(0)
    block_index = block_indices[tree_feature]
    return np.float32(values[np.uint64(max(block_index, 0)), np.uint64(row)] * np.float32(block_index >= 0))


@kernel
def sample_feature(
    feature_indices: Array, feature_gains: Array, chosen_features: Array, random_state: int
) -> tuple[int, int]:
    """Return a tree feature, by tournament selection on `feature_gains`, and the next random state.

    A feature in `chosen_features` wins only if it is the tournament's first.
    """
    feature_count = len(feature_indices)
    feature = -1
    random_state = splitmix64(random_state)
    max_tournament_size = 1 + int(TOURNAMENT_SIZE_FACTOR * np.log2(1 + feature_count / TOURNAMENT_FEATURE_COUNT))
    for _ in range(1 + random_state % max_tournament_size):
        random_state = splitmix64(random_state)
        sampled_feature = get_tree_feature_index(feature_indices[random_state % feature_count])
        is_duplicate = False
        for chosen_feature in chosen_features:
            is_duplicate |= chosen_feature == sampled_feature
        if feature < 0 or (feature_gains[sampled_feature] > feature_gains[feature] and not is_duplicate):
            feature = sampled_feature
    return feature, random_state


@kernel
def compute_bin_range(nodes: Any, node_index: int, feature: int) -> tuple[float, float]:
    """Return the range of a leaf's bins for `feature`. The nearest ancestors that split on the feature bound it."""
    lower = -np.inf
    upper = np.inf
    child_index = node_index
    while nodes[child_index].depth:
        parent = nodes[nodes[child_index].parent]
        if parent.feature == feature:
            if child_index != parent.left and lower == -np.inf:
                lower = parent.threshold
            if child_index == parent.left and upper == np.inf:
                upper = parent.threshold
        child_index = nodes[child_index].parent
    if lower == -np.inf:
        lower = min(-BIN_RANGE, upper - BIN_RANGE)
    if upper == np.inf:
        upper = max(BIN_RANGE, lower + BIN_RANGE)
    return lower, upper
