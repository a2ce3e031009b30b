"""Kernels for the FmOrder2 and Interaction layers. A row holds `count` fields, each `width` wide."""

import numpy as np

from ctrforge.jit.decorators import Floats, Native, inline
from ctrforge.jit.simd import LANES, fma, load, move, splat, store


@Native
def fm_order2(
    rows: int, count: int, width: int, fields: Floats, stride: int, sums: Floats, out: Floats
) -> None:
    """Computes a factorization machine's second-order term: `((sum of x)^2 - sum of x^2) / 2`.

    The sums over the fields are also written to `sums`, which the backward pass needs.
    """
    for i in range(rows):
        for j in range(0, width, LANES):
            total = squares = splat(0)
            for field in range(count):
                value = load(fields, i * stride + field * width + j, width - j)
                total = total + value
                squares = squares + value * value
            store(sums, i * width + j, total, width - j)
            store(out, i * width + j, splat(0.5) * (total * total - squares), width - j)


@Native
def fm_order2_gradient(
    rows: int,
    count: int,
    width: int,
    fields: Floats,
    stride: int,
    sums: Floats,
    upstream: Floats,
    gradients: Floats,
    add: int,
) -> None:
    """Computes the gradient of `fm_order2` for each field: `upstream` times the sum of the other fields."""
    # A row is assembled in scratch memory, because a masked load stalls on a store that overlaps it.
    row_gradient = np.empty(count * width + LANES, np.float32)
    for i in range(rows):
        for field in range(count):
            for j in range(0, width, LANES):
                column = field * width + j
                remaining = width - j
                others = load(sums, i * width + j, remaining) - load(fields, i * stride + column, remaining)
                store(row_gradient, column, load(upstream, i * width + j, remaining) * others, LANES)
        move(row_gradient, 0, gradients, i * stride, count * width, add != 0)


@inline
def _gemm_four_rows(left: np.ndarray, row: int, right: np.ndarray, out: np.ndarray, columns: int) -> None:
    """Computes four rows of `left @ right`, from `row` on, as far as `columns`. The arrays are padded."""
    inner = np.uintp(len(right))
    width = right.shape[1]
    top = np.uintp(row)
    for j in range(0, columns, LANES):
        a = b = c = d = splat(0)
        for k in range(inner):
            term = load(right, np.int64(k) * width + j, LANES)
            a = fma(splat(left[top, k]), term, a)
            b = fma(splat(left[top + np.uintp(1), k]), term, b)
            c = fma(splat(left[top + np.uintp(2), k]), term, c)
            d = fma(splat(left[top + np.uintp(3), k]), term, d)
        store(out, row * width + j, a, LANES)
        store(out, (row + 1) * width + j, b, LANES)
        store(out, (row + 2) * width + j, c, LANES)
        store(out, (row + 3) * width + j, d, LANES)


@inline
def _padded(size: int) -> int:
    """Rounds a size up to a whole number of vectors."""
    return -(-size // LANES) * LANES


@Native
def interaction(rows: int, count: int, width: int, vectors: Floats, out: Floats, stride: int) -> None:
    """Computes DLRM's dot interaction for each row.

    An output row holds the first vector, the pairwise dot products below the diagonal, and one zero.
    """
    fields = np.zeros((count + 3, width), np.float32)
    transposed = np.zeros((width, _padded(count)), np.float32)
    dots = np.empty((count + 3, _padded(count)), np.float32)
    for i in range(rows):
        move(vectors, i * count * width, fields, 0, count * width, False)
        for a in range(np.uintp(count)):
            for j in range(np.uintp(width)):
                transposed[j, a] = fields[a, j]
        for field in range(1, count, 4):
            _gemm_four_rows(fields, field, transposed, dots, min(field + 3, count))
        move(fields, 0, out, i * stride, width, False)
        position = i * stride + width
        for field in range(1, count):
            move(dots, field * _padded(count), out, position, field, False)
            position += field
        out[position] = 0


@Native
def interaction_gradient(
    rows: int,
    count: int,
    width: int,
    vectors: Floats,
    upstream: Floats,
    stride: int,
    gradients: Floats,
    add: int,
) -> None:
    """Computes the gradient of `interaction` for each input vector."""
    fields = np.zeros((count, _padded(width)), np.float32)
    sums = np.empty((count + 3, _padded(width)), np.float32)
    weights = np.zeros((count + 3, count), np.float32)
    for i in range(rows):
        position = i * stride + width
        for a in range(count):
            move(vectors, (i * count + a) * width, fields, a * _padded(width), width, False)
            for b in range(a):
                weights[np.uintp(a), np.uintp(b)] = weights[np.uintp(b), np.uintp(a)] = upstream[position + b]
            position += a
        for field in range(0, count, 4):
            _gemm_four_rows(weights, field, fields, sums, width)
        move(upstream, i * stride, sums, 0, width, True)
        for field in range(count):
            move(sums, field * _padded(width), gradients, (i * count + field) * width, width, add != 0)
