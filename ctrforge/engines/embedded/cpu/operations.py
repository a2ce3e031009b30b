"""The CPU backend's operations for the Dropout, FmOrder2 and Interaction layers."""

import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Contexts, Operation, constants, floats
from ctrforge.engines.embedded.cpu.kernels import activations, crossing
from ctrforge.engines.embedded.cpu.program import (
    Program,
    first_row,
    pointer_and_stride,
    row_count,
    row_pointer,
)


class DropoutMask:
    """The memory from which the kernels read a Dropout layer's mask and scale for the current step.

    If `layer` is None there is no dropout, and the scale stays 1.
    """

    def __init__(self, layer: str | None, rows: int) -> None:
        self.layer = layer
        self._rows = rows
        self.words = torch.zeros(3, dtype=torch.int64)
        self.scale = constants(1, 1)
        self._words, self._scale = self.words.numpy(), self.scale.numpy()

    def prepare(self, contexts: Contexts) -> None:
        """Copies this step's mask and scale to where the kernels read them."""
        if self.layer:
            mask = contexts[self.layer].mask
            self._words[:] = mask.stream, mask.threshold, mask.part * self._rows
            self._scale[0] = mask.scale


class Dropout(Operation):
    """A Dropout layer that is not fused into a linear layer."""

    def __init__(self, name: str, source: Buffer, output: Buffer, width: int) -> None:
        self.outputs = [output]
        self._source = source
        self._width = width
        self._rows_per_example = output.width // width
        self._mask = DropoutMask(name, len(output.value) * self._rows_per_example)

    def prepare(self, contexts: Contexts) -> None:
        self._mask.prepare(contexts)

    def forward(self, program: Program) -> None:
        self._add_dropout(program, self._source.value, self.outputs[0].value, add=False)

    def backward(self, program: Program) -> None:
        self._add_dropout(
            program,
            self.outputs[0].gradient,
            self._source.gradient,
            self._source.begin_gradient_write(program),
        )

    def _add_dropout(self, program: Program, source: torch.Tensor, target: torch.Tensor, add: bool) -> None:
        operands = *pointer_and_stride(source, self._width), *pointer_and_stride(target, self._width), add
        mask = first_row(self._rows_per_example), self._mask.words, self._mask.scale
        program.add_row_call(
            activations.dropout, row_count(self._rows_per_example), self._width, *operands, *mask
        )


class FmOrder2(Operation):
    """A factorization machine's second-order term, over `fields` vectors of `width` values."""

    def __init__(self, source: Buffer, output: Buffer, fields: int, width: int) -> None:
        self.outputs = [output]
        self._source = source
        self._common_arguments = (
            *(row_count(output.width // width), fields, width),
            *pointer_and_stride(source.value, fields * width),
            row_pointer(floats(*output.value.shape)),
        )

    def forward(self, program: Program) -> None:
        program.add_row_call(crossing.fm_order2, *self._common_arguments, row_pointer(self.outputs[0].value))

    def backward(self, program: Program) -> None:
        gradients = row_pointer(self.outputs[0].gradient), row_pointer(self._source.gradient)
        program.add_row_call(
            crossing.fm_order2_gradient,
            *self._common_arguments,
            *gradients,
            self._source.begin_gradient_write(program),
        )


class Interaction(Operation):
    """DLRM's dot interaction. `source` holds the dense vector and the embeddings, already stacked."""

    def __init__(self, source: Buffer, output: Buffer, fields: int, width: int) -> None:
        self.outputs = [output]
        self._source = source
        rows_per_example = source.width // (fields * width)
        self._common_arguments = row_count(rows_per_example), fields, width, row_pointer(source.value)
        self._columns = output.width // rows_per_example

    def forward(self, program: Program) -> None:
        program.add_row_call(
            crossing.interaction,
            *self._common_arguments,
            *pointer_and_stride(self.outputs[0].value, self._columns),
        )

    def backward(self, program: Program) -> None:
        gradients = (
            *pointer_and_stride(self.outputs[0].gradient, self._columns),
            row_pointer(self._source.gradient),
        )
        program.add_row_call(
            crossing.interaction_gradient,
            *self._common_arguments,
            *gradients,
            self._source.begin_gradient_write(program),
        )
