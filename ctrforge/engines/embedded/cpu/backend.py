"""The dense layers on a CPU, as numba kernels that follow a plan made for each batch size."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.engines.embedded.accuracy import TrainAccuracy
from ctrforge.engines.embedded.cpu.buffers import Parameters, floats
from ctrforge.engines.embedded.cpu.kernels.updates import rule_for, update_dense
from ctrforge.engines.embedded.cpu.plan import Plan
from ctrforge.engines.embedded.forward import Context
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import Backend, LossesAndGradients, StepOptions

# Enough for the training batch, the evaluation batch and its remainder.
_PLANS_KEPT = 3


class NumbaBackend(Backend):
    """A backend that runs the dense layers as numba kernels, on buffers that every step reuses."""

    def __init__(self, state: State, options: StepOptions) -> None:
        self._state = state
        self._micro_batches = options.micro_batches
        self.accuracy = TrainAccuracy(state.graph, np.zeros(2))
        self._is_regularized = any(loss.layer.lambda_ for loss in state.graph.losses)
        self._gradient = torch.zeros_like(state.dense[0])
        weights = state.by_layer(state.dense[0])
        gradients = state.by_layer(self._gradient)
        # Kernels overwrite a weight's gradient, so each further use of a weight gets a buffer to add later.
        self._partial_gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name in (node.name for node in state.graph.nodes if node.weights_of):
            totals, gradients[name] = gradients[name], list(map(torch.zeros_like, gradients[name]))
            self._partial_gradients += zip(totals, gradients[name], strict=True)
        self._parameters = {name: Parameters(weights[name], gradients[name]) for name in weights}
        self._dense, self._array_of = state.dense.numpy(), functools.lru_cache(maxsize=1)(torch.Tensor.numpy)
        self._plans: dict[int, Plan] = {}

    def stage(self, batch: Batch) -> Batch:
        return batch

    def embedding_buffers(self, rows: int, training: bool) -> list[torch.Tensor]:
        """Selects the plan for the next pass, and returns its input buffers if they hold the whole batch."""
        if training and self._micro_batches > 1:
            self._select_plan(rows // self._micro_batches)
            return [floats(rows, buffer.value.shape[1]) for buffer in self._plan.embedded]
        self._select_plan(rows)
        return [buffer.value for buffer in self._plan.embedded]

    def forward_backward(
        self, batch: Batch, embedded: Sequence[torch.Tensor], contexts: Mapping[str, Context]
    ) -> LossesAndGradients:
        plan = self._plan
        if self._micro_batches > 1:
            for buffer, pooled in zip(plan.embedded, embedded, strict=True):
                buffer.value.copy_(pooled)
        if self._is_regularized or self._partial_gradients:
            self._gradient.zero_()  # a layer that no loss depends on would keep what the last step added
        plan.run(batch, contexts, training=True)
        for total, part in self._partial_gradients:
            total += part
        self.accuracy.add(plan.logits, plan.labels, batch.extras.get(WEIGHTS))
        return plan.losses(), self._gradient, [buffer.gradient for buffer in plan.embedded]

    def logits(self, batch: Batch, embedded: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._plan.run(batch, self._state.contexts(training=False), training=False)
        return list(map(torch.from_numpy, self._plan.logits))

    def update_dense(self, gradient: torch.Tensor, step_size: float) -> None:
        update_dense(rule_for(self._state.optimizer, step_size), self._dense, self._array_of(gradient))

    def _select_plan(self, rows: int) -> None:
        """Makes `_plan` the plan for a count of rows, and drops the least recently used one if needed."""
        plan = self._plans.pop(rows, None)
        if plan is None:
            plan = Plan(self._state.graph, rows, self._parameters, 1 / self._micro_batches)
        self._plan = self._plans[rows] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
