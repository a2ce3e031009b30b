"""Chooses the CPU backend's operations for each of a graph's dense layers."""

from collections import defaultdict

import torch

from ctrforge.engines.embedded.cpu import arithmetic, in_pytorch, normalization, operations, pointwise
from ctrforge.engines.embedded.cpu.addresses import AddressSpace
from ctrforge.engines.embedded.cpu.buffers import Buffer, Operation, Parameters
from ctrforge.engines.embedded.cpu.linear import Linear
from ctrforge.engines.embedded.cpu.losses import CrossEntropy
from ctrforge.engines.embedded.cpu.matrices import AlongAxis, Matrices, MatrixProduct, around_axis
from ctrforge.engines.embedded.forward import forward
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers import attention, crossing, dense, elementwise, embedded_only, losses
from ctrforge.graph.layers.base import Layer


class Lowering:
    """Turns a graph's dense layers into operations in an address space.

    Layers that only route values, such as Reshape and Concat, are run once, on the addresses.
    """

    def __init__(self, graph: Graph, space: AddressSpace, parameters: dict[str, Parameters]) -> None:
        self._graph = graph
        self._space = space
        self._parameters = parameters
        self._addresses: dict[str, torch.Tensor] = {}
        self._fused: set[str] = set()
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.bottoms:
                self._readers[name].append(node)

    def new_tensor(self, name: str, needs_gradient: bool) -> Buffer:
        """Allocates a buffer for the graph's tensor of this name."""
        buffer, self._addresses[name] = self._space.new_tensor(self._graph.shapes[name], needs_gradient)
        return buffer

    def buffer_of(self, name: str) -> Buffer:
        """Returns one buffer that holds the named tensor, adding a copy to the operations if necessary."""
        return self._space.buffer(self._addresses[name])

    def add_nodes(self) -> None:
        """Adds the operations of all nodes. The graph's inputs must have their buffers."""
        for node in self._graph.nodes:
            if node.name in self._fused:
                continue
            inputs = [self._addresses[name] for name in node.bottoms]
            if node.layer.only_routes:
                self._addresses.update(zip(node.tops, forward(node.layer, inputs), strict=True))
            else:
                self._space.operations.append(self._lower(node, inputs))

    def _lower(self, node: Node[Layer], inputs: list[torch.Tensor]) -> Operation:
        """Returns the last of the operations that compute a node, and adds any others.

        The operations also compute later nodes where they can.
        """
        layer, space, parameters = node.layer, self._space, self._parameters[node.name]
        match layer:
            case dense.InnerProduct():
                pieces = space.pieces(inputs[0])
                relu = self._fuse_reader(node, elementwise.ReLU)
                dropout = relu and self._fuse_reader(relu, elementwise.Dropout)
                output = self.new_tensor((dropout or relu or node).name, needs_gradient=True)
                return Linear(*pieces, output, parameters, bool(relu), dropout.name if dropout else None)
            case dense.MLP() if all(layer.biases):
                return self._lower_mlp(node.name, layer, inputs[0], parameters)
            case crossing.Interaction():
                stacked = space.buffer(torch.cat([inputs[0][:, None], inputs[1]], dim=1))
                output = self.new_tensor(node.name, stacked.needs_gradient)
                return operations.Interaction(stacked, output, inputs[1].shape[1] + 1, inputs[1].shape[2])
            case attention.MatrixMultiply():
                left, right = map(space.matrices, inputs)
                output = self.new_tensor(node.name, _needs_gradient(left, right))
                return MatrixProduct(left, right, Matrices.of(output, self._graph.shapes[node.name]))
            case attention.MultiHeadAttention():
                return self._lower_attention(node, layer, inputs)
            case embedded_only.Maximum():
                stacked = space.whole_buffer(torch.stack(inputs))
                output = self.new_tensor(node.name, stacked.needs_gradient)
                return pointwise.Largest(stacked, output, (1, 2, output.width))
            case elementwise.Softmax() | dense.LayerNorm() | embedded_only.ReduceMax():
                return self._lower_on_buffers(node, list(map(space.whole_buffer, inputs)))
        return self._lower_on_buffers(node, list(map(space.buffer, inputs)))

    def _lower_on_buffers(self, node: Node[Layer], sources: list[Buffer]) -> Operation:
        """Like `_lower`, for a node that reads one buffer for each of its inputs."""
        layer, parameters = node.layer, self._parameters[node.name]
        shapes = self._graph.input_shapes(node)
        passes_gradient = layer.has_gradient and any(source.needs_gradient for source in sources)
        outputs = [self.new_tensor(name, bool(parameters.weights) or passes_gradient) for name in node.tops]
        source, output, shape = sources[0], outputs[0], shapes[0]
        match layer:
            case crossing.FmOrder2():
                return operations.FmOrder2(source, output, shape[-1] // layer.out_dim, layer.out_dim)
            case crossing.MultiCross(projection_dim=0):
                return in_pytorch.VectorCross(source, output, parameters)
            case dense.WeightMultiply():
                return arithmetic.WeightMultiply(source, output, parameters)
            case dense.LayerNorm():
                return normalization.LayerNorm(source, output, parameters, layer.eps)
            case elementwise.Softmax():
                mask = sources[1] if len(sources) > 1 else None
                factor = 1 if layer.factor is None else layer.factor
                return normalization.Softmax(source, mask, output, shape, factor)
            case attention.SequenceMask():
                return normalization.SequenceMask(sources, output, self._graph.shapes[node.name])
            case elementwise.Dropout():
                return operations.Dropout(node.name, source, output, shape[-1])
            case elementwise.Add() | elementwise.Sub():
                return arithmetic.Sum(sources, output, -1 if isinstance(layer, elementwise.Sub) else 1)
            case elementwise.ElementwiseMultiply():
                for factor_source in sources[1:-1]:
                    product = self._space.new_buffer(output.width, output.needs_gradient)
                    self._space.operations.append(arithmetic.Multiply([source, factor_source], product))
                    source = product
                return arithmetic.Multiply([source, sources[-1]], output)
            case elementwise.ReduceSum() if layer.axis == len(shape) - 1:
                return arithmetic.RowSum(source, output, shape[-1])
            case elementwise.ReduceSum() | elementwise.ReduceMean():
                scale = 1 / shape[layer.axis] if isinstance(layer, elementwise.ReduceMean) else 1
                return AlongAxis(source, output, around_axis(shape, layer.axis), scale)
            case embedded_only.ReduceMax():
                return pointwise.Largest(source, output, around_axis(shape, layer.axis))
            case embedded_only.Parameter():
                return arithmetic.Parameter(output, parameters)
            case losses.BinaryCrossEntropyLoss() | losses.MultiCrossEntropyLoss():
                return CrossEntropy(layer, source, sources[1], output)
            case _ if pointwise.is_pointwise(layer):
                return pointwise.Pointwise(layer, source, output)
        return in_pytorch.AutogradLayer(node, list(zip(sources, shapes, strict=True)), outputs, parameters)

    def _lower_attention(
        self, node: Node[Layer], layer: attention.MultiHeadAttention, inputs: list[torch.Tensor]
    ) -> Operation:
        """Lowers any form of attention to the products and the softmax that it includes.

        Splitting a tensor into heads, and joining them again, changes only addresses.
        """
        space, form = self._space, layer.form(len(inputs))
        if form == "mix":
            return self._mix(node.name, *map(space.matrices, inputs))
        if form == "scores":
            query, key = inputs
        else:
            query, key, value = (
                x.unflatten(2, (layer.num_attention_heads, -1)).transpose(1, 2) for x in inputs[:3]
            )
        left, right = space.matrices(query), space.matrices(key.mT)
        shape = *query.shape[:3], key.shape[2]
        scores, addresses = space.new_tensor(shape, _needs_gradient(left, right))
        product = MatrixProduct(left, right, Matrices.of(scores, shape), query.shape[3] ** -0.5)
        if form != "whole":
            self._addresses[node.tops[0]] = addresses
            if form == "scores and values":
                self._addresses[node.tops[1]] = value
            return product
        mask = space.whole_buffer(inputs[3]) if len(inputs) == 4 else None
        # Nothing else reads the scores, so the softmax can overwrite them.
        space.operations += [product, normalization.Softmax(scores, mask, scores, shape)]
        return self._mix(node.name, Matrices.of(scores, shape), space.matrices(value))

    def _mix(self, name: str, weights: Matrices, values: Matrices) -> Operation:
        """Returns the operation that writes each head's weighted sum of values into that head's columns."""
        rows, heads, queries, _ = weights.positions.shape
        output = self.new_tensor(name, _needs_gradient(weights, values))
        joined = Matrices.of(output, (rows, queries, heads, values.positions.shape[3]))
        return MatrixProduct(weights, values, joined.transposed(1, 2))

    def _lower_mlp(self, name: str, layer: dense.MLP, x: torch.Tensor, parameters: Parameters) -> Operation:
        """Turns an MLP layer into linear operations: adds all but the last, and returns the last."""
        rows = self._graph.shapes[name][0]
        parts, pieces = [], self._space.pieces(x)
        for n, (width, activation) in enumerate(zip(layer.num_outputs, layer.activations, strict=True)):
            is_last = n == len(layer.num_outputs) - 1
            output = self.new_tensor(name, True) if is_last else self._space.new_buffer(rows * width, True)
            layer_parameters = Parameters(
                parameters.weights[2 * n : 2 * n + 2], parameters.gradients[2 * n : 2 * n + 2]
            )
            parts.append(Linear(*pieces, output, layer_parameters, activation == "Relu", None))
            pieces = None, [output]
        self._space.operations += parts[:-1]
        return parts[-1]

    def _fuse_reader(self, node: Node[Layer], layer_type: type[Layer]) -> Node[Layer] | None:
        """Returns the only reader of a node's output, if it is a `layer_type`, and marks it as fused."""
        readers = self._readers[node.name]
        if len(readers) != 1 or not isinstance(readers[0].layer, layer_type):
            return None
        self._fused.add(readers[0].name)
        return readers[0]


def _needs_gradient(*operands: Matrices) -> bool:
    return any(operand.buffer.needs_gradient for operand in operands)
