"""Kernels that copy columns between buffers, sum rows, and pool embedding bags."""

import numpy as np

from ctrforge.jit.decorators import Floats, Integers, Native, parallel, prange
from ctrforge.jit.simd import move


@Native
def move_runs(
    rows: int, source: Floats, source_stride: int, target: Floats, stride: int, runs: Integers, count: int
) -> None:
    """Copies or adds `count` runs of consecutive columns from each row of `source` to `target`.

    `runs` holds four integers for each run: source column, target column, length, and whether to add.
    """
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
    """Writes the sum of the rows of `source` to `sums`."""
    for i in range(rows):
        move(source, i * stride, sums, 0, width, i > 0)


@parallel
def pool_bags(vectors: np.ndarray, key_indices: np.ndarray, offsets: np.ndarray, pooled: np.ndarray) -> None:
    """Sums the vectors of each bag's keys into `pooled`, as EmbeddingBag does. An empty bag gives zeros.

    Bag `b` holds the rows `key_indices[offsets[b]:offsets[b + 1]]` of `vectors`.
    """
    width = pooled.shape[1]
    for bag in prange(len(pooled)):
        start, stop = offsets[bag], offsets[bag + 1]
        if start == stop:
            for j in range(width):
                pooled[bag, j] = 0
        for i in range(start, stop):
            move(vectors, key_indices[np.uintp(i)] * width, pooled, np.int64(bag) * width, width, i > start)
