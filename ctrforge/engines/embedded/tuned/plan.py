"""Rewrites a graph into operations over fixed buffers, by its patterns alone."""

import math
from collections import defaultdict

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.forward import forward
from ctrforge.engines.embedded.tuned import arithmetic, operations
from ctrforge.engines.embedded.tuned.buffers import Buffer, Contexts, Gather, Operation, Parameters
from ctrforge.engines.embedded.tuned.linear import Linear
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers import crossing, dense, elementwise, losses
from ctrforge.graph.layers.base import Layer


class Plan:
    """The dense part of a graph, for batches of one size.

    Every column of every buffer has an address, and a tensor is an array of addresses. Layers that only route
    values are run once, on the addresses. Values are copied only when another layer needs them side by side.
    """

    def __init__(self, graph: Graph, examples: int, parameters: dict[str, Parameters]) -> None:
        self._graph, self._examples, self._parameters = graph, examples, parameters
        self._buffers: list[Buffer] = []
        self._first_addresses = [0]
        self._addresses: dict[str, torch.Tensor] = {}
        self._holders: dict[bytes, Buffer] = {}
        self._operations: list[Operation] = []
        self._read_whole: set[Buffer] = set()
        self._fused: set[str] = set()
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.bottoms:
                self._readers[name].append(node)

        self.dense = self._new_tensor(graph.data.dense, needs_gradient=False)
        self.labels = [self._new_tensor(name, needs_gradient=False) for name in graph.data.labels]
        self.embedded = [self._new_tensor(table.name, needs_gradient=True) for table in graph.tables]
        for node in graph.nodes:
            if node.layer.only_routes:
                routed = forward(node.layer, [self._addresses[name] for name in node.bottoms])
                self._addresses.update(zip(node.tops, routed, strict=True))
            elif node.name not in self._fused:
                self._operations.append(self._lower(node))
        self.logits = [self._holder(name) for name in graph.logits]
        self._losses = [self._holder(loss.name) for loss in graph.losses]
        for buffer in self._buffers:
            buffer.is_parted = buffer not in self._read_whole and bool((buffer.times_gathered == 1).all())

    def forward(self, rows: Batch, contexts: Contexts) -> None:
        """`embedded` must hold the rows' vectors."""
        self.dense.value.numpy()[:] = rows.dense
        start = 0
        for labels in (buffer.value.numpy() for buffer in self.labels):
            labels[:] = rows.labels[:, start : start + labels.shape[1]]
            start += labels.shape[1]
        for operation in self._operations:
            operation.forward(contexts)

    def backward(self, contexts: Contexts, share: float) -> list[float]:
        """Fills in the gradients, and returns each loss, both times `share`."""
        for buffer in self._buffers:
            buffer.has_gradient = False
        for loss in self._losses:
            loss.gradient.fill_(share / self._examples)
            loss.has_gradient = loss.needs_gradient
        for operation in reversed(self._operations):
            if any(output.has_gradient for output in operation.outputs):
                operation.backward(contexts)
            elif isinstance(operation, Gather) and operation.outputs[0].needs_gradient:
                operation.outputs[0].gradient.zero_()  # no loss depends on it, but its sources count on it
                operation.backward(contexts)
        for buffer in self.embedded:
            if not buffer.has_gradient:
                buffer.gradient.zero_()
        return [share * loss.value.mean().item() for loss in self._losses]

    def _lower(self, node: Node[Layer]) -> Operation:
        layer, parameters, shapes = node.layer, self._parameters[node.name], self._graph.input_shapes(node)
        if isinstance(layer, crossing.Interaction):
            vector, vectors = (self._addresses[name] for name in node.bottoms)
            stacked = self._gathered(torch.cat([vector[:, None], vectors], dim=1))
            output = self._new_tensor(node.name, stacked.needs_gradient)
            return operations.Interaction(stacked, output, shapes[1][1] + 1, shapes[1][2])

        sources = [self._holder(name) for name in node.bottoms]
        if isinstance(layer, dense.InnerProduct):
            relu = self._fuse_reader(node, elementwise.ReLU)
            dropout = relu and self._fuse_reader(relu, elementwise.Dropout)
            output = self._new_tensor((dropout or relu or node).name, needs_gradient=True)
            return Linear(sources[0], output, parameters, bool(relu), dropout.name if dropout else None)

        if isinstance(layer, dense.MLP) and all(layer.biases):
            return self._lower_mlp(node.name, layer, sources[0], parameters)

        needs_gradient = bool(parameters.weights) or any(source.needs_gradient for source in sources)
        outputs = [self._new_tensor(name, needs_gradient) for name in node.tops]
        source, output, width = sources[0], outputs[0], shapes[0][-1]
        match layer:
            case crossing.FmOrder2():
                return operations.FmOrder2(source, output, width // layer.out_dim, layer.out_dim)
            case crossing.MultiCross(projection_dim=0):
                return arithmetic.VectorCross(source, output, parameters)
            case dense.WeightMultiply():
                return arithmetic.WeightMultiply(source, output, parameters)
            case elementwise.Dropout():
                return operations.Dropout(node.name, source, output, width)
            case elementwise.Add() | elementwise.Sub():
                return arithmetic.Sum(sources, output, -1 if isinstance(layer, elementwise.Sub) else 1)
            case elementwise.ElementwiseMultiply() if len(sources) == 2:
                return arithmetic.Product(sources, output)
            case elementwise.ReduceSum() if layer.axis == len(shapes[0]) - 1:
                return arithmetic.RowSum(source, output, width)
            case losses.BinaryCrossEntropyLoss():
                return arithmetic.BinaryLoss(source, sources[1], output)
        return operations.Plain(node, list(zip(sources, shapes, strict=True)), outputs, parameters)

    def _lower_mlp(self, name: str, layer: dense.MLP, source: Buffer, parameters: Parameters) -> Operation:
        """Adds all its parts but the last, which it returns."""
        rows, parts = self._graph.shapes[name][0], []
        for n, (width, activation) in enumerate(zip(layer.num_outputs, layer.activations, strict=True)):
            is_last = n == len(layer.num_outputs) - 1
            output = self._new_tensor(name, True) if is_last else self._new_buffer(rows * width, True)
            own = Parameters(parameters.weights[2 * n : 2 * n + 2], parameters.gradients[2 * n : 2 * n + 2])
            parts.append(Linear(source, output, own, activation == "Relu", None))
            source = output
        self._operations += parts[:-1]
        return parts[-1]

    def _fuse_reader(self, node: Node[Layer], kind: type[Layer]) -> Node[Layer] | None:
        """Takes over the layer that reads the node's output, if it is the only one and of that kind."""
        readers = self._readers[node.name]
        if len(readers) != 1 or not isinstance(readers[0].layer, kind):
            return None
        self._fused.add(readers[0].name)
        return readers[0]

    def _new_tensor(self, name: str, needs_gradient: bool) -> Buffer:
        shape = self._graph.shapes[name]
        buffer = self._new_buffer(math.prod(shape), needs_gradient)
        self._addresses[name] = torch.arange(*self._first_addresses[-2:]).view(shape)
        self._holders[self._addresses[name].numpy().tobytes()] = buffer
        return buffer

    def _new_buffer(self, width: int, needs_gradient: bool) -> Buffer:
        self._buffers.append(Buffer(self._examples, width, needs_gradient))
        self._first_addresses.append(self._first_addresses[-1] + width)
        return self._buffers[-1]

    def _holder(self, name: str) -> Buffer:
        return self._gathered(self._addresses[name])

    def _gathered(self, tensor: torch.Tensor) -> Buffer:
        """A buffer with exactly these values. Readers of the same values share one."""
        addresses = tensor.reshape(-1).numpy()
        if addresses.tobytes() not in self._holders:
            owners = np.searchsorted(self._first_addresses, addresses, "right") - 1
            sources = []
            for owner in np.unique(owners):
                places = np.flatnonzero(owners == owner)
                sources.append(
                    (self._buffers[owner], addresses[places] - self._first_addresses[owner], places)
                )
            output = self._new_buffer(len(addresses), any(buffer.needs_gradient for buffer, _, _ in sources))
            self._operations.append(Gather(sources, output))
            self._holders[addresses.tobytes()] = output
        self._read_whole.add(self._holders[addresses.tobytes()])
        return self._holders[addresses.tobytes()]
