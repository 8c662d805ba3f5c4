"""Compare `BoostedTrees` with a recursive traversal, an exhaustive split search and an assumed-density filter."""

import numpy as np
import pytest
from scipy.special import softmax

from liquid_stream._jit.simd import SIMD_WIDTH
from liquid_stream.learners.adf import MIN_DAMPING
from liquid_stream.learners.boosting import BoostedTrees, splitting, trees
from liquid_stream.learners.boosting.trees import MAX_TREES, NO_LEAF, PROTECTED_TREE_COUNT, TREE_NODES
from liquid_stream.learners.tree_features import get_tree_feature_index
from tests.learners.blocks import compute_scores, create_inputs, learn_rows

FEATURE_COUNT = 5
FIRST_TREE_FEATURE = get_tree_feature_index(0)
UNREACHABLE_ROW = 2**62


def generate_rows(rng, row_count, n_classes=2):
    """Return (X, y). Class 1 is a conjunction of three thresholds, and the other classes are intervals of feature 3."""
    X = rng.uniform(-1, 1, (row_count, FEATURE_COUNT)).astype(np.float32)
    other_classes = np.delete(np.arange(n_classes), 1)[((X[:, 3] + 1) / 2 * (n_classes - 1)).astype(int)]
    return X, np.where((X[:, 0] > -0.4) & (X[:, 1] < 0.5) & (X[:, 2] > -0.3), 1, other_classes)


def train_trees(rng, row_count, n_classes=2):
    X, y = generate_rows(rng, row_count, n_classes)
    return learn_rows(BoostedTrees(), create_inputs(X), y, n_classes)


def find_path(nodes, node_index, x):
    node = nodes[node_index]
    if not node["left"]:
        return [node_index]
    is_right = x[int(node["feature"]) - FIRST_TREE_FEATURE] >= node["threshold"]
    return [node_index, *find_path(nodes, int(node["left"] + is_right), x)]


def find_path_nodes(learner, x):
    return [index for root in range(0, len(learner.nodes), TREE_NODES) for index in find_path(learner.nodes, root, x)]


def get_used_node_mask(learner):
    return (np.arange(TREE_NODES) < learner.node_counts[:, None]).ravel()


def assert_leaf_pool_is_consistent(learner):
    """Assert that each pool entry is either free or referenced by exactly one leaf."""
    nodes = learner.nodes[get_used_node_mask(learner)]
    owners = nodes[nodes["leaf_index"] != NO_LEAF]
    assert not owners["left"].any()
    np.testing.assert_array_equal(np.sort(owners["leaf_index"]), np.flatnonzero(learner.leaves["row_count"] >= 0))
    assert learner.free_leaf_count + len(owners) == len(learner.leaves) <= trees.MAX_LEAVES
    assert len(nodes) == len(learner.node_counts) + 2 * np.count_nonzero(nodes["left"])
    assert nodes["depth"].max() <= trees.MAX_DEPTH


@pytest.mark.parametrize("n_classes", [2, SIMD_WIDTH + 3])
def test_scores_match_recursive_traversal(n_classes):
    rng = np.random.default_rng(0)
    learner = train_trees(rng, 4000, n_classes)
    assert learner.nodes["depth"].max() >= 2
    X, _ = generate_rows(rng, 40, n_classes)
    root = learner.nodes[learner.node_counts.argmax() * TREE_NODES]
    X[0, root["feature"] - FIRST_TREE_FEATURE] = root["threshold"]
    expected = [learner.weight_means[find_path_nodes(learner, x)].sum(0, dtype=float) for x in X]
    np.testing.assert_allclose(compute_scores(learner, create_inputs(X), n_classes)[0], expected, atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_split_matches_exhaustive_search_over_raw_gradients(n_classes):
    rng = np.random.default_rng(0)
    X, y = generate_rows(rng, splitting.MAX_LEAF_ROWS, n_classes)
    w = rng.uniform(0.5, 2, len(y))
    learner = BoostedTrees()
    probabilities = []
    for row in range(len(y)):
        inputs = create_inputs(X[[row]])
        probabilities.append(softmax(compute_scores(learner, inputs, n_classes)[0, 0].astype(float)))
        learner.learn_block(inputs, y[[row]], w[[row]], n_classes)
        learner.next_planting_row = UNREACHABLE_ROW
        if learner.nodes[0]["left"]:
            break
        leaf = learner.leaves[learner.nodes[0]["leaf_index"]].copy()
    assert learner.node_counts.tolist() == [3]

    X, y, w = X[: row + 1], y[: row + 1], w[: row + 1]
    codes = learner.class_codes[0]
    mean_codes = probabilities @ codes
    descents = w * (codes[y] - mean_codes)
    hessians = w * (probabilities @ codes**2 - mean_codes**2)

    def compute_gain(feature, threshold):
        is_right = X[:, feature - FIRST_TREE_FEATURE] >= threshold
        left, right, total = (
            descents[rows].sum() ** 2 / (hessians[rows].sum() + splitting.L2_PENALTY)
            for rows in (~is_right, is_right, slice(None))
        )
        return left + right - total

    expected_gain = max(
        compute_gain(feature, lower + bin_index / scale)
        for feature, lower, scale in zip(leaf["features"], leaf["lower_bounds"], leaf["bins_per_unit"], strict=True)
        for bin_index in range(1, splitting.BIN_COUNT)
    )
    assert expected_gain > splitting.MIN_GAIN
    assert compute_gain(learner.nodes[0]["feature"], learner.nodes[0]["threshold"]) == pytest.approx(expected_gain)


@pytest.mark.parametrize("n_classes", [2, SIMD_WIDTH + 3])
def test_weights_match_assumed_density_filter(n_classes):
    rng = np.random.default_rng(0)
    learner = train_trees(rng, 2000, n_classes)
    learner.next_planting_row = UNREACHABLE_ROW
    means, variances = learner.weight_means.astype(float), learner.weight_variances.astype(float)
    X, y = generate_rows(rng, 100, n_classes)
    for x, label, sample_weight in zip(X, y, rng.uniform(0.5, 2, len(y)), strict=True):
        path = find_path_nodes(learner, x)
        probabilities = softmax(means[path].sum(0))
        descents = sample_weight * (np.eye(n_classes)[label] - probabilities)
        curvatures = sample_weight * probabilities * (1 - probabilities)
        denominators = 1 + 2 * variances[path].sum(0) * np.maximum(curvatures, MIN_DAMPING * np.abs(descents))
        means[path] += variances[path] * descents / denominators
        variances[path] -= variances[path] ** 2 * curvatures / denominators
        variances[path] += trees.FORGETTING_RATE * (trees.PRIOR_VARIANCE - variances[path])

        was_used = get_used_node_mask(learner)
        learner.learn_block(create_inputs(x[None]), np.array([label]), np.array([sample_weight]), n_classes)
        is_new = get_used_node_mask(learner) & ~was_used
        variances[is_new] = learner.weight_variances[is_new]  # a split sets the prior variances of its children
    np.testing.assert_allclose(learner.weight_means, means, atol=1e-5)
    np.testing.assert_allclose(learner.weight_variances, variances, rtol=2e-5)


def test_trees_learn_conjunction_of_thresholds():
    rng = np.random.default_rng(0)
    learner = train_trees(rng, 8000)
    X, y = generate_rows(rng, 2000)
    assert np.mean(compute_scores(learner, create_inputs(X), 2)[0].argmax(1) == y) > 0.97


@pytest.mark.parametrize("class_probabilities", [[0.5, 0.5], [0.9, 0.1], [0.25] * 4])
def test_trees_rarely_split_on_noise(class_probabilities):
    rng = np.random.default_rng(0)
    X = rng.normal(0, 0.7, (10_000, 20))
    y = rng.choice(len(class_probabilities), len(X), p=class_probabilities)
    learner = learn_rows(BoostedTrees(), create_inputs(X), y, len(class_probabilities))
    assert np.count_nonzero(learner.nodes["left"]) <= len(learner.node_counts) / 10


def test_leaf_pool_is_consistent_after_tree_replacement_and_begin_context():
    rng = np.random.default_rng(0)
    learner = BoostedTrees()

    def learn_and_check(row_count):
        X = rng.uniform(-1, 1, (row_count, FEATURE_COUNT))
        y = (np.sin(4 * X[:, 0] + 3 * X[:, 1]) + X[:, 2] * X[:, 3] > 0).astype(int)
        learn_rows(learner, create_inputs(X), y, 2, block_size=256)
        assert_leaf_pool_is_consistent(learner)

    while len(learner.node_counts) < MAX_TREES:
        learn_and_check(1000)
    for _ in range(2):
        planting_row = learner.next_planting_row
        protected_trees = np.argsort(learner.planting_rows, kind="stable")[-PROTECTED_TREE_COUNT:]
        learn_and_check(planting_row - learner.row_count + 1)
        (replaced_tree,) = np.flatnonzero(learner.planting_rows == planting_row)
        assert replaced_tree not in protected_trees
        assert learner.node_counts[replaced_tree] == 1

        protected_trees = np.argsort(learner.planting_rows, kind="stable")[-PROTECTED_TREE_COUNT:]
        learner.begin_context()
        assert_leaf_pool_is_consistent(learner)
        replaced_trees = np.flatnonzero(learner.planting_rows == learner.row_count)
        assert len(np.setdiff1d(replaced_trees, protected_trees)) == len(replaced_trees) == PROTECTED_TREE_COUNT
        assert (learner.node_counts[replaced_trees] == 1).all()
    learn_and_check(1000)
    assert len(learner.node_counts) == MAX_TREES
