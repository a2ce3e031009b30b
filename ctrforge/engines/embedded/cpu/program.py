"""A pass through the dense layers, recorded once as calls to kernels, and then replayed at every step.

The batch is cut into chunks of rows. A thread takes one chunk through all the layers, forward and backward,
while the chunk is in its cache. The threads synchronise only for work that needs all rows, such as a large
weight's gradient.
"""

import functools
import itertools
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
# A sum over the batch is taken in parts. Their size depends on the batch size alone, so the rounding is the
# same for any number of threads.
_MIN_PART_ROWS, _MAX_PART_ROWS, _USUAL_PARTS = 16, 128, 16
_COLUMNS_SUMMED_TOGETHER = 2048


@dataclass(frozen=True)
class ChunkArgument:
    """A kernel's argument whose value depends on the chunk of the batch that the kernel is called for.

    Its value is `fixed + per_first_example * (the chunk's first example) + per_example * (the chunk's number
    of examples)`.
    """

    fixed: int = 0
    per_first_example: int = 0
    per_example: int = 0
    # The tensor that the argument points into, which must stay allocated.
    memory: torch.Tensor | None = None


# A kernel's argument. A tensor is passed as its address.
Argument = int | torch.Tensor | ChunkArgument


class _Call(NamedTuple):
    """One recorded call: a kernel's address and its arguments."""

    words: np.ndarray  # [CALL_WORDS, 3], with the three terms of each `ChunkArgument`
    per_part: bool = False  # whether it is made once for each part of a sum, not once for each chunk


def row_pointer(values: torch.Tensor) -> ChunkArgument:
    """Returns the argument that points to a chunk's first row in `values`, which has a row per example."""
    return ChunkArgument(values.data_ptr(), per_first_example=values.stride(0) * _FLOAT_BYTES, memory=values)


def pointer_and_stride(values: torch.Tensor, width: int | None = None) -> tuple[ChunkArgument, int]:
    """Returns the two arguments that pass a chunk of `values` as a matrix: its pointer and row stride.

    With `width`, each example's values are viewed as several rows of that width.
    """
    if width in (None, values.shape[1]):
        return row_pointer(values), values.stride(0)
    assert width is not None
    assert values.is_contiguous()
    return row_pointer(values), width


def row_count(rows_per_example: int = 1) -> ChunkArgument:
    """Returns the argument that holds a chunk's number of rows."""
    return ChunkArgument(per_example=rows_per_example)


def first_row(rows_per_example: int = 1) -> ChunkArgument:
    """Returns the argument that holds the index of a chunk's first row in the batch."""
    return ChunkArgument(per_first_example=rows_per_example)


class Program:
    """A recorded list of kernel calls for batches of one size, which `run` replays on all threads.

    Add the calls in order, and call `finish` once before the first `run`. A run makes the prologue's calls,
    then the row calls and Python calls in the order they were added, and then the epilogue's calls.
    """

    def __init__(self, examples: int, threads: int, training: bool) -> None:
        self.examples = examples
        self.threads = threads
        self.training = training
        self._part_rows = min(max(examples // _USUAL_PARTS // LANES * LANES, _MIN_PART_ROWS), _MAX_PART_ROWS)
        self._parts = -(-examples // self._part_rows)
        self._stages: list[Callable[[], None]] = []
        self._row_calls: list[_Call] = []
        self._prologue: list[_Call] = []
        # Each call comes with its position, from 0 to 1, among the calls that were added with it. Sorting by
        # that position interleaves the results, so every thread computes a share of each.
        self._epilogue: list[tuple[float, _Call]] = []
        self._kept_alive: list[torch.Tensor | None] = []
        self._wants_large_chunks = False

    def add_row_call(self, kernel: Native, *arguments: Argument) -> None:
        """Records a call that is made for each chunk of the batch's rows."""
        self._row_calls.append(_Call(self._encode(kernel, arguments)))

    def prefer_large_chunks(self) -> None:
        """Asks for larger chunks, for a kernel that reads more than the cache holds at every call."""
        self._wants_large_chunks = True

    def add_reduction(self, total: torch.Tensor, kernel: Native, *arguments: Argument | None) -> None:
        """Records a sum over the batch's rows, which is in `total` after each run.

        The kernel is called for each part of the batch, and writes that part's sum to the argument given as
        None.
        """
        total = total.view(-1)
        width = -(-total.numel() // self._part_rows) * self._part_rows
        sums = torch.empty((self._parts, width), dtype=torch.float32)
        bytes_per_example = width // self._part_rows * _FLOAT_BYTES
        part_sum = ChunkArgument(sums.data_ptr(), per_first_example=bytes_per_example, memory=sums)
        words = self._encode(kernel, [part_sum if argument is None else argument for argument in arguments])
        self._row_calls.append(_Call(words, per_part=True))

        sources = sums[0, : len(total)].split(_COLUMNS_SUMMED_TOGETHER)
        targets = total.split(_COLUMNS_SUMMED_TOGETHER)
        self.add_epilogue(
            sum_rows,
            [
                (self._parts, len(target), source, width, target)
                for source, target in zip(sources, targets, strict=True)
            ],
        )

    def add_prologue(self, kernel: Native, calls: Sequence[Sequence[Argument]]) -> None:
        """Records independent calls that are made in parallel before any row call."""
        self._prologue += [_Call(self._encode(kernel, arguments)) for arguments in calls]

    def add_epilogue(self, kernel: Native, calls: Sequence[Sequence[Argument]]) -> None:
        """Records independent calls that are made in parallel after all row calls."""
        self._epilogue += [
            ((number + 0.5) / len(calls), _Call(self._encode(kernel, arguments)))
            for number, arguments in enumerate(calls)
        ]

    def add_python_call(self, function: Callable[[], None]) -> None:
        """Records a Python function, which is called once all rows have passed the calls before it."""
        self._flush_row_calls()
        self._stages.append(function)

    def finish(self) -> None:
        """Ends the recording, and puts the stages in the order in which they run."""
        self._flush_row_calls()
        after = [call for _, call in sorted(self._epilogue, key=lambda placed: placed[0])]
        self._stages = [
            *self._independent_stage(self._prologue),
            *self._stages,
            *self._independent_stage(after),
        ]

    def run(self) -> None:
        for stage in self._stages:
            stage()

    def _encode(self, kernel: Native, arguments: Sequence[Argument]) -> np.ndarray:
        """Returns a call's words as a `[CALL_WORDS, 3]` array of `ChunkArgument` terms."""
        assert len(arguments) == kernel.parameter_count
        words = np.zeros((CALL_WORDS, 3), np.int64)
        words[0, 0] = kernel.compiled.address
        for position, argument in enumerate(arguments, start=1):
            if isinstance(argument, torch.Tensor):
                argument = ChunkArgument(argument.data_ptr(), memory=argument)
            if isinstance(argument, ChunkArgument):
                words[position] = argument.fixed, argument.per_first_example, argument.per_example
                self._kept_alive.append(argument.memory)
            else:
                words[position, 0] = argument
        return words

    def _independent_stage(self, calls: Sequence[_Call]) -> list[Callable[[], None]]:
        """Returns a stage in which each call is a task, or no stage if there are no calls."""
        return [self._stage([call.words[None, :, 0] for call in calls])] if calls else []

    def _flush_row_calls(self) -> None:
        """Turns the pending row calls into a stage, with one task for each chunk of rows."""
        if not self._row_calls:
            return
        max_parts = BLOCK_ROWS // self._part_rows if self._wants_large_chunks else 1
        chunks = min(-(-self._parts // (max_parts * self.threads)) * self.threads, self._parts)
        edges = np.minimum(np.arange(chunks + 1) * self._parts // chunks * self._part_rows, self.examples)
        tasks = [self._chunk_calls(start, stop) for start, stop in itertools.pairwise(edges.tolist())]
        self._stages.append(self._stage(tasks))
        self._row_calls = []

    def _chunk_calls(self, start: int, stop: int) -> np.ndarray:
        """Returns the words of the pending row calls, evaluated for the examples `start` to `stop`."""
        whole = np.array([(1, start, stop - start)])
        parts = np.array(
            [(1, top, min(self._part_rows, stop - top)) for top in range(start, stop, self._part_rows)]
        )
        return np.concatenate(
            [(parts if call.per_part else whole) @ call.words.T for call in self._row_calls]
        )

    def _stage(self, tasks: Sequence[np.ndarray]) -> Any:
        """Returns a function that runs these tasks in parallel."""
        starts = np.cumsum([0, *map(len, tasks)])
        return functools.partial(run_tasks, np.concatenate(tasks), starts, min(self.threads, len(tasks)))
