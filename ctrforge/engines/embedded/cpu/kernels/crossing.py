"""The layers that cross fields: FmOrder2 and Interaction. A row holds `count` fields, each `width` wide."""

import numpy as np

from ctrforge.jit.decorators import Floats, Native, inline
from ctrforge.jit.simd import LANES, fma, load, move, splat, store


@Native
def fm_order2(
    rows: int, count: int, width: int, fields: Floats, stride: int, sums: Floats, out: Floats
) -> None:
    """`sums` over the fields are kept for the gradient."""
    for i in range(rows):
        for j in range(0, width, LANES):
            total = squares = splat(0)
            for field in range(count):
                value = load(fields, i * stride + field * width + j, width - j)
                total, squares = total + value, squares + value * value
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
    # A row is put together apart, as a partial load waits for an overlapping store.
    own = np.empty(count * width + LANES, np.float32)
    for i in range(rows):
        for field in range(count):
            for j in range(0, width, LANES):
                at, left = field * width + j, width - j
                others = load(sums, i * width + j, left) - load(fields, i * stride + at, left)
                store(own, at, load(upstream, i * width + j, left) * others, LANES)
        move(own, 0, gradients, i * stride, count * width, add != 0)


@inline
def _four_rows(left: np.ndarray, row: int, right: np.ndarray, out: np.ndarray, columns: int) -> None:
    """Of a small product, from `row` on, as far as `columns`. The sizes are padded to fit."""
    inner, width, top = np.uintp(len(right)), right.shape[1], np.uintp(row)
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
    return -(-size // LANES) * LANES


@Native
def interact(rows: int, count: int, width: int, vectors: Floats, out: Floats, stride: int) -> None:
    """Lays out the first vector, the dot products below the diagonal, and a zero."""
    own, turned = np.zeros((count + 3, width), np.float32), np.zeros((width, _padded(count)), np.float32)
    products = np.empty((count + 3, _padded(count)), np.float32)
    for i in range(rows):
        move(vectors, i * count * width, own, 0, count * width, False)
        for a in range(np.uintp(count)):
            for j in range(np.uintp(width)):
                turned[j, a] = own[a, j]
        for field in range(1, count, 4):
            _four_rows(own, field, turned, products, min(field + 3, count))
        move(own, 0, out, i * stride, width, False)
        place = i * stride + width
        for field in range(1, count):
            move(products, field * _padded(count), out, place, field, False)
            place += field
        out[place] = 0


@Native
def interact_gradient(
    rows: int,
    count: int,
    width: int,
    vectors: Floats,
    upstream: Floats,
    stride: int,
    gradients: Floats,
    add: int,
) -> None:
    own, sums = (
        np.zeros((count, _padded(width)), np.float32),
        np.empty((count + 3, _padded(width)), np.float32),
    )
    weights = np.zeros((count + 3, count), np.float32)
    for i in range(rows):
        place = i * stride + width
        for a in range(count):
            move(vectors, (i * count + a) * width, own, a * _padded(width), width, False)
            for b in range(a):
                weights[np.uintp(a), np.uintp(b)] = weights[np.uintp(b), np.uintp(a)] = upstream[place + b]
            place += a
        for field in range(0, count, 4):
            _four_rows(weights, field, own, sums, width)
        move(upstream, i * stride, sums, 0, width, True)
        for field in range(count):
            move(sums, field * _padded(width), gradients, (i * count + field) * width, width, add != 0)
