"""A matrix product that skips the zeros of its left side, as ReLU and dropout leave them.

The right side is cut into tiles that fit the first-level cache. A row's nonzeros each add one row of the tile
to sums that stay in registers. Every sum runs in the order of the inner axis, whatever the threads.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ctrforge.intrinsics import address, repeated
from ctrforge.jit import inline, parallel, prange, serial

_FEATURES = binding.get_host_cpu_features()
IS_SUPPORTED = bool(_FEATURES.get("avx2") and _FEATURES.get("fma"))
_LANES = 16 if _FEATURES.get("avx512f") else 8
# A tile's width is one of these counts of registers. Eight keep both FMA units busy, and sixteen exist.
_NARROW, _WIDE = 8 * _LANES, 10 * _LANES
# A tile's rows, one for each bit of a mask.
_DEPTH = 64 * 8 // _LANES
_LINE = 16


def _row_adder(width: int) -> Any:
    @intrinsic
    def add_rows(
        typing_context: Any,
        sums: Any,
        at: Any,
        left: Any,
        start: Any,
        step: Any,
        tile: Any,
        mask: Any,
        fresh: Any,
    ) -> Any:
        """For each bit k of `mask`, `sums[at:]` gain `left[start + k * step]` times the tile's row k."""

        def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
            number, vector = ir.IntType(64), ir.VectorType(ir.FloatType(), _LANES)
            kind = ir.FunctionType(vector, [vector] * 3)
            fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fma.v{_LANES}f32")

            def vectors(first: Any) -> list[Any]:
                return [builder.gep(first, [number(n)]) for n in range(width // _LANES)]

            targets = vectors(address(context, builder, sums, given, vector))
            factors = address(context, builder, left, given[2:], ir.FloatType())
            totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in targets]
            with builder.if_then(builder.not_(given[7])):
                for total, target in zip(totals, targets, strict=True):
                    builder.store(builder.load(target, align=4), total)
            rest = cgutils.alloca_once_value(builder, given[6])
            with cgutils.for_range(builder, builder.ctpop(given[6])):
                bits = builder.load(rest)
                builder.store(builder.and_(bits, builder.sub(bits, number(1))), rest)
                k = builder.cttz(bits, ir.IntType(1)(1))
                factor = repeated(
                    builder, builder.load(builder.gep(factors, [builder.mul(k, given[4])])), _LANES
                )
                row = address(context, builder, tile, (given[5], builder.mul(k, number(width))), vector)
                for total, source in zip(totals, vectors(row), strict=True):
                    terms = [factor, builder.load(source, align=4), builder.load(total)]
                    builder.store(builder.call(fma, terms), total)
            for total, target in zip(totals, targets, strict=True):
                builder.store(builder.load(total), target, align=4)

        place = types.int64
        return types.none(sums, place, left, place, place, tile, types.uint64, types.boolean), generate

    return add_rows


_add_narrow_rows, _add_wide_rows = _row_adder(_NARROW), _row_adder(_WIDE)


@intrinsic
def _nonzeros(typing_context: Any, values: Any, start: Any) -> Any:
    """A bit for each of `_DEPTH` values."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), _DEPTH)
        loaded = builder.load(address(context, builder, values, given, vector), align=4)
        bits = builder.bitcast(builder.fcmp_unordered("!=", loaded, vector(None)), ir.IntType(_DEPTH))
        return builder.zext(bits, ir.IntType(64))

    return types.uint64(values, types.int64), generate


@inline
def _find_nonzeros(
    left: np.ndarray, transposed: bool, top: int, first: int, depth: int, masks: np.ndarray
) -> None:
    if transposed:
        masks[:] = 0
        for k in range(np.uintp(depth)):
            for i in range(np.uintp(len(masks))):
                masks[i] |= np.uint64(left[np.uintp(first) + k, np.uintp(top) + i] != 0) << k
        return
    for i in range(len(masks)):
        start = (top + i) * left.shape[1] + first
        if start + _DEPTH <= left.size:
            masks[i] = _nonzeros(left, start) & ~np.uint64(0) >> np.uint64(64 - depth)
        else:
            masks[i] = 0
            for k in range(np.uintp(depth)):
                masks[i] |= np.uint64(left[top + i, np.uintp(first) + k] != 0) << k


@serial
def _block_product(
    left: np.ndarray, transposed: bool, right: np.ndarray, out: np.ndarray, add: bool, top: int, height: int
) -> None:
    inner, columns = right.shape
    width = _WIDE if -(-columns // _WIDE) * _WIDE <= -(-columns // _NARROW) * _NARROW else _NARROW
    row_step, step = (1, left.shape[1]) if transposed else (left.shape[1], 1)
    # The last columns may not fill a tile, and are summed here.
    edge, spare = np.empty((height, width), np.float32), np.zeros(_DEPTH * width + _LINE, np.float32)
    tile, masks = spare[-(np.int64(spare.ctypes.data) // 4) % _LINE :], np.empty(height, np.uint64)
    chunks = -(-inner // _DEPTH)
    for chunk in range(chunks):
        first = chunk * inner // chunks
        depth = (chunk + 1) * inner // chunks - first
        _find_nonzeros(left, transposed, top, first, depth, masks)
        for start in range(0, columns, width):
            used = min(width, columns - start)
            for k in range(np.uintp(depth)):
                for j in range(np.uintp(used)):
                    tile[k * np.uintp(width) + j] = right[np.uintp(first) + k, np.uintp(start) + j]
            sums, at, apart = (out, top * columns + start, columns) if used == width else (edge, 0, width)
            fresh = chunk == 0 and not (add and used == width)
            for i in range(height):
                origin = (top + i) * row_step + first * step
                if width == _WIDE:
                    _add_wide_rows(sums, at + i * apart, left, origin, step, tile, masks[i], fresh)
                else:
                    _add_narrow_rows(sums, at + i * apart, left, origin, step, tile, masks[i], fresh)
    rest = np.uintp(columns % width)
    for i in range(np.uintp(height)):
        for j in range(rest):
            row, column = np.uintp(top) + i, np.uintp(columns) - rest + j
            out[row, column] = out[row, column] + edge[i, j] if add else edge[i, j]


@parallel
def sparse_product(
    left: np.ndarray, transposed: bool, right: np.ndarray, out: np.ndarray, add: bool, blocks: int
) -> None:
    """All three are contiguous. `blocks` of `out`'s rows are worked on apart."""
    for block in prange(blocks):
        top = np.int64(block) * len(out) // blocks
        _block_product(
            left, transposed, right, out, add, top, (np.int64(block) + 1) * len(out) // blocks - top
        )
