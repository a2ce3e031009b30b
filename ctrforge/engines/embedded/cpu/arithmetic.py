"""The CPU backend's operations for small layers. Their gradients are written out, to avoid autograd."""

from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Operation, Parameters, constants
from ctrforge.engines.embedded.cpu.kernels.activations import bias_gradient
from ctrforge.engines.embedded.cpu.kernels.arithmetic import (
    multiply,
    weight_multiply,
    weight_multiply_gradient,
)
from ctrforge.engines.embedded.cpu.kernels.gemm import gemm
from ctrforge.engines.embedded.cpu.program import Program, pointer_and_stride, row_count, row_pointer


def _add_multiply(
    program: Program, values: torch.Tensor, factor: torch.Tensor | int, out: torch.Tensor, add: bool
) -> None:
    """Records `out = values * factor`, or with `add`, `out += values * factor`."""
    width = out.shape[1]
    factors = (constants(factor, width), 0) if isinstance(factor, int) else pointer_and_stride(factor)
    program.add_row_call(
        multiply, row_count(), width, *pointer_and_stride(values), *factors, *pointer_and_stride(out), add
    )


def add_input_gradient(
    program: Program, upstream: torch.Tensor, factor: torch.Tensor | int, source: Buffer
) -> None:
    """Records the flow of the gradient `upstream`, times `factor`, into the gradient of `source`."""
    if source.needs_gradient:
        _add_multiply(program, upstream, factor, source.gradient, source.begin_gradient_write(program))


class Sum(Operation):
    """The Add layer, or with a `sign` of -1 the Sub layer."""

    def __init__(self, sources: Sequence[Buffer], output: Buffer, sign: int) -> None:
        self.outputs = [output]
        self._terms = [(source, sign if position else 1) for position, source in enumerate(sources)]

    def forward(self, program: Program) -> None:
        for position, (source, sign) in enumerate(self._terms):
            _add_multiply(program, source.value, sign, self.outputs[0].value, position > 0)

    def backward(self, program: Program) -> None:
        for source, sign in self._terms:
            add_input_gradient(program, self.outputs[0].gradient, sign, source)


class Multiply(Operation):
    """The ElementwiseMultiply layer, for two inputs."""

    def __init__(self, sources: Sequence[Buffer], output: Buffer) -> None:
        self.outputs = [output]
        self._sources = sources

    def forward(self, program: Program) -> None:
        _add_multiply(program, self._sources[0].value, self._sources[1].value, self.outputs[0].value, False)

    def backward(self, program: Program) -> None:
        for source, other in zip(self._sources, reversed(self._sources), strict=True):
            add_input_gradient(program, self.outputs[0].gradient, other.value, source)


class RowSum(Operation):
    """The ReduceSum layer over the last axis, computed as a GEMM with a vector of ones."""

    def __init__(self, source: Buffer, output: Buffer, width: int) -> None:
        self.outputs = [output]
        self._source = source
        self._width = width
        self._rows = row_count(output.width)
        self._ones = constants(1, width)

    def forward(self, program: Program) -> None:
        x = pointer_and_stride(self._source.value, self._width)
        y = pointer_and_stride(self.outputs[0].value, 1)
        program.add_row_call(gemm, self._rows, self._width, 1, *x, self._ones, 1, *y, False)

    def backward(self, program: Program) -> None:
        dx = pointer_and_stride(self._source.gradient, self._width)
        dy = pointer_and_stride(self.outputs[0].gradient, 1)
        program.add_row_call(
            gemm,
            self._rows,
            1,
            self._width,
            *dy,
            self._ones,
            0,
            *dx,
            self._source.begin_gradient_write(program),
        )


class WeightMultiply(Operation):
    """The WeightMultiply layer, which scales a learned vector for each field by that field's value."""

    def __init__(self, source: Buffer, output: Buffer, parameters: Parameters) -> None:
        self.outputs = [output]
        self._source = source
        (self._weight,) = parameters.weights
        (self._gradient,) = parameters.gradients
        self._rows = row_count(source.width // len(self._weight))
        self._common_arguments = (
            self._rows,
            *self._weight.shape,
            *pointer_and_stride(source.value, len(self._weight)),
        )

    def forward(self, program: Program) -> None:
        program.add_row_call(
            weight_multiply,
            *self._common_arguments,
            self._weight,
            *pointer_and_stride(self.outputs[0].value, self._weight.numel()),
        )

    def backward(self, program: Program) -> None:
        fields, width = self._weight.shape
        upstream = self.outputs[0].gradient
        dy, dy_stride = pointer_and_stride(upstream, fields * width)
        program.add_reduction(
            self._gradient, weight_multiply_gradient, *self._common_arguments, dy, dy_stride, None
        )
        if self._source.needs_gradient:
            add = self._source.begin_gradient_write(program)
            dx_stride = pointer_and_stride(self._source.gradient, fields)[1]
            for field, weights in enumerate(self._weight):
                dy_field = row_pointer(upstream[:, field * width :])
                dx = row_pointer(self._source.gradient[:, field:])
                program.add_row_call(
                    gemm, self._rows, width, 1, dy_field, dy_stride, weights, 1, dx, dx_stride, add
                )


class Parameter(Operation):
    """The Parameter layer, which gives every example a copy of its weights."""

    def __init__(self, output: Buffer, parameters: Parameters) -> None:
        self.outputs = [output]
        (self._weights,) = parameters.weights
        (self._gradient,) = parameters.gradients

    def forward(self, program: Program) -> None:
        output = self.outputs[0].value
        _add_multiply(program, self._weights.view(-1).expand_as(output), 1, output, False)

    def backward(self, program: Program) -> None:
        add_column_sums(program, self._gradient, self.outputs[0].gradient)


def add_column_sums(program: Program, total: torch.Tensor, terms: torch.Tensor) -> None:
    """Records the sum over the whole batch of `terms`, taken as rows of the size of `total`."""
    width = total.numel()
    rows = row_count(terms.shape[1] // width), width, *pointer_and_stride(terms, width)
    program.add_reduction(total, bias_gradient, *rows, row_pointer(terms), False, constants(1, 1), None)
