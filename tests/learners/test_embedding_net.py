"""Compare `EmbeddingNet` with a dense net in torch, and `SoapOptimizer` with SOAP in numpy."""

import numpy as np
import pytest
import torch

from liquid_stream.learners.embedding_net import EmbeddingNet, net, soap
from liquid_stream.numerics.parallel import limit_blas_threads
from tests.learners.blocks import compute_scores, create_inputs, learn_rows

FEATURE_COUNT = 3


def generate_rows(rng, row_count, n_classes):
    """Return (inputs, y). The tokens include categories, words, n-grams and tokens without a feature."""
    X = rng.normal(0, 0.8, (row_count, FEATURE_COUNT))
    inputs = create_inputs(X, np.zeros((row_count, 2), int))
    tokens = inputs.fixed_scale_block.tokens
    tokens["feature_index"] = rng.choice([-1, 3, 4, 5, net.TOKEN_ROWS + 5, net.TOKEN_ROWS + 9], len(tokens))
    tokens["cell_fraction"] = rng.choice([0, 0.5, 1], len(tokens))
    return inputs, np.digitize(X[:, 0] * X[:, 1], np.linspace(-0.5, 0.5, n_classes + 1)[1:-1])


def train_net(rng, n_classes, step_count=3):
    """Return a net that has just taken a step, so that it has no accumulated gradients."""
    inputs, y = generate_rows(rng, step_count * net.MAX_STEP_ROWS, n_classes)
    return learn_rows(EmbeddingNet(), inputs, y, n_classes, block_size=net.MAX_STEP_ROWS)


def activate_layer(layer):
    return torch.cat([layer[:, :-1].relu(), torch.ones_like(layer[:, :1])], 1)


def compute_reference_logits(learner, weights, inputs, n_classes):
    """Apply a dense net to the piecewise-linear encoding of Gorishniy, Rubachev and Babenko (2022)."""
    block = inputs.fixed_scale_block
    ranks = torch.tensor(learner.quantiles.transform_block(block).T, dtype=torch.float64)
    knot_count = learner.knot_count
    encoding = (ranks[:, :, None] * (knot_count - 1) - torch.arange(knot_count - 1)).clamp(0, 1)
    knots = weights[net._KNOT_START :][: FEATURE_COUNT * knot_count].reshape(FEATURE_COUNT, knot_count, net.WIDTH)
    token_inputs = np.zeros((len(ranks), net.TOKEN_ROWS))
    tokens = block.tokens[block.tokens["feature_index"] >= 0]
    np.add.at(token_inputs, (tokens["row"], tokens["feature_index"] % net.TOKEN_ROWS), tokens["cell_fraction"])
    first_layer = weights[net._BIAS_ROW] + knots[:, 0].sum(0) + encoding.flatten(1) @ knots.diff(dim=1).flatten(0, 1)
    first_layer += torch.tensor(net.TOKEN_SCALE * token_inputs) @ weights[net._TOKEN_START : net._KNOT_START]
    second_layer = activate_layer(first_layer) @ weights[net._HIDDEN_START : net._OUTPUT_START]
    return activate_layer(second_layer) @ weights[net._OUTPUT_START :][:n_classes].T


@pytest.mark.parametrize("n_classes", [2, 5])
def test_scores_match_dense_net_with_averaged_weights(n_classes):
    rng = np.random.default_rng(0)
    learner = train_net(rng, n_classes)
    learner.averaged_weights += rng.normal(0, 0.01, learner.weights.shape)  # so that they differ from the weights
    inputs, _ = generate_rows(rng, 50, n_classes)
    inputs.fixed_scale_block.values[0, :2] = -100, 100  # the first and the last knot
    expected = compute_reference_logits(learner, torch.tensor(learner.averaged_weights).double(), inputs, n_classes)
    np.testing.assert_allclose(compute_scores(learner, inputs, n_classes)[0], expected.numpy(), atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_accumulated_gradients_match_autograd(n_classes):
    rng = np.random.default_rng(0)
    learner = train_net(rng, n_classes)
    weights = torch.tensor(learner.weights, dtype=torch.float64, requires_grad=True)
    block_size = net.MIN_STEP_ROWS // 4
    for _ in range(2):
        inputs, y = generate_rows(rng, block_size, n_classes)
        w = rng.uniform(0.5, 2, block_size)
        learner.learn_block(inputs, y, w, n_classes)
        logits = compute_reference_logits(learner, weights, inputs, n_classes)
        (torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="none") @ torch.tensor(w)).backward()
    assert learner.pending_row_count == 2 * block_size
    np.testing.assert_allclose(learner.gradients, weights.grad.numpy(), atol=1e-4)


def test_net_learns_product_of_features():
    rng = np.random.default_rng(0)
    learner = train_net(rng, 2, step_count=24)
    inputs, y = generate_rows(rng, 1000, 2)
    assert np.mean(compute_scores(learner, inputs, 2)[0].argmax(1) == y) > 0.9


def compute_soap_directions(gradients):
    """Yield one block's direction at each step. As in the paper, the first moment is not stored rotated."""
    left_covariance, right_covariance, left, right, first_moment, second_moment = np.zeros((6, *gradients[0].shape))
    next_basis_step = 1
    for step, gradient in enumerate(gradients, 1):
        if step == next_basis_step or step % soap.COVARIANCE_INTERVAL_STEPS == 0:
            left_covariance = soap.COVARIANCE_DECAY * left_covariance + gradient @ gradient.T
            right_covariance = soap.COVARIANCE_DECAY * right_covariance + gradient.T @ gradient
        if step == next_basis_step:
            new_left, new_right = np.linalg.eigh([left_covariance, right_covariance]).eigenvectors
            second_moment = (new_left.T @ left) ** 2 @ second_moment @ (right.T @ new_right) ** 2
            left, right = new_left, new_right
            next_basis_step += min(step, soap.MAX_BASIS_INTERVAL_STEPS)
        first_moment += (1 - soap.FIRST_MOMENT_DECAY) * (gradient - first_moment)
        second_moment += (1 - soap.SECOND_MOMENT_DECAY) * ((left.T @ gradient @ right) ** 2 - second_moment)
        numerator = left.T @ first_moment @ right / (1 - soap.FIRST_MOMENT_DECAY**step)
        denominator = np.sqrt(second_moment / (1 - soap.SECOND_MOMENT_DECAY**step)) + soap.EPSILON
        yield left @ (numerator / denominator) @ right.T


def test_optimizer_matches_soap_and_skips_blocks_without_gradient():
    # The first rotated gradient is diagonal. At this scale its rounding errors are far below EPSILON, so that Adam
    # does not amplify them.
    shape = 3 * soap.MAX_BASIS_INTERVAL_STEPS + 2, 2, soap.BLOCK_SIZE, soap.BLOCK_SIZE
    gradients = np.random.default_rng(0).normal(0, 5 * soap.EPSILON, shape).astype(np.float32)
    is_active = np.ones(shape[:2], bool)
    is_active[:, 1] = np.arange(len(gradients)) % 16 == 3
    gradients[~is_active] = 0
    optimizer = soap.SoapOptimizer()
    optimizer.resize_blocks(2)
    directions = gradients.copy()
    for direction in directions:
        optimizer.convert_to_directions(direction.reshape(-1, soap.BLOCK_SIZE))
    assert not directions[~is_active].any()
    for block, steps in enumerate(is_active.T):
        with limit_blas_threads():
            expected = np.array(list(compute_soap_directions(gradients[steps, block].astype(float))))
        errors = np.linalg.matrix_norm(directions[steps, block] - expected) / np.linalg.matrix_norm(expected)
        assert errors.max() < 0.005
