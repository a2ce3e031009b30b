"""The CPU backend's linear layer: its three GEMMs, fused with the bias, ReLU and dropout."""

from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.blocking import WeightGradient
from ctrforge.engines.embedded.cpu.buffers import Buffer, Contexts, Operation, Parameters, floats
from ctrforge.engines.embedded.cpu.kernels import activations, gemm
from ctrforge.engines.embedded.cpu.matrices import add_along_axis
from ctrforge.engines.embedded.cpu.operations import DropoutMask
from ctrforge.engines.embedded.cpu.program import (
    Program,
    first_row,
    pointer_and_stride,
    row_count,
    row_pointer,
)

# Up to this many values, a weight's gradient is summed part by part. A larger one is computed in blocks,
# because a copy for each part of the batch would take too much memory.
_SMALL_WEIGHT = 16 * 1024
_ROWS_TRANSPOSED_TOGETHER = 80


class Linear(Operation):
    """An InnerProduct layer, fused with the ReLU and the Dropout that may follow it.

    The input is the concatenation of `sources`, but is never copied: each source is multiplied in place by
    its own rows of the weight. `repeated` holds any columns before those, which are the same in all of an
    example's rows, and so are multiplied once. `dropout` names the fused Dropout layer, if there is one.
    """

    def __init__(
        self,
        repeated: Buffer | None,
        sources: Sequence[Buffer],
        output: Buffer,
        parameters: Parameters,
        relu: bool,
        dropout: str | None,
    ) -> None:
        self.outputs = [output]
        weight, self._bias = parameters.weights
        weight_gradient, self._bias_gradient = parameters.gradients
        self._fan_out = weight.shape[1]
        self._rows_per_example = output.width // weight.shape[1]
        widths = [source.width // self._rows_per_example for source in sources]
        start = repeated.width if repeated else 0
        self._repeated = (repeated, weight[:start], weight_gradient[:start]) if repeated else None
        by_source = (matrix[start:].split(widths) for matrix in (weight, weight_gradient))
        self._pieces = list(zip(sources, *by_source, strict=True))
        self._is_small = weight.numel() <= _SMALL_WEIGHT
        self._relu = relu
        self._mask = DropoutMask(dropout, len(output.value) * self._rows_per_example)

    def prepare(self, contexts: Contexts) -> None:
        self._mask.prepare(contexts)

    def forward(self, program: Program) -> None:
        rows = row_count(self._rows_per_example)
        fan_out = self._fan_out
        mask = self._mask
        y = pointer_and_stride(self.outputs[0].value, fan_out)
        if not self._is_small:
            program.prefer_large_chunks()
        if self._repeated:
            once = program.temporary(fan_out)
            _add_product(program, *self._repeated[:2], once, add=False)
            add_along_axis(
                program, once, self.outputs[0].value, (1, self._rows_per_example, fan_out), 1, False
            )
        for number, (source, weight, _) in enumerate(self._pieces):
            _add_product(program, source, weight, self.outputs[0].value, add=bool(number or self._repeated))
        if mask.layer and program.training:
            dropout = first_row(self._rows_per_example), mask.words, mask.scale
            program.add_row_call(activations.bias_relu_dropout, rows, fan_out, *y, self._bias, *dropout)
        else:
            program.add_row_call(activations.add_bias, rows, fan_out, *y, self._bias, self._relu)

    def backward(self, program: Program) -> None:
        rows = row_count(self._rows_per_example)
        fan_out = self._fan_out
        output = self.outputs[0]
        dy = pointer_and_stride(output.gradient, fan_out)
        through = activations.bias_gradient, rows, fan_out, *dy, row_pointer(output.value)
        relu = self._relu
        if relu and program.defers_sums:  # the gradient must pass the ReLU now, so this call's sum is dropped
            unused = program.temporary(fan_out)
            program.add_row_call(*through, True, self._mask.scale, row_pointer(unused))
            relu = False
        program.add_reduction(self._bias_gradient, *through, relu, self._mask.scale, None)
        for source, weight, gradient in self._pieces:
            self._add_gradients(program, source, weight, gradient, output.gradient)
        if self._repeated:
            summed = program.temporary(fan_out)
            add_along_axis(program, output.gradient, summed, (1, self._rows_per_example, fan_out), 1, False)
            self._add_gradients(program, *self._repeated, summed)

    def _add_gradients(
        self,
        program: Program,
        source: Buffer,
        weight: torch.Tensor,
        gradient: torch.Tensor,
        upstream: torch.Tensor,
    ) -> None:
        """Records the gradients of one source and of its rows of the weight."""
        fan_in, fan_out = weight.shape
        rows = row_count(source.width // fan_in)
        x, dy = pointer_and_stride(source.value, fan_in), pointer_and_stride(upstream, fan_out)
        if not self._is_small:
            sides = source.value.view(-1, fan_in), upstream.view(-1, fan_out)
            program.add_weight_gradient(WeightGradient(*sides, gradient, self._relu))
        elif fan_out == 1:  # as a row, the gradient fills the kernel's vectors
            program.add_reduction(gradient, gemm.gemm, 1, rows, fan_in, dy[0], 0, *x, None, fan_in, False)
        else:
            sizes = fan_in, rows, fan_out
            program.add_reduction(gradient, gemm.gemm_transposed_left, *sizes, *x, *dy, None, fan_out)
        if source.needs_gradient:
            dx = *pointer_and_stride(source.gradient, fan_in), source.begin_gradient_write(program)
            transposed = _add_transpose(program, weight)
            program.add_row_call(gemm.gemm, rows, fan_out, fan_in, *dy, transposed, fan_in, *dx)


def _add_product(
    program: Program, source: Buffer, weight: torch.Tensor, out: torch.Tensor, add: bool
) -> None:
    """Records `out = source @ weight`, or with `add` the addition to `out`."""
    fan_in, fan_out = weight.shape
    x, y = pointer_and_stride(source.value, fan_in), pointer_and_stride(out, fan_out)
    program.add_row_call(
        gemm.gemm, row_count(source.width // fan_in), fan_in, fan_out, *x, weight, fan_out, *y, add
    )


def _add_transpose(program: Program, weight: torch.Tensor) -> torch.Tensor:
    """Records the transposition of a weight at the start of each run, and returns the result's tensor."""
    fan_in, fan_out = weight.shape
    transposed = floats(fan_out, fan_in)
    pieces = zip(
        transposed.split(_ROWS_TRANSPOSED_TOGETHER),
        weight.split(_ROWS_TRANSPOSED_TOGETHER, dim=1),
        strict=True,
    )
    program.add_prologue(
        gemm.transpose,
        [(fan_in, len(target), source, fan_out, target, fan_in) for target, source in pieces],
    )
    return transposed
