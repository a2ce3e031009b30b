"""Compiles a graph's dense layers into fused operations over fixed buffers."""

import math
from collections import defaultdict

import numpy as np
import torch

from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.engines.embedded.cpu import arithmetic, in_pytorch, operations
from ctrforge.engines.embedded.cpu.buffers import (
    Buffer,
    Contexts,
    Gather,
    Operation,
    Parameters,
    consecutive_runs,
)
from ctrforge.engines.embedded.cpu.linear import Linear
from ctrforge.engines.embedded.cpu.losses import CrossEntropy
from ctrforge.engines.embedded.cpu.program import Program
from ctrforge.engines.embedded.forward import forward
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers import crossing, dense, elementwise, losses
from ctrforge.graph.layers.base import Layer

# A linear layer reads the pieces of a concatenated input in place, if they are this wide on average.
_WIDE_PIECE = 32


class Plan:
    """The dense layers of a graph, compiled for batches of one size.

    Every column of every buffer has an address, and the plan represents a tensor as an array of addresses.
    Layers that only route values, such as Reshape and Concat, are run once, on the addresses. Values are
    copied only when a later layer can't read them in place.
    """

    def __init__(
        self, graph: Graph, examples: int, parameters: dict[str, Parameters], threads: int, loss_scale: float
    ) -> None:
        """`loss_scale` multiplies the losses and their gradients.

        With gradient accumulation, it is the fraction of the whole batch that `examples` make up.
        """
        self._graph = graph
        self._examples = examples
        self._parameters = parameters
        self._threads = threads
        self._loss_scale = loss_scale
        self._programs: dict[bool, Program] = {}
        self._buffers: list[Buffer] = []
        self._first_addresses = [0]
        self._addresses: dict[str, torch.Tensor] = {}
        self._buffer_by_addresses: dict[bytes, Buffer] = {}
        self._operations: list[Operation] = []
        self._fused: set[str] = set()
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.bottoms:
                self._readers[name].append(node)

        dense_input = self._new_tensor(graph.data.dense, needs_gradient=False)
        labels = [self._new_tensor(name, needs_gradient=False) for name in graph.data.labels]
        self.embedded = [self._new_tensor(table.name, needs_gradient=True) for table in graph.tables]
        for node in graph.nodes:
            if node.layer.only_routes:
                routed = forward(node.layer, [self._addresses[name] for name in node.bottoms])
                self._addresses.update(zip(node.tops, routed, strict=True))
            elif node.name not in self._fused:
                self._operations.append(self._lower(node))
        logits = [self._buffer_of(name) for name in graph.logits]
        self._losses = [self._buffer_of(loss.name) for loss in graph.losses]
        # These are kept as numpy arrays, because each use of a tensor would cost several times as much.
        self._dense = dense_input.value.numpy()
        self.labels = [buffer.value.numpy() for buffer in labels]
        self.logits = [buffer.value.numpy() for buffer in logits]
        self._loss_values = [buffer.value.numpy() for buffer in self._losses]
        self._loss_gradients = [buffer.gradient.numpy() for buffer in self._losses]
        self._row_weights: np.ndarray | None = None

    def run(self, rows: Batch, contexts: Contexts, training: bool) -> None:
        """Computes the logits, and in training also the losses and all gradients.

        The caller must first write the rows' pooled embeddings to the buffers in `embedded`.
        """
        self._dense[:] = rows.dense
        start = 0
        for labels in self.labels:
            labels[:] = rows.labels[:, start : start + labels.shape[1]]
            start += labels.shape[1]
        if training not in self._programs:
            self._programs[training] = self._record(training)
        if training:
            self._set_row_weights(rows.extras.get(WEIGHTS))
        for operation in self._operations:
            operation.prepare(contexts)
        self._programs[training].run()

    def _set_row_weights(self, weights: np.ndarray | None) -> None:
        """Scales the gradient with which each row's backward pass begins. No kernel knows of weights."""
        if weights is None and self._row_weights is None:
            return
        self._row_weights = None if weights is None else weights[:, None]
        factors = 1 if self._row_weights is None else self._row_weights
        for gradient in self._loss_gradients:
            gradient[:] = factors * (self._loss_scale / self._examples)

    def losses(self) -> torch.Tensor:
        """Returns the mean of each loss in the last training run, times `loss_scale`."""
        with np.errstate(all="ignore"):  # the loop reports divergence
            by_loss = self._loss_values
            if self._row_weights is not None:
                by_loss = [values * self._row_weights for values in by_loss]
            means = [values.sum() * (self._loss_scale / values.size) for values in by_loss]
            return torch.from_numpy(np.array(means, np.float32))

    def _record(self, training: bool) -> Program:
        """Records the program for a training step or for scoring."""
        program = Program(self._examples, self._threads, training)
        for operation in self._operations:
            if training or operation.outputs[0] not in self._losses:
                operation.forward(program)
        if training:
            self._record_backward(program)
        program.finish()
        return program

    def _record_backward(self, program: Program) -> None:
        """Records the backward pass, leaving out the operations that no loss depends on."""
        for loss in self._losses:
            loss.gradient.fill_(self._loss_scale / self._examples)
            loss.written[:] = loss.needs_gradient
        for operation in reversed(self._operations):
            if any(output.written.any() for output in operation.outputs):
                for output in operation.outputs:
                    output.zero_unwritten_gradient(program)
                operation.backward(program)
        for buffer in self.embedded:
            buffer.zero_unwritten_gradient(program)

    def _lower(self, node: Node[Layer]) -> Operation:
        """Returns the operation that computes a node, fused with later nodes where possible."""
        layer = node.layer
        parameters = self._parameters[node.name]
        shapes = self._graph.input_shapes(node)
        if isinstance(layer, crossing.Interaction):
            vector, vectors = (self._addresses[name] for name in node.bottoms)
            stacked = self._gather(torch.cat([vector[:, None], vectors], dim=1))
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

        sources = [self._buffer_of(name) for name in node.bottoms]
        passes_gradient = layer.has_gradient and any(source.needs_gradient for source in sources)
        needs_gradient = bool(parameters.weights) or passes_gradient
        outputs = [self._new_tensor(name, needs_gradient) for name in node.tops]
        source = sources[0]
        output = outputs[0]
        width = shapes[0][-1]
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
                return arithmetic.Multiply(sources, output)
            case elementwise.ReduceSum() if layer.axis == len(shapes[0]) - 1:
                return arithmetic.RowSum(source, output, width)
            case losses.BinaryCrossEntropyLoss() | losses.MultiCrossEntropyLoss():
                return CrossEntropy(layer, source, sources[1], output)
        return in_pytorch.AutogradLayer(node, list(zip(sources, shapes, strict=True)), outputs, parameters)

    def _lower_mlp(
        self, name: str, layer: dense.MLP, sources: list[Buffer], parameters: Parameters
    ) -> Operation:
        """Turns an MLP layer into linear operations: adds all but the last, and returns the last."""
        rows = self._graph.shapes[name][0]
        parts = []
        for n, (width, activation) in enumerate(zip(layer.num_outputs, layer.activations, strict=True)):
            is_last = n == len(layer.num_outputs) - 1
            output = self._new_tensor(name, True) if is_last else self._new_buffer(rows * width, True)
            layer_parameters = Parameters(
                parameters.weights[2 * n : 2 * n + 2], parameters.gradients[2 * n : 2 * n + 2]
            )
            parts.append(Linear(sources, output, layer_parameters, activation == "Relu", None))
            sources = [output]
        self._operations += parts[:-1]
        return parts[-1]

    def _fuse_reader(self, node: Node[Layer], layer_type: type[Layer]) -> Node[Layer] | None:
        """Returns the only reader of a node's output, if it is a `layer_type`, and marks it as fused."""
        readers = self._readers[node.name]
        if len(readers) != 1 or not isinstance(readers[0].layer, layer_type):
            return None
        self._fused.add(readers[0].name)
        return readers[0]

    def _new_tensor(self, name: str, needs_gradient: bool) -> Buffer:
        """Allocates a buffer for the graph's tensor of this name."""
        shape = self._graph.shapes[name]
        buffer = self._new_buffer(math.prod(shape), needs_gradient)
        self._addresses[name] = torch.arange(*self._first_addresses[-2:]).view(shape)
        self._buffer_by_addresses[self._addresses[name].numpy().tobytes()] = buffer
        return buffer

    def _new_buffer(self, width: int, needs_gradient: bool) -> Buffer:
        """Allocates a buffer, and gives its columns the next free addresses."""
        self._buffers.append(Buffer.new(self._examples, width, needs_gradient))
        self._first_addresses.append(self._first_addresses[-1] + width)
        return self._buffers[-1]

    def _buffer_of(self, name: str) -> Buffer:
        """Returns one buffer that holds the named tensor, adding a copy to the plan if necessary."""
        return self._gather(self._addresses[name])

    def _pieces(self, name: str) -> list[Buffer]:
        """Returns buffers that, side by side, hold the named tensor's columns."""
        tensor = self._addresses[name]
        pieces = self._views(tensor, tensor.numel() // _WIDE_PIECE)
        return pieces or [self._gather(tensor)]

    def _views(self, tensor: torch.Tensor, max_views: int) -> list[Buffer]:
        """Returns at most `max_views` views of existing buffers that make up a tensor, or else an empty list.

        A tensor with several rows per example has views only if it is a whole buffer.
        """
        addresses = tensor.reshape(-1).numpy()
        if addresses.tobytes() in self._buffer_by_addresses:
            return [self._buffer_by_addresses[addresses.tobytes()]]
        buffer_indices = self._buffer_indices(addresses)
        # Adding the buffer's index breaks a run where one buffer ends and the next begins.
        runs = consecutive_runs(addresses + buffer_indices)
        if len(runs) > max_views or len(addresses) != tensor.shape[-1]:
            return []
        return [
            self._buffers[buffer_indices[n]].columns(
                addresses[n] - self._first_addresses[buffer_indices[n]], length
            )
            for n, length in runs
        ]

    def _buffer_indices(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the index of the buffer that each address lies in."""
        return np.searchsorted(self._first_addresses, addresses, "right") - 1

    def _gather(self, tensor: torch.Tensor) -> Buffer:
        """Returns one buffer with the values at these addresses: a view, or else a shared copy."""
        if found := self._views(tensor, 1):
            return found[0]
        addresses = tensor.reshape(-1).numpy()
        buffer_indices = self._buffer_indices(addresses)
        sources = []
        for index in np.unique(buffer_indices):
            targets = np.flatnonzero(buffer_indices == index)
            sources.append((self._buffers[index], addresses[targets] - self._first_addresses[index], targets))
        output = self._new_buffer(len(addresses), any(buffer.needs_gradient for buffer, _, _ in sources))
        self._operations.append(Gather(sources, output))
        self._buffer_by_addresses[addresses.tobytes()] = output
        return output
