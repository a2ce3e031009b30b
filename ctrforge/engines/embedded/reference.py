"""The reference path: plain PyTorch operations on any device, easy to check against the formulae."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.forward import Context, forward
from ctrforge.engines.embedded.rules import apply_rule
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.graph.layers.losses import Loss

# Replaces a rank's dense gradient by the mean of all ranks'.
Averaging = Callable[[torch.Tensor], None]


@dataclass(frozen=True)
class Inputs:
    """A batch on the device. `sparse` is in the form that the embedders take."""

    labels: torch.Tensor
    dense: torch.Tensor
    sparse: Sequence[Any]

    def tensors(self) -> list[torch.Tensor]:
        keys = [tensor for keys in self.sparse if isinstance(keys, tuple) for tensor in keys]
        return [self.labels, self.dense, *(tensor for tensor in keys if tensor is not None)]


class ReferencePath:
    def __init__(self, state: State, embedders: Sequence[Embedder], average: Averaging) -> None:
        self._state, self._embedders, self._average = state, embedders, average

    def stage(self, batch: Batch) -> Inputs:
        device = self._state.device
        return Inputs(to_device(batch.labels, device), to_device(batch.dense, device), batch.sparse)

    def train(self, inputs: Inputs, sizes: StepSizes) -> torch.Tensor:
        """Returns each loss."""
        return self._step(inputs, self._state.contexts(training=True), sizes)

    def logits(self, inputs: Inputs) -> list[torch.Tensor]:
        state = self._state
        values = self._run(inputs, self._embed(inputs, False), state.dense[0], state.contexts(training=False))
        return [values[name] for name in state.graph.logits]

    def _step(self, inputs: Inputs, contexts: Mapping[str, Context], sizes: StepSizes) -> torch.Tensor:
        state, precision = self._state, self._state.precision
        embedded = [vectors.requires_grad_() for vectors in self._embed(inputs, training=True)]
        with torch.enable_grad(), precision.matrix_products():
            weights = state.dense[0].detach().requires_grad_()
            with precision.forward_pass():
                values = self._run(inputs, embedded, weights, contexts)
            losses = torch.stack([values[node.name].mean() for node in state.graph.losses])
            found = torch.autograd.grad(
                precision.scaled(losses.sum()), [weights, *embedded], materialize_grads=True
            )
        # Autograd may return one tensor twice, or a view that repeats a value.
        owned = [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]
        dense_gradient, *gradients = precision.unscaled(owned, state.team)

        penalties = state.penalties(len(inputs.labels), dense_gradient)
        self._average(dense_gradient)
        self._update_dense(dense_gradient, sizes.dense)
        for embedder, gradient, size in zip(self._embedders, gradients, sizes.tables, strict=True):
            embedder.update(gradient.flatten(0, 1), size)
        return losses.detach() + penalties

    def _update_dense(self, gradient: torch.Tensor, step_size: Any) -> None:
        apply_rule(self._state.optimizer, self._state.dense, gradient, step_size)

    def _embed(self, inputs: Inputs, training: bool) -> list[torch.Tensor]:
        graph, embedded = self._state.graph, []
        for node, embedder, keys in zip(graph.tables, self._embedders, inputs.sparse, strict=True):
            embedded.append(inputs.dense.new_empty((len(inputs.labels), *graph.shapes[node.name][1:])))
            embedder.read(keys, embedded[-1].flatten(0, 1), training)
        return embedded

    def _run(
        self,
        inputs: Inputs,
        embedded: list[torch.Tensor],
        weights: torch.Tensor,
        contexts: Mapping[str, Context],
    ) -> dict[str, torch.Tensor]:
        graph, by_layer = self._state.graph, self._state.by_layer(weights)
        values = {graph.data.dense: inputs.dense}
        labels = inputs.labels.split(list(graph.data.labels.values()), dim=1)
        values.update(zip(graph.data.labels, labels, strict=True))
        values.update(zip((table.name for table in graph.tables), embedded, strict=True))
        for node in graph.nodes:
            bottoms = [
                values[name].float() if isinstance(node.layer, Loss) else values[name]
                for name in node.bottoms
            ]
            outputs = forward(node.layer, bottoms, by_layer[node.name], contexts[node.name])
            values.update(zip(node.tops, outputs, strict=True))
        return values
