"""The optimizers, fused with what surrounds them in a step. They mirror ../rules.py.

A block is `[1 + states, values]`: weights first, then the optimizer's state for them.
"""

import functools
from typing import NamedTuple

import numpy as np

from ctrforge.intrinsics import prefetch
from ctrforge.jit import inline, parallel, prange
from ctrforge.optimizer import Optimizer
from ctrforge.vectors import move

ADAM, ADAGRAD, SGD, MOMENTUM, NESTEROV = range(5)
_KINDS = {"adam": ADAM, "adagrad": ADAGRAD, "sgd": SGD, "momentum": MOMENTUM, "nesterov": NESTEROV}

# Frequent keys come first and cost most, so each lane takes every LANES-th stretch of keys.
_LANES = 64
_STRETCH = 32
_DENSE_STRETCH = 4096
# How many keys or cells ahead memory is asked for.
_AHEAD = 12
_WAITS_TABLED = 2048


class Rule(NamedTuple):
    """For the two momentum optimizers, `beta1` is the momentum."""

    kind: int
    step_size: np.float32
    beta1: np.float32
    beta2: np.float32
    one_minus_beta1: np.float32
    one_minus_beta2: np.float32
    epsilon: np.float32


@functools.lru_cache(maxsize=16)
def rule_for(optimizer: Optimizer, step_size: float) -> Rule:
    beta1, beta2 = optimizer.beta1 if optimizer.kind == "adam" else optimizer.momentum, optimizer.beta2
    with np.errstate(over="ignore"):  # an absurd rate is reported as divergence
        numbers = np.array([step_size, beta1, beta2, 1 - beta1, 1 - beta2, optimizer.epsilon], np.float32)
    return Rule(_KINDS[optimizer.kind], *numbers)


def decays_for(rule: Rule) -> np.ndarray:
    """What is left of each state after a short wait. A power costs more than the rest of a row's work."""
    return (1 - np.array([rule.one_minus_beta1, rule.one_minus_beta2], np.float64)) ** np.arange(
        _WAITS_TABLED
    )[:, None]


@inline
def _fetch(values: np.ndarray, row: int, size: int) -> None:
    for place in range(row * size, (row + 1) * size + 15, 16):
        prefetch(values, min(place, (row + 1) * size - 1))


@inline
def _flushed(value: np.float32) -> np.float32:
    """A decaying state would end as a denormal number, which some processors are very slow on."""
    return np.float32(0) if abs(value) < np.float32(1e-35) else value


@inline
def _apply(rule: Rule, blocks: np.ndarray, b: int, start: int, stop: int, gradient: np.ndarray) -> None:
    # Unsigned positions spare numba the test for a negative index, which would stop vectorisation.
    positions = range(np.uintp(start), np.uintp(stop))
    if rule.kind == ADAM:
        for j in positions:
            g = gradient[j]
            m = _flushed(rule.beta1 * blocks[b, 1, j] + rule.one_minus_beta1 * g)
            v = _flushed(rule.beta2 * blocks[b, 2, j] + rule.one_minus_beta2 * g * g)
            blocks[b, 0, j] -= rule.step_size * m / (np.sqrt(v) + rule.epsilon)
            blocks[b, 1, j] = m
            blocks[b, 2, j] = v
    elif rule.kind == ADAGRAD:
        for j in positions:
            g = gradient[j]
            total = blocks[b, 1, j] + g * g
            blocks[b, 0, j] -= rule.step_size * g / (np.sqrt(total) + rule.epsilon)
            blocks[b, 1, j] = total
    elif rule.kind == SGD:
        for j in positions:
            blocks[b, 0, j] -= rule.step_size * gradient[j]
    else:
        for j in positions:
            change = rule.step_size * gradient[j]
            velocity = _flushed(rule.beta1 * blocks[b, 1, j] - change)
            blocks[b, 0, j] += velocity if rule.kind == MOMENTUM else rule.beta1 * velocity - change
            blocks[b, 1, j] = velocity


@parallel
def update_dense(rule: Rule, blocks: np.ndarray, gradient: np.ndarray) -> None:
    """`blocks` has a single block."""
    for stretch in prange((len(gradient) + _DENSE_STRETCH - 1) // _DENSE_STRETCH):
        start = np.int64(stretch) * _DENSE_STRETCH
        _apply(rule, blocks, 0, start, min(start + _DENSE_STRETCH, len(gradient)), gradient)


@parallel
def update_rows(
    rule: Rule,
    blocks: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    cells: np.ndarray,
    cell_gradients: np.ndarray,
) -> None:
    """Sums each distinct key's gradients over the cells that hold it, and updates its row."""
    width = blocks.shape[2]
    for lane in prange(_LANES):
        total = np.empty(width, np.float32)
        for first in range(np.int64(lane) * _STRETCH, len(rows), _LANES * _STRETCH):
            for k in range(first, min(first + _STRETCH, len(rows))):
                _fetch(blocks, rows[min(k + _AHEAD, len(rows) - 1)], blocks.shape[1] * width)
                for i in range(starts[k], starts[k + 1]):
                    _fetch(cell_gradients, cells[min(i + _AHEAD, len(cells) - 1)], width)
                    move(cell_gradients, cells[np.uintp(i)] * width, total, 0, width, i > starts[k])
                _apply(rule, blocks, rows[k], 0, width, total)


@parallel
def settle_rows(
    rule: Rule,
    blocks: np.ndarray,
    settled_at: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    decays: np.ndarray,
    step: int,
    training: bool,
    vectors: np.ndarray,
) -> None:
    """Reads the rows as they stand after `step`; see ../deferred.py. Row -1 reads as zeros.

    In training the rows are brought up to date, and marked for the update that the next step will make.
    """
    width = blocks.shape[2]
    for k in prange(len(rows)):
        row, later = rows[k], rows[min(int(np.int64(k)) + _AHEAD, len(rows) - 1)]
        _fetch(blocks, later, blocks.shape[1] * width)
        prefetch(settled_at, later)
        if row < 0:
            for j in range(width):
                vectors[k, j] = 0
            continue
        last = settled_at[row]
        if training:
            settled_at[row] = step + 1
        if last == step or len(sums) == 0:
            move(blocks, row * blocks.shape[1] * width, vectors, np.int64(k) * width, width, False)
            continue

        a, b = sums[last, 0], sums[last, 1]
        if rule.kind == ADAM:
            moved = b > 0
            gain, floor = np.float32(a), np.float32(rule.epsilon * a / b if moved else 1)
            for j in range(width):
                vectors[k, j] = blocks[row, 0, j] - gain * blocks[row, 1, j] / (
                    np.sqrt(blocks[row, 2, j]) + floor
                )
        else:
            for j in range(width):
                vectors[k, j] = blocks[row, 0, j] + np.float32(a) * blocks[row, 1, j]
        if training:
            for j in range(width):
                blocks[row, 0, j] = vectors[k, j]
            for state in range(1, blocks.shape[1]):
                keep = rule.one_minus_beta1 if state == 1 else rule.one_minus_beta2
                wait = step - last
                left = (
                    decays[wait, state - 1]
                    if wait < len(decays)
                    else (1.0 - np.float64(keep)) ** np.float64(wait)
                )
                decay = _flushed(np.float32(left))
                for j in range(width):
                    blocks[row, state, j] *= decay
