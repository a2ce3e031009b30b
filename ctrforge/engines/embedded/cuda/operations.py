"""The operations that a GPU's plan is made of, each with its forward and its backward pass.

Every input, output and gradient is a matrix with one row for each example. If a tensor has several rows for
an example, they lie side by side in that row.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ctrforge.engines.embedded.cuda import dense_kernels as kernels
from ctrforge.engines.embedded.cuda.launching import launch_on_tiles, launch_on_values, tile_size
from ctrforge.engines.embedded.forward import Context, forward
from ctrforge.engines.embedded.precision import Precision
from ctrforge.engines.embedded.randomness import KEEP_ALL, DropoutMask
from ctrforge.graph.graph import Node
from ctrforge.graph.layers.base import Layer, Shape

# Takes the gradient of each output, and returns that of each input. It adds to the weights' gradients.
Backward = Callable[..., Sequence[torch.Tensor | None]]
Results = tuple[Sequence[torch.Tensor], Backward]
_VALUES_PER_TILE = 2048


def padded_width(width: int) -> int:
    """Rounds a width up so that rows are aligned to 16 bytes, which cuBLAS's fastest kernels need."""
    return width + -width % 8


def _launch(kernel: Any, shape: Any, *arguments: Any, **constants: Any) -> None:
    """Launches a kernel on the tiles of a matrix of this shape."""
    columns = tile_size(shape[1], 64)
    launch_on_tiles(kernel, shape, (_VALUES_PER_TILE // columns, columns), *arguments, **constants)


def _strided(matrix: torch.Tensor) -> tuple[Any, ...]:
    return matrix, *matrix.stride()


@dataclass(frozen=True)
class DeviceMask(DropoutMask):
    """A dropout mask whose random stream is read from a tensor, so that each replay draws a new mask."""

    stream: Any  # a tensor

    def kept(self, rows: int, width: int, device: torch.device) -> torch.Tensor:
        kept = torch.empty((rows, width), dtype=torch.bool, device=device)
        arguments = kept, self.stream, rows, self.part * rows
        _launch(kernels.draw_mask, kept.shape, *arguments, THRESHOLD=self.threshold, WIDTH=width)
        return kept


@dataclass(frozen=True)
class Pass:
    """What all operations share in one pass over a batch. In scoring, the gradients are empty."""

    examples: int
    training: bool
    precision: Precision
    # The type of the matrix products.
    dtype: torch.dtype
    contexts: Mapping[str, Context]
    weights: Mapping[str, Sequence[torch.Tensor]]
    gradients: Mapping[str, Sequence[torch.Tensor]]
    # The linear layers' matrices one after another, padded and in the type of the products.
    padded_weights: torch.Tensor
    padded_gradients: torch.Tensor
    # The value of each loss, and the share of the whole batch that this pass has.
    losses: torch.Tensor
    share: float
    row_weights: torch.Tensor | None
    accuracy_counts: torch.Tensor


class Operation(ABC):
    """One layer, or several that are computed together."""

    # Whether the inputs are wanted in the type of the matrix products, and not in float32.
    is_product = False

    @abstractmethod
    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        """Returns the outputs, and the function that computes the backward pass. An input may be any view."""


@dataclass(frozen=True)
class Identity(Operation):
    """Keeps its input, which is a sum of columns that would otherwise be added up for each reader."""

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        return inputs, lambda gradient: [gradient]


@dataclass(frozen=True)
class Linear(Operation):
    """A matrix product, followed by one kernel for the bias, ReLU and dropout.

    Its input and output are padded with zeros. Its matrix lies at `start` in the padded weights.
    """

    is_product = True

    name: str
    bias: int | None  # the bias's position among the layer's weights
    start: int
    shape: tuple[int, int]
    width: int
    has_relu: bool
    dropout: str | None
    passes_back: bool

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        region = slice(self.start, self.start + math.prod(self.shape))
        matrix = current.padded_weights[region].view(self.shape)
        x = inputs[0].to(current.dtype).contiguous().view(-1, self.shape[0])
        y = x @ matrix
        mask = current.contexts[self.dropout].mask if self.dropout else KEEP_ALL
        constants = {"WIDTH": self.width, "PADDED": self.shape[1], "SCALE": mask.scale}
        constants |= {"BIAS": self.bias is not None, "RELU": self.has_relu, "THRESHOLD": mask.threshold}
        # A kernel gets `y` in place of a tensor that it does not use.
        bias = y if self.bias is None else current.weights[self.name][self.bias]
        stream = mask.stream if mask.threshold else y
        _launch(kernels.activate, y.shape, y, bias, stream, len(y), mask.part * len(y), **constants)

        def backward(gradient: torch.Tensor) -> list[torch.Tensor | None]:
            dy = torch.empty_like(y)
            bias_gradient = y if self.bias is None else current.gradients[self.name][self.bias]
            arguments = dy, bias_gradient, y, len(y), *_strided(gradient.reshape(len(y), -1))
            _launch(kernels.activate_backward, y.shape, *arguments, **constants)
            torch.mm(x.T, dy, out=current.padded_gradients[region].view(self.shape))
            return [(dy @ matrix.T).view(current.examples, -1) if self.passes_back else None]

        return [y.view(current.examples, -1)], backward


@dataclass(frozen=True)
class DotProducts(Operation):
    """The dot products of all pairs of `count` vectors of one `width`, as a square matrix."""

    is_product = True

    count: int
    width: int

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        vectors = inputs[0].to(current.dtype).reshape(-1, self.count, self.width)

        def backward(gradient: torch.Tensor) -> list[torch.Tensor]:
            square = gradient.to(current.dtype).reshape(-1, self.count, self.count)
            return [((square + square.mT) @ vectors).view(current.examples, -1)]

        return [(vectors @ vectors.mT).view(current.examples, -1)], backward


@dataclass(frozen=True)
class WeightMultiply(Operation):
    """WeightMultiply of an input that needs no gradient, such as the continuous columns."""

    name: str

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        (weights,) = current.weights[self.name]
        x = inputs[0].float().reshape(-1, len(weights))

        def backward(gradient: torch.Tensor) -> list[None]:
            by_row = gradient.reshape(len(x), -1)
            arguments = current.gradients[self.name][0], len(x), *_strided(x), *_strided(by_row)
            constants = {"WIDTH": weights.numel(), "DIM": weights.shape[1]}
            _launch(kernels.weight_multiply_backward, by_row.shape, *arguments, **constants)
            return [None]

        return [(x[:, :, None] * weights).reshape(current.examples, -1)], backward


@dataclass(frozen=True)
class FmOrder2(Operation):
    """FmOrder2 of a padded input, so that it can share one copy of the input with a linear layer."""

    fields: int
    dim: int

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        x = inputs[0].float().contiguous().view(-1, padded_width(self.fields * self.dim))
        output, sums = x.new_empty((len(x), self.dim)), x.new_empty((len(x), self.dim))
        columns = tile_size(self.dim, 64)
        fields = tile_size(self.fields, 8)
        tile = _VALUES_PER_TILE // (fields * columns), columns
        constants = {"PADDED": x.shape[1], "FIELDS": self.fields, "DIM": self.dim, "FIELD_TILE": fields}
        launch_on_tiles(kernels.fm_order2, (len(x), self.dim), tile, output, sums, x, len(x), **constants)

        def backward(gradient: torch.Tensor) -> list[torch.Tensor]:
            dx = torch.empty_like(x)
            arguments = dx, sums, x, len(x), *_strided(gradient.reshape(len(x), -1))
            _launch(kernels.fm_order2_backward, x.shape, *arguments, **constants)
            return [dx.view(current.examples, -1)]

        return [output.view(current.examples, -1)], backward


@dataclass(frozen=True)
class BinaryCrossEntropy(Operation):
    """A loss, its gradient and the training accuracy in one kernel. It has no outputs."""

    position: int
    weight: float

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        logits, labels = inputs
        rows, row_weights = current.examples, current.row_weights
        gradient = torch.empty((rows, 1), dtype=torch.float32, device=logits.device)
        launch_on_values(
            kernels.binary_cross_entropy,
            rows,
            *(current.losses[self.position :], gradient, current.accuracy_counts),
            *(logits, logits.stride(0), labels, labels.stride(0)),
            gradient if row_weights is None else row_weights,
            *(current.precision.counters, self.weight * current.share / rows, rows),
            WEIGHTED=row_weights is not None,
            SCALED=current.precision.scales_loss,
        )
        return [], lambda: [gradient, None]


@dataclass(frozen=True)
class MeanLoss(Operation):
    """The mean of a loss that PyTorch has computed for each row. It has no outputs."""

    position: int

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        factor = current.share / current.examples
        if current.row_weights is None:
            factors = inputs[0].new_full((1, 1), factor)
        else:
            factors = current.row_weights[:, None] * factor
        torch.sum(inputs[0] * factors, (0, 1), out=current.losses[self.position])
        return [], lambda: [current.precision.scaled(factors).expand(current.examples, 1)]


@dataclass(frozen=True)
class InPyTorch(Operation):
    """Any layer, computed as on the reference path and with its gradients from autograd."""

    node: Node[Layer]
    shapes: Sequence[Shape]
    passes_back: Sequence[bool]

    def run(self, current: Pass, *inputs: torch.Tensor) -> Results:
        name, training = self.node.name, current.training
        tensors = [
            x.float()
            .reshape(current.examples * shape[0], *shape[1:])
            .detach()
            .requires_grad_(training and wanted)
            for x, shape, wanted in zip(inputs, self.shapes, self.passes_back, strict=True)
        ]
        weights = [weight.detach().requires_grad_(training) for weight in current.weights[name]]
        with torch.set_grad_enabled(training), current.precision.autocast(training):
            results = forward(self.node.layer, tensors, weights, current.contexts[name])
            outputs = [result.reshape(current.examples, -1) for result in results]
        flat = [output.detach() for output in outputs]
        return flat, functools.partial(self._backward, current, tensors, weights, outputs)

    def _backward(
        self,
        current: Pass,
        tensors: list[torch.Tensor],
        weights: list[torch.Tensor],
        outputs: list[torch.Tensor],
        *gradients: torch.Tensor,
    ) -> list[torch.Tensor | None]:
        leaves = [tensor for tensor in [*tensors, *weights] if tensor.requires_grad]
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        if pairs:
            given = [gradient.to(output.dtype) for output, gradient in pairs]
            results = iter(torch.autograd.grad([y for y, _ in pairs], leaves, given, materialize_grads=True))
        else:  # the layer stops the gradient
            results = map(torch.zeros_like, leaves)
        passed = [next(results).reshape(current.examples, -1) if x.requires_grad else None for x in tensors]
        for total, gradient in zip(current.gradients[self.node.name], results, strict=True):
            total += gradient
        return passed
