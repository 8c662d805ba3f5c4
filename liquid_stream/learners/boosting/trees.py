"""Trees that split on the residual of their own sum, with a Bayesian weight at every node."""

import copy
from typing import Any, ClassVar, Self

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.simd import SIMD_WIDTH, broadcast_scalar, load_vector, store_vector
from ...numerics.arrays import Array, pad_array, softmax, splitmix64
from ...preprocessing.quantiles import count_numeric_features
from ..adf import compute_adf_update
from ..base import Learner, LearnerInputs
from ..tree_features import get_feature_value, get_tree_feature_index, map_features_to_block
from .splitting import (
    CHECK_INTERVAL_ROWS,
    L2_PENALTY,
    LEAF_DTYPE,
    MAX_LEAF_ROWS,
    add_to_histograms,
    find_confirmed_split,
    initialize_leaf,
)

MAX_TREES = 96
TREE_NODES = 64
"""The capacity of a tree, and the stride between the roots in the node arrays."""
MAX_DEPTH = 6
MAX_CLASSES = 64
MAX_NUMERIC_FEATURES = 128
"""The trees ignore a stream with more classes or numeric features, such as pixels or an embedding."""
MAX_LEAVES = 2048
"""The limit on the leaves, over all trees, that have histograms at one time."""
MIN_PLANTING_INTERVAL_ROWS = 8
PLANTING_INTERVAL_FACTOR = 3
"""A tree is added every this many square roots of the row count, so that later trees fit what earlier ones leave."""
REPLACEMENT_INTERVAL_ROWS = 8192
"""Once there are `MAX_TREES`, one is replaced this often."""
PROTECTED_TREE_COUNT = MAX_TREES // 4
"""This many of the youngest trees are never replaced. A drift replaces as many."""
PRIOR_VARIANCE = 0.001
EFFECT_VARIANCE_RATIO = 0.025
"""A node's prior variance rises by this fraction of its squared Newton step at the split (empirical Bayes)."""
FORGETTING_RATE = 1e-5
"""The fraction of the way back to `PRIOR_VARIANCE` that a weight's variance moves at each update."""
FEATURE_GAIN_DECAY = 0.99
NO_LEAF = -1

NODE_DTYPE = np.dtype(
    [
        ("feature", np.uint32),
        ("threshold", np.float32),
        ("left", np.uint16),  # 0 for a leaf; otherwise the children are `left` and `left + 1`
        ("parent", np.uint16),
        ("depth", np.uint16),
        ("leaf_index", np.int16),  # into `leaves`, or NO_LEAF
    ]
)


class BoostedTrees(Learner):
    """Online gradient boosting: a class's score is the sum of its weights at all nodes on a row's paths.

    The weights are learned jointly by assumed-density filtering. With more than two classes, each tree splits on one
    random projection of the gradient, as in SketchBoost (Iosipoi and Vakhrushev, 2022).

    Attributes
    ----------
    nodes : ndarray of NODE_DTYPE, shape (n_trees * TREE_NODES,)
    weight_means, weight_variances : ndarray of shape (n_trees * TREE_NODES, n_classes)
    node_counts, planting_rows : ndarray of shape (n_trees,)
    class_codes : ndarray of shape (n_trees, n_classes)
        Each tree's projection. The entries are -1/2 or 1/2.
    leaves : ndarray of LEAF_DTYPE, shape (leaf_capacity,)
        A pool of histograms. One whose `row_count` is negative is free.
    feature_gains : ndarray of shape (n_tree_features,)
        The decayed number of splits on each feature.
    """

    score_channels: ClassVar = {"boosting": 0.0}
    first_trial_row: ClassVar = 16_384
    trial_rows: ClassVar = 32_768
    nodes: Array = np.zeros(0, NODE_DTYPE)
    weight_means = np.zeros((0, 0), np.float32)
    weight_variances = np.zeros((0, 0), np.float32)
    node_counts = np.zeros(0, np.int64)
    planting_rows = np.zeros(0, np.int64)
    class_codes = np.zeros((0, 0), np.float32)
    leaves: Array = np.zeros(0, LEAF_DTYPE)
    feature_gains = np.zeros(0, np.float32)
    free_leaf_count = 0
    row_count = 0
    next_planting_row = 0

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        _, row_count, n_classes = scores.shape
        if not self.row_count or n_classes > MAX_CLASSES:
            return
        block = inputs.fixed_scale_block
        block_indices = map_features_to_block(block, len(self.feature_gains))
        path_nodes = np.empty(len(self.node_counts) * (MAX_DEPTH + 1) + 1, np.uint32)
        for row in range(row_count):
            node_count = _traverse_trees(self.nodes, block_indices, block.values, row, path_nodes)
            _sum_rows(self.weight_means, path_nodes[:node_count], scores[0, row])

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        block = inputs.fixed_scale_block
        if not len(block.feature_indices) or n_classes > MAX_CLASSES:
            return
        if count_numeric_features(block, inputs.feature_roles) > MAX_NUMERIC_FEATURES:
            return
        tree_feature_count = get_tree_feature_index(len(inputs.feature_roles))
        if self.weight_means.shape[1] < n_classes or len(self.feature_gains) < tree_feature_count:
            self._resize_arrays(len(self.node_counts), n_classes, tree_feature_count)
        block_indices = map_features_to_block(block, len(self.feature_gains))
        path_nodes = np.empty(MAX_TREES * (MAX_DEPTH + 1) + 1, np.uint32)
        scratch = np.empty((3, n_classes), np.float32)
        for row, class_index in enumerate(y):
            if self.row_count >= self.next_planting_row:
                self._plant_tree()
            node_count = _traverse_trees(self.nodes, block_indices, block.values, row, path_nodes)
            self._update_weights(path_nodes[:node_count], class_index, w[row], scratch)
            self._update_leaves(path_nodes[:node_count], inputs, block_indices, row, class_index, w[row], scratch[2])
            self.row_count += 1

    @kernel
    def _update_weights(self, path_nodes: Array, class_index: int, sample_weight: float, scratch: Array) -> None:
        """Update the weights of one row's nodes. `scratch[2]` receives the probabilities from before the update."""
        means = self.weight_means
        variances = self.weight_variances
        n_classes = means.shape[1]
        _sum_rows(means, path_nodes, scratch[0])
        _sum_rows(variances, path_nodes, scratch[1])
        for c in range(n_classes):
            scratch[2, c] = scratch[0, c]
        softmax(scratch[2])
        compute_adf_update(scratch[0], scratch[1], class_index, sample_weight)
        for c in range(0, n_classes, SIMD_WIDTH):
            count = n_classes - c
            mean_step = load_vector(scratch, c, count)
            variance_step = load_vector(scratch, n_classes + c, count)
            for node_index in path_nodes:
                offset = node_index * n_classes + c
                variance = load_vector(variances, offset, count)
                store_vector(means, offset, count, load_vector(means, offset, count) + variance * mean_step)
                variance = variance - variance * variance * variance_step
                store_vector(variances, offset, count, variance + FORGETTING_RATE * (PRIOR_VARIANCE - variance))

    @kernel
    def _update_leaves(
        self,
        path_nodes: Array,
        inputs: LearnerInputs,
        block_indices: Array,
        row: int,
        class_index: int,
        sample_weight: float,
        probabilities: Array,
    ) -> None:
        """Add one row to the histograms of its leaf in each tree, and split the leaves that are ready."""
        feature_indices, values, _ = inputs.fixed_scale_block
        nodes = self.nodes
        codes = self.class_codes
        for node_index in path_nodes:
            node = nodes[node_index]
            if node.left:
                continue
            tree = node_index // TREE_NODES
            if node.depth == MAX_DEPTH or self.node_counts[tree] + 2 > TREE_NODES:
                self._release_leaf(node_index)
                continue
            if node.leaf_index == NO_LEAF:
                if not self.free_leaf_count and len(self.leaves) == MAX_LEAVES:
                    continue
                self._acquire_leaf(node_index, feature_indices)
            mean_code = np.float32(0)
            for c in range(len(probabilities)):
                mean_code += codes[tree, c] * probabilities[c]
            descent = np.float32(sample_weight) * (codes[tree, class_index] - mean_code)
            hessian = np.float32(sample_weight) * max(np.float32(0.25) - mean_code * mean_code, np.float32(0))
            leaf = self.leaves[node.leaf_index]
            add_to_histograms(leaf, block_indices, values, row, descent, hessian)
            if leaf.row_count % CHECK_INTERVAL_ROWS == 0:
                self._try_split(node_index)

    @kernel
    def _acquire_leaf(self, node_index: int, feature_indices: Array) -> None:
        """Give a node free histograms."""
        if not self.free_leaf_count:
            self._grow_leaf_pool()
        leaf_index = 0
        while self.leaves[leaf_index].row_count >= 0:
            leaf_index += 1
        self.free_leaf_count -= 1
        self.nodes[node_index].leaf_index = leaf_index
        seed = splitmix64(self.row_count) + node_index
        initialize_leaf(self.nodes, self.leaves[leaf_index], node_index, feature_indices, self.feature_gains, seed)

    @kernel
    def _release_leaf(self, node_index: int) -> None:
        """Return a node's histograms, if it has any, to the pool."""
        node = self.nodes[node_index]
        if node.leaf_index != NO_LEAF:
            self.leaves[node.leaf_index].row_count = -1
            self.free_leaf_count += 1
            node.leaf_index = NO_LEAF

    @kernel
    def _try_split(self, node_index: int) -> None:
        """Split a leaf if it has a confirmed split. Otherwise it starts again after `MAX_LEAF_ROWS` rows."""
        nodes = self.nodes
        node = nodes[node_index]
        leaf = self.leaves[node.leaf_index]
        sums = np.empty(4, np.float32)
        candidate, threshold = find_confirmed_split(leaf, sums)
        if candidate >= 0:
            tree = node_index // TREE_NODES
            node.feature = leaf.features[candidate]
            node.threshold = threshold
            node.left = tree * TREE_NODES + self.node_counts[tree]
            self.node_counts[tree] += 2
            for side in range(2):
                newton_step = sums[2 * side] / (sums[2 * side + 1] + L2_PENALTY)
                self._initialize_node(node.left + side, PRIOR_VARIANCE + EFFECT_VARIANCE_RATIO * newton_step**2)
                nodes[node.left + side].parent = node_index
                nodes[node.left + side].depth = node.depth + 1
            for feature in range(len(self.feature_gains)):
                self.feature_gains[feature] *= FEATURE_GAIN_DECAY if self.feature_gains[feature] > 1e-9 else 0
            self.feature_gains[node.feature] += 1
        if candidate >= 0 or leaf.row_count >= MAX_LEAF_ROWS:
            self._release_leaf(node_index)

    @kernel
    def _initialize_node(self, node_index: int, prior_variance: float) -> None:
        self.nodes[node_index].left = 0
        self.nodes[node_index].leaf_index = NO_LEAF
        self.weight_means[node_index] = 0
        self.weight_variances[node_index] = prior_variance

    def _plant_tree(self) -> None:
        """Add a tree or, if there are `MAX_TREES`, replace one."""
        tree_count = len(self.node_counts)
        if tree_count < MAX_TREES:
            self._resize_arrays(tree_count + 1, self.weight_means.shape[1], len(self.feature_gains))
            self._reset_tree(tree_count)
            interval = max(MIN_PLANTING_INTERVAL_ROWS, int(PLANTING_INTERVAL_FACTOR * self.row_count**0.5))
        else:
            self._replace_trees(1)
            interval = REPLACEMENT_INTERVAL_ROWS
        self.next_planting_row = self.row_count + interval

    def _replace_trees(self, count: int) -> None:
        """Reset the old trees of the lowest saliency, as in Optimal Brain Damage (LeCun, Denker and Solla, 1989)."""
        node_saliencies = (self.weight_means**2 / self.weight_variances).sum(1).reshape(-1, TREE_NODES)
        saliencies = node_saliencies[:, 1:].sum(1)
        old_trees = np.argsort(self.planting_rows, kind="stable")[:-PROTECTED_TREE_COUNT]
        for tree in old_trees[np.argsort(saliencies[old_trees], kind="stable")[:count]].tolist():
            self._reset_tree(tree)

    def _reset_tree(self, tree: int) -> None:
        """Reduce a tree to its root, which keeps its weights."""
        root = tree * TREE_NODES
        nodes = self.nodes[root : root + self.node_counts[tree]]
        leaf_indices = nodes["leaf_index"][nodes["leaf_index"] != NO_LEAF]
        self.leaves["row_count"][leaf_indices] = -1
        self.free_leaf_count += len(leaf_indices)
        self.nodes[root] = 0, 0, 0, 0, 0, NO_LEAF
        self.weight_means[root + 1 : root + TREE_NODES] = 0
        self.node_counts[tree] = 1
        self.planting_rows[tree] = self.row_count

    def _grow_leaf_pool(self) -> None:
        old_capacity = len(self.leaves)
        self.leaves = pad_array(self.leaves, min(MAX_LEAVES, old_capacity + max(16, old_capacity // 4)))
        self.leaves["row_count"][old_capacity:] = -1
        self.free_leaf_count += len(self.leaves) - old_capacity

    def _resize_arrays(self, tree_count: int, n_classes: int, tree_feature_count: int) -> None:
        node_count = tree_count * TREE_NODES
        self.nodes = pad_array(self.nodes, node_count)
        self.weight_means = pad_array(pad_array(self.weight_means, node_count), n_classes, 1)
        variances = pad_array(self.weight_variances, node_count, 0, PRIOR_VARIANCE)
        self.weight_variances = pad_array(variances, n_classes, 1, PRIOR_VARIANCE)
        self.node_counts = pad_array(self.node_counts, tree_count)
        self.planting_rows = pad_array(self.planting_rows, tree_count)
        self.feature_gains = pad_array(self.feature_gains, tree_feature_count)
        codes = np.random.default_rng(0).integers(2, size=(MAX_TREES, MAX_CLASSES)) - 0.5
        codes[:, 1] = -codes[:, 0]
        self.class_codes = codes[:tree_count, :n_classes]

    def begin_context(self) -> None:
        """Let every weight adapt quickly again, and free some trees for the new concept."""
        self.weight_variances = np.maximum(self.weight_variances, PRIOR_VARIANCE)
        if len(self.node_counts) == MAX_TREES:
            self._replace_trees(PROTECTED_TREE_COUNT)

    def create_frozen_copy(self) -> Self:
        training_arrays = (self.leaves, self.weight_variances)
        return copy.deepcopy(self, {id(array): array[:0].copy() for array in training_arrays})


@inline_kernel
def _sum_rows(table: Array, row_indices: Array, sums: Array) -> None:
    """Write `table[row_indices].sum(0)` to the start of `sums`."""
    width = table.shape[1]
    for c in range(0, width, SIMD_WIDTH):
        partial_sums = broadcast_scalar(0)
        for row_index in row_indices:
            partial_sums += load_vector(table, row_index * width + c, width - c)
        store_vector(sums, c, width - c, partial_sums)


@kernel
def _traverse_trees(nodes: Any, block_indices: Array, values: Array, row: int, path_nodes: Array) -> int:
    """Fill `path_nodes` with the nodes on one row's path in every tree, and return their number.

    `path_nodes` is also the queue of a breadth-first search, so consecutive steps do not depend on each other.
    """
    tree_count = len(nodes) // TREE_NODES
    for tree in range(tree_count):
        path_nodes[tree] = tree * TREE_NODES
    head = np.uint64(0)
    tail = np.uint64(tree_count)
    while head < tail:
        node = nodes[path_nodes[head]]
        value = get_feature_value(block_indices, values, node.feature, row)
        path_nodes[tail] = node.left + (value >= node.threshold)
        head += np.uint64(1)
        tail += np.uint64(node.left > 0)
    return int(np.int64(tail))
