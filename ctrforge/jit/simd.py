"""Sixteen floats, one cache line, as one value. LLVM spreads it over whatever registers a processor has.

Positions count from an array's first element or from a pointer, unchecked. numba's cache misses an edit here.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ctrforge.jit.intrinsics import address, call_llvm, repeated

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
# With AVX-512 a vector is one of 32 registers, and a part of it is as cheap to load or store as the whole.
FITS_A_REGISTER = "+avx512f" in (
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("ctrforge_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_VECTOR = _VectorType()


def _define(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda context: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _VECTOR, _VECTOR)(
        lambda _, builder, __, given: getattr(builder, instruction)(*given)
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _first_lanes(builder: Any, count: Any) -> Any:
    fewer = builder.icmp_signed("<", count, _INT64(LANES))
    limit = repeated(builder, builder.trunc(builder.select(fewer, count, _INT64(LANES)), _INT32), LANES)
    return builder.icmp_signed("<", limit.type(list(range(LANES))), limit)


def _is_whole(builder: Any, count: Any) -> Any:
    return cgutils.false_bit if FITS_A_REGISTER else builder.icmp_signed(">=", count, _INT64(LANES))


def emit_load(builder: Any, place: Any, count: Any) -> Any:
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(_is_whole(builder, count)) as (whole, part):
        with whole:
            builder.store(builder.load(place, align=4), result)
        with part:
            arguments = place, _INT32(4), _first_lanes(builder, count), FLOATS(None)
            builder.store(call_llvm(builder, "masked.load.v16f32.p0", FLOATS, *arguments), result)
    return builder.load(result)


def emit_store(builder: Any, place: Any, vector: Any, count: Any) -> None:
    with builder.if_else(_is_whole(builder, count)) as (whole, part):
        with whole:
            builder.store(vector, place, align=4)
        with part:
            arguments = vector, place, _INT32(4), _first_lanes(builder, count)
            call_llvm(builder, "masked.store.v16f32.p0", ir.VoidType(), *arguments)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, "fmuladd.v16f32", FLOATS, a, b, c)


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    return _VECTOR(types.float32), lambda _, builder, __, given: repeated(builder, given[0], LANES)


@intrinsic
def load(typing_context: Any, values: Any, position: Any, count: Any) -> Any:
    """Reads no more than `count` values. Zeros stand for the rest."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return emit_load(builder, address(context, builder, values, given, FLOATS), given[2])

    return _VECTOR(values, types.int64, types.int64), generate


@intrinsic
def store(typing_context: Any, values: Any, position: Any, vector: Any, count: Any) -> Any:
    """Writes no more than `count` values."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        emit_store(builder, address(context, builder, values, given, FLOATS), *given[2:])

    return types.none(values, types.int64, _VECTOR, types.int64), generate


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), lambda _, builder, __, given: emit_fma(builder, *given)


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    return _VECTOR(_VECTOR), lambda _, builder, __, given: call_llvm(builder, "sqrt.v16f32", FLOATS, *given)


@intrinsic
def absolute(typing_context: Any, vector: Any) -> Any:
    return _VECTOR(_VECTOR), lambda _, builder, __, given: call_llvm(builder, "fabs.v16f32", FLOATS, *given)


@intrinsic
def where_positive(typing_context: Any, test: Any, vector: Any) -> Any:
    """`vector`, with zeros where `test` is 0 or less. NaN passes."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", given[0], FLOATS(None)), FLOATS(None), given[1])

    return _VECTOR(_VECTOR, _VECTOR), generate


@intrinsic
def nonzeros(typing_context: Any, vector: Any) -> Any:
    """A bit for each lane."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        flags = builder.fcmp_unordered("!=", given[0], FLOATS(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _INT64)

    return types.uint64(_VECTOR), generate


@intrinsic
def transpose_eight(typing_context: Any, source: Any, stride: Any, target: Any, target_stride: Any) -> Any:
    """Eight rows of eight, between two pointers."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        half, order = ir.VectorType(ir.FloatType(), 8), ir.VectorType(_INT32, 8)

        def row(start: Any, apart: Any, number: int) -> Any:
            return builder.bitcast(
                builder.gep(start, [builder.mul(apart, _INT64(number))]), half.as_pointer()
            )

        rows = [builder.load(row(given[0], given[1], n), align=4) for n in range(8)]
        # Each round swaps one bit of a row's number with the same bit of a column's.
        for bit in (1, 2, 4):
            low = [j ^ bit | 8 if j & bit else j for j in range(8)]
            rows = [
                builder.shuffle_vector(rows[n & ~bit], rows[n | bit], order([j | n & bit for j in low]))
                for n in range(8)
            ]
        for n, values in enumerate(rows):
            builder.store(values, row(given[2], given[3], n), align=4)

    return types.none(source, types.int64, target, types.int64), generate


@intrinsic
def move(typing_context: Any, source: Any, start: Any, target: Any, place: Any, length: Any, add: Any) -> Any:
    """Copies or adds a run of values."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        number, single = ir.IntType(64), ir.FloatType()
        ends = (
            address(context, builder, source, given, single),
            address(context, builder, target, given[2:], single),
        )

        def step(offset: Any, kind: Any, adds: bool) -> None:
            here, there = (builder.bitcast(builder.gep(end, [offset]), kind.as_pointer()) for end in ends)
            value = builder.load(here, align=4)
            builder.store(
                builder.fadd(builder.load(there, align=4), value) if adds else value, there, align=4
            )

        whole = builder.and_(given[4], number(-LANES))
        with builder.if_else(given[5]) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    with cgutils.for_range_slice(builder, number(0), whole, number(LANES)) as (offset, _):
                        step(offset, FLOATS, adds)
                    # The rest has no loop, which LLVM would wrap in checks that cost more than it.
                    for lanes in (8, 4, 2, 1):
                        with builder.if_then(
                            builder.trunc(builder.udiv(given[4], number(lanes)), ir.IntType(1))
                        ):
                            step(
                                builder.and_(given[4], number(-2 * lanes)), ir.VectorType(single, lanes), adds
                            )

    return types.none(source, types.int64, target, types.int64, types.int64, types.boolean), generate
