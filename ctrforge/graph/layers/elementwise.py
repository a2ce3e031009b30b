"""Layers without weights: activations, arithmetic and reductions."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, check_axis, shape_text


@dataclass(frozen=True)
class ReLU(Layer):
    stem = "relu"


@dataclass(frozen=True)
class Sigmoid(Layer):
    stem = "sigmoid"


@dataclass(frozen=True)
class Softmax(Layer):
    stem = "softmax"

    def hugectr_caveat(self, *inputs: Shape) -> str:
        return "it doesn't subtract the largest input first, so an input above 88 overflows and gives NaN"


@dataclass(frozen=True)
class ELU(Layer):
    stem = "elu"
    json_block = "elu_param"
    json_names: ClassVar[Mapping[str, str]] = {"elu_alpha": "alpha"}

    elu_alpha: float = 1.0


@dataclass(frozen=True)
class Dropout(Layer):
    stem = "dropout"
    json_names: ClassVar[Mapping[str, str]] = {"dropout_rate": "rate"}

    dropout_rate: float = 0.5

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        if not isinstance(self.dropout_rate, numbers.Real) or not 0 <= float(self.dropout_rate) < 1:
            raise GraphError(f"the rate must be at least 0 and below 1, not {self.dropout_rate!r}.")
        return [inputs[0]]


@dataclass(frozen=True)
class _Reduction(Layer):
    axis: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_axis(self.axis, inputs[0])
        return [(*inputs[0][: self.axis], 1, *inputs[0][self.axis + 1 :])]


@dataclass(frozen=True)
class ReduceSum(_Reduction):
    stem = "reducesum"


@dataclass(frozen=True)
class ReduceMean(_Reduction):
    stem = "reducemean"


@dataclass(frozen=True)
class _Arithmetic(Layer):
    input_count: ClassVar[int | None] = None

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        for other in inputs[1:]:
            if other != inputs[0]:
                raise GraphError(
                    f"its inputs must have one shape, but are {shape_text(inputs[0])} and "
                    f"{shape_text(other)}. Nothing is broadcast; use linear, "
                    "repeat or reduce_sum to match them."
                )
        return [inputs[0]]


@dataclass(frozen=True)
class Add(_Arithmetic):
    stem = "add"


@dataclass(frozen=True)
class Sub(_Arithmetic):
    stem = "sub"
    input_count = 2


@dataclass(frozen=True)
class ElementwiseMultiply(_Arithmetic):
    stem = "multiply"

    def hugectr_caveat(self, *inputs: Shape) -> str:
        return "where a product is exactly 0 it passes back no gradient, so a factor that starts at 0 stays 0"
