"""The SIMD matrix products."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_stream._jit.gemm import add_gram, add_product, multiply_matrices

GUARD_SIZE = 32
"""The number of elements before and after an output that must not change."""


@given(st.integers(0, 9), st.sampled_from([0, 1, 5, 128, 129, 300]), st.integers(0, 150), st.booleans())
def test_add_product_matches_numpy_and_writes_only_its_output(row_count, depth, column_count, is_transposed):
    rng = np.random.default_rng(0)
    if is_transposed:
        a = rng.standard_normal((depth, row_count), np.float32).T
    else:
        a = rng.standard_normal((row_count, depth), np.float32)
    b = rng.standard_normal((depth, column_count), np.float32)
    buffer = np.ones(row_count * column_count + 2 * GUARD_SIZE, np.float32)
    c = buffer[GUARD_SIZE:-GUARD_SIZE].reshape(row_count, column_count)
    add_product(c, a, b)
    np.testing.assert_allclose(c, 1 + a.astype(float) @ b, atol=1e-4)
    assert (buffer[:GUARD_SIZE] == 1).all()
    assert (buffer[-GUARD_SIZE:] == 1).all()


def test_single_row_product_is_bit_identical_to_batch_product():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((11, 300), np.float32)
    b = rng.standard_normal((300, 70), np.float32)
    row_products = [multiply_matrices(a[i : i + 1], b) for i in range(len(a))]
    np.testing.assert_array_equal(multiply_matrices(a, b), np.concatenate(row_products))


def test_mismatched_shapes_raise():
    with pytest.raises(ValueError, match="shapes"):
        multiply_matrices(np.zeros((2, 3), np.float32), np.zeros((4, 2), np.float32))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        pytest.param(np.ones((3, 3), np.float64), np.ones((3, 3), np.float32), id="float64 a"),
        pytest.param(np.ones((3, 3), np.float32), np.ones((3, 3), np.float64), id="float64 b"),
        pytest.param(np.ones((3, 3), np.float32), np.ones((3, 3), np.float32).T, id="transposed b"),
    ],
)
def test_unsupported_dtype_or_layout_raises(a, b):
    with pytest.raises((TypeError, ValueError), match=r"float32|transposed"):
        multiply_matrices(a, b)


@given(st.integers(0, 20), st.integers(0, 150))
def test_add_gram_updates_only_the_lower_triangle(row_count, column_count):
    X = np.random.default_rng(0).standard_normal((row_count, column_count), np.float32)
    gram = np.ones((column_count, column_count), np.float32)
    add_gram(gram, X)
    np.testing.assert_allclose(gram, 1 + np.tril(X.T @ X), atol=1e-4)


def test_product_matches_numpy_on_generic_cpu(tmp_path):
    code = """
import numpy as np
from liquid_stream._jit import dispatcher
from liquid_stream._jit.gemm import multiply_matrices

dispatcher.compile_missing_kernels = lambda: None  # compile only the kernels that are called
rng = np.random.default_rng(0)
a = rng.random((7, 140), np.float32)
b = rng.random((140, 61), np.float32)
print(np.allclose(multiply_matrices(a, b), a @ b))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr
