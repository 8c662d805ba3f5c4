"""A Gaussian mixture that grows by splitting and merging (Ueda and others, 2000), fitted online by hard assignment.

Each component belongs to one class and one voter. A voter's components are its territory.
"""

import copy
from typing import Any

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.gemm import multiply_matrices
from ..._jit.simd import SIMD_WIDTH, dot, load_vector, store_vector
from ..._jit.struct import JitStruct
from ...numerics.arrays import Array, pad_array
from .gaussians import (
    compute_covariance,
    count_quadratic_terms,
    expand_quadratic_terms,
    find_principal_axis,
    set_moments,
    set_quadratic_form,
)
from .pca import BasisChange

MAX_COMPONENTS = 768
COMPONENTS_PER_CLASS = 4
"""The limit on the number of components is this many for each class, if that exceeds `MAX_COMPONENTS`."""
PRIOR_ROWS = 8
"""The weight, in rows, of a component's prior: an isotropic covariance with the trace `compute_prior_variance`."""
RIDGE = 0.12
"""The fraction of the prior variance that is always added to a covariance's diagonal."""
MIN_RELATIVE_VARIANCE = 3e-6
"""The minimum variance relative to the magnitude of a component's moments. It exceeds the rounding error of float32."""
INITIAL_VARIANCE = 0.3
"""The prior variance in each direction while the mixture has no rows."""
TIE_DISTANCE_RATIO = 1.3
"""The likelihood decides between two components whose squared distances from a point are within this ratio."""
SPLIT_MARGIN = 1.5
"""The gain of a split must exceed `last_merge_cost` by this factor."""
SPLIT_COUNT_DECAY = 0.25
"""Each half of a split keeps this fraction of the effective count, so that new rows soon dominate its moments."""
UNSPLIT_COUNT_DECAY = 0.8
"""A full component that does not split keeps this fraction of its effective count, so that it can still adapt."""
SPLIT_ROWS_PER_DIMENSION = 4
"""A component splits at about this effective count per direction."""
NEW_COMPONENT_DISTANCE_RATIO = 9
"""A point starts a new component if its squared distance from the assigned one exceeds this many total variances."""
MAX_MOMENT = 1e16
"""A component is dropped once rescaling of the inputs has made its moments this large."""
REFIT_FRACTION = 0.15
"""A component's quadratic form is recomputed when this fraction of its effective count is new."""
RECENT_WINDOW_ROWS = 2000
"""The time constant of `recent_count`: about the number of its latest training rows that a net retains."""

COMPONENT_DTYPE = np.dtype(
    [
        ("class_index", np.int64),
        ("voter", np.int64),
        ("effective_count", float),  # the rows that the moments represent; bounded, so that the component can adapt
        ("weight", float),  # the total weight of the assigned rows
        ("count_since_fit", float),  # the rows since the quadratic form was computed; infinite if the form is invalid
        ("last_update_time", float),  # the voter's row count when a row was last assigned
        ("recent_count", float),  # the exponentially decayed row count at `last_update_time`
        ("total_variance", float),  # the trace of the covariance
        ("form_constant", float),  # the constant of the quadratic form
        ("log_determinant", float),
        ("half_squared_norm", float),  # of the mean
        ("is_suppressed", np.bool_),  # true while the voter cedes this class to another voter
    ],
    align=True,
)


class GaussianMixture(JitStruct):
    """The components of all voters. A full component splits, and at the component limit the closest pairs merge.

    Only the first `component_count` components of each array are in use. `gaussians` describes the flat layout of the
    moments and the quadratic forms.

    Attributes
    ----------
    moments : array of shape (capacity, n_terms)
    quadratic_forms : array of shape (capacity, n_terms)
    means : array of shape (n_directions, capacity)
    components : array of COMPONENT_DTYPE, of shape (capacity,)
    component_count : int
    last_merge_cost : float
        Ward's criterion of the last merge. A split that gains less would be undone by a later merge.
    """

    moments = np.zeros((0, 0), np.float32)
    quadratic_forms = np.zeros((0, 0), np.float32)
    means = np.zeros((0, 0), np.float32)
    components = np.zeros(0, COMPONENT_DTYPE)
    component_count = 0
    last_merge_cost = 0.0

    @kernel
    def learn_points(self, points: Array, y: Array, w: Array, student: int, time: float, n_classes: int) -> None:
        """Add each point to one of the student's components of its class.

        Parameters
        ----------
        points : array of shape (n_rows, n_directions)
        y, w : arrays of shape (n_rows,)
            The class indices and the sample weights.
        student : int
        time : float
            The number of rows that the student has learned.
        n_classes : int
        """
        next_row = self._learn_until_full(points, y, w, 0, student, time)
        while next_row < len(y):
            self._ensure_capacity(max(MAX_COMPONENTS, COMPONENTS_PER_CLASS * n_classes))
            next_row = self._learn_until_full(points, y, w, next_row, student, time)

    @kernel
    def _learn_until_full(self, points: Array, y: Array, w: Array, row: int, student: int, time: float) -> int:
        """Learn the points from `row` on while there is capacity for a component. Return the first unlearned row."""
        moments = self.moments
        components = self.components
        direction_count = len(self.means)
        capacity, term_count = moments.shape
        terms = np.empty(term_count, np.float32)
        prior_variance = self.compute_prior_variance(student)
        needs_refit = False
        while row < len(y) and self.component_count < capacity:
            expand_quadratic_terms(points[row], terms)
            index, distance, candidate_count = self._assign_component(terms, y[row], student)
            if index < 0 or distance > _compute_max_distance(components[index], prior_variance):
                index = self.component_count
                self.component_count += 1
                moments[index] = 0
                components[index] = np.zeros(1, COMPONENT_DTYPE)[0]
                components[index].class_index = y[row]
                components[index].voter = student
                components[index].count_since_fit = np.inf

            component = components[index]
            sample_weight = w[row]
            component.effective_count += sample_weight
            component.weight += sample_weight
            component.count_since_fit += sample_weight
            component.recent_count = compute_recent_count(component, time) + sample_weight
            component.last_update_time = time
            step_size = sample_weight / component.effective_count
            for i in range(0, term_count, SIMD_WIDTH):
                start = index * term_count + i
                count = term_count - i
                previous = load_vector(moments, start, count)
                store_vector(moments, start, count, previous + step_size * (load_vector(terms, i, count) - previous))

            # The threshold rises with the number of components, so that their number grows sublinearly in the rows.
            split_threshold = SPLIT_ROWS_PER_DIMENSION * (direction_count + 8) * np.sqrt(max(1.0, candidate_count / 4))
            if component.effective_count >= split_threshold and self.component_count < capacity:
                was_split = direction_count > 0 and self._split_component(index)
                if not was_split:
                    component.effective_count *= UNSPLIT_COUNT_DECAY
            self._update_mean_and_variance(index)
            if component.count_since_fit >= REFIT_FRACTION * component.effective_count:
                needs_refit = True
            row += 1
        if needs_refit:
            self._refit_stale_components()
        return row

    @kernel
    def _assign_component(self, terms: Array, class_index: int, student: int) -> tuple[int, float, int]:
        """Choose among the student's components of a class for the point with these quadratic `terms`.

        Returns
        -------
        index : int
            The chosen component, or -1 if there is no candidate.
        distance : float
            The point's squared Euclidean distance from its mean.
        candidate_count : int
        """
        moments = self.moments
        forms = self.quadratic_forms
        components = self.components
        point = terms[: len(self.means)]
        squared_norm = dot(point, point)

        candidates = np.empty(self.component_count + 1, np.int64)
        candidate_count = 0
        for index in range(self.component_count):  # branchless, as in `find_nonzero_indices`
            candidates[candidate_count] = index
            candidate_count += (components[index].class_index == class_index) & (components[index].voter == student)

        nearest_index = second_index = -1
        nearest_distance = second_distance = np.inf
        for index in candidates[:candidate_count]:
            distance = squared_norm + 2 * (components[index].half_squared_norm - dot(point, moments[index]))
            if distance < nearest_distance:
                second_index = nearest_index
                second_distance = nearest_distance
                nearest_index = index
                nearest_distance = distance
            elif distance < second_distance:
                second_index = index
                second_distance = distance

        # The likelihood only breaks near ties: by itself it would assign most rows to the wide components.
        is_tie = second_distance < TIE_DISTANCE_RATIO * nearest_distance
        if is_tie and components[nearest_index].count_since_fit + components[second_index].count_since_fit < np.inf:
            second_likelihood = score_component(forms, components, second_index, terms)[1]
            nearest_likelihood = score_component(forms, components, nearest_index, terms)[1]
            if second_likelihood > nearest_likelihood:
                return second_index, second_distance, candidate_count
        return nearest_index, nearest_distance, candidate_count

    @kernel
    def _split_component(self, index: int) -> bool:
        """Split a component across its principal axis if the gain is sufficient, and return whether it was split.

        The two parts get the moments of the two halves of the Gaussian.
        """
        moments = self.moments
        component = self.components[index]
        direction_count = len(self.means)
        new_index = self.component_count
        covariance = compute_covariance(moments[index], direction_count)
        axis, variance = find_principal_axis(covariance)
        squared_offset = 2 / np.pi * variance  # from the component's mean to the mean of each half
        gain = squared_offset * component.effective_count
        if gain <= SPLIT_MARGIN * self.last_merge_cost or squared_offset < _compute_min_variance(component):
            return False
        half_means = np.empty((2, direction_count), np.float32)
        for i in range(direction_count):
            mean = moments[index, i]
            offset = squared_offset**0.5 * axis[i]
            half_means[0, i] = mean + offset
            half_means[1, i] = mean - offset
            for j in range(direction_count):
                covariance[i, j] -= squared_offset * axis[i] * axis[j]
        set_moments(moments[index], half_means[0], covariance)
        set_moments(moments[new_index], half_means[1], covariance)
        component.effective_count *= SPLIT_COUNT_DECAY
        component.weight /= 2
        component.recent_count /= 2
        component.count_since_fit = np.inf
        self.components[new_index] = component
        self.component_count += 1
        self._update_mean_and_variance(new_index)
        return True

    @kernel
    def _update_mean_and_variance(self, index: int) -> None:
        """Derive a component's mean, `half_squared_norm` and `total_variance` from its moments."""
        moments = self.moments
        means = self.means
        component = self.components[index]
        direction_count = len(self.means)
        squared_norm = 0.0
        second_moment = 0.0
        for i in range(direction_count):
            means[i, index] = moments[index, i]
            squared_norm += moments[index, i] * moments[index, i]
            second_moment += moments[index, direction_count + i]
        component.half_squared_norm = squared_norm / 2
        component.total_variance = max(second_moment - squared_norm, 0.0)

    @kernel
    def _refit_stale_components(self) -> None:
        """Recompute the quadratic form of each component of which at least `REFIT_FRACTION` is new."""
        moments = self.moments
        direction_count = len(self.means)
        prior_variance = 0.0
        prior_voter = -1  # the voter for which `prior_variance` was computed
        for index, component in enumerate(self.components[: self.component_count]):
            if component.count_since_fit < REFIT_FRACTION * component.effective_count:
                continue
            self._update_mean_and_variance(index)
            if component.voter != prior_voter:
                prior_voter = component.voter
                prior_variance = self.compute_prior_variance(component.voter)
            data_weight = component.effective_count / (component.effective_count + PRIOR_ROWS)
            component.form_constant = -1.0
            component.count_since_fit = 0
            prior_ridge = (1 - data_weight + RIDGE) * prior_variance / max(direction_count, 1)
            ridge = prior_ridge + _compute_min_variance(component)
            # Rescaling magnifies the moments' rounding error, so positive definiteness may need a larger ridge.
            while component.form_constant < 0:
                covariance = compute_covariance(moments[index], direction_count)
                for i in range(direction_count):
                    for j in range(direction_count):
                        covariance[i, j] *= np.float32(data_weight)
                component.form_constant, component.log_determinant = set_quadratic_form(
                    self.quadratic_forms[index], moments[index, :direction_count], covariance, ridge
                )
                ridge *= 10

    @kernel
    def compute_prior_variance(self, voter: int) -> float:
        """Return the total variance to assume for a component of `voter` that has few rows.

        It is the weighted mean over all components. If the voter's components are far narrower than that, as after a
        change of unit, it is a multiple of their mean instead.
        """
        components = self.components
        direction_count = len(self.means)
        variance_sum = INITIAL_VARIANCE * direction_count
        weight_sum = 1.0
        voter_variance_sum = 0.0
        voter_weight_sum = 0.0
        for index in range(self.component_count):  # branchless, so that it can be vectorised
            weight = max(components[index].effective_count - 1, 0.0)
            voter_indicator = components[index].voter == voter
            variance_sum += weight * components[index].total_variance
            weight_sum += weight
            voter_variance_sum += voter_indicator * weight * components[index].total_variance
            voter_weight_sum += voter_indicator * weight
        voter_limit = np.inf
        if 32 <= voter_weight_sum < weight_sum - 1:
            voter_limit = 4 * voter_variance_sum / voter_weight_sum + MIN_RELATIVE_VARIANCE * direction_count
        return min(variance_sum / weight_sum, voter_limit)

    def _ensure_capacity(self, max_components: int) -> None:
        """Provide capacity for another component, by merging at `max_components` or else by growing the arrays."""
        if self.component_count >= max_components:
            self.last_merge_cost = self._merge_closest(max_components // 16, np.ones(self.component_count, bool))
        if self.component_count < len(self.moments):
            return
        if self.component_count >= max_components:  # no pair could be merged
            capacity = self.component_count + 16
        else:
            capacity = min(max_components, self.component_count + max(16, self.component_count // 4))
        self.moments = pad_array(self.moments, capacity)
        self.quadratic_forms = pad_array(self.quadratic_forms, capacity)
        self.means = pad_array(self.means, capacity, axis=1)
        self.components = pad_array(self.components, capacity)

    def coarsen_territory(self, voter: int, max_components: int) -> None:
        """Merge the components of `voter` until it has at most `max_components`, or no pair can be merged."""
        previous_count = 0
        while self.component_count != previous_count:
            previous_count = self.component_count
            voter_mask = self.active_components["voter"] == voter
            excess_count = int(voter_mask.sum()) - max_components
            if excess_count > 0:
                self._merge_closest(excess_count, voter_mask)
                self.last_merge_cost = 0  # there is capacity again, so a split no longer causes a merge

    def _merge_closest(self, max_merges: int, component_mask: Array) -> float:
        """Merge up to `max_merges` disjoint pairs within `component_mask`, cheapest first. Return the last cost."""
        last_cost = self.last_merge_cost
        effective_counts = self.active_components["effective_count"]
        is_retained = np.ones(self.component_count, bool)
        merged_indices: set[int] = set()
        for cost, *pair in sorted(self._find_merge_candidates(component_mask)):
            if cost < np.inf and len(merged_indices) < 2 * max_merges and merged_indices.isdisjoint(pair):
                smaller_index, larger_index = sorted(pair, key=effective_counts.__getitem__)
                self._merge_components(smaller_index, larger_index)
                merged_indices.update(pair)
                is_retained[smaller_index] = False
                last_cost = cost
        self.retain_components(is_retained)
        self._refit_stale_components()
        return last_cost

    def _find_merge_candidates(self, component_mask: Array) -> list[tuple[float, int, int]]:
        """Return `(cost, index, partner_index)` for each component and its cheapest partner by Ward's criterion.

        Partners have the same class. A suppressed component pairs only with a suppressed one of the same voter.
        """
        components = self.active_components
        # A complex number serves as a key of two integers.
        group_keys = components["class_index"] + 1j * np.where(components["is_suppressed"], components["voter"], -1)
        candidates: list[tuple[float, int, int]] = []
        for group_key in np.unique(group_keys[component_mask]):
            indices = np.flatnonzero(component_mask & (group_keys == group_key))
            means = self.means[:, indices].T
            counts = components["effective_count"][indices]
            half_squared_norms = components["half_squared_norm"][indices]
            distances = 2 * (half_squared_norms + half_squared_norms[:, None] - means @ means.T)
            costs = distances / (1 / counts + 1 / counts[:, None]) + np.diag(np.full(len(indices), np.inf))
            candidates += zip(costs.min(1).tolist(), indices.tolist(), indices[costs.argmin(1)].tolist(), strict=True)
        return candidates

    def _merge_components(self, source_index: int, target_index: int) -> None:
        """Add the source component to the target. The caller removes the source."""
        source = self.components[source_index]
        target = self.components[target_index]
        target["effective_count"] += source["effective_count"]
        target["weight"] += source["weight"]
        source_fraction = np.float32(source["effective_count"] / target["effective_count"])
        self.moments[target_index] += source_fraction * (self.moments[source_index] - self.moments[target_index])
        if source["voter"] == target["voter"]:
            latest_time = max(source["last_update_time"], target["last_update_time"])
            target["recent_count"] += compute_recent_count(source, latest_time)
        target["count_since_fit"] = np.inf

    def retain_components(self, is_retained: Array) -> None:
        """Remove the components for which `is_retained` is false, and move the last ones to the vacated indices."""
        self.component_count = int(is_retained.sum())
        vacated_indices = np.flatnonzero(~is_retained[: self.component_count])
        moved_indices = self.component_count + np.flatnonzero(is_retained[self.component_count :])
        for array in self.moments, self.quadratic_forms, self.means.T, self.components:
            array[vacated_indices] = array[moved_indices]

    def reweight_absent_classes(self, voter: int, is_absent: Array) -> None:
        """Raise the weight of each absent class of `voter` to the mean weight of its present classes.

        Otherwise the classes that remain in the stream would come to outweigh those that have left it. `is_absent` has
        shape (n_classes,).
        """
        components = self.active_components
        indices = np.flatnonzero(components["voter"] == voter)
        class_indices = components["class_index"][indices]
        class_weights = np.bincount(class_indices, components["weight"][indices], len(is_absent))
        if not is_absent.any():
            return
        present_weights = class_weights[~is_absent & (class_weights > 0)]
        if len(present_weights):
            factors = np.maximum(present_weights.mean() / class_weights[class_indices], 1)
            components["weight"][indices] *= np.where(is_absent[class_indices], factors, 1)

    @property
    def active_components(self) -> Array:
        """A view of the records of the components in use."""
        return self.components[: self.component_count]

    def compute_pooled_moments(self, direction_count: int) -> tuple[Array, Array, float]:
        """Return the mean, the covariance and the effective count of all components together.

        Effective counts are bounded, so a long context is weighted by its components and not by its rows.
        """
        if not self.component_count or not direction_count:
            return np.zeros(direction_count, np.float32), np.zeros((direction_count, direction_count), np.float32), 0.0
        counts = self.active_components["effective_count"]
        total_count = counts.sum()
        moments = (counts / total_count).astype(np.float32) @ self.moments[: self.component_count]
        return moments[:direction_count], compute_covariance(moments, direction_count), float(total_count)

    def apply_basis_change(self, basis_change: BasisChange) -> None:
        """Transform all components to new principal directions."""
        direction_count = len(basis_change.shift)
        capacity = len(self.moments)
        old_moments = self.moments
        if direction_count != len(self.means):
            shape = capacity, count_quadratic_terms(direction_count)
            self.moments = np.zeros(shape, np.float32)
            self.quadratic_forms = np.zeros(shape, np.float32)
            self.means = np.zeros((direction_count, capacity), np.float32)
        _transform_moments(old_moments, self.moments, self.component_count, basis_change.matrix.T.copy(), basis_change)
        self.retain_components(np.abs(self.moments[: self.component_count]).max(1, initial=0) < MAX_MOMENT)
        self.components["count_since_fit"] = np.inf
        self._refit_stale_components()

    def create_frozen_copy(self) -> GaussianMixture:
        """Return a copy without the moments, which only training uses."""
        frozen_copy = copy.copy(self)
        frozen_copy.moments = self.moments[:0].copy()
        frozen_copy.quadratic_forms = self.quadratic_forms[: self.component_count].copy()
        frozen_copy.means = self.means.copy()
        frozen_copy.components = self.components.copy()
        return frozen_copy


@inline_kernel
def compute_recent_count(component: Any, time: float) -> float:
    """Return the component's `recent_count` decayed to `time`, a row count of its voter."""
    return float(component["recent_count"] * np.exp((component["last_update_time"] - time) / RECENT_WINDOW_ROWS))


@inline_kernel
def _compute_min_variance(component: Any) -> float:
    """Return a variance above the rounding error of the component's moments, which grows with their magnitude."""
    return float(MIN_RELATIVE_VARIANCE * (1 + component.half_squared_norm + component.total_variance))


@inline_kernel
def _compute_max_distance(component: Any, prior_variance: float) -> float:
    """Return the squared distance from the component beyond which a point starts a new component."""
    variance = max(component.total_variance, prior_variance)
    return float(NEW_COMPONENT_DISTANCE_RATIO * variance + 10 * MIN_RELATIVE_VARIANCE)


@kernel
def _transform_moments(
    old_moments: Array, new_moments: Array, component_count: int, transposed_matrix: Array, basis_change: BasisChange
) -> None:
    """Write `old_moments` in the new basis to `new_moments`, which may be the same array.

    `transposed_matrix` is a C-contiguous copy of `basis_change.matrix.T`.
    """
    matrix, shift, residual_covariance = basis_change
    new_size, old_size = matrix.shape
    mean = np.empty(new_size, np.float32)
    for index in range(component_count):
        moments = old_moments[index]
        old_covariance = compute_covariance(moments, old_size)
        covariance = multiply_matrices(matrix, multiply_matrices(old_covariance, transposed_matrix))
        for i in range(new_size):
            mean[i] = dot(matrix[i], moments) + shift[i]
            for j in range(new_size):
                covariance[i, j] += residual_covariance[i, j]
        set_moments(new_moments[index], mean, covariance)


@inline_kernel
def score_component(quadratic_forms: Array, components: Any, index: int, terms: Array) -> tuple[float, float]:
    """Return a point's squared Mahalanobis distance from a component, and its log-likelihood up to a constant."""
    distance = max(dot(quadratic_forms[index], terms) + components[index].form_constant, 0.0)
    return distance, -(distance + components[index].log_determinant) / 2
