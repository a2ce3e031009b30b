"""Matrix multiplication (GEMM) that skips the zeros left by ReLU and dropout, where there are enough of them.

The right matrix is cut into tiles that fit the L1 cache. Each value of the left matrix multiplies one row of
a tile, and the result is added to sums that stay in registers. Every sum runs in the order of the inner axis,
so the result is the same to the bit whether or not zeros are skipped, and however it is cut into blocks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ctrforge.jit.decorators import Floats, Native, inline, serial
from ctrforge.jit.intrinsics import count_bits, emit_splat, pointer_to, prefetch, prefetch_to_l2, stack_alloc
from ctrforge.jit.simd import (
    FLOATS,
    LANES,
    emit_fma,
    emit_load,
    emit_store,
    load,
    nonzero_mask,
    store,
    transpose_8x8,
)
from ctrforge.jit.target import HAS_AVX512, HAS_LARGE_L1

# A tile of the right matrix has one row for each bit of a 64-bit mask.
_TILE_DEPTH = 64
# A tile's width, in vectors. Skipping zeros accumulates one row at a time, so it gains from a wider tile.
_DENSE_VECTORS = 5
_SPARSE_VECTORS = 8 if HAS_LARGE_L1 else _DENSE_VECTORS
# A block of the result is small enough to stay in the L2 cache.
BLOCK_ROWS, _BLOCK_COLUMNS = 256, 640
_TILE_VALUES = _TILE_DEPTH * _SPARSE_VECTORS * LANES
_TRANSPOSED_VALUES = BLOCK_ROWS * _TILE_DEPTH
# The dense microkernel computes this many rows and vectors at once, so that its sums fill the registers.
_GROUP_ROWS, _GROUP_VECTORS = (5, _DENSE_VECTORS) if HAS_AVX512 else (6, 1)
# Skipping zeros pays if at most this fraction of the left matrix is nonzero, and the result is this wide.
_MAX_SPARSE_DENSITY = 0.6
MIN_SPARSE_COLUMNS = 128
_SAMPLED_ROWS = 8
_PREFETCH_ROWS = 8
_INT64 = ir.IntType(64)

# A pointer to the first value, the row stride and the column stride. Only a left matrix may have a column
# stride other than 1.
_Matrix = tuple[Floats, int, int]
# The result's rows, the length of the inner axis, and the result's columns.
_Sizes = tuple[int, int, int]


def _for_each_width(builder: Any, columns: Any, widest: int, emit: Callable[[int], None]) -> None:
    """Emits a switch on the number of vectors that `columns` fill, and calls `emit` for each case.

    Registers can't be indexed, so each number of vectors up to `widest` needs its own code.
    """
    end = builder.append_basic_block()
    switch = builder.switch(builder.udiv(builder.add(columns, _INT64(LANES - 1)), _INT64(LANES)), end)
    for vectors in range(1, widest + 1):
        block = builder.append_basic_block()
        switch.add_case(_INT64(vectors), block)
        builder.position_at_end(block)
        emit(vectors)
        builder.branch(end)
    builder.position_at_end(end)


class _Accumulators:
    """Emits the code that holds a few rows of a GEMM's result in registers, adds to them and stores them."""

    def __init__(self, builder: Any, rows: int, vectors: int, matrix: Any, columns: Any, add: Any) -> None:
        self._builder = builder
        self._vectors = vectors
        out, stride, _ = cgutils.unpack_tuple(builder, matrix)
        starts = [builder.gep(out, [builder.mul(stride, _INT64(row))]) for row in range(rows)]
        self._pointers = [pointer for start in starts for pointer in self._vector_pointers(start)]
        self._counts = [
            *[_INT64(LANES)] * (vectors - 1),
            builder.sub(columns, _INT64((vectors - 1) * LANES)),
        ] * rows
        self._totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in self._pointers]
        with builder.if_then(add):
            for total, pointer, count in zip(self._totals, self._pointers, self._counts, strict=True):
                builder.store(emit_load(builder, pointer, count), total)

    def _vector_pointers(self, start: Any) -> list[Any]:
        first = self._builder.bitcast(start, FLOATS.as_pointer())
        return [self._builder.gep(first, [_INT64(n)]) for n in range(self._vectors)]

    def multiply_add(self, factors: list[Any], tile_row: Any) -> None:
        """Emits the addition of `factor * tile_row` to each row. `factors` has one pointer for each row."""
        builder = self._builder
        totals = iter(self._totals)
        terms = [builder.load(pointer, align=4) for pointer in self._vector_pointers(tile_row)]
        for pointer in factors:
            factor = emit_splat(builder, builder.load(pointer), LANES)
            for term, total in zip(terms, totals, strict=False):
                builder.store(emit_fma(builder, factor, term, builder.load(total)), total)

    def write(self) -> None:
        """Emits the stores of the accumulated rows to the result."""
        for total, pointer, count in zip(self._totals, self._pointers, self._counts, strict=True):
            emit_store(self._builder, pointer, self._builder.load(total), count)


@intrinsic
def _dense_microkernel(
    typing_context: Any, left: Any, tile: Any, depth: Any, out: Any, columns: Any, add: Any
) -> Any:
    """Multiplies `_GROUP_ROWS` rows of `left` by a tile, without skipping zeros."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, row_stride, column_stride = cgutils.unpack_tuple(builder, arguments[0])
        tile, width, _ = cgutils.unpack_tuple(builder, arguments[1])
        depth, out, columns, add = arguments[2:]

        def emit(vectors: int) -> None:
            sums = _Accumulators(builder, _GROUP_ROWS, vectors, out, columns, add)
            with cgutils.for_range(builder, depth) as loop:
                column = builder.gep(left, [builder.mul(loop.index, column_stride)])
                factors = [
                    builder.gep(column, [builder.mul(row_stride, _INT64(n))]) for n in range(_GROUP_ROWS)
                ]
                sums.multiply_add(factors, builder.gep(tile, [builder.mul(loop.index, width)]))
            sums.write()

        _for_each_width(builder, columns, _GROUP_VECTORS, emit)

    return types.none(left, tile, types.int64, out, types.int64, types.boolean), generate


@intrinsic
def _sparse_microkernel(
    typing_context: Any, left: Any, tile: Any, mask: Any, out: Any, columns: Any, add: Any
) -> Any:
    """Multiplies one row of `left` by a tile, using only the columns of `left` that have a bit in `mask`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, _, column_stride = cgutils.unpack_tuple(builder, arguments[0])
        tile, mask, out, columns, add = arguments[1:]

        def emit(vectors: int) -> None:
            sums = _Accumulators(builder, 1, vectors, out, columns, add)
            rest = cgutils.alloca_once_value(builder, mask)
            with cgutils.for_range(builder, builder.ctpop(mask)):
                bits = builder.load(rest)
                builder.store(builder.and_(bits, builder.sub(bits, _INT64(1))), rest)
                k = builder.cttz(bits, cgutils.true_bit)
                factor = builder.gep(left, [builder.mul(k, column_stride)])
                sums.multiply_add([factor], builder.gep(tile, [builder.mul(k, _INT64(vectors * LANES))]))
            sums.write()

        _for_each_width(builder, columns, _SPARSE_VECTORS, emit)

    return types.none(left, tile, types.uint64, out, types.int64, types.boolean), generate


@inline
def _ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


@serial
def _transpose(
    source: Floats, stride: int, rows: int, columns: int, target: Floats, target_stride: int
) -> None:
    """Transposes a matrix of `rows` by `columns` into `target`."""
    if rows < 8 or columns < 8:
        for i in range(rows):
            for j in range(columns):
                target[j * target_stride + i] = source[i * stride + j]
        return
    for top in range(0, rows, 8):
        i = min(top, rows - 8)  # the last 8 x 8 square overlaps the one before
        for start in range(0, columns, 8):
            j = min(start, columns - 8)
            transpose_8x8(
                pointer_to(source, i * stride + j),
                stride,
                pointer_to(target, j * target_stride + i),
                target_stride,
            )


@serial
def _density(values: Floats, stride: int, rows: int, columns: int) -> float:
    """Estimates the fraction of a matrix that is nonzero, from a few of its rows."""
    found = sampled = 0
    for i in range(0, rows, _ceil_div(rows, _SAMPLED_ROWS)):
        sampled += columns
        for j in range(0, columns, LANES):
            found += count_bits(nonzero_mask(load(values, i * stride + j, columns - j)))
    return found / sampled


@inline
def _submatrix(matrix: _Matrix, row: int, column: int) -> _Matrix:
    """Returns the part of a matrix that starts at this row and column."""
    first, row_stride, column_stride = matrix
    return pointer_to(first, row * row_stride + column * column_stride), row_stride, column_stride


@inline
def _split_point(part: int, columns: int, widest: int) -> int:
    """Returns the first column of a part, when `columns` are cut into parts at most `widest` wide.

    The parts have nearly equal widths, because a narrow part has too few sums to keep the processor busy.
    """
    return min(_ceil_div(columns, LANES) * part // _ceil_div(columns, widest) * LANES, columns)


@inline
def _multiply_tile(
    left: _Matrix, right: _Matrix, out: _Matrix, sizes: _Sizes, add: bool, masks: Any, skip_zeros: bool
) -> None:
    """Packs one tile of the right matrix into contiguous memory, and multiplies each row of `left` by it."""
    rows, depth, columns = sizes
    tile = stack_alloc(_TILE_VALUES, np.float32)
    width = _ceil_div(columns, LANES) * LANES
    for k in range(depth):
        for j in range(0, width, LANES):
            store(tile, k * width + j, load(right[0], k * right[1] + j, columns - j), LANES)
    grouped = 0 if skip_zeros else rows - rows % _GROUP_ROWS
    for i in range(0, grouped, _GROUP_ROWS):
        for j in range(0, columns, _GROUP_VECTORS * LANES):
            count = min(columns - j, _GROUP_VECTORS * LANES)
            _dense_microkernel(
                _submatrix(left, i, 0),
                (pointer_to(tile, j), width, 1),
                depth,
                _submatrix(out, i, j),
                count,
                add,
            )
    for i in range(grouped, rows):
        if skip_zeros and i < depth:  # or packing the tile below this one would wait for memory
            for j in range(0, width + LANES, LANES):
                prefetch_to_l2(right[0], (depth + i) * right[1] + j)
        mask = masks[i] if skip_zeros else ~np.uint64(0) >> np.uint64(_TILE_DEPTH - depth)
        _sparse_microkernel(_submatrix(left, i, 0), tile, mask, _submatrix(out, i, 0), columns, add)


@serial
def _multiply_block(
    left: _Matrix, right: _Matrix, out: _Matrix, sizes: _Sizes, add: bool, skip_zeros: bool
) -> None:
    """Computes one block of the result, taking the inner axis in chunks of at most `_TILE_DEPTH`."""
    rows, inner, columns = sizes
    transposed = stack_alloc(_TRANSPOSED_VALUES, np.float32)
    masks = stack_alloc(BLOCK_ROWS, np.uint64)
    chunks = _ceil_div(inner, _TILE_DEPTH)
    widest = LANES * (_SPARSE_VECTORS if skip_zeros else _DENSE_VECTORS)
    for chunk in range(chunks):
        first = chunk * inner // chunks
        depth = (chunk + 1) * inner // chunks - first
        factors = _submatrix(left, 0, first)
        if skip_zeros and factors[2] != 1:
            _transpose(factors[0], factors[2], depth, rows, transposed, _TILE_DEPTH)
            factors = transposed, _TILE_DEPTH, 1
        for i in range(rows if skip_zeros else 0):
            for k in range(0, depth + LANES - 1, LANES):
                prefetch(factors[0], (i + _PREFETCH_ROWS) * factors[1] + k)
            masks[i] = 0
            for k in range(0, depth, LANES):
                masks[i] |= nonzero_mask(load(factors[0], i * factors[1] + k, depth - k)) << np.uint64(k)
        for number in range(_ceil_div(columns, widest)):
            start = _split_point(number, columns, widest)
            tile_sizes = rows, depth, _split_point(number + 1, columns, widest) - start
            tile = _submatrix(right, first, start)
            sums = _submatrix(out, 0, start)
            _multiply_tile(factors, tile, sums, tile_sizes, add or chunk > 0, masks, skip_zeros)


@serial
def _multiply_blocks(
    left: _Matrix, right: _Matrix, out: _Matrix, sizes: _Sizes, add: bool, density: float
) -> None:
    """Computes `left @ right` block by block. `density` is the fraction of `left` that is nonzero."""
    rows, inner, columns = sizes
    skip_zeros = density <= _MAX_SPARSE_DENSITY and columns >= MIN_SPARSE_COLUMNS
    for top in range(0, rows, BLOCK_ROWS):
        for part in range(_ceil_div(columns, _BLOCK_COLUMNS)):
            start = _split_point(part, columns, _BLOCK_COLUMNS)
            block_sizes = (
                min(rows - top, BLOCK_ROWS),
                inner,
                _split_point(part + 1, columns, _BLOCK_COLUMNS) - start,
            )
            _multiply_block(
                _submatrix(left, top, 0),
                _submatrix(right, 0, start),
                _submatrix(out, top, start),
                block_sizes,
                add,
                skip_zeros,
            )


@Native
def gemm(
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
    """Writes `x @ w` to `out`, or with `add` adds it. `x` is `[rows, inner]`; `w` is `[inner, columns]`."""
    density = _density(x, x_stride, rows, inner) if columns >= MIN_SPARSE_COLUMNS else 1.0
    _multiply_blocks(
        (x, x_stride, 1), (w, w_stride, 1), (out, stride, 1), (rows, inner, columns), add != 0, density
    )


@Native
def gemm_transposed_left(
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
    """Writes `x.T @ y` to `out`. `x` is `[inner, rows]`, and `y` is `[inner, columns]`.

    Only the left matrix's zeros can be skipped. If `y` is the sparser one, `y.T @ x` is computed and
    transposed.
    """
    x_density = _density(x, x_stride, inner, rows) if columns >= MIN_SPARSE_COLUMNS else 1.0
    y_density = _density(y, y_stride, inner, columns) if rows >= MIN_SPARSE_COLUMNS else 1.0
    if y_density >= min(x_density, _MAX_SPARSE_DENSITY):
        _multiply_blocks(
            (x, 1, x_stride), (y, y_stride, 1), (out, stride, 1), (rows, inner, columns), False, x_density
        )
        return
    scratch = np.empty(columns * (rows + LANES) + LANES, np.float32)
    transposed = pointer_to(scratch, -(np.int64(scratch.ctypes.data) // 4) % LANES)  # starts a cache line
    transposed_stride = _ceil_div(rows, LANES) * LANES
    _multiply_blocks(
        (y, 1, y_stride),
        (x, x_stride, 1),
        (transposed, transposed_stride, 1),
        (columns, inner, rows),
        False,
        y_density,
    )
    _transpose(transposed, transposed_stride, columns, rows, out, stride)
    scratch[0] = 0  # keeps the array alive until here: numba frees an array after its last use


@Native
def transpose(
    rows: int, columns: int, source: Floats, stride: int, target: Floats, target_stride: int
) -> None:
    """Transposes a matrix of `rows` by `columns` into `target`, as a kernel that a program can call."""
    _transpose(source, stride, rows, columns, target, target_stride)
