"""Small layers with their gradients written out, which spares them autograd and fresh memory."""

from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Operation, Parameters, constants, floats
from ctrforge.engines.embedded.cpu.kernels.arithmetic import binary_loss, multiply, weigh, weigh_gradient
from ctrforge.engines.embedded.cpu.kernels.gemm import product
from ctrforge.engines.embedded.cpu.program import Program, count, matrix, rows_of


def _multiply(
    program: Program, values: torch.Tensor, factor: torch.Tensor | int, out: torch.Tensor, add: bool
) -> None:
    width = out.shape[1]
    factors = (constants(factor, width), 0) if isinstance(factor, int) else matrix(factor)
    program.on_rows(multiply, count(), width, *matrix(values), *factors, *matrix(out), add)


def _pass_back(program: Program, output: Buffer, factor: torch.Tensor | int, source: Buffer) -> None:
    if source.needs_gradient:
        _multiply(program, output.gradient, factor, source.gradient, source.must_add(program))


class Sum(Operation):
    """Add, or with a `sign` of -1, Sub."""

    def __init__(self, sources: Sequence[Buffer], output: Buffer, sign: int) -> None:
        self.outputs = [output]
        self._terms = [(source, sign if position else 1) for position, source in enumerate(sources)]

    def forward(self, program: Program) -> None:
        for position, (source, sign) in enumerate(self._terms):
            _multiply(program, source.value, sign, self.outputs[0].value, position > 0)

    def backward(self, program: Program) -> None:
        for source, sign in self._terms:
            _pass_back(program, self.outputs[0], sign, source)


class Product(Operation):
    """Of two tensors."""

    def __init__(self, sources: Sequence[Buffer], output: Buffer) -> None:
        self.outputs, self._sources = [output], sources

    def forward(self, program: Program) -> None:
        _multiply(program, self._sources[0].value, self._sources[1].value, self.outputs[0].value, False)

    def backward(self, program: Program) -> None:
        for source, other in zip(self._sources, reversed(self._sources), strict=True):
            _pass_back(program, self.outputs[0], other.value, source)


class RowSum(Operation):
    """ReduceSum over the last axis, as a product with ones."""

    def __init__(self, source: Buffer, output: Buffer, width: int) -> None:
        self.outputs, self._source, self._width = [output], source, width
        self._rows, self._ones = count(output.width), constants(1, width)

    def forward(self, program: Program) -> None:
        x, y = matrix(self._source.value, self._width), matrix(self.outputs[0].value, 1)
        program.on_rows(product, self._rows, self._width, 1, *x, self._ones, 1, *y, False)

    def backward(self, program: Program) -> None:
        dx, dy = matrix(self._source.gradient, self._width), matrix(self.outputs[0].gradient, 1)
        program.on_rows(
            product, self._rows, 1, self._width, *dy, self._ones, 0, *dx, self._source.must_add(program)
        )


class WeightMultiply(Operation):
    def __init__(self, source: Buffer, output: Buffer, parameters: Parameters) -> None:
        self.outputs, self._source = [output], source
        (self._weight,), (self._gradient,) = parameters.weights, parameters.gradients
        self._rows = count(source.width // len(self._weight))
        self._shared = self._rows, *self._weight.shape, *matrix(source.value, len(self._weight))

    def forward(self, program: Program) -> None:
        program.on_rows(
            weigh, *self._shared, self._weight, *matrix(self.outputs[0].value, self._weight.numel())
        )

    def backward(self, program: Program) -> None:
        (fields, width), upstream = self._weight.shape, self.outputs[0].gradient
        dy, dy_stride = matrix(upstream, fields * width)
        program.sum_over_rows(self._gradient, weigh_gradient, *self._shared, dy, dy_stride, None)
        if self._source.needs_gradient:
            add, dx_stride = self._source.must_add(program), matrix(self._source.gradient, fields)[1]
            for field, weights in enumerate(self._weight):
                own, dx = rows_of(upstream[:, field * width :]), rows_of(self._source.gradient[:, field:])
                program.on_rows(product, self._rows, width, 1, own, dy_stride, weights, 1, dx, dx_stride, add)


class BinaryLoss(Operation):
    def __init__(self, logits: Buffer, labels: Buffer, output: Buffer) -> None:
        self.outputs, self._logits, self._labels = [output], logits, labels
        self._slopes = floats(*output.value.shape)

    def forward(self, program: Program) -> None:
        given = *matrix(self._logits.value, 1), *matrix(self._labels.value, 1)
        results = rows_of(self.outputs[0].value), rows_of(self._slopes)
        program.on_rows(binary_loss, count(self._logits.width), *given, *results)

    def backward(self, program: Program) -> None:
        _pass_back(program, self.outputs[0], self._slopes, self._logits)
