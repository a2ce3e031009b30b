"""Single LLVM instructions that numba does not offer, for use inside kernels. None checks its bounds.

numba's cache does not notice an edit to this file, so delete the `__pycache__` folders after one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def emit_address(context: Any, builder: Any, data_type: Any, arguments: Any, pointee: Any) -> Any:
    """Emits the address of an element, as a pointer to `pointee`.

    `arguments` begin with an array or pointer of the numba type `data_type`, and the element's index.
    """
    start, position = arguments[:2]
    if isinstance(data_type, types.Array):
        start = context.make_array(data_type)(context, builder, start).data
    return builder.bitcast(builder.gep(start, [position]), pointee.as_pointer())


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emits a call to the intrinsic `llvm.<name>`, whose return type is `result`."""
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), arguments
    )


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emits a vector that has `value` in each of its `lanes`."""
    blank = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(ir.IntType(32), lanes)([0] * lanes))


@intrinsic
def eight_bytes(typing_context: Any, data: Any, position: Any) -> Any:
    """Loads the eight bytes at `data[position]` as a uint64. They need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(emit_address(context, builder, data, arguments, ir.IntType(64)), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic
def set_eight_bytes(typing_context: Any, data: Any, position: Any, word: Any) -> Any:
    """Stores the uint64 `word` in the eight bytes at `data[position]`. They need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], emit_address(context, builder, data, arguments, ir.IntType(64)), align=1)

    return types.none(data, types.int64, types.uint64), generate


@intrinsic
def movemask(typing_context: Any, data: Any, position: Any, byte: Any) -> Any:
    """Compares the 64 bytes at `data[position]` with `byte`, and returns a bit for each that is equal."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_address(context, builder, data, arguments, ir.VectorType(ir.IntType(8), 64))
        equal = builder.icmp_unsigned(
            "==", builder.load(pointer, align=1), emit_splat(builder, arguments[2], 64)
        )
        return builder.bitcast(equal, ir.IntType(64))

    return types.uint64(data, types.int64, types.uint8), generate


@intrinsic
def lowest_bit(typing_context: Any, bits: Any) -> Any:
    """Returns the index of the lowest set bit of a uint64, or 64 if no bit is set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(*arguments, ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic
def count_bits(typing_context: Any, bits: Any) -> Any:
    """Returns the number of set bits in a uint64."""
    return types.int64(types.uint64), lambda context, builder, _, arguments: builder.ctpop(*arguments)


def _prefetch(data: Any, locality: int) -> Any:
    """Returns the signature and the code of a prefetch. LLVM's `locality` is 3 for L1, and 2 for L2."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_address(context, builder, data, arguments, ir.IntType(8))
        int32 = ir.IntType(32)
        for_reading, data_cache = int32(0), int32(1)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, for_reading, int32(locality), data_cache)

    return types.none(data, types.int64), generate


@intrinsic
def prefetch(typing_context: Any, data: Any, position: Any) -> Any:
    """Starts loading the cache line of `data[position]`. A position out of bounds is harmless."""
    return _prefetch(data, 3)


@intrinsic
def prefetch_to_l2(typing_context: Any, data: Any, position: Any) -> Any:
    """Like `prefetch`, for a line that is needed later, and so should not yet take room in the L1 cache."""
    return _prefetch(data, 2)


@intrinsic
def pointer_to(typing_context: Any, data: Any, position: Any) -> Any:
    """Returns a raw pointer to `data[position]`, counting the elements as if `data` were flat."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_address(context, builder, data, arguments, context.get_data_type(data.dtype))

    return types.CPointer(data.dtype)(data, types.int64), generate


@intrinsic
def pointer_at(typing_context: Any, address: Any, scalar_type: Any) -> Any:
    """Returns a raw pointer to the elements at a memory address. The caller keeps their array alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_data_type(scalar_type.dtype).as_pointer())

    return types.CPointer(scalar_type.dtype)(types.int64, scalar_type), generate


@intrinsic
def float_from_bits(typing_context: Any, bits: Any) -> Any:
    """Returns the float64 that has these 64 bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.DoubleType())

    return types.float64(types.int64), generate


@intrinsic(prefer_literal=True)
def stack_alloc(typing_context: Any, count: Any, scalar_type: Any) -> Any:
    """Allocates `count` elements on the stack, aligned to a cache line, and returns a pointer to them.

    `count` must be a constant. The memory lasts until the calling kernel returns.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        space = cgutils.alloca_once(builder, context.get_data_type(scalar_type.dtype), count.literal_value)
        space.align = 64
        return space

    return types.CPointer(scalar_type.dtype)(count, scalar_type), generate
