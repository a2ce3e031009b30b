"""A whole step on the tuned path."""

from collections.abc import Sequence

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.accumulation import GradientAccumulation, TrainAccuracy
from ctrforge.engines.embedded.cpu.buffers import Contexts, Parameters, floats
from ctrforge.engines.embedded.cpu.kernels.updates import rule_for, update_dense
from ctrforge.engines.embedded.cpu.plan import Plan
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.tracing import span

# Enough for the training batch, the evaluation batch and its remainder.
_PLANS_KEPT = 3


class TunedPath:
    def __init__(self, state: State, embedders: Sequence[Embedder], passes: GradientAccumulation) -> None:
        self._state, self._embedders, self._passes = state, embedders, passes
        self.hits = TrainAccuracy(state.graph, np.zeros(2, np.int64))
        self._is_regularised = any(loss.layer.lambda_ for loss in state.graph.losses)
        self._widths = [node.layer.width for node in state.graph.tables]
        self._gradient = torch.zeros_like(state.dense[0])
        weights, gradients = state.by_layer(state.dense[0]), state.by_layer(self._gradient)
        self._parameters = {name: Parameters(weights[name], gradients[name]) for name in weights}
        self._plans: dict[tuple[int, int], Plan] = {}

    def stage(self, batch: Batch) -> Batch:
        return batch

    def train(self, batch: Batch, sizes: StepSizes) -> torch.Tensor:
        """Returns each loss, and then the regularizers' penalty if there are any."""
        state, passes = self._state, self._passes
        plan, contexts = self._plan(len(batch) // passes.count), state.contexts(training=True)
        if passes.count > 1:
            losses, gradients = self._in_parts(plan, batch, contexts)
        else:
            self._look_up(batch, [buffer.value for buffer in plan.embedded], training=True)
            losses, gradients = (
                self._pass(plan, batch, contexts),
                [buffer.gradient for buffer in plan.embedded],
            )
        if self._is_regularised:
            losses = torch.cat([losses, state.penalties(len(batch), self._gradient)])
        passes.average(self._gradient)
        with span("update"):
            for embedder, gradient, width, size in zip(
                self._embedders, gradients, self._widths, sizes.tables, strict=True
            ):
                embedder.update(gradient.view(-1, width), size)
            update_dense(rule_for(state.optimizer, sizes.dense), state.dense.numpy(), self._gradient.numpy())
        return losses

    def logits(self, batch: Batch) -> list[torch.Tensor]:
        """Views of buffers, which the next call overwrites."""
        plan = self._plan(len(batch))
        self._look_up(batch, [buffer.value for buffer in plan.embedded], training=False)
        plan.run(batch, self._state.contexts(training=False), training=False)
        return list(map(torch.from_numpy, plan.logits))

    def _look_up(self, batch: Batch, outputs: Sequence[torch.Tensor], training: bool) -> None:
        with span("lookup"):
            for embedder, keys, output, width in zip(
                self._embedders, batch.sparse, outputs, self._widths, strict=True
            ):
                embedder.read(keys, output.view(-1, width), training)

    def _pass(self, plan: Plan, rows: Batch, contexts: Contexts) -> torch.Tensor:
        with span("dense layers"):
            if self._is_regularised:
                self._gradient.zero_()  # a layer that no loss depends on would keep the last step's penalty
            plan.run(rows, contexts, training=True)
            self.hits.add(plan.logits, plan.labels)
            return plan.losses()

    def _in_parts(
        self, plan: Plan, batch: Batch, contexts: Contexts
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns the losses, and the embeddings' gradients."""
        embedded = [floats(len(batch), buffer.value.shape[1]) for buffer in plan.embedded]
        self._look_up(batch, embedded, training=True)
        losses, total = torch.zeros(len(self._state.graph.losses)), torch.zeros_like(self._gradient)
        for number in range(self._passes.count):
            rows = self._passes.rows(len(batch), number)
            for whole, buffer in zip(embedded, plan.embedded, strict=True):
                buffer.value.copy_(whole[rows])
            losses += self._pass(
                plan, batch.slice(rows.start, rows.stop), self._passes.contexts(contexts, number)
            )
            total += self._gradient
            for whole, buffer in zip(embedded, plan.embedded, strict=True):
                whole[rows] = buffer.gradient
        self._gradient.copy_(total)
        return losses, embedded

    def _plan(self, examples: int) -> Plan:
        threads = torch.get_num_threads()
        plan = self._plans.pop((examples, threads), None) or Plan(
            self._state.graph, examples, self._parameters, threads, 1 / self._passes.count
        )
        self._plans[examples, threads] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan
