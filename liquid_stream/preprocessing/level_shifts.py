"""Detection and removal of level shifts, as when a sensor's zero point changes.

One scale over both levels would leave no resolution within either. A value is therefore translated to the feature's
first level before it is scaled, and a fixed offset encodes its level afterwards.
"""

from typing import Any

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.struct import JitStruct
from ..numerics.arrays import Array
from ..parsing.values import MAX_MAGNITUDE
from ..schema.block import Block

MIN_SHIFT_ROWS = 24
"""The number of consecutive outliers that are tested for a level shift."""
MIN_SHIFT_Z_SCORE = 30.0
"""They form a new level if their mean is this many of their standard deviations from the origin."""
OUTLIER_THRESHOLD = 12.0
"""In scaled units. The boundary between two levels is their midpoint, and must lie beyond the old level's values."""
ASINH_OUTLIER_THRESHOLD = 3.0
"""OUTLIER_THRESHOLD for a feature on the asinh scale."""
LEVEL_SPACING = 8.0
"""The distance between adjacent levels, in scaled units."""
MAX_LEVELS = 8
"""Per feature. Further shifts are left to the ordinary scaling."""

LEVEL_DTYPE = np.dtype([("feature", np.int64), ("mean", float), ("offset", float)])
OUTLIER_RUN_DTYPE = np.dtype(
    [("row_count", np.int64), ("mean", float), ("squared_deviation_sum", float), ("level_shift", float)]
)


class LevelShifts(JitStruct):
    """The levels of the features that have shifted.

    Attributes
    ----------
    levels : ndarray of LEVEL_DTYPE, shape (n_levels,)
        Sorted by feature, then by order of detection. `mean` is in raw units and `offset` in scaled units.
    outlier_runs : ndarray of OUTLIER_RUN_DTYPE, shape (feature_capacity,)
        The raw moments of each feature's current run of consecutive outliers.
    """

    levels: Array = np.zeros(0, LEVEL_DTYPE)
    outlier_runs: Array = np.zeros(0, OUTLIER_RUN_DTYPE)

    @kernel
    def remove_shifts(self, block: Block) -> tuple[Block, Array]:
        """Return `block` translated to each feature's first level, and the offset of each value's nearest level."""
        feature_indices, values, tokens = block
        levels = self.levels
        unshifted_values = values.copy()
        offsets = np.zeros(values.shape, np.float32)
        stop = 0
        for j in range(len(feature_indices)):
            while stop < len(levels) and levels[stop].feature < feature_indices[j]:
                stop += 1
            start = stop
            while stop < len(levels) and levels[stop].feature == feature_indices[j]:
                stop += 1
            if stop == start:
                continue
            for i in range(values.shape[1]):
                value = values[j, i]
                nearest_level = levels[start]
                for level in levels[start:stop]:
                    if abs(value - level.mean) < abs(value - nearest_level.mean):
                        nearest_level = level
                if nearest_level.offset and 0 < abs(value) < MAX_MAGNITUDE:
                    unshifted_values[j, i] = value - nearest_level.mean + levels[start].mean
                    offsets[j, i] = nearest_level.offset
        return Block(feature_indices, unshifted_values, tokens), offsets

    @kernel
    def detect_shifts(self, block: Block, transforms: Any) -> Block:
        """Extend each feature's run of outliers, and add a level where a run passes the test.

        `transforms` holds the scaler's parameters by feature index. Returns `block` with all shifts removed.
        """
        feature_indices, raw_values, _ = block
        outlier_runs = self.outlier_runs
        has_new_level = False
        unshifted_block = self.remove_shifts(block)[0] if len(self.levels) else block
        for j in range(len(feature_indices)):
            run = outlier_runs[feature_indices[j]]
            transform = transforms[feature_indices[j]]

            # Find the trailing values that are all outliers or missing.
            start = raw_values.shape[1]
            while start and (
                not abs(raw_values[j, start - 1]) < MAX_MAGNITUDE
                or _is_outlier(transform, unshifted_block.values[j, start - 1])
            ):
                start -= 1
            if start and run.row_count:
                _reset_run(run)

            for i in range(start, raw_values.shape[1]):
                if abs(raw_values[j, i]) < MAX_MAGNITUDE:
                    run.row_count += 1
                    deviation = raw_values[j, i] - run.mean
                    run.mean += deviation / run.row_count
                    run.squared_deviation_sum += deviation * (raw_values[j, i] - run.mean)
                    run.level_shift = raw_values[j, i] - unshifted_block.values[j, i]

            if run.row_count >= MIN_SHIFT_ROWS:
                origin = _compute_raw_origin(transform)
                min_distance = MIN_SHIFT_Z_SCORE * np.sqrt(run.squared_deviation_sum / run.row_count)
                if 0 < min_distance < abs(run.mean - run.level_shift - origin):
                    self._add_level(feature_indices[j], run.mean, origin)
                    has_new_level = True
                _reset_run(run)
        return self.remove_shifts(block)[0] if has_new_level else unshifted_block

    def _add_level(self, feature: int, mean: float, origin: float) -> None:
        """Add a level at `mean`. A feature's first shift also records `origin` as its first level."""
        feature_levels = self.levels[self.levels["feature"] == feature]
        if len(feature_levels) >= MAX_LEVELS:
            return
        new_levels = [] if len(feature_levels) else [(feature, origin, 0.0)]
        first_mean = feature_levels["mean"][0] if len(feature_levels) else origin
        offsets = np.append(feature_levels["offset"], 0)
        offset = offsets.max() + LEVEL_SPACING if mean > first_mean else offsets.min() - LEVEL_SPACING
        new_levels.append((feature, mean, offset))
        levels = np.append(self.levels, np.array(new_levels, LEVEL_DTYPE))
        self.levels = levels[levels["feature"].argsort(kind="stable")]

    def rescale_offsets(self, gain: Array) -> None:
        """Multiply the offsets by `gain`, the factor by which a refit changed each feature's scaled values."""
        self.levels = self.levels.copy()
        self.levels["offset"] *= gain[self.levels["feature"]]


@inline_kernel
def _reset_run(run: Any) -> None:
    run.row_count = 0
    run.mean = 0
    run.squared_deviation_sum = 0


@inline_kernel
def _compute_raw_origin(transform: Any) -> float:
    return float(transform.asinh_scale * np.sinh(transform.origin) if transform.asinh_scale else transform.origin)


@inline_kernel
def _is_outlier(transform: Any, value: float) -> bool:
    if not value or not transform.gain:  # a zero has no level, and a constant feature has no scale
        return bool(value != 0 and transform.origin != 0 and value != _compute_raw_origin(transform))
    transformed_value = np.arcsinh(value / transform.asinh_scale) if transform.asinh_scale else value
    threshold = ASINH_OUTLIER_THRESHOLD if transform.asinh_scale else OUTLIER_THRESHOLD
    return bool(abs(transformed_value - transform.origin) * transform.gain > threshold)
