"""The layers of the model DSL, as functions of symbolic tensors."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ctrforge.data.schema import Slot
from ctrforge.errors import GraphError, suggestion
from ctrforge.graph.initializers import Initializer, hugectr_initializer_name
from ctrforge.graph.layers import crossing, dense, elementwise, routing
from ctrforge.graph.layers.base import check_axis, check_size, checked_shapes
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.sizing import usual_width
from ctrforge.graph.tensor import LayerCall, Tensor, apply, as_tensor


@dataclass(frozen=True)
class Categorical:
    """A selection of categorical columns, as `Inputs.sparse` returns it. Pass it to `embedding`.

    `len()` gives the number of columns. The attribute `slots` is internal to the graph builder, and may
    change.
    """

    slots: tuple[Slot, ...]

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def cardinalities(self) -> dict[str, int]:
        """The number of ids in each column, by the column's name, in order."""
        return {slot.name: slot.size for slot in self.slots}


def embedding(
    columns: Categorical,
    dim: int,
    *,
    combiner: Literal["sum", "mean"] = "sum",
    init: Literal["default", "cardinality"] = "default",
    shard_by: Literal["slot", "key"] = "slot",
) -> Tensor:
    """Looks categorical columns up in a new embedding table, giving `[batch, columns, dim]`.

    Arguments:
        columns: the columns, such as `x.sparse`.
        dim: the width of each vector, at most 1024.
        combiner: how the vectors of a multi-hot column's ids are pooled: "sum" or "mean".
        init: "default" starts the vectors within ±0.05, and "cardinality" within ±sqrt(1 / the column's
            number of ids).
        shard_by: how the table is split over several GPUs: by column ("slot") or by "key". "key" needs the
            default `init`.
    """
    if not isinstance(columns, Categorical):
        raise GraphError(f"embedding: it takes categorical columns such as x.sparse, but got {columns!r}.")
    if init not in ("default", "cardinality"):
        raise GraphError(f"embedding: init must be 'default' or 'cardinality', not {init!r}.")
    if shard_by not in Embedding.TYPES or (shard_by, init) == ("key", "cardinality"):
        raise GraphError(
            f"embedding: shard_by must be 'slot' or, with the default init, 'key'; not {shard_by!r}."
        )
    sizes = tuple(slot.size for slot in columns.slots) if init == "cardinality" else ()
    layer = Embedding(dim, combiner, shard_by, sizes)
    (shape,) = checked_shapes(layer, [(1, len(columns))])
    return Tensor(shape, LayerCall(layer, (), columns.slots) if columns else None)


def sized_embeddings(
    columns: Categorical,
    widths: Mapping[str, int] | None = None,
    dim: int | None = None,
    *,
    combiner: Literal["sum", "mean"] = "sum",
) -> Tensor:
    """Embeds each column at a width of its own, giving `[batch, sum of the widths]`.

    Columns of the same width share a table, and are next to each other in the result.

    Arguments:
        columns: the columns, such as `x.sparse`.
        widths: the widths of some or all columns, by name.
        dim: the width of the columns that `widths` leaves out. By default, each gets NVTabular's width for
            its number of ids.
        combiner: how the vectors of a multi-hot column's ids are pooled: "sum" or "mean".
    """
    if not isinstance(columns, Categorical):
        raise GraphError(
            f"sized_embeddings: it takes categorical columns such as x.sparse, but got {columns!r}."
        )
    widths = widths or {}
    cardinalities = columns.cardinalities
    for name, width in widths.items():
        if name not in cardinalities:
            raise GraphError(
                f"widths: there is no categorical column {name!r}.{suggestion(str(name), cardinalities)}"
            )
        check_size(f"widths: that of {name!r}", width)
    tables: dict[int, list[Slot]] = {}
    for slot in columns.slots:
        default_width = usual_width(slot.size) if dim is None else dim
        tables.setdefault(widths.get(slot.name, default_width), []).append(slot)
    parts = [
        embedding(Categorical(tuple(slots)), width, combiner=combiner) for width, slots in tables.items()
    ]
    return concat(*map(flatten, parts)) if parts else Tensor((1, 0))


def linear(
    x: Tensor, width: int, *, weight_init: Initializer = "default", bias_init: Initializer = "default"
) -> Tensor:
    """Computes `x @ W + b` on the last axis: `[..., n]` to `[..., width]`. HugeCTR calls it InnerProduct.

    Arguments:
        x: the input.
        width: the number of outputs.
        weight_init: the initializer of W: "default", "uniform", "xavier_norm", "xavier_uniform" or "zero".
            The default is "xavier_norm".
        bias_init: the initializer of b, from the same choices. The default is a truncated normal.
    """
    return apply(
        dense.InnerProduct(width, hugectr_initializer_name(weight_init), hugectr_initializer_name(bias_init)),
        x,
    )[0]


def relu(x: Tensor) -> Tensor:
    """Computes `max(x, 0)` for each value. The result has the shape of `x`."""
    return apply(elementwise.ReLU(), x)[0]


def sigmoid(x: Tensor) -> Tensor:
    """Computes `1 / (1 + exp(-x))` for each value. The result has the shape of `x`.

    Don't end a model with it: the losses take logits.
    """
    return apply(elementwise.Sigmoid(), x)[0]


def softmax(x: Tensor) -> Tensor:
    """Computes the softmax over the last axis. The result has the shape of `x`."""
    return apply(elementwise.Softmax(), x)[0]


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """Computes the exponential linear unit of each value. The result has the shape of `x`.

    Arguments:
        x: the input. Its positive values pass unchanged.
        alpha: the scale of the other values, which become `alpha * (exp(x) - 1)`.
    """
    return apply(elementwise.ELU(float(alpha)), x)[0]


def batch_norm(x: Tensor, *, momentum: float = 0.1, eps: float = 1e-5) -> Tensor:
    """Normalises each column over the batch, then applies a learned scale and shift. The shape stays.

    Arguments:
        x: the input, `[batch, n]`.
        momentum: the weight of each batch in the running mean and variance, which evaluation uses.
        eps: a positive number that is added to the variance.
    """
    return apply(dense.BatchNorm(eps, factor=float(momentum)), x)[0]


def layer_norm(x: Tensor, *, eps: float = 1e-5) -> Tensor:
    """Normalises over the last axis, then applies a learned scale and shift. The shape stays.

    Arguments:
        x: the input.
        eps: a positive number that is added to the variance.
    """
    return apply(dense.LayerNorm(eps), x)[0]


def dropout(x: Tensor, rate: float) -> Tensor:
    """In training, zeroes values at random and divides the others by `1 - rate`. The shape stays.

    Arguments:
        x: the input.
        rate: the probability of zeroing a value, at least 0 and below 1. A rate of 0 adds no layer.
    """
    return x if rate == 0 else apply(elementwise.Dropout(rate), x)[0]


_dropout, _batch_norm = dropout, batch_norm  # aliases, because arguments of `mlp` hide the functions


def mlp(
    x: Tensor,
    widths: Sequence[int],
    *,
    dropout: float = 0.0,
    activate_last: bool = False,
    batch_norm: bool = False,
) -> Tensor:
    """Applies linear layers with ReLU between them: `[..., n]` to `[..., widths[-1]]`.

    Arguments:
        x: the input.
        widths: the number of outputs of each linear layer.
        dropout: the rate of the dropout that follows each ReLU.
        activate_last: whether ReLU and dropout also follow the last layer.
        batch_norm: whether batch normalisation comes before each ReLU.
    """
    if isinstance(widths, int):
        raise GraphError(f"mlp: it takes a list of widths, such as [{widths}, 1].")
    for position, width in enumerate(widths, start=1):
        x = linear(x, width)
        if activate_last or position < len(widths):
            x = _dropout(relu(_batch_norm(x) if batch_norm else x), dropout)
    return x


def fused_mlp(x: Tensor, widths: Sequence[int], *, activate_last: bool = False, bias: bool = True) -> Tensor:
    """Applies an MLP as one fused layer, which a GPU runs faster: `[batch, n]` to `[batch, widths[-1]]`.

    It is HugeCTR's MLP layer. Unlike `mlp`, it has no dropout.

    Arguments:
        x: the input.
        widths: the number of outputs of each linear layer.
        activate_last: whether ReLU also follows the last layer.
        bias: whether the layers add a bias.
    """
    activations = (*["Relu"] * (len(widths) - 1), "Relu" if activate_last else "Non")
    return apply(dense.MLP(tuple(widths), activations, (bias,) * len(widths)), x)[0]


def cross(x: Tensor, depth: int, *, rank: int = 0) -> Tensor:
    """Applies the cross layers of a Deep & Cross Network: `[batch, n]` to `[batch, n]`.

    Starting from `y = x`, each layer computes `y = x * (y . w) + b + y`. With a `rank`, each computes DCN
    V2's `y = x * (y @ U @ V + b) + y`.

    Arguments:
        x: the input.
        depth: the number of cross layers.
        rank: the inner width of U and V, or 0 for the original DCN.
    """
    return apply(crossing.MultiCross(depth, rank), x)[0]


def weight_multiply(x: Tensor, dim: int, *, weight_init: Initializer = "default") -> Tensor:
    """Multiplies each column by a learned vector of its own: `[batch, n]` to `[batch, n * dim]`.

    This is how a continuous column is embedded.

    Arguments:
        x: the input.
        dim: the width of each column's vector.
        weight_init: the initializer of the vectors: "default", "uniform", "xavier_norm", "xavier_uniform" or
            "zero". The default is "xavier_uniform".
    """
    columns = as_tensor(x, "WeightMultiply").shape[-1]
    return apply(dense.WeightMultiply((columns, dim), hugectr_initializer_name(weight_init)), x)[0]


def fm_order2(x: Tensor, dim: int) -> Tensor:
    """Computes a factorization machine's second-order term: `[batch, fields * dim]` to `[batch, dim]`.

    The result is the sum, over all pairs of fields, of their elementwise product.

    Arguments:
        x: the fields' vectors, side by side.
        dim: the width of each field's vector.
    """
    return apply(crossing.FmOrder2(dim), x)[0]


def interaction(vector: Tensor, vectors: Tensor) -> Tensor:
    """Computes DLRM's dot interaction, giving `[batch, dim + n * (n + 1) / 2 + 1]`.

    The result holds `vector`, the dot products of all pairs of the n + 1 vectors, and one column of zeros.

    Arguments:
        vector: the bottom MLP's output, `[batch, dim]`.
        vectors: the embeddings, `[batch, n, dim]`.
    """
    return apply(crossing.Interaction(), vector, vectors)[0]


def reshape(x: Tensor, *sizes: int) -> Tensor:
    """Regroups each example's values as `[-1, width]` or `[-1, slots, width]`.

    If the sizes hold only a part of an example's values, each example becomes several rows: `[batch, 26, 10]`
    with a width of 10 becomes `[26 * batch, 10]`.

    Arguments:
        x: the input.
        sizes: the width, or the number of slots and then the width.
    """
    if len(sizes) not in (1, 2):
        raise GraphError(f"Reshape: it takes a width, or slots and a width, but got {len(sizes)} sizes.")
    if as_tensor(x, "Reshape").empty:
        return Tensor((0, *sizes))
    if len(sizes) == 2:
        check_size("Reshape: the count of slots", sizes[0])
    slots = sizes[0] if len(sizes) == 2 else 0
    return apply(routing.Reshape(leading_dim=sizes[-1], time_step=slots), x)[0]


def flatten(x: Tensor) -> Tensor:
    """Puts all of an example's values in one row, such as `[batch, n, dim]` to `[batch, n * dim]`."""
    width = math.prod(as_tensor(x, "Reshape").spec.shape)
    if x.spec.shape == (1, width):
        return x
    return reshape(x, width) if width else Tensor((1, 0))


def split(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Cuts the last axis into consecutive parts, and returns a tensor `[..., width]` for each.

    Arguments:
        x: the input.
        widths: the parts' widths, which must add up to the size of the last axis.
    """
    if isinstance(widths, int):
        raise GraphError("Slice: it takes a list of widths, such as [10, 1].")
    for width in widths:
        check_size("Slice: a width", width)
    if sum(widths) != as_tensor(x, "Slice").shape[-1]:
        raise GraphError(
            f"Slice: the widths {list(widths)} add up to {sum(widths)}, "
            f"but the input's width is {x.shape[-1]}."
        )
    ranges = tuple(itertools.pairwise([0, *itertools.accumulate(widths)]))
    return apply(routing.Slice(ranges), x)


def concat(*tensors: Tensor, axis: int = -1) -> Tensor:
    """Joins tensors along an axis. Empty tensors are left out.

    Arguments:
        tensors: the inputs, whose shapes may differ only on `axis`.
        axis: the axis to join on, by default the last. It can't be the batch axis, 0.
    """
    if not tensors:
        raise GraphError("Concat: it needs at least one tensor.")
    present = [tensor for tensor in tensors if not as_tensor(tensor, "Concat").empty]
    if len(present) < 2:
        return (present or tensors)[0]
    axis = _positive_axis(axis, present[0])
    check_axis(axis, present[0].spec.shape)
    return apply(routing.Concat(axis), *present)[0]


def reduce_sum(x: Tensor, axis: int = -1) -> Tensor:
    """Sums over an axis, which stays with a size of 1: `[batch, n]` to `[batch, 1]`.

    Arguments:
        x: the input.
        axis: the axis to sum over, by default the last. It can't be the batch axis, 0.
    """
    return apply(elementwise.ReduceSum(_positive_axis(axis, as_tensor(x, "ReduceSum"))), x)[0]


def reduce_mean(x: Tensor, axis: int = -1) -> Tensor:
    """Averages over an axis, which stays with a size of 1: `[batch, n]` to `[batch, 1]`.

    Arguments:
        x: the input.
        axis: the axis to average over, by default the last. It can't be the batch axis, 0.
    """
    return apply(elementwise.ReduceMean(_positive_axis(axis, as_tensor(x, "ReduceMean"))), x)[0]


def repeat(x: Tensor, times: int) -> Tensor:
    """Repeats each value along its row, like `numpy.repeat`: `[batch, n]` to `[batch, n * times]`.

    Arguments:
        x: the input.
        times: the number of copies of each value.
    """
    return apply(routing.Scale(axis=0, factor=times), x)[0]


def _positive_axis(axis: int, x: Tensor) -> int:
    """Converts an axis that counts from the end into one that counts from the batch axis, which is 0."""
    return axis + len(x.spec.shape) if axis < 0 else axis
