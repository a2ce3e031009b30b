"""Layers without weights: activations, arithmetic and reductions."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, check_axis, check_rank, shape_text


@dataclass(frozen=True)
class ReLU(Layer):
    """The activation `max(x, 0)`."""

    stem = "relu"


@dataclass(frozen=True)
class Sigmoid(Layer):
    """The activation `1 / (1 + exp(-x))`."""

    stem = "sigmoid"


@dataclass(frozen=True)
class Softmax(Layer):
    """The softmax over the last axis.

    With a mask as its second input, it is taken of `factor * x - MASKED * (1 - mask)`, and `EPSILON` is added
    to its denominator. The mask gets no gradient. Without a mask, `factor` is ignored.
    """

    stem = "softmax"
    optional_inputs = 1
    MASKED: ClassVar[float] = 1e4
    EPSILON: ClassVar[float] = 1e-6

    # None stands for 1, and is left out of the JSON.
    factor: float | None = None

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        x, mask = inputs[0], inputs[-1]
        if mask != x and not self._has_mask_for_heads(*inputs):
            raise GraphError(f"it can't take the mask {shape_text(mask)} for {shape_text(x)}.")
        return [x]

    @staticmethod
    def _has_mask_for_heads(*inputs: Shape) -> bool:
        return len(inputs[0]) == 4 and inputs[1] == (inputs[0][0], 1, *inputs[0][2:])

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        if len(inputs) == 2 and not self._has_mask_for_heads(*inputs):
            return "it takes a mask only for the scores of attention"
        return None

    def hugectr_caveat(self, *inputs: Shape) -> str | None:
        if len(inputs) == 2:
            return None
        return "it doesn't subtract the largest input first, so an input above 88 overflows and gives NaN"

    def to_arguments(self) -> dict[str, Any]:
        return {} if self.factor is None else {"factor": self.factor}


@dataclass(frozen=True)
class PReLU_Dice(Layer):
    """DIN's activation `x * (p + (1 - p) * elu_alpha)`, where p is the sigmoid of x standardised.

    Each column is standardised over the batch, in evaluation too. A row's score then depends on the other
    rows, so only HugeCTR's scripts and models have this layer, and the DSL does not.
    """

    stem = "dice"
    json_block = "prelu_dice_param"
    json_names: ClassVar[Mapping[str, str]] = {"elu_alpha": "alpha"}

    elu_alpha: float = 1.0
    eps: float = 1e-5

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_rank(inputs[0], 2)
        return [inputs[0]]


@dataclass(frozen=True)
class ELU(Layer):
    """The activation that keeps positive values, and turns the others into `elu_alpha * (exp(x) - 1)`."""

    stem = "elu"
    json_block = "elu_param"
    json_names: ClassVar[Mapping[str, str]] = {"elu_alpha": "alpha"}

    elu_alpha: float = 1.0


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each value with probability `dropout_rate`, and scales the others up."""

    stem = "dropout"
    json_names: ClassVar[Mapping[str, str]] = {"dropout_rate": "rate"}

    dropout_rate: float = 0.5

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        if not isinstance(self.dropout_rate, numbers.Real) or not 0 <= float(self.dropout_rate) < 1:
            raise GraphError(f"the rate must be at least 0 and below 1, not {self.dropout_rate!r}.")
        return [inputs[0]]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return "it would drop values of only the first two of its 4 axes" if len(inputs[0]) > 3 else None


@dataclass(frozen=True)
class _Reduction(Layer):
    """The base of the layers that reduce one axis to a size of 1."""

    axis: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_axis(self.axis, inputs[0])
        return [(*inputs[0][: self.axis], 1, *inputs[0][self.axis + 1 :])]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return "it reduces tensors of at most 3 axes" if len(inputs[0]) > 3 else None


@dataclass(frozen=True)
class ReduceSum(_Reduction):
    """The sum over one axis, which stays with a size of 1."""

    stem = "reducesum"


@dataclass(frozen=True)
class ReduceMean(_Reduction):
    """The mean over one axis, which stays with a size of 1."""

    stem = "reducemean"


@dataclass(frozen=True)
class _Arithmetic(Layer):
    """The base of the layers that combine tensors of the same shape element by element."""

    input_count: ClassVar[int | None] = None

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        for other in inputs[1:]:
            if other != inputs[0]:
                shapes = f"{shape_text(inputs[0])} and {shape_text(other)}"
                raise GraphError(f"its inputs must have one shape, but are {shapes}.")
        return [inputs[0]]


@dataclass(frozen=True)
class Add(_Arithmetic):
    """The elementwise sum of two or more tensors."""

    stem = "add"


@dataclass(frozen=True)
class Sub(_Arithmetic):
    """The elementwise difference of two tensors."""

    stem = "sub"
    input_count = 2


@dataclass(frozen=True)
class ElementwiseMultiply(_Arithmetic):
    """The elementwise product of two or more tensors."""

    stem = "multiply"

    def hugectr_caveat(self, *inputs: Shape) -> str:
        return "where a product is exactly 0 it passes back no gradient, so a factor that starts at 0 stays 0"
