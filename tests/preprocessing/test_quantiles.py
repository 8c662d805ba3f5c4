"""Compare `QuantileTransformer` with empirical ranks."""

import numpy as np
from scipy.stats import ecdf, norm

from liquid_stream.preprocessing.quantiles import BIN_RANGE, MAX_REFIT_INTERVAL_ROWS, WINDOW_ROWS, QuantileTransformer
from liquid_stream.schema.block import NUMBER_ROLE, TOKEN_ROLE, Block

FEATURE_ROLES = np.array([NUMBER_ROLE] * 4 + [TOKEN_ROLE], np.int8)
BLOCK_SIZE = 256


def create_transformer(max_columns):
    transformer = QuantileTransformer()
    transformer.max_columns = max_columns
    return transformer


def create_block(feature_indices, values):
    return Block(np.array(feature_indices), np.array(values, np.float32, order="C"))


def update_in_blocks(transformer, feature_indices, values):
    for start in range(0, values.shape[1], BLOCK_SIZE):
        block = create_block(feature_indices, values[:, start : start + BLOCK_SIZE])
        transformer.update_histograms(block, FEATURE_ROLES)


def test_ranks_match_empirical_distribution_function():
    rng = np.random.default_rng(0)
    row_count = 4 * MAX_REFIT_INTERVAL_ROWS
    bimodal_values = rng.normal(rng.choice([-1, 1], row_count), 0.2)
    values = np.array([rng.normal(0, 0.6, row_count), rng.beta(2, 8, row_count) * 3 - 1, bimodal_values])
    transformer = create_transformer(3)
    update_in_blocks(transformer, [0, 2, -1], values)  # index -1 is a contrast
    expected = [ecdf(feature_values).cdf.evaluate(feature_values) for feature_values in values]
    np.testing.assert_allclose(transformer.transform_block(create_block([0, 2, -1], values)), expected, atol=0.005)


def test_values_beyond_bin_range_have_extreme_ranks():
    transformer = create_transformer(1)
    update_in_blocks(transformer, [0], np.random.default_rng(0).normal(size=(1, 1000)))
    ranks = transformer.transform_block(create_block([0], [[-1e30, -BIN_RANGE, BIN_RANGE, 1e30]]))
    np.testing.assert_allclose(ranks, [[0, 0, 1, 1]], atol=1e-3)


def test_absent_feature_has_rank_of_zero_and_token_has_no_column():
    transformer = create_transformer(3)
    update_in_blocks(transformer, [0, 1, 4], np.random.default_rng(0).normal(0.5, 1, (3, 1000)))
    assert transformer.columns["feature"].tolist() == [0, 1]
    expected = transformer.transform_block(create_block([0, 1], [[0], [0.7]]))
    np.testing.assert_array_equal(transformer.transform_block(create_block([1], [[0.7]])), expected)


def test_ranks_follow_shifted_distribution_with_time_constant_of_window_rows():
    rng = np.random.default_rng(0)
    transformer = create_transformer(1)
    update_in_blocks(transformer, [0], rng.normal(-1, 0.3, (1, WINDOW_ROWS)))
    points = np.linspace(-2, 2, 41)
    for window_count in 1, 2, 3:
        update_in_blocks(transformer, [0], rng.normal(1, 0.3, (1, WINDOW_ROWS)))
        old_fraction = np.exp(-window_count) * (1 - np.exp(-1)) / (1 - np.exp(-window_count - 1))
        expected = old_fraction * norm.cdf(points, -1, 0.3) + (1 - old_fraction) * norm.cdf(points, 1, 0.3)
        np.testing.assert_allclose(transformer.transform_block(create_block([0], [points]))[0], expected, atol=0.02)


def test_column_is_reused_after_feature_is_absent_for_window_rows():
    rng = np.random.default_rng(0)
    transformer = create_transformer(2)
    update_in_blocks(transformer, [0, 1], rng.normal(-1, 0.3, (2, 1000)))
    update_in_blocks(transformer, [1, 2], rng.normal(1, 0.3, (2, WINDOW_ROWS - 2 * BLOCK_SIZE)))
    assert transformer.columns["feature"].tolist() == [0, 1]
    values = rng.normal(1, 0.3, (2, 3 * MAX_REFIT_INTERVAL_ROWS))
    update_in_blocks(transformer, [1, 2], values)
    assert transformer.columns["feature"].tolist() == [2, 1]
    ranks = transformer.transform_block(create_block([1, 2], values))
    np.testing.assert_allclose(ranks[0], ecdf(values[1]).cdf.evaluate(values[1]), atol=0.02)
