"""The compiled net: its agreement with torch, and its growth."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from liquid_stream import LiquidClassifier, SingleLearner
from liquid_stream.learners.nets.autograd import TorchNet
from liquid_stream.learners.nets.net import Net
from liquid_stream.schema.block import Block
from tests.streams import train_in_batches


def create_random_block(rng, feature_indices, row_count):
    return Block(np.asarray(feature_indices), rng.standard_normal((len(feature_indices), row_count), np.float32))


def train_on_growing_sparse_blocks(net):
    """Return the error sum of the last training block, and the logits of a test block."""
    rng = np.random.default_rng(0)
    w = np.linspace(0.5, 2, 12)
    for n_features, n_classes in (10, 2), (100, 2), (150, 4):
        net.prepare_training(n_features, n_classes, rng)
        feature_indices = np.sort(rng.choice(n_features, n_features // 2, replace=False))
        block = create_random_block(rng, feature_indices, len(w))
        y = rng.integers(n_classes, size=len(w))
        error_sum = net.learn_block(block, y, w, np.zeros(0, np.float32), step_count=3, learning_rate=0.01)
        net.apply_input_rescaling(np.full(n_features, 2, np.float32), np.full(n_features, 0.1, np.float32))
    return error_sum, net.compute_logits(create_random_block(rng, range(200), 5))


@given(st.integers(1, 80), st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(2, 5), st.integers(1, 9))
def test_kernels_match_torch_autograd_and_adam(n_features, hidden, n_classes, row_count):
    rng = np.random.default_rng(0)
    net = Net(tuple(hidden))
    net.prepare_training(n_features, n_classes, rng)
    linear_layers = [torch.nn.Linear(*shape) for shape in itertools.pairwise([n_features, *hidden, n_classes])]
    for linear, (weights, bias) in zip(linear_layers, net.get_layers(), strict=True):
        linear.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
    modules = [module for linear in linear_layers for module in (linear, torch.nn.ReLU())]
    reference = torch.nn.Sequential(*modules[:-1])
    optimizer = torch.optim.Adam(reference.parameters(), lr=0.01)
    for _ in range(4):
        block = create_random_block(rng, range(n_features), row_count)
        y = rng.integers(n_classes, size=row_count)
        logit_offsets = rng.standard_normal(n_classes, np.float32)
        logits = reference(torch.tensor(block.values.T))
        np.testing.assert_allclose(net.compute_logits(block), logits.detach(), atol=2e-3)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits + torch.tensor(logit_offsets), torch.tensor(y)).backward()
        optimizer.step()
        net.learn_block(block, y, np.ones(len(y)), logit_offsets, step_count=1, learning_rate=0.01)
        for linear, (first_moments, _) in zip(linear_layers, net.get_layers(moment_index=1), strict=True):
            np.testing.assert_allclose(first_moments, optimizer.state[linear.weight]["exp_avg"].T, atol=1e-4)


def test_compiled_net_matches_torch_net_on_growing_sparse_blocks():
    error_sum, logits = train_on_growing_sparse_blocks(Net((8, 8)))
    expected_error_sum, expected_logits = train_on_growing_sparse_blocks(TorchNet((8, 8), None, "cpu"))
    assert error_sum == pytest.approx(expected_error_sum, rel=1e-4)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)


def test_growth_preserves_logits():
    rng = np.random.default_rng(0)
    net = Net((8, 8))
    net.prepare_training(5, 2, rng)
    block = create_random_block(rng, range(9), 4)
    expected = net.compute_logits(block)
    net.prepare_training(9, 3, rng)
    net.widen_hidden_layers(10_000, rng)
    assert net.layer_widths.tolist() == [12, 12, 3]
    np.testing.assert_allclose(net.compute_logits(block)[:, :2], expected, atol=1e-6)


@pytest.mark.parametrize(("max_parameters", "expected_widths"), [(None, [4, 2]), (70, [9, 2])])
def test_saturated_voter_grows_up_to_max_parameters(max_parameters, expected_widths):
    rng = np.random.default_rng(0)
    X = [dict(zip("ab", point, strict=True)) for point in rng.normal(size=(30_000, 2)).tolist()]
    model = LiquidClassifier(SingleLearner(), hidden=(4,), max_parameters=max_parameters, seed=0)
    train_in_batches(model, X, rng.integers(2, size=len(X)), 256)
    assert model._model.ensemble.voters.nets[0].layer_widths.tolist() == expected_widths
