"""Kernels for the many small matrices of a sequence model: their products and their transposes.

Each example holds several matrices, such as one for each attention head. A `layout` is an array of integers
that gives their count, sizes and strides, followed by each matrix's offsets within an example.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ctrforge.jit.decorators import Floats, Integers, Native
from ctrforge.jit.intrinsics import emit_splat, pointer_to
from ctrforge.jit.simd import FLOATS, LANES, emit_fma, emit_load, emit_store, transpose_8x8
from ctrforge.jit.target import HAS_AVX512

# The number of integers in a layout before the offsets.
_PRODUCT_HEAD, _TRANSPOSE_HEAD = 8, 5
# A product's rows are taken in groups of these sizes, whose sums stay in registers.
_GROUP_ROWS = (8, 4, 1) if HAS_AVX512 else (4, 1)
_INT64 = ir.IntType(64)


@intrinsic
def _multiply_strip(
    typing_context: Any, left: Any, right: Any, out: Any, sizes: Any, scale: Any, add: Any
) -> Any:
    """Computes `scale * left @ right` for a `right` that is at most one vector wide.

    A matrix is a pointer and its row stride, and `left` has a column stride too. `sizes` holds the rows, the
    length of the inner axis, and the columns.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (a, a_row, a_column), (b, b_row), (target, out_row), (rows, inner, columns) = (
            cgutils.unpack_tuple(builder, argument) for argument in arguments[:4]
        )
        factor = emit_splat(builder, arguments[4], LANES)

        def advanced(pointer: Any, count: Any, stride: Any) -> Any:
            return builder.gep(pointer, [builder.mul(count, stride)])

        def vector_at(pointer: Any, row: Any, stride: Any) -> Any:
            return builder.bitcast(advanced(pointer, row, stride), FLOATS.as_pointer())

        def emit_group(top: Any, size: int) -> None:
            totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(size)]
            with cgutils.for_range(builder, inner) as loop:
                term = emit_load(builder, vector_at(b, loop.index, b_row), columns)
                column = advanced(advanced(a, top, a_row), loop.index, a_column)
                for n, total in enumerate(totals):
                    value = emit_splat(builder, builder.load(advanced(column, _INT64(n), a_row)), LANES)
                    builder.store(emit_fma(builder, value, term, builder.load(total)), total)
            pointers = [vector_at(target, builder.add(top, _INT64(n)), out_row) for n in range(size)]
            for total in totals:
                builder.store(builder.fmul(builder.load(total), factor), total)
            # Every load comes before the stores, because a masked load waits for a store that it overlaps.
            with builder.if_then(arguments[5]):
                for total, pointer in zip(totals, pointers, strict=True):
                    builder.store(
                        builder.fadd(builder.load(total), emit_load(builder, pointer, columns)), total
                    )
            for total, pointer in zip(totals, pointers, strict=True):
                emit_store(builder, pointer, builder.load(total), columns)

        done = _INT64(0)
        for size in _GROUP_ROWS:
            end = builder.and_(rows, _INT64(-size))
            with cgutils.for_range_slice(builder, done, end, _INT64(size)) as (top, _):
                emit_group(top, size)
            done = end

    return types.none(left, right, out, sizes, types.float32, types.boolean), generate


@Native
def batched_product(
    examples: int,
    a: Floats,
    a_stride: int,
    b: Floats,
    b_stride: int,
    out: Floats,
    stride: int,
    layout: Integers,
    scale: Floats,
    add: int,
) -> None:
    """Writes `scale * a @ b` to `out` for each matrix of each example, or with `add` adds it.

    The layout is: count, rows, inner size, columns, the row and column strides of `a`, the row strides of `b`
    and of `out`, and then three offsets for each matrix.
    """
    count, rows, inner, columns = layout[0], layout[1], layout[2], layout[3]
    a_row, a_column, b_row, out_row = layout[4], layout[5], layout[6], layout[7]
    for example in range(examples):
        for position in range(_PRODUCT_HEAD, _PRODUCT_HEAD + 3 * count, 3):
            left = pointer_to(a, example * a_stride + layout[position]), a_row, a_column
            for j in range(0, columns, LANES):
                right = pointer_to(b, example * b_stride + layout[position + 1] + j), b_row
                target = pointer_to(out, example * stride + layout[position + 2] + j), out_row
                _multiply_strip(left, right, target, (rows, inner, columns - j), scale[0], add != 0)


@Native
def batched_transpose(
    examples: int, source: Floats, source_stride: int, out: Floats, stride: int, layout: Integers
) -> None:
    """Transposes each matrix of each example from `source` into `out`.

    The layout is: count, the rows and columns of `source`, the row strides of `source` and of `out`, and then
    two offsets for each matrix.
    """
    count, rows, columns, source_row, out_row = layout[0], layout[1], layout[2], layout[3], layout[4]
    for example in range(examples):
        for position in range(_TRANSPOSE_HEAD, _TRANSPOSE_HEAD + 2 * count, 2):
            matrix = pointer_to(source, example * source_stride + layout[position])
            target = pointer_to(out, example * stride + layout[position + 1])
            if rows < 8 or columns < 8:
                for i in range(rows):
                    for j in range(columns):
                        target[j * out_row + i] = matrix[i * source_row + j]
                continue
            for top in range(0, rows, 8):
                i = min(top, rows - 8)  # the last 8 x 8 square overlaps the one before
                for start in range(0, columns, 8):
                    j = min(start, columns - 8)
                    square = pointer_to(matrix, i * source_row + j)
                    transpose_8x8(square, source_row, pointer_to(target, j * out_row + i), out_row)
