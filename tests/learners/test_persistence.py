"""Compare `RecentLabels` with exponentially weighted means in pandas."""

import numpy as np
import pandas as pd
import pytest

from liquid_stream.learners import persistence
from tests.learners.blocks import compute_scores, create_inputs, learn_rows


@pytest.mark.parametrize("block_size", [1, 7])
def test_scores_match_exponentially_weighted_label_frequencies(block_size):
    y = np.random.default_rng(0).integers(3, size=12).repeat(25)
    learner = learn_rows(persistence.RecentLabels(), create_inputs(np.zeros((300, 1))), y, 4, block_size=block_size)
    indicators = pd.DataFrame(np.eye(4)[y])
    frequencies = [indicators.ewm(alpha=1 / window).mean().iloc[-1] for window in persistence.WINDOW_ROWS]
    expected = np.log1p(np.array(frequencies) / persistence.FREQUENCY_OFFSET)
    np.testing.assert_allclose(compute_scores(learner, create_inputs(np.zeros((1, 1))), 4)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize(("block_size", "run_length"), [(1, 1), (128, 1), (128, 4)])
def test_scores_are_zero_if_the_latest_label_does_not_predict_the_next_block(block_size, run_length):
    y = (np.random.default_rng(0).random(4000 // run_length) < 0.05).astype(int).repeat(run_length)
    y[-1] = 1
    learner = learn_rows(persistence.RecentLabels(), create_inputs(np.zeros((4000, 1))), y, 2, block_size=block_size)
    assert not compute_scores(learner, create_inputs(np.zeros((1, 1))), 2).any()
