"""Single instructions that numba has no spelling for. None checks its bounds.

numba's cache misses an edit here, so delete the `__pycache__` folders after one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def address(context: Any, builder: Any, kind: Any, arguments: Any, pointee: Any) -> Any:
    """`arguments` begin with an array or a pointer of that `kind`, and a count of elements from its first."""
    start, position = arguments[:2]
    if isinstance(kind, types.Array):
        start = context.make_array(kind)(context, builder, start).data
    return builder.bitcast(builder.gep(start, [position]), pointee.as_pointer())


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def repeated(builder: Any, value: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(ir.IntType(32), lanes)([0] * lanes))


@intrinsic
def eight_bytes(typing_context: Any, data: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(address(context, builder, data, arguments, ir.IntType(64)), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic
def set_eight_bytes(typing_context: Any, data: Any, position: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], address(context, builder, data, arguments, ir.IntType(64)), align=1)

    return types.none(data, types.int64, types.uint64), generate


@intrinsic
def movemask(typing_context: Any, data: Any, position: Any, byte: Any) -> Any:
    """A bit for each of 64 bytes that equals `byte`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = address(context, builder, data, arguments, ir.VectorType(ir.IntType(8), 64))
        equal = builder.icmp_unsigned("==", builder.load(place, align=1), repeated(builder, arguments[2], 64))
        return builder.bitcast(equal, ir.IntType(64))

    return types.uint64(data, types.int64, types.uint8), generate


@intrinsic
def lowest_bit(typing_context: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, given: builder.cttz(
        *given, ir.IntType(1)(0)
    )


@intrinsic
def count_bits(typing_context: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, given: builder.ctpop(*given)


@intrinsic
def prefetch(typing_context: Any, data: Any, position: Any) -> Any:
    """Asks for an element's cache line. Any position is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place, number = address(context, builder, data, arguments, ir.IntType(8)), ir.IntType(32)
        to_read, to_keep, is_data = number(0), number(3), number(1)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), place, to_read, to_keep, is_data)

    return types.none(data, types.int64), generate


@intrinsic
def shifted(typing_context: Any, data: Any, position: Any) -> Any:
    """A pointer to that element."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return address(context, builder, data, arguments, context.get_data_type(data.dtype))

    return types.CPointer(data.dtype)(data, types.int64), generate


@intrinsic(prefer_literal=True)
def on_stack(typing_context: Any, count: Any, kind: Any) -> Any:
    """A pointer to a constant `count` of elements, which begin a cache line and last until the return."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        space = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), count.literal_value)
        space.align = 64
        return space

    return types.CPointer(kind.dtype)(count, kind), generate
