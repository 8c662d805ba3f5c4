"""Detection of the columns that differ between two sets of rows, from their profiles."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array, pad_array
from ..schema.block import LOCAL_ROLE, TOKEN_ROLE
from ..schema.schema import Schema
from .feature_profile import FeatureProfile

SHIFT_STANDARD_ERRORS = 3.5
"""Effect sizes are reduced by this many standard errors, which gives a lower confidence bound."""
MIN_EFFECT_SIZE = 0.2
"""A column has shifted if that bound exceeds this value, Cohen's "small" effect."""
MIN_PROFILE_ROWS = 16
"""Profiles with fewer rows are not compared."""
MIN_VARIANCE_CHANGE = 0.8
"""Variance estimates are noisy, so two must differ by this fraction of their sum, in a mostly nonzero feature."""
MAX_UNOBSERVED_FRACTION = 0.1
"""A number's values are not compared if it was excluded as a clock in more than this fraction of a profile's rows."""
EXPECTED_PRESENCE_RATE = 0.5
"""A column is expected in every row if at least this fraction of the training rows had it."""
MORE_OFTEN_MISSING = "more often missing"
SHIFT_DESCRIPTIONS = (
    "higher",
    "lower",
    "more varied",
    "less varied",
    "other values",
    MORE_OFTEN_MISSING,
    "less often missing",
)
"""The rows of an array of effect sizes, which has shape (len(SHIFT_DESCRIPTIONS), n_columns)."""
_OTHER_VALUES_INDEX = SHIFT_DESCRIPTIONS.index("other values")
_MISSING_INDEX = SHIFT_DESCRIPTIONS.index(MORE_OFTEN_MISSING)


class Shift(NamedTuple):
    """A change in one column's distribution.

    Attributes
    ----------
    column
        The column's name.
    how
        A description of the change, such as "higher" or "more often missing".
    size
        The effect size: approximately the number of standard deviations by which the column has shifted.
    """

    column: Hashable
    how: str
    size: float

    def __str__(self) -> str:
        return f"{self.column}: {self.how}"


class Proportion(NamedTuple):
    """`part` out of `total` rows. Each is a scalar or an array."""

    part: Array | float
    total: Array | float

    @property
    def rate(self) -> Array:
        return np.asarray(np.clip(self.part / np.maximum(self.total, 1e-9), 0, 1))


class _FeatureStatistics(NamedTuple):
    """Arrays of shape (n_features,). `frequency` is relative to the rows that have a value in the feature's column."""

    value_count: Array
    zero_count: Array
    frequency: Proportion
    mean: Array
    variance: Array


def find_shifts(profile: FeatureProfile, reference: FeatureProfile, schema: Schema) -> list[Shift]:
    """Return the columns of `profile` that have shifted relative to `reference`, by descending effect size."""
    return _select_shifts(_compute_effect_sizes(profile, reference, schema), schema)


def find_common_shifts(profile: FeatureProfile, references: list[FeatureProfile], schema: Schema) -> list[Shift]:
    """Return the shifts of `profile` that hold relative to all `references`, each with its smallest effect size.

    A column that most training rows have is also reported if it is more often missing than in those rows, so that a
    field that has broken before is still reported.
    """
    if profile.row_count < MIN_PROFILE_ROWS or not references:
        return []
    effect_sizes = np.min([_compute_effect_sizes(profile, reference, schema) for reference in references], 0)
    presence = schema.columns.presence
    training_presence = Proportion(
        presence.records["present_count"], presence.row_count - presence.records["first_row"]
    )
    missing_sizes = compute_decrease(training_presence, _get_presence(profile, schema))
    is_expected = training_presence.rate >= EXPECTED_PRESENCE_RATE
    is_expected &= np.arange(len(is_expected)) < profile.known_column_count
    effect_sizes[_MISSING_INDEX, is_expected] = missing_sizes[is_expected]
    return _select_shifts(effect_sizes, schema)


def compute_decrease(old: Proportion, new: Proportion) -> Array:
    """Return a lower confidence bound on Cohen's h, the effect size of the decrease from `old` to `new`."""
    cohens_h = 2 * (np.arcsin(np.sqrt(old.rate)) - np.arcsin(np.sqrt(new.rate)))
    return np.asarray(cohens_h - _compute_margin(old.total, new.total))


def _compute_margin(old_count: Array | float, new_count: Array | float) -> Array:
    variance = 1 / np.maximum(old_count, 1e-9) + 1 / np.maximum(new_count, 1e-9)
    return np.asarray(SHIFT_STANDARD_ERRORS * np.sqrt(variance))


def _select_shifts(effect_sizes: Array, schema: Schema) -> list[Shift]:
    """Describe each shifted column by its largest effect."""
    column_names = list(schema.columns.indices)
    max_sizes = effect_sizes.max(0)
    description_indices = effect_sizes.argmax(0)
    shifted_columns = np.flatnonzero(max_sizes > MIN_EFFECT_SIZE)
    shifts = [
        Shift(column_names[column], SHIFT_DESCRIPTIONS[description_indices[column]], round(float(max_sizes[column]), 2))
        for column in shifted_columns[np.argsort(-max_sizes[shifted_columns], kind="stable")].tolist()
    ]
    return [shift for shift in shifts if not schema.columns.is_ignored(shift.column)]


def _compute_effect_sizes(profile: FeatureProfile, reference: FeatureProfile, schema: Schema) -> Array:
    """Return lower confidence bounds on each column's effect sizes. That of its values is the largest of a feature."""
    n_columns = len(schema.columns.indices)
    effect_sizes = np.zeros((len(SHIFT_DESCRIPTIONS), n_columns))
    if min(profile.row_count, reference.row_count) < MIN_PROFILE_ROWS:
        return effect_sizes
    for index, feature_sizes in enumerate(_compute_feature_effect_sizes(profile, reference, schema)):
        np.maximum.at(effect_sizes[index], schema.features.source_columns, feature_sizes)
    old_presence = _get_presence(reference, schema)
    new_presence = _get_presence(profile, schema)
    effect_sizes[_MISSING_INDEX] = compute_decrease(old_presence, new_presence)
    effect_sizes[_MISSING_INDEX + 1] = compute_decrease(new_presence, old_presence)
    effect_sizes[:, np.arange(n_columns) >= profile.known_column_count] = 0
    return effect_sizes


def _compute_feature_effect_sizes(profile: FeatureProfile, reference: FeatureProfile, schema: Schema) -> Array:
    """Return the effect sizes up to "other values", of shape (_OTHER_VALUES_INDEX + 1, n_features)."""
    features = schema.features
    old = _compute_statistics(reference, schema)
    new = _compute_statistics(profile, schema)
    epsilon = 1e-13 * (old.mean**2 + new.mean**2) + 1e-300
    weighted_variance_sum = old.value_count * old.variance + new.value_count * new.variance
    pooled_variance = np.maximum(
        (old.variance + new.variance) / 2, weighted_variance_sum / (old.value_count + new.value_count + 1e-9)
    )
    mean_change = np.clip((new.mean - old.mean) / np.sqrt(pooled_variance + epsilon), -10, 10)
    variance_change = (new.variance - old.variance) / (old.variance + new.variance + epsilon)
    variance_change *= (np.abs(variance_change) > MIN_VARIANCE_CHANGE) & (old.zero_count < old.value_count / 2)
    moment_sizes = np.array([mean_change, -mean_change, variance_change, -variance_change])
    moment_sizes -= _compute_margin(old.value_count, new.value_count)
    for statistics, row_count in (old, reference.row_count), (new, profile.row_count):
        moment_sizes *= statistics.frequency.total - statistics.value_count <= MAX_UNOBSERVED_FRACTION * row_count
    frequency_sizes = np.maximum(
        compute_decrease(old.frequency, new.frequency), compute_decrease(new.frequency, old.frequency)
    )

    # A token is compared only by its frequency, and only a number or a date is higher or lower.
    is_token = features.roles == TOKEN_ROLE
    is_ordered = _find_ordered_columns(schema)[features.source_columns] & ~is_token
    unordered_sizes = np.where(is_token, frequency_sizes, moment_sizes.max(0))
    effect_sizes = np.vstack([moment_sizes * is_ordered, unordered_sizes * ~is_ordered])
    is_unknown = np.arange(len(features)) >= profile.known_feature_count
    effect_sizes[:, features.excluded_mask | (features.roles == LOCAL_ROLE) | is_unknown] = 0
    return effect_sizes


def _find_ordered_columns(schema: Schema) -> Array:
    is_ordered = np.ones(len(schema.columns.indices), bool)
    for name, column_type in schema.columns.column_types.items():
        is_ordered[schema.columns.indices[name]] = column_type.kind in ("number", "date")
    return is_ordered


def _get_presence(profile: FeatureProfile, schema: Schema) -> Proportion:
    """Return the rows that have a value in each column."""
    n_columns = len(schema.columns.indices)
    return Proportion(pad_array(profile.present_counts, n_columns)[:n_columns], profile.presence_row_count)


def _compute_statistics(profile: FeatureProfile, schema: Schema) -> _FeatureStatistics:
    n_features = len(schema.features)
    moments = pad_array(profile.moments, n_features)[:n_features]
    value_count = moments["value_count"]
    mean = moments["sum"] / np.maximum(value_count, 1e-9)
    variance = np.maximum(moments["sum_of_squares"] / np.maximum(value_count, 1e-9) - mean**2, 0)
    presence_rates = np.ones(n_features)  # snapshot format 2 did not count them
    if profile.presence_row_count:
        presence_rates = _get_presence(profile, schema).rate[schema.features.source_columns]
    frequency = Proportion(value_count, profile.row_count * presence_rates)
    return _FeatureStatistics(value_count, moments["zero_count"], frequency, mean, variance)
