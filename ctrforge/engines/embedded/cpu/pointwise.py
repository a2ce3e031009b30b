"""The CPU backend's operations for activations, arithmetic with constants, and maxima."""

from collections.abc import Sequence

import torch

from ctrforge.engines.embedded.cpu.arithmetic import add_input_gradient
from ctrforge.engines.embedded.cpu.buffers import Buffer, Operation
from ctrforge.engines.embedded.cpu.kernels import pointwise
from ctrforge.engines.embedded.cpu.matrices import add_along_axis
from ctrforge.engines.embedded.cpu.program import Program, pointer_and_stride, row_count, row_pointer
from ctrforge.graph.layers import elementwise, embedded_only
from ctrforge.graph.layers.base import Layer, Shape

# The kernels' number for each layer, and the layer's fields that they take as constants.
_FUNCTIONS: dict[type[Layer], tuple[int, Sequence[str]]] = {
    elementwise.ReLU: (pointwise.RELU, ()),
    elementwise.Sigmoid: (pointwise.SIGMOID, ()),
    elementwise.ELU: (pointwise.ELU, ("elu_alpha",)),
    embedded_only.ScaleShift: (pointwise.SCALE_SHIFT, ("scale", "shift")),
    embedded_only.StopGradient: (pointwise.SCALE_SHIFT, ()),
    embedded_only.Power: (pointwise.POWER, ("exponent",)),
    embedded_only.Tanh: (pointwise.TANH, ()),
    embedded_only.GELU: (pointwise.GELU, ()),
    embedded_only.Softplus: (pointwise.SOFTPLUS, ()),
    embedded_only.Exp: (pointwise.EXP, ()),
    embedded_only.Log: (pointwise.LOG, ()),
}


def is_pointwise(layer: Layer) -> bool:
    return type(layer) in _FUNCTIONS


class Pointwise(Operation):
    """A layer for which `is_pointwise` holds. The forward pass also keeps the derivatives."""

    def __init__(self, layer: Layer, source: Buffer, output: Buffer) -> None:
        self.outputs = [output]
        self._source = source
        self._kind, fields = _FUNCTIONS[type(layer)]
        self._constants = torch.tensor([1, 0], dtype=torch.float32)  # with these, SCALE_SHIFT is a copy
        for position, field in enumerate(fields):
            self._constants[position] = getattr(layer, field)

    def forward(self, program: Program) -> None:
        self._slopes = program.temporary(self._source.width)
        kernel = pointwise.activate if self._kind < pointwise.LOG else pointwise.log_or_power
        operands = self._constants, *pointer_and_stride(self._source.value)
        results = row_pointer(self.outputs[0].value), row_pointer(self._slopes)
        program.add_row_call(kernel, row_count(), self._source.width, self._kind, *operands, *results)

    def backward(self, program: Program) -> None:
        add_input_gradient(program, self.outputs[0].gradient, self._slopes, self._source)


class Largest(Operation):
    """The maximum over the middle axis of `sizes`, for ReduceMax and Maximum. It reads a whole buffer."""

    def __init__(self, source: Buffer, output: Buffer, sizes: Shape) -> None:
        self.outputs = [output]
        self._source = source
        self._sizes = sizes

    def forward(self, program: Program) -> None:
        self._shares = program.temporary(self._source.width)
        outer, count, inner = self._sizes
        operands = map(row_pointer, (self._source.value, self.outputs[0].value, self._shares))
        program.add_row_call(pointwise.largest, row_count(outer), count, inner, *operands)

    def backward(self, program: Program) -> None:
        repeated = program.temporary(self._source.width)
        add_along_axis(program, self.outputs[0].gradient, repeated, self._sizes, 1, False)
        add_input_gradient(program, repeated, self._shares, self._source)
