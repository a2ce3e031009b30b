"""A SIMD vector of sixteen floats (one cache line) for numba kernels, with its operations.

LLVM maps the vector to whatever registers the processor has. A position counts elements from the start of an
array or from a pointer, and is not checked. numba's cache does not notice an edit to this file, so delete the
`__pycache__` folders after one.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ctrforge.jit.intrinsics import call_llvm, emit_address, emit_splat
from ctrforge.jit.target import HAS_AVX512

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class _VectorType(types.Type):
    """The numba type of a vector of sixteen float32."""

    def __init__(self) -> None:
        super().__init__("ctrforge_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """The numba data model that represents `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_VECTOR = _VectorType()


def _define_operator(operation: Any, instruction: str) -> None:
    """Makes a Python operator work on two vectors, as the named LLVM instruction."""
    type_callable(operation)(lambda context: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _VECTOR, _VECTOR)(
        lambda _, builder, __, arguments: getattr(builder, instruction)(*arguments)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    """Emits a mask that is true in the first `count` lanes."""
    fewer = builder.icmp_signed("<", count, _INT64(LANES))
    limit = emit_splat(builder, builder.trunc(builder.select(fewer, count, _INT64(LANES)), _INT32), LANES)
    return builder.icmp_signed("<", limit.type(list(range(LANES))), limit)


def _emit_is_unmasked(builder: Any, count: Any) -> Any:
    """Emits the test of whether `count` values are accessed without a mask, which AVX-512 never needs."""
    return cgutils.false_bit if HAS_AVX512 else builder.icmp_signed(">=", count, _INT64(LANES))


def emit_load(builder: Any, pointer: Any, count: Any) -> Any:
    """Emits a load of at most `count` floats into a vector, whose other lanes are zero."""
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(_emit_is_unmasked(builder, count)) as (unmasked, masked):
        with unmasked:
            builder.store(builder.load(pointer, align=4), result)
        with masked:
            arguments = pointer, _INT32(4), _emit_lane_mask(builder, count), FLOATS(None)
            builder.store(call_llvm(builder, "masked.load.v16f32.p0", FLOATS, *arguments), result)
    return builder.load(result)


def emit_store(builder: Any, pointer: Any, vector: Any, count: Any) -> None:
    """Emits a store of at most the first `count` lanes of a vector."""
    with builder.if_else(_emit_is_unmasked(builder, count)) as (unmasked, masked):
        with unmasked:
            builder.store(vector, pointer, align=4)
        with masked:
            arguments = vector, pointer, _INT32(4), _emit_lane_mask(builder, count)
            call_llvm(builder, "masked.store.v16f32.p0", ir.VoidType(), *arguments)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emits `a * b + c` for three vectors, fused where the processor can do so."""
    return call_llvm(builder, "fmuladd.v16f32", FLOATS, a, b, c)


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """Returns a vector that has `value` in every lane."""
    return _VECTOR(types.float32), lambda _, builder, __, arguments: emit_splat(builder, arguments[0], LANES)


@intrinsic
def load(typing_context: Any, values: Any, position: Any, count: Any) -> Any:
    """Loads a vector from `values[position]`. At most `count` values are read; the other lanes are zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_load(builder, emit_address(context, builder, values, arguments, FLOATS), arguments[2])

    return _VECTOR(values, types.int64, types.int64), generate


@intrinsic
def store(typing_context: Any, values: Any, position: Any, vector: Any, count: Any) -> Any:
    """Stores a vector at `values[position]`. At most `count` values are written."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_store(builder, emit_address(context, builder, values, arguments, FLOATS), *arguments[2:])

    return types.none(values, types.int64, _VECTOR, types.int64), generate


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns `a * b + c` for three vectors, fused where the processor can do so."""
    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), lambda _, builder, __, arguments: emit_fma(builder, *arguments)


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    """Returns the square root of each lane."""
    return _VECTOR(_VECTOR), lambda _, builder, __, arguments: call_llvm(
        builder, "sqrt.v16f32", FLOATS, *arguments
    )


@intrinsic
def absolute(typing_context: Any, vector: Any) -> Any:
    """Returns the absolute value of each lane."""
    return _VECTOR(_VECTOR), lambda _, builder, __, arguments: call_llvm(
        builder, "fabs.v16f32", FLOATS, *arguments
    )


@intrinsic
def where_positive(typing_context: Any, test: Any, vector: Any) -> Any:
    """Returns `vector` with zeros in the lanes where `test` is 0 or less. A NaN in `test` keeps the lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(
            builder.fcmp_ordered("<=", arguments[0], FLOATS(None)), FLOATS(None), arguments[1]
        )

    return _VECTOR(_VECTOR, _VECTOR), generate


@intrinsic
def nonzero_mask(typing_context: Any, vector: Any) -> Any:
    """Returns an integer with one bit for each lane, which is set if the lane is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.fcmp_unordered("!=", arguments[0], FLOATS(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _INT64)

    return types.uint64(_VECTOR), generate


@intrinsic
def transpose_8x8(typing_context: Any, source: Any, stride: Any, target: Any, target_stride: Any) -> Any:
    """Transposes the 8 x 8 floats at the pointer `source` into those at the pointer `target`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        eight_floats = ir.VectorType(ir.FloatType(), 8)
        shuffle_indices = ir.VectorType(_INT32, 8)

        def row(start: Any, row_stride: Any, number: int) -> Any:
            return builder.bitcast(
                builder.gep(start, [builder.mul(row_stride, _INT64(number))]), eight_floats.as_pointer()
            )

        rows = [builder.load(row(arguments[0], arguments[1], n), align=4) for n in range(8)]
        # Each round swaps one bit of a row's number with the same bit of a column's.
        for bit in (1, 2, 4):
            low = [j ^ bit | 8 if j & bit else j for j in range(8)]
            rows = [
                builder.shuffle_vector(
                    rows[n & ~bit], rows[n | bit], shuffle_indices([j | n & bit for j in low])
                )
                for n in range(8)
            ]
        for n, values in enumerate(rows):
            builder.store(values, row(arguments[2], arguments[3], n), align=4)

    return types.none(source, types.int64, target, types.int64), generate


@intrinsic
def move(
    typing_context: Any, source: Any, source_start: Any, target: Any, target_start: Any, length: Any, add: Any
) -> Any:
    """Copies `length` consecutive floats from `source` to `target`, or with `add` adds them to it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        float32 = ir.FloatType()
        pointers = (
            emit_address(context, builder, source, arguments, float32),
            emit_address(context, builder, target, arguments[2:], float32),
        )

        def emit_move(offset: Any, value_type: Any, adds: bool) -> None:
            read_at, write_at = (
                builder.bitcast(builder.gep(pointer, [offset]), value_type.as_pointer())
                for pointer in pointers
            )
            value = builder.load(read_at, align=4)
            builder.store(
                builder.fadd(builder.load(write_at, align=4), value) if adds else value, write_at, align=4
            )

        count, should_add = arguments[4:]
        vectors_end = builder.and_(count, _INT64(-LANES))
        with builder.if_else(should_add) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    vectors = cgutils.for_range_slice(builder, _INT64(0), vectors_end, _INT64(LANES))
                    with vectors as (offset, _):
                        emit_move(offset, FLOATS, adds)
                    # The tail is unrolled: LLVM would wrap a loop in checks that cost more than the copy.
                    for lanes in (8, 4, 2, 1):
                        has_bit = builder.trunc(builder.udiv(count, _INT64(lanes)), ir.IntType(1))
                        with builder.if_then(has_bit):
                            offset = builder.and_(count, _INT64(-2 * lanes))
                            emit_move(offset, ir.VectorType(float32, lanes), adds)

    return types.none(source, types.int64, target, types.int64, types.int64, types.boolean), generate
