"""Online scaling of raw features to about unit magnitude, with one rule for pixels, tables and text.

* The spread of a feature is E[d²] / E[|d|] over deviations d from its mean. That is 1.25 standard deviations for a
  normal distribution, and half the range for a binary feature however rare one value is, so a pixel that is rarely
  nonzero is not amplified.
* A feature that is often zero or mostly missing keeps zero as its origin, so that zero and missing are equivalent and
  sparse input stays sparse. Any other feature is centred, and a missing value is imputed with the mean.
* A feature whose first values span orders of magnitude, as prices and counts do, gets an asinh transform.
* Outliers and sentinel values such as -999 are excluded from the statistics, and clipped before they reach the nets.
* On the fixed scale, all components of an embedding share one constant gain, so early and late rows stay comparable.
* A feature that shifts to another level keeps its resolution there: see `level_shifts`.
"""

import copy
from typing import Any

import numpy as np

from .._jit.dispatcher import inline_kernel, kernel
from .._jit.simd import add_scaled
from .._jit.struct import JitStruct
from ..numerics.arrays import Array, pad_array, reserve_capacity
from ..parsing.values import MAX_MAGNITUDE
from ..schema.block import Block
from .level_shifts import LevelShifts

MAX_UNSCALED_MAGNITUDE = 1e6
"""With scaling disabled, a value of this magnitude or more is treated as missing."""
CLIP_LIMIT = 6.0
"""The maximum magnitude of a scaled value."""
STATISTICS_WINDOW_ROWS = 20_000
"""The effective window of the running statistics."""
MIN_STABLE_COUNT = 32
"""A feature with fewer nonzero values than this has its transform refitted on every update."""
SCALER_WARMUP_COUNT = 256
"""The number of nonzero values of a feature that are accumulated one at a time."""
FIXED_SCALE_TOLERANCE = 64.0
"""A fixed transform is replaced once its gain is off by this factor, or its origin by a quarter as many spreads."""
EMBEDDING_TARGET_RMS = 0.5
"""The root mean square of an embedding's scaled components, at which squashing leaves most of them nearly unchanged."""
MAX_REFIT_INTERVAL = 8192
"""In rows. The feature count is the limit if it is larger."""
TAIL_SAMPLE_SIZE = 64
"""The number of nonzero values from which a heavy tail is detected."""
HEAVY_TAIL_RATIO = 0.35
"""A tail is heavy if the geometric mean of the magnitudes is below this fraction of their arithmetic mean. The ratio
for a normal distribution is 0.66."""

STATISTICS_DTYPE = np.dtype(
    [
        # Moments of the nonzero values.
        ("nonzero_count", float),
        ("mean", float),
        ("mean_absolute_deviation", float),
        ("variance", float),
        # Evidence that those moments are invalid.
        ("outlier_fraction", float),
        ("small_value_count", float),
        ("small_step_score", float),
        # Exponentially decayed counts of all values, as of `last_update_row`.
        ("zero_count", float),
        ("present_count", float),
        ("last_update_row", float),
        # Used only during the feature's warm-up.
        ("warmup_count", float),
        ("warmup_mean_magnitude", float),
        ("warmup_mean_log_magnitude", float),
        ("last_value", float),
    ]
)
# input = (value - origin) * gain, or 0 for a zero value if `skip_zero`.
# If `asinh_scale` is nonzero, the value is first replaced by asinh(value / asinh_scale).
TRANSFORM_DTYPE = np.dtype([("origin", float), ("gain", float), ("skip_zero", float), ("asinh_scale", float)])


class RefitSchedule(JitStruct):
    """Schedules refits of the scaling at doubling intervals, since the statistics converge as rows accumulate.

    Attributes
    ----------
    next_refit_row : int
        The row count at which the next refit is due.
    interval : int
        The number of rows between that refit and the one after it.
    """

    next_refit_row = 0
    interval = 1

    def record_refit(self, row_count: int, block_row_count: int, n_features: int = 0) -> None:
        """Schedule the refit after one made at `row_count` rows, which arrive `block_row_count` at a time."""
        interval = max(self.interval, block_row_count)
        self.next_refit_row = row_count + interval
        self.interval = min(2 * interval, max(MAX_REFIT_INTERVAL, n_features))

    def shorten_interval(self, row_count: int, max_interval: int) -> None:
        """Refit at most `max_interval` rows after `row_count`, and at doubling intervals from there."""
        self.next_refit_row = min(self.next_refit_row, row_count + max_interval)
        self.interval = min(self.interval, 2 * max_interval)


class OnlineScaler(JitStruct):
    """Running statistics of each feature, and the transforms that were last fitted to them.

    Once a feature is stable, its transform changes only in `refit_transforms`. That method returns the change, so that
    models trained under the old transform can be adjusted.

    Parameters
    ----------
    enabled
        If False, values pass through unscaled.

    Attributes
    ----------
    statistics : ndarray of STATISTICS_DTYPE, shape (feature_capacity,)
    transforms : ndarray of TRANSFORM_DTYPE, shape (feature_capacity,)
    fixed_transforms : ndarray of TRANSFORM_DTYPE, shape (feature_capacity,)
        The transforms for the learners that cannot be adjusted after a refit.
    embedding_gains : ndarray of shape (feature_capacity,)
        The constant fixed-scale gain of each embedding component, and 0 for any other feature.
    level_shifts : LevelShifts
    row_count : int
    n_features : int
    """

    statistics: Array = np.zeros(0, STATISTICS_DTYPE)
    transforms: Array = np.zeros(0, TRANSFORM_DTYPE)
    fixed_transforms: Array = np.zeros(0, TRANSFORM_DTYPE)
    embedding_gains: Array = np.zeros(0)
    level_shifts: LevelShifts
    row_count = 0
    n_features = 0
    enabled = True
    _saved_attributes = (
        "statistics",
        "transforms",
        "fixed_transforms",
        "embedding_gains",
        "level_shifts",
        "row_count",
        "n_features",
    )

    def __init__(self, enabled: bool = True) -> None:
        self.level_shifts = LevelShifts()
        self.enabled = enabled

    @kernel
    def update_statistics(self, block: Block) -> None:
        """Add the raw `block` to the statistics, and refit the transforms of the features that are not yet stable."""
        if not self.enabled:
            return
        if len(block.feature_indices):
            self.n_features = max(self.n_features, block.feature_indices[-1] + 1)
        if self.n_features > len(self.level_shifts.outlier_runs):
            self._grow_arrays()
        self.row_count += block.values.shape[1]
        all_statistics = self.statistics
        transforms = self.transforms
        fixed_transforms = self.fixed_transforms
        embedding_gains = self.embedding_gains
        row_count = self.row_count

        feature_indices, values, _ = self.level_shifts.detect_shifts(block, transforms)
        for j, feature in enumerate(feature_indices):
            statistics = all_statistics[feature]
            transform = transforms[feature]
            was_unstable = statistics.nonzero_count < MIN_STABLE_COUNT or not transform.gain
            if statistics.warmup_count < SCALER_WARMUP_COUNT:
                present_count, nonzero_count = _accumulate_warmup_values(statistics, transform, values[j])
            else:
                present_count, nonzero_count = _accumulate_values(
                    statistics, _apply_asinh(values[j], transform.asinh_scale) if transform.asinh_scale else values[j]
                )
            if present_count:
                decay = np.exp((statistics.last_update_row - row_count) / STATISTICS_WINDOW_ROWS)
                statistics.zero_count = statistics.zero_count * decay + present_count - nonzero_count
                statistics.present_count = statistics.present_count * decay + present_count
                statistics.last_update_row = row_count
                if was_unstable or statistics.nonzero_count < MIN_STABLE_COUNT:
                    _fit_transform_parameters(statistics, transform, row_count)
                    if not embedding_gains[feature]:
                        fixed_transforms[feature] = transform

    def _grow_arrays(self) -> None:
        self.statistics = reserve_capacity(self.statistics, self.n_features)
        capacity = len(self.statistics)
        self.transforms = pad_array(self.transforms, capacity)
        self.fixed_transforms = pad_array(self.fixed_transforms, capacity)
        self.embedding_gains = pad_array(self.embedding_gains, capacity)
        self.level_shifts.outlier_runs = pad_array(self.level_shifts.outlier_runs, capacity)

    def fix_embedding_scale(self, block: Block, features: range) -> None:
        """Give an embedding's `features` a permanent fixed transform: origin 0 and one gain, estimated from `block`."""
        values = block.values[(block.feature_indices >= features.start) & (block.feature_indices < features.stop)]
        valid_values = values[np.abs(values) < MAX_MAGNITUDE]
        if not valid_values.any():
            return
        self.n_features = max(self.n_features, features.stop)
        self._grow_arrays()
        gain = EMBEDDING_TARGET_RMS * np.mean(np.square(valid_values, dtype=float)) ** -0.5
        self.fixed_transforms[features] = 0
        self.fixed_transforms["gain"][features] = gain
        self.embedding_gains[features] = gain

    @kernel
    def transform_block(self, block: Block) -> Block:
        """Return `block` scaled to float32, with missing values imputed and level offsets added."""
        inputs = self.transform_without_offsets(block)
        if len(self.level_shifts.levels):
            offsets = self.level_shifts.remove_shifts(block)[1]
            add_scaled(inputs.values.ravel(), 1.0, offsets.ravel())
        return inputs

    @kernel
    def transform_without_offsets(self, block: Block) -> Block:
        """Scale `block` like `transform_block`, but without the offsets that encode each value's level."""
        return self._apply_transforms(block, self.transforms, CLIP_LIMIT)

    @kernel
    def transform_fixed_scale(self, block: Block) -> Block:
        """Scale `block` like `transform_without_offsets`, but with `fixed_transforms`.

        A stable feature's fixed transform changes only if its error exceeds FIXED_SCALE_TOLERANCE.
        """
        return self._apply_transforms(block, self.fixed_transforms, FIXED_SCALE_TOLERANCE)

    @kernel
    def _apply_transforms(self, block: Block, transforms: Any, clip_limit: float) -> Block:
        unshifted_block = self.level_shifts.remove_shifts(block)[0] if len(self.level_shifts.levels) else block
        feature_indices, values, tokens = unshifted_block
        float_type = values.dtype.type
        inputs = np.empty(values.shape, np.float32)
        enabled = self.enabled
        max_raw_magnitude = float_type(MAX_MAGNITUDE if enabled else MAX_UNSCALED_MAGNITUDE)
        max_scaled_magnitude = float_type(clip_limit if enabled else MAX_UNSCALED_MAGNITUDE)
        for j, feature in enumerate(feature_indices):
            feature_values = values[j]
            origin = float_type(0)
            gain = float_type(0 if enabled else 1)
            skipped_value = float_type(np.nan)  # equal to no value
            if feature < len(transforms):
                transform = transforms[feature]
                origin = float_type(transform.origin)
                gain = float_type(transform.gain)
                if transform.skip_zero:
                    skipped_value = float_type(0)
                if transform.asinh_scale:
                    feature_values = _apply_asinh(feature_values, transform.asinh_scale)
            for i in range(len(feature_values)):
                scaled = min(max((feature_values[i] - origin) * gain, -max_scaled_magnitude), max_scaled_magnitude)
                is_used = (abs(feature_values[i]) < max_raw_magnitude) & (feature_values[i] != skipped_value)
                inputs[j, i] = scaled if is_used else float_type(0)
        return Block(feature_indices, inputs, tokens)

    def refit_transforms(self) -> tuple[Array, Array]:
        """Refit all transforms to the current statistics.

        Returns
        -------
        gain, shift : ndarray of shape (n_features,)
            The change in the scaled values: new input = old input * gain + shift.
        """
        gain = np.ones(self.n_features, np.float32)
        shift = np.zeros(self.n_features, np.float32)
        self._grow_arrays()
        self._refit_transforms(gain, shift)
        self.level_shifts.rescale_offsets(gain)
        return gain, shift

    @kernel
    def _refit_transforms(self, gain: Array, shift: Array) -> None:
        for j in range(len(gain)):
            statistics = self.statistics[j]
            transform = self.transforms[j]
            fixed = self.fixed_transforms[j]
            old_origin = transform.origin
            old_gain = transform.gain
            _fit_transform_parameters(statistics, transform, self.row_count)
            is_close = fixed.gain / FIXED_SCALE_TOLERANCE <= transform.gain <= fixed.gain * FIXED_SCALE_TOLERANCE
            is_close &= abs(transform.origin - fixed.origin) * fixed.gain <= FIXED_SCALE_TOLERANCE / 4
            if (self.row_count < SCALER_WARMUP_COUNT or not is_close) and not self.embedding_gains[j]:
                self.fixed_transforms[j] = transform
            if old_gain and transform.gain:
                # A missing value is 0 under both transforms, so the shift applies only to the rows that have a value.
                presence_rate = _compute_presence_rate(statistics, self.row_count)
                skipped_fraction = transform.skip_zero * statistics.zero_count / statistics.present_count
                shifted_fraction = presence_rate * (1 - skipped_fraction)
                gain[j] = min(max(transform.gain / old_gain, 1e-3), 1e3)
                shift[j] = min(max(shifted_fraction * (old_origin - transform.origin) * transform.gain, -1e3), 1e3)

    def create_frozen_copy(self) -> OnlineScaler:
        """Return a copy for prediction only, whose transforms are unaffected by later updates of this scaler."""
        frozen = copy.copy(self)
        frozen.transforms = self.transforms.copy()
        frozen.fixed_transforms = self.fixed_transforms.copy()
        frozen.level_shifts = copy.copy(self.level_shifts)
        return frozen


@kernel
def _apply_asinh(values: Array, asinh_scale: float) -> Array:
    transformed = np.empty(len(values), values.dtype)
    for i in range(len(values)):
        transformed[i] = np.arcsinh(values[i] / asinh_scale) if abs(values[i]) < MAX_MAGNITUDE else np.nan
    return transformed


@inline_kernel
def _reset_statistics(statistics: Any) -> None:
    """Clear one feature's moments, and the evidence that they are invalid."""
    statistics.nonzero_count = 0
    statistics.mean = 0
    statistics.mean_absolute_deviation = 0
    statistics.variance = 0
    statistics.outlier_fraction = 0
    statistics.small_value_count = 0
    statistics.small_step_score = 0


@kernel
def _accumulate_warmup_values(statistics: Any, transform: Any, values: Array) -> tuple[float, float]:
    """Add a feature's first raw values one at a time, since any of them may be an outlier that inflates the spread.

    Returns the number of present values and the number of those that are nonzero.
    """
    present_count = 0.0
    nonzero_count = 0.0
    single_value = np.empty(1)
    for raw_value in values:
        if abs(raw_value) < MAX_MAGNITUDE:
            present_count += 1
        if not 0 < abs(raw_value) < MAX_MAGNITUDE:
            continue
        nonzero_count += 1
        statistics.warmup_count += 1

        # Switch to the asinh scale if the first values have a heavy tail.
        if statistics.warmup_count <= TAIL_SAMPLE_SIZE:
            statistics.warmup_mean_magnitude += abs(raw_value) / TAIL_SAMPLE_SIZE
            statistics.warmup_mean_log_magnitude += np.log(abs(raw_value)) / TAIL_SAMPLE_SIZE
        if statistics.warmup_count == TAIL_SAMPLE_SIZE:
            geometric_mean = np.exp(statistics.warmup_mean_log_magnitude)
            if geometric_mean < HEAVY_TAIL_RATIO * statistics.warmup_mean_magnitude:
                transform.asinh_scale = geometric_mean / 4
                _reset_statistics(statistics)
        single_value[0] = np.arcsinh(raw_value / transform.asinh_scale) if transform.asinh_scale else raw_value

        # Reset the moments if consecutive values keep differing by far less than the spread.
        step = abs(single_value[0] - statistics.last_value)
        is_warming_up = statistics.warmup_count < SCALER_WARMUP_COUNT
        statistics.last_value = single_value[0] if is_warming_up else 0
        if step and is_warming_up:
            score_change = 1 if step < _compute_spread(statistics) / 20 else -3
            statistics.small_step_score = max(0, statistics.small_step_score + score_change)
            if statistics.small_step_score >= 12:
                _reset_statistics(statistics)
        _accumulate_values(statistics, single_value)
    return present_count, nonzero_count


@inline_kernel
def _compute_spread(statistics: Any) -> float:
    """Return E[d²] / E[|d|], or 0 for a constant feature."""
    is_varying = statistics.mean_absolute_deviation > 1e-12 * abs(statistics.mean)
    return float(statistics.variance / statistics.mean_absolute_deviation) if is_varying else 0.0


@kernel
def _accumulate_values(statistics: Any, values: Array) -> tuple[float, float]:
    """Add one feature's values to its moments.

    Returns the number of present values and the number of those that are nonzero.
    """
    float_type = values.dtype.type
    zero = float_type(0)
    spread = _compute_spread(statistics)
    if not statistics.nonzero_count:
        # Initialise the mean with an observed value, so that it is exact for a constant feature.
        for value in values:
            if 0 < abs(value) < MAX_MAGNITUDE:
                statistics.mean = value
    mean = float_type(statistics.mean)
    outlier_limit = float_type(8 * spread if spread > 0 else 2 * MAX_MAGNITUDE)
    # Outliers are excluded, unless they have become so frequent that the feature's distribution must have changed.
    inclusion_limit = float_type(2 * MAX_MAGNITUDE) if statistics.outlier_fraction > 0.3 else outlier_limit

    present_count = nonzero_count = outlier_count = included_count = zero
    deviation_sum = magnitude_sum = zero
    for i in range(len(values)):
        is_present = abs(values[i]) < float_type(MAX_MAGNITUDE)
        deviation = values[i] - mean
        is_nonzero = is_present & (values[i] != zero)
        is_included = is_nonzero & (abs(deviation) <= inclusion_limit)
        present_count += float_type(is_present)
        nonzero_count += float_type(is_nonzero)
        outlier_count += float_type(is_nonzero & (abs(deviation) > outlier_limit))
        included_count += float_type(is_included)
        deviation_sum += min(max(deviation, -outlier_limit), outlier_limit) if is_included else zero
        magnitude_sum += abs(values[i]) if is_included else zero
    statistics.outlier_fraction = (32 * statistics.outlier_fraction + outlier_count) / (32 + nonzero_count)

    if included_count:
        statistics.nonzero_count = min(
            statistics.nonzero_count + included_count, max(STATISTICS_WINDOW_ROWS, included_count)
        )
        rate = included_count / statistics.nonzero_count
        mean_change = float_type(rate * deviation_sum / included_count)
        absolute_sum = zero
        squared_sum = 0.0
        for i in range(len(values)):
            is_nonzero = (abs(values[i]) < float_type(MAX_MAGNITUDE)) & (values[i] != zero)
            is_included = is_nonzero & (abs(values[i] - mean) <= inclusion_limit)
            deviation = (
                abs(min(max(values[i] - mean, -outlier_limit), outlier_limit) - mean_change) if is_included else zero
            )
            absolute_sum += deviation
            squared_sum += np.float64(deviation) * np.float64(deviation)
        statistics.mean += mean_change
        retained_deviation = (1 - rate) * max(statistics.mean_absolute_deviation, abs(mean_change))
        statistics.mean_absolute_deviation = retained_deviation + rate * absolute_sum / included_count
        retained_variance = (1 - rate) * (statistics.variance + mean_change * mean_change)
        statistics.variance = retained_variance + rate * squared_sum / included_count

        # A run of values far smaller than the spread means that the spread came from an outlier or from another unit.
        if magnitude_sum < 1e-3 * spread * included_count:
            statistics.small_value_count += included_count
        else:
            statistics.small_value_count = 0
        if statistics.small_value_count >= 16:
            _reset_statistics(statistics)
    return float(present_count), float(nonzero_count)


@inline_kernel
def _compute_presence_rate(statistics: Any, row_count: int) -> float:
    """Return the fraction of recent rows in which the feature was present."""
    present_count = statistics.present_count * np.exp((statistics.last_update_row - row_count) / STATISTICS_WINDOW_ROWS)
    decayed_row_count = STATISTICS_WINDOW_ROWS * -np.expm1(-max(row_count, 1) / STATISTICS_WINDOW_ROWS)
    return float(min(1.0, present_count / decayed_row_count))


@kernel
def _fit_transform_parameters(statistics: Any, transform: Any, row_count: int) -> None:
    """Set the `origin`, `gain` and `skip_zero` of one feature's `transform` from its `statistics`."""
    if not statistics.nonzero_count:
        return
    mean = statistics.mean
    spread = _compute_spread(statistics)
    presence_rate = _compute_presence_rate(statistics, row_count)
    zero_fraction = statistics.zero_count / statistics.present_count
    # `sparsity` moves the origin from the mean, at 0, towards zero, at 1.
    if spread > 0:
        sparsity = min(1.0, max(0.0, (zero_fraction - 0.02) / 0.08, (0.5 - presence_rate) / 0.2))
        # A mostly missing feature that lies far from zero gets an origin close enough to resolve its variation.
        offset = sparsity * min(abs(mean), 3 * max(spread, abs(mean) * 0.5**statistics.nonzero_count))
    else:
        sparsity = 1.0 if zero_fraction > 0 or presence_rate < 0.98 else 0.0
        offset = sparsity * abs(mean)
    scale = np.hypot(offset, spread)
    transform.origin = mean - offset if mean > 0 else mean + offset
    transform.gain = 1 / scale if scale > 1e-30 else 0.0
    transform.skip_zero = sparsity == 1
