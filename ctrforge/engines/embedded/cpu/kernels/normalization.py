"""Kernels for SequenceMask, Softmax and LayerNorm. Their rows lie one after another, without gaps."""

import numpy as np

from ctrforge.jit.decorators import Floats, Native
from ctrforge.jit.simd import LANES, fma, load, move, splat, sqrt, store
from ctrforge.jit.simd_math import exp, first_lanes, lane_max, lane_sum, maximum

# Softmax takes this many rows through each of its passes, by way of scratch memory. The rows' long chains of
# instructions then overlap, and no load waits for the masked store of the row before.
_GROUP_ROWS = 16


@Native
def sequence_mask(
    rows: int,
    height: int,
    width: int,
    first: Floats,
    first_stride: int,
    second: Floats,
    second_stride: int,
    out: Floats,
) -> None:
    """Writes for each pair of lengths a `[height, width]` matrix that is 1 within them, and 0 outside."""
    for row in range(rows):
        for i in range(height):
            # A length is cut to an integer, so position i is within it from i + 1 on.
            length = second[row * second_stride] if first[row * first_stride] >= i + 1 else 0.0
            ones = int(min(length, width)) if length >= 1 else 0
            for j in range(0, width, LANES):
                store(
                    out, (row * height + i) * width + j, first_lanes(splat(1), ones - j, splat(0)), width - j
                )


@Native
def softmax(
    rows: int, width: int, x: Floats, mask: Floats, heads: int, queries: int, constants: Floats, out: Floats
) -> None:
    """Writes each row's softmax to `out`, which may be `x`.

    `constants` holds a factor of `x`, what a masked value loses, and a term of the denominator. Each `heads`
    blocks of `queries` rows share one block of `mask`. With 0 heads there is no mask.
    """
    factor, penalty, floor = splat(constants[0]), splat(constants[1]), splat(constants[2])
    lowest = splat(-np.inf)
    # A row of scratch memory holds whole vectors, and then one for the row's maximum or its total.
    padded = (width + LANES - 1) // LANES * LANES
    scratch = np.empty(_GROUP_ROWS * (padded + LANES), np.float32)
    for top in range(0, rows, _GROUP_ROWS):
        count = min(rows - top, _GROUP_ROWS)
        for n in range(count):
            i, start, largest = top + n, n * (padded + LANES), lowest
            mask_row = i // (heads * queries) * queries + i % queries if heads else 0
            for j in range(0, width, LANES):
                value = factor * load(x, i * width + j, width - j)
                if heads:
                    value = value - penalty * (splat(1) - load(mask, mask_row * width + j, width - j))
                value = first_lanes(value, width - j, lowest)
                store(scratch, start + j, value, LANES)
                largest = maximum(value, largest)
            store(scratch, start + padded, lane_max(largest), LANES)
        for start in range(0, count * (padded + LANES), padded + LANES):
            total, largest = splat(0), load(scratch, start + padded, LANES)
            for j in range(start, start + padded, LANES):
                value = exp(load(scratch, j, LANES) - largest)
                store(scratch, j, value, LANES)
                total = total + value
            store(scratch, start + padded, total, LANES)
        for n in range(count):
            start = n * (padded + LANES)
            inverse = splat(1) / (lane_sum(load(scratch, start + padded, LANES)) + floor)
            for j in range(0, width, LANES):
                store(out, (top + n) * width + j, load(scratch, start + j, LANES) * inverse, width - j)


@Native
def softmax_gradient(
    rows: int, width: int, y: Floats, upstream: Floats, factor: Floats, out: Floats, add: int
) -> None:
    """Writes `factor` times the gradient of the softmax whose result is `y`, or with `add` adds it.

    `out` may be `upstream`.
    """
    scale = splat(factor[0])
    scratch = np.empty(_GROUP_ROWS * width + LANES, np.float32)
    for top in range(0, rows, _GROUP_ROWS):
        count = min(rows - top, _GROUP_ROWS)
        for n in range(count):
            start, total = (top + n) * width, splat(0)
            for j in range(0, width, LANES):
                total = fma(load(y, start + j, width - j), load(upstream, start + j, width - j), total)
            total = lane_sum(total)
            for j in range(0, width, LANES):
                value = scale * load(y, start + j, width - j) * (load(upstream, start + j, width - j) - total)
                store(scratch, n * width + j, value, LANES)
        move(scratch, 0, out, top * width, count * width, add != 0)


@Native
def layer_norm(
    rows: int,
    width: int,
    x: Floats,
    gamma: Floats,
    beta: Floats,
    epsilon: Floats,
    normalized: Floats,
    inverse_deviations: Floats,
    out: Floats,
) -> None:
    """Writes each row's LayerNorm to `out`. The two arrays before it are for the backward pass."""
    share, floor = splat(1 / width), splat(epsilon[0])
    for i in range(rows):
        start = i * width
        total = squares = splat(0)
        for j in range(0, width, LANES):
            total = total + load(x, start + j, width - j)
        mean = lane_sum(total) * share
        for j in range(0, width, LANES):
            centred = first_lanes(load(x, start + j, width - j) - mean, width - j, splat(0))
            squares = fma(centred, centred, squares)
        inverse = splat(1) / sqrt(fma(lane_sum(squares), share, floor))
        store(inverse_deviations, i, inverse, 1)
        for j in range(0, width, LANES):
            lanes = width - j
            value = (load(x, start + j, lanes) - mean) * inverse
            store(normalized, start + j, value, lanes)
            store(out, start + j, fma(value, load(gamma, j, lanes), load(beta, j, lanes)), lanes)


@Native
def layer_norm_gradient(
    rows: int,
    width: int,
    upstream: Floats,
    gamma: Floats,
    normalized: Floats,
    inverse_deviations: Floats,
    out: Floats,
    add: int,
) -> None:
    """Writes the gradient of `layer_norm` for its input to `out`, or with `add` adds it.

    It multiplies `normalized` by `upstream`, so that its rows add up to the gradient of `gamma`.
    """
    share = splat(1 / width)
    for i in range(rows):
        start = i * width
        total = products = splat(0)
        for j in range(0, width, LANES):
            gradient = load(upstream, start + j, width - j) * load(gamma, j, width - j)
            total = total + gradient
            products = fma(gradient, load(normalized, start + j, width - j), products)
        mean, slope = lane_sum(total) * share, lane_sum(products) * share
        inverse = splat(inverse_deviations[i])
        for j in range(0, width, LANES):
            lanes = width - j
            gradient, standard = load(upstream, start + j, lanes), load(normalized, start + j, lanes)
            value = (gradient * load(gamma, j, lanes) - fma(standard, slope, mean)) * inverse
            store(normalized, start + j, standard * gradient, lanes)
            store(out, start + j, load(out, start + j, lanes) + value if add else value, lanes)
