"""Triton kernels for the embedding lookup and the optimizers.

They compute what ../reference/optimizers.py and ../tables/lazy_updates.py do.

DEPTH counts a block's weights and optimizer states. If AVERAGED is 1, a moving average's offset follows.

Whatever changes from step to step comes through a pointer, so that a recorded launch stays right.

`keys` holds the keys of every rank's batch, `segment` values for each rank. With MULTI_HOT, a segment starts
with its bags' offsets. A rank's own bags are those of its LOCAL_SLOTS slots, in every rank's batch.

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
    epsilon: Tile,
) -> Tile:
    """Takes one optimizer step, stores the weights and states, and returns the weights.

    BETA1 also stands for the momentum.
    """
    if KIND == ADAM:
        first = BETA1 * first + (1 - BETA1) * gradient
        second = BETA2 * second + (1 - BETA2) * gradient * gradient
        weights -= step_size * first / (tl.sqrt_rn(second) + epsilon)
        tl.store(pointers + 2 * stride, second, mask)
    elif KIND == ADAGRAD:
        first += gradient * gradient
        weights -= step_size * gradient / (tl.sqrt_rn(first) + epsilon)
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
    epsilon: Tile,
) -> Tile:
    """Returns the weights after the lazy updates that the stale rows have missed.

    `sums` points to the sums of each row's last step.
    """
    a = tl.load(sums, is_stale, other=0.0)
    gain = a.to(tl.float32)[:, None]
    if KIND == ADAM:
        b = tl.load(sums + 1, is_stale, other=0.0)
        floor = tl.where(b > 0, epsilon * (a / tl.where(b > 0, b, 1.0)).to(tl.float32), 1.0)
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
def _bags(
    keys: Tile,
    segment: Tile,
    examples: Tile,
    first_slot: Tile,
    bag_count: Tile,
    MULTI_HOT: tl.constexpr,
    SLOTS: tl.constexpr,
    LOCAL_SLOTS: tl.constexpr,
    SLOT_STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> Tile:
    """Returns this program's bags, with the slot, first key, length and first position of each.

    A position numbers one occurrence of a key, in `rows` and in `merged`.
    """
    bags = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    slots = first_slot + bags % LOCAL_SLOTS * SLOT_STEP
    exists = (bags < bag_count) & (slots < SLOTS)
    rank, example = bags // LOCAL_SLOTS // examples, bags // LOCAL_SLOTS % examples
    segment_start = keys + rank.to(tl.int64) * segment
    entries = segment_start + example * SLOTS + slots
    if MULTI_HOT:
        starts = tl.load(entries, exists, other=0).to(tl.int32)
        lengths = tl.load(entries + 1, exists, other=0).to(tl.int32) - starts
        offset_count = examples * SLOTS + 1
        first_keys = segment_start + offset_count + starts
        positions = rank * (segment - offset_count) + starts
    else:
        first_keys, lengths, positions = entries, exists.to(tl.int32), bags
    return bags.to(tl.int64), slots, first_keys, lengths, positions


@triton.jit(do_not_specialize=["row_count", "segment", "examples", "first_slot", "bag_count"])
def look_up(
    blocks: Tile,
    updated_at: Tile,
    owners: Tile,
    sums: Tile,
    step_pointer: Tile,
    rows: Tile,
    epsilon: Tile,
    shifts: Tile,
    row_count: Tile,
    pooled: Tile,
    keys: Tile,
    segment: Tile,
    examples: Tile,
    first_slot: Tile,
    bag_count: Tile,
    TRAINING: tl.constexpr,
    MULTI_HOT: tl.constexpr,
    SLOTS: tl.constexpr,
    LOCAL_SLOTS: tl.constexpr,
    SLOT_STEP: tl.constexpr,
    KEY_STEP: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    AVERAGED: tl.constexpr,
    SUMS: tl.constexpr,
    LAZY: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Pools the rows that this rank holds of each bag, as they stand after the step.

    In training, it notes each key's row in `rows`. In scoring, an untrained row reads as zeros, and a row
    with a moving average reads as that.
    """
    bags, slots, first_keys, lengths, positions = _bags(
        keys, segment, examples, first_slot, bag_count, MULTI_HOT, SLOTS, LOCAL_SLOTS, SLOT_STEP, ROWS
    )
    columns = tl.arange(0, COLUMNS)[None, :]
    step = tl.load(step_pointer)
    shift = tl.load(shifts + slots, lengths > 0, other=0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    longest = tl.max(lengths, 0)
    taken = 0
    while taken < longest:
        has_key = taken < lengths
        shifted = tl.load(first_keys + taken, has_key, other=0).to(tl.int64) + shift
        row = shifted // KEY_STEP
        active = has_key & (shifted >= 0) & (shifted % KEY_STEP == 0) & (row < row_count)
        last = tl.load(updated_at + row, active, other=-1)
        if TRAINING:
            tl.store(rows + positions + taken, tl.where(active, row, -1), has_key)
            tl.store(owners + row, positions + taken, active)
        else:
            active &= last >= 0
        pointers = blocks + row[:, None] * ((DEPTH + AVERAGED) * WIDTH) + columns
        mask = active[:, None] & (columns < WIDTH)
        stored, first, second = _load_block(pointers, WIDTH, mask, DEPTH if LAZY else 1)
        weights = stored
        row_sums, is_stale = sums + SUMS * last, (last >= 0) & (last < step)
        if LAZY:
            weights = _caught_up_weights(stored, first, second, row_sums, is_stale, KIND, epsilon)
        if AVERAGED and not TRAINING:
            weights += _caught_up_average(
                pointers + DEPTH * WIDTH, mask, weights - stored, row_sums, is_stale
            )
        total += weights
        taken += 1
    if MEAN:
        total /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    tl.store(pooled + bags[:, None] * WIDTH + columns, total, (bags < bag_count)[:, None] & (columns < WIDTH))


@triton.jit(do_not_specialize=["segment", "examples", "first_slot", "bag_count"])
def merge_gradients(
    owners: Tile,
    rows: Tile,
    gradients: Tile,
    merged: Tile,
    keys: Tile,
    segment: Tile,
    examples: Tile,
    first_slot: Tile,
    bag_count: Tile,
    MULTI_HOT: tl.constexpr,
    SLOTS: tl.constexpr,
    LOCAL_SLOTS: tl.constexpr,
    SLOT_STEP: tl.constexpr,
    RANKS: tl.constexpr,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds each bag's gradient to `merged`, at the position that owns each of the bag's rows."""
    bags, _, _, lengths, positions = _bags(
        keys, segment, examples, first_slot, bag_count, MULTI_HOT, SLOTS, LOCAL_SLOTS, SLOT_STEP, ROWS
    )
    columns = tl.arange(0, COLUMNS)[None, :]
    gradient = tl.load(
        gradients + bags[:, None] * WIDTH + columns, (lengths > 0)[:, None] & (columns < WIDTH), other=0.0
    )
    # Each rank's loss is a mean over only that rank's rows, so the ranks' gradients are averaged.
    gradient *= 1.0 / RANKS
    if MEAN:
        gradient /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
    longest = tl.max(lengths, 0)
    taken = 0
    while taken < longest:
        row = tl.load(rows + positions + taken, taken < lengths, other=-1)
        owner = tl.load(owners + row, row >= 0, other=0).to(tl.int64)
        tl.atomic_add(
            merged + owner[:, None] * WIDTH + columns,
            gradient,
            (row >= 0)[:, None] & (columns < WIDTH),
            sem="relaxed",
        )
        taken += 1


@triton.jit(do_not_specialize=["position_count"])
def update_rows(
    blocks: Tile,
    updated_at: Tile,
    owners: Tile,
    sums: Tile,
    step_pointer: Tile,
    rows: Tile,
    epsilon: Tile,
    merged: Tile,
    step_size: Tile,
    ema_decay: Tile,
    position_count: Tile,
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
    LOG_BETA1: tl.constexpr,
    LOG_BETA2: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Brings each row of the batch up to date, and takes one optimizer step with its merged gradient.

    It leaves `merged` all zeros for the next step.
    """
    positions = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    step = tl.load(step_pointer)
    row = tl.load(rows + positions, positions < position_count, other=-1)
    if tl.max(row, 0) < 0:  # short lists leave most positions unused
        return
    active = tl.load(owners + row, row >= 0, other=-1) == positions
    last = tl.load(updated_at + row, active, other=-1)
    pointers = blocks + row[:, None] * ((DEPTH + AVERAGED) * WIDTH) + columns
    mask = active[:, None] & (columns < WIDTH)
    stored, first, second = _load_block(pointers, WIDTH, mask, DEPTH)
    weights = stored
    row_sums, is_stale = sums + SUMS * last, (last >= 0) & (last < step)
    missed_steps = tl.where(is_stale, step - last, 0).to(tl.float32)[:, None]
    if LAZY:
        weights = _caught_up_weights(stored, first, second, row_sums, is_stale, KIND, epsilon)
        first *= tl.exp(missed_steps * LOG_BETA1)
        second *= tl.exp(missed_steps * LOG_BETA2)
    gradients = merged + positions[:, None] * WIDTH + columns
    gradient = tl.load(gradients, mask, other=0.0)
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
        epsilon,
    )
    if AVERAGED:
        tl.store(pointers + DEPTH * WIDTH, tl.load(ema_decay) * (offset - (updated - weights)), mask)
    tl.store(updated_at + row, (step + 1).to(tl.int32), active)
    tl.store(gradients, 0.0, mask)


@triton.jit
def record_step(
    sums: Tile,
    terms: Tile,
    step_pointer: Tile,
    step_size: Tile,
    ema_decay: Tile,
    HORIZON: tl.constexpr,
    AVERAGE_HORIZON: tl.constexpr,
    SUMS: tl.constexpr,
    LAZY: tl.constexpr,
    AVERAGED: tl.constexpr,
    KIND: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Adds the step to the sums of the steps before it, as `LazyUpdates.record` does.

    `terms` lack only Adam's factor, which is the step size.
    """
    distances = tl.program_id(0) * VALUES + tl.arange(0, VALUES) + 1
    steps = tl.load(step_pointer) + 1 - distances
    pointers = sums + steps * SUMS
    addition = tl.zeros((VALUES,), tl.float64)
    if LAZY:
        mask = (steps >= 0) & (distances <= HORIZON)
        factor = tl.load(step_size).to(tl.float64) if KIND == ADAM else 1.0
        own_terms = terms + 2 * (HORIZON - distances)
        addition += factor * tl.load(own_terms, mask, other=0.0)
        tl.store(pointers, tl.load(pointers, mask) + addition, mask)
        tl.store(pointers + 1, tl.load(pointers + 1, mask) + factor * tl.load(own_terms + 1, mask), mask)
    if AVERAGED:
        mask = (steps >= 0) & (distances <= AVERAGE_HORIZON)
        decay = tl.load(ema_decay).to(tl.float64)
        tl.store(pointers + 2, 1 - decay * (1 - tl.load(pointers + 2, mask)), mask)
        tl.store(pointers + 3, decay * (tl.load(pointers + 3, mask) + addition), mask)


@triton.jit(do_not_specialize=["examples"])
def regroup_bags(
    by_example: Tile,
    by_rank: Tile,
    examples: Tile,
    TO_RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    LOCAL_SLOTS: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copies vectors between `[examples, SLOTS]` and `[RANKS, examples, LOCAL_SLOTS]`, in either direction.

    Slot `s` belongs to rank `s % RANKS`.
    """
    bags = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    example, slot = bags // SLOTS, bags % SLOTS
    mask = (example < examples)[:, None] & (columns < WIDTH)
    regrouped = (slot % RANKS * examples + example) * LOCAL_SLOTS + slot // RANKS
    own = by_example + bags.to(tl.int64)[:, None] * WIDTH + columns
    exchanged = by_rank + regrouped.to(tl.int64)[:, None] * WIDTH + columns
    if TO_RANKS:
        tl.store(exchanged, tl.load(own, mask), mask)
    else:
        tl.store(own, tl.load(exchanged, mask), mask)


@triton.jit
def update_dense(
    block: Tile,
    gradients: Tile,
    step_size: Tile,
    epsilon: Tile,
    COUNT: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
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
        epsilon,
    )
