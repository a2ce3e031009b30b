"""Symbolic tensors, each of which records the layer call that made it."""

import itertools
import numbers
from dataclasses import dataclass, field
from typing import NoReturn, TypeGuard

from ctrforge.data.schema import Slot
from ctrforge.errors import GraphError
from ctrforge.graph.layers.attention import MatrixMultiply
from ctrforge.graph.layers.base import Layer, Shape, checked_shapes, shape_text
from ctrforge.graph.layers.elementwise import Add, ElementwiseMultiply, Sub
from ctrforge.graph.layers.embedded_only import Broadcast, Maximum, Power, ScaleShift, Unflatten
from ctrforge.graph.layers.routing import Reshape
from ctrforge.graph.tracing import current_trace

_creation_order = itertools.count()


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One use of a layer on input tensors. An embedding reads `slots` instead of tensors.

    `order` counts the calls as they are made, which gives the order of the graph's layers.
    """

    layer: Layer
    inputs: tuple["Tensor", ...]
    slots: tuple[Slot, ...] = ()
    # Calls that have the same object here use the same weights.
    weights: object = None
    # The name under which scoring returns the call's result.
    output: str | None = None
    order: int = field(default_factory=lambda: next(_creation_order))


@dataclass(frozen=True)
class TensorSpec:
    """What the graph builder knows of a tensor: its shape, and which output of which layer call it is."""

    shape: Shape  # with the batch axis
    call: LayerCall | None  # None for the model's inputs, and for empty tensors
    position: int  # among the call's outputs


class Tensor:
    """A symbolic value in a model: a shape, and no data. Get one from `Inputs` or from a layer function.

    `+`, `-`, `*` and `/` work element by element on tensors and numbers, and broadcast the axes after the
    batch axis as numpy does. `**` takes a number, `@` multiplies each example's matrices, and `x[:, 0]`
    indexes. The attribute `spec` is internal to the graph builder, and may change.
    """

    # Makes numpy's numbers leave `number * tensor` to this class.
    __array_ufunc__ = None

    def __init__(self, shape: Shape, call: LayerCall | None = None, position: int = 0) -> None:
        self.spec = TensorSpec(shape, call, position)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis after the batch axis."""
        return self.spec.shape[1:]

    @property
    def empty(self) -> bool:
        """Whether the tensor has no columns, like `Inputs.dense` for data without continuous columns."""
        return 0 in self.spec.shape

    def __repr__(self) -> str:
        return f"Tensor{shape_text(self.spec.shape)}"

    def __add__(self, other: "Tensor | float") -> "Tensor":
        return _scale_shift(self, 1, other) if is_number(other) else _pairwise(Add(), self, other)

    __radd__ = __add__

    def __sub__(self, other: "Tensor | float") -> "Tensor":
        return _scale_shift(self, 1, -other) if is_number(other) else _pairwise(Sub(), self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return _scale_shift(self, -1, other) if is_number(other) else _pairwise(Sub(), other, self)

    def __neg__(self) -> "Tensor":
        return _scale_shift(self, -1, 0)

    def __abs__(self) -> "Tensor":
        return apply(Maximum(), self, -self)[0]

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        if is_number(other):
            return _scale_shift(self, other, 0)
        return _pairwise(ElementwiseMultiply(), self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: "Tensor | float") -> "Tensor":
        if is_number(other) and other == 0:
            raise GraphError("division: the divisor is 0.")
        return self * (1 / other if is_number(other) else as_tensor(other, "division") ** -1)

    def __rtruediv__(self, other: float) -> "Tensor":
        return self**-1 * other

    def __pow__(self, exponent: float) -> "Tensor":
        if not is_number(exponent):
            raise GraphError(f"Power: the exponent must be a number, not {exponent!r}.", "Use exp and log.")
        return self * self if exponent == 2 else apply(Power(float(exponent)), self)[0]

    def __matmul__(self, other: "Tensor") -> "Tensor":
        # As in numpy, a vector counts as a row on the left, and as a column on the right.
        is_row, is_column = (len(as_tensor(x, "MatrixMultiply").shape) == 1 for x in (self, other))
        left = with_shape(self, (1, *self.shape)) if is_row else self
        right = with_shape(other, (*other.shape, 1)) if is_column else other
        (product,) = apply(MatrixMultiply(), *broadcast("MatrixMultiply", left, right, kept_axes=2))
        *outer, rows, columns = product.shape
        return with_shape(product, (*outer, *[rows][is_row:], *[columns][is_column:]) or (1,))

    def __getitem__(self, key: object) -> "Tensor":
        from ctrforge.graph.indexing import index  # that module imports this one

        return index(self, key)

    def __iter__(self) -> NoReturn:
        raise GraphError(f"{self!r} can't be unpacked or looped over.", "Cut it with split, or index it.")


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real)


def _scale_shift(x: Tensor, scale: float, shift: float) -> Tensor:
    return x if (scale, shift) == (1, 0) else apply(ScaleShift(float(scale), float(shift)), x)[0]


def _pairwise(layer: Layer, left: object, right: object) -> Tensor:
    return apply(layer, *broadcast(layer.type, left, right))[0]


def broadcast(layer_type: str, left: object, right: object, kept_axes: int = 0) -> list[Tensor]:
    """Brings two tensors to one shape, by numpy's rule for the axes after the batch axis.

    The last `kept_axes` axes of each tensor stay as they are.
    """
    pair = [as_tensor(left, layer_type), as_tensor(right, layer_type)]
    if any(x.empty for x in pair):
        return pair
    problem = f"{layer_type}: its inputs are {' and '.join(shape_text(x.spec.shape) for x in pair)}."
    if pair[0].spec.shape[0] != pair[1].spec.shape[0]:
        raise GraphError(problem, "Their first axes differ. Reshape both so that an example is one row.")
    rank = max(len(x.shape) for x in pair)
    padded = [(1,) * (rank - len(x.shape)) + x.shape for x in pair]
    common = tuple(map(max, *padded))[: rank - kept_axes]
    if not all(size in (1, wanted) for own in padded for size, wanted in zip(own, common, strict=False)):
        raise GraphError(
            problem, "Counted from the last, each two axes must have one size, or one of them a size of 1."
        )

    def expanded(x: Tensor) -> Tensor:
        shape = common + x.shape[len(common) :]
        return x if x.shape == shape else apply(Broadcast(shape), x)[0]

    return list(map(expanded, map(with_shape, pair, padded)))


def with_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Regroups a tensor's values so that the axes after the first have these sizes."""
    if x.shape == shape:
        return x
    if len(shape) > 2:
        return apply(Unflatten(shape), x)[0]
    return apply(Reshape(shape[-1], time_step=shape[0] if len(shape) == 2 else 0), x)[0]


def positive_axis(axis: int, x: Tensor) -> int:
    """Converts an axis that counts from the end into one that counts from the batch axis, which is 0."""
    if not isinstance(axis, numbers.Integral):
        raise GraphError(f"axis must be one whole number, not {axis!r}.", "Take one axis at a time.")
    return int(axis) + len(x.spec.shape) if axis < 0 else int(axis)


def as_tensor(value: object, layer_type: str) -> Tensor:
    """Returns `value` if it is a tensor, and otherwise raises a GraphError that names `layer_type`."""
    if not isinstance(value, Tensor):
        remedies = {
            "Categorical": "Look the columns up first: embedding(x.sparse, dim).",
            "Inputs": "Use x.dense, or embedding(x.sparse, dim).",
            "list": "Pass the tensors one by one, or with a *.",
        }
        remedy = remedies.get(type(value).__name__, "Layers work on x.dense and on other layers' results.")
        raise GraphError(f"{layer_type}: it takes tensors, but got {type(value).__name__}.", remedy)
    return value


def apply(layer: Layer, *values: object) -> list[Tensor]:
    """Calls a layer on tensors, checks their shapes, and returns its outputs.

    A layer that turns empty inputs into empty outputs adds nothing to the graph. Any other layer refuses
    them.
    """
    inputs = tuple(as_tensor(value, layer.type) for value in values)
    no_columns_error = GraphError(
        f"{layer.type}: its input has no columns, because the data has none of that kind.",
        "Test `tensor.empty`, and leave this branch out.",
    )
    if any(tensor.empty for tensor in inputs):
        try:
            shapes = layer.output_shapes(*(tensor.spec.shape for tensor in inputs))
        except GraphError:
            raise no_columns_error from None
        if not all(0 in shape for shape in shapes):
            raise no_columns_error
        return [Tensor(shape) for shape in shapes]
    input_shapes = [tensor.spec.shape for tensor in inputs]
    shapes = checked_shapes(layer, input_shapes)
    weights = None
    if sizes := [list(weight.shape) for weight in layer.weights(*input_shapes)]:
        weights = current_trace().weights(f"{layer.type} with weights of {sizes}", object())
    call = LayerCall(layer, inputs, weights=weights)
    return [Tensor(shape, call, position) for position, shape in enumerate(shapes)]
