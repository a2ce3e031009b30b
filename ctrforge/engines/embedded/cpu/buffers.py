"""Memory that every step reuses, and the operation that merely moves values within it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ctrforge.engines.embedded.cpu.kernels.arithmetic import multiply
from ctrforge.engines.embedded.cpu.kernels.routing import move_runs
from ctrforge.engines.embedded.cpu.program import Program, count, matrix
from ctrforge.engines.embedded.forward import Context

# By layer.
Contexts = Mapping[str, Context]


def floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32)


def constants(value: float, width: int) -> torch.Tensor:
    return floats(width).fill_(value)


def runs_in(*columns: np.ndarray) -> list[tuple[int, int]]:
    """The start and length of each stretch over which all the arrays count up by one."""
    breaks = np.any([np.diff(values) != 1 for values in columns], axis=0)
    starts = np.flatnonzero(np.r_[True, breaks])[: len(columns[0])]
    return list(zip(starts.tolist(), np.diff(starts, append=len(columns[0])).tolist(), strict=True))


@dataclass(frozen=True)
class Parameters:
    """A layer's views of the dense weights and of their gradients."""

    weights: Sequence[torch.Tensor]
    gradients: Sequence[torch.Tensor]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor's values and gradient, one row per example. It can be some columns of a wider one."""

    value: torch.Tensor
    gradient: torch.Tensor
    needs_gradient: bool
    # The gradient's columns that the program has written so far.
    written: np.ndarray

    @classmethod
    def new(cls, examples: int, width: int, needs_gradient: bool) -> "Buffer":
        gradient = floats(examples if needs_gradient else 0, width)
        return cls(floats(examples, width), gradient, needs_gradient, np.zeros(width, bool))

    @property
    def width(self) -> int:
        return len(self.written)

    def columns(self, start: int, length: int) -> "Buffer":
        own = slice(start, start + length)
        return Buffer(self.value[:, own], self.gradient[:, own], self.needs_gradient, self.written[own])

    def must_add(self, program: Program) -> bool:
        """Ask before writing the gradient: its first writer overwrites, and later ones add."""
        if has_gradient := bool(self.written.any()):
            self.complete(program)
        self.written[:] = True
        return has_gradient

    def complete(self, program: Program) -> None:
        """Zeros the gradient's columns that nothing has written."""
        missing = np.flatnonzero(~self.written)
        for start, length in runs_in(missing):
            zeros, target = constants(0, length), self.columns(missing[start], length).gradient
            program.on_rows(multiply, count(), length, zeros, 0, zeros, 0, *matrix(target), False)
        self.written[:] = True


class Operation(ABC):
    """Writes its part of a program."""

    outputs: list[Buffer]

    def prepare(self, contexts: Contexts) -> None:  # noqa: B027
        """Called before each run."""

    @abstractmethod
    def forward(self, program: Program) -> None: ...

    @abstractmethod
    def backward(self, program: Program) -> None:
        """Called if an output has a gradient, which it may overwrite."""


class Gather(Operation):
    """Any chain of Reshape, Slice and Concat, as one copy from each buffer that it draws on."""

    def __init__(self, sources: list[tuple[Buffer, np.ndarray, np.ndarray]], output: Buffer) -> None:
        """Each source comes with its own columns, and the output columns that they go to."""
        self.outputs = [output]
        self._sources = [
            (buffer, [(int(columns[n]), int(places[n]), length) for n, length in runs_in(columns, places)])
            for buffer, columns, places in sources
        ]

    def forward(self, program: Program) -> None:
        for buffer, runs in self._sources:
            _move(program, buffer.value, self.outputs[0].value, [(*run, False) for run in runs])

    def backward(self, program: Program) -> None:
        for buffer, runs in self._sources:
            if buffer.needs_gradient:
                back = [
                    (place, column, length, buffer.columns(column, length).must_add(program))
                    for column, place, length in runs
                ]
                _move(program, self.outputs[0].gradient, buffer.gradient, back)


def _move(
    program: Program, source: torch.Tensor, target: torch.Tensor, runs: list[tuple[int, int, int, bool]]
) -> None:
    program.on_rows(move_runs, count(), *matrix(source), *matrix(target), torch.tensor(runs), len(runs))
