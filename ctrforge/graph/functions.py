"""The layers of the model DSL, as functions of symbolic tensors."""

import itertools
import math
from collections.abc import Sequence

from ctrforge.errors import GraphError
from ctrforge.graph.initializers import Initializer, hugectr_initializer_name
from ctrforge.graph.layers import crossing, dense, elementwise, embedded_only, routing
from ctrforge.graph.layers.base import check_axis, check_size, checked_shapes
from ctrforge.graph.tensor import Tensor, apply, as_tensor, broadcast, positive_axis, with_shape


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


def softmax(x: Tensor, axis: int = -1, *, mask: Tensor | None = None) -> Tensor:
    """Computes the softmax over an axis. The result has the shape of `x`.

    Arguments:
        x: the input.
        axis: the axis whose results add up to 1, by default the last.
        mask: 1 for the values that take part and 0 for the others, broadcast to the shape of `x`. Where no
            value takes part, the results mean nothing.
    """
    inputs = [as_tensor(x, "Softmax")] if mask is None else broadcast("Softmax", x, mask)
    if inputs[0].shape != x.shape:
        raise GraphError(
            f"Softmax: the mask {mask!r} would enlarge its input {x!r}.",
            "Give the mask the input's axes, as in mask[:, :, None].",
        )
    layer = elementwise.Softmax(None if mask is None else 1.0)  # with a mask, HugeCTR's JSON needs the factor
    (result,) = apply(layer, *(transpose(tensor, axis, -1) for tensor in inputs))
    return transpose(result, axis, -1)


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
    """Regroups each example's values as `[-1, *sizes]`, such as `[-1, width]` or `[-1, slots, width]`.

    If the sizes hold only a part of an example's values, each example becomes several rows: `[batch, 26, 10]`
    with a width of 10 becomes `[26 * batch, 10]`.

    Arguments:
        x: the input.
        sizes: the size of each axis after the first.
    """
    if not sizes:
        raise GraphError("Reshape: it takes a width, or slots and a width, but got 0 sizes.")
    if as_tensor(x, "Reshape").empty:
        return Tensor((0, *sizes))
    if len(sizes) > 2:
        return apply(embedded_only.Unflatten(sizes), x)[0]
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


def transpose(x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    """Swaps two axes, by default the last two: `[batch, m, n]` to `[batch, n, m]`.

    Arguments:
        x: the input.
        first: an axis, which can't be the batch axis, 0.
        second: the other axis.
    """
    low, high = sorted(positive_axis(axis, as_tensor(x, "Transpose")) for axis in (first, second))
    layer = embedded_only.Transpose((low, high))
    (shape,) = checked_shapes(layer, [x.spec.shape])
    keeps_order = sum(size > 1 for size in shape[low : high + 1]) < 2
    return with_shape(x, shape[1:]) if keeps_order else apply(layer, x)[0]


def split(x: Tensor, widths: Sequence[int], axis: int = -1) -> list[Tensor]:
    """Cuts an axis into consecutive parts, and returns a tensor for each, such as `[..., width]`.

    Arguments:
        x: the input.
        widths: the parts' sizes, which must add up to the size of the axis.
        axis: the axis to cut, by default the last. It can't be the batch axis, 0.
    """
    if isinstance(widths, int):
        raise GraphError("Slice: it takes a list of widths, such as [10, 1].")
    for width in widths:
        check_size("Slice: a width", width)
    axis = positive_axis(axis, as_tensor(x, "Slice"))
    check_axis(axis, x.spec.shape)
    if sum(widths) != x.spec.shape[axis]:
        raise GraphError(
            f"Slice: the widths {list(widths)} add up to {sum(widths)}, "
            f"but the input's width is {x.spec.shape[axis]}."
        )
    ranges = tuple(itertools.pairwise([0, *itertools.accumulate(widths)]))
    if axis < len(x.shape):
        return [x[(*[slice(None)] * axis, slice(*bounds))] for bounds in ranges]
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
    axis = positive_axis(axis, present[0])
    check_axis(axis, present[0].spec.shape)
    return apply(routing.Concat(axis), *present)[0]


def stack(*tensors: Tensor) -> Tensor:
    """Joins tensors of one shape along a new second axis: `[batch, n]` to `[batch, count, n]`."""
    shapes = dict.fromkeys(repr(as_tensor(tensor, "stack")) for tensor in tensors)
    if len(shapes) != 1:
        raise GraphError(f"stack: it takes tensors of one shape, but got {' and '.join(shapes) or 'none'}.")
    return with_shape(concat(*tensors, axis=1), (len(tensors), *tensors[0].shape))


def reduce_sum(x: Tensor, axis: int = -1) -> Tensor:
    """Sums over an axis, which stays with a size of 1: `[batch, n]` to `[batch, 1]`.

    Arguments:
        x: the input.
        axis: the axis to sum over, by default the last. It can't be the batch axis, 0.
    """
    return apply(elementwise.ReduceSum(positive_axis(axis, as_tensor(x, "ReduceSum"))), x)[0]


def reduce_mean(x: Tensor, axis: int = -1) -> Tensor:
    """Averages over an axis, which stays with a size of 1: `[batch, n]` to `[batch, 1]`.

    Arguments:
        x: the input.
        axis: the axis to average over, by default the last. It can't be the batch axis, 0.
    """
    return apply(elementwise.ReduceMean(positive_axis(axis, as_tensor(x, "ReduceMean"))), x)[0]


def repeat(x: Tensor, times: int, axis: int = -1) -> Tensor:
    """Repeats each entry of an axis, like `numpy.repeat`: `[batch, n]` to `[batch, n * times]`.

    Arguments:
        x: the input.
        times: the number of copies of each entry.
        axis: the axis that grows, by default the last. It can't be the batch axis, 0.
    """
    axis = positive_axis(axis, as_tensor(x, "Scale"))
    if len(x.shape) == axis == 1:
        return apply(routing.Scale(axis=0, factor=times), x)[0]
    shape = list(x.spec.shape)
    check_axis(axis, x.spec.shape)
    (rows,) = apply(routing.Scale(axis=1, factor=times), with_shape(x, (math.prod(shape[axis + 1 :]),)))
    shape[axis] *= times
    return with_shape(rows, tuple(shape[1:]))
