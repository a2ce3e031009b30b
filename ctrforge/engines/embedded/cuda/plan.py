"""Compiles a graph's dense layers into fused operations for a GPU."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from ctrforge.engines.embedded.cuda import operations
from ctrforge.engines.embedded.cuda.column_sums import ColumnSum
from ctrforge.engines.embedded.cuda.operations import Operation, padded_width
from ctrforge.engines.embedded.forward import forward
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.state import State
from ctrforge.graph.graph import Node
from ctrforge.graph.layers import crossing, dense, elementwise, losses
from ctrforge.graph.layers.base import Layer

# An address is a buffer's number times this, plus a column's number.
_BUFFER = 1 << 32
# The address of a zero. The addresses below it stand for sums that no buffer holds.
_ZERO = -1


@dataclass(frozen=True, eq=False)
class Input:
    """A matrix that an operation reads. Term `i` adds the value at `addresses[i]` to column `columns[i]`."""

    read: ColumnSum
    columns: np.ndarray
    addresses: np.ndarray


@dataclass
class Call:
    """An operation with its inputs, and with the buffers that it writes."""

    operation: Operation
    inputs: list[Input]
    outputs: list[int]
    is_for_training: bool
    # What adds up each output's gradient, or None if the call has no backward pass. The sources of these sums
    # are the gradients of inputs, and this call's are numbered from `first_input`.
    gradients: list[ColumnSum] | None = None
    first_input: int = 0


class Plan:
    """The dense layers of a graph as a list of `calls`, for batches of any size.

    A buffer is a matrix with one row for each example. Buffer 0 is the dense features, buffer 1 the labels,
    and the pooled vectors of the tables follow. The plan represents a tensor as an array of the addresses of
    its values. Layers that only route values are run once, on the addresses, and so are the sums that give
    one value for each example. Values are copied only when an operation can't read them in place.
    """

    def __init__(self, state: State) -> None:
        graph = state.graph
        self._graph = graph
        self._device = state.device
        self.calls: list[Call] = []
        self._gradient_widths: list[int] = []
        self._needs_gradient: list[bool] = []
        self._addresses: dict[str, np.ndarray] = {}
        self._sums: list[np.ndarray] = []
        self._stored_sums: dict[int, int] = {}
        self._readers_of_values: dict[bytes, ColumnSum] = {}
        self._weight_positions = state.by_layer(torch.arange(graph.dense_parameter_count))
        self._padded_positions = [np.empty(0, np.int64)]
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in node.bottoms:
                self._readers[name].append(node)
        # The training accuracy is counted either by the losses' kernels or for all losses by the backend.
        self.counts_accuracy = all(type(node.layer) is losses.BinaryCrossEntropyLoss for node in graph.losses)

        self._addresses[graph.data.dense] = self._new_buffer(graph.shapes[graph.data.dense], False)
        labels = self._new_buffer((1, graph.data.label_width), False)
        bounds = np.cumsum(list(graph.data.labels.values()))
        self._addresses.update(zip(graph.data.labels, np.split(labels, bounds[:-1], 1), strict=True))
        for table in graph.tables:
            self._addresses[table.name] = self._new_buffer(graph.shapes[table.name], True)
        for node in graph.nodes:
            if node.name not in self._addresses:  # or an earlier operation computes it too
                self._addresses.update(zip(node.tops, self._lower(node), strict=False))
        self.logits = [self._input(self._addresses[name]).read for name in graph.logits]
        self.table_gradients = self._plan_backward()
        # For each value of the padded matrices, its position in the dense weights, or -1.
        self.padded_positions = to_device(
            np.concatenate(self._padded_positions).astype(np.int32), self._device
        )

    def _lower(self, node: Node[Layer]) -> list[np.ndarray]:
        """Adds the calls that compute a node, and returns the addresses of its outputs."""
        layer, inputs = node.layer, [self._addresses[name] for name in node.bottoms]
        shape = self._graph.shapes[node.name]
        match layer:
            case _ if layer.only_routes:
                return [top.numpy() for top in forward(layer, [torch.from_numpy(x) for x in inputs])]
            case elementwise.Add() | elementwise.ReduceSum() if math.prod(shape) == 1:
                self._sums.append(np.concatenate([self._terms(x) for x in inputs]))
                return [np.full(shape, _ZERO - len(self._sums))]
            case dense.InnerProduct():
                return [self._linear(node, inputs[0], 0, True, False, True)]
            case dense.MLP():
                x = inputs[0]
                for part, (activation, bias) in enumerate(zip(layer.activations, layer.biases, strict=True)):
                    x = self._linear(
                        node, x, 2 * part, bias, activation == "Relu", part == len(layer.biases) - 1
                    )
                return [x]
            case dense.WeightMultiply() if not self._has_gradient(inputs[0]):
                return self._call(operations.WeightMultiply(node.name), inputs, [shape], True)
            case crossing.FmOrder2() if inputs[0].ndim == 2:
                operation = operations.FmOrder2(inputs[0].shape[1] // layer.out_dim, layer.out_dim)
                return self._call(operation, [_padded(inputs[0])], [shape])
            case crossing.Interaction():
                return [self._interaction(*inputs)]
            case losses.Loss():
                self._loss(node, inputs)
                return []
        return self._in_pytorch(node, inputs)

    def _in_pytorch(self, node: Node[Layer], inputs: list[np.ndarray]) -> list[np.ndarray]:
        operation = operations.InPyTorch(
            node, [x.shape for x in inputs], list(map(self._has_gradient, inputs))
        )
        shapes = [self._graph.shapes[name] for name in node.tops]
        has_weights = bool(self._weight_positions[node.name])
        return self._call(operation, inputs, shapes, has_weights, isinstance(node.layer, losses.Loss))

    def _loss(self, node: Node[Layer], inputs: list[np.ndarray]) -> None:
        position = [loss.name for loss in self._graph.losses].index(node.name)
        if self.counts_accuracy:
            loss = self._graph.losses[position].layer
            operation: Operation = operations.BinaryCrossEntropy(position, loss.loss_weight)
        else:
            operation, inputs = operations.MeanLoss(position), self._in_pytorch(node, inputs)
        self._call(operation, inputs, [], is_for_training=True)

    def _linear(
        self, node: Node[Layer], x: np.ndarray, matrix: int, has_bias: bool, has_relu: bool, is_last: bool
    ) -> np.ndarray:
        """Adds a product with one of a node's matrices. The last takes in a following ReLU and Dropout."""
        fused = [node]
        if is_last and not has_relu and (relu := self._only_reader(node, elementwise.ReLU)):
            fused.append(relu)
            has_relu = True
        dropout = self._only_reader(fused[-1], elementwise.Dropout) if is_last and has_relu else None
        positions = self._weight_positions[node.name][matrix].numpy()
        padded = _padded(_padded(positions.T).T)
        operation = operations.Linear(
            name=node.name,
            bias=matrix + 1 if has_bias else None,
            start=sum(map(len, self._padded_positions)),
            shape=padded.shape,
            width=positions.shape[1],
            has_relu=has_relu,
            dropout=dropout.name if dropout else None,
            passes_back=self._has_gradient(x),
        )
        self._padded_positions.append(padded.ravel())
        (whole,) = self._call(operation, [_padded(x)], [(*x.shape[:-1], padded.shape[1])], True)
        y = whole[..., : operation.width]
        # The buffer's own padding is zeros, so a reader of padded rows needs no copy.
        self._readers_of_values[_padded(y).tobytes()] = self._input(whole).read
        if y.size == operation.width:
            self._gradient_widths[-1] = y.size
        self._addresses.update({each.name: y for each in [*fused[1:], dropout] if each})
        return y

    def _only_reader(self, node: Node[Layer], kind: type[Layer]) -> Node[Layer] | None:
        """Returns the one node that reads a node's output, if there is only one and it is of this kind."""
        readers = self._readers[node.name]
        return readers[0] if len(readers) == 1 and type(readers[0].layer) is kind else None

    def _interaction(self, first: np.ndarray, others: np.ndarray) -> np.ndarray:
        vectors = np.concatenate([first[:, None], others], 1)
        rows, count, _ = vectors.shape
        vectors = _padded(_padded(vectors.swapaxes(1, 2)).swapaxes(1, 2))
        side = vectors.shape[1]
        (products,) = self._call(
            operations.DotProducts(side, vectors.shape[2]), [vectors], [(rows, side, side)]
        )
        row, column = np.tril_indices(count, -1)
        return np.concatenate([first, products[:, row, column], np.full((rows, 1), _ZERO)], 1)

    def _call(
        self,
        operation: Operation,
        inputs: list[np.ndarray],
        shapes: list[tuple[int, ...]],
        has_weights: bool = False,
        is_for_training: bool = False,
    ) -> list[np.ndarray]:
        """Adds a call with a new buffer for each of the `shapes`, and returns those buffers' addresses."""
        readers = [self._input(x) for x in inputs]
        needs_gradient = has_weights or any(map(self._has_gradient, inputs))
        first = len(self._needs_gradient)
        self.calls.append(Call(operation, readers, list(range(first, first + len(shapes))), is_for_training))
        return [self._new_buffer(shape, needs_gradient) for shape in shapes]

    def _new_buffer(self, shape: tuple[int, ...], needs_gradient: bool) -> np.ndarray:
        """Returns the addresses of a new buffer that holds a tensor of this shape."""
        self._gradient_widths.append(math.prod(shape))
        self._needs_gradient.append(needs_gradient)
        return (len(self._needs_gradient) - 1) * _BUFFER + np.arange(math.prod(shape)).reshape(shape)

    def _terms(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the addresses in buffers whose values add up to the total of a tensor."""
        sums = [self._sums[_ZERO - 1 - address] for address in addresses[addresses < _ZERO]]
        return np.concatenate([addresses[addresses > _ZERO], *sums])

    def _has_gradient(self, addresses: np.ndarray) -> bool:
        return bool(np.array(self._needs_gradient)[self._terms(addresses) // _BUFFER].any())

    def _input(self, tensor: np.ndarray) -> Input:
        """Returns the input that reads a tensor. Inputs of the same values share one `ColumnSum`."""
        flat = tensor.flatten()
        if len(flat) == 1:
            addresses = self._terms(flat)
            columns = np.zeros_like(addresses)
        else:
            for address in np.unique(flat[flat < _ZERO]).tolist():
                if address not in self._stored_sums:
                    (stored,) = self._call(operations.Identity(), [np.array([[address]])], [(1, 1)])
                    self._stored_sums[address] = stored.item()
                flat[flat == address] = self._stored_sums[address]
            columns = np.flatnonzero(flat != _ZERO)
            addresses = flat[columns]
        key = flat.tobytes()
        if key not in self._readers_of_values:
            self._readers_of_values[key] = ColumnSum(
                len(flat), columns, *divmod(addresses, _BUFFER), self._device
            )
        return Input(self._readers_of_values[key], columns, addresses)

    def _plan_backward(self) -> list[ColumnSum]:
        """Gives each call that a loss depends on its gradients, and returns those of the tables' buffers."""
        # For each buffer, the terms of its gradient: its own columns, the inputs that read them, and theirs.
        terms: list[list[np.ndarray]] = [[np.empty((3, 0), np.int64)] for _ in self._needs_gradient]

        def gradient(buffer: int) -> ColumnSum:
            targets, sources, columns = np.concatenate(terms[buffer], 1)
            return ColumnSum(self._gradient_widths[buffer], targets, sources, columns, self._device)

        count = 0
        for call in reversed(self.calls):
            if call.outputs and all(len(terms[buffer]) == 1 for buffer in call.outputs):
                continue
            call.gradients, call.first_input = list(map(gradient, call.outputs)), count
            for each in call.inputs:
                buffers, targets = divmod(each.addresses, _BUFFER)
                all_terms = np.stack([targets, np.full_like(targets, count), each.columns])
                for buffer in np.unique(buffers):
                    if self._needs_gradient[buffer]:
                        terms[buffer].append(all_terms[:, buffers == buffer])
                count += 1
        return [gradient(2 + position) for position in range(len(self._graph.tables))]


def _padded(addresses: np.ndarray) -> np.ndarray:
    """Pads the last axis of an array with -1, which stands for a zero."""
    width = addresses.shape[-1]
    padding = [*[(0, 0)] * (addresses.ndim - 1), (0, padded_width(width) - width)]
    return np.pad(addresses, padding, constant_values=_ZERO)
