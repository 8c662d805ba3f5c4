import json

import numpy as np
import pandas as pd
import pytest
from river import dummy, tree

from liquid_stream import LiquidClassifier, StudentExpert, datasets, evaluation
from liquid_stream.classics import ProgressiveNet
from liquid_stream.evaluation import RowByRow
from liquid_stream.evaluation.comparison import ModelEvaluator, compare_models


def create_majority_classifier():
    return RowByRow(dummy.PriorClassifier())


def generate_blob_scenario(row_count=1200):
    y = np.arange(row_count) % 4
    X = np.eye(4)[y] * 4 + np.random.default_rng(0).normal(0, 0.3, (row_count, 4))
    return datasets.class_incremental(X, y)


def test_prequential_predicts_each_batch_before_learning_it():
    batches = [(pd.DataFrame({"x": [0] * len(labels)}), pd.Series(list(labels))) for labels in ("aa", "abbbb", "bba")]
    score = evaluation.prequential(create_majority_classifier(), batches)
    assert score.rows == 10
    assert score.accuracy == 0.3


def test_prequential_matches_separate_predict_and_learn_calls():
    scenario = generate_blob_scenario()
    model = LiquidClassifier(seed=0)
    correct_count = 0
    for X, y in scenario.batches(32):
        correct_count += sum(prediction == label for prediction, label in zip(model.predict_many(X), y, strict=True))
        model.learn_many(X, y)
    score = evaluation.prequential(LiquidClassifier(seed=0), scenario.batches(32))
    assert score.accuracy == correct_count / len(scenario)


def test_accuracy_matrix_has_one_row_per_learned_context():
    scenario = datasets.class_incremental(np.zeros((40, 1)), ["a"] * 10 + ["b"] * 30, 1)
    model = create_majority_classifier()
    assert evaluation.accuracy_matrix(model, scenario).tolist() == [[1, 0], [0, 1]]
    assert evaluation.retained(model, scenario).accuracy == 0.75
    assert evaluation.ordered(model, scenario) == [0, 1]


def test_model_receives_only_task_information_allowed_by_scenario():
    # Both tasks have the same inputs, so only the task index can separate their classes.
    X = np.eye(2)[np.arange(2000) % 2]
    y = np.arange(2000) % 4
    task_scenario = datasets.task_incremental(X, y)
    class_scenario = datasets.class_incremental(X, y)
    model = evaluation.train(ProgressiveNet(seed=0), task_scenario)
    assert model.tasks == ((0, 1), (2, 3))
    assert evaluation.ordered(model, task_scenario) == [1, 1]
    assert sum(evaluation.ordered(model, class_scenario)) == 1
    assert evaluation.accuracy_matrix(ProgressiveNet(seed=0), task_scenario).tolist() == [[1, 0], [1, 1]]
    assert evaluation.train(ProgressiveNet(seed=0), datasets.task_free(task_scenario)).tasks == ((0, 1, 2, 3),)


def test_ordered_observes_each_batch_after_predicting_it():
    scenario = generate_blob_scenario()
    model = evaluation.train(LiquidClassifier(StudentExpert(window=5), seed=0), scenario, 16)
    reference = evaluation.train(LiquidClassifier(StudentExpert(window=5), seed=0), scenario, 16)
    expected = []
    for context in scenario.test:
        is_correct = []
        for X, y in context.batches(16):
            is_correct += (reference.predict_many(X) == y).tolist()
            reference.observe_many(X, y)
        expected.append(np.mean(is_correct))
    assert evaluation.ordered(model, scenario, 16) == expected
    assert model.to_bytes() == reference.to_bytes()


@pytest.mark.parametrize(
    "values", [["red", "blue"], pd.to_datetime(["2020-01-01", "2024-01-01"])], ids=["text", "date"]
)
def test_row_by_row_encodes_text_and_dates_with_missing_values(values):
    X = pd.DataFrame({"x": [*values, None] * 200})
    y = pd.Series(["a", "b", "a"] * 200)
    model = RowByRow(tree.HoeffdingTreeClassifier())
    model.learn_many(X, y)
    assert model.predict_proba_many(X[:2]).idxmax(axis=1).tolist() == ["a", "b"]


def test_compare_models_matches_individual_protocols():
    scenario = generate_blob_scenario()
    evaluators = [
        ModelEvaluator("liquid", LiquidClassifier(seed=0)),
        ModelEvaluator("prior", create_majority_classifier(), max_rows=64),
    ]
    train_contexts = (context.batches(32) for context in scenario.train)
    result = compare_models(evaluators, train_contexts, len(scenario), scenario.test)
    summary, prior_summary = json.loads(json.dumps(result, allow_nan=False))["models"]
    reference = LiquidClassifier(seed=0)
    full_score = evaluation.prequential(reference, scenario.batches(32))
    prefix_score = evaluation.prequential(LiquidClassifier(seed=0), scenario.train[0].take_rows(slice(64)).batches(32))

    assert summary["accuracy"] == full_score.accuracy
    assert summary["macro_f1"] == full_score.macro_f1
    assert summary["matrix"] == evaluation.accuracy_matrix(LiquidClassifier(seed=0), scenario, 32).tolist()
    assert [drift["row"] for drift in summary["drifts"]] == [drift.row for drift in reference.drifts] != []
    window_sizes = np.diff([0, *(point["row"] for point in summary["curve"])])
    window_accuracies = [point["accuracy"] for point in summary["curve"]]
    assert window_sizes @ window_accuracies == pytest.approx(full_score.correct_counts.total())
    assert [context["row"] for context in result["contexts"]] == [0, 480]
    assert prior_summary["rows"] == 64
    assert prior_summary["others_on_the_same_rows"] == {"liquid": prefix_score.accuracy}
    assert "matrix" not in prior_summary
