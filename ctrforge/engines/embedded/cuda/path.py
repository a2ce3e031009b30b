"""A step in which the host never waits for the device, recorded once as a CUDA graph and then replayed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.accumulation import GradientAccumulation
from ctrforge.engines.embedded.cuda import kernels
from ctrforge.engines.embedded.cuda.embedder import VALUES_PER_PROGRAM, DeviceRows, launch, rule_constants
from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.randomness import DropoutMask
from ctrforge.engines.embedded.reference.path import Inputs, ReferencePath
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.tracing import Profile
from ctrforge.runtime.startup import collector_paused

# They compile the kernels and let cuBLAS allocate, neither of which a recording may do.
_STEPS_BEFORE_RECORDING = 3


@dataclass(frozen=True)
class _DeviceMask(DropoutMask):
    stream: Any  # a tensor

    def kept(self, rows: int, width: int, device: torch.device) -> torch.Tensor:
        kept, values = torch.empty((rows, width), dtype=torch.bool, device=device), VALUES_PER_PROGRAM
        shape = {"COUNT": rows * width, "FIRST_ROW": self.part * rows, "WIDTH": width, "VALUES": values}
        launch(kernels.draw_mask, rows * width, values, kept, self.stream, THRESHOLD=self.threshold, **shape)
        return kept


class TritonPath(ReferencePath):
    """Several ranks exchange varying counts of keys, and can't record."""

    def __init__(self, state: State, embedders: Sequence[Embedder], passes: GradientAccumulation) -> None:
        super().__init__(state, embedders, passes)
        self._is_alone = state.communicator.size == 1
        self._own: list[Any] = [getattr(embedder, "own", embedder) for embedder in embedders]
        masks = state.masks()
        self._streams = torch.zeros(len(masks), dtype=torch.int64, device=state.device)
        self._sizes = torch.zeros(1 + len(embedders), dtype=torch.float32, device=state.device)
        self._contexts = state.contexts(training=True)
        for (name, mask), stream in zip(masks.items(), self._streams.split(1), strict=False):
            own = _DeviceMask(stream, mask.threshold, mask.scale, mask.part)
            self._contexts[name] = replace(self._contexts[name], mask=own)
        self._fixed: Inputs | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._steps = 0
        # From another pool than the reader's, whose copies must not be recorded.
        self._stream = torch.cuda.Stream(state.device, priority=-1) if state.device.type == "cuda" else None

    def stage(self, batch: Batch) -> Inputs:
        inputs, device = super().stage(batch), self._state.device
        if not self._is_alone:
            return inputs
        sparse = []
        for table, keys in zip(self._state.tables, batch.sparse, strict=True):
            rows = keys.values - table.first_key  # it holds every key from there on
            offsets = None if keys.offsets is None else to_device(keys.offsets, device)
            sparse.append(DeviceRows(to_device(rows, device), offsets))
        return replace(inputs, sparse=sparse)

    def train(self, inputs: Inputs, sizes: StepSizes) -> torch.Tensor:
        state = self._state
        streams = np.array([mask.stream for mask in state.masks().values()], np.int64)
        self._streams.copy_(to_device(streams, state.device))
        self._sizes.copy_(to_device(np.array([sizes.dense, *sizes.tables], np.float32), state.device))
        if [own for own in self._own if own.reserve()]:
            self._graph = None
        if not self._is_alone:
            return self.device_step(inputs)
        fixed = self._copy_in(inputs)
        self._steps += 1
        if state.device.type != "cuda" or Profile.active:  # a replay has no named ranges
            return self.device_step(fixed)
        if self._graph is None and self._steps <= _STEPS_BEFORE_RECORDING:
            return self._warm_up(fixed)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            # The reader's thread goes on copying batches. The collector must not run, because destroying
            # another CUDA graph would break this recording.
            recording = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
            with collector_paused(), recording:
                self._losses = self.device_step(fixed)
        self._graph.replay()
        return self._losses.clone()

    def device_step(self, inputs: Inputs) -> torch.Tensor:
        """Makes the same launches on the same memory, whatever the step and the batch."""
        dense_size, *table_sizes = self._sizes.split(1)
        sizes: Any = dense_size, table_sizes
        losses = self._step(inputs, self._contexts, StepSizes(*sizes))
        for own, size in zip(self._own, table_sizes, strict=True):
            own.finish_step(size)
        return losses

    def _warm_up(self, inputs: Inputs) -> torch.Tensor:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            losses = self.device_step(inputs)
        torch.cuda.synchronize()
        return losses

    def _copy_in(self, inputs: Inputs) -> Inputs:
        if (
            self._fixed is None
            or not all(map(_fits, self._fixed.sparse, inputs.sparse))
            or (self._fixed.labels.shape != inputs.labels.shape)
        ):
            self._fixed, self._graph, self._steps = self._allocate(inputs), None, 0
        for target, source in zip(self._fixed.tensors(), inputs.tensors(), strict=True):
            target[: len(source)].copy_(source)
        return self._fixed

    def _allocate(self, inputs: Inputs) -> Inputs:
        sparse = []
        for (rows, offsets), source in zip(inputs.sparse, self._state.graph.data.sparse, strict=True):
            most = len(rows) if offsets is None else max(len(inputs.labels) * sum(source.max_keys), len(rows))
            sparse.append(DeviceRows(rows.new_zeros(most), None if offsets is None else offsets.clone()))
        return Inputs(inputs.labels.clone(), inputs.dense.clone(), sparse)

    def _update_dense(self, gradient: torch.Tensor, step_size: torch.Tensor) -> None:
        state, count, values = self._state, len(gradient), VALUES_PER_PROGRAM
        constants = {"COUNT": count, "VALUES": values, **rule_constants(state.optimizer)}
        launch(kernels.update_dense, count, values, state.dense, gradient, step_size, **constants)


def _fits(fixed: DeviceRows, given: DeviceRows) -> bool:
    return (fixed.offsets is None) == (given.offsets is None) and len(given.rows) <= len(fixed.rows)
