"""A whole step on the tuned path."""

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.kernels.updates import KINDS, Rule, update_dense
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tuned.buffers import Masks
from ctrforge.engines.embedded.tuned.lookup import Lookup
from ctrforge.engines.embedded.tuned.operations import Parameters
from ctrforge.engines.embedded.tuned.plan import Plan
from ctrforge.optimizer import Optimizer

# Enough for the training batch, the evaluation batch and its remainder.
_PLANS_KEPT = 3


def _rule(optimizer: Optimizer, step_size: float) -> Rule:
    beta1, beta2 = optimizer.beta1 if optimizer.kind == "adam" else optimizer.momentum, optimizer.beta2
    with np.errstate(over="ignore"):  # an absurd rate is reported as divergence
        numbers = np.array([step_size, beta1, beta2, 1 - beta1, 1 - beta2, optimizer.epsilon], np.float32)
    return Rule(KINDS[optimizer.kind], *numbers)


class TunedPath:
    def __init__(self, state: State) -> None:
        self._state = state
        self._gradient = torch.zeros_like(state.dense[0])
        weights, gradients = state.by_layer(state.dense[0]), state.by_layer(self._gradient)
        self._parameters = {name: Parameters(weights[name], gradients[name]) for name in weights}
        self._lookups = [
            Lookup(state, t, n.layer) for t, n in zip(state.tables, state.graph.tables, strict=True)
        ]
        self._plans: dict[int, Plan] = {}

    def train(self, batch: Batch, step_size: float) -> float:
        state = self._state
        rule, masks = _rule(state.optimizer, step_size), state.dropout_masks()
        plan = self._forward(batch, rule, masks, training=True)
        loss = plan.backward(masks)
        for lookup, output in zip(self._lookups, plan.embedded, strict=True):
            lookup.update(output, rule)
        update_dense(rule, state.dense.numpy()[None], self._gradient.numpy())
        return loss

    def logits(self, batch: Batch) -> torch.Tensor:
        plan = self._forward(batch, _rule(self._state.optimizer, 0.0), {}, training=False)
        return torch.cat([logit.value for logit in plan.logits], dim=1)

    def _forward(self, batch: Batch, rule: Rule, masks: Masks, training: bool) -> Plan:
        plan = self._plan(len(batch))
        plan.dense.value.numpy()[:] = batch.dense
        for buffer, labels in zip(plan.labels, batch.labels.T, strict=True):
            buffer.value.numpy()[:, 0] = labels
        for lookup, keys, output in zip(self._lookups, batch.sparse, plan.embedded, strict=True):
            lookup.read(keys, output, rule, training)
        plan.forward(masks, training)
        return plan

    def _plan(self, examples: int) -> Plan:
        plan = self._plans.pop(examples, None) or Plan(self._state.graph, examples, self._parameters)
        self._plans[examples] = plan
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan
