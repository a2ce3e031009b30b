"""Layers without weights: activations, arithmetic and reductions."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, check_axis, shape_text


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
    """The softmax over the last axis."""

    stem = "softmax"

    def hugectr_caveat(self, *inputs: Shape) -> str:
        return "it doesn't subtract the largest input first, so an input above 88 overflows and gives NaN"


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


@dataclass(frozen=True)
class _Reduction(Layer):
    """The base of the layers that reduce one axis to a size of 1."""

    axis: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_axis(self.axis, inputs[0])
        return [(*inputs[0][: self.axis], 1, *inputs[0][self.axis + 1 :])]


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
                raise GraphError(
                    f"its inputs must have one shape, but are {shapes}.",
                    "Nothing is broadcast; use linear, repeat or reduce_sum to match them.",
                )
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
