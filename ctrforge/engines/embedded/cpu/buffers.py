"""The buffers that every step reuses, the base class of operations on them, and the copy between them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ctrforge.engines.embedded.cpu.kernels.arithmetic import multiply
from ctrforge.engines.embedded.cpu.kernels.routing import move_runs
from ctrforge.engines.embedded.cpu.program import Program, pointer_and_stride, row_count
from ctrforge.engines.embedded.forward import Context

# The context of one forward pass, by layer name.
Contexts = Mapping[str, Context]


def floats(*shape: int) -> torch.Tensor:
    """Returns an uninitialised float32 tensor."""
    return torch.empty(shape, dtype=torch.float32)


def constants(value: float, width: int) -> torch.Tensor:
    """Returns a float32 vector filled with `value`."""
    return floats(width).fill_(value)


def consecutive_runs(*columns: np.ndarray) -> list[tuple[int, int]]:
    """Returns the start and length of each run of positions over which all the arrays count up by one."""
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
    """A tensor's values and gradient, with one row per example. It may be a view of a wider buffer."""

    value: torch.Tensor
    gradient: torch.Tensor
    needs_gradient: bool
    # For each column, whether the program recorded so far writes its gradient.
    written: np.ndarray

    @classmethod
    def new(cls, examples: int, width: int, needs_gradient: bool) -> "Buffer":
        gradient = floats(examples if needs_gradient else 0, width)
        return cls(floats(examples, width), gradient, needs_gradient, np.zeros(width, bool))

    @property
    def width(self) -> int:
        return len(self.written)

    def columns(self, start: int, length: int) -> "Buffer":
        """Returns a buffer that is a view of `length` of these columns."""
        selected = slice(start, start + length)
        return Buffer(
            self.value[:, selected], self.gradient[:, selected], self.needs_gradient, self.written[selected]
        )

    def shares_memory_with(self, other: "Buffer") -> bool:
        return self.value.untyped_storage().data_ptr() == other.value.untyped_storage().data_ptr()

    def begin_gradient_write(self, program: Program) -> bool:
        """Marks the gradient as written, and returns whether the caller must add to it.

        The first operation that writes a gradient overwrites it, and later ones add.
        """
        has_gradient = bool(self.written.any())
        if has_gradient:
            self.zero_unwritten_gradient(program)
        self.written[:] = True
        return has_gradient

    def zero_unwritten_gradient(self, program: Program) -> None:
        """Records calls that set to zero the gradient's columns that no operation has written."""
        missing = np.flatnonzero(~self.written)
        for start, length in consecutive_runs(missing):
            zeros = constants(0, length)
            target = self.columns(missing[start], length).gradient
            program.add_row_call(
                multiply, row_count(), length, zeros, 0, zeros, 0, *pointer_and_stride(target), False
            )
        self.written[:] = True


class Operation(ABC):
    """One or more fused layers, which record their forward and backward passes in a `Program`."""

    outputs: list[Buffer]

    def prepare(self, contexts: Contexts) -> None:  # noqa: B027
        """Takes what changes between steps, such as a dropout mask. It is called before each run."""

    @abstractmethod
    def forward(self, program: Program) -> None:
        """Records the calls that compute the outputs."""

    @abstractmethod
    def backward(self, program: Program) -> None:
        """Records the calls that compute the gradients of the inputs and weights.

        It is called only if an output has a gradient. The calls may overwrite that gradient.
        """


class Gather(Operation):
    """Any chain of Reshape, Slice and Concat, done as one copy from each buffer that it reads."""

    def __init__(self, sources: list[tuple[Buffer, np.ndarray, np.ndarray]], output: Buffer) -> None:
        """Each source is a buffer, the columns to read from it, and the output's columns that they go to."""
        self.outputs = [output]
        self._sources = [
            (
                buffer,
                [
                    (int(columns[n]), int(targets[n]), length)
                    for n, length in consecutive_runs(columns, targets)
                ],
            )
            for buffer, columns, targets in sources
        ]

    def forward(self, program: Program) -> None:
        for buffer, runs in self._sources:
            _add_move(program, buffer.value, self.outputs[0].value, [(*run, False) for run in runs])

    def backward(self, program: Program) -> None:
        for buffer, runs in self._sources:
            if buffer.needs_gradient:
                backward_runs = [
                    (
                        target_column,
                        column,
                        length,
                        buffer.columns(column, length).begin_gradient_write(program),
                    )
                    for column, target_column, length in runs
                ]
                _add_move(program, self.outputs[0].gradient, buffer.gradient, backward_runs)


def _add_move(
    program: Program, source: torch.Tensor, target: torch.Tensor, runs: list[tuple[int, int, int, bool]]
) -> None:
    """Records a copy of runs of columns. A run is (source column, target column, length, whether to add)."""
    program.add_row_call(
        move_runs,
        row_count(),
        *pointer_and_stride(source),
        *pointer_and_stride(target),
        torch.tensor(runs),
        len(runs),
    )
