"""Kernels for the many small matrices of a sequence model: their products and their transposes.

Each example holds several matrices, such as one for each attention head. A `layout` is an array of integers
that gives their count, sizes and strides, followed by each matrix's offsets within an example.
"""

from ctrforge.jit.decorators import Floats, Integers, Native
from ctrforge.jit.intrinsics import pointer_to
from ctrforge.jit.simd import LANES, fma, load, splat, store, transpose_8x8

# The number of integers in a layout before the offsets.
_PRODUCT_HEAD, _TRANSPOSE_HEAD = 8, 5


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
    factor = splat(scale[0])
    grouped = rows - rows % 4
    for example in range(examples):
        for position in range(_PRODUCT_HEAD, _PRODUCT_HEAD + 3 * count, 3):
            left = pointer_to(a, example * a_stride + layout[position])
            for j in range(0, columns, LANES):
                right = pointer_to(b, example * b_stride + layout[position + 1] + j)
                target = pointer_to(out, example * stride + layout[position + 2] + j)
                lanes = columns - j
                # Four sums at once hide the latency of each addition.
                for i in range(0, grouped, 4):
                    first = second = third = fourth = splat(0)
                    for k in range(inner):
                        term = load(right, k * b_row, lanes)
                        at = i * a_row + k * a_column
                        first = fma(splat(left[at]), term, first)
                        second = fma(splat(left[at + a_row]), term, second)
                        third = fma(splat(left[at + 2 * a_row]), term, third)
                        fourth = fma(splat(left[at + 3 * a_row]), term, fourth)
                    first, second, third, fourth = (
                        first * factor,
                        second * factor,
                        third * factor,
                        fourth * factor,
                    )
                    at = i * out_row
                    if add:
                        first = first + load(target, at, lanes)
                        second = second + load(target, at + out_row, lanes)
                        third = third + load(target, at + 2 * out_row, lanes)
                        fourth = fourth + load(target, at + 3 * out_row, lanes)
                    store(target, at, first, lanes)
                    store(target, at + out_row, second, lanes)
                    store(target, at + 2 * out_row, third, lanes)
                    store(target, at + 3 * out_row, fourth, lanes)
                for i in range(grouped, rows):
                    total = splat(0)
                    for k in range(inner):
                        total = fma(
                            splat(left[i * a_row + k * a_column]), load(right, k * b_row, lanes), total
                        )
                    total = total * factor
                    if add:
                        total = total + load(target, i * out_row, lanes)
                    store(target, i * out_row, total, lanes)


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
