"""Summary statistics of the columns and features over a set of rows."""

import math

import numpy as np

from .._jit.dispatcher import kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, pad_array
from ..parsing.values import MAX_MAGNITUDE
from ..schema.batch import Batch
from ..schema.block import Block
from ..schema.column_presence import Missingness
from ..schema.schema import PREDICTION_CHUNK_ROWS, Schema

MOMENTS_DTYPE = np.dtype([("value_count", float), ("zero_count", float), ("sum", float), ("sum_of_squares", float)])


class FeatureProfile(JitStruct):
    """The moments of each feature's signed square root, which is less sensitive to heavy tails than the raw value.

    Missing values are counted by column, because a block has no feature for a clock or a rare category.

    Attributes
    ----------
    moments : ndarray of MOMENTS_DTYPE, shape (n_features,)
    row_count : float
        The number of rows in `moments`.
    present_counts : ndarray of shape (n_columns,)
        The number of rows that have a value in each column, out of `presence_row_count`.
    presence_row_count : float
    known_column_count, known_feature_count : float
        For unlabelled rows, the size of the schema that encoded them. Later columns and features were not observed.
    """

    moments: Array = np.zeros(0, MOMENTS_DTYPE)
    row_count = 0.0
    present_counts: Array = np.zeros(0)
    presence_row_count = 0.0
    known_column_count = math.inf
    known_feature_count = math.inf
    _saved_attributes = ("moments", "row_count", "present_counts", "presence_row_count")

    @classmethod
    def from_batch(cls, batch: Batch, schema: Schema) -> FeatureProfile:
        """Profile unlabelled rows."""
        profile = cls()
        profile.known_column_count = len(schema.columns.indices)
        profile.known_feature_count = len(schema.features)
        missingness: list[Missingness] = []
        for rows in batch.get_block_slices(PREDICTION_CHUNK_ROWS):
            profile.add_block(schema.build_block(batch, rows, missingness))
            profile.add_presence(missingness.pop().present_counts, rows.stop - rows.start)
        return profile

    @kernel
    def add_block(self, block: Block) -> float:
        """Add the raw `block` to the moments, and return the new `row_count`."""
        feature_indices, values, _ = block
        if len(feature_indices) and feature_indices[-1] >= len(self.moments):
            self._resize_features(feature_indices[-1] + 1)
        moments = self.moments
        float_type = values.dtype.type
        for j in range(len(feature_indices)):
            value_count = np.int32(0)
            zero_count = np.int32(0)
            root_sum = 0.0
            magnitude_sum = 0.0
            for i in range(values.shape[1]):
                value = values[j, i]
                is_present = abs(value) < float_type(MAX_MAGNITUDE)
                magnitude = np.float64(abs(value) if is_present else float_type(0))
                value_count = np.int32(value_count + is_present)
                zero_count = np.int32(zero_count + (value == 0))
                root_sum += np.copysign(np.sqrt(magnitude), value)
                magnitude_sum += magnitude
            feature_moments = moments[feature_indices[j]]
            feature_moments.value_count += value_count
            feature_moments.zero_count += zero_count
            feature_moments.sum += root_sum
            feature_moments.sum_of_squares += magnitude_sum
        self.row_count += values.shape[1]
        return self.row_count

    def _resize_features(self, n_features: int) -> None:
        self.moments = pad_array(self.moments, n_features)

    def add_presence(self, present_counts: Array, row_count: float) -> None:
        """Add `row_count` rows, of which `present_counts` have a value in each column."""
        self.present_counts = _add_padded(self.present_counts, present_counts)
        self.presence_row_count += row_count

    def __add__(self, other: FeatureProfile) -> FeatureProfile:
        merged = FeatureProfile()
        merged.moments = _add_padded(self.moments.view(float), other.moments.view(float)).view(MOMENTS_DTYPE)
        merged.row_count = self.row_count + other.row_count
        merged.add_presence(self.present_counts, self.presence_row_count)
        merged.add_presence(other.present_counts, other.presence_row_count)
        merged.known_column_count = min(self.known_column_count, other.known_column_count)
        merged.known_feature_count = min(self.known_feature_count, other.known_feature_count)
        return merged

    def decay_counts(self, max_row_count: float) -> None:
        """Halve the weight of all rows if `row_count` exceeds `max_row_count`."""
        if self.row_count > max_row_count:
            self.moments = (self.moments.view(float) / 2).view(MOMENTS_DTYPE)
            self.row_count /= 2
            self.present_counts = self.present_counts / 2
            self.presence_row_count /= 2


def _add_padded(first: Array, second: Array) -> Array:
    length = max(len(first), len(second))
    return np.asarray(pad_array(first, length) + pad_array(second, length))
