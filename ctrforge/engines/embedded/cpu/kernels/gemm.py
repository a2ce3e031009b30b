"""Matrix products, which skip the zeros that ReLU and dropout leave where there are enough of them.

The right side is cut into tiles that fit the first-level cache. Each of the left side's values adds one row
of a tile to sums that stay in registers. Every sum runs in the order of the inner axis, so neither skipping
nor the cutting of the result into blocks changes a bit of it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ctrforge.jit.decorators import Floats, Native, inline, serial
from ctrforge.jit.intrinsics import count_bits, on_stack, prefetch, repeated, shifted
from ctrforge.jit.simd import (
    FITS_A_REGISTER,
    FLOATS,
    LANES,
    emit_fma,
    emit_load,
    emit_store,
    load,
    nonzeros,
    store,
    transpose_eight,
)


def _first_cache_kibibytes() -> int:
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text().strip("K\n"))
    except (OSError, ValueError):
        return 32


# A tile has a row for each bit of a mask. Skipping keeps one row's sums going, and the more the better.
_DEPTH, _DENSE_VECTORS = 64, 5
_VECTORS = 8 if FITS_A_REGISTER and _first_cache_kibibytes() > 32 else _DENSE_VECTORS
# A block of the result stays in the second-level cache.
BLOCK_ROWS, _BLOCK_COLUMNS = 256, 640
_TILE_VALUES, _TURNED_VALUES = _DEPTH * _VECTORS * LANES, BLOCK_ROWS * _DEPTH
# The rows and vectors whose sums fill the registers.
_GROUP, _GROUP_VECTORS = (5, _DENSE_VECTORS) if FITS_A_REGISTER else (6, 1)
# Skipping pays up to this share of nonzeros, where a row has at least so many sums.
_MOST_NONZEROS, _LEAST_COLUMNS = 0.6, 128
_ROWS_SAMPLED = _ROWS_AHEAD = 8
_WORD = ir.IntType(64)

# The first value, and the distances to the next row and column. The latter is 1, except on a left side.
_Matrix = tuple[Floats, int, int]
# Rows, the inner axis and columns.
_Sizes = tuple[int, int, int]


def _for_each_width(builder: Any, columns: Any, widest: int, emit: Callable[[int], None]) -> None:
    """Registers can't be indexed, so each count of vectors gets code of its own."""
    end = builder.append_basic_block()
    switch = builder.switch(builder.udiv(builder.add(columns, _WORD(LANES - 1)), _WORD(LANES)), end)
    for vectors in range(1, widest + 1):
        switch.add_case(_WORD(vectors), block := builder.append_basic_block())
        builder.position_at_end(block)
        emit(vectors)
        builder.branch(end)
    builder.position_at_end(end)


class _Sums:
    """Emits the code for a few rows of the result, while they are held in registers."""

    def __init__(self, builder: Any, rows: int, vectors: int, matrix: Any, columns: Any, add: Any) -> None:
        self._builder, self._vectors = builder, vectors
        out, stride, _ = cgutils.unpack_tuple(builder, matrix)
        starts = [builder.gep(out, [builder.mul(stride, _WORD(row))]) for row in range(rows)]
        self._places = [place for start in starts for place in self._along(start)]
        self._counts = [
            *[_WORD(LANES)] * (vectors - 1),
            builder.sub(columns, _WORD((vectors - 1) * LANES)),
        ] * rows
        self._totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in self._places]
        with builder.if_then(add):
            for total, place, count in zip(self._totals, self._places, self._counts, strict=True):
                builder.store(emit_load(builder, place, count), total)

    def _along(self, start: Any) -> list[Any]:
        first = self._builder.bitcast(start, FLOATS.as_pointer())
        return [self._builder.gep(first, [_WORD(n)]) for n in range(self._vectors)]

    def gain(self, factors: list[Any], tile_row: Any) -> None:
        builder, totals = self._builder, iter(self._totals)
        terms = [builder.load(place, align=4) for place in self._along(tile_row)]
        for place in factors:
            factor = repeated(builder, builder.load(place), LANES)
            for term, total in zip(terms, totals, strict=False):
                builder.store(emit_fma(builder, factor, term, builder.load(total)), total)

    def write(self) -> None:
        for total, place, count in zip(self._totals, self._places, self._counts, strict=True):
            emit_store(self._builder, place, self._builder.load(total), count)


@intrinsic
def _add_to_group(
    typing_context: Any, left: Any, tile: Any, depth: Any, out: Any, columns: Any, add: Any
) -> Any:
    """`_GROUP` rows."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        (left, down, across), (tile, width, _) = (cgutils.unpack_tuple(builder, m) for m in given[:2])
        depth, out, columns, add = given[2:]

        def emit(vectors: int) -> None:
            sums = _Sums(builder, _GROUP, vectors, out, columns, add)
            with cgutils.for_range(builder, depth) as loop:
                column = builder.gep(left, [builder.mul(loop.index, across)])
                factors = [builder.gep(column, [builder.mul(down, _WORD(n))]) for n in range(_GROUP)]
                sums.gain(factors, builder.gep(tile, [builder.mul(loop.index, width)]))
            sums.write()

        _for_each_width(builder, columns, _GROUP_VECTORS, emit)

    return types.none(left, tile, types.int64, out, types.int64, types.boolean), generate


@intrinsic
def _add_to_row(
    typing_context: Any, left: Any, tile: Any, mask: Any, out: Any, columns: Any, add: Any
) -> Any:
    """One row, from the left side's columns that have a bit in `mask`."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        left, _, across = cgutils.unpack_tuple(builder, given[0])
        tile, mask, out, columns, add = given[1:]

        def emit(vectors: int) -> None:
            sums = _Sums(builder, 1, vectors, out, columns, add)
            rest = cgutils.alloca_once_value(builder, mask)
            with cgutils.for_range(builder, builder.ctpop(mask)):
                bits = builder.load(rest)
                builder.store(builder.and_(bits, builder.sub(bits, _WORD(1))), rest)
                k = builder.cttz(bits, cgutils.true_bit)
                factor = builder.gep(left, [builder.mul(k, across)])
                sums.gain([factor], builder.gep(tile, [builder.mul(k, _WORD(vectors * LANES))]))
            sums.write()

        _for_each_width(builder, columns, _VECTORS, emit)

    return types.none(left, tile, types.uint64, out, types.int64, types.boolean), generate


@inline
def _parts(size: int, most: int) -> int:
    return (size + most - 1) // most


@serial
def _transpose(
    source: Floats, stride: int, rows: int, columns: int, target: Floats, target_stride: int
) -> None:
    if rows < 8 or columns < 8:
        for i in range(rows):
            for j in range(columns):
                target[j * target_stride + i] = source[i * stride + j]
        return
    for top in range(0, rows, 8):
        i = min(top, rows - 8)  # the last square overlaps the one before
        for start in range(0, columns, 8):
            j = min(start, columns - 8)
            transpose_eight(
                shifted(source, i * stride + j), stride, shifted(target, j * target_stride + i), target_stride
            )


@serial
def _share_of_nonzeros(values: Floats, stride: int, rows: int, columns: int) -> float:
    found = sampled = 0
    for i in range(0, rows, _parts(rows, _ROWS_SAMPLED)):
        sampled += columns
        for j in range(0, columns, LANES):
            found += count_bits(nonzeros(load(values, i * stride + j, columns - j)))
    return found / sampled


@inline
def _from(matrix: _Matrix, row: int, column: int) -> _Matrix:
    first, down, across = matrix
    return shifted(first, row * down + column * across), down, across


@inline
def _edge(part: int, columns: int, widest: int) -> int:
    """Parts are of nearly equal widths, as a narrow one keeps too few sums going."""
    return min(_parts(columns, LANES) * part // _parts(columns, widest) * LANES, columns)


@inline
def _add_tile(
    left: _Matrix, right: _Matrix, out: _Matrix, sizes: _Sizes, add: bool, masks: Any, skips: bool
) -> None:
    (rows, depth, columns), tile = sizes, on_stack(_TILE_VALUES, np.float32)
    width = _parts(columns, LANES) * LANES
    for k in range(depth):
        for j in range(0, width, LANES):
            store(tile, k * width + j, load(right[0], k * right[1] + j, columns - j), LANES)
    grouped = 0 if skips else rows - rows % _GROUP
    for i in range(0, grouped, _GROUP):
        for j in range(0, columns, _GROUP_VECTORS * LANES):
            count = min(columns - j, _GROUP_VECTORS * LANES)
            _add_to_group(
                _from(left, i, 0), (shifted(tile, j), width, 1), depth, _from(out, i, j), count, add
            )
    for i in range(grouped, rows):
        mask = masks[i] if skips else ~np.uint64(0) >> np.uint64(_DEPTH - depth)
        _add_to_row(_from(left, i, 0), tile, mask, _from(out, i, 0), columns, add)


@serial
def _block(left: _Matrix, right: _Matrix, out: _Matrix, sizes: _Sizes, add: bool, skips: bool) -> None:
    rows, inner, columns = sizes
    turned, masks = on_stack(_TURNED_VALUES, np.float32), on_stack(BLOCK_ROWS, np.uint64)
    chunks, widest = _parts(inner, _DEPTH), LANES * (_VECTORS if skips else _DENSE_VECTORS)
    for chunk in range(chunks):
        first = chunk * inner // chunks
        depth, factors = (chunk + 1) * inner // chunks - first, _from(left, 0, first)
        if skips and factors[2] != 1:
            _transpose(factors[0], factors[2], depth, rows, turned, _DEPTH)
            factors = turned, _DEPTH, 1
        for i in range(rows if skips else 0):
            for k in range(0, depth + LANES - 1, LANES):
                prefetch(factors[0], (i + _ROWS_AHEAD) * factors[1] + k)
            masks[i] = 0
            for k in range(0, depth, LANES):
                masks[i] |= nonzeros(load(factors[0], i * factors[1] + k, depth - k)) << np.uint64(k)
        for number in range(_parts(columns, widest)):
            start = _edge(number, columns, widest)
            own = rows, depth, _edge(number + 1, columns, widest) - start
            tile, sums = _from(right, first, start), _from(out, 0, start)
            _add_tile(factors, tile, sums, own, add or chunk > 0, masks, skips)


@serial
def _blocks(left: _Matrix, right: _Matrix, out: _Matrix, sizes: _Sizes, add: bool, share: float) -> None:
    """`broadcast` is that of the left side's nonzeros."""
    rows, inner, columns = sizes
    skips = share <= _MOST_NONZEROS and columns >= _LEAST_COLUMNS
    for top in range(0, rows, BLOCK_ROWS):
        for part in range(_parts(columns, _BLOCK_COLUMNS)):
            start = _edge(part, columns, _BLOCK_COLUMNS)
            own = min(rows - top, BLOCK_ROWS), inner, _edge(part + 1, columns, _BLOCK_COLUMNS) - start
            _block(_from(left, top, 0), _from(right, 0, start), _from(out, top, start), own, add, skips)


@Native
def product(
    rows: int,
    inner: int,
    columns: int,
    x: Floats,
    x_stride: int,
    w: Floats,
    w_stride: int,
    out: Floats,
    stride: int,
    add: int,
) -> None:
    share = _share_of_nonzeros(x, x_stride, rows, inner) if columns >= _LEAST_COLUMNS else 1.0
    _blocks((x, x_stride, 1), (w, w_stride, 1), (out, stride, 1), (rows, inner, columns), add != 0, share)


@Native
def transposed_product(
    rows: int,
    inner: int,
    columns: int,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    out: Floats,
    stride: int,
) -> None:
    """`x` is `[inner, rows]`. The side with more zeros leads."""
    x_share = _share_of_nonzeros(x, x_stride, inner, rows) if columns >= _LEAST_COLUMNS else 1.0
    y_share = _share_of_nonzeros(y, y_stride, inner, columns) if rows >= _LEAST_COLUMNS else 1.0
    if y_share >= min(x_share, _MOST_NONZEROS):
        _blocks((x, 1, x_stride), (y, y_stride, 1), (out, stride, 1), (rows, inner, columns), False, x_share)
        return
    space = np.empty(columns * (rows + LANES) + LANES, np.float32)
    turned, apart = shifted(space, -(np.int64(space.ctypes.data) // 4) % LANES), _parts(rows, LANES) * LANES
    _blocks((y, 1, y_stride), (x, x_stride, 1), (turned, apart, 1), (columns, inner, rows), False, y_share)
    _transpose(turned, apart, columns, rows, out, stride)
    space[0] = 0  # numba frees an array after its last mention


@Native
def transpose(
    rows: int, columns: int, source: Floats, stride: int, target: Floats, target_stride: int
) -> None:
    _transpose(source, stride, rows, columns, target, target_stride)
