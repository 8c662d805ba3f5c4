"""Compare `FactorizationMachine` with the explicit sum over pairs of ids."""

import itertools

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax, softmax
from sklearn.metrics import roc_auc_score

from liquid_stream.learners import factorization
from liquid_stream.learners.factorization import FACTOR_COUNT, MAX_SLOTS, FactorizationMachine
from tests.learners.blocks import compute_keys, compute_scores, create_inputs, learn_rows

FACTORS = slice(factorization._FACTORS, factorization._FACTORS + FACTOR_COUNT)
BIASES = slice(factorization._BIASES, factorization._BIASES + FACTOR_COUNT)
ID_COUNT = 6


def create_random_machine(rng, n_classes):
    """Return a machine with `ID_COUNT` ids in each of four columns, and parameters large enough to affect scores."""
    inputs = create_inputs(ids=rng.integers(ID_COUNT, size=(200, 4)))
    learner = learn_rows(FactorizationMachine(), inputs, rng.integers(n_classes, size=200), n_classes)
    for columns in FACTORS, BIASES:
        learner.parameters[:, columns] = rng.normal(0, 0.3, (len(learner.slots), FACTOR_COUNT))
    return learner


def find_slots(learner, keys):
    """Return the slots of those `keys` that the table contains, by linear search."""
    return np.flatnonzero(np.isin(learner.slots["key"], keys))


def compute_reference_logits(parameters, class_codes, intercepts):
    latent = parameters[:, BIASES].sum(0)
    for first_factors, second_factors in itertools.combinations(parameters[:, FACTORS], 2):
        latent = latent + first_factors * second_factors
    return intercepts + class_codes @ latent


@pytest.mark.parametrize("n_classes", [2, 5])
def test_scores_match_sum_over_pairs_of_known_ids(n_classes):
    rng = np.random.default_rng(0)
    learner = create_random_machine(rng, n_classes)
    ids = rng.integers(ID_COUNT + 2, size=(100, 4))  # two ids per column are unknown
    inputs = create_inputs(ids=ids)
    is_word = rng.random(ids.shape) < 0.2
    inputs.fixed_scale_block.tokens["cell_fraction"][is_word.ravel()] = 0.5
    expected = [
        compute_reference_logits(learner.parameters[find_slots(learner, keys)], learner.class_codes, learner.intercepts)
        for keys in np.where(is_word, -1, compute_keys(ids))
    ]
    np.testing.assert_allclose(compute_scores(learner, inputs, n_classes)[0], expected, atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_update_matches_finite_difference_gradient(n_classes):
    learner = create_random_machine(np.random.default_rng(0), n_classes)
    ids = np.array([[0, 1, 2, 3]])
    label, sample_weight = 1, 1.7
    slots = find_slots(learner, compute_keys(ids))
    parameters = learner.parameters[slots].astype(float)
    intercepts = learner.intercepts.astype(float)
    squared_gradients = learner.slots["weight"][slots]

    def compute_loss(flat_parameters, intercepts):
        row_parameters = flat_parameters.reshape(parameters.shape)
        logits = compute_reference_logits(row_parameters, learner.class_codes, intercepts)
        penalty = factorization.L2_PENALTY / 2 * np.sum(row_parameters[:, FACTORS] ** 2)
        return penalty - sample_weight * log_softmax(logits)[label]

    gradients = approx_fprime(parameters.ravel(), compute_loss, 1e-7, intercepts).reshape(parameters.shape)
    intercept_gradients = approx_fprime(intercepts, lambda values: compute_loss(parameters, values), 1e-7)
    probabilities = softmax(compute_reference_logits(parameters, learner.class_codes, intercepts))
    decay = 1 - 1 / factorization.ID_WINDOW_ROWS
    squared_gradients = decay * squared_gradients + np.mean(gradients[:, FACTORS] ** 2, 1)
    curvatures = decay * parameters[:, factorization._BIAS_CURVATURE]
    curvatures += sample_weight * probabilities @ (1 - probabilities) / 2
    factor_rates = factorization.LEARNING_RATE / np.sqrt(factorization.INITIAL_SQUARED_GRADIENT + squared_gradients)
    bias_rates = 1 / (FACTOR_COUNT * (factorization.BIAS_PRIOR_PRECISION + curvatures))

    learn_rows(learner, create_inputs(ids=ids), np.array([label]), n_classes, np.array([sample_weight]))
    steps = learner.parameters[slots] - parameters
    for columns, rates in (FACTORS, factor_rates), (BIASES, bias_rates):
        np.testing.assert_allclose(steps[:, columns], -rates[:, None] * gradients[:, columns], rtol=1e-3, atol=2e-7)
    intercept_rates = (intercepts - learner.intercepts) / intercept_gradients
    assert intercept_rates[label] > 0
    np.testing.assert_allclose(intercept_rates, intercept_rates[label], rtol=1e-2)


def test_unseen_pairs_of_low_rank_stream_are_ranked():
    rng = np.random.default_rng(0)
    affinities = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 60))
    pairs = rng.permutation(np.argwhere(np.ones(affinities.shape)))
    test_ids = pairs[:600]
    ids = rng.choice(pairs[600:], 20_000)
    y = (rng.logistic(size=len(ids)) < 3 * affinities[*ids.T]).astype(int)
    learner = learn_rows(FactorizationMachine(), create_inputs(ids=ids), y, 2, block_size=256)
    scores = compute_scores(learner, create_inputs(ids=test_ids), 2)[0]
    assert roc_auc_score(affinities[*test_ids.T] > 0, scores[:, 1] - scores[:, 0]) > 0.9


def test_unique_ids_neither_exceed_max_slots_nor_evict_frequent_ids():
    rng = np.random.default_rng(0)
    row_count, frequent_id_count = 3 * MAX_SLOTS, 50
    ids = np.c_[np.arange(row_count) % frequent_id_count, np.arange(row_count), np.arange(row_count)]
    inputs = create_inputs(ids=ids)
    learner = learn_rows(FactorizationMachine(), inputs, rng.integers(2, size=row_count), 2, block_size=1024)
    assert len(learner.slots) == len(learner.parameters) == MAX_SLOTS
    assert learner.used_slot_count == np.count_nonzero(learner.slots["key"])

    # An eviction would replace the parameters with those of another id, or remove the key.
    frequent_keys = compute_keys(ids)[:frequent_id_count, 0]
    slots = find_slots(learner, frequent_keys)
    assert len(slots) == frequent_id_count
    expected = learner.parameters[slots]
    unique_ids = row_count + np.repeat(np.arange(row_count)[:, None], 3, 1)
    learn_rows(learner, create_inputs(ids=unique_ids), rng.integers(2, size=row_count), 2, block_size=1024)
    assert len(learner.slots) == MAX_SLOTS
    np.testing.assert_array_equal(find_slots(learner, frequent_keys), slots)
    np.testing.assert_array_equal(learner.parameters[slots], expected)
