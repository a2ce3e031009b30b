"""Symbolic tensors, each of which records the layer call that made it."""

import itertools
from dataclasses import dataclass, field

from ctrforge.data.schema import Slot
from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, checked_shapes, shape_text
from ctrforge.graph.layers.elementwise import Add, ElementwiseMultiply, Sub

_creation_order = itertools.count()


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One use of a layer on input tensors. An embedding reads `slots` instead of tensors.

    `order` counts the calls as they are made, which gives the order of the graph's layers.
    """

    layer: Layer
    inputs: tuple["Tensor", ...]
    slots: tuple[Slot, ...] = ()
    order: int = field(default_factory=lambda: next(_creation_order))


@dataclass(frozen=True)
class TensorSpec:
    """What the graph builder knows of a tensor: its shape, and which output of which layer call it is."""

    shape: Shape  # with the batch axis
    call: LayerCall | None  # None for the model's inputs, and for empty tensors
    position: int  # among the call's outputs


class Tensor:
    """A symbolic value in a model: a shape, and no data. Get one from `Inputs` or from a layer function.

    `+`, `-` and `*` work element by element on tensors of the same shape. Nothing is broadcast. The attribute
    `spec` is internal to the graph builder, and may change.
    """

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
    call = LayerCall(layer, inputs)
    shapes = checked_shapes(layer, [tensor.spec.shape for tensor in inputs])
    return [Tensor(shape, call, position) for position, shape in enumerate(shapes)]
