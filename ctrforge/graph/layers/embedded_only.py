"""The layers that HugeCTR lacks. A model that has one of them trains on the embedded engine only."""

import math
import numbers
from dataclasses import dataclass

from ctrforge.errors import GraphError
from ctrforge.graph.initializers import Constant, Uniform
from ctrforge.graph.layers.base import Layer, Shape, Weight, check_axis, check_size, shape_text


def _check_finite(name: str, value: object) -> None:
    # Graphs store their numbers as float32.
    if not isinstance(value, numbers.Real) or not abs(float(value)) < 3.4e38:
        raise GraphError(f"{name} must be a finite number, not {value!r}.")


@dataclass(frozen=True)
class EmbeddedOnly(Layer):
    """The base of the layers that HugeCTR lacks."""

    def hugectr_objection(self, *inputs: Shape) -> str:
        return "it has no such layer"


@dataclass(frozen=True)
class ScaleShift(EmbeddedOnly):
    """Computes `x * scale + shift`, for two constants."""

    stem = "scale_shift"

    scale: float = 1.0
    shift: float = 0.0

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        _check_finite("a factor", self.scale)
        _check_finite("a term", self.shift)
        return [inputs[0]]


@dataclass(frozen=True)
class Power(EmbeddedOnly):
    """Raises each value to a constant power."""

    stem = "power"

    exponent: float = 1.0

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        _check_finite("the exponent", self.exponent)
        return [inputs[0]]


@dataclass(frozen=True)
class Tanh(EmbeddedOnly):
    """The hyperbolic tangent."""

    stem = "tanh"


@dataclass(frozen=True)
class GELU(EmbeddedOnly):
    """The activation `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`."""

    stem = "gelu"


@dataclass(frozen=True)
class Softplus(EmbeddedOnly):
    """The activation `log(1 + exp(x))`."""

    stem = "softplus"


@dataclass(frozen=True)
class Exp(EmbeddedOnly):
    """The exponential function."""

    stem = "exp"


@dataclass(frozen=True)
class Log(EmbeddedOnly):
    """The natural logarithm."""

    stem = "log"


@dataclass(frozen=True)
class StopGradient(EmbeddedOnly):
    """Passes values on unchanged, and passes no gradient back."""

    stem = "stop_gradient"
    has_gradient = False


@dataclass(frozen=True)
class Maximum(EmbeddedOnly):
    """The larger of two tensors' values. Where they are equal, each gets half of the gradient."""

    stem = "maximum"
    input_count = 2

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        if inputs[0] != inputs[1]:
            raise GraphError(f"its inputs must have one shape, not {' and '.join(map(shape_text, inputs))}.")
        return [inputs[0]]


@dataclass(frozen=True)
class ReduceMax(EmbeddedOnly):
    """The largest value along one axis, which stays with a size of 1. Equal values share the gradient."""

    stem = "reducemax"

    axis: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_axis(self.axis, inputs[0])
        return [(*inputs[0][: self.axis], 1, *inputs[0][self.axis + 1 :])]


@dataclass(frozen=True)
class Parameter(EmbeddedOnly):
    """Learned values of `shape`, the same for every example. Its input only tells the number of examples.

    The values start at `value` or, without one, uniform within ±0.05 as embeddings do.
    """

    stem = "parameter"

    shape: tuple[int, ...]
    value: float | None = None

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        for size in self.shape or [0]:
            check_size("a size", size)
        if self.value is not None:
            _check_finite("the initial value", self.value)
        return [(inputs[0][0], *self.shape)]

    def weights(self, *inputs: Shape) -> list[Weight]:
        return [Weight(self.shape, Uniform(0.05) if self.value is None else Constant(self.value))]

    def to_arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().to_arguments().items() if value is not None}


@dataclass(frozen=True)
class Broadcast(EmbeddedOnly):
    """Repeats the axes of size 1, so that the axes after the batch axis get the sizes in `shape`."""

    stem = "broadcast"
    only_routes = True

    shape: tuple[int, ...]

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        rows, *sizes = inputs[0]
        pairs = zip(sizes, self.shape, strict=False)
        if len(sizes) != len(self.shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise GraphError(f"{shape_text(inputs[0])} can't become {shape_text((rows, *self.shape))}.")
        return [(rows, *self.shape)]


@dataclass(frozen=True)
class Transpose(EmbeddedOnly):
    """Swaps two axes, neither of which is the batch axis."""

    stem = "transpose"
    only_routes = True

    axes: tuple[int, int]

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        shape = list(inputs[0])
        first, second = self.axes
        check_axis(first, inputs[0])
        check_axis(second, inputs[0])
        shape[first], shape[second] = shape[second], shape[first]
        return [tuple(shape)]


@dataclass(frozen=True)
class Unflatten(EmbeddedOnly):
    """Regroups values as `[-1, *shape]`, with more axes than HugeCTR's Reshape can store."""

    stem = "unflatten"
    only_routes = True

    shape: tuple[int, ...]

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        for size in self.shape or [0]:
            check_size("a size", size)
        rows, rest = divmod(math.prod(inputs[0]), math.prod(self.shape))
        if rest:
            raise GraphError(f"the values of {shape_text(inputs[0])} don't divide into {list(self.shape)}.")
        return [(rows, *self.shape)]


@dataclass(frozen=True)
class Take(EmbeddedOnly):
    """Gives the listed positions of the last axis, in any order and with any repeats."""

    stem = "take"
    only_routes = True

    indices: tuple[int, ...]

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        if not self.indices or not all(0 <= index < inputs[0][-1] for index in self.indices):
            raise GraphError(f"its positions must lie within the last axis of {shape_text(inputs[0])}.")
        return [(*inputs[0][:-1], len(self.indices))]
