"""The paper's mechanisms: delegation graphs, delegation functions, metrics and trends."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from liquid_stream import KBAT, FullEnsemble, LiquidClassifier, SingleLearner, StudentExpert
from liquid_stream.delegation import graph
from liquid_stream.delegation.paper import metrics
from liquid_stream.delegation.paper.delegation_functions import DELEGATION_FUNCTIONS, sample_delegations
from liquid_stream.delegation.score_history import ScoreHistory
from tests.streams import compute_accuracy, generate_blobs, train_in_batches


def test_guru_weights_follow_transitive_delegations():
    delegates = np.array([1, 2, 3, 3, 4, 4])
    assert graph.resolve_gurus(delegates).tolist() == [3, 3, 3, 3, 4, 4]
    assert graph.compute_guru_weights(delegates).tolist() == [0, 0, 0, 4, 2, 0]


@given(
    st.lists(st.integers(-3, 3), min_size=1, max_size=12),
    st.integers(1, 4),
    st.sampled_from(list(DELEGATION_FUNCTIONS.values())),
)
def test_top_k_voters_are_gurus_and_others_delegate_to_better_voters(score_list, k, delegation_function):
    rng = np.random.default_rng(0)
    scores = np.array(score_list, float)
    n_voters = len(scores)
    voters = np.arange(n_voters)
    probabilities = rng.random((n_voters, 3, 2))
    delegates = sample_delegations(scores, k, delegation_function, voters, probabilities, rng)
    guru_mask = delegates == voters
    assert guru_mask.sum() == max(min(k, n_voters), (scores == scores.max()).sum())
    assert (scores[delegates] > scores)[~guru_mask].all()
    assert scores[guru_mask].min() >= scores[~guru_mask].max(initial=-9)
    assert graph.compute_guru_weights(delegates)[guru_mask].sum() == n_voters


@pytest.mark.parametrize(
    ("function_name", "expected_frequencies"),
    [
        ("random_better", [0, 1 / 3, 1 / 3, 1 / 3]),
        ("proportional_better", [0, 1 / 7, 2 / 7, 4 / 7]),
        ("proportional_weighted", [0, 1 / 13, 4 / 13, 8 / 13]),  # voter 1 holds two votes
        ("max_diversity", [0, 0, 1, 0]),  # voter 2 is the most similar to voter 0
    ],
)
def test_delegate_frequencies_match_paper_probabilities(function_name, expected_frequencies):
    rng = np.random.default_rng(0)
    scores = np.array([0.0, 1, 2, 4])
    previous_delegates = np.array([1, 1, 2, 3])
    probabilities = np.array([[[0.9, 0.1]], [[0.5, 0.5]], [[0.8, 0.2]], [[0.1, 0.9]]])
    samples = [
        sample_delegations(scores, 1, DELEGATION_FUNCTIONS[function_name], previous_delegates, probabilities, rng)[0]
        for _ in range(3000)
    ]
    np.testing.assert_allclose(np.bincount(samples, minlength=4) / len(samples), expected_frequencies, atol=0.03)


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 3)), min_size=1, max_size=20))
def test_metrics_match_scikit_learn(label_pairs):
    y_true, y_pred = np.array(label_pairs).T
    precision, recall, f1, _ = sklearn_metrics.precision_recall_fscore_support(
        y_true, y_pred, average="macro", zero_division=0
    )
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y_true, y_pred),
        "precision": precision,
        "recall": recall,
        "f1": f1,
    }
    actual = {
        name: metrics.compute_voter_scores(name, y_true, y_pred[None], (0, 1, 2, 3))[0] for name in metrics.METRIC_NAMES
    }
    assert actual == pytest.approx(expected)


def test_custom_metric_receives_original_labels():
    X, y = generate_blobs([0, 1], 32)
    model = LiquidClassifier(KBAT(metric=lambda y_true, y_pred: np.mean(y_true == "b")), seed=0)
    model.learn_many(X, y.map({0: "a", 1: "b"}))
    assert model.scores == (y.mean(),) * 8


def test_trend_is_regression_slope_over_window():
    history = ScoreHistory(2, window=5)
    scores = np.random.default_rng(0).random(8)
    for score in scores:
        history.record_scores(np.array([score, 0.1]))
    expected_slope = np.polyfit(range(5), scores[-5:], 1)[0]
    assert history.compute_trends().tolist() == [pytest.approx(expected_slope), 0]


def test_kbat_trains_all_voters_until_window_is_full_and_weights_them_equally():
    model = LiquidClassifier.from_paper(KBAT(k=2, window=4), seed=0)
    student_counts = []
    for step in range(5):
        model.learn_many(*generate_blobs(range(20), 128, seed=step))
        student_counts.append(len(model.students))
    assert student_counts == [8, 8, 8, 2, 2]
    assert set(model.students) == set(np.argsort(model.trends)[-2:])
    assert sum(model.student_weights) == 8
    assert model.weights == (1,) * 8


def test_paper_voters_take_one_optimizer_step_per_batch():
    model = LiquidClassifier.from_paper(SingleLearner(), classes=range(10), seed=0)
    train_in_batches(model, *generate_blobs([0, 1], 256, feature_count=784), batch_size=128)
    net = model._model.ensemble.voters.nets[0]
    assert [weights.shape for weights, _ in net.get_layers()] == [(784, 64), (64, 64), (64, 10)]
    assert net.step_count == 2


def test_prediction_is_weighted_mean_of_expert_probabilities():
    X, y = generate_blobs(range(20), 256)
    model = train_in_batches(LiquidClassifier.from_paper(StudentExpert(experts=3), seed=0), X, y, 128)
    voters = model._model.ensemble.voters
    block = next(model._schema.iter_blocks(model._schema.encode_batch(X), 256))
    voter_probabilities = voters.predict_probabilities(range(8), voters.scaler.transform_block(block), 20)
    assert len(set(model.weights)) > 2
    expected = np.average(voter_probabilities, 0, model.weights)
    np.testing.assert_allclose(model.predict_proba_many(X), expected, atol=1e-6)


def test_observe_many_changes_experts_without_training():
    model = LiquidClassifier.from_paper(StudentExpert(window=10), classes=range(4), seed=0)
    train_in_batches(model, *generate_blobs([0, 1], 1500))
    train_in_batches(model, *generate_blobs([2, 3], 1500))
    X, y = generate_blobs([0, 1], 200, seed=1)
    class_counts = model.learned
    students = model.students
    parameters = model._model.ensemble.voters.nets[0].flat_parameters.copy()
    assert compute_accuracy(model, X, y) < 0.8

    model.observe_many(X[:32], y[:32])
    assert compute_accuracy(model, X, y) > 0.95
    assert model.learned == class_counts
    assert model.students == students
    np.testing.assert_array_equal(model._model.ensemble.voters.nets[0].flat_parameters, parameters)


@pytest.mark.parametrize(
    ("mechanism", "expected_row_counts"), [(FullEnsemble(), [640] * 8), (SingleLearner(), [640] + [0] * 7)], ids=str
)
def test_baselines_train_all_voters_or_one(mechanism, expected_row_counts):
    model = train_in_batches(LiquidClassifier(mechanism, seed=0), *generate_blobs([0, 1], 640))
    assert [sum(counts.values()) for counts in model.learned] == expected_row_counts
    assert model.experts == model.students == tuple(np.flatnonzero(expected_row_counts))


@pytest.mark.parametrize(("parameter", "value"), [("k", 0), ("window", 1), ("metric", "auc"), ("delegation", "best")])
def test_invalid_kbat_parameter_is_named_in_error(parameter, value):
    with pytest.raises(ValueError, match=parameter):
        KBAT(**{parameter: value})
