"""Kernels for Softmax, its mask, and LayerNorm. Their rows lie one after another, without gaps."""

from ctrforge.jit.decorators import Floats, Native
from ctrforge.jit.intrinsics import pointer_to
from ctrforge.jit.simd import LANES, fma, load, splat, sqrt, store
from ctrforge.jit.simd_math import exp, first_lanes, lane_max, lane_sum, maximum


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
def mask_scores(
    rows: int, heads: int, size: int, scores: Floats, factors: Floats, mask: Floats, out: Floats
) -> None:
    """Writes `factors[0] * scores - factors[1] * (1 - mask)`. A row's `heads` share its mask."""
    scale, masked = splat(factors[0]), splat(factors[1])
    for row in range(rows):
        for head in range(heads):
            start = (row * heads + head) * size
            for j in range(0, size, LANES):
                penalty = masked * (splat(1) - load(mask, row * size + j, size - j))
                store(out, start + j, scale * load(scores, start + j, size - j) - penalty, size - j)


@Native
def softmax(rows: int, width: int, x: Floats, epsilon: Floats, out: Floats) -> None:
    """Writes each row's softmax to `out`, with `epsilon` added to the denominator."""
    lowest, floor = splat(-3e38), splat(epsilon[0])
    for i in range(rows):
        row, target = pointer_to(x, i * width), pointer_to(out, i * width)
        largest = lowest
        for j in range(0, width, LANES):
            largest = maximum(first_lanes(load(row, j, width - j), width - j, lowest), largest)
        largest = lane_max(largest)
        total = splat(0)
        for j in range(0, width, LANES):
            value = first_lanes(exp(load(row, j, width - j) - largest), width - j, splat(0))
            total = total + value
            store(target, j, value, width - j)
        inverse = splat(1) / (lane_sum(total) + floor)
        for j in range(0, width, LANES):
            store(target, j, load(target, j, width - j) * inverse, width - j)


@Native
def softmax_gradient(
    rows: int, width: int, y: Floats, upstream: Floats, factor: Floats, out: Floats, add: int
) -> None:
    """Writes `factor` times the gradient of the softmax whose result is `y`, or with `add` adds it."""
    scale = splat(factor[0])
    for i in range(rows):
        start = i * width
        total = splat(0)
        for j in range(0, width, LANES):
            total = fma(load(y, start + j, width - j), load(upstream, start + j, width - j), total)
        total = lane_sum(total)
        for j in range(0, width, LANES):
            lanes = width - j
            value = scale * load(y, start + j, lanes) * (load(upstream, start + j, lanes) - total)
            store(out, start + j, load(out, start + j, lanes) + value if add else value, lanes)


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
