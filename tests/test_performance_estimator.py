import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics

from liquid_stream import LiquidClassifier, PerformanceEstimator, Verdict
from liquid_stream.decision import DecisionRule


def create_verdict(probabilities, labels=(False, True), abstain=None):
    predictions = DecisionRule(abstain=abstain).select_labels(labels, probabilities, None)
    row_count = len(probabilities)
    return Verdict(labels, probabilities, predictions, np.ones((row_count, 1)), np.zeros(row_count), {})


def create_binary_verdict(positive_probabilities):
    return create_verdict(np.column_stack([1 - positive_probabilities, positive_probabilities]))


def estimate_scores(*verdicts, **options):
    estimator = PerformanceEstimator()
    for verdict in verdicts:
        estimator.update(verdict)
    return estimator.compute_scores(**options)


def compute_realised_scores(y, probabilities, threshold=0.5, sample_weight=None):
    return {
        "accuracy": metrics.accuracy_score(y, probabilities > 0.5, sample_weight=sample_weight),
        "precision": metrics.precision_score(y, probabilities >= threshold, sample_weight=sample_weight),
        "positive_recall": metrics.recall_score(y, probabilities >= threshold, sample_weight=sample_weight),
        "roc_auc": metrics.roc_auc_score(y, probabilities, sample_weight=sample_weight),
    }


def generate_stream(row_count, seed, scale=1.0, offset=0.0):
    """`scale` and `offset` shift the inputs. The probability of a label given the inputs never changes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(offset, scale, (row_count, 3))
    return X, rng.random(row_count) < expit(2 * X[:, 0] + X[:, 1])


@pytest.fixture(scope="module")
def model():
    model = LiquidClassifier(seed=0)
    model.learn_many(*generate_stream(10_000, seed=0))
    return model


def estimate_and_score(model, X, y):
    verdict = model.explain_many(X)
    return estimate_scores(verdict), compute_realised_scores(y, verdict.probabilities[:, verdict.labels.index(True)])


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([0.2, 0.5, 0.7]), st.integers(1, 300))
def test_estimates_equal_the_scores_of_probability_weighted_labels(seed, threshold, batch_count):
    probabilities = expit(np.random.default_rng(seed).normal(0, 2, 900))
    verdicts = map(create_binary_verdict, np.array_split(probabilities, batch_count))
    estimates = estimate_scores(*verdicts, threshold=threshold)
    weights = np.append(1 - probabilities, probabilities)
    expected = compute_realised_scores(np.repeat([False, True], 900), np.tile(probabilities, 2), threshold, weights)
    assert estimates["rows"] == 900
    assert {name: estimates[name] for name in expected} == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("scale", "offset"), [(0.3, 0), (1.6, 0), (0.6, -0.5)])
def test_estimates_follow_the_realised_scores_under_covariate_shift(model, scale, offset):
    _, unshifted = estimate_and_score(model, *generate_stream(10_000, seed=1))
    estimates, realised = estimate_and_score(model, *generate_stream(40_000, 2, scale, offset))
    assert max(abs(realised[name] - unshifted[name]) for name in realised) > 0.05
    assert {name: estimates[name] for name in realised} == pytest.approx(realised, abs=0.04)


def test_estimates_do_not_follow_concept_drift(model):
    X, y = generate_stream(5000, seed=3)
    estimates, realised = estimate_and_score(model, X, ~y)
    assert all(estimates[name] > 0.75 > 0.25 > realised[name] for name in realised)


def test_multiclass_accuracy_counts_an_abstention_as_an_error():
    probabilities = np.array([[0.8, 0.1, 0.1], [0.1, 0.3, 0.6]] * 50)
    labels = ("a", "b", "c")
    assert estimate_scores(create_verdict(probabilities, labels)) == pytest.approx({"rows": 100, "accuracy": 0.7})
    assert estimate_scores(create_verdict(probabilities, labels, abstain=0.7))["accuracy"] == pytest.approx(0.4)


def test_class_order_may_differ_between_verdicts():
    probabilities = np.array([[0.9, 0.1], [0.3, 0.7]] * 20)
    verdict = create_verdict(probabilities)
    reversed_verdict = create_verdict(probabilities[:, ::-1], (True, False))
    assert estimate_scores(verdict, reversed_verdict) == pytest.approx(estimate_scores(verdict, verdict))


def test_undefined_estimates_are_omitted():
    single_class_verdict = create_verdict(np.ones((100, 1)), ("a",))
    assert estimate_scores(LiquidClassifier().explain_many([{"a": 1}]), single_class_verdict) == {"rows": 0}
    assert estimate_scores(create_binary_verdict(np.array([0.25]))) == {"rows": 1, "accuracy": 0.75}
    assert "precision" not in estimate_scores(create_binary_verdict(np.full(100, 0.25)))


@pytest.mark.parametrize(("probability", "min_rows"), [(0.4, 1000), (0.005, 20_000), (1e-6, 100_000)])
def test_window_is_bounded_and_grows_for_a_rare_class(probability, min_rows):
    verdict = create_binary_verdict(np.full(512, probability))
    estimates = estimate_scores(create_binary_verdict(np.full(512, 0.5)), *[verdict] * 250)
    assert min_rows <= estimates["rows"] <= min_rows + 512
    assert estimates["accuracy"] == pytest.approx(1 - probability)
