"""Split selection for boosting, from histograms of the gradient and the Hessian (Chen and Guestrin, 2016)."""

from typing import Any

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ...numerics.arrays import Array, splitmix64
from ..tree_features import compute_bin_range, get_feature_value, sample_feature

CANDIDATE_COUNT = 8
BIN_COUNT = 32
CHECK_INTERVAL_ROWS = 128
MAX_LEAF_ROWS = 8192
"""A leaf that has not split after this many rows samples new candidates."""
L2_PENALTY = 20.0
MIN_GAIN = 14.0
"""A split needs this gain, which is a chi-squared statistic with one degree of freedom."""
MIN_PROPOSAL_GAIN = 8.4
MIN_CONFIRMATION_GAIN = 4.0
"""A split is first proposed, and must then also have this gain on the rows after the proposal alone. That guards
against the choice among hundreds of thresholds, and against a residual that another tree has since removed."""
NO_PROPOSAL = -1

LEAF_DTYPE = np.dtype(
    [
        ("row_count", np.int32),
        ("proposed_candidate", np.int32),
        ("proposed_bin", np.int32),
        ("proposal_sums", np.float32, 4),  # the result of `_sum_sides` at the time of the proposal
        ("features", np.uint32, CANDIDATE_COUNT),
        ("lower_bounds", np.float32, CANDIDATE_COUNT),
        ("bins_per_unit", np.float32, CANDIDATE_COUNT),
        ("histograms", np.float32, (CANDIDATE_COUNT, BIN_COUNT, 2)),  # the negative gradient and the Hessian
    ]
)


@kernel
def initialize_leaf(
    nodes: Any, leaf: Any, node_index: int, feature_indices: Array, feature_gains: Array, random_state: int
) -> None:
    """Clear `leaf`, the statistics of `nodes[node_index]`, and sample its candidates from `feature_indices`."""
    leaf.row_count = 0
    leaf.proposed_candidate = NO_PROPOSAL
    leaf.histograms[:] = 0
    for k in range(CANDIDATE_COUNT):
        feature, random_state = sample_feature(feature_indices, feature_gains, leaf.features[:k], random_state)
        lower, upper = compute_bin_range(nodes, node_index, feature)
        random_state = splitmix64(random_state)
        bin_width = max(upper - lower, 1e-3) / BIN_COUNT
        leaf.features[k] = feature
        leaf.bins_per_unit[k] = 1 / bin_width
        leaf.lower_bounds[k] = lower + bin_width * (random_state % 1024 / 1024 - 0.5)  # differs between the trees


@inline_kernel
def add_to_histograms(leaf: Any, block_indices: Array, values: Array, row: int, descent: Any, hessian: Any) -> None:
    for k in range(CANDIDATE_COUNT):
        value = get_feature_value(block_indices, values, leaf.features[k], row)
        bin_index = np.uint32(min(max((value - leaf.lower_bounds[k]) * leaf.bins_per_unit[k], 0), BIN_COUNT - 1))
        leaf.histograms[k, bin_index, 0] += descent
        leaf.histograms[k, bin_index, 1] += hessian
    leaf.row_count += 1


@kernel
def find_confirmed_split(leaf: Any, sums: Array) -> tuple[int, float]:
    """Return the candidate and the threshold of a split that has passed both tests, or -1. Else it may propose one.

    For a split, `sums` receives the sums of the negative gradient and the Hessian on the left, then on the right.
    """
    histograms = leaf.histograms
    _sum_sides(histograms[0], 0, sums)
    total_descent = sums[2]
    total_hessian = sums[3]
    best_gain = np.float32(0)
    best_candidate = 0
    best_bin = 0
    for candidate in range(CANDIDATE_COUNT):
        descent = np.float32(0)
        hessian = np.float32(0)
        for bin_index in range(BIN_COUNT - 1):
            descent += histograms[candidate, bin_index, 0]
            hessian += histograms[candidate, bin_index, 1]
            gain = _compute_gain(descent, hessian, total_descent - descent, total_hessian - hessian)
            if gain > best_gain:
                best_gain = gain
                best_candidate = candidate
                best_bin = bin_index + 1

    feature = leaf.features[best_candidate]
    if leaf.proposed_candidate == NO_PROPOSAL or leaf.features[leaf.proposed_candidate] != feature:
        leaf.proposed_candidate = best_candidate if best_gain > MIN_PROPOSAL_GAIN else NO_PROPOSAL
        leaf.proposed_bin = best_bin
        _sum_sides(histograms[best_candidate], best_bin, sums)
        for i in range(4):
            leaf.proposal_sums[i] = sums[i]
        return -1, 0.0
    _sum_sides(histograms[leaf.proposed_candidate], leaf.proposed_bin, sums)
    for i in range(4):
        sums[i] -= leaf.proposal_sums[i]
    if best_gain <= MIN_GAIN or _compute_gain(sums[0], sums[1], sums[2], sums[3]) <= MIN_CONFIRMATION_GAIN:
        return -1, 0.0
    _sum_sides(histograms[best_candidate], best_bin, sums)
    return best_candidate, leaf.lower_bounds[best_candidate] + best_bin / leaf.bins_per_unit[best_candidate]


@kernel
def _sum_sides(histogram: Array, split_bin: int, sums: Array) -> None:
    """Write the sums of the negative gradient and the Hessian below `split_bin`, then from it on, to `sums`."""
    sums[:] = 0
    for bin_index in range(BIN_COUNT):
        offset = 0 if bin_index < split_bin else 2
        sums[offset] += histogram[bin_index, 0]
        sums[offset + 1] += histogram[bin_index, 1]


@inline_kernel
def _compute_gain(left_descent: Any, left_hessian: Any, right_descent: Any, right_hessian: Any) -> Any:
    penalty = np.float32(L2_PENALTY)
    left_gain = left_descent * left_descent / (left_hessian + penalty)
    right_gain = right_descent * right_descent / (right_hessian + penalty)
    total_descent = left_descent + right_descent
    return left_gain + right_gain - total_descent * total_descent / (left_hessian + right_hessian + penalty)
