"""Triton kernels. They mirror ../rules.py, ../deferred.py and ../randomness.py.

Whatever changes from step to step comes through a pointer, so that a recorded launch stays right.

A row's gradients are merged without sorting. Reading leaves in `claims[row]` the position of one of the row's
occurrences, whichever wrote last. All its gradients are added up there, and that occurrence updates the row.
"""

from typing import TypeAlias

import triton
import triton.language as tl

ADAM, ADAGRAD, SGD, MOMENTUM, NESTEROV = map(tl.constexpr, range(5))
Tile: TypeAlias = tl.tensor


@triton.jit
def _load_block(place: Tile, stride: Tile, mask: Tile, DEPTH: tl.constexpr) -> Tile:
    weights = tl.load(place, mask, other=0.0)
    first = tl.load(place + stride, mask, other=0.0) if DEPTH > 1 else weights
    second = tl.load(place + 2 * stride, mask, other=0.0) if DEPTH > 2 else weights
    return weights, first, second


@triton.jit
def _apply(
    place: Tile,
    stride: Tile,
    mask: Tile,
    weights: Tile,
    first: Tile,
    second: Tile,
    gradient: Tile,
    step_size: Tile,
    KIND: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """Takes the optimizer's step, and stores the block. BETA1 may stand for the momentum."""
    if KIND == ADAM:
        first = BETA1 * first + (1 - BETA1) * gradient
        second = BETA2 * second + (1 - BETA2) * gradient * gradient
        weights -= step_size * first / (tl.sqrt_rn(second) + EPSILON)
        tl.store(place + 2 * stride, second, mask)
    elif KIND == ADAGRAD:
        first += gradient * gradient
        weights -= step_size * gradient / (tl.sqrt_rn(first) + EPSILON)
    elif KIND == SGD:
        weights -= step_size * gradient
    else:
        first = BETA1 * first - step_size * gradient
        weights += first if KIND == MOMENTUM else BETA1 * first - step_size * gradient
    if KIND != SGD:
        tl.store(place + stride, first, mask)
    tl.store(place, weights, mask)


@triton.jit
def _settled_weights(
    weights: Tile,
    first: Tile,
    second: Tile,
    sums: Tile,
    last: Tile,
    waits: Tile,
    KIND: tl.constexpr,
    EPSILON: tl.constexpr,
) -> Tile:
    a = tl.load(sums + 2 * last, waits, other=0.0)
    gain = a.to(tl.float32)[:, None]
    if KIND == ADAM:
        b = tl.load(sums + 2 * last + 1, waits, other=0.0)
        floor = tl.where(b > 0, EPSILON * (a / tl.where(b > 0, b, 1.0)).to(tl.float32), 1.0)
        weights -= gain * first / (tl.sqrt_rn(second) + floor[:, None])
    else:
        weights += gain * first
    return weights


@triton.jit
def _cells(offsets: Tile, cell_count: Tile, LISTS: tl.constexpr, ROWS: tl.constexpr) -> Tile:
    """This program's cells, with where each one's keys start and how many it has."""
    cells = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if LISTS:
        starts = tl.load(offsets + cells, cells < cell_count, other=0)
        lengths = tl.load(offsets + cells + 1, cells < cell_count, other=0) - starts
    else:
        starts, lengths = cells, (cells < cell_count).to(tl.int64)
    return cells, starts, lengths


@triton.jit(do_not_specialize=["cell_count"])
def look_up(
    blocks: Tile,
    settled_at: Tile,
    claims: Tile,
    sums: Tile,
    step_pointer: Tile,
    rows: Tile,
    offsets: Tile,
    pooled: Tile,
    cell_count: Tile,
    TRAINING: tl.constexpr,
    LISTS: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DEFERS: tl.constexpr,
    KIND: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Pools the rows as they stand after the step. One that was never trained scores as zeros."""
    cells, starts, lengths = _cells(offsets, cell_count, LISTS, ROWS)
    columns, step = tl.arange(0, COLUMNS)[None, :], tl.load(step_pointer)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    taken, longest = 0, tl.max(lengths, 0).to(tl.int32)
    while taken < longest:
        live = taken < lengths
        row = tl.load(rows + starts + taken, live, other=0)
        last = tl.load(settled_at + row, live, other=-1)
        if TRAINING:
            tl.store(claims + row, (starts + taken).to(tl.int32), live)
        else:
            live &= last >= 0
        place, mask = blocks + row[:, None] * (DEPTH * WIDTH) + columns, live[:, None] & (columns < WIDTH)
        weights, first, second = _load_block(place, WIDTH, mask, DEPTH if DEFERS else 1)
        if DEFERS:
            weights = _settled_weights(
                weights, first, second, sums, last, (last >= 0) & (last < step), KIND, EPSILON
            )
        total += weights
        taken += 1
    if MEAN:
        total /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    tl.store(
        pooled + cells[:, None] * WIDTH + columns, total, (cells < cell_count)[:, None] & (columns < WIDTH)
    )


@triton.jit(do_not_specialize=["cell_count"])
def merge_gradients(
    claims: Tile,
    rows: Tile,
    offsets: Tile,
    gradients: Tile,
    merged: Tile,
    cell_count: Tile,
    LISTS: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    cells, starts, lengths = _cells(offsets, cell_count, LISTS, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    gradient = tl.load(
        gradients + cells[:, None] * WIDTH + columns, (lengths > 0)[:, None] & (columns < WIDTH), other=0.0
    )
    if MEAN:
        gradient /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    taken, longest = 0, tl.max(lengths, 0).to(tl.int32)
    while taken < longest:
        live = taken < lengths
        claim = tl.load(claims + tl.load(rows + starts + taken, live, other=0), live, other=0).to(tl.int64)
        tl.atomic_add(
            merged + claim[:, None] * WIDTH + columns,
            gradient,
            live[:, None] & (columns < WIDTH),
            sem="relaxed",
        )
        taken += 1


@triton.jit(do_not_specialize=["cell_count"])
def update_rows(
    blocks: Tile,
    settled_at: Tile,
    claims: Tile,
    sums: Tile,
    step_pointer: Tile,
    rows: Tile,
    offsets: Tile,
    merged: Tile,
    step_size: Tile,
    cell_count: Tile,
    LISTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DEFERS: tl.constexpr,
    KIND: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, step = tl.arange(0, COLUMNS)[None, :], tl.load(step_pointer)
    live = positions < (tl.load(offsets + cell_count) if LISTS else cell_count)
    row = tl.load(rows + positions, live, other=0)
    live &= tl.load(claims + row, live, other=-1) == positions
    last = tl.load(settled_at + row, live, other=-1)
    place, mask = blocks + row[:, None] * (DEPTH * WIDTH) + columns, live[:, None] & (columns < WIDTH)
    weights, first, second = _load_block(place, WIDTH, mask, DEPTH)
    if DEFERS:
        waits = (last >= 0) & (last < step)
        weights = _settled_weights(weights, first, second, sums, last, waits, KIND, EPSILON)
        waited = tl.where(waits, step - last, 0).to(tl.float32)[:, None]
        first *= tl.exp(waited * LOG_BETA1)
        second *= tl.exp(waited * LOG_BETA2)
    gradient = tl.load(merged + positions[:, None] * WIDTH + columns, mask, other=0.0)
    tl.debug_barrier()  # a wide row spans several warps, and each must have read `settled_at`
    _apply(
        place, WIDTH, mask, weights, first, second, gradient, tl.load(step_size), KIND, BETA1, BETA2, EPSILON
    )
    tl.store(settled_at + row, (step + 1).to(tl.int32), live)


@triton.jit
def update_dense(
    block: Tile,
    gradients: Tile,
    step_size: Tile,
    COUNT: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    place, mask = block + positions, positions < COUNT
    weights, first, second = _load_block(place, COUNT, mask, DEPTH)
    gradient = tl.load(gradients + positions, mask, other=0.0)
    _apply(
        place, COUNT, mask, weights, first, second, gradient, tl.load(step_size), KIND, BETA1, BETA2, EPSILON
    )


@triton.jit
def _mix(bits: Tile) -> Tile:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def draw_mask(
    kept: Tile,
    stream: Tile,
    COUNT: tl.constexpr,
    FIRST_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    row_keys = _mix(_mix((positions // WIDTH + FIRST_ROW).to(tl.uint32)) ^ tl.load(stream).to(tl.uint32))
    bits = _mix(row_keys + (positions % WIDTH).to(tl.uint32) * 0x9E3779B9)
    tl.store(kept + positions, bits.to(tl.int64) >= THRESHOLD, positions < COUNT)
