"""The reference path: plain PyTorch operations on any device, easy to check against the formulae."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.accumulation import GradientAccumulation, TrainAccuracy
from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.forward import Context, forward
from ctrforge.engines.embedded.reference.compiling import compiled, with_tensor_streams
from ctrforge.engines.embedded.reference.optimizers import optimizer_step
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.tracing import span
from ctrforge.graph.layers.losses import Loss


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
    def __init__(self, state: State, embedders: Sequence[Embedder], passes: GradientAccumulation) -> None:
        self._state, self._embedders, self._passes = state, embedders, passes
        self.hits = TrainAccuracy(state.graph, torch.zeros(2, dtype=torch.int64, device=state.device))
        # Not a bound method: that would make a cycle, which keeps the GPU's memory until the collector runs.
        self._training_pass = compiled(_losses_and_logits) if passes.compiles else _losses_and_logits

    def stage(self, batch: Batch) -> Inputs:
        device = self._state.device
        return Inputs(to_device(batch.labels, device), to_device(batch.dense, device), batch.sparse)

    def train(self, inputs: Inputs, sizes: StepSizes) -> torch.Tensor:
        """Returns each loss, and then the regularizers' penalty."""
        contexts = self._state.contexts(training=True)
        return self._step(inputs, with_tensor_streams(contexts) if self._passes.compiles else contexts, sizes)

    def logits(self, inputs: Inputs) -> list[torch.Tensor]:
        state, embedded = self._state, self._embed(inputs, training=False)
        values = _run(
            state, inputs.labels, inputs.dense, embedded, state.dense[0], state.contexts(training=False)
        )
        return [values[name] for name in state.graph.logits]

    def _step(self, inputs: Inputs, contexts: Mapping[str, Context], sizes: StepSizes) -> torch.Tensor:
        state, passes = self._state, self._passes
        with span("lookup"):
            embedded = self._embed(inputs, training=True)
        with span("dense layers"):
            parts = (self._gradients(inputs, embedded, contexts, number) for number in range(passes.count))
            losses, dense_gradient = next(parts)
            for more_losses, more_gradient in parts:
                losses += more_losses
                dense_gradient += more_gradient
        dense_gradient, *gradients = state.precision.unscaled([dense_gradient, *embedded], state.communicator)
        penalties = state.penalties(len(inputs.labels), dense_gradient)
        passes.average(dense_gradient)
        with span("update"):
            self._update_dense(dense_gradient, sizes.dense)
            for embedder, gradient, size in zip(self._embedders, gradients, sizes.tables, strict=True):
                embedder.update(gradient.flatten(0, 1), size)
        return torch.cat([losses, penalties])

    def _gradients(
        self, inputs: Inputs, embedded: list[torch.Tensor], contexts: Mapping[str, Context], number: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A part's share of the losses and the dense gradient. Its rows of `embedded` become gradients."""
        state, precision, passes = self._state, self._state.precision, self._passes
        rows = passes.rows(len(inputs.labels), number)
        weights, *vectors = (
            x.detach().requires_grad_() for x in (state.dense[0], *(e[rows] for e in embedded))
        )
        labels, dense = inputs.labels[rows], inputs.dense[rows]
        with torch.enable_grad(), precision.matrix_products():
            with precision.forward_pass():
                losses, logits = self._training_pass(
                    state, passes.count, labels, dense, vectors, weights, passes.contexts(contexts, number)
                )
            dense_gradient, *found = torch.autograd.grad(
                precision.scaled(losses.sum()), [weights, *vectors], materialize_grads=True
            )
        self.hits.add(logits, labels.split(list(state.graph.data.labels.values()), dim=1))
        for whole, gradient in zip(embedded, found, strict=True):
            whole[rows] = gradient
        # Autograd may return a view that repeats a value.
        return losses.detach(), dense_gradient.contiguous()

    def _update_dense(self, gradient: torch.Tensor, step_size: Any) -> None:
        optimizer_step(self._state.optimizer, self._state.dense, gradient, step_size)

    def _embed(self, inputs: Inputs, training: bool) -> list[torch.Tensor]:
        graph, embedded = self._state.graph, []
        for node, embedder, keys in zip(graph.tables, self._embedders, inputs.sparse, strict=True):
            embedded.append(inputs.dense.new_empty((len(inputs.labels), *graph.shapes[node.name][1:])))
            embedder.read(keys, embedded[-1].flatten(0, 1), training)
        return embedded


def _losses_and_logits(state: State, parts: int, *arguments: Any) -> tuple[torch.Tensor, list[torch.Tensor]]:
    graph, values = state.graph, _run(state, *arguments)
    losses = torch.stack([values[node.name].mean() for node in graph.losses]) / parts
    return losses, [values[name].detach().clone() for name in graph.logits]


def _run(
    state: State,
    labels: torch.Tensor,
    dense: torch.Tensor,
    embedded: list[torch.Tensor],
    weights: torch.Tensor,
    contexts: Mapping[str, Context],
) -> dict[str, torch.Tensor]:
    graph, by_layer = state.graph, state.by_layer(weights)
    values = {graph.data.dense: dense}
    by_loss = labels.split(list(graph.data.labels.values()), dim=1)
    values.update(zip(graph.data.labels, by_loss, strict=True))
    values.update(zip((table.name for table in graph.tables), embedded, strict=True))
    for node in graph.nodes:
        bottoms = [
            values[name].float() if isinstance(node.layer, Loss) else values[name] for name in node.bottoms
        ]
        outputs = forward(node.layer, bottoms, by_layer[node.name], contexts[node.name])
        values.update(zip(node.tops, outputs, strict=True))
    return values
