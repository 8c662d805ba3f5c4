"""Nets that run in torch, with a user-supplied module or on another device."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from liquid_stream import KBAT, InputError, LiquidClassifier, SingleLearner, SnapshotError, Territories
from tests.streams import compute_accuracy, load_shuffled_digits, train_in_batches

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]


@pytest.fixture(autouse=True)
def seeded_torch():
    """A module's initial weights come from torch's global generator."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def create_cnn():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1)
        )


@pytest.mark.parametrize("device", DEVICES)
def test_training_modifies_neither_the_original_module_nor_the_global_generator(device):
    X, y = load_shuffled_digits()
    module = create_cnn()
    initial_weights = module[1].weight.clone()
    initial_rng_state = torch.get_rng_state()
    model = train_in_batches(
        LiquidClassifier(SingleLearner(), module=module, device=device, seed=0), X[:1400], y[:1400]
    )
    assert compute_accuracy(model, X[1400:], y[1400:]) > 0.9
    assert not torch.equal(model._model.ensemble.voters.nets[0].module[1].weight.cpu(), initial_weights)
    assert torch.equal(module[1].weight, initial_weights)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


@pytest.mark.parametrize("device", DEVICES)
def test_territories_retain_earlier_classes_with_a_module(device):
    X, y = load_shuffled_digits()
    order = y[:1400].floordiv(2).sort_values(kind="stable").index
    model = train_in_batches(LiquidClassifier(module=create_cnn(), device=device, seed=0), X.loc[order], y.loc[order])
    assert compute_accuracy(model, X[1400:], y[1400:]) == compute_accuracy(model.frozen(), X[1400:], y[1400:]) > 0.95


def test_restored_model_with_a_module_trains_identically():
    X, y = load_shuffled_digits()
    original = train_in_batches(LiquidClassifier(module=create_cnn(), seed=0), X[:320], y[:320])
    with pytest.raises(SnapshotError, match="module=Sequential"):
        LiquidClassifier.from_bytes(original.to_bytes())
    restored = LiquidClassifier.from_bytes(original.to_bytes(), module=create_cnn())
    unpickled = pickle.loads(pickle.dumps(original))
    models = original, restored, unpickled
    assert len({train_in_batches(model, X[320:640], 9 - y[320:640]).to_bytes() for model in models}) == 1


def test_batch_with_wrong_feature_count_for_module_leaves_model_unchanged():
    X, y = load_shuffled_digits()
    model = LiquidClassifier(module=create_cnn(), seed=0)
    with pytest.raises(InputError, match="cannot take rows of 63 features"):
        model.learn_many(X.iloc[:32, 1:], y[:32])
    assert model.features == ()
    model.learn_many(X[:32], y[:32])
    with pytest.raises(InputError, match="takes 64 features"):
        model.learn_many(X[:32].assign(extra=1.0), y[:32])
    assert len(model.features) == 64
    assert model.rows_learned == 32


@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=requires_cuda)])  # "cpu:0" uses TorchNet
@pytest.mark.parametrize("mechanism", [Territories(), KBAT(window=4)], ids=str)
def test_snapshot_loads_on_another_device(mechanism, device):
    X, y = load_shuffled_digits()
    model = train_in_batches(LiquidClassifier(mechanism, seed=0), X[:320], y[:320])
    for step, target_device in enumerate([device, "cpu"], 1):
        loaded = LiquidClassifier.from_bytes(model.to_bytes(), device=target_device)
        np.testing.assert_allclose(loaded.predict_proba_many(X), model.predict_proba_many(X), atol=1e-3)
        model = train_in_batches(loaded, X[320 * step : 320 * (step + 1)], y[320 * step : 320 * (step + 1)])
    assert compute_accuracy(model, X, y) > 0.5


def test_module_with_batch_norm_learns_from_single_rows():
    torch.manual_seed(0)
    X, y = load_shuffled_digits()
    model = LiquidClassifier(SingleLearner(), module=nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32)), seed=0)
    assert compute_accuracy(train_in_batches(model, X[:500], y[:500], 1), X[500:], y[500:]) > 0.7


def test_frozen_submodule_is_not_updated():
    torch.manual_seed(0)
    frozen = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32)).requires_grad_(False)
    model = train_in_batches(
        LiquidClassifier(module=nn.Sequential(frozen, nn.Linear(32, 16)), seed=0), *load_shuffled_digits()
    )
    torch.testing.assert_close(model._model.ensemble.voters.nets[0].module[0].state_dict(), frozen.state_dict())
