"""The optimizers, fused with what surrounds them in a step. They mirror ../rules.py.

A block is `[1 + states, values]`: weights first, then the optimizer's state for them.
"""

import functools
from typing import Any

import numpy as np

from ctrforge.jit.decorators import Floats, inline, parallel, prange
from ctrforge.jit.intrinsics import prefetch, shifted
from ctrforge.jit.simd import LANES, absolute, load, move, splat, sqrt, store, where_positive
from ctrforge.optimizer import Optimizer

ADAM, ADAGRAD, SGD, MOMENTUM, NESTEROV = range(5)
KINDS = {"adam": ADAM, "adagrad": ADAGRAD, "sgd": SGD, "momentum": MOMENTUM, "nesterov": NESTEROV}
# A rule's entries. The rests are 1 - beta.
_KIND, _SIZE, _BETA1, _BETA2, _REST1, _REST2, _EPSILON = range(7)

# Frequent keys come first and cost most, so the threads take stretches of keys in turn. Reading and updating
# deal them alike, which leaves a row in one core's cache.
_STRETCH = 64
_DENSE_STRETCH = 4096
# How many keys or cells ahead memory is asked for.
_AHEAD = 12
_WAITS_TABLED = 2048


@functools.lru_cache(maxsize=16)
def rule_for(optimizer: Optimizer, step_size: float) -> np.ndarray:
    """An array, which numba takes faster than a tuple. For the momentum optimizers, beta1 is the momentum."""
    beta1, beta2 = optimizer.beta1 if optimizer.kind == "adam" else optimizer.momentum, optimizer.beta2
    numbers = [KINDS[optimizer.kind], step_size, beta1, beta2, 1 - beta1, 1 - beta2, optimizer.epsilon]
    with np.errstate(over="ignore"):  # an absurd rate is reported as divergence
        return np.array(numbers, np.float32)


def decays_for(rule: np.ndarray) -> np.ndarray:
    """What is left of each state after a short wait. A power costs more than the rest of a row's work."""
    return (1 - rule[[_REST1, _REST2]].astype(np.float64)) ** np.arange(_WAITS_TABLED)[:, None]


@inline
def _fetch(values: np.ndarray, row: int, size: int) -> None:
    for place in range(row * size, (row + 1) * size + LANES - 1, LANES):
        prefetch(values, min(place, (row + 1) * size - 1))


@inline
def _flushed(vector: Any) -> Any:
    """A decaying state would end as a denormal number, which some processors are very slow on."""
    return where_positive(absolute(vector) - splat(1e-35), vector)


@inline
def _apply(rule: Floats, block: Floats, apart: int, count: int, gradient: Any) -> None:
    """Updates up to a vector of weights, whose states follow at a distance of `apart`."""
    kind, size, beta1, epsilon = (
        rule[_KIND],
        splat(rule[_SIZE]),
        splat(rule[_BETA1]),
        splat(rule[_EPSILON]),
    )
    weights = load(block, 0, count)
    if kind == ADAM:
        m = _flushed(beta1 * load(block, apart, count) + splat(rule[_REST1]) * gradient)
        v = _flushed(
            splat(rule[_BETA2]) * load(block, 2 * apart, count) + splat(rule[_REST2]) * gradient * gradient
        )
        weights = weights - size * m / (sqrt(v) + epsilon)
        store(block, apart, m, count)
        store(block, 2 * apart, v, count)
    elif kind == ADAGRAD:
        total = load(block, apart, count) + gradient * gradient
        weights = weights - size * gradient / (sqrt(total) + epsilon)
        store(block, apart, total, count)
    elif kind == SGD:
        weights = weights - size * gradient
    else:
        change = size * gradient
        velocity = _flushed(beta1 * load(block, apart, count) - change)
        weights = weights + (velocity if kind == MOMENTUM else beta1 * velocity - change)
        store(block, apart, velocity, count)
    store(block, 0, weights, count)


@parallel
def update_dense(rule: np.ndarray, block: np.ndarray, gradient: np.ndarray) -> None:
    size = len(gradient)
    for stretch in prange((size + _DENSE_STRETCH - 1) // _DENSE_STRETCH):
        start = int(np.int64(stretch)) * _DENSE_STRETCH
        for j in range(start, min(start + _DENSE_STRETCH, size), LANES):
            _apply(shifted(rule, 0), shifted(block, j), size, size - j, load(gradient, j, size - j))


@inline
def _later(k: int, workers: int, count: int) -> int:
    """The key that this thread will reach a little after key `k`."""
    return min(k + _AHEAD + (k % _STRETCH + _AHEAD) // _STRETCH * (workers - 1) * _STRETCH, count - 1)


@parallel
def update_rows(
    rule: np.ndarray,
    blocks: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    cells: np.ndarray,
    cell_gradients: np.ndarray,
    workers: int,
) -> None:
    """Sums each distinct key's gradients over the cells that hold it, and updates its row."""
    width, size = blocks.shape[2], blocks.shape[1] * blocks.shape[2]
    for worker in prange(workers):
        total = np.zeros(width + LANES, np.float32)
        for first in range(np.int64(worker) * _STRETCH, len(rows), workers * _STRETCH):
            for k in range(first, min(first + _STRETCH, len(rows))):
                _fetch(blocks, rows[_later(k, workers, len(rows))], size)
                for i in range(starts[k], starts[k + 1]):
                    _fetch(cell_gradients, cells[min(i + _AHEAD, len(cells) - 1)], width)
                    for j in range(0, width, LANES):
                        more = load(cell_gradients, cells[np.uintp(i)] * width + j, width - j)
                        store(total, j, load(total, j, LANES) + more if i > starts[k] else more, LANES)
                for j in range(0, width, LANES):
                    block = shifted(blocks, rows[k] * size + j)
                    _apply(shifted(rule, 0), block, width, width - j, load(total, j, LANES))


@inline
def _decay(rule: Floats, decays: Any, state: int, wait: int) -> Any:
    if wait < _WAITS_TABLED:
        return _flushed(splat(decays[2 * wait + state]))
    return _flushed(splat((1.0 - np.float64(rule[_REST1 + state])) ** np.float64(wait)))


@inline
def _catch_up(
    rule: Floats,
    block: Floats,
    width: int,
    a: float,
    b: float,
    decays: Any,
    wait: int,
    training: bool,
    vector: Floats,
) -> None:
    is_adam = rule[_KIND] == ADAM
    gain, floor = splat(a), splat(rule[_EPSILON] * a / b if b > 0 else 1.0)
    first_decay, second_decay = _decay(rule, decays, 0, wait), _decay(rule, decays, 1, wait)
    for j in range(0, width, LANES):
        count = width - j
        weights, m = load(block, j, count), load(block, width + j, count)
        if is_adam:
            v = load(block, 2 * width + j, count)
            weights = weights - gain * m / (sqrt(v) + floor)
            if training:
                store(block, 2 * width + j, v * second_decay, count)
        else:
            weights = weights + gain * m
        store(vector, j, weights, count)
        if training:
            store(block, j, weights, count)
            store(block, width + j, m * first_decay, count)


@parallel
def catch_up_rows(
    rule: np.ndarray,
    blocks: np.ndarray,
    settled_at: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    decays: np.ndarray,
    step: int,
    training: bool,
    vectors: np.ndarray,
    workers: int,
) -> None:
    """Reads the rows as they stand after `step`; see ../deferred.py. Row -1 reads as zeros.

    In training the rows are brought up to date.
    """
    width, size = blocks.shape[2], blocks.shape[1] * blocks.shape[2]
    for worker in prange(workers):
        for first in range(np.int64(worker) * _STRETCH, len(rows), workers * _STRETCH):
            for k in range(first, min(first + _STRETCH, len(rows))):
                row, later = rows[k], rows[_later(k, workers, len(rows))]
                _fetch(blocks, later, size)
                prefetch(settled_at, later)
                block, vector = shifted(blocks, row * size), shifted(vectors, k * width)
                if row < 0:
                    for j in range(width):
                        vector[j] = 0
                    continue
                last = settled_at[row]
                if training:
                    settled_at[row] = step
                if last == step or len(sums) == 0:
                    move(block, 0, vector, 0, width, False)
                else:
                    a, b, wait = sums[last, 0], sums[last, 1], step - last
                    _catch_up(
                        shifted(rule, 0), block, width, a, b, shifted(decays, 0), wait, training, vector
                    )
