import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from liquid_stream.decision import DecisionRule
from liquid_stream.evaluation import (
    ProbabilityScores,
    Score,
    backward_transfer,
    final_accuracy,
    forgetting,
    forward_transfer,
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5), st.floats(0, 1)), min_size=2), st.integers(1, 5))
def test_scores_match_definitions_for_any_batch_size(rows, batch_size):
    score = Score()
    for start in range(0, len(rows), batch_size):
        score.update(*zip(*rows[start : start + batch_size], strict=True))
    y, predicted, confidence = map(np.array, zip(*rows, strict=True))
    bin_indices = np.minimum(np.floor(confidence * 15), 14)
    bin_masks = [bin_indices == index for index in np.unique(bin_indices)]
    gaps = [mask.mean() * abs((y == predicted)[mask].mean() - confidence[mask].mean()) for mask in bin_masks]
    assert score.accuracy == pytest.approx(metrics.accuracy_score(y, predicted))
    assert score.macro_f1 == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert score.calibration_error == pytest.approx(sum(gaps))


def test_none_prediction_counts_as_error_but_not_as_class():
    score = Score().update(["a", "a"], [None, "a"])
    assert score.accuracy == 0.5
    assert score.macro_f1 == 2 / 3
    assert score.recall == {"a": 0.5}
    assert math.isnan(score.calibration_error)


def test_accuracy_matrix_scores_match_definitions():
    matrix = np.array([[0.8, 0.1, 0.95], [0.9, 0.7, 0.3], [0.5, 0.6, 1.0]])
    assert final_accuracy(matrix) == pytest.approx(0.7)
    assert forgetting(matrix) == pytest.approx((0.4 + 0.1) / 2)
    assert backward_transfer(matrix) == pytest.approx((-0.3 - 0.1) / 2)
    assert forward_transfer(matrix) == pytest.approx(0.2)
    assert forward_transfer(matrix, untrained=np.array([0.5, 0.1, 0.1])) == pytest.approx(0.1)
    assert math.isnan(forgetting(matrix[:1, :1]))


@pytest.mark.parametrize("base_rate", [0.5, 0.003])
def test_merged_probability_scores_match_scikit_learn(base_rate):
    rng = np.random.default_rng(0)
    p = 1 / (1 + np.exp(-rng.normal(np.log(base_rate / (1 - base_rate)), 1.5, 40_000)))
    y = rng.random(len(p)) < p
    probabilities = np.c_[p, 1 - p]
    shards = (ProbabilityScores().update(y[i::4].tolist(), [True, False], probabilities[i::4]) for i in range(4))
    scores = sum(shards, ProbabilityScores()).compute_scores(DecisionRule(threshold=0.1))
    expected = {
        "log_loss": metrics.log_loss(y, p),
        "roc_auc": metrics.roc_auc_score(y, p),
        "pr_auc": metrics.average_precision_score(y, p),
        "precision": metrics.precision_score(y, p >= 0.1),
        "positive_recall": metrics.recall_score(y, p >= 0.1),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.004)
