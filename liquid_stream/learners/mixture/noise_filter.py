"""Detect the features that are pure noise, which a Gaussian mixture cannot ignore by itself."""

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, pad_array, splitmix64
from ...schema.block import Block

GROUP_COUNT = 16
"""Rows are grouped by a hash of their class and their voter."""
MIN_ROWS = 200
"""The minimum number of sampled rows for a test."""
FULL_SAMPLE_ROWS = 2048
SAMPLING_INTERVAL = 16
"""After `FULL_SAMPLE_ROWS` rows in a context, one row in this many is sampled."""
MAX_NOISE_Z_SCORE = 3.0
"""A feature is noise if it differs between the groups by less than this many standard errors."""
MIN_SIGNAL_Z_SCORE = 8.0
"""No feature is excluded unless another differs between the groups by more than this many standard errors."""
MIN_NOISE_FEATURES = 8
MIN_NOISE_FRACTION = 0.5
"""A smaller number or fraction of noise features is kept: they do little harm, and may interact with other features."""
MAX_FEATURES = 256
"""With more features than this the filter is not updated, because the principal directions omit the noise."""
MIN_VARIANCE = 0.05
"""A feature with a smaller variance does no harm, and is never excluded."""

NOISE_STATISTICS_DTYPE = np.dtype([("is_excluded", np.bool_), ("mean", np.float32), ("variance", np.float32)])
GROUP_SUMS_DTYPE = np.dtype([("values", float), ("absolute_values", float), ("squares", float)])


class NoiseFeatureFilter(JitStruct):
    """A one-way analysis of variance of each feature, and of its absolute value (Levene's test).

    Attributes
    ----------
    group_sums : array of shape (n_features, GROUP_COUNT)
        The sums of the sampled values, of their absolute values and of their squares.
    group_counts : array of shape (GROUP_COUNT,)
        The number of sampled rows in each group.
    noise_statistics : array of shape (n_features at the last test,)
        Whether each feature is excluded, and its mean and variance at the last test that excluded it.
    context_row_count : int
        The number of rows since the student changed.
    student : int
        The student of the last block.
    """

    group_sums = np.zeros((0, GROUP_COUNT), GROUP_SUMS_DTYPE)
    group_counts = np.zeros(GROUP_COUNT)
    noise_statistics = np.zeros(0, NOISE_STATISTICS_DTYPE)
    context_row_count = 0
    student = 0

    @kernel
    def update_statistics(self, inputs: Block, y: Array, student: int, n_features: int) -> None:
        """Add a sample of the rows of `inputs`, whose class indices are `y`, to the group sums."""
        if student != self.student:
            self.context_row_count = 0
            self.student = student
        if MIN_NOISE_FEATURES < n_features <= MAX_FEATURES:
            interval = 1 if self.context_row_count < FULL_SAMPLE_ROWS else SAMPLING_INTERVAL
            first_row = -self.context_row_count % interval
            for row in range(first_row, len(y), interval):
                if n_features > len(self.group_sums):
                    self._add_features(n_features)
                group_sums = self.group_sums
                group = (y[row] + splitmix64(student)) % GROUP_COUNT
                self.group_counts[group] += 1
                for j, feature in enumerate(inputs.feature_indices):
                    sums = group_sums[feature, group]
                    value = inputs.values[j, row]
                    sums.values += value
                    sums.absolute_values += abs(value)
                    sums.squares += value**2
        self.context_row_count += len(y)

    def _add_features(self, n_features: int) -> None:
        self.group_sums = pad_array(self.group_sums, n_features)

    def compute_excluded_mask(self, already_excluded: Array, retest: bool) -> Array:
        """Return a mask of the features that are noise or `already_excluded`.

        Without `retest`, or with too few rows, the result of the last test is used.
        """
        if retest and self.group_counts.sum() >= MIN_ROWS and np.count_nonzero(self.group_counts) > 1:
            self._update_noise_statistics(already_excluded)
        return np.asarray(already_excluded | pad_array(self.noise_statistics["is_excluded"], len(already_excluded)))

    def _update_noise_statistics(self, already_excluded: Array) -> None:
        row_count = self.group_counts.sum()
        means = self.group_sums["values"].sum(1) / row_count
        variances = self.group_sums["squares"].sum(1) / row_count - means**2
        z_scores = self._compute_z_scores()
        is_tested = (variances > MIN_VARIANCE) & ~already_excluded[: len(z_scores)]
        is_noise = is_tested & (z_scores < MAX_NOISE_Z_SCORE)
        has_enough_noise = is_noise.sum() >= max(MIN_NOISE_FEATURES, MIN_NOISE_FRACTION * is_tested.sum())
        if not (has_enough_noise and z_scores.max() > MIN_SIGNAL_Z_SCORE):
            is_noise[:] = False
        self.noise_statistics = pad_array(self.noise_statistics, len(is_noise))
        self.noise_statistics["is_excluded"] = is_noise
        self.noise_statistics["mean"][is_noise] = means[is_noise]
        self.noise_statistics["variance"][is_noise] = variances[is_noise]

    def _compute_z_scores(self) -> Array:
        """Return the larger of each feature's two F ratios as a z-score, by the Wilson-Hilferty transform."""
        row_count = self.group_counts.sum()
        degrees_of_freedom = np.count_nonzero(self.group_counts) - 1
        cube_root_variance = 2 / (9 * degrees_of_freedom)
        total_squares = self.group_sums["squares"].sum(1)
        z_scores = []
        for sums in self.group_sums["values"], self.group_sums["absolute_values"]:
            explained_squares = (sums**2 / np.maximum(self.group_counts, 1)).sum(1)
            between_squares = explained_squares - sums.sum(1) ** 2 / row_count
            within_variance = (total_squares - explained_squares) / (row_count - degrees_of_freedom - 1)
            f_ratio = np.maximum(between_squares, 0) / degrees_of_freedom / np.maximum(within_variance, 1e-9)
            z_scores.append((np.cbrt(f_ratio) - 1 + cube_root_variance) / cube_root_variance**0.5)
        return np.asarray(np.maximum(*z_scores))
