"""The training step on a CPU, on as many threads as the machine's load makes fastest."""

import torch

from ctrforge.engines.embedded.cpu.threads import ThreadTuner
from ctrforge.engines.embedded.state import StepSizes
from ctrforge.engines.embedded.step import StagedBatch, Step


class NumbaStep(Step):
    """A `Step` whose kernels use fewer threads while that is faster."""

    _tuner: ThreadTuner | None = None

    def train(self, batch: StagedBatch, sizes: StepSizes) -> torch.Tensor:
        limit = torch.get_num_threads()
        if limit == 1:
            return super().train(batch, sizes)
        if self._tuner is None or self._tuner.limit != limit:
            self._tuner = ThreadTuner(limit)
        with self._tuner.timing_step():
            return super().train(batch, sizes)
