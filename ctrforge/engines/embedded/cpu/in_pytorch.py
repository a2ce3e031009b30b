"""The CPU backend's operations that PyTorch computes on the whole batch, between the kernels' stages."""

import functools
from abc import abstractmethod
from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Contexts, Operation, Parameters
from ctrforge.engines.embedded.cpu.program import Program
from ctrforge.engines.embedded.forward import forward
from ctrforge.graph.graph import Node
from ctrforge.graph.layers.base import Layer, Shape


class _InPyTorch(Operation):
    """The base of operations whose passes are Python functions, called once for the whole batch."""

    _sources: Sequence[Buffer]

    def forward(self, program: Program) -> None:
        program.add_python_call(self._forward)

    def backward(self, program: Program) -> None:
        adds = [source.begin_gradient_write(program) for source in self._sources if source.needs_gradient]
        program.add_python_call(functools.partial(self._backward, adds))

    @abstractmethod
    def _forward(self) -> None:
        """Computes the outputs."""

    @abstractmethod
    def _backward(self, adds: Sequence[bool]) -> None:
        """Computes the gradients. `adds` tells, for each source that needs one, whether to add to it."""


def _write_gradient(source: Buffer, gradient: torch.Tensor, add: bool) -> None:
    """Copies a gradient into a buffer, or with `add` adds it."""
    target = source.gradient.view(gradient.shape)
    if add:
        target += gradient
    else:
        target.copy_(gradient)


class AutogradLayer(_InPyTorch):
    """The fallback for any layer without a kernel: its reference forward pass, under autograd."""

    def __init__(
        self,
        node: Node[Layer],
        sources: Sequence[tuple[Buffer, Shape]],
        outputs: list[Buffer],
        parameters: Parameters,
    ) -> None:
        self.outputs = outputs
        self._node = node
        self._parameters = parameters
        self._sources = [buffer for buffer, _ in sources]
        self._inputs = [b.value.view(-1, *shape[1:]).requires_grad_(b.needs_gradient) for b, shape in sources]
        self._weights = [weight.detach().requires_grad_() for weight in parameters.weights]
        self._results: list[torch.Tensor] = []

    def prepare(self, contexts: Contexts) -> None:
        self._context = contexts[self._node.name]

    def _forward(self) -> None:
        with torch.set_grad_enabled(self._context.training):
            self._results = forward(self._node.layer, self._inputs, self._weights, self._context)
        for output, result in zip(self.outputs, self._results, strict=True):
            output.value.view(result.shape).copy_(result.detach())

    def _backward(self, adds: Sequence[bool]) -> None:
        wanted = [(x, b) for x, b in zip(self._inputs, self._sources, strict=True) if b.needs_gradient]
        gradients = torch.autograd.grad(
            self._results,
            [*self._weights, *(x for x, _ in wanted)],
            [o.gradient.view(result.shape) for result, o in zip(self._results, self.outputs, strict=True)],
            materialize_grads=True,
        )
        for target, gradient in zip(self._parameters.gradients, gradients, strict=False):
            target.copy_(gradient)
        for (_, buffer), gradient, add in zip(wanted, gradients[len(self._weights) :], adds, strict=True):
            _write_gradient(buffer, gradient, add)


class VectorCross(_InPyTorch):
    """All of DCN's vector cross layers, computed with a single matrix multiplication by the input x.

    Layer l's input is `x * a[l] + B[l]`, where B[l] is the sum of the earlier biases. It follows that `a[l +
    1] = a[l] * (1 + x . w[l]) + B[l] . w[l]`. In the code, a is `_scales`, B is `_shifts`, and 1 + x . w is
    `_growths`.
    """

    def __init__(self, source: Buffer, output: Buffer, parameters: Parameters) -> None:
        self.outputs = [output]
        self._sources = [source]
        self._parameters = parameters
        width = len(parameters.weights[0])
        self._x, self._y, self._dy = (
            t.view(-1, width) for t in (source.value, output.value, output.gradient)
        )

    def _forward(self) -> None:
        self._weights, biases = (torch.stack(list(self._parameters.weights[n::2])) for n in (0, 1))
        self._shifts = torch.cat([torch.zeros_like(biases[:1]), biases.cumsum(0)])
        self._growths = (self._weights @ self._x.T).add_(1)
        self._scales = [torch.ones(len(self._x))]
        for growth, offset in zip(self._growths, (self._shifts[:-1] * self._weights).sum(1), strict=True):
            self._scales.append(self._scales[-1] * growth + offset)
        torch.addcmul(self._shifts[-1], self._x, self._scales[-1][:, None], out=self._y)

    def _backward(self, adds: Sequence[bool]) -> None:
        gradients = self._parameters.gradients
        d_growth = torch.empty_like(self._growths)
        d_scale = torch.linalg.vecdot(self._dy, self._x)
        d_shift = self._dy.sum(0)
        for layer in reversed(range(len(self._weights))):
            d_growth[layer] = d_scale * self._scales[layer]
            d_offset = d_scale.sum()
            gradients[2 * layer].copy_(d_offset * self._shifts[layer])
            gradients[2 * layer + 1].copy_(d_shift)
            d_shift += d_offset * self._weights[layer]
            d_scale *= self._growths[layer]
        for gradient, term in zip(gradients[::2], d_growth @ self._x, strict=True):
            gradient += term
        if adds:
            self._dy.mul_(self._scales[-1][:, None]).addmm_(d_growth.T, self._weights)
            _write_gradient(self._sources[0], self._dy, adds[0])
