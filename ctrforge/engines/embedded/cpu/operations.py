"""The tuned path's dropout, and the layers that cross fields."""

import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Contexts, Operation, constants, floats
from ctrforge.engines.embedded.cpu.kernels import activations, crossing
from ctrforge.engines.embedded.cpu.program import Program, count, first, matrix, rows_of


class Mask:
    """Where the kernels find the step's mask of a Dropout layer, if there is one."""

    def __init__(self, layer: str | None, rows: int) -> None:
        self.layer, self._rows = layer, rows
        self.words, self.scale = torch.zeros(3, dtype=torch.int64), constants(1, 1)

    def prepare(self, contexts: Contexts) -> None:
        if self.layer:
            mask = contexts[self.layer].mask
            self.words.numpy()[:] = mask.stream, mask.threshold, mask.part * self._rows
            self.scale.numpy()[0] = mask.scale


class Dropout(Operation):
    def __init__(self, name: str, source: Buffer, output: Buffer, width: int) -> None:
        self.outputs = [output]
        self._source, self._width, self._per_example = source, width, output.width // width
        self._mask = Mask(name, len(output.value) * self._per_example)

    def prepare(self, contexts: Contexts) -> None:
        self._mask.prepare(contexts)

    def forward(self, program: Program) -> None:
        self._drop(program, self._source.value, self.outputs[0].value, add=False)

    def backward(self, program: Program) -> None:
        self._drop(program, self.outputs[0].gradient, self._source.gradient, self._source.must_add(program))

    def _drop(self, program: Program, source: torch.Tensor, target: torch.Tensor, add: bool) -> None:
        ends = *matrix(source, self._width), *matrix(target, self._width), add
        mask = first(self._per_example), self._mask.words, self._mask.scale
        program.on_rows(activations.drop, count(self._per_example), self._width, *ends, *mask)


class FmOrder2(Operation):
    def __init__(self, source: Buffer, output: Buffer, fields: int, width: int) -> None:
        self.outputs, self._source = [output], source
        self._shared = (
            *(count(output.width // width), fields, width),
            *matrix(source.value, fields * width),
            rows_of(floats(*output.value.shape)),
        )

    def forward(self, program: Program) -> None:
        program.on_rows(crossing.fm_order2, *self._shared, rows_of(self.outputs[0].value))

    def backward(self, program: Program) -> None:
        gradients = rows_of(self.outputs[0].gradient), rows_of(self._source.gradient)
        program.on_rows(
            crossing.fm_order2_gradient, *self._shared, *gradients, self._source.must_add(program)
        )


class Interaction(Operation):
    """`source` holds the dense vector and the embeddings, already stacked."""

    def __init__(self, source: Buffer, output: Buffer, fields: int, width: int) -> None:
        self.outputs, self._source = [output], source
        per_example = source.width // (fields * width)
        self._shared = count(per_example), fields, width, rows_of(source.value)
        self._columns = output.width // per_example

    def forward(self, program: Program) -> None:
        program.on_rows(crossing.interact, *self._shared, *matrix(self.outputs[0].value, self._columns))

    def backward(self, program: Program) -> None:
        gradients = *matrix(self.outputs[0].gradient, self._columns), rows_of(self._source.gradient)
        program.on_rows(crossing.interact_gradient, *self._shared, *gradients, self._source.must_add(program))
