"""Split selection: a leaf keeps histograms of a few candidate features, and splits when one separates its classes."""

from typing import Any

import numpy as np

from ..._jit.dispatcher import kernel
from ...numerics.arrays import Array, splitmix64
from ..tree_features import compute_bin_range, sample_feature

CANDIDATE_COUNT = 8
"""The maximum number of candidate features in a leaf."""
BIN_COUNT = 16
CLASS_GROUP_COUNT = 4
"""A leaf's histograms count groups of classes, so that their size is independent of the number of classes."""
GRACE_PERIOD = 8
"""The number of rows that a leaf receives between split attempts."""
MAX_LEAF_ROWS = 248
"""A leaf that has not split after this many rows samples new candidates."""
FEATURE_GAIN_WINDOW = 128
"""The time constant of the moving average in `feature_gains`, in units of summed Gini gain."""

NODE_DTYPE = np.dtype(
    [
        ("feature", np.uint32),
        ("threshold", np.float32),
        ("total_weight", np.float32),  # the sum of the node's class counts
        ("left", np.uint16),  # 0 for a leaf; otherwise the children are `left` and `left + 1`
        ("parent", np.uint16),
        ("leaf_index", np.uint16),
        ("depth", np.uint16),
    ]
)
LEAF_DTYPE = np.dtype(
    [
        ("row_count", np.int32),
        ("features", np.uint32, CANDIDATE_COUNT),
        ("lower_bounds", np.float32, CANDIDATE_COUNT),
        ("bin_widths", np.float32, CANDIDATE_COUNT),  # 0 for an unused candidate
        ("histograms", np.uint8, (CANDIDATE_COUNT, BIN_COUNT, CLASS_GROUP_COUNT)),
    ]
)


@kernel
def initialize_leaf(
    nodes: Any, leaf: Any, node_index: int, feature_indices: Array, feature_gains: Array, random_state: int
) -> None:
    """Clear `leaf`, the statistics of `nodes[node_index]`, and sample its candidates from `feature_indices`."""
    leaf.row_count = 0
    leaf.histograms[:] = 0
    leaf.bin_widths[:] = 0
    feature_count = len(feature_indices)
    for k in range(min(CANDIDATE_COUNT, int(np.ceil(1.5 * np.sqrt(feature_count))))):
        feature, random_state = sample_feature(feature_indices, feature_gains, leaf.features[:k], random_state)
        lower, upper = compute_bin_range(nodes, node_index, feature)
        random_state = splitmix64(random_state)
        leaf.features[k] = feature
        leaf.bin_widths[k] = max(upper - lower, 1e-3) / BIN_COUNT
        jitter = random_state % 1024 / 1024 - 0.5  # gives each tree different thresholds
        leaf.lower_bounds[k] = lower + leaf.bin_widths[k] * jitter


@kernel
def find_best_split(leaf: Any, feature_gains: Array, min_gain_ratio: float, left_totals: Array) -> tuple[int, float]:
    """Find the split of `leaf` that most reduces the Gini impurity.

    Parameters
    ----------
    leaf : record of LEAF_DTYPE
    feature_gains : ndarray of shape (n_tree_features,)
        Updated for all of the leaf's candidates if a split is found.
    min_gain_ratio
        The gain must exceed this multiple of the gain that one threshold would have by chance.
    left_totals : ndarray of shape (CLASS_GROUP_COUNT,)
        Output: if a split is found, the fraction of each class group's rows that lies below the threshold.

    Returns
    -------
    candidate : int
        An index into `leaf.features`, or -1 if no split has enough gain.
    threshold : float
    """
    histograms = leaf.histograms
    row_count = np.float32(leaf.row_count)
    group_totals = np.zeros(CLASS_GROUP_COUNT, np.float32)
    gains = np.zeros(CANDIDATE_COUNT, np.float32)
    for bin_index in range(BIN_COUNT):
        for group in range(CLASS_GROUP_COUNT):
            group_totals[group] += histograms[0, bin_index, group]
    impurity = row_count
    for group in range(CLASS_GROUP_COUNT):
        impurity -= group_totals[group] * group_totals[group] / row_count

    best_candidate = 0
    split_bin = 0
    candidate = 0
    while impurity > 1e-3 and candidate < CANDIDATE_COUNT and leaf.bin_widths[candidate]:
        left_totals[:] = 0
        left_count = np.float32(0)
        for bin_index in range(BIN_COUNT - 1):
            bin_total = np.float32(0)
            for group in range(CLASS_GROUP_COUNT):
                left_totals[group] += histograms[candidate, bin_index, group]
                bin_total += histograms[candidate, bin_index, group]
            left_count += bin_total
            if bin_total and left_count < row_count:
                gain = np.float32(0)
                for group in range(CLASS_GROUP_COUNT):
                    gain += (left_totals[group] * row_count - group_totals[group] * left_count) ** 2
                gain /= row_count * left_count * (row_count - left_count)
                if gain > gains[best_candidate]:
                    best_candidate = candidate
                    split_bin = bin_index + 1
                gains[candidate] = max(gains[candidate], gain)
        candidate += 1
    candidate_count = candidate
    if gains[best_candidate] * row_count <= min_gain_ratio * impurity + 1e-3:
        return -1, 0.0

    total_gain = 0.0
    rate = min(0.5, gains[best_candidate] / FEATURE_GAIN_WINDOW)
    for k in range(candidate_count):
        total_gain += gains[k]
    for k in range(candidate_count):
        relative_gain = gains[k] * candidate_count / total_gain
        feature_gains[leaf.features[k]] += (relative_gain - feature_gains[leaf.features[k]]) * rate

    # The threshold goes in the middle of the run of empty bins that starts at `split_bin`.
    left_totals[:] = 0
    empty_bin_count = 0
    is_run_empty = True
    for bin_index in range(BIN_COUNT):
        for group in range(CLASS_GROUP_COUNT):
            if bin_index < split_bin:
                left_totals[group] += histograms[best_candidate, bin_index, group]
            elif histograms[best_candidate, bin_index, group]:
                is_run_empty = False
        if is_run_empty and bin_index >= split_bin:
            empty_bin_count += 1
    for group in range(CLASS_GROUP_COUNT):
        left_totals[group] /= max(group_totals[group], 1)
    threshold = leaf.lower_bounds[best_candidate] + (split_bin + empty_bin_count / 2) * leaf.bin_widths[best_candidate]
    return best_candidate, threshold
