"""Eight floats as one value, for loops too short for LLVM to vectorise. Any processor can run them.

Positions count an array's elements from its first, unchecked. numba's cache misses an edit here.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ctrforge.intrinsics import address, repeated

LANES = 8
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("ctrforge_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = _VectorType()


@intrinsic
def zeros(typing_context: Any) -> Any:
    return _VECTOR(), lambda *_: _FLOATS(None)


@intrinsic
def load(typing_context: Any, values: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(address(context, builder, values, given, _FLOATS), align=4)

    return _VECTOR(values, types.int64), generate


@intrinsic
def load_one(typing_context: Any, values: Any, position: Any) -> Any:
    """The same element in every lane."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return repeated(
            builder, builder.load(address(context, builder, values, given, ir.FloatType())), LANES
        )

    return _VECTOR(values, types.int64), generate


@intrinsic
def store(typing_context: Any, values: Any, position: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], address(context, builder, values, given, _FLOATS), align=4)

    return types.none(values, types.int64, _VECTOR), generate


@intrinsic
def times_plus(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), given
        )

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate


@intrinsic
def move(typing_context: Any, source: Any, start: Any, target: Any, place: Any, length: Any, add: Any) -> Any:
    """Copies or adds a run between two arrays."""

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
                        step(offset, _FLOATS, adds)
                    # The rest has no loop, which LLVM would wrap in checks that cost more than it.
                    for lanes in (4, 2, 1):
                        with builder.if_then(
                            builder.trunc(builder.udiv(given[4], number(lanes)), ir.IntType(1))
                        ):
                            step(
                                builder.and_(given[4], number(-2 * lanes)), ir.VectorType(single, lanes), adds
                            )

    return types.none(source, types.int64, target, types.int64, types.int64, types.boolean), generate
