"""Optimizer kernels for dense weights and embedding rows. They mirror reference/optimizers.py.

A block is an array of `[depth, values]`: the weights, and then the optimizer's states for them. An embedding
row's block may end with its moving average's offset, as tables/interface.py describes.
"""

import functools
from typing import Any

import numpy as np

from ctrforge.jit.decorators import Floats, inline, parallel, prange
from ctrforge.jit.intrinsics import pointer_to, prefetch
from ctrforge.jit.simd import LANES, absolute, load, move, splat, sqrt, store, where_positive
from ctrforge.optimizer import FTRL_EPSILON, Optimizer

ADAM, ADAGRAD, SGD, MOMENTUM, NESTEROV, FTRL = range(6)
KINDS = {
    "adam": ADAM,
    "adagrad": ADAGRAD,
    "sgd": SGD,
    "momentum": MOMENTUM,
    "nesterov": NESTEROV,
    "ftrl": FTRL,
}
# Positions in `params`, the array of an optimizer's hyperparameters that the kernels take.
_KIND, _STEP_SIZE, _BETA1, _BETA2, _ONE_MINUS_BETA1, _ONE_MINUS_BETA2, _EPSILON = range(7)
_MOVES_ABSENT_ROWS, _L2, _GRADIENT_GAIN, _EMA_DECAY = range(7, 11)
_BETA, _LAMBDA1, _LAMBDA2 = range(11, 14)

# Frequent keys come first and cost most, so the threads take chunks of keys in turn. Reading and updating
# give a chunk to the same thread, which keeps a row in one core's cache.
_CHUNK_KEYS = 64
_CHUNK_WEIGHTS = 4096
# How many keys or bags ahead of the current one are prefetched.
_PREFETCH_DISTANCE = 12
# The decay of an optimizer's state is looked up for fewer idle steps than this, and computed for more.
_DECAY_TABLE_STEPS = 2048


@functools.lru_cache(maxsize=16)
def rule_for(optimizer: Optimizer, step_size: float, ema_decay: float = 0.0) -> np.ndarray:
    """Packs an optimizer's hyperparameters into the array that the kernels take as `params`.

    numba takes an array faster than a tuple. The momentum optimizers put their momentum in beta1's place.
    `ema_decay` is the moving average's decay at this step.
    """
    beta1 = optimizer.beta1 if optimizer.kind == "adam" else optimizer.momentum
    beta2 = optimizer.beta2
    numbers = [KINDS[optimizer.kind], step_size, beta1, beta2, 1 - beta1, 1 - beta2, optimizer.epsilon]
    numbers += [optimizer.moves_absent_rows, optimizer.embedding_l2, optimizer.gradient_gain, ema_decay]
    numbers += [optimizer.beta, optimizer.lambda1, optimizer.lambda2]
    with np.errstate(over="ignore"):  # an absurd rate is reported as divergence
        return np.array(numbers, np.float32)


def decays_for(params: np.ndarray) -> np.ndarray:
    """Returns the table of `beta1 ** n` and `beta2 ** n`, by which the states decay in `n` idle steps.

    Computing a power would cost more than the rest of a row's update.
    """
    return (1 - params[[_ONE_MINUS_BETA1, _ONE_MINUS_BETA2]].astype(np.float64)) ** np.arange(
        _DECAY_TABLE_STEPS
    )[:, None]


@inline
def _prefetch_row(values: np.ndarray, row: int, size: int) -> None:
    """Prefetches every cache line of one row of `size` values."""
    for position in range(row * size, (row + 1) * size + LANES - 1, LANES):
        prefetch(values, min(position, (row + 1) * size - 1))


@inline
def _flush_to_zero(vector: Any) -> Any:
    """Sets the tiniest values to zero, before they decay into denormals, which slow some processors."""
    return where_positive(absolute(vector) - splat(1e-35), vector)


@inline
def _optimizer_step(params: Floats, block: Floats, state_stride: int, count: int, gradient: Any) -> Any:
    """Applies one optimizer step to at most one vector of weights, and returns the new weights.

    The weights' states are `state_stride` apart.
    """
    kind = params[_KIND]
    step_size = splat(params[_STEP_SIZE])
    beta1 = splat(params[_BETA1])
    epsilon = splat(params[_EPSILON])
    weights = load(block, 0, count)
    if kind == ADAM:
        m = _flush_to_zero(
            beta1 * load(block, state_stride, count) + splat(params[_ONE_MINUS_BETA1]) * gradient
        )
        v = _flush_to_zero(
            splat(params[_BETA2]) * load(block, 2 * state_stride, count)
            + splat(params[_ONE_MINUS_BETA2]) * gradient * gradient
        )
        weights = weights - step_size * m / (sqrt(v) + epsilon)
        store(block, state_stride, m, count)
        store(block, 2 * state_stride, v, count)
    elif kind == ADAGRAD:
        total = load(block, state_stride, count) + gradient * gradient
        weights = weights - step_size * gradient / (sqrt(total) + epsilon)
        store(block, state_stride, total, count)
    elif kind == SGD:
        weights = weights - step_size * gradient
    elif kind == FTRL:
        if params[_STEP_SIZE]:  # the rule divides by the rate, which is 0 for frozen weights
            old_total = load(block, 2 * state_stride, count)
            total = old_total + gradient * gradient
            root = sqrt(total + splat(FTRL_EPSILON))
            growth = root - sqrt(old_total + splat(FTRL_EPSILON))
            z = load(block, state_stride, count) + gradient - weights * growth / step_size
            above, below = z - splat(params[_LAMBDA1]), splat(-params[_LAMBDA1]) - z
            shrunk = where_positive(below, below) - where_positive(above, above)
            weights = shrunk / ((root + splat(params[_BETA])) / step_size + splat(params[_LAMBDA2]))
            store(block, state_stride, z, count)
            store(block, 2 * state_stride, total, count)
    else:
        change = step_size * gradient
        velocity = _flush_to_zero(beta1 * load(block, state_stride, count) - change)
        weights = weights + (velocity if kind == MOMENTUM else beta1 * velocity - change)
        store(block, state_stride, velocity, count)
    store(block, 0, weights, count)
    return weights


@parallel
def update_dense(params: np.ndarray, block: np.ndarray, gradient: np.ndarray) -> None:
    """Applies one optimizer step to the block of all dense weights."""
    size = len(gradient)
    for chunk in prange((size + _CHUNK_WEIGHTS - 1) // _CHUNK_WEIGHTS):
        start = int(np.int64(chunk)) * _CHUNK_WEIGHTS
        for j in range(start, min(start + _CHUNK_WEIGHTS, size), LANES):
            _optimizer_step(
                pointer_to(params, 0), pointer_to(block, j), size, size - j, load(gradient, j, size - j)
            )


@inline
def _key_to_prefetch(k: int, workers: int, count: int) -> int:
    """Returns the index of the key that this thread will reach `_PREFETCH_DISTANCE` keys after key `k`."""
    return min(
        k
        + _PREFETCH_DISTANCE
        + (k % _CHUNK_KEYS + _PREFETCH_DISTANCE) // _CHUNK_KEYS * (workers - 1) * _CHUNK_KEYS,
        count - 1,
    )


@inline
def _update_regularized(
    params: Floats, block: Floats, width: int, depth: int, idle_steps: int, total: Floats
) -> None:
    """Applies one optimizer step to a row whose gradient is `total`, with its L2 and its moving average."""
    l2, ema_decay = params[_L2] * np.float32(idle_steps + 1), params[_EMA_DECAY]
    overshoot = l2 * params[_STEP_SIZE] * params[_GRADIENT_GAIN]
    if overshoot > 1:
        l2 /= overshoot
    for j in range(0, width, LANES):
        count = width - j
        position = (depth - 1) * width + j
        before, gradient = load(block, j, count), load(total, j, LANES)
        offset = load(block, position, count) if ema_decay else before
        if l2:
            gradient = gradient + splat(l2) * before
        after = _optimizer_step(params, pointer_to(block, j), width, count, gradient)
        if ema_decay:
            store(block, position, _flush_to_zero(splat(ema_decay) * (offset - (after - before))), count)


@parallel
def update_rows(
    params: np.ndarray,
    blocks: np.ndarray,
    updated_at: np.ndarray,
    step: int,
    rows: np.ndarray,
    idle_steps: np.ndarray,
    starts: np.ndarray,
    bags: np.ndarray,
    bag_gradients: np.ndarray,
    workers: int,
) -> None:
    """Applies one optimizer step to the row of each distinct key, with its gradient summed over its bags.

    Key `k` has the row `rows[k]`, which missed `idle_steps[k]` steps. It occurs in the bags
    `bags[starts[k]:starts[k + 1]]`. The rows' `updated_at` becomes `step`.
    """
    width = blocks.shape[2]
    block_size = blocks.shape[1] * blocks.shape[2]
    is_regularized = params[_L2] > 0 or params[_EMA_DECAY] > 0
    for worker in prange(workers):
        total = np.zeros(width + LANES, np.float32)
        for first in range(np.int64(worker) * _CHUNK_KEYS, len(rows), workers * _CHUNK_KEYS):
            for k in range(first, min(first + _CHUNK_KEYS, len(rows))):
                _prefetch_row(blocks, rows[_key_to_prefetch(k, workers, len(rows))], block_size)
                updated_at[rows[k]] = step
                for i in range(starts[k], starts[k + 1]):
                    _prefetch_row(bag_gradients, bags[min(i + _PREFETCH_DISTANCE, len(bags) - 1)], width)
                    for j in range(0, width, LANES):
                        gradient = load(bag_gradients, bags[np.uintp(i)] * width + j, width - j)
                        store(
                            total, j, load(total, j, LANES) + gradient if i > starts[k] else gradient, LANES
                        )
                block = pointer_to(blocks, rows[k] * block_size)
                rule = pointer_to(params, 0)
                if is_regularized:
                    _update_regularized(
                        rule, block, width, blocks.shape[1], idle_steps[k], pointer_to(total, 0)
                    )
                    continue
                for j in range(0, width, LANES):
                    _optimizer_step(rule, pointer_to(block, j), width, width - j, load(total, j, LANES))


@inline
def _decay(params: Floats, decays: Any, state: int, idle_steps: int) -> Any:
    """Returns the factor by which state 0 or 1 decays in `idle_steps` steps without a gradient."""
    if idle_steps < _DECAY_TABLE_STEPS:
        return _flush_to_zero(splat(decays[2 * idle_steps + state]))
    return _flush_to_zero(
        splat((1.0 - np.float64(params[_ONE_MINUS_BETA1 + state])) ** np.float64(idle_steps))
    )


@inline
def _catch_up(
    params: Floats,
    block: Floats,
    width: int,
    depth: int,
    sums: Any,
    decays: Any,
    idle_steps: int,
    training: bool,
    vector: Floats,
) -> None:
    """Writes to `vector` one row's weights after `idle_steps` optimizer steps with a zero gradient.

    `sums` are those that tables/lazy_updates.py keeps for the row's last step. In training, the row itself is
    updated too. In scoring, a row with a moving average gives that instead.
    """
    a, b = sums[0], sums[1]
    is_adam, moves, is_averaged = (
        params[_KIND] == ADAM,
        params[_MOVES_ABSENT_ROWS] > 0,
        params[_EMA_DECAY] > 0,
    )
    gain = splat(a)
    floor = splat(params[_EPSILON] * a / b if b > 0 else 1.0)
    first_decay, second_decay = _decay(params, decays, 0, idle_steps), _decay(params, decays, 1, idle_steps)
    for j in range(0, width, LANES):
        count = width - j
        weights = before = load(block, j, count)
        # Every load comes before the stores, because a masked load waits for a store that it overlaps.
        position = (depth - 1) * width + j
        offset = load(block, position, count) if is_averaged else before
        if moves:
            m = load(block, width + j, count)
            if is_adam:
                v = load(block, 2 * width + j, count)
                weights = weights - gain * m / (sqrt(v) + floor)
                if training:
                    store(block, 2 * width + j, v * second_decay, count)
            else:
                weights = weights + gain * m
            if training:
                store(block, j, weights, count)
                store(block, width + j, m * first_decay, count)
        if is_averaged:
            offset = splat(1 - sums[2]) * offset - splat(sums[3] / a if a > 0 else 0.0) * (weights - before)
            if training:
                store(block, position, offset, count)
            else:
                weights = weights + offset
        store(vector, j, weights, count)


@parallel
def catch_up_rows(
    params: np.ndarray,
    blocks: np.ndarray,
    updated_at: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    decays: np.ndarray,
    step: int,
    training: bool,
    vectors: np.ndarray,
    idle_steps: np.ndarray,
    workers: int,
) -> None:
    """Reads embedding rows into `vectors`, after applying the steps up to `step` that they missed.

    tables/lazy_updates.py gives the formula. Row -1 reads as zeros. In training, the stored rows are brought
    up to date too. `idle_steps` gets the number of steps that each row missed.
    """
    reads_averages = params[_EMA_DECAY] > 0 and not training
    width = blocks.shape[2]
    block_size = blocks.shape[1] * blocks.shape[2]
    for worker in prange(workers):
        for first in range(np.int64(worker) * _CHUNK_KEYS, len(rows), workers * _CHUNK_KEYS):
            for k in range(first, min(first + _CHUNK_KEYS, len(rows))):
                row = rows[k]
                upcoming_row = rows[_key_to_prefetch(k, workers, len(rows))]
                _prefetch_row(blocks, upcoming_row, block_size)
                prefetch(updated_at, upcoming_row)
                block, vector = pointer_to(blocks, row * block_size), pointer_to(vectors, k * width)
                if row < 0:
                    for j in range(width):
                        vector[j] = 0
                    continue
                last = updated_at[row]
                idle_steps[k] = step - last
                if training:
                    updated_at[row] = step
                if (last == step and not reads_averages) or len(sums) == 0:
                    move(block, 0, vector, 0, width, False)
                else:
                    _catch_up(
                        pointer_to(params, 0),
                        block,
                        width,
                        blocks.shape[1],
                        pointer_to(sums, last * sums.shape[1]),
                        pointer_to(decays, 0),
                        step - last,
                        training,
                        vector,
                    )
