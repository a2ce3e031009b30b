"""A pass through the dense layers, written down once as calls to kernels, and then run at every step.

A thread takes a stretch of the batch's rows through one layer after another, forward and back, while they are
in its cache. Only what needs all rows, such as a large weight's gradient, makes the threads meet.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ctrforge.engines.embedded.cpu.kernels.calls import CALL_WORDS, run_tasks
from ctrforge.engines.embedded.cpu.kernels.gemm import BLOCK_ROWS
from ctrforge.engines.embedded.cpu.kernels.routing import sum_rows
from ctrforge.jit.decorators import Native
from ctrforge.jit.simd import LANES

_FLOAT_BYTES = 4
# Sums over the rows are taken in parts. Their size follows from the batch alone, and so does every rounding.
_LEAST_PART_ROWS, _MOST_PART_ROWS, _USUAL_PARTS = 16, 128, 16
_COLUMNS_SUMMED_TOGETHER = 2048


@dataclass(frozen=True)
class Varying:
    """An argument that grows with the number of a stretch's first example, or with its count of examples."""

    fixed: int = 0
    by_first: int = 0
    by_count: int = 0
    memory: torch.Tensor | None = None


# A tensor stands for its address.
Argument = int | torch.Tensor | Varying


class _Call(NamedTuple):
    words: np.ndarray  # [CALL_WORDS, 3], with the three terms of a `Varying`
    in_parts: bool = False


def rows_of(values: torch.Tensor) -> Varying:
    """The address of a stretch's rows, in a tensor with one row for each example."""
    return Varying(values.data_ptr(), by_first=values.stride(0) * _FLOAT_BYTES, memory=values)


def matrix(values: torch.Tensor, width: int | None = None) -> tuple[Varying, int]:
    """The same, and their stride. With a `width`, each example is cut into several rows."""
    if width in (None, values.shape[1]):
        return rows_of(values), values.stride(0)
    assert width is not None
    assert values.is_contiguous()
    return rows_of(values), width


def count(per_example: int = 1) -> Varying:
    return Varying(by_count=per_example)


def first(per_example: int = 1) -> Varying:
    return Varying(by_first=per_example)


class Program:
    def __init__(self, examples: int, threads: int, training: bool) -> None:
        self.examples, self.threads, self.training = examples, threads, training
        self._part_rows = min(
            max(examples // _USUAL_PARTS // LANES * LANES, _LEAST_PART_ROWS), _MOST_PART_ROWS
        )
        self._parts = -(-examples // self._part_rows)
        self._stages: list[Callable[[], None]] = []
        self._on_rows: list[_Call] = []
        self._before: list[_Call] = []
        # With where each falls among those that share a result, so that every thread gets some of each.
        self._after: list[tuple[float, _Call]] = []
        self._memory: list[torch.Tensor | None] = []
        self._wants_long_stretches = False

    def on_rows(self, kernel: Native, *arguments: Argument) -> None:
        self._on_rows.append(_Call(self._words(kernel, arguments)))

    def prefer_long_stretches(self) -> None:
        """For a call that reads more than the cache holds, whatever its count of rows."""
        self._wants_long_stretches = True

    def sum_over_rows(self, total: torch.Tensor, kernel: Native, *arguments: Argument | None) -> None:
        """The kernel writes a part's sum to the argument given as None. `total` is ready after the run."""
        total, width = total.view(-1), -(-total.numel() // self._part_rows) * self._part_rows
        sums = torch.empty((self._parts, width), dtype=torch.float32)
        own = Varying(sums.data_ptr(), by_first=width // self._part_rows * _FLOAT_BYTES, memory=sums)
        self._on_rows.append(_Call(self._words(kernel, [own if a is None else a for a in arguments]), True))
        pieces = zip(
            *(t.split(_COLUMNS_SUMMED_TOGETHER) for t in (sums[0, : len(total)], total)), strict=True
        )
        self.afterwards(sum_rows, [(self._parts, len(piece), some, width, piece) for some, piece in pieces])

    def beforehand(self, kernel: Native, calls: Sequence[Sequence[Argument]]) -> None:
        self._before += [_Call(self._words(kernel, arguments)) for arguments in calls]

    def afterwards(self, kernel: Native, calls: Sequence[Sequence[Argument]]) -> None:
        self._after += [
            ((number + 0.5) / len(calls), _Call(self._words(kernel, arguments)))
            for number, arguments in enumerate(calls)
        ]

    def in_python(self, function: Callable[[], None]) -> None:
        """It is called when all rows have come this far."""
        self._end_stretches()
        self._stages.append(function)

    def finish(self) -> None:
        self._end_stretches()
        after = [call for _, call in sorted(self._after, key=lambda placed: placed[0])]
        self._stages = [*self._apart(self._before), *self._stages, *self._apart(after)]

    def run(self) -> None:
        for stage in self._stages:
            stage()

    def _words(self, kernel: Native, arguments: Sequence[Argument]) -> np.ndarray:
        assert len(arguments) == kernel.parameter_count
        words = np.zeros((CALL_WORDS, 3), np.int64)
        words[0, 0] = kernel.compiled.address
        for place, argument in enumerate(arguments, start=1):
            if isinstance(argument, torch.Tensor):
                argument = Varying(argument.data_ptr(), memory=argument)
            if isinstance(argument, Varying):
                words[place] = argument.fixed, argument.by_first, argument.by_count
                self._memory.append(argument.memory)
            else:
                words[place, 0] = argument
        return words

    def _apart(self, calls: Sequence[_Call]) -> list[Callable[[], None]]:
        return [self._stage([call.words[None, :, 0] for call in calls])] if calls else []

    def _end_stretches(self) -> None:
        if not self._on_rows:
            return
        most = BLOCK_ROWS // self._part_rows if self._wants_long_stretches else 1
        stretches = min(-(-self._parts // (most * self.threads)) * self.threads, self._parts)
        edges = np.minimum(
            np.arange(stretches + 1) * self._parts // stretches * self._part_rows, self.examples
        )
        self._stages.append(
            self._stage(list(map(self._calls_between, edges[:-1].tolist(), edges[1:].tolist())))
        )
        self._on_rows = []

    def _calls_between(self, start: int, stop: int) -> np.ndarray:
        whole = np.array([(1, start, stop - start)])
        parts = np.array(
            [(1, top, min(self._part_rows, stop - top)) for top in range(start, stop, self._part_rows)]
        )
        return np.concatenate([(parts if call.in_parts else whole) @ call.words.T for call in self._on_rows])

    def _stage(self, tasks: Sequence[np.ndarray]) -> Any:
        starts = np.cumsum([0, *map(len, tasks)])
        return functools.partial(run_tasks, np.concatenate(tasks), starts, min(self.threads, len(tasks)))
