"""Kernels for bias, ReLU and dropout, fused into one pass over a layer's output.

A dropout `mask` is three integers: the random stream, the threshold below which a value is dropped, and the
number of the batch's first row. `first_row` is the offset of a call's rows within the batch.
"""

import numpy as np

from ctrforge.jit.decorators import Floats, Integers, Native, inline
from ctrforge.jit.intrinsics import pointer_to
from ctrforge.jit.simd import LANES, load, splat, store, where_positive


@inline
def _mix(value: np.uint32) -> np.uint32:
    """Hashes 32 bits with MurmurHash3's finalizer, exactly as embedded/randomness.py does.

    The casts keep numba from widening to 64 bits.
    """
    bits = np.uint32(value)
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@inline
def _row_key(row: np.int64, stream: int) -> np.uint32:
    """Returns the hash from which one row's dropout mask is drawn."""
    return _mix(_mix(np.uint32(row)) ^ np.uint32(stream))


@inline
def _is_kept(row_key: np.uint32, column: int, threshold: int) -> np.bool_:
    """Returns whether dropout keeps the value in this column of a row."""
    return _mix(row_key + np.uint32(column) * np.uint32(0x9E3779B9)) >= np.uint32(threshold)


@Native
def add_bias(rows: int, width: int, values: Floats, stride: int, bias: Floats, relu: int) -> None:
    """Adds the bias to each row in place, and then applies ReLU if `relu` is set."""
    if width == 1 and not relu:  # a masked load would wait for the store of the row before
        for i in range(rows):
            values[i * stride] += bias[0]
        return
    for i in range(rows):
        for j in range(0, width, LANES):
            value = load(values, i * stride + j, width - j) + load(bias, j, width - j)
            store(values, i * stride + j, where_positive(value, value) if relu else value, width - j)


@Native
def bias_relu_dropout(
    rows: int,
    width: int,
    values: Floats,
    stride: int,
    bias: Floats,
    first_row: int,
    mask: Integers,
    scale: Floats,
) -> None:
    """Adds the bias to each row in place, and then applies ReLU and dropout."""
    zero = np.float32(0)
    factor = scale[0]
    threshold = mask[1]
    for i in range(rows):
        row = pointer_to(values, i * stride)
        row_key = _row_key(mask[2] + first_row + i, mask[0])
        for j in range(width):
            value = row[j] + bias[j]
            dropped = (value <= zero) | (not _is_kept(row_key, j, threshold))
            row[j] = zero if dropped else value * factor


@Native
def bias_gradient(
    rows: int,
    width: int,
    gradients: Floats,
    stride: int,
    outputs: Floats,
    relu: int,
    scale: Floats,
    sums: Floats,
) -> None:
    """Writes a bias's gradient to `sums`, which is the sum of the rows of `gradients`.

    With `relu`, `gradients` are first taken back through the ReLU and any dropout, in place. The zeros in
    `outputs` show which values those removed.
    """
    if width == 1 and not relu:
        total = gradients[0]
        for i in range(1, rows):
            total += gradients[i * stride]
        sums[0] = total
        return
    factor = splat(scale[0])
    for i in range(rows):
        for j in range(0, width, LANES):
            gradient = load(gradients, i * stride + j, width - j)
            if relu:
                gradient = where_positive(load(outputs, i * stride + j, width - j), gradient * factor)
                store(gradients, i * stride + j, gradient, width - j)
            store(sums, j, load(sums, j, width - j) + gradient if i else gradient, width - j)


@Native
def dropout(
    rows: int,
    width: int,
    source: Floats,
    source_stride: int,
    target: Floats,
    stride: int,
    add: int,
    first_row: int,
    mask: Integers,
    scale: Floats,
) -> None:
    """Writes `source` with dropout applied to `target`, or with `add` adds it. It also serves backward."""
    zero = np.float32(0)
    factor = scale[0]
    threshold = mask[1]
    for i in range(rows):
        source_row, row = pointer_to(source, i * source_stride), pointer_to(target, i * stride)
        row_key = _row_key(mask[2] + first_row + i, mask[0])
        for j in range(width):
            scaled = source_row[j] * factor
            value = scaled if _is_kept(row_key, j, threshold) else zero
            row[j] = row[j] + value if add else value
