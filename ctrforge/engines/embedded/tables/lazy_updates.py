"""Lazy optimizer updates: HugeCTR's Global update, at the cost of only the rows that a batch reads.

HugeCTR's Global update steps every row at every step, with a zero gradient for the absent ones. Here an
absent row is left alone, and catches up on the k steps since step p when it is next read. For Adam with step
sizes a:

    A[p] = sum of a(p + j) * (beta1 / sqrt(beta2))^j        B[p] = sum of a(p + j) * beta1^j       j = 1..k
    w -= m / (sqrt(v) / A[p] + epsilon / B[p])              m *= beta1^k        v *= beta2^k

That is exact when either term of the divisor dominates. With momentum it is always exact: w += A[p] * u.

A moving average of the row catches up with it. Each step, with its decay d, turns the average's offset from
the row into d * (offset - the step's change of w). Two more sums hold the effect of the k steps:

    F[p] <- 1 - d * (1 - F[p])        L[p] <- d * (L[p] + the step's addition to A[p])        at each step
    offset = (1 - F[p]) * offset - L[p] / A[p] * (the change of w above)
"""

import functools
import math
from typing import Any

import numpy as np
import torch

from ctrforge.engines.embedded.memory import to_device
from ctrforge.optimizer import Optimizer

_NEGLIGIBLE = 1e-10


def _horizon(ratio: float) -> int:
    """Returns the number of steps after which a value that decays by `ratio` in each is negligible."""
    return math.ceil(math.log(_NEGLIGIBLE) / math.log(ratio)) if 0 < ratio < 1 else 1


class LazyUpdates:
    """The history of step sizes from which a table row catches up on the steps that it missed.

    It keeps the sums of the formulae above for every past step, and all rows share them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        match optimizer.kind:
            case "adam":
                self._decays = [optimizer.beta1, optimizer.beta2]
                ratios = [optimizer.beta1 / math.sqrt(optimizer.beta2 or 1), optimizer.beta1]
            case "momentum" | "nesterov":
                self._decays = [optimizer.momentum]
                ratios = [optimizer.momentum] * 2
            case "adagrad" | "sgd" | "ftrl":  # an absent row never changes
                self._decays = []
                ratios = [0.0, 0.0]
            case _:
                raise NotImplementedError(f"the {optimizer.kind} optimizer has no lazy update")
        horizon = _horizon(ratios[0])
        # What a step adds to the sums of the steps before it, oldest first.
        self.terms = np.array(ratios) ** np.arange(horizon, 0, -1)[:, None]
        # How many earlier steps' F and L a step changes.
        self.average_horizon = horizon + _horizon(optimizer.ema_decay)
        # A and B of each step, and with a moving average F and L. It is empty if absent rows never change.
        is_needed = optimizer.moves_absent_rows or optimizer.ema_decay
        self.sums = np.zeros((1024 if is_needed else 0, 4 if optimizer.ema_decay else 2))

    def record(self, step: int, step_size: float) -> None:
        """Adds a finished step to the sums of the steps before it."""
        if not len(self.sums):
            return
        if step >= len(self.sums):
            self.sums = np.concatenate([self.sums, np.zeros_like(self.sums)])
        if self._optimizer.moves_absent_rows:
            horizon = min(step, len(self.terms))
            additions = self.factor(step_size) * self.terms[-horizon:]
            self.sums[step - horizon : step, :2] += additions
            if self._optimizer.ema_decay:
                self.sums[step - horizon : step, 3] += additions[:, 0]
        if decay := self._optimizer.ema_decay_at(step):
            forgotten, lags = self.sums[max(step - self.average_horizon, 0) : step, 2:].T
            forgotten += (1 - decay) * (1 - forgotten)
            lags *= decay

    def factor(self, step_size: Any) -> Any:
        """Returns the number by which a step's `terms` are multiplied before they join the sums."""
        factors = {"adam": step_size, "momentum": 1.0, "nesterov": self._optimizer.momentum}
        return factors[self._optimizer.kind]

    def restore(self, sums: np.ndarray) -> None:
        """Restores the sums of every step so far, from a checkpoint."""
        self.sums = np.concatenate([sums, np.zeros_like(self.sums)])

    def catch_up(self, blocks: torch.Tensor, updated_at: np.ndarray, step: int) -> None:
        """Brings `[rows, depth, width]` blocks from their `updated_at` steps to `step`, in place."""
        if not len(self.sums):
            return
        if not self._optimizer.ema_decay:
            return self._move(blocks, updated_at, step)
        weights, offsets = blocks[:, 0], blocks[:, -1]
        before = weights.clone()
        if self._optimizer.moves_absent_rows:
            self._move(blocks[:, :-1], updated_at, step)
        a, _, forgotten, lag = self.sums[updated_at].T
        offsets *= _per_row(1 - forgotten, blocks)
        offsets -= _per_row(np.divide(lag, a, out=np.zeros_like(a), where=a > 0), blocks) * (weights - before)

    def _move(self, blocks: torch.Tensor, updated_at: np.ndarray, step: int) -> None:
        """Applies the missed optimizer steps to blocks that hold only weights and their states."""
        per_row = functools.partial(_per_row, blocks=blocks)
        weights, *states = blocks.unbind(1)
        a, b = self.sums[updated_at, :2].T
        match self._optimizer.kind:
            case "adam":
                floor = np.divide(self._optimizer.epsilon * a, b, out=np.ones_like(a), where=b > 0)
                weights -= per_row(a) * states[0] / (states[1].sqrt() + per_row(floor))
            case "momentum" | "nesterov":
                weights += per_row(a) * states[0]
            case _:
                raise NotImplementedError(f"the {self._optimizer.kind} optimizer has no lazy update")
        for state, decay in zip(states, self._decays, strict=True):
            state *= per_row(decay ** (step - updated_at))


def _per_row(values: np.ndarray, blocks: torch.Tensor) -> torch.Tensor:
    """Returns a number for each block as a column, on the blocks' device."""
    return to_device(values[:, None], blocks.device).to(blocks.dtype)
