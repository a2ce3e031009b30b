"""Products of single values, and the binary loss."""

import numpy as np

from ctrforge.jit.decorators import Floats, Native
from ctrforge.jit.simd import LANES, fma, load, splat, store


@Native
def multiply(
    rows: int,
    width: int,
    a: Floats,
    a_stride: int,
    b: Floats,
    b_stride: int,
    out: Floats,
    stride: int,
    add: int,
) -> None:
    for i in range(rows):
        for j in range(0, width, LANES):
            value = load(a, i * a_stride + j, width - j) * load(b, i * b_stride + j, width - j)
            store(
                out, i * stride + j, load(out, i * stride + j, width - j) + value if add else value, width - j
            )


@Native
def weigh(
    rows: int, fields: int, width: int, x: Floats, x_stride: int, weights: Floats, out: Floats, stride: int
) -> None:
    """Each field's value times its own row of `weights`."""
    for i in range(rows):
        for field in range(fields):
            value = splat(x[i * x_stride + field])
            for j in range(0, width, LANES):
                at = field * width + j
                store(out, i * stride + at, value * load(weights, at, width - j), width - j)


@Native
def weigh_gradient(
    rows: int, fields: int, width: int, x: Floats, x_stride: int, upstream: Floats, stride: int, sums: Floats
) -> None:
    for field in range(fields):
        for j in range(0, width, LANES):
            total, at = splat(0), field * width + j
            for i in range(rows):
                total = fma(splat(x[i * x_stride + field]), load(upstream, i * stride + at, width - j), total)
            store(sums, at, total, width - j)


@Native
def binary_loss(
    rows: int, logits: Floats, stride: int, labels: Floats, label_stride: int, losses: Floats, slopes: Floats
) -> None:
    """`slopes` are the losses' derivatives."""
    zero, one = np.float32(0), np.float32(1)
    for i in range(rows):
        x, y = logits[i * stride], labels[i * label_stride]
        small = np.exp(-abs(x))
        losses[i] = (x if x > zero else zero) - x * y + np.log1p(small)
        slopes[i] = (one if x > zero else small) / (one + small) - y
