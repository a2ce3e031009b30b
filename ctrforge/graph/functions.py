"""The DSL's layers, as functions of symbolic tensors."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ctrforge.data.schema import Slot
from ctrforge.errors import GraphError, suggestion
from ctrforge.graph.initializers import Initializer, member_name
from ctrforge.graph.layers import crossing, dense, elementwise, routing
from ctrforge.graph.layers.base import check_axis, check_size, checked_shapes
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.sizing import usual_width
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
    shard_by: Literal["slot", "key"] = "slot",
) -> Tensor:
    """A new table, giving `[batch, columns, dim]`. `combiner` pools the keys of a multi-hot column.

    Rows start within ±0.05, or with `init="cardinality"` within ±sqrt(1 / the column's count of ids).
    Over several GPUs, the table is split by column or by key.
    """
    if not isinstance(columns, Categorical):
        raise GraphError(f"embedding: it takes categorical columns such as x.sparse, but got {columns!r}.")
    if init not in ("default", "cardinality"):
        raise GraphError(f"embedding: init must be 'default' or 'cardinality', not {init!r}.")
    if shard_by not in Embedding.TYPES or (shard_by, init) == ("key", "cardinality"):
        raise GraphError(
            f"embedding: shard_by must be 'slot' or, with the default init, 'key'; not {shard_by!r}."
        )
    sizes = tuple(slot.size for slot in columns._slots) if init == "cardinality" else ()
    layer = Embedding(dim, combiner, shard_by, sizes)
    (shape,) = checked_shapes(layer, [(1, len(columns))])
    return Tensor(shape, Call(layer, (), columns._slots) if columns else None)


def sized_embeddings(
    columns: Categorical,
    widths: Mapping[str, int] | None = None,
    dim: int | None = None,
    *,
    combiner: Literal["sum", "mean"] = "sum",
) -> Tensor:
    """Each column's vector, side by side in one row. Columns of one width share a table, and are neighbours.

    A column that `widths` leaves out gets `dim`, or else NVTabular's width for its count of ids.
    """
    if not isinstance(columns, Categorical):
        raise GraphError(
            f"sized_embeddings: it takes categorical columns such as x.sparse, but got {columns!r}."
        )
    widths, known = widths or {}, columns.cardinalities
    for name, width in widths.items():
        if name not in known:
            raise GraphError(
                f"widths: there is no categorical column {name!r}.{suggestion(str(name), known)}"
            )
        check_size(f"widths: that of {name!r}", width)
    tables: dict[int, list[Slot]] = {}
    for slot in columns._slots:
        tables.setdefault(widths.get(slot.name, usual_width(slot.size) if dim is None else dim), []).append(
            slot
        )
    parts = [
        embedding(Categorical(tuple(slots)), width, combiner=combiner) for width, slots in tables.items()
    ]
    return concat(*map(flatten, parts)) if parts else Tensor((1, 0))


def linear(
    x: Tensor, width: int, *, weight_init: Initializer = "default", bias_init: Initializer = "default"
) -> Tensor:
    """`x @ W + b` on the last axis: HugeCTR's InnerProduct."""
    return apply(dense.InnerProduct(width, member_name(weight_init), member_name(bias_init)), x)[0]


def relu(x: Tensor) -> Tensor:
    return apply(elementwise.ReLU(), x)[0]


def sigmoid(x: Tensor) -> Tensor:
    return apply(elementwise.Sigmoid(), x)[0]


def softmax(x: Tensor) -> Tensor:
    """Over the last axis."""
    return apply(elementwise.Softmax(), x)[0]


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return apply(elementwise.ELU(float(alpha)), x)[0]


def batch_norm(x: Tensor, *, momentum: float = 0.1, eps: float = 1e-5) -> Tensor:
    """`momentum` is each batch's share of the running statistics that evaluation uses."""
    return apply(dense.BatchNorm(eps, factor=float(momentum)), x)[0]


def layer_norm(x: Tensor, *, eps: float = 1e-5) -> Tensor:
    """Over the last axis."""
    return apply(dense.LayerNorm(eps), x)[0]


def dropout(x: Tensor, rate: float) -> Tensor:
    """In training, zeroes each value with probability `rate` and scales the others up."""
    return x if rate == 0 else apply(elementwise.Dropout(rate), x)[0]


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


def fused_mlp(x: Tensor, widths: Sequence[int], *, activate_last: bool = False, bias: bool = True) -> Tensor:
    """`mlp` without dropout as one layer, HugeCTR's MLP, which a GPU runs faster."""
    activations = (*["Relu"] * (len(widths) - 1), "Relu" if activate_last else "Non")
    return apply(dense.MLP(tuple(widths), activations, (bias,) * len(widths)), x)[0]


def cross(x: Tensor, depth: int, *, rank: int = 0) -> Tensor:
    """DCN's cross layers. With a `rank` they are DCN V2's."""
    return apply(crossing.MultiCross(depth, rank), x)[0]


def weight_multiply(x: Tensor, dim: int, *, weight_init: Initializer = "default") -> Tensor:
    """Scales a learned vector by each column: `[batch, n]` to `[batch, n * dim]`."""
    return apply(
        dense.WeightMultiply((as_tensor(x, "WeightMultiply").shape[-1], dim), member_name(weight_init)), x
    )[0]


def fm_order2(x: Tensor, dim: int) -> Tensor:
    """Reads each row as vectors of `dim`, and sums the element-wise products of all pairs."""
    return apply(crossing.FmOrder2(dim), x)[0]


def interaction(vector: Tensor, vectors: Tensor) -> Tensor:
    """DLRM's interaction: `vector`, then the dot products of all pairs, then one zero column."""
    return apply(crossing.Interaction(), vector, vectors)[0]


def reshape(x: Tensor, *sizes: int) -> Tensor:
    """Regroups each example's values as `[-1, width]` or `[-1, slots, width]`."""
    if len(sizes) not in (1, 2):
        raise GraphError(f"Reshape: it takes a width, or slots and a width, but got {len(sizes)} sizes.")
    if as_tensor(x, "Reshape").empty:
        return Tensor((0, *sizes))
    if len(sizes) == 2:
        check_size("Reshape: the count of slots", sizes[0])
    return apply(routing.Reshape(sizes[-1], sizes[0] if len(sizes) == 2 else 0), x)[0]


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
        check_size("Slice: a width", width)
    if sum(widths) != as_tensor(x, "Slice").shape[-1]:
        raise GraphError(
            f"Slice: the widths {list(widths)} add up to {sum(widths)}, "
            f"but the input's width is {x.shape[-1]}."
        )
    return apply(routing.Slice(tuple(itertools.pairwise([0, *itertools.accumulate(widths)]))), x)


def concat(*tensors: Tensor, axis: int = -1) -> Tensor:
    """Joins tensors, passing over empty ones."""
    if not tensors:
        raise GraphError("Concat: it needs at least one tensor.")
    present = [tensor for tensor in tensors if not as_tensor(tensor, "Concat").empty]
    if len(present) < 2:
        return (present or tensors)[0]
    axis = _from_start(axis, present[0])
    check_axis(axis, present[0]._shape)
    return apply(routing.Concat(axis), *present)[0]


def reduce_sum(x: Tensor, axis: int = -1) -> Tensor:
    """Sums an axis, which stays with size 1."""
    return apply(elementwise.ReduceSum(_from_start(axis, as_tensor(x, "ReduceSum"))), x)[0]


def reduce_mean(x: Tensor, axis: int = -1) -> Tensor:
    """Averages an axis, which stays with size 1."""
    return apply(elementwise.ReduceMean(_from_start(axis, as_tensor(x, "ReduceMean"))), x)[0]


def repeat(x: Tensor, times: int) -> Tensor:
    """Repeats each value along its row: `[batch, n]` to `[batch, n * times]`."""
    return apply(routing.Scale(0, times), x)[0]


def _from_start(axis: int, x: Tensor) -> int:
    return axis + len(x._shape) if axis < 0 else axis
