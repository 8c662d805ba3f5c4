"""Training a net from a gradient with respect to its logits."""

import numpy as np
import pytest
from scipy.special import softmax

from liquid_stream.learners.nets.net import Net
from liquid_stream.schema.block import Block


@pytest.mark.parametrize("hidden", [(), (4,), (4, 3)])
@pytest.mark.parametrize("feature_indices", [[0, 1, 2, 3], [1, 3], []])
def test_cross_entropy_gradient_step_matches_learn_block(hidden, feature_indices):
    rng = np.random.default_rng(0)
    net = Net(hidden)
    net.prepare_training(4, 3, rng)
    reference = net.copy()
    y = rng.integers(3, size=5)
    block = Block(np.array(feature_indices, np.int64), rng.normal(size=(len(feature_indices), 5)).astype(np.float32))
    for _ in range(3):
        gradient = (softmax(net.compute_logits(block), axis=1) - np.eye(3, dtype=np.float32)[y]) / len(y)
        net.apply_logit_gradient(block, gradient, 0.01)
        reference.learn_block(block, y, np.ones(len(y)), np.zeros(0, np.float32), 1, 0.01)
    np.testing.assert_allclose(net.input_weights, reference.input_weights, atol=1e-5)
    np.testing.assert_allclose(net.flat_parameters, reference.flat_parameters, atol=1e-5)
