"""Array utilities."""

import numpy as np

from .._jit.dispatcher import Array as Array
from .._jit.dispatcher import inline_kernel, kernel

_MIN_SOFTMAX_EXPONENT = -40
"""Smaller terms of a softmax become zero, which keeps slow subnormal numbers out of later computations."""


def pad_array(array: Array, length: int, axis: int = 0, fill_value: float = 0) -> Array:
    """Pad the end of `axis` with `fill_value` up to `length`. An array that is long enough is returned uncopied."""
    if array.shape[axis] >= length:
        return array
    padding_shape = list(array.shape)
    padding_shape[axis] = length - array.shape[axis]
    return np.concatenate([array, np.full(padding_shape, fill_value, array.dtype)], axis, dtype=array.dtype)


def reserve_capacity(array: Array, length: int, axis: int = 0) -> Array:
    """Pad `axis` with zeros to at least `length`. Growth is geometric, so repeated calls take amortised linear time."""
    capacity = array.shape[axis]
    if capacity >= length:
        return array
    return pad_array(array, max(length, capacity + capacity // 4), axis)


@kernel
def softmax(scores: Array) -> None:
    """Convert a vector of scores to probabilities, in place."""
    max_score = scores[0]
    for score in scores:
        max_score = max(max_score, score)
    total = 0.0
    for i in range(len(scores)):
        scores[i] = np.exp(scores[i] - max_score) if scores[i] - max_score > _MIN_SOFTMAX_EXPONENT else 0
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


@kernel
def softmax_rows(scores: Array) -> None:
    """Apply `softmax` to each row of a matrix, in place."""
    for i in range(len(scores)):
        softmax(scores[i])


@kernel
def find_nonzero_indices(mask: Array) -> Array:
    """Return the indices at which a boolean `mask` is true, like `np.flatnonzero`."""
    indices = np.empty(len(mask) + 1, np.int64)
    count = 0
    for index in range(len(mask)):  # branchless: the next iteration overwrites an index that is not counted
        indices[count] = index
        count += mask[index]
    return indices[:count]


@inline_kernel
def find_argmax(values: Array) -> int:
    """Return the index of the first maximum."""
    best_index = 0
    for index in range(len(values)):
        best_index = index if values[index] > values[best_index] else best_index
    return best_index


@kernel
def create_index_range(start: int, stop: int) -> Array:
    """Return `np.arange(start, stop)`, which itself takes numba far longer to compile."""
    indices = np.empty(stop - start, np.int64)
    for i in range(len(indices)):
        indices[i] = start + i
    return indices


@inline_kernel
def splitmix64(seed: int) -> int:
    """Hash `seed` to an integer in [0, 2**62) with the finaliser of SplitMix64."""
    bits = np.uint64(seed) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(2))  # type: ignore[return-value]
