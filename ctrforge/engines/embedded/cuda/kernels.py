"""Triton kernels for the embedding lookup, the optimizers and dropout masks.

They compute what ../reference/optimizers.py, ../tables/lazy_updates.py and ../randomness.py do.

DEPTH counts a block's weights and optimizer states. If AVERAGED is 1, a moving average's offset follows.

Whatever changes from step to step comes through a pointer, so that a recorded launch stays right.

A row's gradients are merged without sorting. Reading leaves in `owners[row]` the position of one of the row's
occurrences, whichever wrote last. All its gradients are added up there, and that occurrence updates the row.
"""

from typing import TypeAlias

import triton
import triton.language as tl

ADAM, ADAGRAD, SGD, MOMENTUM, NESTEROV = map(tl.constexpr, range(5))
Tile: TypeAlias = tl.tensor


@triton.jit
def _load_block(pointers: Tile, stride: Tile, mask: Tile, DEPTH: tl.constexpr) -> Tile:
    """Loads weights and up to two optimizer states, which lie `stride` apart."""
    weights = tl.load(pointers, mask, other=0.0)
    first = tl.load(pointers + stride, mask, other=0.0) if DEPTH > 1 else weights
    second = tl.load(pointers + 2 * stride, mask, other=0.0) if DEPTH > 2 else weights
    return weights, first, second


@triton.jit
def _optimizer_step(
    pointers: Tile,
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
) -> Tile:
    """Takes one optimizer step, stores the weights and states, and returns the weights.

    BETA1 also stands for the momentum.
    """
    if KIND == ADAM:
        first = BETA1 * first + (1 - BETA1) * gradient
        second = BETA2 * second + (1 - BETA2) * gradient * gradient
        weights -= step_size * first / (tl.sqrt_rn(second) + EPSILON)
        tl.store(pointers + 2 * stride, second, mask)
    elif KIND == ADAGRAD:
        first += gradient * gradient
        weights -= step_size * gradient / (tl.sqrt_rn(first) + EPSILON)
    elif KIND == SGD:
        weights -= step_size * gradient
    elif KIND == MOMENTUM:
        first = BETA1 * first - step_size * gradient
        weights += first
    else:
        tl.static_assert(KIND == NESTEROV, "this optimizer has no Triton kernel")
        first = BETA1 * first - step_size * gradient
        weights += BETA1 * first - step_size * gradient
    if KIND != SGD:
        tl.store(pointers + stride, first, mask)
    tl.store(pointers, weights, mask)
    return weights


@triton.jit
def _caught_up_weights(
    weights: Tile,
    first: Tile,
    second: Tile,
    sums: Tile,
    is_stale: Tile,
    KIND: tl.constexpr,
    EPSILON: tl.constexpr,
) -> Tile:
    """Returns the weights after the lazy updates that the stale rows have missed.

    `sums` points to the sums of each row's last step.
    """
    a = tl.load(sums, is_stale, other=0.0)
    gain = a.to(tl.float32)[:, None]
    if KIND == ADAM:
        b = tl.load(sums + 1, is_stale, other=0.0)
        floor = tl.where(b > 0, EPSILON * (a / tl.where(b > 0, b, 1.0)).to(tl.float32), 1.0)
        weights -= gain * first / (tl.sqrt_rn(second) + floor[:, None])
    else:
        tl.static_assert((KIND == MOMENTUM) | (KIND == NESTEROV), "this optimizer has no lazy update")
        weights += gain * first
    return weights


@triton.jit
def _caught_up_average(pointers: Tile, mask: Tile, change: Tile, sums: Tile, is_stale: Tile) -> Tile:
    """Loads the averages' offsets, as they stand after lazy updates that moved the rows by `change`."""
    a = tl.load(sums, is_stale, other=0.0)
    kept = (1 - tl.load(sums + 2, is_stale, other=0.0)).to(tl.float32)
    lag = (tl.load(sums + 3, is_stale, other=0.0) / tl.where(a > 0, a, 1.0)).to(tl.float32)
    return kept[:, None] * tl.load(pointers, mask, other=0.0) - lag[:, None] * change


@triton.jit
def _bags(offsets: Tile, bag_count: Tile, MULTI_HOT: tl.constexpr, ROWS: tl.constexpr) -> Tile:
    """Returns this program's bags, the position of each bag's first key, and each bag's length."""
    bags = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if MULTI_HOT:
        starts = tl.load(offsets + bags, bags < bag_count, other=0)
        lengths = tl.load(offsets + bags + 1, bags < bag_count, other=0) - starts
    else:
        starts = bags
        lengths = (bags < bag_count).to(tl.int64)
    return bags, starts, lengths


@triton.jit(do_not_specialize=["bag_count"])
def look_up(
    blocks: Tile,
    updated_at: Tile,
    owners: Tile,
    sums: Tile,
    step_pointer: Tile,
    rows: Tile,
    offsets: Tile,
    pooled: Tile,
    bag_count: Tile,
    TRAINING: tl.constexpr,
    MULTI_HOT: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    AVERAGED: tl.constexpr,
    SUMS: tl.constexpr,
    LAZY: tl.constexpr,
    KIND: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Pools each bag's rows as they stand after the step.

    In scoring, an untrained row reads as zeros, and a row with a moving average reads as that.
    """
    bags, starts, lengths = _bags(offsets, bag_count, MULTI_HOT, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    step = tl.load(step_pointer)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    longest = tl.max(lengths, 0).to(tl.int32)
    taken = 0
    while taken < longest:
        active = taken < lengths
        row = tl.load(rows + starts + taken, active, other=0)
        last = tl.load(updated_at + row, active, other=-1)
        if TRAINING:
            tl.store(owners + row, (starts + taken).to(tl.int32), active)
        else:
            active &= last >= 0
        pointers = blocks + row[:, None] * ((DEPTH + AVERAGED) * WIDTH) + columns
        mask = active[:, None] & (columns < WIDTH)
        stored, first, second = _load_block(pointers, WIDTH, mask, DEPTH if LAZY else 1)
        weights = stored
        row_sums, is_stale = sums + SUMS * last, (last >= 0) & (last < step)
        if LAZY:
            weights = _caught_up_weights(stored, first, second, row_sums, is_stale, KIND, EPSILON)
        if AVERAGED and not TRAINING:
            weights += _caught_up_average(
                pointers + DEPTH * WIDTH, mask, weights - stored, row_sums, is_stale
            )
        total += weights
        taken += 1
    if MEAN:
        total /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    tl.store(pooled + bags[:, None] * WIDTH + columns, total, (bags < bag_count)[:, None] & (columns < WIDTH))


@triton.jit(do_not_specialize=["bag_count"])
def merge_gradients(
    owners: Tile,
    rows: Tile,
    offsets: Tile,
    gradients: Tile,
    merged: Tile,
    bag_count: Tile,
    MULTI_HOT: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds each bag's gradient to `merged`, at the position that owns each of the bag's rows."""
    bags, starts, lengths = _bags(offsets, bag_count, MULTI_HOT, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    gradient = tl.load(
        gradients + bags[:, None] * WIDTH + columns, (lengths > 0)[:, None] & (columns < WIDTH), other=0.0
    )
    if MEAN:
        gradient /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    longest = tl.max(lengths, 0).to(tl.int32)
    taken = 0
    while taken < longest:
        active = taken < lengths
        owner = tl.load(owners + tl.load(rows + starts + taken, active, other=0), active, other=0).to(
            tl.int64
        )
        tl.atomic_add(
            merged + owner[:, None] * WIDTH + columns,
            gradient,
            active[:, None] & (columns < WIDTH),
            sem="relaxed",
        )
        taken += 1


@triton.jit(do_not_specialize=["bag_count"])
def update_rows(
    blocks: Tile,
    updated_at: Tile,
    owners: Tile,
    sums: Tile,
    step_pointer: Tile,
    rows: Tile,
    offsets: Tile,
    merged: Tile,
    step_size: Tile,
    ema_decay: Tile,
    bag_count: Tile,
    MULTI_HOT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    AVERAGED: tl.constexpr,
    SUMS: tl.constexpr,
    LAZY: tl.constexpr,
    L2: tl.constexpr,
    GRADIENT_GAIN: tl.constexpr,
    KIND: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Brings each row of the batch up to date, and takes one optimizer step with its merged gradient."""
    positions = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    step = tl.load(step_pointer)
    active = positions < (tl.load(offsets + bag_count) if MULTI_HOT else bag_count)
    row = tl.load(rows + positions, active, other=0)
    active &= tl.load(owners + row, active, other=-1) == positions
    last = tl.load(updated_at + row, active, other=-1)
    pointers = blocks + row[:, None] * ((DEPTH + AVERAGED) * WIDTH) + columns
    mask = active[:, None] & (columns < WIDTH)
    stored, first, second = _load_block(pointers, WIDTH, mask, DEPTH)
    weights = stored
    row_sums, is_stale = sums + SUMS * last, (last >= 0) & (last < step)
    missed_steps = tl.where(is_stale, step - last, 0).to(tl.float32)[:, None]
    if LAZY:
        weights = _caught_up_weights(stored, first, second, row_sums, is_stale, KIND, EPSILON)
        first *= tl.exp(missed_steps * LOG_BETA1)
        second *= tl.exp(missed_steps * LOG_BETA2)
    gradient = tl.load(merged + positions[:, None] * WIDTH + columns, mask, other=0.0)
    if L2 > 0:
        strength = L2 * (missed_steps + 1)
        gradient += strength / tl.maximum(strength * tl.load(step_size) * GRADIENT_GAIN, 1.0) * weights
    if AVERAGED:
        offset = _caught_up_average(pointers + DEPTH * WIDTH, mask, weights - stored, row_sums, is_stale)
    tl.debug_barrier()  # a wide row spans several warps, and each must have read `updated_at`
    updated = _optimizer_step(
        pointers,
        WIDTH,
        mask,
        weights,
        first,
        second,
        gradient,
        tl.load(step_size),
        KIND,
        BETA1,
        BETA2,
        EPSILON,
    )
    if AVERAGED:
        tl.store(pointers + DEPTH * WIDTH, tl.load(ema_decay) * (offset - (updated - weights)), mask)
    tl.store(updated_at + row, (step + 1).to(tl.int32), active)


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
    """Takes one optimizer step on the dense weights."""
    positions = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    pointers = block + positions
    mask = positions < COUNT
    weights, first, second = _load_block(pointers, COUNT, mask, DEPTH)
    gradient = tl.load(gradients + positions, mask, other=0.0)
    _optimizer_step(
        pointers,
        COUNT,
        mask,
        weights,
        first,
        second,
        gradient,
        tl.load(step_size),
        KIND,
        BETA1,
        BETA2,
        EPSILON,
    )


@triton.jit
def _mix(bits: Tile) -> Tile:
    """Hashes 32 bits with MurmurHash3's finaliser."""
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
    """Fills `kept` with the dropout mask that `DropoutMask.kept` gives."""
    positions = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    row_keys = _mix(_mix((positions // WIDTH + FIRST_ROW).to(tl.uint32)) ^ tl.load(stream).to(tl.uint32))
    bits = _mix(row_keys + (positions % WIDTH).to(tl.uint32) * 0x9E3779B9)
    tl.store(kept + positions, bits.to(tl.int64) >= THRESHOLD, positions < COUNT)
