"""Symbolic tensors, which remember the layer call that made them."""

import itertools
from dataclasses import dataclass, field

from ctrforge.data.schema import Slot
from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, checked_shapes, shape_text
from ctrforge.graph.layers.elementwise import Add, ElementwiseMultiply, Sub

_creation_order = itertools.count()


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer. An embedding reads `slots` instead of tensors."""

    layer: Layer
    inputs: tuple["Tensor", ...]
    slots: tuple[Slot, ...] = ()
    order: int = field(default_factory=lambda: next(_creation_order))


class Tensor:
    """A value in a model. `+`, `-` and `*` work element by element on tensors of one shape."""

    def __init__(self, shape: Shape, call: Call | None = None, position: int = 0) -> None:
        self._shape = shape
        self._call = call
        self._position = position

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis after the batch axis."""
        return self._shape[1:]

    @property
    def empty(self) -> bool:
        """Whether it has no columns, as `Inputs.dense` of a dataset without continuous ones."""
        return 0 in self._shape

    def __repr__(self) -> str:
        return f"Tensor{shape_text(self._shape)}"

    def __add__(self, other: "Tensor") -> "Tensor":
        return apply(Add(), self, other)[0]

    def __radd__(self, other: int) -> "Tensor":
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else apply(Add(), other, self)[0]

    def __sub__(self, other: "Tensor") -> "Tensor":
        return apply(Sub(), self, other)[0]

    def __mul__(self, other: "Tensor") -> "Tensor":
        return apply(ElementwiseMultiply(), self, other)[0]

    __rmul__ = __mul__


def as_tensor(value: object, user: str) -> Tensor:
    if not isinstance(value, Tensor):
        remedy = {
            "Categorical": "Look the columns up first: embedding(x.sparse, dim).",
            "Inputs": "Use x.dense, or embedding(x.sparse, dim).",
            "list": "Pass the tensors one by one, or with a *.",
        }.get(type(value).__name__, "Layers work on x.dense and on other layers' results.")
        raise GraphError(f"{user}: it takes tensors, but got {type(value).__name__}. {remedy}")
    return value


def apply(layer: Layer, *values: object) -> list[Tensor]:
    """Calls a layer. An empty result passes on as an empty tensor and adds nothing to the graph."""
    inputs = tuple(as_tensor(value, layer.type) for value in values)
    no_columns = GraphError(
        f"{layer.type}: its input has no columns, because the data has none of that kind. "
        "Test `tensor.empty`, and leave this branch out."
    )
    if any(tensor.empty for tensor in inputs):
        try:
            shapes = layer.output_shapes(*(tensor._shape for tensor in inputs))
        except GraphError:
            raise no_columns from None
        if not all(0 in shape for shape in shapes):
            raise no_columns
        return [Tensor(shape) for shape in shapes]
    call = Call(layer, inputs)
    shapes = checked_shapes(layer, [tensor._shape for tensor in inputs])
    return [Tensor(shape, call, position) for position, shape in enumerate(shapes)]
