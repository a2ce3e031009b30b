"""Kernels that move values between buffers of one row per example, and pool embeddings."""

import numpy as np

from ctrforge.jit.decorators import Floats, Integers, Native, parallel, prange
from ctrforge.jit.simd import move


@Native
def move_runs(
    rows: int, source: Floats, source_stride: int, target: Floats, stride: int, runs: Integers, count: int
) -> None:
    """Each run is a source column, a target column, a length, and whether to add."""
    for i in range(rows):
        for r in range(0, 4 * count, 4):
            move(
                source,
                i * source_stride + runs[r],
                target,
                i * stride + runs[r + 1],
                runs[r + 2],
                runs[r + 3] != 0,
            )


@Native
def sum_rows(rows: int, width: int, source: Floats, stride: int, sums: Floats) -> None:
    for i in range(rows):
        move(source, i * stride, sums, 0, width, i > 0)


@parallel
def pool_bags(vectors: np.ndarray, numbers: np.ndarray, offsets: np.ndarray, pooled: np.ndarray) -> None:
    """Sums the vectors of each cell's keys."""
    width = pooled.shape[1]
    for cell in prange(len(pooled)):
        start, stop = offsets[cell], offsets[cell + 1]
        if start == stop:
            for j in range(width):
                pooled[cell, j] = 0
        for i in range(start, stop):
            move(vectors, numbers[np.uintp(i)] * width, pooled, np.int64(cell) * width, width, i > start)
