"""The CPU backend's operations for SequenceMask, Softmax and LayerNorm. The last two read whole buffers."""

from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.arithmetic import add_column_sums
from ctrforge.engines.embedded.cpu.buffers import Buffer, Operation, Parameters, constants
from ctrforge.engines.embedded.cpu.kernels import normalization
from ctrforge.engines.embedded.cpu.program import (
    Argument,
    Program,
    pointer_and_stride,
    row_count,
    row_pointer,
)
from ctrforge.graph.layers import elementwise
from ctrforge.graph.layers.base import Shape


class SequenceMask(Operation):
    """The SequenceMask layer, whose output has this `shape`."""

    def __init__(self, lengths: Sequence[Buffer], output: Buffer, shape: Shape) -> None:
        self.outputs = [output]
        self._lengths = lengths
        self._shape = shape

    def forward(self, program: Program) -> None:
        rows, _, height, width = self._shape
        lengths = [word for length in self._lengths for word in pointer_and_stride(length.value, 1)]
        out = row_pointer(self.outputs[0].value)
        program.add_row_call(normalization.sequence_mask, row_count(rows), height, width, *lengths, out)

    def backward(self, program: Program) -> None:
        raise AssertionError("a mask has no gradient")


class Softmax(Operation):
    """The softmax over the last axis of `shape`. With a `mask`, it is HugeCTR's masked form.

    `output` may be `source` itself, if nothing else reads that.
    """

    def __init__(
        self, source: Buffer, mask: Buffer | None, output: Buffer, shape: Shape, factor: float = 1
    ) -> None:
        self.outputs = [output]
        self._source = source
        self._mask = mask
        self._shape = shape
        self._rows = row_count(source.width // shape[-1]), shape[-1]
        numbers = (factor, elementwise.Softmax.MASKED, elementwise.Softmax.EPSILON) if mask else (1, 0, 0)
        self._constants = torch.tensor(numbers, dtype=torch.float32)

    def forward(self, program: Program) -> None:
        x, y = row_pointer(self._source.value), row_pointer(self.outputs[0].value)
        mask: tuple[Argument, int, int] = 0, 0, 0
        if self._mask:
            queries = self._mask.width // (self._shape[0] * self._shape[-1])
            mask = row_pointer(self._mask.value), self._source.width // self._mask.width, queries
        program.add_row_call(normalization.softmax, *self._rows, x, *mask, self._constants, y)

    def backward(self, program: Program) -> None:
        if self._source.needs_gradient:
            output = self.outputs[0]
            add = self._source is not output and self._source.begin_gradient_write(program)
            y, dy, dx = map(row_pointer, (output.value, output.gradient, self._source.gradient))
            program.add_row_call(normalization.softmax_gradient, *self._rows, y, dy, self._constants, dx, add)


class LayerNorm(Operation):
    """The LayerNorm layer."""

    def __init__(self, source: Buffer, output: Buffer, parameters: Parameters, epsilon: float) -> None:
        self.outputs = [output]
        self._source = source
        self._parameters = parameters
        self._epsilon = constants(epsilon, 1)
        self._width = len(parameters.weights[0])
        self._rows_per_example = source.width // self._width
        self._rows = row_count(self._rows_per_example), self._width

    def forward(self, program: Program) -> None:
        self._normalized = program.temporary(self._source.width)
        self._kept = row_pointer(self._normalized), row_pointer(program.temporary(self._rows_per_example))
        x, y = row_pointer(self._source.value), row_pointer(self.outputs[0].value)
        weights = self._parameters.weights
        program.add_row_call(
            normalization.layer_norm, *self._rows, x, *weights, self._epsilon, *self._kept, y
        )

    def backward(self, program: Program) -> None:
        source, upstream = self._source, self.outputs[0].gradient
        # The kernel is needed for the weights' gradient even if the input has none.
        dx = source.gradient if source.needs_gradient else program.temporary(source.width)
        add = source.needs_gradient and source.begin_gradient_write(program)
        inputs = row_pointer(upstream), self._parameters.weights[0], *self._kept
        program.add_row_call(normalization.layer_norm_gradient, *self._rows, *inputs, row_pointer(dx), add)
        for total, terms in zip(self._parameters.gradients, (self._normalized, upstream), strict=True):
            add_column_sums(program, total, terms)
