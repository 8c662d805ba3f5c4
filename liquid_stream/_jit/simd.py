"""Explicit SIMD vectors, for loops that are too short for the compiler to vectorise, such as those over classes.

A vector has `SIMD_WIDTH` float32 lanes. In a kernel it supports `abs`, and `+`, `-`, `*`, `/` and `min` with another
vector or a scalar.

Arrays must be float32 and C-contiguous, and are indexed as if they were flat. Loads and stores are masked: only the
first `count` lanes access memory, and the others load as zero. With NUMBA_BOUNDSCHECK=1, `load_vector` and
`store_vector` raise IndexError if one of the first `count` lanes is outside the array.

The parameters of an `@intrinsic` function are the numba types of the arguments that a kernel passes.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .dispatcher import Array, inline_kernel
from .targets import CPU_LEVEL

SIMD_WIDTH = 16 if CPU_LEVEL == "x86-64-v4" else 8
LLVM_VECTOR_TYPE = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
_INT32 = ir.IntType(32)
_ALIGNMENT = _INT32(4)
_FASTMATH_FLAGS = ("contract",)


class _SimdVectorType(types.Type):
    """The numba type of a vector."""


_SIMD_VECTOR = _SimdVectorType("simd_vector")


@register_model(_SimdVectorType)
def _create_vector_model(manager: Any, vector_type: _SimdVectorType) -> Any:
    return models.PrimitiveModel(manager, vector_type, LLVM_VECTOR_TYPE)


def emit_intrinsic_call(builder: Any, name: str, return_type: Any, *arguments: Any, **call_options: Any) -> Any:
    """Emit a call to the LLVM intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, arguments, **call_options)


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    vector = builder.insert_element(ir.VectorType(scalar.type, SIMD_WIDTH)(None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, SIMD_WIDTH)(None))


def _emit_mask(builder: Any, count: Any) -> Any:
    """Emit a mask that is true in the first `count` lanes."""
    counts = emit_broadcast(builder, builder.trunc(count, _INT32))
    lane_indices = counts.type(list(range(SIMD_WIDTH)))
    return builder.icmp_signed("<", lane_indices, counts)


def emit_masked_load(builder: Any, pointer: Any, count: Any) -> Any:
    mask = _emit_mask(builder, count)
    zeros = LLVM_VECTOR_TYPE(None)
    name = f"masked.load.v{SIMD_WIDTH}f32.p0"
    return emit_intrinsic_call(builder, name, LLVM_VECTOR_TYPE, pointer, _ALIGNMENT, mask, zeros)


def emit_masked_store(builder: Any, pointer: Any, count: Any, vector: Any) -> None:
    mask = _emit_mask(builder, count)
    emit_intrinsic_call(builder, f"masked.store.v{SIMD_WIDTH}f32.p0", ir.VoidType(), vector, pointer, _ALIGNMENT, mask)


def _emit_vector_cast(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    """Return a vector unchanged, or cast a scalar to float32 and broadcast it."""
    if value_type == _SIMD_VECTOR:
        return value
    return emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))


def _emit_bounds_check(context: Any, builder: Any, size: Any, start: Any, count: Any) -> None:
    """Raise IndexError unless the `min(count, SIMD_WIDTH)` elements from `start` lie within `size` elements."""
    lane_count = builder.select(builder.icmp_signed("<", count, count.type(SIMD_WIDTH)), count, count.type(SIMD_WIDTH))
    is_negative = builder.icmp_signed("<", start, start.type(0))
    is_past_end = builder.icmp_signed(">", start, builder.sub(size, lane_count))
    is_accessed = builder.icmp_signed(">", count, count.type(0))
    with cgutils.if_unlikely(builder, builder.and_(is_accessed, builder.or_(is_negative, is_past_end))):
        context.call_conv.return_user_exc(builder, IndexError, ("vector access is out of bounds",))


def _emit_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, start: Any, count: Any) -> Any:
    """Emit a pointer to the vector at the flat index `start`, for an access to `count` lanes."""
    if array_type.dtype != types.float32 or array_type.layout != "C":
        raise TypeError(f"a vector access requires a C-contiguous float32 array, not {array_type}")
    array_struct = context.make_array(array_type)(context, builder, array)
    if config.BOUNDSCHECK:
        _emit_bounds_check(context, builder, array_struct.nitems, start, count)
    return builder.bitcast(builder.gep(array_struct.data, [start]), LLVM_VECTOR_TYPE.as_pointer())


@intrinsic
def load_vector(_: Any, array_type: Any, start_type: Any, count_type: Any) -> Any:
    """`load_vector(array, start, count)`: load up to `count` elements from the flat index `start`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, start, count = arguments
        pointer = _emit_vector_pointer(context, builder, array_type, array, start, count)
        return emit_masked_load(builder, pointer, count)

    return _SIMD_VECTOR(array_type, types.int64, types.int64), generate_code


@intrinsic
def store_vector(_: Any, array_type: Any, start_type: Any, count_type: Any, vector_type: Any) -> Any:
    """`store_vector(array, start, count, vector)`: store up to `count` lanes from the flat index `start`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, start, count, vector = arguments
        pointer = _emit_vector_pointer(context, builder, array_type, array, start, count)
        emit_masked_store(builder, pointer, count, vector)

    return types.none(array_type, types.int64, types.int64, _SIMD_VECTOR), generate_code


@intrinsic
def broadcast_scalar(_: Any, scalar_type: Any) -> Any:
    """`broadcast_scalar(scalar)`: return a vector with `scalar` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_vector_cast(context, builder, arguments[0], scalar_type)

    return _SIMD_VECTOR(scalar_type), generate_code


@intrinsic
def reduce_sum(_: Any, vector_type: Any) -> Any:
    """`reduce_sum(vector)`: return the sum of all lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = ir.FloatType()(0)
        name = f"vector.reduce.fadd.v{SIMD_WIDTH}f32"
        return emit_intrinsic_call(builder, name, zero.type, zero, *arguments, fastmath=("reassoc", "nsz"))

    return types.float32(_SIMD_VECTOR), generate_code


@intrinsic
def reduce_min(_: Any, vector_type: Any) -> Any:
    """`reduce_min(vector)`: return the minimum of all lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_intrinsic_call(builder, f"vector.reduce.fmin.v{SIMD_WIDTH}f32", ir.FloatType(), *arguments)

    return types.float32(_SIMD_VECTOR), generate_code


@intrinsic
def sqrt_vector(_: Any, vector_type: Any) -> Any:
    """`sqrt_vector(vector)`: return the exact square root of each lane.

    In an auto-vectorised loop, the compiler would approximate it in the vector body but not in the remainder.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_intrinsic_call(builder, f"sqrt.v{SIMD_WIDTH}f32", LLVM_VECTOR_TYPE, *arguments)

    return _SIMD_VECTOR(_SIMD_VECTOR), generate_code


@intrinsic
def compare_less_equal(_: Any, vector_type: Any, bound_type: Any, count_type: Any) -> Any:
    """`compare_less_equal(vector, bound, count)`: return a bit mask of the first `count` lanes that are `<= bound`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, bound, count = arguments
        is_less_equal = builder.fcmp_ordered("<=", vector, _emit_vector_cast(context, builder, bound, bound_type))
        bits = builder.bitcast(builder.and_(is_less_equal, _emit_mask(builder, count)), ir.IntType(SIMD_WIDTH))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_SIMD_VECTOR, bound_type, types.int64), generate_code


@intrinsic
def mask_with_infinity(_: Any, vector_type: Any, bits_type: Any) -> Any:
    """`mask_with_infinity(vector, bits)`: return `vector` with infinity in the lanes whose bit is not set."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, bits = arguments
        mask = builder.bitcast(builder.trunc(bits, ir.IntType(SIMD_WIDTH)), ir.VectorType(ir.IntType(1), SIMD_WIDTH))
        return builder.select(mask, vector, LLVM_VECTOR_TYPE([np.inf] * SIMD_WIDTH))

    return _SIMD_VECTOR(_SIMD_VECTOR, types.int64), generate_code


@intrinsic
def count_set_bits(_: Any, bits_type: Any) -> Any:
    """`count_set_bits(bits)`: return the population count of a 64-bit integer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(*arguments)

    return types.int64(types.int64), generate_code


def _register_binary_operator(operation: Any, emit_operation: Callable[[Any, Any, Any], Any]) -> None:
    """Define `operation` on two vectors, or a vector and a scalar, as `emit_operation(builder, left, right)`."""

    def infer_result_type(left: Any, right: Any) -> Any:
        return _SIMD_VECTOR if _SIMD_VECTOR in (left, right) else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left = _emit_vector_cast(context, builder, arguments[0], signature.args[0])
        right = _emit_vector_cast(context, builder, arguments[1], signature.args[1])
        return emit_operation(builder, left, right)

    type_callable(operation)(lambda _: infer_result_type)
    lower_builtin(operation, _SimdVectorType, _SimdVectorType)(generate_code)
    lower_builtin(operation, _SimdVectorType, types.Number)(generate_code)
    lower_builtin(operation, types.Number, _SimdVectorType)(generate_code)


def _emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", right, left), right, left)


_register_binary_operator(operator.add, lambda builder, *operands: builder.fadd(*operands, flags=_FASTMATH_FLAGS))
_register_binary_operator(operator.iadd, lambda builder, *operands: builder.fadd(*operands, flags=_FASTMATH_FLAGS))
_register_binary_operator(operator.sub, lambda builder, *operands: builder.fsub(*operands, flags=_FASTMATH_FLAGS))
_register_binary_operator(operator.mul, lambda builder, *operands: builder.fmul(*operands, flags=_FASTMATH_FLAGS))
_register_binary_operator(operator.truediv, lambda builder, *operands: builder.fdiv(*operands, flags=_FASTMATH_FLAGS))
_register_binary_operator(min, _emit_minimum)


@type_callable(abs)
def _type_abs(_: Any) -> Any:
    return lambda operand_type: _SIMD_VECTOR if operand_type == _SIMD_VECTOR else None


@lower_builtin(abs, _SimdVectorType)
def _lower_abs(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return emit_intrinsic_call(builder, f"fabs.v{SIMD_WIDTH}f32", LLVM_VECTOR_TYPE, *arguments)


@inline_kernel
def dot(first: Array, second: Array) -> Any:
    """Return `first @ second[: len(first)]` as a float32. Both arrays are one-dimensional."""
    length = len(first)
    even_sums = broadcast_scalar(0)
    odd_sums = broadcast_scalar(0)
    unrolled_length = length & -2 * SIMD_WIDTH  # rounded down to a multiple of two vectors
    for i in range(0, unrolled_length, 2 * SIMD_WIDTH):
        even_sums += load_vector(first, i, SIMD_WIDTH) * load_vector(second, i, SIMD_WIDTH)
        odd_sums += load_vector(first, i + SIMD_WIDTH, SIMD_WIDTH) * load_vector(second, i + SIMD_WIDTH, SIMD_WIDTH)
    for i in range(unrolled_length, length, SIMD_WIDTH):
        even_sums += load_vector(first, i, length - i) * load_vector(second, i, length - i)
    return reduce_sum(even_sums + odd_sums)


@inline_kernel
def add_scaled(target: Array, factor: float | np.float32, source: Array) -> None:
    """Compute `target += factor * source[: len(target)]` in float32. Both arrays are one-dimensional."""
    length = len(target)
    for i in range(0, length, SIMD_WIDTH):
        count = length - i
        store_vector(target, i, count, load_vector(target, i, count) + factor * load_vector(source, i, count))
