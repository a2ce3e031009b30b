"""The training step on a CPU, on as many threads as the machine's load makes fastest."""

import functools
from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.threads import ThreadTuner
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.step import Backend, StagedBatch, Step, StepOptions


class NumbaStep(Step):
    """A `Step` whose kernels use fewer threads while that is faster."""

    def __init__(
        self, state: State, backend: Backend, embedders: Sequence[Embedder], options: StepOptions
    ) -> None:
        super().__init__(state, backend, embedders, options)
        self._tuner: ThreadTuner | None = None
        # Each table has two buffers that every step reuses, so their views are made once.
        self._view = functools.lru_cache(maxsize=2 * len(embedders))(torch.Tensor.view)

    def train(self, batch: StagedBatch, sizes: StepSizes) -> torch.Tensor:
        limit = torch.get_num_threads()
        if limit == 1:
            return super().train(batch, sizes)
        if self._tuner is None or self._tuner.limit != limit:
            self._tuner = ThreadTuner(limit)
        with self._tuner.timing_step():
            return super().train(batch, sizes)

    def _by_bag(self, values: torch.Tensor, width: int) -> torch.Tensor:
        return self._view(values, -1, width)
