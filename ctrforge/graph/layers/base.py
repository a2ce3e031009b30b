"""`Layer`, the base class of all layers, and the checks of shapes that they share."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from ctrforge.errors import GraphError
from ctrforge.graph.initializers import Distribution

# A tensor's shape. The first entry counts rows per example:
# (1, 390) is [batch, 390], and (26, 11) is [26 * batch, 11].
Shape = tuple[int, ...]
# Every layer class, by its type name in HugeCTR.
LAYER_TYPES: dict[str, type["Layer"]] = {}


def shape_text(shape: Shape) -> str:
    """Formats a shape for a message, such as "[batch, 26, 11]"."""
    return "[" + ", ".join(["batch" if shape[0] == 1 else f"{shape[0]}*batch", *map(str, shape[1:])]) + "]"


def check_size(name: str, value: Any) -> None:
    """Raises GraphError unless `value` is a whole number of at least 1. `name` starts the message."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise GraphError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_rank(shape: Shape, rank: int) -> None:
    """Raises GraphError unless the shape has `rank` axes, counting the batch axis."""
    if len(shape) != rank:
        remedy = "flatten it first" if len(shape) > rank else "reshape it first"
        raise GraphError(f"its input must have {rank} axes, but is {shape_text(shape)}; {remedy}.")


def check_axis(axis: int, shape: Shape) -> None:
    """Raises GraphError unless the shape has this axis, and it is not the batch axis."""
    if not isinstance(axis, int) or not 1 <= axis < len(shape):
        raise GraphError(f"{shape_text(shape)} has no axis {axis} beside the batch. Use -1 for the last.")


def block_size_objection(width: int) -> str | None:
    """Returns why vectors of this width are too wide for HugeCTR, or None if they are not.

    Some of HugeCTR's kernels give each element of a vector one thread of a single CUDA block.
    """
    return f"its vectors have {width} elements, and at most 1024 fit" if width > 1024 else None


def _frozen(value: Any) -> Any:
    """Converts nested lists to tuples, so that a layer stays hashable."""
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Weight:
    """The shape and initial distribution of one of a layer's weight tensors."""

    shape: tuple[int, ...]
    initial: Distribution
    # False where HugeCTR's backward pass overwrites the regularizer's gradient instead of adding to it.
    is_regularized: bool = True

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layer:
    """A layer's settings as immutable data, from which follow its output shapes, weights and JSON.

    A subclass is named as in `hugectr.Layer_t`, and setting its `stem` registers it in `LAYER_TYPES`. Its
    fields are named as the arguments of `hugectr.DenseLayer`, and are stored in the graph's JSON. An enum
    member is held as its name, and an argument that is a Python keyword ends in an underscore. The engines
    hold the arithmetic.
    """

    # The prefix of its output tensors' names, such as "fc" for fc1 and fc2. Saved graphs hold these names.
    stem: ClassVar[str]
    # How many tensors it takes; None for two or more.
    input_count: ClassVar[int | None] = 1
    # How many more tensors it may take, such as a mask.
    optional_inputs: ClassVar[int] = 0
    # Whether a gradient flows back through it.
    has_gradient: ClassVar[bool] = True
    # Whether it only rearranges or copies values within each example, as Reshape and Concat do.
    only_routes: ClassVar[bool] = False
    # The JSON object that holds its fields, and the fields that have another name there.
    json_block: ClassVar[str | None] = None
    json_names: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        if "stem" in vars(cls):
            LAYER_TYPES[cls.__name__] = cls

    @property
    def type(self) -> str:
        """The layer's type name in HugeCTR."""
        return self.__class__.__name__

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        """Returns the shape of each output, or raises GraphError if the layer can't take these inputs."""
        return [inputs[0]]

    def for_outputs(self, count: int) -> "Layer":
        """Returns the form of the layer that has this many outputs. Most layers have only one form."""
        return self

    def weights(self, *inputs: Shape) -> list[Weight]:
        """Returns the layer's weights for these input shapes, in the order of HugeCTR's dense file."""
        return []

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        """Returns the reason why HugeCTR can't run the layer on these inputs, or None if it can."""
        return None

    def hugectr_caveat(self, *inputs: Shape) -> str | None:
        """Returns how HugeCTR would train the layer wrongly on these inputs, or None if it would not."""
        return None

    def to_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments with which HugeCTR's Python API creates this layer."""
        return {field.name.rstrip("_"): getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Layer":
        """Builds the layer from HugeCTR's keyword arguments. Like HugeCTR, it ignores other layers' ones."""
        names = {field.name: field.name.rstrip("_") for field in fields(cls)}
        return cls(
            **{
                field_name: _frozen(arguments[name])
                for field_name, name in names.items()
                if name in arguments
            }
        )

    @classmethod
    def _json_name(cls, argument: str) -> str:
        """Returns the key under which an argument is stored in the graph's JSON."""
        return cls.json_names.get(argument, argument.removesuffix("_type"))

    def to_json(self) -> dict[str, Any]:
        """Returns the layer's settings as they appear in its entry of the graph's JSON."""
        entry = {self._json_name(k): value for k, value in self.to_arguments().items() if value != "Default"}
        return {self.json_block: entry} if self.json_block else entry

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Layer":
        """Builds the layer from its entry in the graph's JSON."""
        details = entry.get(cls.json_block, {}) if cls.json_block else entry
        names = {field.name.rstrip("_"): cls._json_name(field.name.rstrip("_")) for field in fields(cls)}
        return cls.from_arguments({name: details[key] for name, key in names.items() if key in details})


def checked_shapes(layer: Layer, inputs: Sequence[Shape]) -> list[Shape]:
    """Checks a layer against its input shapes, and returns its output shapes.

    The message of any GraphError starts with the layer's type.
    """
    try:
        count = layer.input_count
        least = count or 2
        most = count + layer.optional_inputs if count else math.inf
        if not least <= len(inputs) <= most:
            allowed = "at least 2" if count is None else least if least == most else f"{least} to {most}"
            raise GraphError(f"it takes {allowed} tensors, but got {len(inputs)}.")
        shapes = layer.output_shapes(*inputs)
        layer.weights(*inputs)
    except GraphError as error:
        raise GraphError(f"{layer.type}: {error}") from None
    return [tuple(map(int, shape)) for shape in shapes]
