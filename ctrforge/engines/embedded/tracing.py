"""Profiling of training steps, and the named ranges that appear in a trace."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.state import State

_UNTRACED = contextlib.nullcontext()


class StepProfiler:
    """A running torch.profiler session that also measures how sparse the gradients are.

    It starts when it is made, and is `StepProfiler.active` until it is stopped.
    """

    active: "StepProfiler | None" = None

    def __init__(self, state: State, schema: Schema) -> None:
        self._state = state
        self._schema = schema
        self.is_cuda = state.device.type == "cuda"
        self._zeros = torch.zeros_like(state.dense[0])
        self._steps = 0
        self._rows_touched: Counter[int] = Counter()
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, *([kinds.CUDA] if self.is_cuda else [])]
        self._profiler = torch.profiler.profile(
            activities=activities, profile_memory=True, record_shapes=True, acc_events=True
        )
        self._profiler.start()
        StepProfiler.active = self

    def count_keys(self, sparse: Sequence[Any]) -> None:
        """Counts the distinct rows that one batch reads in each table."""
        with span("counting zeros"):
            for position, keys in enumerate(sparse):
                values = keys.values if isinstance(keys, Keys) else keys.values.cpu().numpy()
                self._rows_touched[position] += len(np.unique(values))

    def count_zeros(self, gradient: torch.Tensor) -> None:
        """Counts the zeros in one step's dense gradient, unless the profiler is paused."""
        if StepProfiler.active is not self:
            return
        with span("counting zeros"):
            self._zeros += gradient == 0
            self._steps += 1

    def stop(self) -> None:
        StepProfiler.active = None
        self._profiler.stop()

    def write(self, file: Path) -> None:
        """Writes the profile as a Chrome trace."""
        self._profiler.export_chrome_trace(str(file))

    def sparsity(self) -> dict[str, float]:
        """Returns the mean share of zeros in each parameter's gradient.

        A table's gradient counts as having a row for every key that the slot sizes allow.
        """
        shares = {}
        for position, node in enumerate(self._state.graph.tables):
            rows = sum(self._schema.slot_sizes[position])
            shares[node.name] = 1 - self._rows_touched[position] / self._steps / rows
        for name, counts in self._state.by_layer(self._zeros).items():
            parts = ("weight", "bias") if len(counts) <= 2 else map(str, range(len(counts)))
            for part, zeros in zip(parts, counts, strict=False):
                shares[f"{name}.{part}"] = float(zeros.mean()) / self._steps
        return shares


@contextlib.contextmanager
def profiler_paused() -> Iterator[None]:
    """Hides a running profiler within a block, so that a CUDA graph does not record its counting."""
    active, StepProfiler.active = StepProfiler.active, None
    try:
        yield
    finally:
        StepProfiler.active = active


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context that names a range in the running profile. Without one, it costs next to nothing."""
    return _traced(name, StepProfiler.active.is_cuda) if StepProfiler.active else _UNTRACED


@contextlib.contextmanager
def _traced(name: str, is_cuda: bool) -> Iterator[None]:
    with torch.profiler.record_function(name), torch.cuda.nvtx.range(name) if is_cuda else _UNTRACED:
        yield
