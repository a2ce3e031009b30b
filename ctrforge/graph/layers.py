"""HugeCTR's layers as immutable data. Each knows its checks, output shapes, weights and JSON."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from ctrforge.errors import GraphError
from ctrforge.graph.initializers import (
    Distribution,
    Initializer,
    TruncatedNormal,
    distribution,
    initializer_from_json,
    initializers_to_json,
)

# The first entry counts rows per example: (1, 390) is [batch, 390], and (26, 11) is [26 * batch, 11].
Shape = tuple[int, ...]
MAX_EMBEDDING_WIDTH = 1024
LAYER_TYPES: dict[str, type["Layer"]] = {}


def shape_text(shape: Shape) -> str:
    return "[" + ", ".join(["batch" if shape[0] == 1 else f"{shape[0]}*batch", *map(str, shape[1:])]) + "]"


def check_size(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise GraphError(f"{name} must be a whole number of at least 1, not {value!r}.")


def _check_rank(shape: Shape, rank: int) -> None:
    if len(shape) != rank:
        remedy = "flatten it first" if len(shape) > rank else "reshape it first"
        raise GraphError(f"its input must have {rank} axes, but is {shape_text(shape)}; {remedy}.")


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    initial: Distribution

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layer:
    """A subclass is named as in HugeCTR. By default its fields are its JSON keys, and it keeps its shape."""

    # What its output tensors are called in a graph, before their numbers.
    stem: ClassVar[str]
    # How many tensors it takes; None for two or more.
    input_count: ClassVar[int | None] = 1
    # Whether it only moves values about within each example.
    only_routes: ClassVar[bool] = False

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

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Layer":
        return cls(**{field.name: entry[field.name] for field in fields(cls) if field.name in entry})


@dataclass(frozen=True)
class Embedding(Layer):
    """With `slot_sizes`, a slot's rows start within ±sqrt(1 / its size) instead of ±0.05."""

    stem = "sparse_embedding"
    TYPES: ClassVar[dict[str, str]] = {
        "slot": "LocalizedSlotSparseEmbeddingHash",
        "key": "DistributedSlotSparseEmbeddingHash",
    }

    width: int
    combiner: Literal["sum", "mean"] = "sum"
    shard_by: str = "slot"
    slot_sizes: tuple[int, ...] = ()

    @property
    def type(self) -> str:
        return self.TYPES.get(self.shard_by, "Embedding")

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the width", self.width)
        if self.width > MAX_EMBEDDING_WIDTH:
            raise GraphError(f"the width is {self.width}, and HugeCTR allows at most {MAX_EMBEDDING_WIDTH}.")
        if self.combiner not in ("sum", "mean"):
            raise GraphError(f"the combiner must be 'sum' or 'mean', not {self.combiner!r}.")
        return [(*inputs[0], self.width)]

    def initial_limits(self, slot_count: int) -> list[float]:
        if self.slot_sizes and self.shard_by == "slot":
            return [math.sqrt(1 / size) for size in self.slot_sizes]
        return [0.05] * slot_count

    def to_json(self) -> dict[str, Any]:
        sizes = {"slot_size_array": list(self.slot_sizes)} if self.slot_sizes else {}
        details = {"embedding_vec_size": self.width, "combiner": self.combiner, **sizes}
        return {"sparse_embedding_hparam": details}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Embedding":
        details = entry["sparse_embedding_hparam"]
        shard_by = "slot" if entry["type"] == cls.TYPES["slot"] else "key"
        sizes = tuple(details.get("slot_size_array", ()))
        return cls(details["embedding_vec_size"], details["combiner"], shard_by, sizes)


LAYER_TYPES.update(dict.fromkeys(Embedding.TYPES.values(), LAYER_TYPES.pop("Embedding")))


@dataclass(frozen=True)
class InnerProduct(Layer):
    stem = "fc"

    width: int
    weight_init: Initializer = "default"
    bias_init: Initializer = "default"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the width", self.width)
        return [(*inputs[0][:-1], self.width)]

    def weights(self, *inputs: Shape) -> list[Weight]:
        fan_in, fan_out = inputs[0][-1], self.width
        default_bias = TruncatedNormal(math.sqrt(1 / fan_out))
        return [
            Weight((fan_in, fan_out), distribution(self.weight_init, fan_in, fan_out, "xavier_norm")),
            Weight((fan_out,), distribution(self.bias_init, 0, fan_out, default_bias)),
        ]

    def to_json(self) -> dict[str, Any]:
        chosen = initializers_to_json(weight_init=self.weight_init, bias_init=self.bias_init)
        return {"fc_param": {"num_output": self.width, **chosen}}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "InnerProduct":
        details = entry["fc_param"]
        weight_init, bias_init = (initializer_from_json(details.get(k)) for k in ("weight_init", "bias_init"))
        return cls(details["num_output"], weight_init, bias_init)


@dataclass(frozen=True)
class WeightMultiply(Layer):
    stem = "weight_multiply"

    columns: int
    width: int
    weight_init: Initializer = "default"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the width", self.width)
        _check_rank(inputs[0], 2)
        if inputs[0][1] != self.columns:
            raise GraphError(f"it has weights for {self.columns} columns, but its input has {inputs[0][1]}.")
        return [(inputs[0][0], self.columns * self.width)]

    def weights(self, *inputs: Shape) -> list[Weight]:
        initial = distribution(self.weight_init, self.columns, self.columns * self.width, "xavier_uniform")
        return [Weight((self.columns, self.width), initial)]

    def to_json(self) -> dict[str, Any]:
        return {
            "weight_dims": [self.columns, self.width],
            **initializers_to_json(weight_init=self.weight_init),
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "WeightMultiply":
        columns, width = entry["weight_dims"]
        return cls(columns, width, initializer_from_json(entry.get("weight_init")))


@dataclass(frozen=True)
class FmOrder2(Layer):
    stem = "fmorder2_"

    out_dim: int

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the vector width", self.out_dim)
        _check_rank(inputs[0], 2)
        if inputs[0][1] % self.out_dim:
            raise GraphError(
                f"its input's width {inputs[0][1]} is not a multiple of the vector width {self.out_dim}. "
                "Give every field the same width."
            )
        return [(inputs[0][0], self.out_dim)]


@dataclass(frozen=True)
class Interaction(Layer):
    stem = "interaction"
    input_count = 2

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        vector, vectors = inputs
        if len(vector) != 2 or len(vectors) != 3 or vector != (vectors[0], vectors[2]):
            raise GraphError(
                f"it takes [batch, width] and [batch, slots, width] of one width, but got "
                f"{shape_text(vector)} and {shape_text(vectors)}. "
                "End the bottom layers at the embedding's width."
            )
        rows, slots, width = vectors
        return [(rows, width + slots * (slots + 1) // 2 + 1)]


@dataclass(frozen=True)
class ReLU(Layer):
    stem = "relu"


@dataclass(frozen=True)
class Dropout(Layer):
    stem = "dropout"

    rate: float

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        if not isinstance(self.rate, numbers.Real) or not 0 < float(self.rate) < 1:
            raise GraphError(f"the rate must be at least 0 and below 1, not {self.rate!r}.")
        return [inputs[0]]


@dataclass(frozen=True)
class Reshape(Layer):
    stem = "reshape"
    only_routes = True

    leading_dim: int
    time_step: int = 0

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        row = (self.time_step, self.leading_dim) if self.time_step else (self.leading_dim,)
        for size in row:
            check_size("a size", size)
        values = math.prod(inputs[0])
        if values % math.prod(row):
            raise GraphError(
                f"{shape_text(inputs[0])} has {values} values an example, which don't divide into rows of "
                f"{math.prod(row)}. Choose a divisor, or use flatten."
            )
        return [(values // math.prod(row), *row)]


@dataclass(frozen=True)
class Slice(Layer):
    stem = "slice"
    only_routes = True

    ranges: tuple[tuple[int, int], ...]

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        *leading, width = inputs[0]
        for start, stop in self.ranges:
            if not 0 <= start < stop <= width:
                raise GraphError(
                    f"the range {start} to {stop} is empty, or outside the input's width {width}."
                )
        return [(*leading, stop - start) for start, stop in self.ranges]

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Slice":
        return cls(tuple((start, stop) for start, stop in entry["ranges"]))


def _check_axis(axis: int, shape: Shape) -> None:
    if not isinstance(axis, int) or not 1 <= axis < len(shape):
        raise GraphError(f"{shape_text(shape)} has no axis {axis} beside the batch. Use -1 for the last.")


@dataclass(frozen=True)
class Concat(Layer):
    stem = "concat"
    input_count = None
    only_routes = True

    axis: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        first, axis = inputs[0], self.axis
        for other in inputs[1:]:
            if (
                len(other) != len(first)
                or other[:axis] + other[axis + 1 :] != first[:axis] + first[axis + 1 :]
            ):
                raise GraphError(
                    f"{shape_text(first)} and {shape_text(other)} may differ only on axis {axis}. "
                    "Flatten them first."
                )
        _check_axis(axis, first)
        return [(*first[:axis], sum(shape[axis] for shape in inputs), *first[axis + 1 :])]


@dataclass(frozen=True)
class ReduceSum(Layer):
    stem = "reducesum"

    axis: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        _check_axis(self.axis, inputs[0])
        return [(*inputs[0][: self.axis], 1, *inputs[0][self.axis + 1 :])]


@dataclass(frozen=True)
class _Elementwise(Layer):
    input_count: ClassVar[int | None] = None

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        for other in inputs[1:]:
            if other != inputs[0]:
                raise GraphError(
                    f"its inputs must have one shape, but are {shape_text(inputs[0])} and "
                    f"{shape_text(other)}. "
                    "Nothing is broadcast; use linear or reduce_sum to match them."
                )
        return [inputs[0]]


@dataclass(frozen=True)
class Add(_Elementwise):
    stem = "add"


@dataclass(frozen=True)
class Sub(_Elementwise):
    stem = "sub"
    input_count = 2


@dataclass(frozen=True)
class ElementwiseMultiply(_Elementwise):
    stem = "multiply"


@dataclass(frozen=True)
class BinaryCrossEntropyLoss(Layer):
    stem = "loss"
    input_count = 2

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        logit, label = inputs
        if logit != label:
            raise GraphError(
                f"a model must end in one logit an example, {shape_text(label)}, but this one ends in "
                f"{shape_text(logit)}. Finish with linear(..., 1)."
            )
        return [(1, 1)]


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
