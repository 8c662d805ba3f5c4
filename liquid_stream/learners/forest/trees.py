"""Training and prediction for the online random forest."""

import copy
from typing import Any, ClassVar, Self

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.simd import SIMD_WIDTH, broadcast_scalar, load_vector, store_vector
from ...numerics.arrays import Array, pad_array, splitmix64
from ..adf import SUBNORMAL_GUARD, compute_adf_update
from ..base import Learner, LearnerInputs
from ..tree_features import get_feature_value, get_tree_feature_index, map_features_to_block
from .splitting import (
    BIN_COUNT,
    CLASS_GROUP_COUNT,
    GRACE_PERIOD,
    LEAF_DTYPE,
    MAX_LEAF_ROWS,
    NODE_DTYPE,
    find_best_split,
    initialize_leaf,
)

TREE_COUNT = 16
LOW_SPLIT_THRESHOLD = 3.0
"""A leaf of an even-numbered tree splits when the gain exceeds this multiple of the gain expected by chance."""
HIGH_SPLIT_THRESHOLD = 7.0
"""The corresponding multiple for an odd-numbered tree."""
SMOOTHING = 1.0
"""The pseudo-count with which a node's class distribution is shrunk towards its parent's."""
PRIOR_VARIANCE = 0.1
"""The prior variance of a node's regression weight."""
FORGETTING_RATE = 1e-4
"""The fraction of its variance reduction that a weight loses at each update."""
MAINTENANCE_INTERVAL_ROWS = 2**15
"""This often a full tree is reset, as one is at each drift, so that a full forest can still adapt."""
MAX_TREE_WEIGHT = 2**22
"""Beyond this a tree's class counts are halved, because float32 stops counting at 2^24."""
MAX_NODES = 1792
"""Per tree."""
MAX_CLASS_COUNTERS = 500_000
"""The limit on nodes times classes, over all trees."""
MAX_DEPTH = 24
MIN_ANCESTOR_WEIGHT = 1e-7
"""Smoothing stops when the remaining ancestors together have less than this weight in the prediction."""


class OnlineRandomForest(Learner):
    """An online random forest (Saffari and others, 2009) with a low split threshold in half of its trees.

    The low threshold suits well-separated classes, and the high threshold noisy ones. Each half has a score channel:
    the log of its mean class distribution, with every node smoothed towards its parent. The third channel is Bayesian
    softmax regression on all the nodes of a row's paths, which fits the trees jointly, as boosting does, and adapts to
    drift.

    Attributes
    ----------
    nodes : ndarray of NODE_DTYPE, shape (TREE_COUNT, node_capacity)
    node_counts : ndarray of shape (TREE_COUNT,)
    class_counts : ndarray of shape (TREE_COUNT, node_capacity, n_classes)
    weight_means : ndarray of shape (TREE_COUNT, node_capacity, n_classes)
        The posterior means of the regression weights.
    variance_reductions : ndarray of shape (TREE_COUNT, node_capacity, n_classes)
        1 - posterior variance / prior variance.
    leaves : ndarray of LEAF_DTYPE, shape (TREE_COUNT, leaf_capacity)
    class_groups : ndarray of shape (TREE_COUNT, leaf_capacity, n_classes)
        The 1-based group of each class in a leaf's histograms, or 0 if the histograms have no row of that class.
    feature_gains : ndarray of shape (n_tree_features,)
        The moving average of each feature's Gini gain, relative to the mean gain of a leaf's candidates.
    row_count : int
    reset_count : int
        The number of tree resets so far.
    """

    score_channels: ClassVar = {"low-threshold trees": 0.2, "high-threshold trees": 0.2, "node weights": 0.2}
    nodes = np.zeros((TREE_COUNT, 0), NODE_DTYPE)
    node_counts = np.zeros(TREE_COUNT, np.int64)
    class_counts = np.zeros((TREE_COUNT, 0, 0), np.float32)
    weight_means = np.zeros((TREE_COUNT, 0, 0), np.float32)
    variance_reductions = np.zeros((TREE_COUNT, 0, 0), np.float32)
    leaves = np.zeros((TREE_COUNT, 0), LEAF_DTYPE)
    class_groups = np.zeros((TREE_COUNT, 0, 0), np.uint8)
    feature_gains = np.zeros(0, np.float32)
    row_count = 0
    reset_count = 0

    @kernel
    def compute_scores(self, inputs: LearnerInputs, scores: Array) -> None:
        if not self.row_count:
            return
        nodes = self.nodes
        class_counts = self.class_counts
        means = self.weight_means
        _, node_capacity, n_learned_classes = class_counts.shape
        _, row_count, n_classes = scores.shape
        block_indices = map_features_to_block(inputs.fixed_scale_block, len(self.feature_gains))
        path_nodes = np.empty(TREE_COUNT * MAX_DEPTH + 1, np.uint32)
        leaf_nodes = np.empty(TREE_COUNT, np.uint32)
        for row in range(row_count):
            path_node_count = _traverse_trees(
                nodes, block_indices, inputs.fixed_scale_block.values, row, path_nodes, leaf_nodes
            )
            for c in range(0, n_learned_classes, SIMD_WIDTH):
                remaining_classes = n_learned_classes - c
                sums = broadcast_scalar(0)
                for i in range(path_node_count):
                    offset = _get_flat_node_index(path_nodes[i], node_capacity) * n_learned_classes + c
                    sums += load_vector(means, offset, remaining_classes)
                store_vector(scores, (2 * row_count + row) * n_classes + c, remaining_classes, sums)

                for channel in range(2):
                    sums = broadcast_scalar(0)
                    for tree in range(channel, TREE_COUNT, 2):
                        remaining_weight = np.float32(2 / TREE_COUNT)
                        node_index = leaf_nodes[tree]
                        while remaining_weight > MIN_ANCESTOR_WEIGHT:
                            weight = remaining_weight / np.float32(nodes[tree, node_index].total_weight + SMOOTHING)
                            offset = (tree * node_capacity + node_index) * n_learned_classes + c
                            sums += weight * load_vector(class_counts, offset, remaining_classes)
                            remaining_weight = weight * np.float32(SMOOTHING if node_index > 0 else 0.0)
                            node_index = np.uint32(nodes[tree, node_index].parent)
                    store_vector(scores, (channel * row_count + row) * n_classes + c, remaining_classes, sums)
            for channel in range(2):
                for c in range(n_classes):
                    scores[channel, row, c] = np.log(scores[channel, row, c] + np.float32(1e-4 / n_learned_classes))

    @kernel
    def learn_block(self, inputs: LearnerInputs, y: Array, w: Array, n_classes: int) -> None:
        feature_indices, values, _ = inputs.fixed_scale_block
        if not len(feature_indices):
            return
        self._reserve_capacity(len(y), n_classes, len(inputs.feature_roles))
        if self.row_count % MAINTENANCE_INTERVAL_ROWS + len(y) >= MAINTENANCE_INTERVAL_ROWS:
            self._maintain_trees()
        nodes = self.nodes
        node_counts = self.node_counts
        leaves = self.leaves
        class_groups = self.class_groups
        block_indices = map_features_to_block(inputs.fixed_scale_block, len(self.feature_gains))
        path_nodes = np.empty(TREE_COUNT * MAX_DEPTH + 1, np.uint32)
        leaf_nodes = np.empty(TREE_COUNT, np.uint32)
        scratch = np.empty((2, n_classes), np.float32)
        for tree in range(TREE_COUNT):
            if not node_counts[tree]:
                node_counts[tree] = 1
                class_groups[tree, 0] = 0
                seed = splitmix64(self.row_count) + tree
                initialize_leaf(nodes[tree], leaves[tree, 0], 0, feature_indices, self.feature_gains, seed)

        for row, class_index in enumerate(y):
            path_node_count = _traverse_trees(nodes, block_indices, values, row, path_nodes, leaf_nodes)
            self._update_path_nodes(path_nodes[:path_node_count], class_index, w[row], scratch)
            for tree in range(TREE_COUNT):
                node = nodes[tree, leaf_nodes[tree]]
                if node_counts[tree] + 2 > nodes.shape[1] or node.depth == MAX_DEPTH - 1:
                    continue
                leaf = leaves[tree, node.leaf_index]
                group = np.int64(class_groups[tree, node.leaf_index, class_index])
                if not group:  # groups are assigned round-robin, in order of first occurrence
                    assigned_count = 0
                    for c in range(n_classes):
                        assigned_count += class_groups[tree, node.leaf_index, c] > 0
                    group = np.int64(1 + assigned_count % CLASS_GROUP_COUNT)
                    class_groups[tree, node.leaf_index, class_index] = group
                for k in range(len(leaf.bin_widths)):
                    if leaf.bin_widths[k]:
                        value = get_feature_value(block_indices, values, leaf.features[k], row)
                        bin_position = (value - leaf.lower_bounds[k]) / leaf.bin_widths[k]
                        bin_index = np.uint32(min(max(bin_position, 0), BIN_COUNT - 1))
                        leaf.histograms[k, bin_index, np.uint32(group - 1)] += 1
                leaf.row_count += 1
                if leaf.row_count % GRACE_PERIOD == 0:
                    self._try_split(tree, leaf_nodes[tree], feature_indices)
            self.row_count += 1

    @kernel
    def _reserve_capacity(self, row_count: int, n_classes: int, n_features: int) -> None:
        """Grow the arrays, if necessary, for the splits that `row_count` more rows can cause."""
        max_capacity = _get_max_nodes(n_classes)
        required_capacity = 0
        for node_count in self.node_counts:
            max_node_count = int(node_count) + 2 * row_count // GRACE_PERIOD + 3
            required_capacity = max(required_capacity, min(max_capacity, max_node_count))
        _, capacity, n_learned_classes = self.class_counts.shape
        if capacity < required_capacity:
            new_capacity = max(required_capacity, min(max_capacity, capacity + capacity // 2))
            self._resize_arrays(new_capacity, n_classes, n_features)
        elif n_learned_classes < n_classes or len(self.feature_gains) < get_tree_feature_index(n_features):
            self._resize_arrays(capacity, n_classes, n_features)

    @kernel
    def _update_path_nodes(self, path_nodes: Array, class_index: int, sample_weight: float, scratch: Array) -> None:
        """Update the regression weights and class counts of one row's `path_nodes`.

        `scratch` is a work buffer of shape (2, n_classes).
        """
        nodes = self.nodes
        class_counts = self.class_counts
        means = self.weight_means
        reductions = self.variance_reductions
        _, node_capacity, n_classes = class_counts.shape
        for c in range(0, n_classes, SIMD_WIDTH):
            logit_sums = broadcast_scalar(0)
            variance_sums = broadcast_scalar(0)
            for node_id in path_nodes:
                offset = _get_flat_node_index(node_id, node_capacity) * n_classes + c
                logit_sums += load_vector(means, offset, n_classes - c)
                variance_sums += 1 - load_vector(reductions, offset, n_classes - c)
            store_vector(scratch, c, n_classes - c, logit_sums)
            store_vector(scratch, n_classes + c, n_classes - c, PRIOR_VARIANCE * variance_sums)

        compute_adf_update(scratch[0], scratch[1], class_index, sample_weight)
        for c in range(0, n_classes, SIMD_WIDTH):
            mean_step = PRIOR_VARIANCE * load_vector(scratch, c, n_classes - c)
            reduction_step = PRIOR_VARIANCE * load_vector(scratch, n_classes + c, n_classes - c)
            for node_id in path_nodes:
                offset = _get_flat_node_index(node_id, node_capacity) * n_classes + c
                reduction = load_vector(reductions, offset, n_classes - c)
                new_means = load_vector(means, offset, n_classes - c) + (1 - reduction) * mean_step
                store_vector(means, offset, n_classes - c, new_means)
                reduction += (1 - reduction) * (1 - reduction) * reduction_step
                store_vector(reductions, offset, n_classes - c, (1 - FORGETTING_RATE) * reduction + SUBNORMAL_GUARD)

        for node_id in path_nodes:
            tree = np.uint32(node_id % TREE_COUNT)
            node_index = np.uint32(node_id // TREE_COUNT)
            class_counts[tree, node_index, np.uint32(class_index)] += np.float32(sample_weight)
            nodes[tree, node_index].total_weight += np.float32(sample_weight)

    @kernel
    def _try_split(self, tree: int, node_index: int, feature_indices: Array) -> None:
        """Split a leaf if a candidate has enough gain. Otherwise resample its candidates after MAX_LEAF_ROWS rows.

        The children divide the leaf's counts of the classes that occur in its histograms.
        """
        nodes = self.nodes[tree]
        class_counts = self.class_counts[tree]
        leaves = self.leaves[tree]
        class_groups = self.class_groups[tree]
        node = nodes[node_index]
        leaf = leaves[node.leaf_index]
        left_fractions = np.empty(CLASS_GROUP_COUNT, np.float32)
        seed = splitmix64(self.row_count) + 2 * tree
        min_gain_ratio = HIGH_SPLIT_THRESHOLD if tree % 2 else LOW_SPLIT_THRESHOLD
        candidate, threshold = find_best_split(leaf, self.feature_gains, min_gain_ratio, left_fractions)
        if candidate >= 0:
            left = self.node_counts[tree]
            right = left + 1
            self.node_counts[tree] = left + 2
            node.feature = leaf.features[candidate]
            node.threshold = threshold
            node.left = left
            nodes[left].leaf_index = node.leaf_index
            nodes[right].leaf_index = left // 2 + 1
            for c, group in enumerate(class_groups[node.leaf_index]):
                if group:
                    class_counts[left, c] = class_counts[node_index, c] * left_fractions[group - 1]
                    class_counts[right, c] = class_counts[node_index, c] - class_counts[left, c]
                    nodes[left].total_weight += class_counts[left, c]
                    nodes[right].total_weight += class_counts[right, c]
            for side in range(2):
                child = nodes[left + side]
                child.parent = node_index
                child.depth = node.depth + 1
                class_groups[child.leaf_index] = 0
                initialize_leaf(
                    nodes, leaves[child.leaf_index], left + side, feature_indices, self.feature_gains, seed + side
                )
        elif leaf.row_count >= MAX_LEAF_ROWS:
            class_groups[node.leaf_index] = 0
            initialize_leaf(nodes, leaf, node_index, feature_indices, self.feature_gains, seed)

    def _resize_arrays(self, node_capacity: int, n_classes: int, n_features: int) -> None:
        leaf_capacity = node_capacity // 2 + 1
        self.feature_gains = pad_array(self.feature_gains, get_tree_feature_index(n_features), fill_value=1)
        self.nodes = pad_array(self.nodes, node_capacity, 1)
        self.leaves = pad_array(self.leaves, leaf_capacity, 1)
        self.class_groups = _pad_class_array(self.class_groups, leaf_capacity, n_classes)
        self.class_counts = _pad_class_array(self.class_counts, node_capacity, n_classes)
        self.weight_means = _pad_class_array(self.weight_means, node_capacity, n_classes)
        self.variance_reductions = _pad_class_array(self.variance_reductions, node_capacity, n_classes)

    def begin_context(self) -> None:
        self._reset_oldest_tree()

    def _maintain_trees(self) -> None:
        """Reset the oldest tree if it is full, and keep the class counts within the precision of float32."""
        max_nodes = _get_max_nodes(self.class_counts.shape[2])
        if self.node_counts[self.reset_count % TREE_COUNT] + 2 > max_nodes:
            self._reset_oldest_tree()
        heavy_trees = self.nodes["total_weight"][:, 0] > MAX_TREE_WEIGHT
        self.class_counts[heavy_trees] /= 2
        self.nodes["total_weight"][heavy_trees] /= 2

    def _reset_oldest_tree(self) -> None:
        tree = self.reset_count % TREE_COUNT
        self.reset_count += 1
        self.nodes[tree] = np.zeros((), NODE_DTYPE)
        self.node_counts[tree] = 0
        self.class_counts[tree] = 0
        self.weight_means[tree] = 0
        self.variance_reductions[tree] = 0

    def create_frozen_copy(self) -> Self:
        training_arrays = (self.leaves, self.class_groups, self.variance_reductions)
        return copy.deepcopy(self, {id(array): array[:0].copy() for array in training_arrays})


def _pad_class_array(array: Array, capacity: int, n_classes: int) -> Array:
    """Pad `array` with zeros to at least the shape (TREE_COUNT, capacity, n_classes)."""
    return pad_array(pad_array(array, capacity, 1), n_classes, 2)


@inline_kernel
def _get_max_nodes(n_classes: int) -> int:
    """Return the limit on the nodes of one tree."""
    return min(MAX_NODES, MAX_CLASS_COUNTERS // (TREE_COUNT * n_classes))


@inline_kernel
def _get_flat_node_index(node_id: int, node_capacity: int) -> int:
    """Convert a node id from `_traverse_trees` to an index into a flattened (TREE_COUNT, node_capacity) array."""
    return node_id % TREE_COUNT * node_capacity + node_id // TREE_COUNT


@kernel
def _traverse_trees(
    nodes: Any, block_indices: Array, values: Array, row: int, path_nodes: Array, leaf_nodes: Array
) -> int:
    """Find one row's path in every tree, and return the total number of nodes on the paths.

    `path_nodes` receives the node ids, `node_index * TREE_COUNT + tree`, and `leaf_nodes` the index of each tree's
    last node. `path_nodes` is also the queue of a branchless breadth-first search, so consecutive steps have no data
    dependency and no branch to mispredict.
    """
    for root_id in range(TREE_COUNT):
        path_nodes[root_id] = root_id
    head = np.uint64(0)
    tail = np.uint64(TREE_COUNT)
    while head < tail:
        tree = np.uint32(path_nodes[head] % TREE_COUNT)
        node_index = np.uint32(path_nodes[head] // TREE_COUNT)
        node = nodes[tree, node_index]
        leaf_nodes[tree] = node_index
        value = get_feature_value(block_indices, values, node.feature, row)
        path_nodes[tail] = (node.left + (value >= node.threshold)) * TREE_COUNT + tree
        head += np.uint64(1)
        tail += np.uint64(node.left > 0)
    return int(np.int64(tail))
