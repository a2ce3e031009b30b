"""Global updates at the cost of the rows touched.

HugeCTR's Global update steps every row at every step, with a zero gradient for the absent ones. Here an
absent row waits, and makes up for the k steps since step p when it is next read. For Adam with step sizes a:

    A[p] = sum of a(p + j) * (beta1 / sqrt(beta2))^j        B[p] = sum of a(p + j) * beta1^j       j = 1..k
    w -= m / (sqrt(v) / A[p] + epsilon / B[p])              m *= beta1^k        v *= beta2^k

That is exact when either term of the divisor dominates. With momentum it is always exact: w += A[p] * u.
"""

import math
from typing import Any

import numpy as np
import torch

from ctrforge.engines.embedded.devices import to_device
from ctrforge.optimizer import Optimizer

_NEGLIGIBLE = 1e-10


class LazyUpdates:
    """A and B for every past step, shared by all rows."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        if optimizer.kind == "adam":
            self._decays = [optimizer.beta1, optimizer.beta2]
            ratios = [optimizer.beta1 / math.sqrt(optimizer.beta2 or 1), optimizer.beta1]
        else:
            self._decays = ratios = [optimizer.momentum] * 2
        reach = math.ceil(math.log(_NEGLIGIBLE) / math.log(ratios[0])) if 0 < ratios[0] < 1 else 1
        # What a step adds to the sums of the steps before it, oldest first.
        self.terms = np.array(ratios) ** np.arange(reach, 0, -1)[:, None]
        # Empty if absent rows don't move.
        self.sums = np.zeros((1024 if optimizer.moves_absent_rows else 0, 2))

    def record(self, step: int, step_size: float) -> None:
        """Call it after each step."""
        if not len(self.sums):
            return
        if step >= len(self.sums):
            self.sums = np.concatenate([self.sums, np.zeros_like(self.sums)])
        reach = min(step, len(self.terms))
        self.sums[step - reach : step] += self.factor(step_size) * self.terms[-reach:]

    def factor(self, step_size: Any) -> Any:
        return {"adam": step_size, "momentum": 1.0, "nesterov": self._optimizer.momentum}[
            self._optimizer.kind
        ]

    def restore(self, sums: np.ndarray) -> None:
        """`sums` are those of every step so far."""
        self.sums = np.concatenate([sums, np.zeros_like(self.sums)])

    def catch_up(self, blocks: torch.Tensor, settled_at: np.ndarray, step: int) -> None:
        """Brings `[rows, 1 + states, width]` blocks, each as of its `settled_at`, up to `step`."""
        if not len(self.sums):
            return

        def per_row(values: np.ndarray) -> torch.Tensor:
            return to_device(values[:, None], blocks.device).to(blocks.dtype)

        weights, *states = blocks.unbind(1)
        a, b = self.sums[settled_at].T
        if self._optimizer.kind == "adam":
            floor = np.divide(self._optimizer.epsilon * a, b, out=np.ones_like(a), where=b > 0)
            weights -= per_row(a) * states[0] / (states[1].sqrt() + per_row(floor))
        else:
            weights += per_row(a) * states[0]
        for state, decay in zip(states, self._decays, strict=False):
            state *= per_row(decay ** (step - settled_at))
