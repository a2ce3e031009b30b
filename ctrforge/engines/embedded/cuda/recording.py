"""Records the training step once as a CUDA graph and replays it, so that the host never waits for the GPU."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from ctrforge.engines.embedded.cuda.batches import Layout, PackedBatch
from ctrforge.engines.embedded.cuda.embedder import TritonEmbedder
from ctrforge.engines.embedded.cuda.operations import DeviceMask
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.step import Backend, Step, StepOptions
from ctrforge.engines.embedded.tables.direct import DirectTable
from ctrforge.engines.embedded.tracing import profiler_paused
from ctrforge.errors import DataError, cause_of
from ctrforge.log import log
from ctrforge.runtime.startup import collector_paused

# These steps compile the kernels, and let cuBLAS allocate and NCCL connect, none of which a recording may do.
WARM_UP_STEPS = 2


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Records the current stream's work within a block, while the reader's thread goes on copying."""
    pool = torch.cuda.graph_pool_handle()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            # Up to PyTorch 2.12, the allocator now stays in capture, and would never free a batch again.
            with contextlib.suppress(RuntimeError):  # a later version has ended that already
                torch._C._cuda_endAllocateToPool(device.index, pool)  # noqa: SLF001
            raise


class RecordedStep(Step):
    """The training step as a CUDA graph. Whatever changes between steps is copied into static tensors.

    All ranks record at the same step. If that fails on any of them, all go on without a graph, and `records`
    becomes false.
    """

    def __init__(
        self, state: State, backend: Backend, embedders: Sequence[Embedder], options: StepOptions
    ) -> None:
        super().__init__(state, backend, embedders, options)
        self._tables = cast(Sequence[TritonEmbedder], embedders)
        masks = state.masks()
        # The step's number and the masks' streams, and then the step's sizes.
        integers, floats = np.dtype(np.int64), np.dtype(np.float32)
        self._layout = Layout((((1 + len(masks),), integers), ((4 + len(embedders),), floats)))
        self._numbers = torch.zeros(self._layout.starts()[-1], dtype=torch.uint8, device=state.device)
        views: Any = [values.split(1) for values in self._layout.views(self._numbers)]
        (step, *streams), (dense, shrinkage, ema_weight, ema_decay, *tables) = views
        self._device_sizes = StepSizes(dense, tables, shrinkage, ema_weight)
        for embedder in self._tables:
            embedder.step, embedder.ema_decay = step, ema_decay
        self._contexts = state.contexts(training=True)
        for (name, mask), stream in zip(masks.items(), streams, strict=True):
            device_mask = DeviceMask(stream, mask.threshold, mask.scale, mask.part)
            self._contexts[name] = replace(self._contexts[name], mask=device_mask)
        self.records = options.records and state.device.type == "cuda"
        self._static: PackedBatch | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._steps = 0
        # The priority selects another pool of streams than the reader's, whose copies must not be recorded.
        self._stream = torch.cuda.Stream(state.device, priority=-1) if self.records else None

    def train(self, batch: PackedBatch, sizes: StepSizes) -> torch.Tensor:
        state = self._state
        if self._static is None or not self._static.holds(batch):
            self._static = self._new_static(batch)
            self._graph = None
            self._steps = 0
        for embedder in self._tables:
            if embedder.reserve_sums():
                self._graph = None
        self._steps += 1
        if self.records and self._graph is None and self._steps > WARM_UP_STEPS:
            self._record(self._static)
        self._static.copy_from(batch)
        integers = [state.step, *(mask.stream for mask in state.masks().values())]
        floats = [sizes.dense, sizes.shrinkage, sizes.ema_weight, 1 - sizes.ema_weight, *sizes.tables]
        self._numbers.copy_(self._layout.pack([integers, floats], state.device), non_blocking=True)
        if self._graph is not None and not state.is_profiled:  # a replay has no named ranges
            self._graph.replay()
            self._count_replay()
            return self._losses.clone()
        if self.records and self._graph is None:
            return self._warm_up(self._static)
        return self._device_step(self._static).clone()

    def _device_step(self, batch: PackedBatch) -> torch.Tensor:
        """Runs the part of a step that is recorded. It makes the same launches on the same memory always."""
        return self._run(batch, self._contexts, self._device_sizes)

    def _warm_up(self, batch: PackedBatch) -> torch.Tensor:
        """Runs a step without recording it, on the stream that will be recorded."""
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                return self._device_step(batch)
        finally:
            torch.cuda.synchronize()

    def _record(self, batch: PackedBatch) -> None:
        """Records the step, which changes no weight. The graph is kept only if every rank has one."""
        communicator, graph, problem = self._state.communicator, torch.cuda.CUDAGraph(), None
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph has a pool of memory of its own
        try:
            # The collector must not run, because destroying another CUDA graph would break this recording.
            with (
                collector_paused(),
                profiler_paused(),
                communicator.recording(graph) as self._count_replay,
                torch.cuda.stream(self._stream),
                _capturing(graph, self._state.device),
            ):
                self._losses = self._device_step(batch)
        except Exception as error:
            problem = cause_of(error)
        if problem := communicator.first_problem(problem):
            self.records = False
            if communicator.is_leader:
                log.warning(
                    f"the training step could not be recorded as a CUDA graph: {problem} "
                    "Its kernels are launched one by one, which is slower at small batch sizes."
                )
        else:
            self._graph = graph

    def _new_static(self, batch: PackedBatch) -> PackedBatch:
        """Allocates tensors for batches of this size, with room for the most keys that the graph allows."""
        allowed = [len(batch) * sum(source.max_keys) for source in self._state.graph.data.sparse]
        needed = [max(most, len(keys.values)) for most, keys in zip(allowed, batch.sparse, strict=True)]
        tables = cast(list[DirectTable], self._state.tables)
        is_as_declared = needed == allowed and all(tables[position].has_lists for position in batch.lists)
        if self._state.communicator.size > 1 and not is_as_declared:
            raise DataError(
                "a batch has longer lists than its dataset declares, and several GPUs exchange lists of the "
                "declared length.",
                "Preprocess the data again, or pass --kernels reference.",
            )
        return batch.with_room(needed)
