"""Kernels that move values between buffers of one row per example, and pool embeddings."""

import numpy as np

from ctrforge.jit import parallel, prange


@parallel
def move_runs(source: np.ndarray, target: np.ndarray, runs: np.ndarray, add: bool) -> None:
    """Each run is an unsigned [source column, target column, length]."""
    for i in prange(len(source)):
        for r in range(len(runs)):
            start, place, length = runs[r, 0], runs[r, 1], runs[r, 2]
            if add:
                for j in range(length):
                    target[i, place + j] += source[i, start + j]
            else:
                for j in range(length):
                    target[i, place + j] = source[i, start + j]


@parallel
def pool_cells(vectors: np.ndarray, numbers: np.ndarray, offsets: np.ndarray, pooled: np.ndarray) -> None:
    """Sums the vectors of each cell's keys."""
    width = pooled.shape[1]
    for cell in prange(len(pooled)):
        start, stop = offsets[cell], offsets[cell + 1]
        if start == stop:
            for j in range(width):
                pooled[cell, j] = 0
            continue
        number = np.uintp(numbers[start])
        for j in range(width):
            pooled[cell, j] = vectors[number, j]
        for i in range(start + 1, stop):
            number = np.uintp(numbers[i])
            for j in range(width):
                pooled[cell, j] += vectors[number, j]
