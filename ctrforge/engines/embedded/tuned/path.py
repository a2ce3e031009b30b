"""A whole step on the tuned path."""

from collections.abc import Sequence

import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.kernels.updates import rule_for, update_dense
from ctrforge.engines.embedded.reference import Averaging
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.tuned.buffers import Contexts
from ctrforge.engines.embedded.tuned.operations import Parameters
from ctrforge.engines.embedded.tuned.plan import Plan

# Enough for the training batch, the evaluation batch and its remainder.
_PLANS_KEPT = 3


class TunedPath:
    def __init__(self, state: State, embedders: Sequence[Embedder], average: Averaging) -> None:
        self._state, self._embedders, self._average = state, embedders, average
        self._widths = [node.layer.width for node in state.graph.tables]
        self._gradient = torch.zeros_like(state.dense[0])
        weights, gradients = state.by_layer(state.dense[0]), state.by_layer(self._gradient)
        self._parameters = {name: Parameters(weights[name], gradients[name]) for name in weights}
        self._plans: dict[int, Plan] = {}

    def stage(self, batch: Batch) -> Batch:
        return batch

    def train(self, batch: Batch, sizes: StepSizes) -> torch.Tensor:
        """Returns each loss."""
        state = self._state
        contexts = state.contexts(training=True)
        plan = self._forward(batch, contexts, training=True)
        if any(loss.layer.lambda_ for loss in state.graph.losses):
            self._gradient.zero_()  # a layer that no loss depends on would keep the last step's penalty
        losses = torch.tensor(plan.backward(contexts)) + state.penalties(len(batch), self._gradient)
        for embedder, output, width, size in zip(
            self._embedders, plan.embedded, self._widths, sizes.tables, strict=True
        ):
            gradient = output.gradient if output.has_gradient else output.gradient.zero_()
            embedder.update(gradient.view(-1, width), size)
        self._average(self._gradient)
        update_dense(
            rule_for(state.optimizer, sizes.dense), state.dense.numpy()[None], self._gradient.numpy()
        )
        return losses

    def logits(self, batch: Batch) -> list[torch.Tensor]:
        """Views of buffers, which the next call overwrites."""
        plan = self._forward(batch, self._state.contexts(training=False), training=False)
        return [logit.value for logit in plan.logits]

    def _forward(self, batch: Batch, contexts: Contexts, training: bool) -> Plan:
        plan = self._plan(len(batch))
        plan.dense.value.numpy()[:] = batch.dense
        start = 0
        for labels in (buffer.value.numpy() for buffer in plan.labels):
            labels[:] = batch.labels[:, start : start + labels.shape[1]]
            start += labels.shape[1]
        for embedder, keys, output, width in zip(
            self._embedders, batch.sparse, plan.embedded, self._widths, strict=True
        ):
            embedder.read(keys, output.value.view(-1, width), training)
        plan.forward(contexts)
        return plan

    def _plan(self, examples: int) -> Plan:
        plan = self._plans.pop(examples, None) or Plan(self._state.graph, examples, self._parameters)
        self._plans[examples] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan
