"""Matrix products for kernels, as SIMD instructions that numba compiles for the host.

The matrices are small and change at every step, so BLAS would spend most of its time packing them and waking threads.
This product does not pack its operands and runs on one thread. It sums each element in an order that is independent of
the number of rows, so a row's prediction does not depend on its batch.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic

from .dispatcher import Array, Matrix, inline_kernel, kernel
from .simd import (
    LLVM_VECTOR_TYPE,
    SIMD_WIDTH,
    add_scaled,
    emit_broadcast,
    emit_intrinsic_call,
    emit_masked_load,
    emit_masked_store,
)

_FLOAT_BYTES = 4
_MAX_TILE_VECTORS = 4 if SIMD_WIDTH == 16 else 3
"""The maximum width of a tile, in vectors. A tile of four rows has to fit in the registers."""
_TILE_DEPTH = 128
"""The maximum number of rows of `b` in a tile. This many stay in the L1 cache."""
_GRAM_BLOCK_SIZE = 64
_BOUNDSCHECK = bool(config.BOUNDSCHECK)
"""A compile-time constant, so the bounds checks are compiled only with NUMBA_BOUNDSCHECK=1."""


def _create_tile_intrinsic(row_count: int, vector_count: int) -> Any:
    """Create an intrinsic that computes `c += a @ b` on a tile of `c` of `row_count` rows by `vector_count` vectors.

    Its argument is a tuple of the operands' addresses and strides in bytes, the inner dimension, and the number of
    columns that remain in `c`. Only a tile that is one vector wide is masked to those columns.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, a_row_stride, a_column_stride, b, b_row_stride, c, c_row_stride, depth, remaining_columns = (
            cgutils.unpack_tuple(builder, arguments[0])
        )
        int64 = remaining_columns.type
        lane_count = remaining_columns if vector_count == 1 else int64(SIMD_WIDTH)

        def emit_address(base_address: Any, stride: Any, index: Any) -> Any:
            return builder.add(base_address, builder.mul(stride, index))

        def emit_vector_pointer(row_address: Any, vector_index: int) -> Any:
            address = builder.add(row_address, int64(_FLOAT_BYTES * SIMD_WIDTH * vector_index))
            return builder.inttoptr(address, LLVM_VECTOR_TYPE.as_pointer())

        c_pointers = {
            (i, j): emit_vector_pointer(emit_address(c, c_row_stride, int64(i)), j)
            for i in range(row_count)
            for j in range(vector_count)
        }
        accumulators = {
            position: cgutils.alloca_once_value(builder, emit_masked_load(builder, pointer, lane_count))
            for position, pointer in c_pointers.items()
        }
        with cgutils.for_range(builder, depth) as loop:
            b_row = emit_address(b, b_row_stride, loop.index)
            b_vectors = [
                emit_masked_load(builder, emit_vector_pointer(b_row, j), lane_count) for j in range(vector_count)
            ]
            for i in range(row_count):
                a_row = emit_address(a, a_row_stride, int64(i))
                a_address = emit_address(a_row, a_column_stride, loop.index)
                a_element = builder.load(builder.inttoptr(a_address, ir.FloatType().as_pointer()))
                a_vector = emit_broadcast(builder, a_element)
                for j in range(vector_count):
                    operands = a_vector, b_vectors[j], builder.load(accumulators[i, j])
                    total = emit_intrinsic_call(builder, f"fmuladd.v{SIMD_WIDTH}f32", LLVM_VECTOR_TYPE, *operands)
                    builder.store(total, accumulators[i, j])
        for position, pointer in c_pointers.items():
            emit_masked_store(builder, pointer, lane_count, builder.load(accumulators[position]))

    return intrinsic(lambda _, tile_type: (types.void(tile_type), generate_code))


_TILE_1X1 = _create_tile_intrinsic(1, 1)
_TILE_1X2 = _create_tile_intrinsic(1, 2)
_TILE_1X3 = _create_tile_intrinsic(1, 3)
_TILE_1X4 = _create_tile_intrinsic(1, 4)
_TILE_4X1 = _create_tile_intrinsic(4, 1)
_TILE_4X2 = _create_tile_intrinsic(4, 2)
_TILE_4X3 = _create_tile_intrinsic(4, 3)
_TILE_4X4 = _create_tile_intrinsic(4, 4)


@inline_kernel
def _add_tile_product(tile: tuple[Any, ...], row_count: int, vector_count: int) -> None:
    """Call the intrinsic for a tile of 1 or 4 rows by 1 to 4 vectors."""
    if row_count == 4:
        if vector_count == 4:
            _TILE_4X4(tile)
        elif vector_count == 3:
            _TILE_4X3(tile)
        elif vector_count == 2:
            _TILE_4X2(tile)
        else:
            _TILE_4X1(tile)
    elif vector_count == 4:
        _TILE_1X4(tile)
    elif vector_count == 3:
        _TILE_1X3(tile)
    elif vector_count == 2:
        _TILE_1X2(tile)
    else:
        _TILE_1X1(tile)


@inline_kernel
def check_tile_bounds(matrix: Matrix, address: Any, row_count: int, column_count: int, column_stride: int) -> None:
    """Raise IndexError unless a tile that starts at `address` lies within the memory that `matrix` spans."""
    first_offset = address - np.int64(matrix.ctypes.data)
    last_offset = first_offset + (row_count - 1) * matrix.strides[0] + (column_count - 1) * column_stride
    row_span = (matrix.shape[0] - 1) * matrix.strides[0]
    column_span = (matrix.shape[1] - 1) * matrix.strides[1]
    min_offset = min(row_span, 0) + min(column_span, 0)
    max_offset = max(row_span, 0) + max(column_span, 0)
    if not matrix.size or min(first_offset, last_offset) < min_offset or max(first_offset, last_offset) > max_offset:
        raise IndexError("matrix tile is out of bounds")


@kernel
def add_product(c: Matrix, a: Matrix, b: Matrix) -> None:
    """Compute `c += a @ b`. Each operand may be a slice of a larger matrix, and `a` may be transposed."""
    row_count, column_count = c.shape
    has_contiguous_rows = b.strides[1] == _FLOAT_BYTES and c.strides[1] == _FLOAT_BYTES
    if c.size and b.size and column_count > 1 and not has_contiguous_rows:
        raise ValueError("in c += a @ b, only a may be transposed; the rows of b and c must be contiguous")
    if a.shape[0] != row_count or a.shape[1] != len(b) or b.shape[1] != column_count:
        raise ValueError("in c += a @ b, the shapes of c, a and b must be (m, n), (m, k) and (k, n)")
    a_row_stride, a_column_stride = a.strides
    b_row_stride = b.strides[0]
    c_row_stride = c.strides[0]
    for k in range(0, len(b), _TILE_DEPTH):
        depth = min(_TILE_DEPTH, len(b) - k)
        j = 0
        while j < column_count:
            remaining_columns = column_count - j
            vector_count = min(max(remaining_columns // SIMD_WIDTH, 1), _MAX_TILE_VECTORS)
            i = 0
            while i < row_count:
                tile_rows = 4 if i + 4 <= row_count else 1
                a_address = np.int64(a.ctypes.data) + i * a_row_stride + k * a_column_stride
                b_address = np.int64(b.ctypes.data) + k * b_row_stride + j * _FLOAT_BYTES
                c_address = np.int64(c.ctypes.data) + i * c_row_stride + j * _FLOAT_BYTES
                if _BOUNDSCHECK:
                    tile_columns = (
                        min(remaining_columns, SIMD_WIDTH) if vector_count == 1 else vector_count * SIMD_WIDTH
                    )
                    check_tile_bounds(a, a_address, tile_rows, depth, a_column_stride)
                    check_tile_bounds(b, b_address, depth, tile_columns, _FLOAT_BYTES)
                    check_tile_bounds(c, c_address, tile_rows, tile_columns, _FLOAT_BYTES)
                tile = (
                    a_address,
                    a_row_stride,
                    a_column_stride,
                    b_address,
                    b_row_stride,
                    c_address,
                    c_row_stride,
                    depth,
                    remaining_columns,
                )
                _add_tile_product(tile, tile_rows, vector_count)
                i += tile_rows
            j += vector_count * SIMD_WIDTH


@kernel
def add_gram(c: Array, b: Array) -> None:
    """Add `b.T @ b` to the lower triangle of `c`, including the diagonal. Both arrays are C-contiguous."""
    size = len(c)
    if len(b) == 1:
        for i in range(size):
            add_scaled(c[i, : i + 1], b[0, i], b[0])
    elif len(b) > 1:
        diagonal_block = np.empty((_GRAM_BLOCK_SIZE, _GRAM_BLOCK_SIZE), np.float32)
        for start in range(0, size, _GRAM_BLOCK_SIZE):
            stop = min(start + _GRAM_BLOCK_SIZE, size)
            block_size = stop - start
            block_columns = b[:, start:stop]
            diagonal_block[:] = 0
            add_product(c[start:stop, :start], block_columns.T, b[:, :start])
            add_product(diagonal_block[:block_size, :block_size], block_columns.T, block_columns)
            for i in range(start, stop):
                add_scaled(c[i, start : i + 1], 1.0, diagonal_block[i - start])


@kernel
def multiply_matrices(a: Matrix, b: Matrix) -> Array:
    """Return `a @ b`."""
    c = np.zeros((len(a), b.shape[1]), np.float32)
    add_product(c, a, b)
    return c


@kernel
def add_projection(c: Matrix, feature_indices: Array, values: Matrix, weights: Array) -> None:
    """Compute `c += values.T @ weights[feature_indices]`.

    Parameters
    ----------
    c : array of shape (n_rows, n_outputs)
    feature_indices : array of shape (n_block_features,)
        In ascending order. Features with an index of `len(weights)` or more are ignored.
    values : array of shape (n_block_features, n_rows)
    weights : array of shape (n_features, n_outputs)
    """
    known_count = len(feature_indices)
    while known_count and feature_indices[known_count - 1] >= len(weights):
        known_count -= 1
    selected_weights = weights[:known_count]
    if known_count and feature_indices[known_count - 1] >= known_count:  # the indices have gaps
        selected_weights = np.zeros((known_count, weights.shape[1]), np.float32)
        for j in range(known_count):
            add_scaled(selected_weights[j], 1.0, weights[feature_indices[j]])
    add_product(c, values[:known_count].T, selected_weights)
