"""The dense layers of the tuned path."""

from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.forward import forward
from ctrforge.engines.embedded.kernels import activations, crossing
from ctrforge.engines.embedded.tuned.buffers import Buffer, Contexts, Operation, Parameters, floats
from ctrforge.graph.graph import Node
from ctrforge.graph.layers.base import Layer, Shape


class Dropout(Operation):
    def __init__(self, name: str, source: Buffer, output: Buffer, width: int) -> None:
        self.outputs = [output]
        self._name, self._source, self._width = name, source, width

    def forward(self, contexts: Contexts) -> None:
        self._drop(contexts, self._source.value, self.outputs[0].value, add=False)

    def backward(self, contexts: Contexts) -> None:
        self._drop(contexts, self.outputs[0].gradient, self._source.gradient, self._source.must_add())

    def _drop(self, contexts: Contexts, source: torch.Tensor, target: torch.Tensor, add: bool) -> None:
        mask = contexts[self._name].mask
        rows = (tensor.view(-1, self._width).numpy() for tensor in (source, target))
        activations.drop(*rows, mask.stream, mask.threshold, mask.scale, mask.part, add)


class FmOrder2(Operation):
    def __init__(self, source: Buffer, output: Buffer, fields: int, width: int) -> None:
        self.outputs = [output]
        self._source = source
        self._x, self._dx = (t.view(-1, fields, width).numpy() for t in (source.value, source.gradient))
        self._y, self._dy = (t.view(-1, width).numpy() for t in (output.value, output.gradient))
        self._sums = floats(*self._y.shape).numpy()

    def forward(self, contexts: Contexts) -> None:
        crossing.fm_order2(self._x, self._sums, self._y)

    def backward(self, contexts: Contexts) -> None:
        crossing.fm_order2_gradient(self._x, self._sums, self._dy, self._dx, self._source.must_add())


class Interaction(Operation):
    """`source` holds the dense vector and the embeddings, already stacked."""

    def __init__(self, source: Buffer, output: Buffer, count: int, width: int) -> None:
        self.outputs = [output]
        self._source = source
        self._x, self._dx = (t.view(-1, count, width).numpy() for t in (source.value, source.gradient))
        columns = output.value.numel() // len(self._x)
        self._y, self._dy = (t.view(-1, columns).numpy() for t in (output.value, output.gradient))

    def forward(self, contexts: Contexts) -> None:
        crossing.interact(self._x, self._y)

    def backward(self, contexts: Contexts) -> None:
        crossing.interact_gradient(self._x, self._dy, self._dx, self._source.must_add())


class Plain(Operation):
    """Any layer without a tuned form: its reference forward pass, under autograd."""

    def __init__(
        self,
        node: Node[Layer],
        sources: Sequence[tuple[Buffer, Shape]],
        outputs: list[Buffer],
        parameters: Parameters,
    ) -> None:
        self.outputs = outputs
        self._node, self._parameters = node, parameters
        self._sources = [buffer for buffer, _ in sources]
        self._inputs = [b.value.view(-1, *shape[1:]).requires_grad_(b.needs_gradient) for b, shape in sources]
        self._weights = [weight.detach().requires_grad_() for weight in parameters.weights]
        self._results: list[torch.Tensor] = []

    def forward(self, contexts: Contexts) -> None:
        context = contexts[self._node.name]
        with torch.set_grad_enabled(context.training):
            self._results = forward(self._node.layer, self._inputs, self._weights, context)
        for output, result in zip(self.outputs, self._results, strict=True):
            output.value.view(result.shape).copy_(result.detach())

    def backward(self, contexts: Contexts) -> None:
        used = [(r, o) for r, o in zip(self._results, self.outputs, strict=True) if o.has_gradient]
        wanted = [(x, b) for x, b in zip(self._inputs, self._sources, strict=True) if b.needs_gradient]
        gradients = torch.autograd.grad(
            [result for result, _ in used],
            [*self._weights, *(x for x, _ in wanted)],
            [output.gradient.view(result.shape) for result, output in used],
            materialize_grads=True,
        )
        for target, gradient in zip(self._parameters.gradients, gradients, strict=False):
            target.copy_(gradient)
        for (_, buffer), gradient in zip(wanted, gradients[len(self._weights) :], strict=True):
            buffer.receive(gradient)
