"""Small layers with their gradients written out, which spares them autograd and fresh memory."""

from collections.abc import Sequence

import numpy as np
import torch

from ctrforge.engines.embedded.tuned.buffers import Buffer, Contexts, Operation, Parameters


class Sum(Operation):
    """Add, or with a `sign` of -1, Sub."""

    def __init__(self, sources: Sequence[Buffer], output: Buffer, sign: int) -> None:
        self.outputs, self._sources, self._sign = [output], sources, sign

    def forward(self, contexts: Contexts) -> None:
        total = self._sources[0].value
        for source in self._sources[1:]:
            total = torch.add(total, source.value, alpha=self._sign, out=self.outputs[0].value)

    def backward(self, contexts: Contexts) -> None:
        gradient = self.outputs[0].gradient
        for position, source in enumerate(self._sources):
            if source.needs_gradient:
                source.receive(-gradient if position and self._sign < 0 else gradient)


class Product(Operation):
    """Of two tensors."""

    def __init__(self, sources: Sequence[Buffer], output: Buffer) -> None:
        self.outputs, self._sources = [output], sources

    def forward(self, contexts: Contexts) -> None:
        torch.mul(self._sources[0].value, self._sources[1].value, out=self.outputs[0].value)

    def backward(self, contexts: Contexts) -> None:
        for source, other in zip(self._sources, reversed(self._sources), strict=True):
            source.receive_product(self.outputs[0].gradient, other.value)


class RowSum(Operation):
    """ReduceSum over the last axis."""

    def __init__(self, source: Buffer, output: Buffer, width: int) -> None:
        self.outputs, self._source, self._width = [output], source, width

    def forward(self, contexts: Contexts) -> None:
        torch.sum(self._source.value.view(-1, self._width), dim=1, out=self.outputs[0].value.view(-1))

    def backward(self, contexts: Contexts) -> None:
        self._source.receive(self.outputs[0].gradient.view(-1, 1).expand(-1, self._width))


class WeightMultiply(Operation):
    def __init__(self, source: Buffer, output: Buffer, parameters: Parameters) -> None:
        self.outputs, self._source = [output], source
        (self._weight,), (self._gradient,) = parameters.weights, parameters.gradients
        self._x = source.value.view(-1, len(self._weight), 1)
        self._y, self._dy = (t.view(-1, *self._weight.shape) for t in (output.value, output.gradient))

    def forward(self, contexts: Contexts) -> None:
        torch.mul(self._x, self._weight, out=self._y)

    def backward(self, contexts: Contexts) -> None:
        if self._source.needs_gradient:
            self._source.receive((self._dy * self._weight).sum(2))
        torch.sum(self._dy.mul_(self._x), dim=0, out=self._gradient)


class BinaryLoss(Operation):
    def __init__(self, logits: Buffer, labels: Buffer, output: Buffer) -> None:
        self.outputs, self._logits, self._labels = [output], logits, labels

    def forward(self, contexts: Contexts) -> None:
        # numpy, as it starts no threads for so few values.
        x, y = self._logits.value.numpy(), self._labels.value.numpy()
        with np.errstate(all="ignore"):
            self.outputs[0].value.numpy()[:] = np.maximum(x, 0) - x * y + np.log1p(np.exp(-np.abs(x)))

    def backward(self, contexts: Contexts) -> None:
        self._logits.receive_product(
            self._logits.value.sigmoid().sub_(self._labels.value), self.outputs[0].gradient
        )


class VectorCross(Operation):
    """DCN's cross layers. Layer l's input is x * a[l] + B[l], with B[l] the sum of the earlier biases.

    So a[l + 1] = a[l] * (1 + x . w[l]) + B[l] . w[l], and all layers need one product with x.
    """

    def __init__(self, source: Buffer, output: Buffer, parameters: Parameters) -> None:
        self.outputs, self._source, self._parameters = [output], source, parameters
        width = len(parameters.weights[0])
        self._x, self._y, self._dy = (
            t.view(-1, width) for t in (source.value, output.value, output.gradient)
        )

    def forward(self, contexts: Contexts) -> None:
        self._weights, biases = (torch.stack(list(self._parameters.weights[n::2])) for n in (0, 1))
        self._shifts = torch.cat([torch.zeros_like(biases[:1]), biases.cumsum(0)])
        self._growths = (self._weights @ self._x.T).add_(1)
        self._scales = [torch.ones(len(self._x))]
        for growth, offset in zip(self._growths, (self._shifts[:-1] * self._weights).sum(1), strict=True):
            self._scales.append(self._scales[-1] * growth + offset)
        torch.addcmul(self._shifts[-1], self._x, self._scales[-1][:, None], out=self._y)

    def backward(self, contexts: Contexts) -> None:
        gradients, by_growth = self._parameters.gradients, torch.empty_like(self._growths)
        by_scale, by_shift = torch.linalg.vecdot(self._dy, self._x), self._dy.sum(0)
        for layer in reversed(range(len(self._weights))):
            by_growth[layer], by_offset = by_scale * self._scales[layer], by_scale.sum()
            gradients[2 * layer].copy_(by_offset * self._shifts[layer])
            gradients[2 * layer + 1].copy_(by_shift)
            by_shift += by_offset * self._weights[layer]
            by_scale *= self._growths[layer]
        for gradient, more in zip(gradients[::2], by_growth @ self._x, strict=True):
            gradient += more
        if self._source.needs_gradient:
            self._source.receive(self._dy.mul_(self._scales[-1][:, None]).addmm_(by_growth.T, self._weights))
