"""The layers that cross fields: FmOrder2 and Interaction."""

import numpy as np

from ctrforge.jit import inline, parallel, prange
from ctrforge.vectors import LANES, load, load_one, move, store, times_plus, zeros

# Each part of the rows has its own scratch space.
_PARTS = 64


@parallel
def fm_order2(fields: np.ndarray, sums: np.ndarray, outputs: np.ndarray) -> None:
    """`fields` is [rows, fields, width]. `sums` over the fields are kept for the gradient."""
    width = fields.shape[2]
    for i in prange(len(fields)):
        for j in range(width):
            total = squares = np.float32(0)
            for field in range(fields.shape[1]):
                total += fields[i, field, j]
                squares += fields[i, field, j] * fields[i, field, j]
            sums[i, j] = total
            outputs[i, j] = np.float32(0.5) * (total * total - squares)


@parallel
def fm_order2_gradient(
    fields: np.ndarray, sums: np.ndarray, upstream: np.ndarray, gradients: np.ndarray, add: bool
) -> None:
    for i in prange(len(fields)):
        for field in range(fields.shape[1]):
            for j in range(fields.shape[2]):
                gradient = upstream[i, j] * (sums[i, j] - fields[i, field, j])
                gradients[i, field, j] = gradients[i, field, j] + gradient if add else gradient


@inline
def _four_rows(left: np.ndarray, row: int, right: np.ndarray, out: np.ndarray, columns: int) -> None:
    """Of a small product, from `row` on, as far as `columns`. The sizes are padded to fit."""
    inner, width = right.shape
    for j in range(0, columns, 2 * LANES):
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = zeros()
        for k in range(inner):
            low, high, at = load(right, k * width + j), load(right, k * width + j + LANES), row * inner + k
            a, b = load_one(left, at), load_one(left, at + inner)
            c, d = load_one(left, at + 2 * inner), load_one(left, at + 3 * inner)
            a0, b0, c0, d0 = (
                times_plus(a, low, a0),
                times_plus(b, low, b0),
                times_plus(c, low, c0),
                times_plus(d, low, d0),
            )
            a1, b1, c1, d1 = (
                times_plus(a, high, a1),
                times_plus(b, high, b1),
                times_plus(c, high, c1),
                times_plus(d, high, d1),
            )
        at = row * width + j
        for low, high in ((a0, a1), (b0, b1), (c0, c1), (d0, d1)):
            store(out, at, low)
            store(out, at + LANES, high)
            at += width


@inline
def _padded(size: int) -> int:
    return -(-size // (2 * LANES)) * 2 * LANES


@parallel
def interact(vectors: np.ndarray, outputs: np.ndarray) -> None:
    """Lays out the first vector, the dot products below the diagonal, and a zero."""
    rows, count, width = vectors.shape
    for part in prange(_PARTS):
        own, turned = np.zeros((count + 3, width), np.float32), np.zeros((width, _padded(count)), np.float32)
        products = np.empty((count + 3, _padded(count)), np.float32)
        for i in range(np.int64(part) * rows // _PARTS, (np.int64(part) + 1) * rows // _PARTS):
            move(vectors, i * count * width, own, 0, count * width, False)
            for a in range(np.uintp(count)):
                for j in range(np.uintp(width)):
                    turned[j, a] = own[a, j]
            for field in range(1, count, 4):
                _four_rows(own, field, turned, products, min(field + 3, count))
            place = i * outputs.shape[1]
            move(own, 0, outputs, place, width, False)
            for field in range(1, count):
                move(products, field * _padded(count), outputs, place + width, field, False)
                place += field
            outputs[i, -1] = 0


@parallel
def interact_gradient(vectors: np.ndarray, upstream: np.ndarray, gradients: np.ndarray, add: bool) -> None:
    rows, count, width = vectors.shape
    for part in prange(_PARTS):
        own, sums = (
            np.zeros((count, _padded(width)), np.float32),
            np.empty((count + 3, _padded(width)), np.float32),
        )
        weights = np.zeros((count + 3, count), np.float32)
        for i in range(np.int64(part) * rows // _PARTS, (np.int64(part) + 1) * rows // _PARTS):
            place = np.uintp(width)
            for a in range(np.uintp(count)):
                move(
                    vectors,
                    (i * count + np.int64(a)) * width,
                    own,
                    np.int64(a) * _padded(width),
                    width,
                    False,
                )
                for b in range(a):
                    weights[a, b] = weights[b, a] = upstream[np.uintp(i), place + b]
                place += a
            for field in range(0, count, 4):
                _four_rows(weights, field, own, sums, width)
            move(upstream, i * upstream.shape[1], sums, 0, width, True)
            for field in range(count):
                move(sums, field * _padded(width), gradients, (i * count + field) * width, width, add)
