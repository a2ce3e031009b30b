"""A linear layer's three matrix products, which skip zeros where there are enough of them."""

import numba
import numpy as np
import torch

from ctrforge.engines.embedded.kernels import activations, products
from ctrforge.engines.embedded.randomness import KEEP_ALL, DropoutMask
from ctrforge.engines.embedded.tuned.buffers import Buffer, Contexts, Operation, Parameters, floats

# Fixed, so that the order of a bias gradient's sum doesn't depend on the count of threads.
_BIAS_PARTS = 64
# Up to these shares of nonzeros, skipping beats a dense product. Finding them in a transpose costs more.
_SHARE, _TRANSPOSED_SHARE = 0.55, 0.42
_LEAST_SIZE = 48
_ROWS_SAMPLED = 8
# Of a block of the result, which should stay in the second-level cache.
_BLOCK_VALUES = 96 * 1024


def _share_of_nonzeros(values: torch.Tensor) -> float:
    sample = values.numpy()[:: max(len(values) // _ROWS_SAMPLED, 1)]
    return np.count_nonzero(sample != 0) / sample.size


def _may_skip(*sizes: int) -> bool:
    return products.IS_SUPPORTED and min(sizes) >= _LEAST_SIZE


def _skipping(
    left: torch.Tensor, transposed: bool, right: torch.Tensor, out: torch.Tensor, add: bool
) -> None:
    threads = numba.get_num_threads()
    blocks = threads * -(-out.numel() // (_BLOCK_VALUES * threads))
    products.sparse_product(left.numpy(), transposed, right.numpy(), out.numpy(), add, blocks)


class Linear(Operation):
    """InnerProduct, with the ReLU and the Dropout that may follow it."""

    def __init__(
        self, source: Buffer, output: Buffer, parameters: Parameters, relu: bool, dropout: str | None
    ) -> None:
        self.outputs = [output]
        self._source, self._parameters, self._relu, self._dropout = source, parameters, relu, dropout
        fan_in, fan_out = parameters.weights[0].shape
        self._x, self._dx = source.value.view(-1, fan_in), source.gradient.view(-1, fan_in)
        self._y, self._dy = output.value.view(-1, fan_out), output.gradient.view(-1, fan_out)
        self._bias_sums, self._transposed = floats(_BIAS_PARTS, fan_out), floats(fan_out, fan_in)
        self._may_skip = _may_skip(len(self._x), fan_in, fan_out)

    def _mask(self, contexts: Contexts) -> DropoutMask:
        return contexts[self._dropout].mask if self._dropout else KEEP_ALL

    def forward(self, contexts: Contexts) -> None:
        weight, bias = self._parameters.weights
        self._x_share = _share_of_nonzeros(self._x) if self._may_skip else 1
        if self._x_share <= _SHARE:
            _skipping(self._x, False, weight, self._y, add=False)
        else:
            torch.mm(self._x, weight, out=self._y)
        if self._relu:
            mask = self._mask(contexts)
            activations.bias_relu_dropout(
                self._y.numpy(), bias.numpy(), mask.stream, mask.threshold, mask.scale, mask.part
            )
        else:
            self._y += bias

    def backward(self, contexts: Contexts) -> None:
        (weight, _), (weight_gradient, bias_gradient) = self._parameters.weights, self._parameters.gradients
        if self._relu:
            scale = self._mask(contexts).scale
            activations.relu_dropout_gradient(
                self._y.numpy(), self._dy.numpy(), scale, self._bias_sums.numpy()
            )
        torch.sum(self._bias_sums if self._relu else self._dy, dim=0, out=bias_gradient)
        dy_share = _share_of_nonzeros(self._dy) if self._may_skip else 1
        if min(self._x_share, dy_share) > _TRANSPOSED_SHARE:
            torch.mm(self._x.T, self._dy, out=weight_gradient)
        elif self._x_share <= dy_share:
            _skipping(self._x, True, self._dy, weight_gradient, add=False)
        else:
            _skipping(self._dy, True, self._x, self._transposed, add=False)
            weight_gradient.copy_(self._transposed.T)
        if not self._source.needs_gradient:
            return
        if dy_share <= _SHARE:
            _skipping(self._dy, False, self._transposed.copy_(weight.T), self._dx, self._source.must_add())
        else:
            self._dx.addmm_(self._dy, weight.T, beta=int(self._source.must_add()))
