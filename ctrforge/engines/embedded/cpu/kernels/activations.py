"""Bias, ReLU and dropout in one pass over a layer's output.

A dropout `mask` is its stream, its threshold and the number of the batch's first row. `first` counts from it.
"""

import numpy as np

from ctrforge.jit.decorators import Floats, Integers, Native, inline
from ctrforge.jit.intrinsics import shifted
from ctrforge.jit.simd import LANES, load, splat, store, where_positive


@inline
def _mix(value: np.uint32) -> np.uint32:
    """As in ../randomness.py. The casts keep numba from widening to 64 bits."""
    bits = np.uint32(value)
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@inline
def _row_key(row: np.int64, stream: int) -> np.uint32:
    return _mix(_mix(np.uint32(row)) ^ np.uint32(stream))


@inline
def _is_kept(row_key: np.uint32, column: int, threshold: int) -> np.bool_:
    return _mix(row_key + np.uint32(column) * np.uint32(0x9E3779B9)) >= np.uint32(threshold)


@Native
def add_bias(rows: int, width: int, values: Floats, stride: int, bias: Floats, relu: int) -> None:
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
    first: int,
    mask: Integers,
    scale: Floats,
) -> None:
    zero, factor, threshold = np.float32(0), scale[0], mask[1]
    for i in range(rows):
        row, row_key = shifted(values, i * stride), _row_key(mask[2] + first + i, mask[0])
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
    """First takes `gradients` back through any ReLU and dropout, which left zeros in `outputs`."""
    factor = splat(scale[0])
    for i in range(rows):
        for j in range(0, width, LANES):
            gradient = load(gradients, i * stride + j, width - j)
            if relu:
                gradient = where_positive(load(outputs, i * stride + j, width - j), gradient * factor)
                store(gradients, i * stride + j, gradient, width - j)
            store(sums, j, load(sums, j, width - j) + gradient if i else gradient, width - j)


@Native
def drop(
    rows: int,
    width: int,
    source: Floats,
    source_stride: int,
    target: Floats,
    stride: int,
    add: int,
    first: int,
    mask: Integers,
    scale: Floats,
) -> None:
    zero, factor, threshold = np.float32(0), scale[0], mask[1]
    for i in range(rows):
        given, row = shifted(source, i * source_stride), shifted(target, i * stride)
        row_key = _row_key(mask[2] + first + i, mask[0])
        for j in range(width):
            scaled = given[j] * factor
            value = scaled if _is_kept(row_key, j, threshold) else zero
            row[j] = row[j] + value if add else value
