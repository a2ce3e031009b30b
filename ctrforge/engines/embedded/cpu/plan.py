"""Rewrites a graph into operations over fixed buffers, by its patterns alone."""

import math
from collections import defaultdict

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.cpu import arithmetic, in_pytorch, operations
from ctrforge.engines.embedded.cpu.buffers import Buffer, Contexts, Gather, Operation, Parameters, runs_in
from ctrforge.engines.embedded.cpu.linear import Linear
from ctrforge.engines.embedded.cpu.program import Program
from ctrforge.engines.embedded.forward import forward
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers import crossing, dense, elementwise, losses
from ctrforge.graph.layers.base import Layer

# A linear layer reads its input in pieces where they lie, if they are this wide on average.
_WIDE_PIECE = 32


class Plan:
    """The dense part of a graph, for batches of one size.

    Every column of every buffer has an address, and a tensor is an array of addresses. Layers that only route
    values are run once, on the addresses. Values are copied only when another layer can't read them in place.
    """

    def __init__(
        self, graph: Graph, examples: int, parameters: dict[str, Parameters], threads: int, share: float
    ) -> None:
        """These examples are a `broadcast` of those that the losses are averaged over."""
        self._graph, self._examples, self._parameters = graph, examples, parameters
        self._threads, self._share = threads, share
        self._programs: dict[bool, Program] = {}
        self._buffers: list[Buffer] = []
        self._first_addresses = [0]
        self._addresses: dict[str, torch.Tensor] = {}
        self._holders: dict[bytes, Buffer] = {}
        self._operations: list[Operation] = []
        self._fused: set[str] = set()
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.bottoms:
                self._readers[name].append(node)

        counts = self._new_tensor(graph.data.dense, needs_gradient=False)
        labels = [self._new_tensor(name, needs_gradient=False) for name in graph.data.labels]
        self.embedded = [self._new_tensor(table.name, needs_gradient=True) for table in graph.tables]
        for node in graph.nodes:
            if node.layer.only_routes:
                routed = forward(node.layer, [self._addresses[name] for name in node.bottoms])
                self._addresses.update(zip(node.tops, routed, strict=True))
            elif node.name not in self._fused:
                self._operations.append(self._lower(node))
        logits = [self._holder(name) for name in graph.logits]
        self._losses = [self._holder(loss.name) for loss in graph.losses]
        # As arrays, which a step handles several times as fast as tensors.
        self._dense = counts.value.numpy()
        self.labels, self.logits, self._loss_values = (
            [buffer.value.numpy() for buffer in buffers] for buffers in (labels, logits, self._losses)
        )

    def run(self, rows: Batch, contexts: Contexts, training: bool) -> None:
        """`embedded` must hold the rows' vectors. Training goes on to the losses and the gradients."""
        self._dense[:] = rows.dense
        start = 0
        for labels in self.labels:
            labels[:] = rows.labels[:, start : start + labels.shape[1]]
            start += labels.shape[1]
        if training not in self._programs:
            self._programs[training] = self._program(training)
        for operation in self._operations:
            operation.prepare(contexts)
        self._programs[training].run()

    def losses(self) -> torch.Tensor:
        with np.errstate(all="ignore"):  # the loop reports divergence
            means = [values.sum() * (self._share / values.size) for values in self._loss_values]
            return torch.from_numpy(np.array(means, np.float32))

    def _program(self, training: bool) -> Program:
        program = Program(self._examples, self._threads, training)
        for operation in self._operations:
            if training or operation.outputs[0] not in self._losses:
                operation.forward(program)
        if training:
            self._backward(program)
        program.finish()
        return program

    def _backward(self, program: Program) -> None:
        for loss in self._losses:
            loss.gradient.fill_(self._share / self._examples)
            loss.written[:] = loss.needs_gradient
        for operation in reversed(self._operations):
            if any(output.written.any() for output in operation.outputs):
                for output in operation.outputs:
                    output.complete(program)
                operation.backward(program)
        for buffer in self.embedded:
            buffer.complete(program)

    def _lower(self, node: Node[Layer]) -> Operation:
        layer, parameters, shapes = node.layer, self._parameters[node.name], self._graph.input_shapes(node)
        if isinstance(layer, crossing.Interaction):
            vector, vectors = (self._addresses[name] for name in node.bottoms)
            stacked = self._gathered(torch.cat([vector[:, None], vectors], dim=1))
            output = self._new_tensor(node.name, stacked.needs_gradient)
            return operations.Interaction(stacked, output, shapes[1][1] + 1, shapes[1][2])

        if isinstance(layer, dense.InnerProduct):
            sources = self._pieces(node.bottoms[0])
            relu = self._fuse_reader(node, elementwise.ReLU)
            dropout = relu and self._fuse_reader(relu, elementwise.Dropout)
            output = self._new_tensor((dropout or relu or node).name, needs_gradient=True)
            return Linear(sources, output, parameters, bool(relu), dropout.name if dropout else None)

        if isinstance(layer, dense.MLP) and all(layer.biases):
            return self._lower_mlp(node.name, layer, self._pieces(node.bottoms[0]), parameters)

        sources = [self._holder(name) for name in node.bottoms]
        needs_gradient = bool(parameters.weights) or any(source.needs_gradient for source in sources)
        outputs = [self._new_tensor(name, needs_gradient) for name in node.tops]
        source, output, width = sources[0], outputs[0], shapes[0][-1]
        match layer:
            case crossing.FmOrder2():
                return operations.FmOrder2(source, output, width // layer.out_dim, layer.out_dim)
            case crossing.MultiCross(projection_dim=0):
                return in_pytorch.VectorCross(source, output, parameters)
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
        return in_pytorch.Plain(node, list(zip(sources, shapes, strict=True)), outputs, parameters)

    def _lower_mlp(
        self, name: str, layer: dense.MLP, sources: list[Buffer], parameters: Parameters
    ) -> Operation:
        """Adds all its parts but the last, which it returns."""
        rows, parts = self._graph.shapes[name][0], []
        for n, (width, activation) in enumerate(zip(layer.num_outputs, layer.activations, strict=True)):
            is_last = n == len(layer.num_outputs) - 1
            output = self._new_tensor(name, True) if is_last else self._new_buffer(rows * width, True)
            own = Parameters(parameters.weights[2 * n : 2 * n + 2], parameters.gradients[2 * n : 2 * n + 2])
            parts.append(Linear(sources, output, own, activation == "Relu", None))
            sources = [output]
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
        self._buffers.append(Buffer.new(self._examples, width, needs_gradient))
        self._first_addresses.append(self._first_addresses[-1] + width)
        return self._buffers[-1]

    def _holder(self, name: str) -> Buffer:
        return self._gathered(self._addresses[name])

    def _pieces(self, name: str) -> list[Buffer]:
        """Buffers that hold the tensor's columns between them, in order."""
        tensor = self._addresses[name]
        pieces = self._in_place(tensor, tensor.numel() // _WIDE_PIECE)
        return pieces or [self._gathered(tensor)]

    def _in_place(self, tensor: torch.Tensor, most: int) -> list[Buffer]:
        """At `most` so many runs of other buffers' columns, or none. An example's rows must be adjacent."""
        addresses = tensor.reshape(-1).numpy()
        if addresses.tobytes() in self._holders:
            return [self._holders[addresses.tobytes()]]
        owners = self._owners(addresses)
        runs = runs_in(addresses + owners)
        if len(runs) > most or len(addresses) != tensor.shape[-1]:
            return []
        return [
            self._buffers[owners[n]].columns(addresses[n] - self._first_addresses[owners[n]], length)
            for n, length in runs
        ]

    def _owners(self, addresses: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_addresses, addresses, "right") - 1

    def _gathered(self, tensor: torch.Tensor) -> Buffer:
        """A buffer with exactly these values. Readers of the same copy share it."""
        if found := self._in_place(tensor, 1):
            return found[0]
        addresses = tensor.reshape(-1).numpy()
        owners, sources = self._owners(addresses), []
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            sources.append((self._buffers[owner], addresses[places] - self._first_addresses[owner], places))
        output = self._new_buffer(len(addresses), any(buffer.needs_gradient for buffer, _, _ in sources))
        self._operations.append(Gather(sources, output))
        self._holders[addresses.tobytes()] = output
        return output
