"""Novelty scores: a row's distance from the mixture, relative to that of correctly classified training rows."""

from typing import Any

import numpy as np

from ..._jit.dispatcher import inline_kernel, kernel
from ..._jit.struct import JitStruct
from ...learners.mixture.gaussian_mixture import GaussianMixture
from ...numerics.arrays import Array, find_argmax, pad_array
from .posterior import MixturePosterior

BASELINE_WINDOW_ROWS = 96
"""The effective window of a baseline, in sampled rows."""
MIN_VOTER_BASELINE_ROWS = 32
"""A voter's baseline is not used until it has this many rows."""
SIGMOID_MIDPOINT = 1.25
"""The z-score at which the novelty is 0.5."""
SIGMOID_SLOPE = 3.5
"""The increase in the log-odds of the novelty per unit of z-score."""
MAX_UPDATE_DEVIATIONS = 2.5
"""A row's deviation from a baseline is clipped to this many standard deviations before it updates the baseline."""

BASELINE_DTYPE = np.dtype([("row_count", float), ("location", float), ("variance", float)])
"""The moving mean and variance of the log distance. `row_count` stops at BASELINE_WINDOW_ROWS."""


class NoveltyScorer(JitStruct):
    """Standardises the log of a row's squared distance from the nearest component, over all features.

    Contexts differ in their spread, so a row is novel only if it is distant both by the baseline of the recent rows
    and by that of the voter that is most responsible for it.

    Attributes
    ----------
    baselines : ndarray of BASELINE_DTYPE
        The baseline of the recent rows, followed by that of each voter. Only the first exists before any update.
    """

    baselines: Array = np.array([(0, 0, 1)], BASELINE_DTYPE)

    @kernel
    def compute_scores(self, mixture: GaussianMixture, posterior: MixturePosterior, residuals: Array) -> Array:
        """Return each row's novelty, from 0 to 1. `residuals` is that of `_compute_log_distances`."""
        baselines = self.baselines
        scores = _compute_log_distances(mixture, posterior.min_distances, residuals)
        for row in range(len(scores)):
            z_score = _compute_z_score(baselines[0], scores[row])
            index = 1 + find_argmax(posterior.voter_responsibilities[row])
            if index < len(baselines) and baselines[index].row_count >= MIN_VOTER_BASELINE_ROWS:
                z_score = min(z_score, _compute_z_score(baselines[index], scores[row]))
            scores[row] = 1 / (1 + np.exp(SIGMOID_SLOPE * (SIGMOID_MIDPOINT - z_score)))
        return scores

    @kernel
    def update_baseline(
        self, mixture: GaussianMixture, posterior: MixturePosterior, residuals: Array, y: Array
    ) -> None:
        """Update the baselines with those of the first `len(residuals)` rows that the mixture classified correctly."""
        n_voters = posterior.voter_responsibilities.shape[1]
        if len(self.baselines) <= n_voters:
            self._add_voter_baselines(n_voters)
        baselines = self.baselines
        for row, log_distance in enumerate(_compute_log_distances(mixture, posterior.min_distances, residuals)):
            if log_distance < np.inf and find_argmax(posterior.probabilities[row]) == y[row]:
                _update_moments(baselines[0], log_distance)
                _update_moments(baselines[1 + find_argmax(posterior.voter_responsibilities[row])], log_distance)

    def _add_voter_baselines(self, n_voters: int) -> None:
        self.baselines = pad_array(self.baselines, 1 + n_voters)


@inline_kernel
def _compute_z_score(baseline: Any, log_distance: float) -> Any:
    return (log_distance - baseline.location) / np.sqrt(baseline.variance + 1e-3)


@inline_kernel
def _update_moments(baseline: Any, log_distance: float) -> None:
    baseline.row_count = min(baseline.row_count + 1, BASELINE_WINDOW_ROWS)
    if baseline.row_count == 1:
        baseline.location = log_distance
        baseline.variance = 1.0
    else:
        # Later rows get more weight, since all distances are large early in training.
        rate = 3 / (baseline.row_count + 2)
        max_deviation = MAX_UPDATE_DEVIATIONS * np.sqrt(baseline.variance + 1e-3)
        deviation = min(max(log_distance - baseline.location, -max_deviation), max_deviation)
        baseline.location += rate * deviation
        baseline.variance += rate * (deviation * deviation - baseline.variance)


@kernel
def _compute_log_distances(mixture: GaussianMixture, distances: Array, residuals: Array) -> Array:
    """Return log(1 + squared distance) for the first `len(residuals)` rows.

    `distances` are squared Mahalanobis distances within the principal subspace, and `residuals` are squared distances
    from that subspace.
    """
    variance = mixture.compute_prior_variance(-1) / max(len(mixture.means), 1) + 1e-4
    log_distances = np.empty(len(residuals))
    for row in range(len(log_distances)):
        log_distances[row] = np.log(1 + distances[row] + residuals[row] / variance)
    return log_distances
