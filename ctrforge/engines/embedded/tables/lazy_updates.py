"""Lazy optimizer updates: HugeCTR's Global update, at the cost of only the rows that a batch reads.

HugeCTR's Global update steps every row at every step, with a zero gradient for the absent ones. Here an
absent row is left alone, and catches up on the k steps since step p when it is next read. For Adam with step
sizes a:

    A[p] = sum of a(p + j) * (beta1 / sqrt(beta2))^j        B[p] = sum of a(p + j) * beta1^j       j = 1..k
    w -= m / (sqrt(v) / A[p] + epsilon / B[p])              m *= beta1^k        v *= beta2^k

That is exact when either term of the divisor dominates. With momentum it is always exact: w += A[p] * u.
"""

import math
from typing import Any

import numpy as np
import torch

from ctrforge.engines.embedded.memory import to_device
from ctrforge.optimizer import Optimizer

_NEGLIGIBLE = 1e-10


class LazyUpdates:
    """The history of step sizes from which a table row catches up on the steps that it missed.

    It keeps the sums A and B of the formula above for every past step, and all rows share them.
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
            case "adagrad" | "sgd":  # a zero gradient changes nothing
                self._decays = []
                ratios = [0.0, 0.0]
            case _:
                raise NotImplementedError(f"the {optimizer.kind} optimizer has no lazy update")
        horizon = math.ceil(math.log(_NEGLIGIBLE) / math.log(ratios[0])) if 0 < ratios[0] < 1 else 1
        # What a step adds to the sums of the steps before it, oldest first.
        self.terms = np.array(ratios) ** np.arange(horizon, 0, -1)[:, None]
        # A and B of each step. It is empty if absent rows don't move.
        self.sums = np.zeros((1024 if optimizer.moves_absent_rows else 0, 2))

    def record(self, step: int, step_size: float) -> None:
        """Adds a finished step to the sums of the steps before it."""
        if not len(self.sums):
            return
        if step >= len(self.sums):
            self.sums = np.concatenate([self.sums, np.zeros_like(self.sums)])
        horizon = min(step, len(self.terms))
        self.sums[step - horizon : step] += self.factor(step_size) * self.terms[-horizon:]

    def factor(self, step_size: Any) -> Any:
        """Returns the number by which a step's `terms` are multiplied before they join the sums."""
        factors = {"adam": step_size, "momentum": 1.0, "nesterov": self._optimizer.momentum}
        return factors[self._optimizer.kind]

    def restore(self, sums: np.ndarray) -> None:
        """Restores the sums of every step so far, from a checkpoint."""
        self.sums = np.concatenate([sums, np.zeros_like(self.sums)])

    def catch_up(self, blocks: torch.Tensor, updated_at: np.ndarray, step: int) -> None:
        """Brings `[rows, 1 + states, width]` blocks from their `updated_at` steps to `step`, in place."""
        if not len(self.sums):
            return

        def per_row(values: np.ndarray) -> torch.Tensor:
            return to_device(values[:, None], blocks.device).to(blocks.dtype)

        weights, *states = blocks.unbind(1)
        a, b = self.sums[updated_at].T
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
