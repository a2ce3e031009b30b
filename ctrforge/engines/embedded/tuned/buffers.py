"""Memory that every step reuses, and the steps that merely move values within it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ctrforge.engines.embedded.forward import Context
from ctrforge.engines.embedded.kernels.routing import move_runs

# By layer.
Contexts = Mapping[str, Context]


def floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32)


@dataclass(frozen=True)
class Parameters:
    """A layer's views of the dense weights and of their gradients."""

    weights: Sequence[torch.Tensor]
    gradients: Sequence[torch.Tensor]


class Buffer:
    """A tensor's values and gradient, one row per example."""

    def __init__(self, examples: int, width: int, needs_gradient: bool) -> None:
        self.value = floats(examples, width)
        self.gradient = floats(examples if needs_gradient else 0, width)
        self.needs_gradient = needs_gradient
        self.has_gradient = False
        self.times_gathered = np.zeros(width, np.int64)
        # Only Gathers read it, each column once, so each can write its own part of the gradient.
        self.is_parted = False

    def must_add(self) -> bool:
        """Ask before writing the gradient: a step's first writer overwrites, and later ones add."""
        written, self.has_gradient = self.has_gradient, True
        return written

    def receive(self, gradient: torch.Tensor) -> None:
        target = self.gradient.view(gradient.shape)
        if self.must_add():
            target += gradient
        else:
            target.copy_(gradient)

    def receive_product(self, gradient: torch.Tensor, factor: torch.Tensor) -> None:
        if not self.needs_gradient:
            return
        if self.must_add():
            self.gradient.addcmul_(gradient, factor)
        else:
            torch.mul(gradient, factor, out=self.gradient)


class Operation(ABC):
    outputs: list[Buffer]

    @abstractmethod
    def forward(self, contexts: Contexts) -> None: ...

    @abstractmethod
    def backward(self, contexts: Contexts) -> None:
        """Called if an output has a gradient, which it may overwrite."""


class Gather(Operation):
    """Any chain of Reshape, Slice and Concat, as one copy from each buffer that it draws on."""

    def __init__(self, sources: list[tuple[Buffer, np.ndarray, np.ndarray]], output: Buffer) -> None:
        """Each source comes with its own columns, and the output columns that they go to."""
        self.outputs = [output]
        self._sources = []
        for buffer, columns, places in sources:
            starts = np.flatnonzero(np.r_[True, (np.diff(columns) != 1) | (np.diff(places) != 1)])
            there = np.stack([columns[starts], places[starts], np.diff(starts, append=len(columns))], axis=1)
            self._sources.append((buffer, there, np.ascontiguousarray(there[:, [1, 0, 2]])))
            np.add.at(buffer.times_gathered, columns, 1)

    def forward(self, contexts: Contexts) -> None:
        for buffer, there, _ in self._sources:
            move_runs(buffer.value.numpy(), self.outputs[0].value.numpy(), there, False)

    def backward(self, contexts: Contexts) -> None:
        for buffer, _, back in self._sources:
            if buffer.needs_gradient:
                if not buffer.must_add() and not buffer.is_parted:
                    buffer.gradient.zero_()
                move_runs(
                    self.outputs[0].gradient.numpy(), buffer.gradient.numpy(), back, not buffer.is_parted
                )
