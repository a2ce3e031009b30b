"""A pass through the dense layers, recorded once as calls to kernels, and then replayed at every step.

The batch is cut into chunks of rows. A thread takes one chunk through all the layers, forward and backward,
while the chunk is in its cache. The threads synchronise only for work that needs all rows, such as a large
weight's gradient.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch

from ctrforge.engines.embedded.cpu.blocking import WeightGradient, cut_into_blocks
from ctrforge.engines.embedded.cpu.kernels.calls import CALL_WORDS, run_tasks
from ctrforge.engines.embedded.cpu.kernels.gemm import BLOCK_ROWS, gemm_transposed_left
from ctrforge.engines.embedded.cpu.kernels.routing import sum_rows
from ctrforge.jit.decorators import Native
from ctrforge.jit.simd import LANES

_FLOAT_BYTES = 4
# A sum over the batch is taken in parts. Their size depends on the batch size alone, so the rounding is the
# same for any number of threads.
_MIN_PART_ROWS, _MAX_PART_ROWS, _USUAL_PARTS = 16, 128, 16
_COLUMNS_SUMMED_TOGETHER = 2048
# Chunks are smaller than parts only if whole parts would keep less than this share of the threads busy.
_MIN_BUSY_SHARE = 0.8
_MIN_CHUNK_ROWS = 32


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

    terms: np.ndarray  # [CALL_WORDS, 3], with the three terms of each `ChunkArgument`
    memory: dict[int, torch.Tensor]  # the tensors that the words point into, by position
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
    """A recorded list of kernel calls for batches of one size, which `run` replays on `threads` threads.

    Add the calls in order, and call `finish` once before the first `run`. A run makes the prologue's calls,
    then the row calls and Python calls in the order they were added, and then ends the sums over the batch.
    `max_chunk_rows` bounds the chunks and the parts of sums, for examples that take much memory.
    """

    def __init__(self, examples: int, threads: int, training: bool, max_chunk_rows: int = BLOCK_ROWS) -> None:
        self.examples = examples
        self.threads = threads
        self.training = training
        self._max_chunk_rows = max_chunk_rows
        usual_rows = min(examples // _USUAL_PARTS // LANES * LANES, _MAX_PART_ROWS, max_chunk_rows)
        self._part_rows = max(usual_rows, _MIN_PART_ROWS)
        self._parts = -(-examples // self._part_rows)
        # If whole parts would leave threads idle, chunks are cut without regard to them. The parts of each
        # sum are then computed after all chunks.
        busy_share = self._parts / (-(-self._parts // threads) * threads)
        self.defers_sums = busy_share < _MIN_BUSY_SHARE and self._part_rows > _MIN_CHUNK_ROWS
        self._stages: list[Callable[[], None]] = []
        # The calls are kept after `finish`, because they keep the memory that they point into allocated.
        self._prologue: list[_Call] = []
        # Runs of row calls, with the Python calls that lie between them.
        self._passes: list[list[_Call] | Callable[[], None]] = []
        self._deferred: list[_Call] = []
        self._weight_gradients: list[WeightGradient] = []
        self._sums: list[list[_Call]] = []
        self._temporaries: set[int] = set()
        self._wants_large_chunks = False

    def add_row_call(self, kernel: Native, *arguments: Argument) -> None:
        """Records a call that is made for each chunk of the batch's rows."""
        self._row_calls().append(_encode(kernel, arguments))

    def prefer_large_chunks(self) -> None:
        """Asks for larger chunks, for a kernel that reads more than the cache holds at every call."""
        self._wants_large_chunks = True

    def declare_temporary(self, values: torch.Tensor) -> None:
        """Declares that only this program's calls use the memory of `values`, and only within one run.

        Where it can, a thread then reuses the same rows for all its chunks, so that they stay in its cache.
        """
        self._temporaries.add(_storage(values))

    def temporary(self, *shape: int) -> torch.Tensor:
        """Returns a new temporary tensor, which has this shape for each example."""
        values = torch.empty((self.examples, *shape), dtype=torch.float32)
        self.declare_temporary(values)
        return values

    def add_reduction(self, total: torch.Tensor, kernel: Native, *arguments: Argument | None) -> None:
        """Records a sum over the batch's rows, which is in `total` after each run.

        The kernel is called for each part of the batch, and writes that part's sum to the argument given as
        None. With `defers_sums` it is called after all row calls, so those must not overwrite its inputs.
        """
        total = total.view(-1)
        width = -(-total.numel() // self._part_rows) * self._part_rows
        sums = torch.empty((self._parts, width), dtype=torch.float32)
        bytes_per_example = width // self._part_rows * _FLOAT_BYTES
        part_sum = ChunkArgument(sums.data_ptr(), per_first_example=bytes_per_example, memory=sums)
        call = _encode(kernel, [part_sum if argument is None else argument for argument in arguments])
        (self._deferred if self.defers_sums else self._row_calls()).append(call._replace(per_part=True))

        sources = sums[0, : len(total)].split(_COLUMNS_SUMMED_TOGETHER)
        targets = total.split(_COLUMNS_SUMMED_TOGETHER)
        self._sums.append(
            [
                _encode(sum_rows, (self._parts, len(target), source, width, target))
                for source, target in zip(sources, targets, strict=True)
            ]
        )

    def add_weight_gradient(self, product: WeightGradient) -> None:
        """Records a large weight's gradient, which is computed in blocks after all row calls."""
        self._weight_gradients.append(product)

    def add_prologue(self, kernel: Native, calls: Sequence[Sequence[Argument]]) -> None:
        """Records independent calls that are made in parallel before any row call."""
        self._prologue += [_encode(kernel, arguments) for arguments in calls]

    def add_python_call(self, function: Callable[[], None]) -> None:
        """Records a Python function, which is called once all rows have passed the calls before it."""
        self._passes.append(function)

    def finish(self) -> None:
        """Ends the recording, and cuts the calls into stages of parallel tasks."""
        blocks = [
            list(map(_weight_gradient_call, cut))
            for cut in cut_into_blocks(self._weight_gradients, self.threads)
        ]
        for call in itertools.chain(self._deferred, *blocks):
            self._temporaries -= {_storage(values) for values in call.memory.values()}
        if len(self._passes) > 1:
            self._temporaries.clear()

        self._add_stage(_tasks(self._prologue))
        for calls in self._passes:
            if callable(calls):
                self._stages.append(calls)
            else:
                self._add_stage(self._chunk_tasks(calls))
        if self._deferred:
            starts = range(0, self.examples, self._part_rows)
            parts = [_words(self._deferred, top, min(self._part_rows, self.examples - top)) for top in starts]
            self._add_stage(_interleaved([_interleaved(list(map(_tasks, blocks))), parts]))
            blocks = []
        self._add_stage(_interleaved(list(map(_tasks, [*blocks, *self._sums]))))

    def run(self) -> None:
        for stage in self._stages:
            stage()

    def _row_calls(self) -> list[_Call]:
        """Returns the row calls since the last Python call."""
        if not self._passes or callable(self._passes[-1]):
            self._passes.append([])
        return cast(list[_Call], self._passes[-1])

    def _chunk_edges(self) -> list[int]:
        """Returns the first example of each chunk, followed by the number of examples."""
        if self.defers_sums:
            rounds = -(-self.examples // (self._max_chunk_rows * self.threads))
            chunks = min(rounds * self.threads, self.examples // _MIN_CHUNK_ROWS)
            return [self.examples * chunk // chunks for chunk in range(chunks + 1)]
        max_parts = max(self._max_chunk_rows // self._part_rows, 1) if self._wants_large_chunks else 1
        chunks = min(-(-self._parts // (max_parts * self.threads)) * self.threads, self._parts)
        return [min(n * self._parts // chunks * self._part_rows, self.examples) for n in range(chunks + 1)]

    def _chunk_tasks(self, calls: Sequence[_Call]) -> list[np.ndarray]:
        """Returns for each chunk of rows the words of these calls."""
        chunks = list(itertools.pairwise(self._chunk_edges()))
        worker_rows = max(stop - start for start, stop in chunks)
        has_room = worker_rows * min(self.threads, len(chunks)) <= self.examples
        terms = np.stack([call.terms for call in calls])
        # The bytes for each example of the arguments that point into a worker's own rows.
        reused = np.zeros((len(calls), CALL_WORDS), np.int64)
        for number, call in enumerate(calls if has_room else ()):
            for position, values in call.memory.items():
                if _storage(values) in self._temporaries:
                    reused[number, position] = call.terms[position, 1]

        tasks = []
        for start, stop in chunks:
            whole = [(start, stop - start)]
            parts = [(top, min(self._part_rows, stop - top)) for top in range(start, stop, self._part_rows)]
            numbers, tops, sizes = np.array(
                [(n, *rows) for n, call in enumerate(calls) for rows in (parts if call.per_part else whole)]
            ).T
            fixed, per_first_example, per_example = terms[numbers].transpose(2, 0, 1)
            words = fixed + per_first_example * tops[:, None] + per_example * sizes[:, None]
            tasks.append(np.stack([words - reused[numbers] * start, reused[numbers] * worker_rows], axis=1))
        return tasks

    def _add_stage(self, tasks: Sequence[np.ndarray]) -> None:
        """Adds a stage that runs these tasks in parallel, unless there are none."""
        if tasks:
            starts = np.cumsum([0, *map(len, tasks)])
            workers = min(self.threads, len(tasks))
            self._stages.append(functools.partial(run_tasks, np.concatenate(tasks), starts, workers))


def _storage(values: torch.Tensor) -> int:
    """Returns a number that all views of one tensor share."""
    return values.untyped_storage().data_ptr()


def _encode(kernel: Native, arguments: Sequence[Argument]) -> _Call:
    assert len(arguments) == kernel.parameter_count
    call = _Call(np.zeros((CALL_WORDS, 3), np.int64), {})
    call.terms[0, 0] = kernel.compiled.address
    for position, argument in enumerate(arguments, start=1):
        if isinstance(argument, torch.Tensor):
            argument = ChunkArgument(argument.data_ptr(), memory=argument)
        if not isinstance(argument, ChunkArgument):
            argument = ChunkArgument(argument)
        call.terms[position] = argument.fixed, argument.per_first_example, argument.per_example
        if argument.memory is not None:
            call.memory[position] = argument.memory
    return call


def _weight_gradient_call(block: WeightGradient) -> _Call:
    matrices = [word for matrix in (block.x, block.dy, block.gradient) for word in (matrix, matrix.stride(0))]
    return _encode(gemm_transposed_left, (block.x.shape[1], *block.dy.shape, *matrices))


def _words(calls: Sequence[_Call], first_example: int, examples: int) -> np.ndarray:
    """Returns a task that makes these calls for some examples, and is the same for every worker."""
    words = np.stack([call.terms for call in calls]) @ (1, first_example, examples)
    return np.stack([words, np.zeros_like(words)], axis=1)


def _tasks(calls: Sequence[_Call]) -> list[np.ndarray]:
    """Returns a task for each of some calls that don't depend on a chunk."""
    return [_words([call], 0, 0) for call in calls]


def _interleaved(groups: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Merges groups of tasks so that each is spread evenly, and every thread starts with a share of each."""
    placed = [((n + 0.5) / len(group), task) for group in groups for n, task in enumerate(group)]
    return [task for _, task in sorted(placed, key=lambda pair: pair[0])]
