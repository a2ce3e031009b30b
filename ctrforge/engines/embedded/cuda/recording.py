"""Records the training step once as a CUDA graph and replays it, so that the host never waits for the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ctrforge.engines.embedded.cuda import kernels
from ctrforge.engines.embedded.cuda.embedder import VALUES_PER_PROGRAM, DeviceRows, launch
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.randomness import DropoutMask
from ctrforge.engines.embedded.reference.backend import DeviceBatch
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.step import Backend, Step, StepOptions
from ctrforge.engines.embedded.tracing import StepProfiler
from ctrforge.runtime.startup import collector_paused

# These steps compile the kernels and let cuBLAS allocate, neither of which a recording may do.
_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class _DeviceMask(DropoutMask):
    """A dropout mask whose random stream is read from a tensor, so that each replay draws a new mask."""

    stream: Any  # a tensor

    def kept(self, rows: int, width: int, device: torch.device) -> torch.Tensor:
        kept = torch.empty((rows, width), dtype=torch.bool, device=device)
        launch(
            kernels.draw_mask,
            rows * width,
            VALUES_PER_PROGRAM,
            kept,
            self.stream,
            THRESHOLD=self.threshold,
            COUNT=rows * width,
            FIRST_ROW=self.part * rows,
            WIDTH=width,
            VALUES=VALUES_PER_PROGRAM,
        )
        return kept


class RecordedStep(Step):
    """The training step as a CUDA graph. Whatever changes between steps is copied into static tensors.

    With several ranks the step is not recorded, because they exchange varying counts of keys.
    """

    def __init__(
        self, state: State, backend: Backend, embedders: Sequence[Embedder], options: StepOptions
    ) -> None:
        super().__init__(state, backend, embedders, options)
        # The TritonEmbedder of each table, which a ShardedEmbedder wraps if there are several ranks.
        self._local_embedders: list[Any] = [getattr(embedder, "local", embedder) for embedder in embedders]
        masks = state.masks()
        self._mask_streams = torch.zeros(len(masks), dtype=torch.int64, device=state.device)
        self._sizes = torch.zeros(4 + len(embedders), dtype=torch.float32, device=state.device)
        views: Any = self._sizes.split(1)  # tensors, in place of numbers
        dense, shrinkage, ema_weight, ema_decay, *tables = views
        self._device_sizes = StepSizes(dense, tables, shrinkage, ema_weight)
        for embedder in self._local_embedders:
            embedder.ema_decay = ema_decay
        self._contexts = state.contexts(training=True)
        for (name, mask), stream in zip(masks.items(), self._mask_streams.split(1), strict=False):
            device_mask = _DeviceMask(stream, mask.threshold, mask.scale, mask.part)
            self._contexts[name] = replace(self._contexts[name], mask=device_mask)
        self._static_batch: DeviceBatch | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._steps = 0
        # The priority selects another pool of streams than the reader's, whose copies must not be recorded.
        self._stream = torch.cuda.Stream(state.device, priority=-1) if state.device.type == "cuda" else None

    def train(self, batch: DeviceBatch, sizes: StepSizes) -> torch.Tensor:
        state = self._state
        streams = np.array([mask.stream for mask in state.masks().values()], np.int64)
        self._mask_streams.copy_(to_device(streams, state.device))
        numbers = [sizes.dense, sizes.shrinkage, sizes.ema_weight, 1 - sizes.ema_weight, *sizes.tables]
        self._sizes.copy_(to_device(np.array(numbers, np.float32), state.device))
        for embedder in self._local_embedders:
            if embedder.reserve_sums():
                self._graph = None
        if state.communicator.size > 1:
            return self.device_step(batch)
        static = self._copy_to_static(batch)
        self._steps += 1
        if state.device.type != "cuda" or StepProfiler.active:  # a replay has no named ranges
            return self.device_step(static)
        if self._graph is None and self._steps <= _WARM_UP_STEPS:
            return self._warm_up(static)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            # The reader's thread goes on copying batches. The collector must not run, because destroying
            # another CUDA graph would break this recording.
            recording = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
            with collector_paused(), recording:
                self._losses = self.device_step(static)
        self._graph.replay()
        return self._losses.clone()

    def device_step(self, batch: DeviceBatch) -> torch.Tensor:
        """Runs the part of a step that is recorded. It makes the same launches on the same memory always."""
        losses = self._run(batch, self._contexts, self._device_sizes)
        for embedder, size in zip(self._local_embedders, self._device_sizes.tables, strict=True):
            embedder.finish_step(size)
        return losses

    def _warm_up(self, batch: DeviceBatch) -> torch.Tensor:
        """Runs a step without recording it, on the stream that will be recorded."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            losses = self.device_step(batch)
        torch.cuda.synchronize()
        return losses

    def _copy_to_static(self, batch: DeviceBatch) -> DeviceBatch:
        """Copies a batch into the tensors that the graph reads. One that doesn't fit discards the graph."""
        if self._static_batch is None or not _fits(batch, self._static_batch):
            self._static_batch = self._allocate_static(batch)
            self._graph = None
            self._steps = 0
        for target, source in zip(self._static_batch.tensors(), batch.tensors(), strict=True):
            target[: len(source)].copy_(source)
        return self._static_batch

    def _allocate_static(self, batch: DeviceBatch) -> DeviceBatch:
        """Allocates tensors for batches of this size, with room for the most keys that the graph allows."""
        sparse = []
        for (rows, offsets), source in zip(batch.sparse, self._state.graph.data.sparse, strict=True):
            most = len(rows) if offsets is None else max(len(batch) * sum(source.max_keys), len(rows))
            sparse.append(DeviceRows(rows.new_zeros(most), None if offsets is None else offsets.clone()))
        extras = {name: values.clone() for name, values in batch.extras.items()}
        return DeviceBatch(batch.labels.clone(), batch.dense.clone(), sparse, extras)


def _fits(batch: DeviceBatch, static: DeviceBatch) -> bool:
    """Tells whether a batch can be copied into the static tensors."""
    is_alike = batch.labels.shape == static.labels.shape and list(batch.extras) == list(static.extras)
    return is_alike and all(
        (given.offsets is None) == (target.offsets is None) and len(given.rows) <= len(target.rows)
        for given, target in zip(batch.sparse, static.sparse, strict=True)
    )
