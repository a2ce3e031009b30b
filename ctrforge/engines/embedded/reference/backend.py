"""The dense layers in plain PyTorch on any device, easy to check against the formulae."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.engines.embedded.accuracy import TrainAccuracy
from ctrforge.engines.embedded.forward import Context, forward
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.reference.compiling import compiled, with_tensor_streams
from ctrforge.engines.embedded.reference.optimizers import optimizer_step
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import Backend, LossesAndGradients, StepOptions
from ctrforge.graph.layers.losses import Loss


@dataclass(frozen=True)
class DeviceBatch:
    """A batch whose labels, dense features and extras are on the device.

    `sparse` holds each table's keys, in the form that the table's embedder takes.
    """

    labels: torch.Tensor
    dense: torch.Tensor
    sparse: Sequence[Any]
    extras: Mapping[str, torch.Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def slice(self, start: int, stop: int) -> "DeviceBatch":
        """Returns a range of rows for the dense layers, without their keys."""
        extras = {name: values[start:stop] for name, values in self.extras.items()}
        return DeviceBatch(self.labels[start:stop], self.dense[start:stop], (), extras)

    def tensors(self) -> list[torch.Tensor]:
        """Returns every tensor that the batch holds on the device."""
        keys = [tensor for keys in self.sparse if isinstance(keys, tuple) for tensor in keys]
        return [
            self.labels,
            self.dense,
            *self.extras.values(),
            *(tensor for tensor in keys if tensor is not None),
        ]


class ReferenceBackend(Backend):
    """A backend that runs each layer as PyTorch operations, and gets the gradients from autograd."""

    def __init__(self, state: State, options: StepOptions) -> None:
        self._state = state
        self._options = options
        self.accuracy = TrainAccuracy(state.graph, torch.zeros(2, dtype=torch.float64, device=state.device))
        # Not a bound method: that would make a cycle, which keeps the GPU's memory until the collector runs.
        self._training_pass = compiled(_losses_and_logits) if options.compiles else _losses_and_logits

    def stage(self, batch: Batch) -> DeviceBatch:
        device = self._state.device
        labels, dense = to_device(batch.labels, device), to_device(batch.dense, device)
        extras = {name: to_device(values, device) for name, values in batch.extras.items()}
        return DeviceBatch(labels, dense, batch.sparse, extras)

    def embedding_buffers(self, rows: int, training: bool) -> list[torch.Tensor]:
        graph = self._state.graph
        return [self._state.dense.new_empty((rows, *graph.shapes[node.name][1:])) for node in graph.tables]

    def forward_backward(
        self, batch: DeviceBatch, embedded: Sequence[torch.Tensor], contexts: Mapping[str, Context]
    ) -> LossesAndGradients:
        state, precision = self._state, self._state.precision
        if self._options.compiles:
            contexts = with_tensor_streams(contexts)
        weights = state.dense[0].detach().requires_grad_()
        vectors = [pooled.detach().requires_grad_() for pooled in embedded]
        row_weights = batch.extras.get(WEIGHTS)
        inputs = batch.labels, batch.dense, vectors, weights, contexts
        with torch.enable_grad(), precision.matmul_precision():
            with precision.autocast():
                losses, logits = self._training_pass(state, self._options.micro_batches, row_weights, *inputs)
            dense_gradient, *gradients = torch.autograd.grad(
                precision.scaled(losses.sum()), [weights, *vectors], materialize_grads=True
            )
        self.accuracy.add(
            logits, batch.labels.split(list(state.graph.data.labels.values()), dim=1), row_weights
        )
        # Autograd may return views that repeat a value or share memory, so each gradient gets its own.
        for pooled, gradient in zip(embedded, gradients, strict=True):
            pooled.copy_(gradient)
        return losses.detach(), dense_gradient.contiguous(), embedded

    def logits(self, batch: DeviceBatch, embedded: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = self.tensors(batch, embedded)
        return [values[name] for name in self._state.graph.logits]

    def tensors(self, batch: DeviceBatch, embedded: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs the dense layers in evaluation mode, and returns all of the graph's tensors by name."""
        state = self._state
        contexts = state.contexts(training=False)
        return _run_graph(state, batch.labels, batch.dense, embedded, state.dense[0], contexts)

    def update_dense(self, gradient: torch.Tensor, step_size: Any) -> None:
        optimizer_step(self._state.optimizer, self._state.dense, gradient, step_size)


def _losses_and_logits(
    state: State, micro_batches: int, row_weights: torch.Tensor | None, *arguments: Any
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Returns a micro-batch's share of each loss, and its logits. `arguments` go to `_run_graph`."""
    values = _run_graph(state, *arguments)
    by_loss = [values[node.name] for node in state.graph.losses]
    if row_weights is not None:
        by_loss = [by_row * row_weights[:, None] for by_row in by_loss]
    losses = torch.stack([by_row.mean() for by_row in by_loss]) / micro_batches
    return losses, [values[name].detach().clone() for name in state.graph.logits]


def _run_graph(
    state: State,
    labels: torch.Tensor,
    dense: torch.Tensor,
    embedded: Sequence[torch.Tensor],
    weights: torch.Tensor,
    contexts: Mapping[str, Context],
) -> dict[str, torch.Tensor]:
    """Runs every dense layer forwards, and returns all of the graph's tensors by name."""
    graph = state.graph
    by_layer = state.by_layer(weights)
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
