"""Distinguish a quantity, such as a delay in minutes, from many classes that are coded as integers.

Adjacent values of a quantity have similar rows and similar frequencies, and adjacent class codes do not. Both are
measured by the serial correlation (von Neumann, 1941) over the values in ascending order.
"""

import numpy as np
import pandas as pd
from scipy import sparse, stats

from liquid_stream.evaluation.diagnostics.words import build_word_matrix
from liquid_stream.numerics.arrays import Array

MAX_ORDINAL_VALUES = 20
"""A label with at most this many values, such as a rating, is always treated as classes."""
MIN_CLASS_CODE = -1
MIN_SIGNAL_STATISTIC = 3.0
MIN_COLUMN_STATISTIC = 4.0
"""The threshold for a single column is higher, because every column is tested."""
MIN_SERIAL_CORRELATION = 0.6
MAX_SINGLETON_FRACTION = 0.1
"""The fraction of rows with a unique label is Good and Turing's estimate of the probability of an unseen label."""


def is_numeric_target(classes: pd.Index, class_counts: Array, sample: pd.DataFrame, class_indices: Array) -> bool:
    """Return whether the labels are a quantity.

    Parameters
    ----------
    classes, class_counts
        The distinct labels in ascending order, and the number of rows with each.
    sample, class_indices
        Rows in random order, with float and string columns, and their indices in `classes`.
    """
    if len(classes) <= MAX_ORDINAL_VALUES or classes.dtype.kind not in "if":
        return False
    if classes.dtype.kind == "f" or classes[0] < MIN_CLASS_CODE:
        return True
    ranks = pd.Series(class_indices).groupby(class_indices).cumcount().to_numpy()
    halves = [_build_class_indicators(class_indices, ranks % 2 == half, len(classes)) for half in (0, 1)]
    weight_ratio = _compute_weight_ratio(halves)
    total_products = np.zeros((2, len(classes)))
    for _, values in sample.items():
        products = _compute_centroid_products(values, halves) * [[1], [weight_ratio]]
        # A text that identifies each class outweighs a coarser column, such as a topic, in whose order they are coded.
        if values.dtype != float and _has_signal(products, MIN_COLUMN_STATISTIC) and not _is_smooth(products):
            return False
        total_products += products
    if _has_signal(total_products, MIN_SIGNAL_STATISTIC):
        return _is_smooth(total_products)
    return _has_histogram_of_quantity(classes, class_counts)


def _build_class_indicators(class_indices: Array, mask: Array, class_count: int) -> sparse.csr_array:
    """Return a matrix of shape (n_classes, n_rows) that sums each class's rows in `mask`, scaled to unit variance."""
    selected_classes = class_indices[mask]
    weights = np.bincount(selected_classes)[selected_classes] ** -0.5
    return sparse.csr_array((weights, (selected_classes, np.flatnonzero(mask))), (class_count, len(mask)))


def _compute_weight_ratio(halves: list[sparse.csr_array]) -> float:
    """Return the factor that gives the products of adjacent classes the same total weight as those of equal classes.

    It exceeds 1 if the frequencies alternate, as when round amounts are the most common.
    """
    first, second = (half.sum(1)[:, None] for half in halves)
    same_weight, adjacent_weight = _multiply_rows(first, second).sum(1)
    return float(same_weight / adjacent_weight) if adjacent_weight else 1.0


def _compute_centroid_products(values: pd.Series, halves: list[sparse.csr_array]) -> Array:
    """Apply `_multiply_rows` to the class centroids in the two halves of the sample, whose noise is independent."""
    if values.dtype == float:
        features = sparse.csr_array(values.rank(pct=True).fillna(0.5).to_numpy()[:, None])
    else:
        features = build_word_matrix(values)
    means = features.sum(0) / len(values)
    variance = features.power(2).sum() / len(values) - means @ means
    if variance < 1e-9:
        return np.zeros((2, halves[0].shape[0]))
    first, second = ((half @ features).toarray() - np.outer(half.sum(1), means) for half in halves)
    return np.asarray(_multiply_rows(first, second) / variance)


def _multiply_rows(first: Array, second: Array) -> Array:
    """Return the inner products of rows with equal indices, and of rows with adjacent ones, with shape (2, n_rows)."""
    adjacent_products = (np.vecdot(first[:-1], second[1:]) + np.vecdot(second[:-1], first[1:])) / 2
    return np.array([np.vecdot(first, second), np.append(adjacent_products, 0)])


def _has_signal(products: Array, min_statistic: float) -> bool:
    """Whether the centroids differ significantly. Without a difference, the products have a mean of 0."""
    return bool(products[0].sum() > min_statistic * np.linalg.norm(products[0]))


def _is_smooth(products: Array) -> bool:
    return bool(products[1].sum() >= MIN_SERIAL_CORRELATION * products[0].sum())


def _has_histogram_of_quantity(classes: pd.Index, class_counts: Array) -> bool:
    if np.count_nonzero(class_counts == 1) > MAX_SINGLETON_FRACTION * class_counts.sum():
        return True
    are_consecutive = classes[-1] - classes[0] == len(classes) - 1
    if are_consecutive and class_counts.argmax() <= 1:  # codes that were assigned by frequency
        return False
    deviations = stats.rankdata(class_counts) - (len(classes) + 1) / 2  # ranks are robust to a spike, as at 0
    return bool(deviations[1:] @ deviations[:-1] > MIN_SERIAL_CORRELATION * (deviations @ deviations))
