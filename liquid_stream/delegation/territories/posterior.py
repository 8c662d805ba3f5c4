"""The mixture's posterior over classes and voters, and the selection of each row's expert."""

from typing import Any, NamedTuple

import numpy as np

from ..._jit.dispatcher import kernel
from ..._jit.gemm import multiply_matrices
from ..._jit.simd import (
    SIMD_WIDTH,
    broadcast_scalar,
    compare_less_equal,
    count_set_bits,
    load_vector,
    mask_with_infinity,
    reduce_min,
)
from ...learners.mixture.gaussian_mixture import (
    RECENT_WINDOW_ROWS,
    GaussianMixture,
    compute_recent_count,
    score_component,
)
from ...learners.mixture.gaussians import expand_quadratic_terms
from ...numerics.arrays import Array, find_nonzero_indices

CANDIDATE_COUNT = 18
"""The approximate number of nearest components that are scored for a row."""
MAX_CANDIDATE_COUNT = CANDIDATE_COUNT + 4
MAX_BISECTION_STEPS = 20
MAX_DISTANCE = np.finfo(np.float32).max
PROBABILITY_FLOOR = 1e-4
"""The probability mass that is spread over all classes, so that the other learners can override the mixture."""
MIN_RELATIVE_LOG_LIKELIHOOD = -20
"""A component is ignored if its tempered log-likelihood, relative to the best component's, is below this."""
TERRITORY_PRIOR_ROWS = 1000
"""Territories with more rows than this have about equal priors, however long their contexts lasted."""
EXPECTED_VISIT_RATIO = 0.6
"""A component's recency is 1 if it has recently received this fraction of the rows that its weight predicts."""
RECENT_MASS_GAIN = 2.0
"""If recently visited components hold 1 / RECENT_MASS_GAIN of a row's mass, its region still receives rows, so the
student may also redistribute the mass of the stale components there."""
MIN_OWN_RESPONSIBILITY = 1e-3
"""A voter can be a row's expert only if its own components, without those delegated to it, exceed this probability."""
MIN_EXPERT_RESPONSIBILITY = 0.01
"""A row has no expert if the largest recency-weighted responsibility is below this."""
STUDENT_PRIOR_ODDS = 100.0
"""The prior odds, tempered like the likelihoods, that a row belongs to the current context and not an earlier one."""
INVERSE_TEMPERATURE_RANGE = (0.02, 2.0)
TEMPERATURE_LEARNING_RATES = (0.003, 0.007)
"""The constant learning rate of the inverse temperature, and an additional one for a voter's first thousand rows."""

VOTER_STATE_DTYPE = np.dtype(
    [
        ("row_count", float),  # the number of rows that its mixture has learned
        ("territory_weight", float),  # the total weight of the voter's components
        ("guru", np.int64),  # the voter that predicts in this voter's territory
        ("inverse_temperature", float),  # multiplies log-likelihoods; the student's applies to all components
        ("mean_squared_gradient", float),  # the RMSProp state of `inverse_temperature`
        ("visit_tolerance", float),  # the standard errors by which a component's recent count may be low by chance
        ("recent_mass_gain", float),  # RECENT_MASS_GAIN, or 0 if the voter has not trained since snapshot format 2
        ("has_shared_learners", np.bool_),  # whether the order-invariant learners have learned this context too
    ],
    align=True,
)


class MixturePosterior(NamedTuple):
    """The mixture's output for a block of rows.

    Attributes
    ----------
    probabilities : ndarray of shape (n_rows, n_classes)
    log_likelihoods : ndarray of shape (n_rows, n_classes)
        The posterior mean log-likelihood of each class's components, relative to the best component.
    adjustable_mass : ndarray of shape (n_rows, n_classes)
        The part of `probabilities` that the row's expert may redistribute.
    voter_responsibilities : ndarray of shape (n_rows, n_voters)
    min_distances : ndarray of shape (n_rows,)
        The squared Mahalanobis distance to the nearest component.
    expert_indices : ndarray of shape (n_rows,)
        The voter that predicts each row, or -1.
    """

    probabilities: Array
    log_likelihoods: Array
    adjustable_mass: Array
    voter_responsibilities: Array
    min_distances: Array
    expert_indices: Array


@kernel
def _select_nearest_components(distances: Array, candidates: Array) -> int:
    """Fill `candidates` with the indices of about CANDIDATE_COUNT smallest finite `distances`, and return their count.

    The cutoff distance is found by bisection.
    """
    size = len(distances)
    minima = broadcast_scalar(np.inf)
    negated_maxima = broadcast_scalar(np.inf)
    finite_count = 0
    for start in range(0, size, SIMD_WIDTH):
        chunk = load_vector(distances, start, size - start)
        finite_bits = compare_less_equal(chunk, MAX_DISTANCE, size - start)
        minima = min(minima, mask_with_infinity(chunk, finite_bits))
        negated_maxima = min(negated_maxima, mask_with_infinity(0 - chunk, finite_bits))
        finite_count += count_set_bits(finite_bits)
    lower = reduce_min(minima)
    upper = -reduce_min(negated_maxima)

    if finite_count >= len(candidates):
        for _ in range(MAX_BISECTION_STEPS):
            cutoff = np.float32(0.7) * lower + np.float32(0.3) * upper
            selected_count = 0
            for start in range(0, size, SIMD_WIDTH):
                chunk = load_vector(distances, start, size - start)
                selected_count += count_set_bits(compare_less_equal(chunk, cutoff, size - start))
            if selected_count < CANDIDATE_COUNT - 2:
                lower = cutoff
            else:
                upper = cutoff
                if selected_count < len(candidates):
                    break

    count = 0
    for start in range(0, size, SIMD_WIDTH):
        selected_bits = compare_less_equal(load_vector(distances, start, size - start), upper, size - start)
        while selected_bits and count < len(candidates):
            trailing_zero_count = count_set_bits(~selected_bits & (selected_bits - 1))
            candidates[count] = start + trailing_zero_count
            count += 1
            selected_bits &= selected_bits - 1
    return count


@kernel
def allocate_posterior(row_count: int, n_classes: int, n_voters: int) -> MixturePosterior:
    """Return an uninitialised posterior."""
    class_arrays = np.empty((3, row_count, n_classes))
    return MixturePosterior(
        class_arrays[0],
        class_arrays[1],
        class_arrays[2],
        np.empty((row_count, n_voters)),
        np.empty(row_count),
        np.empty(row_count, np.int64),
    )


@kernel
def fill_posterior(
    mixture: GaussianMixture, voter_states: Any, student: int, points: Array, posterior: MixturePosterior
) -> None:
    """Compute the posterior of `points`, of shape (n_rows, n_directions), into `posterior`."""
    quadratic_forms = mixture.quadratic_forms
    components = mixture.components[: mixture.component_count]
    probabilities, log_likelihoods, adjustable_mass, responsibilities, min_distances, expert_indices = posterior
    row_count, n_classes = probabilities.shape
    n_voters = len(voter_states)
    inverse_temperature = voter_states[student].inverse_temperature
    prior_exponent = min(inverse_temperature, 1.0)
    probabilities[:] = 0
    log_likelihoods[:] = 0
    adjustable_mass[:] = 0
    responsibilities[:] = 0

    dot_products = multiply_matrices(points, mixture.means)
    terms = np.empty(quadratic_forms.shape[1], np.float32)
    distance_offsets = np.empty(len(components), np.float32)
    distances = np.empty(len(components), np.float32)
    candidates = np.empty(MAX_CANDIDATE_COUNT, np.int64)
    masses = np.empty(MAX_CANDIDATE_COUNT)
    recencies = np.empty(MAX_CANDIDATE_COUNT)
    guru_masses = np.empty(n_voters)  # recency-weighted, including the components of delegating voters
    undelegated_masses = np.empty(n_voters)  # the same, from each guru's own components only
    for k in range(len(components)):
        distance_offsets[k] = np.inf if components[k].is_suppressed else components[k].half_squared_norm

    for row in range(row_count):
        # 1. Score the nearest components. Until step 2, `masses` holds their log-likelihoods.
        for k in range(len(components)):
            distances[k] = distance_offsets[k] - dot_products[row, k]
        candidate_count = _select_nearest_components(distances, candidates)
        max_log_likelihood = -np.inf
        min_distances[row] = np.inf
        expand_quadratic_terms(points[row], terms)
        for i in range(candidate_count):
            distance, masses[i] = score_component(quadratic_forms, components, candidates[i], terms)
            max_log_likelihood = max(max_log_likelihood, masses[i])
            min_distances[row] = min(min_distances[row], distance)

        # 2. Sum their probability masses by class and by guru.
        total_mass = 1e-300
        guru_masses[:] = 0
        undelegated_masses[:] = 0
        for i in range(candidate_count):
            component = components[candidates[i]]
            log_likelihood = masses[i] - max_log_likelihood
            masses[i] = 0
            recencies[i] = 1
            if inverse_temperature * log_likelihood < MIN_RELATIVE_LOG_LIKELIHOOD:
                continue
            owner = voter_states[component.voter]
            prior = component.weight / (owner.territory_weight + TERRITORY_PRIOR_ROWS)
            mass = prior * np.exp(inverse_temperature * log_likelihood)
            total_mass += mass
            masses[i] = mass
            probabilities[row, component.class_index] += mass
            log_likelihoods[row, component.class_index] += mass * log_likelihood
            responsibilities[row, owner.guru] += mass
            if owner.guru == component.voter:  # learners forget the regions that no longer receive rows
                expected_count = (
                    EXPECTED_VISIT_RATIO
                    * component.weight
                    * RECENT_WINDOW_ROWS
                    / (owner.territory_weight + RECENT_WINDOW_ROWS)
                )
                recent_count = compute_recent_count(component, owner.row_count)
                poisson_upper_bound = (np.sqrt(recent_count) + owner.visit_tolerance / 2) ** 2
                recencies[i] = min(1.0, poisson_upper_bound / expected_count) ** 2
                undelegated_masses[owner.guru] += mass * recencies[i]
            guru_masses[owner.guru] += mass * recencies[i]

        # 3. The guru with the largest mass is the expert. The student's mass is first multiplied by its prior odds.
        expert = student
        floor_mass = PROBABILITY_FLOOR * total_mass / n_classes
        for voter in range(n_voters):
            responsibilities[row, voter] /= total_mass
            guru_masses[voter] *= undelegated_masses[voter] > MIN_OWN_RESPONSIBILITY * total_mass
        recent_share = min(voter_states[student].recent_mass_gain * guru_masses[student] / total_mass, 1.0)
        other_mass = max(total_mass - guru_masses[student], 0.0)
        guru_masses[student] = STUDENT_PRIOR_ODDS**prior_exponent * guru_masses[student]
        for voter in range(n_voters):
            expert = voter if guru_masses[voter] > guru_masses[expert] else expert

        # 4. The expert may redistribute its mass. The student may also redistribute a fraction of the remainder.
        student_fraction = (
            guru_masses[student] / (guru_masses[student] + other_mass + 1e-300) if expert == student else 0.0
        )
        stale_fraction = max(student_fraction * prior_exponent, recent_share**4 if expert == student else 0.0)
        for i in range(candidate_count):
            component = components[candidates[i]]
            expert_fraction = recencies[i] + (1 - recencies[i]) * stale_fraction
            adjustable_mass[row, component.class_index] += masses[i] * (
                expert_fraction if voter_states[component.voter].guru == expert else student_fraction
            )

        # 5. Normalise.
        for c in range(n_classes):
            log_likelihoods[row, c] /= probabilities[row, c] + 1e-300
            probabilities[row, c] = (
                (probabilities[row, c] + floor_mass) / (total_mass * (1 + PROBABILITY_FLOOR))
                if candidate_count
                else 1 / n_classes
            )
            adjustable_mass[row, c] = (
                (adjustable_mass[row, c] + floor_mass) / (total_mass * (1 + PROBABILITY_FLOOR))
                if candidate_count
                else 1 / n_classes
            )
        expert_indices[row] = expert if guru_masses[expert] >= MIN_EXPERT_RESPONSIBILITY * total_mass else -1


@kernel
def update_inverse_temperature(
    voter_states: Any, student: int, posterior: MixturePosterior, active_classes: Array, y: Array, w: Array
) -> None:
    """Calibrate the mixture by temperature scaling (Guo and others, 2017).

    Each row whose class is in the mask `active_classes` takes one RMSProp step on the log of the student's inverse
    temperature.
    """
    if len(find_nonzero_indices(active_classes)) <= 1:
        return
    state = voter_states[student]
    initial_inverse_temperature = state.inverse_temperature
    probabilities = posterior.probabilities
    log_likelihoods = posterior.log_likelihoods
    base_rate, warmup_rate = TEMPERATURE_LEARNING_RATES
    lower_limit, upper_limit = INVERSE_TEMPERATURE_RANGE
    learning_rate = min(1.0, np.sqrt(32 / len(y))) * (base_rate + warmup_rate / (1 + state.row_count / 1000))
    for row in range(len(y)):
        label = y[row]
        is_label_scored = (
            probabilities[row, label] > 2 * PROBABILITY_FLOOR / len(active_classes) or log_likelihoods[row, label] < 0
        )
        if is_label_scored and active_classes[label]:
            gradient = -log_likelihoods[row, label]
            for c in range(len(active_classes)):
                gradient += probabilities[row, c] * log_likelihoods[row, c]
            gradient = w[row] * min(gradient * initial_inverse_temperature, 10.0)
            state.mean_squared_gradient += (gradient * gradient - state.mean_squared_gradient) / 500
            step = -learning_rate * min(max(gradient / np.sqrt(state.mean_squared_gradient + 1e-3), -5.0), 5.0)
            state.inverse_temperature = min(max(state.inverse_temperature * np.exp(step), lower_limit), upper_limit)
