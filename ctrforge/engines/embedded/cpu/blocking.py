"""Cuts the gradients of large weights into blocks, which the threads compute in parallel.

A gradient is `x.T @ dy`. It is never cut along the batch, because that would change the order of its sums.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ctrforge.engines.embedded.cpu.kernels.gemm import MIN_SPARSE_COLUMNS

# The most values in a block, which should stay in the L2 cache.
_BLOCK_VALUES = 96 * 1024
# Copying a block's dense side into tiles costs as much as this many more columns on its sparse side.
_PACKING_COLUMNS = 20
# The most blocks for each thread that are considered, beyond those that the cache calls for.
_MAX_EXTRA_ROUNDS = 3


class WeightGradient(NamedTuple):
    """The product `gradient = x.T @ dy`. `has_sparse_dy` tells that a ReLU leaves zeros in `dy`."""

    x: torch.Tensor
    dy: torch.Tensor
    gradient: torch.Tensor
    has_sparse_dy: bool


# The number of parts of a gradient's rows, and of its columns.
_Grid = tuple[int, int]


def cut_into_blocks(products: Sequence[WeightGradient], threads: int) -> list[list[WeightGradient]]:
    """Returns the blocks of each product.

    Every thread gets an equal share of a gradient if that leaves blocks wide enough for zeros to be skipped.
    The other gradients share the threads between them, so that each has fewer and wider blocks.
    """
    grids = [_even_grid(product, threads) for product in products]
    narrow = [n for n, grid in enumerate(grids) if not _skips_zeros(products[n], grid)]
    if narrow:
        for n, grid in zip(narrow, _shared_grids([products[n] for n in narrow], threads), strict=True):
            grids[n] = grid
    return [
        [
            product._replace(x=product.x[:, i], dy=product.dy[:, j], gradient=product.gradient[i, j])
            for i, j in itertools.product(*map(_split_range, product.gradient.shape, grid))
        ]
        for product, grid in zip(products, grids, strict=True)
    ]


def _grids(blocks: int) -> list[_Grid]:
    return [(rows, blocks // rows) for rows in range(blocks, 0, -1) if blocks % rows == 0]


def _even_grid(product: WeightGradient, threads: int) -> _Grid:
    """Returns a grid with equally many blocks for every thread.

    The blocks are as square as possible, because each reads its columns of both `x` and `dy`.
    """
    fan_in, fan_out = product.gradient.shape
    blocks = threads * math.ceil(fan_in * fan_out / (_BLOCK_VALUES * threads))
    return min(_grids(blocks), key=lambda grid: fan_in / grid[0] + fan_out / grid[1])


def _skips_zeros(product: WeightGradient, grid: _Grid) -> bool:
    """Returns whether the blocks can skip the zeros of either side, wherever the whole product could."""
    return all(
        parts == 1 or size // parts >= MIN_SPARSE_COLUMNS + 8
        for size, parts in zip(product.gradient.shape, grid, strict=True)
    )


def _cheapest_grid(product: WeightGradient, blocks: int) -> tuple[float, _Grid]:
    """Returns the estimated cost of one block in the best grid of `blocks`, and that grid."""

    def cost(grid: _Grid) -> float:
        sides = [size / parts for size, parts in zip(product.gradient.shape, grid, strict=True)]
        dense, sparse = sides if product.has_sparse_dy else reversed(sides)
        slowdown = 1 if dense >= MIN_SPARSE_COLUMNS + 4 else 2
        return slowdown * dense * (sparse + _PACKING_COLUMNS) * len(product.x)

    return min((cost(grid), grid) for grid in _grids(blocks))


def _shared_grids(products: Sequence[WeightGradient], threads: int) -> list[_Grid]:
    """Returns a grid for each product, such that all the blocks together keep the threads evenly busy."""
    counts = [math.ceil(product.gradient.numel() / _BLOCK_VALUES) for product in products]
    choices = list(map(_cheapest_grid, products, counts))
    least_rounds = math.ceil(sum(counts) / threads)
    estimates = []
    for rounds in range(least_rounds, least_rounds + _MAX_EXTRA_ROUNDS + 1):
        while sum(counts) < rounds * threads:
            slowest = choices.index(max(choices))
            counts[slowest] += 1
            choices[slowest] = _cheapest_grid(products[slowest], counts[slowest])
        estimates.append((rounds * max(choices)[0], [grid for _, grid in choices]))
    return min(estimates)[1]


def _split_range(size: int, parts: int) -> list[slice]:
    """Cuts `range(size)` into about `parts` slices, at multiples of 8 to suit the transposing kernel."""
    edges = sorted({size, *(size * part // parts // 8 * 8 for part in range(parts))})
    return [slice(*pair) for pair in itertools.pairwise(edges)]
