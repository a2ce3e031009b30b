"""Named ranges of a step, and the profile that records them."""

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


class Profile:
    active: "Profile | None" = None

    def __init__(self, state: State, schema: Schema) -> None:
        self._state, self._schema, self.is_cuda = state, schema, state.device.type == "cuda"
        self._zeros, self._steps = torch.zeros_like(state.dense[0]), 0
        self._rows_touched: Counter[int] = Counter()
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, *([kinds.CUDA] if self.is_cuda else [])]
        self._profiler = torch.profiler.profile(
            activities=activities, profile_memory=True, record_shapes=True, acc_events=True
        )
        self._profiler.start()
        Profile.active = self

    def note_keys(self, sparse: Sequence[Any]) -> None:
        with span("counting zeros"):
            for position, keys in enumerate(sparse):
                values = keys.values if isinstance(keys, Keys) else keys.rows.cpu().numpy()
                self._rows_touched[position] += len(np.unique(values))

    def note_gradient(self, gradient: torch.Tensor) -> None:
        with span("counting zeros"):
            self._zeros += gradient == 0
            self._steps += 1

    def stop(self) -> None:
        Profile.active = None
        self._profiler.stop()

    def write(self, file: Path) -> None:
        self._profiler.export_chrome_trace(str(file))

    def sparsity(self) -> dict[str, float]:
        """The mean share of zeros in each gradient. A table's has a row for every declared key."""
        shares = {}
        for position, (node, slots) in enumerate(
            zip(self._state.graph.tables, self._schema.sparse, strict=True)
        ):
            shares[node.name] = 1 - self._rows_touched[position] / self._steps / sum(
                slot.size for slot in slots
            )
        for name, counts in self._state.by_layer(self._zeros).items():
            parts = ("weight", "bias") if len(counts) <= 2 else map(str, range(len(counts)))
            shares |= {
                f"{name}.{p}": float(c.mean()) / self._steps for p, c in zip(parts, counts, strict=False)
            }
        return shares


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """Costs next to nothing outside a profile."""
    return _traced(name, Profile.active.is_cuda) if Profile.active else _UNTRACED


@contextlib.contextmanager
def _traced(name: str, is_cuda: bool) -> Iterator[None]:
    with torch.profiler.record_function(name), torch.cuda.nvtx.range(name) if is_cuda else _UNTRACED:
        yield
