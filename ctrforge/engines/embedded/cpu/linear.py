"""A linear layer's three matrix products, with the bias, ReLU and dropout around them."""

import itertools
from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Contexts, Operation, Parameters, floats
from ctrforge.engines.embedded.cpu.kernels import activations, gemm
from ctrforge.engines.embedded.cpu.operations import Mask
from ctrforge.engines.embedded.cpu.program import Program, count, first, matrix, rows_of

# A larger weight's gradient is too much to keep once for each part of the rows.
_SMALL_WEIGHT = 16 * 1024
# Of a block of a large weight's gradient, which should stay in the second-level cache.
_BLOCK_VALUES = 96 * 1024
_ROWS_TRANSPOSED_TOGETHER = 128


class Linear(Operation):
    """InnerProduct, with the ReLU and the Dropout that may follow it.

    `sources` lie side by side in its input. Each is read where it is, and meets its own rows of the weight.
    """

    def __init__(
        self,
        sources: Sequence[Buffer],
        output: Buffer,
        parameters: Parameters,
        relu: bool,
        dropout: str | None,
    ) -> None:
        self.outputs = [output]
        (weight, self._bias), (weight_gradient, self._bias_gradient) = (
            parameters.weights,
            parameters.gradients,
        )
        self._fan_out, self._per_example = weight.shape[1], output.width // weight.shape[1]
        widths = [source.width // self._per_example for source in sources]
        self._pieces = list(zip(sources, weight.split(widths), weight_gradient.split(widths), strict=True))
        self._is_small = weight.numel() <= _SMALL_WEIGHT
        self._relu, self._mask = relu, Mask(dropout, len(output.value) * self._per_example)

    def prepare(self, contexts: Contexts) -> None:
        self._mask.prepare(contexts)

    def forward(self, program: Program) -> None:
        rows, fan_out, mask = count(self._per_example), self._fan_out, self._mask
        y = matrix(self.outputs[0].value, fan_out)
        if not self._is_small:
            program.prefer_long_stretches()
        for number, (source, weight, _) in enumerate(self._pieces):
            x = matrix(source.value, len(weight))
            program.on_rows(gemm.product, rows, len(weight), fan_out, *x, weight, fan_out, *y, number > 0)
        if mask.layer and program.training:
            dropout = first(self._per_example), mask.words, mask.scale
            program.on_rows(activations.bias_relu_dropout, rows, fan_out, *y, self._bias, *dropout)
        else:
            program.on_rows(activations.add_bias, rows, fan_out, *y, self._bias, self._relu)

    def backward(self, program: Program) -> None:
        rows, fan_out, output = count(self._per_example), self._fan_out, self.outputs[0]
        dy, activation = (
            matrix(output.gradient, fan_out),
            (rows_of(output.value), self._relu, self._mask.scale),
        )
        program.sum_over_rows(
            self._bias_gradient, activations.bias_gradient, rows, fan_out, *dy, *activation, None
        )
        for source, weight, gradient in self._pieces:
            fan_in = len(weight)
            if self._is_small:
                x = matrix(source.value, fan_in)
                program.sum_over_rows(
                    gradient, gemm.transposed_product, fan_in, rows, fan_out, *x, *dy, None, fan_out
                )
            else:
                _in_blocks(
                    program, source.value.view(-1, fan_in), output.gradient.view(-1, fan_out), gradient
                )
            if source.needs_gradient:
                dx = *matrix(source.gradient, fan_in), source.must_add(program)
                program.on_rows(
                    gemm.product, rows, fan_out, fan_in, *dy, _transposed(program, weight), fan_in, *dx
                )


def _transposed(program: Program, weight: torch.Tensor) -> torch.Tensor:
    fan_in, fan_out = weight.shape
    turned = floats(fan_out, fan_in)
    pieces = zip(
        turned.split(_ROWS_TRANSPOSED_TOGETHER), weight.split(_ROWS_TRANSPOSED_TOGETHER, dim=1), strict=True
    )
    program.beforehand(
        gemm.transpose,
        [(fan_in, len(target), source, fan_out, target, fan_in) for target, source in pieces],
    )
    return turned


def _in_blocks(program: Program, x: torch.Tensor, dy: torch.Tensor, gradient: torch.Tensor) -> None:
    """As many for each thread, and as square as can be: a block reads its columns of both `x` and `dy`."""
    fan_in, fan_out = gradient.shape
    blocks = program.threads * -(-gradient.numel() // (_BLOCK_VALUES * program.threads))
    down = min(
        (n for n in range(blocks, 0, -1) if blocks % n == 0), key=lambda n: fan_in / n + fan_out * n / blocks
    )
    program.afterwards(
        gemm.transposed_product,
        [
            (
                i.stop - i.start,
                len(x),
                j.stop - j.start,
                x[:, i],
                x.stride(0),
                dy[:, j],
                dy.stride(0),
                gradient[i, j],
                fan_out,
            )
            for i, j in itertools.product(_cut(fan_in, down), _cut(fan_out, blocks // down))
        ],
    )


def _cut(size: int, parts: int) -> list[slice]:
    """At multiples of eight, which transposing works in."""
    edges = sorted({size, *(size * part // parts // 8 * 8 for part in range(parts))})
    return [slice(*pair) for pair in itertools.pairwise(edges)]
