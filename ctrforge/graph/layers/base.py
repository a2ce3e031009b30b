"""What all layers share."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from ctrforge.errors import GraphError
from ctrforge.graph.initializers import Distribution

# The first entry counts rows per example: (1, 390) is [batch, 390], and (26, 11) is [26 * batch, 11].
Shape = tuple[int, ...]
LAYER_TYPES: dict[str, type["Layer"]] = {}


def shape_text(shape: Shape) -> str:
    return "[" + ", ".join(["batch" if shape[0] == 1 else f"{shape[0]}*batch", *map(str, shape[1:])]) + "]"


def check_size(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise GraphError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_rank(shape: Shape, rank: int) -> None:
    if len(shape) != rank:
        remedy = "flatten it first" if len(shape) > rank else "reshape it first"
        raise GraphError(f"its input must have {rank} axes, but is {shape_text(shape)}; {remedy}.")


def check_axis(axis: int, shape: Shape) -> None:
    if not isinstance(axis, int) or not 1 <= axis < len(shape):
        raise GraphError(f"{shape_text(shape)} has no axis {axis} beside the batch. Use -1 for the last.")


def beyond_one_block(width: int) -> str | None:
    """Some of HugeCTR's kernels give each element of a vector a thread of one CUDA block."""
    return f"its vectors have {width} elements, and at most 1024 fit" if width > 1024 else None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    initial: Distribution
    # False where HugeCTR's backward pass overwrites the regularizer's gradient instead of adding to it.
    is_regularized: bool = True

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layer:
    """A subclass is named as in `hugectr.Layer_t`, and its fields as the arguments of `hugectr.DenseLayer`.

    An enum member is held as its name, and an argument that is a Python keyword ends in an underscore.
    """

    # What its output tensors are called in a graph, before their numbers.
    stem: ClassVar[str]
    # How many tensors it takes; None for two or more.
    input_count: ClassVar[int | None] = 1
    # Whether it only moves values about within each example.
    only_routes: ClassVar[bool] = False
    # The JSON object that holds its fields, and the fields that have another name there.
    json_block: ClassVar[str | None] = None
    json_names: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        if "stem" in vars(cls):
            LAYER_TYPES[cls.__name__] = cls

    @property
    def type(self) -> str:
        return self.__class__.__name__

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        """Raises GraphError if the layer can't take these inputs."""
        return [inputs[0]]

    def weights(self, *inputs: Shape) -> list[Weight]:
        """In the order of HugeCTR's dense file."""
        return []

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        """Why HugeCTR can't run it on these inputs, if it can't."""
        return None

    def hugectr_caveat(self, *inputs: Shape) -> str | None:
        """How HugeCTR would train it wrongly, if it would."""
        return None

    def to_arguments(self) -> dict[str, Any]:
        return {field.name.rstrip("_"): getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Layer":
        """As in HugeCTR, the arguments of other layers are passed over."""
        names = {field.name: field.name.rstrip("_") for field in fields(cls)}
        return cls(**{ours: _frozen(arguments[name]) for ours, name in names.items() if name in arguments})

    @classmethod
    def _json_name(cls, argument: str) -> str:
        return cls.json_names.get(argument, argument.removesuffix("_type"))

    def to_json(self) -> dict[str, Any]:
        entry = {self._json_name(k): value for k, value in self.to_arguments().items() if value != "Default"}
        return {self.json_block: entry} if self.json_block else entry

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Layer":
        details = entry.get(cls.json_block, {}) if cls.json_block else entry
        names = {field.name.rstrip("_"): cls._json_name(field.name.rstrip("_")) for field in fields(cls)}
        return cls.from_arguments({name: details[key] for name, key in names.items() if key in details})


def checked_shapes(layer: Layer, inputs: Sequence[Shape]) -> list[Shape]:
    """The layer's output shapes. Any complaint is prefixed with the layer's type."""
    try:
        count = layer.input_count
        if len(inputs) != count and (count is not None or len(inputs) < 2):
            raise GraphError(f"it takes {count or 'at least 2'} tensors, but got {len(inputs)}.")
        shapes = layer.output_shapes(*inputs)
        layer.weights(*inputs)
    except GraphError as error:
        raise GraphError(f"{layer.type}: {error}") from None
    return [tuple(map(int, shape)) for shape in shapes]
