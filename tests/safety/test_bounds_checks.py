"""NUMBA_BOUNDSCHECK=1 covers the vector code. scripts/test-bounds runs these tests."""

import numba
import numpy as np
import pytest

from liquid_stream._jit.gemm import check_tile_bounds
from liquid_stream._jit.simd import SIMD_WIDTH, broadcast_scalar, load_vector, reduce_sum, store_vector

pytestmark = pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")


@numba.njit
def sum_vector(array, start, count):
    return reduce_sum(load_vector(array, start, count))


@numba.njit
def fill_vector(array, start, count):
    store_vector(array, start, count, broadcast_scalar(2))


@pytest.mark.parametrize("access", [sum_vector, fill_vector])
@pytest.mark.parametrize(("start", "count"), [(-1, 1), (40, 1), (38, 3), (41 - SIMD_WIDTH, 100)])
def test_out_of_bounds_vector_access_raises(access, start, count):
    buffer = np.ones(120, np.float32)
    with pytest.raises(IndexError, match="out of bounds"):
        access(buffer[40:80], start, count)
    assert (buffer == 1).all()


@pytest.mark.parametrize(
    ("start", "count", "expected"), [(38, 2, 2), (40 - SIMD_WIDTH, 100, SIMD_WIDTH), (50, 0, 0), (50, -3, 0)]
)
def test_masked_elements_may_be_out_of_bounds(start, count, expected):
    array = np.ones(40, np.float32)
    fill_vector(array, start, count)
    assert sum_vector(array, start, count) == 2 * expected


@pytest.mark.parametrize(("offset", "row_count", "column_count"), [(-4, 1, 1), (4, 4, 6), (0, 5, 6), (0, 4, 7)])
def test_out_of_bounds_matrix_tile_raises(offset, row_count, column_count):
    matrix = np.zeros((4, 6), np.float32)
    check_tile_bounds(matrix, matrix.ctypes.data, 4, 6, 4)
    with pytest.raises(IndexError, match="out of bounds"):
        check_tile_bounds(matrix, matrix.ctypes.data + offset, row_count, column_count, 4)
