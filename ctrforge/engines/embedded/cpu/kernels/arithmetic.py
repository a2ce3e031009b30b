"""Kernels for elementwise multiplication and the WeightMultiply layer."""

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
    """Writes the elementwise product of `a` and `b` to `out`, or with `add` adds it to `out`."""
    for i in range(rows):
        for j in range(0, width, LANES):
            value = load(a, i * a_stride + j, width - j) * load(b, i * b_stride + j, width - j)
            store(
                out, i * stride + j, load(out, i * stride + j, width - j) + value if add else value, width - j
            )


@Native
def weight_multiply(
    rows: int, fields: int, width: int, x: Floats, x_stride: int, weights: Floats, out: Floats, stride: int
) -> None:
    """Multiplies each field's value in `x` by that field's row of `weights`."""
    for i in range(rows):
        for field in range(fields):
            value = splat(x[i * x_stride + field])
            for j in range(0, width, LANES):
                column = field * width + j
                store(out, i * stride + column, value * load(weights, column, width - j), width - j)


@Native
def weight_multiply_gradient(
    rows: int, fields: int, width: int, x: Floats, x_stride: int, upstream: Floats, stride: int, sums: Floats
) -> None:
    """Writes the gradient of `weight_multiply` for its weights, summed over the rows, to `sums`."""
    for field in range(fields):
        for j in range(0, width, LANES):
            total = splat(0)
            column = field * width + j
            for i in range(rows):
                total = fma(
                    splat(x[i * x_stride + field]), load(upstream, i * stride + column, width - j), total
                )
            store(sums, column, total, width - j)
