"""The multi-head classifiers: LwF and ProgressiveNet."""

import copy

import numpy as np
import pytest
import torch

from liquid_stream import InputError
from liquid_stream.classics import LwF, ProgressiveNet
from liquid_stream.datasets import load_stream
from liquid_stream.evaluation import train
from liquid_stream.learners.nets.net import Net

for_multi_head_classes = pytest.mark.parametrize("model_class", [LwF, ProgressiveNet])


def train_tasks(model, *tasks):
    """Train on one task per string, with one random row for each character as its label."""
    rng = np.random.default_rng(0)
    for labels in tasks:
        model.begin_task()
        model.learn_many([{"a": rng.normal(), "b": rng.normal()} for _ in labels], list(labels))
    return model


@for_multi_head_classes
def test_prediction_with_task_covers_only_its_labels(model_class):
    model = train_tasks(model_class(seed=0), "abab", "", "cbcb")
    x = {"a": 1.0}
    assert model.tasks == (("a", "b"), (), ("b", "c"))
    assert list(model.predict_proba_one(x)) == ["a", "b", "c"]
    for task, labels in enumerate(model.tasks):
        probabilities = model.predict_proba_one(x, task=task)
        assert tuple(probabilities) == labels == tuple(model.predict_proba_many([x], task=task))
        assert model.predict_one(x, task=task) == model.predict_many([x], task=task)[0]
        assert model.predict_one(x, task=task) == max(probabilities, key=probabilities.get, default=None)


@for_multi_head_classes
def test_untrained_model_accepts_task_zero(model_class):
    assert model_class().predict_one({"a": 1}, task=0) is None


@for_multi_head_classes
@pytest.mark.parametrize("task", [2, -1, 0.0, "0", True])
def test_unknown_task_raises_input_error(model_class, task):
    with pytest.raises(InputError, match=r"there is no task .* the latest is 1"):
        train_tasks(model_class(), "ab", "cd").predict_many([{"a": 1}], task=task)


def test_frozen_column_outputs_never_change():
    digits = load_stream("split-digits", seed=0)
    model = ProgressiveNet(seed=0)
    X_test = digits.mixed_test().X.assign(later=3.0)
    expected_by_task = []
    for task, context in enumerate(digits.train):
        model.begin_task()
        model.learn_many(context.X.assign(later=context.y) * 10**task if task else context.X, context.y)
        expected_by_task.append(model.predict_proba_many(X_test, task=task))
    for task, expected in enumerate(expected_by_task):
        assert model.predict_proba_many(X_test, task=task).equals(expected)


def test_distillation_limits_the_drift_of_an_old_head():
    digits = load_stream("split-digits", seed=0)
    first, second = digits.train[:2]

    def measure_drift(distillation):
        model = LwF(distillation=distillation, seed=0)
        model.learn_many(first.X, first.y)
        before = model.predict_proba_many(second.X, task=0)
        model.begin_task()
        model.learn_many(second.X, second.y)
        return (model.predict_proba_many(second.X, task=0) - before).abs().to_numpy().mean()

    assert measure_drift(1.0) < measure_drift(1e-9) / 2


def test_column_gradients_match_autograd_with_lateral_connections(monkeypatch):
    digits = load_stream("split-digits", seed=0)
    model = train(ProgressiveNet(hidden=(5, 3), seed=0), digits)
    rows = digits.train[-1].take_rows(slice(4))
    steps = []
    monkeypatch.setattr(Net, "apply_logit_gradient", lambda *step: steps.append(copy.deepcopy(step)))
    model.learn_many(rows.X, rows.y)

    activations = None
    outputs = []
    for layer, inputs, *_ in reversed(steps):
        weights, bias = (torch.tensor(array, requires_grad=True) for array in layer.get_layers()[0])
        layer_input = torch.tensor(inputs.values.T)
        if activations is not None:
            assert layer_input.shape[1] == 5 * activations.shape[1]
            layer_input = torch.cat([layer_input[:, : -activations.shape[1]], activations], dim=1)
        outputs.append(layer_input @ weights + bias)
        activations = outputs[-1].relu()
    loss = torch.nn.functional.cross_entropy(outputs[-1], torch.tensor([model.tasks[-1].index(y) for y in rows.y]))
    for expected, (_, _, gradient, _) in zip(torch.autograd.grad(loss, outputs), reversed(steps), strict=True):
        np.testing.assert_allclose(gradient, expected, atol=1e-6)
