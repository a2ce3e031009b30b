"""Kernels that move values between buffers of one row per example, and pool embeddings."""

import numpy as np

from ctrforge.jit import parallel, prange
from ctrforge.vectors import move


@parallel
def move_runs(source: np.ndarray, target: np.ndarray, runs: np.ndarray, add: bool) -> None:
    """Each run is a [source column, target column, length]."""
    for i in prange(len(source)):
        start, place = np.int64(i) * source.shape[1], np.int64(i) * target.shape[1]
        for r in range(len(runs)):
            move(source, start + runs[r, 0], target, place + runs[r, 1], runs[r, 2], add)


@parallel
def pool_cells(vectors: np.ndarray, numbers: np.ndarray, offsets: np.ndarray, pooled: np.ndarray) -> None:
    """Sums the vectors of each cell's keys."""
    width = pooled.shape[1]
    for cell in prange(len(pooled)):
        start, stop = offsets[cell], offsets[cell + 1]
        if start == stop:
            for j in range(width):
                pooled[cell, j] = 0
        for i in range(start, stop):
            move(vectors, numbers[np.uintp(i)] * width, pooled, np.int64(cell) * width, width, i > start)
