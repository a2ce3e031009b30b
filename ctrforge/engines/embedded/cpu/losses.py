"""The CPU backend's operation for the cross-entropy losses."""

import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Operation, floats
from ctrforge.engines.embedded.cpu.kernels.arithmetic import multiply
from ctrforge.engines.embedded.cpu.kernels.losses import binary_cross_entropy, entire_space
from ctrforge.engines.embedded.cpu.program import Program, pointer_and_stride, row_count, row_pointer
from ctrforge.graph.layers import losses


class CrossEntropy(Operation):
    """A loss that is made of binary cross-entropies. The forward pass also keeps the derivatives."""

    def __init__(self, layer: losses.Loss, logits: Buffer, labels: Buffer, output: Buffer) -> None:
        self.outputs = [output]
        self._layer = layer
        self._logits = logits
        self._labels = labels
        self._factors = torch.tensor(layer.label_weights, dtype=torch.float32)
        self._derivatives = floats(*logits.value.shape)

    def forward(self, program: Program) -> None:
        operands = *pointer_and_stride(self._logits.value), *pointer_and_stride(self._labels.value)
        others = self._factors, row_pointer(self.outputs[0].value), row_pointer(self._derivatives)
        if isinstance(self._layer, losses.EntireSpaceLoss):
            program.add_row_call(entire_space, row_count(), *operands, *others)
        else:
            sizes = row_count(), self._logits.width
            is_multi = isinstance(self._layer, losses.MultiCrossEntropyLoss)
            program.add_row_call(binary_cross_entropy, *sizes, *operands, *others, is_multi)

    def backward(self, program: Program) -> None:
        if self._logits.needs_gradient:
            add = self._logits.begin_gradient_write(program)
            by_row = pointer_and_stride(self.outputs[0].gradient)
            columns = zip(self._derivatives.split(1, 1), self._logits.gradient.split(1, 1), strict=True)
            for derivatives, gradient in columns:
                operands = *pointer_and_stride(derivatives), *pointer_and_stride(gradient)
                program.add_row_call(multiply, row_count(), 1, *by_row, *operands, add)
