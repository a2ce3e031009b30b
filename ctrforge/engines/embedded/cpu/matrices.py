"""The CPU backend's products of each example's own matrices, and sums and repeats as such products."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Operation, constants
from ctrforge.engines.embedded.cpu.kernels.batched import batched_product, batched_transpose
from ctrforge.engines.embedded.cpu.program import Argument, Program, row_count, row_pointer
from ctrforge.graph.layers.base import Shape

# The side of the squares that the transposing kernel takes at once. It is slow on smaller matrices.
_SQUARE = 8


class Matrices(NamedTuple):
    """A buffer's columns, seen as a tensor whose last two axes are matrices.

    `positions` has the shape of one example's tensor, and strides that lead to each value's column.
    """

    buffer: Buffer
    positions: torch.Tensor

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape) -> "Matrices":
        """Returns the view of a buffer's columns in their own order."""
        return cls(buffer, torch.arange(buffer.width).view(shape))

    def transposed(self, first: int = -2, second: int = -1) -> "Matrices":
        return Matrices(self.buffer, self.positions.transpose(first, second))

    @property
    def value(self) -> torch.Tensor:
        return self._view(self.buffer.value)

    @property
    def gradient(self) -> torch.Tensor:
        return self._view(self.buffer.gradient)

    def _view(self, values: torch.Tensor) -> torch.Tensor:
        return values.as_strided(
            (len(values), *self.positions.shape), (values.stride(0), *self.positions.stride())
        )


def has_whole_rows(matrices: torch.Tensor) -> bool:
    """Returns whether the values of each row lie side by side."""
    return matrices.shape[-1] == 1 or matrices.stride(-1) == 1


def _layout(sizes: list[int], *operands: torch.Tensor) -> torch.Tensor:
    """Returns a batched kernel's layout: the count of matrices, `sizes`, and each matrix's offsets."""
    leading = operands[0].shape[1:-2]
    indices = np.indices(leading).reshape(len(leading), -1).T
    offsets = np.stack([indices @ operand.stride()[1:-2] for operand in operands], axis=1)
    return torch.tensor([len(indices), *sizes, *offsets.reshape(-1).tolist()])


def _pointers(*operands: torch.Tensor) -> list[Argument]:
    return [word for operand in operands for word in (row_pointer(operand), operand.stride(0))]


def _add_product(
    program: Program, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, scale: float, add: bool
) -> None:
    """Records `out = scale * a @ b`, or with `add` the addition to `out`. Axis 0 counts the examples."""
    # The kernel fills its vectors along a row of `out`, so a single column is better computed as a row.
    is_cheap_to_turn = has_whole_rows(a.mT) or min(a.shape[-2:]) >= _SQUARE
    if not has_whole_rows(out) or (out.shape[-1] == 1 and has_whole_rows(out.mT) and is_cheap_to_turn):
        a, b, out = b.mT, a.mT, out.mT
    if not has_whole_rows(b):
        source, b = b.mT, program.temporary(*b.shape[1:])
        layout = _layout([*source.shape[-2:], source.stride(-2), b.stride(-2)], source, b)
        program.add_row_call(batched_transpose, row_count(), *_pointers(source, b), layout)
    layout = _layout([*a.shape[-2:], b.shape[-1], *a.stride()[-2:], b.stride(-2), out.stride(-2)], a, b, out)
    program.add_row_call(
        batched_product, row_count(), *_pointers(a, b, out), layout, constants(scale, 1), add
    )


class MatrixProduct(Operation):
    """Computes `scale * left @ right`, for the MatrixMultiply layer and for both products of attention.

    A transposed operand, and one that is split into heads, is read where it lies.
    """

    def __init__(self, left: Matrices, right: Matrices, output: Matrices, scale: float = 1) -> None:
        self.outputs = [output.buffer]
        self._left, self._right, self._output = left, right, output
        self._scale = scale

    def forward(self, program: Program) -> None:
        _add_product(program, self._left.value, self._right.value, self._output.value, self._scale, False)

    def backward(self, program: Program) -> None:
        left, right, upstream = self._left, self._right, self._output.gradient
        for source, factors in ((left, (upstream, right.value.mT)), (right, (left.value.mT, upstream))):
            if source.buffer.needs_gradient:
                add = source.buffer.begin_gradient_write(program)
                _add_product(program, *factors, source.gradient, self._scale, add)


def add_along_axis(
    program: Program, source: torch.Tensor, target: torch.Tensor, sizes: Shape, scale: float, add: bool
) -> None:
    """Records a sum over the middle axis of `sizes`, or its repetition if `target` is the wider one.

    Both are products with ones. `source` and `target` have a row for each example.
    """
    outer, _, inner = sizes
    x, y = (values.unflatten(1, (outer, -1, inner)) for values in (source, target))
    ones = constants(1, x.shape[2] * y.shape[2]).view(y.shape[2], x.shape[2])
    if inner == 1:
        x, y = x.permute(0, 3, 1, 2), y.permute(0, 3, 1, 2)
        _add_product(program, x, ones.T.expand(len(x), 1, -1, -1), y, scale, add)
    else:
        _add_product(program, ones.expand(len(x), outer, -1, -1), x, y, scale, add)


def around_axis(shape: Shape, axis: int) -> Shape:
    """Returns the number of values before an axis, along it, and after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


class AlongAxis(Operation):
    """A scaled sum over one axis, or the repetition of an axis of size 1. Each is the other's backward pass.

    `sizes` is the result of `around_axis` for the wider of `source` and `output`.
    """

    def __init__(self, source: Buffer, output: Buffer, sizes: Shape, scale: float = 1) -> None:
        self.outputs = [output]
        self._source = source
        self._sizes = sizes
        self._scale = scale

    def forward(self, program: Program) -> None:
        add_along_axis(program, self._source.value, self.outputs[0].value, self._sizes, self._scale, False)

    def backward(self, program: Program) -> None:
        add = self._source.begin_gradient_write(program)
        add_along_axis(
            program, self.outputs[0].gradient, self._source.gradient, self._sizes, self._scale, add
        )
