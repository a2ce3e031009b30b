"""Bias, ReLU and dropout in one pass over a layer's output."""

import numpy as np

from ctrforge.jit import inline, parallel, prange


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


@parallel
def bias_relu_dropout(
    values: np.ndarray, bias: np.ndarray, stream: int, threshold: int, scale: float, part: int
) -> None:
    zero, factor = np.float32(0), np.float32(scale)
    for i in prange(len(values)):
        if threshold == 0:
            for j in range(len(bias)):
                value = values[i, j] + bias[j]
                values[i, j] = zero if value <= zero else value
        else:
            row_key = _row_key(np.int64(i) + part * len(values), stream)
            for j in range(len(bias)):
                value = values[i, j] + bias[j]
                dropped = (value <= zero) | (not _is_kept(row_key, j, threshold))
                values[i, j] = zero if dropped else value * factor


@parallel
def relu_dropout_gradient(outputs: np.ndarray, gradients: np.ndarray, scale: float, sums: np.ndarray) -> None:
    """What was cut or dropped is 0 in `outputs`, so no mask is kept. `sums` total the bias's gradient."""
    zero, factor = np.float32(0), np.float32(scale)
    rows, width = outputs.shape
    for part in prange(len(sums)):
        for j in range(width):
            sums[part, j] = 0
        for i in range(np.int64(part) * rows // len(sums), (np.int64(part) + 1) * rows // len(sums)):
            for j in range(width):
                passed = gradients[i, j] * factor
                gradient = passed if outputs[i, j] > zero else zero
                gradients[i, j] = gradient
                sums[part, j] += gradient


@parallel
def drop(
    source: np.ndarray, target: np.ndarray, stream: int, threshold: int, scale: float, part: int, add: bool
) -> None:
    zero, factor = np.float32(0), np.float32(scale)
    for i in prange(len(source)):
        row_key = _row_key(np.int64(i) + part * len(source), stream)
        for j in range(source.shape[1]):
            scaled = source[i, j] * factor
            value = scaled if _is_kept(row_key, j, threshold) else zero
            target[i, j] = target[i, j] + value if add else value
