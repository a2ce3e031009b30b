"""The DSL's layers, as functions of symbolic tensors."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ctrforge.data.schema import Slot
from ctrforge.errors import GraphError
from ctrforge.graph import layers
from ctrforge.graph.initializers import Initializer
from ctrforge.graph.tensor import Call, Tensor, apply, as_tensor


@dataclass(frozen=True)
class Categorical:
    """Categorical columns, ready for `embedding`."""

    _slots: tuple[Slot, ...]

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def cardinalities(self) -> dict[str, int]:
        """Each column's name and count of ids, in order."""
        return {slot.name: slot.size for slot in self._slots}


def embedding(
    columns: Categorical,
    dim: int,
    *,
    combiner: Literal["sum", "mean"] = "sum",
    init: Literal["default", "cardinality"] = "default",
) -> Tensor:
    """A new table, giving `[batch, columns, dim]`. `combiner` pools the keys of a multi-hot column.

    Rows start within ±0.05, or with `init="cardinality"` within ±sqrt(1 / the column's count of ids).
    """
    if not isinstance(columns, Categorical):
        raise GraphError(f"embedding: it takes categorical columns such as x.sparse, but got {columns!r}.")
    if init not in ("default", "cardinality"):
        raise GraphError(f"embedding: init must be 'default' or 'cardinality', not {init!r}.")
    sizes = tuple(slot.size for slot in columns._slots) if init == "cardinality" else ()
    layer = layers.Embedding(dim, combiner, slot_sizes=sizes)
    (shape,) = layers.checked_shapes(layer, [(1, len(columns))])
    return Tensor(shape, Call(layer, (), columns._slots) if columns else None)


def linear(
    x: Tensor, width: int, *, weight_init: Initializer = "default", bias_init: Initializer = "default"
) -> Tensor:
    """`x @ W + b` on the last axis: HugeCTR's InnerProduct."""
    return apply(layers.InnerProduct(width, weight_init, bias_init), x)[0]


def relu(x: Tensor) -> Tensor:
    return apply(layers.ReLU(), x)[0]


def dropout(x: Tensor, rate: float) -> Tensor:
    """In training, zeroes each value with probability `rate` and scales the others up."""
    return x if rate == 0 else apply(layers.Dropout(rate), x)[0]


_dropout = dropout  # `mlp` has an argument of that name


def mlp(x: Tensor, widths: Sequence[int], *, dropout: float = 0.0, activate_last: bool = False) -> Tensor:
    """A linear layer for each width. ReLU and dropout follow each but the last, unless `activate_last`."""
    if isinstance(widths, int):
        raise GraphError(f"mlp: it takes a list of widths, such as [{widths}, 1].")
    for position, width in enumerate(widths, start=1):
        x = linear(x, width)
        if activate_last or position < len(widths):
            x = _dropout(relu(x), dropout)
    return x


def weight_multiply(x: Tensor, dim: int, *, weight_init: Initializer = "default") -> Tensor:
    """Scales a learned vector by each column: `[batch, n]` to `[batch, n * dim]`."""
    return apply(layers.WeightMultiply(as_tensor(x, "WeightMultiply").shape[-1], dim, weight_init), x)[0]


def fm_order2(x: Tensor, dim: int) -> Tensor:
    """Reads each row as vectors of `dim`, and sums the element-wise products of all pairs."""
    return apply(layers.FmOrder2(dim), x)[0]


def interaction(vector: Tensor, vectors: Tensor) -> Tensor:
    """DLRM's interaction: `vector`, then the dot products of all pairs, then one zero column."""
    return apply(layers.Interaction(), vector, vectors)[0]


def reshape(x: Tensor, *sizes: int) -> Tensor:
    """Regroups each example's values as `[-1, width]` or `[-1, slots, width]`."""
    if len(sizes) not in (1, 2):
        raise GraphError(f"Reshape: it takes a width, or slots and a width, but got {len(sizes)} sizes.")
    if as_tensor(x, "Reshape").empty:
        return Tensor((0, *sizes))
    if len(sizes) == 2:
        layers.check_size("Reshape: the count of slots", sizes[0])
    return apply(layers.Reshape(*reversed(sizes)), x)[0]


def flatten(x: Tensor) -> Tensor:
    """All of an example's values in one row."""
    width = math.prod(as_tensor(x, "Reshape")._shape)
    if x._shape == (1, width):
        return x
    return reshape(x, width) if width else Tensor((1, 0))


def split(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Cuts the last axis into consecutive parts."""
    if isinstance(widths, int):
        raise GraphError("Slice: it takes a list of widths, such as [10, 1].")
    for width in widths:
        layers.check_size("Slice: a width", width)
    if sum(widths) != as_tensor(x, "Slice").shape[-1]:
        raise GraphError(
            f"Slice: the widths {list(widths)} add up to {sum(widths)}, "
            f"but the input's width is {x.shape[-1]}."
        )
    return apply(layers.Slice(tuple(itertools.pairwise([0, *itertools.accumulate(widths)]))), x)


def concat(*tensors: Tensor, axis: int = -1) -> Tensor:
    """Joins tensors, passing over empty ones."""
    if not tensors:
        raise GraphError("Concat: it needs at least one tensor.")
    present = [tensor for tensor in tensors if not as_tensor(tensor, "Concat").empty]
    if len(present) < 2:
        return (present or tensors)[0]
    return apply(layers.Concat(_from_start(axis, present[0])), *present)[0]


def reduce_sum(x: Tensor, axis: int = -1) -> Tensor:
    """Sums an axis, which stays with size 1."""
    return apply(layers.ReduceSum(_from_start(axis, as_tensor(x, "ReduceSum"))), x)[0]


def _from_start(axis: int, x: Tensor) -> int:
    return axis + len(x._shape) if axis < 0 else axis
