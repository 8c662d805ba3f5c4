"""The building blocks of kernels: `JitStruct`, SIMD vectors and the Cholesky factorisation."""

import copy
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_stream.delegation.territories.posterior import CANDIDATE_COUNT, _select_nearest_components
from liquid_stream.explanations import FeatureProfile
from liquid_stream.numerics import linalg
from liquid_stream.schema.block import Block


def create_block(n_features):
    return Block(np.arange(n_features), np.full((n_features, 2), 4.0))


def test_callback_resizes_struct_and_copies_are_independent():
    profile = FeatureProfile()
    assert profile.add_block(create_block(3)) == profile.row_count == 2
    duplicates = [copy.deepcopy(profile), pickle.loads(pickle.dumps(profile))]
    profile.add_block(create_block(3))
    for duplicate in duplicates:
        duplicate.add_block(create_block(4))
        assert duplicate.moments["sum"].tolist() == [8, 8, 8, 4]
    assert profile.moments["sum"].tolist() == [8, 8, 8]


def test_replaced_array_is_released_at_the_next_kernel_call():
    profile = FeatureProfile()
    profile.add_block(create_block(1))
    replaced_array = weakref.ref(profile.moments)
    profile.add_block(create_block(2))
    assert replaced_array() is not None
    profile.add_block(create_block(2))
    assert replaced_array() is None


def test_callback_exception_propagates_through_kernel(monkeypatch):
    profile = FeatureProfile()
    monkeypatch.setattr(profile, "_resize_features", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        profile.add_block(create_block(1))


def test_assigning_array_with_wrong_ndim_raises():
    profile = FeatureProfile()
    with pytest.raises(ValueError, match="moments must have 1 dimensions"):
        profile.moments = np.zeros((2, 2), profile.moments.dtype)


@given(st.integers(0, 200), st.floats(0, 1), st.integers(0, 9))
def test_nearest_components_are_selected_without_suppressed_ones(component_count, suppressed_fraction, seed):
    rng = np.random.default_rng(seed)
    is_suppressed = rng.random(component_count) < suppressed_fraction
    distances = np.where(is_suppressed, np.inf, rng.normal(size=component_count)).astype(np.float32)
    selected_indices = np.empty(CANDIDATE_COUNT + 4, np.int64)
    selected_count = _select_nearest_components(distances, selected_indices)
    finite_count = np.isfinite(distances).sum()
    assert min(finite_count, CANDIDATE_COUNT - 2) <= selected_count <= finite_count
    assert selected_indices[:selected_count].tolist() == sorted(distances.argsort()[:selected_count])


@given(st.integers(1, 100), st.integers(1, 150), st.integers(1, 6))
def test_cholesky_solve_matches_numpy_including_singular_scatter(size, row_count, vector_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, size), np.float32)
    vectors = rng.standard_normal((vector_count, size), np.float32)
    scatter = X.T @ X
    ridge = 0.005
    expected = np.linalg.solve(scatter.astype(float) / row_count + ridge * np.eye(size), vectors.T).T
    matrix = np.tril(scatter)
    diagonal = np.empty(size, np.float32)
    linalg.factor_cholesky(matrix, 1 / row_count, ridge, diagonal)
    linalg.solve_cholesky(vectors, matrix, diagonal)
    np.testing.assert_allclose(vectors, expected, atol=0.01 * np.abs(expected).max())
    np.testing.assert_array_equal(np.tril(matrix), np.tril(scatter))
