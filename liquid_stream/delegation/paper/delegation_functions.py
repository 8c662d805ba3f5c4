"""The paper's delegation probability functions, and the sampling of delegates from them."""

from collections.abc import Callable

import numpy as np

from ...numerics.arrays import Array
from .. import graph

DelegationFunction = Callable[[Array, Array, Array], Array]
"""Returns the unnormalised probability that voter i delegates to voter j, of shape (n_voters, n_voters), from:

gains : ndarray of shape (n_voters, n_voters)
    The amount by which the score of j exceeds that of i, or 0.
delegates : ndarray of shape (n_voters,)
    The current delegation graph.
probabilities : ndarray of shape (n_voters, n_rows, n_classes)
    The voters' predictions for the last batch.
"""


def random_better(gains: Array, delegates: Array, probabilities: Array) -> Array:
    """Select uniformly among the better voters."""
    return (gains > 0).astype(float)


def proportional_better(gains: Array, delegates: Array, probabilities: Array) -> Array:
    """Select a better voter in proportion to its gain."""
    return gains


def proportional_weighted(gains: Array, delegates: Array, probabilities: Array) -> Array:
    """Select a better voter in proportion to its gain divided by the weight of its guru."""
    return np.asarray(gains / graph.compute_guru_weights(delegates)[graph.resolve_gurus(delegates)])


def max_diversity(gains: Array, delegates: Array, probabilities: Array) -> Array:
    """Select the better voter with the most similar predictions, which keeps the gurus diverse."""
    flat_probabilities = probabilities.reshape(len(gains), -1).astype(float)
    gram_matrix = flat_probabilities @ flat_probabilities.T
    # Squared Euclidean distances, up to a constant per row.
    distances = np.where(gains > 0, np.diag(gram_matrix) - 2 * gram_matrix, np.inf)
    return np.asarray(np.eye(len(gains))[distances.argmin(1)] * (gains > 0))


DELEGATION_FUNCTIONS: dict[str, DelegationFunction] = {
    function.__name__: function
    for function in (random_better, proportional_better, proportional_weighted, max_diversity)
}


def sample_delegations(
    scores: Array,
    k: int,
    delegation_function: DelegationFunction,
    delegates: Array,
    probabilities: Array,
    rng: np.random.Generator,
) -> Array:
    """Return a new delegation graph, of shape (n_voters,).

    The `k` voters with the highest `scores` are gurus, as is any voter with no strictly better one. The others sample
    a strictly better voter, so the graph has no cycles.
    """
    gains = np.maximum(scores - scores[:, None], 0)
    gains[np.argsort(-scores, kind="stable")[:k]] = 0
    cumulative_weights = delegation_function(gains, delegates, probabilities).cumsum(1)
    total_weights = cumulative_weights[:, -1]
    thresholds = rng.random((len(scores), 1)) * total_weights[:, None]
    sampled_delegates = (cumulative_weights > thresholds).argmax(1)
    return np.where(total_weights > 0, sampled_delegates, np.arange(len(scores)))
