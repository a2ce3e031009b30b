"""The DSL's functions of single values, and its free parameters."""

from ctrforge.graph.functions import reduce_sum, relu, sigmoid
from ctrforge.graph.layers import embedded_only
from ctrforge.graph.tensor import Tensor, apply, as_tensor, broadcast, is_number, positive_axis, with_shape
from ctrforge.graph.tracing import current_trace


class AnyColumn:
    """What a parameter's input stands for: any one value of each example, which tells their number."""


def tanh(x: Tensor) -> Tensor:
    """Computes the hyperbolic tangent of each value. The result has the shape of `x`."""
    return apply(embedded_only.Tanh(), x)[0]


def gelu(x: Tensor) -> Tensor:
    """Computes the Gaussian error linear unit of each value, in its tanh approximation. The shape stays."""
    return apply(embedded_only.GELU(), x)[0]


def silu(x: Tensor) -> Tensor:
    """Computes `x * sigmoid(x)`, also called swish, for each value. The shape stays."""
    return sigmoid(x) * x


def softplus(x: Tensor) -> Tensor:
    """Computes `log(1 + exp(x))` for each value, without overflow. The shape stays."""
    return apply(embedded_only.Softplus(), x)[0]


def leaky_relu(x: Tensor, slope: float | Tensor = 0.01) -> Tensor:
    """Keeps the positive values, and multiplies the others by `slope`. The shape stays.

    Arguments:
        x: the input.
        slope: a number, or a tensor that is broadcast to the shape of `x`.
    """
    positive = relu(x)
    return positive + (x - positive) * slope


def prelu(x: Tensor, slope: float = 0.25) -> Tensor:
    """Computes `leaky_relu` with a learned slope for each position of the last axis. The shape stays.

    Arguments:
        x: the input.
        slope: the value at which each slope starts.
    """
    rows = as_tensor(x, "prelu").spec.shape[0]
    # A parameter has one row for each example, but `reshape` may have given `x` several.
    examples = with_shape(x, (rows, *x.shape)) if rows > 1 else x
    return with_shape(leaky_relu(examples, parameter(x.shape[-1], value=slope)), x.shape)


def exp(x: Tensor) -> Tensor:
    """Computes the exponential function of each value. The shape stays."""
    return apply(embedded_only.Exp(), x)[0]


def log(x: Tensor) -> Tensor:
    """Computes the natural logarithm of each value, which must be positive. The shape stays."""
    return apply(embedded_only.Log(), x)[0]


def stop_gradient(x: Tensor) -> Tensor:
    """Returns the values of `x` as constants, through which no gradient flows back."""
    return apply(embedded_only.StopGradient(), x)[0]


def maximum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Returns the larger of each pair of values. The shapes are broadcast.

    Arguments:
        a: a tensor, or a number.
        b: a tensor, or a number if `a` is a tensor.
    """
    if is_number(a):
        a, b = b, a
    first = as_tensor(a, "Maximum")
    # An infinite value, such as log(0), would make the product NaN without the sigmoid.
    second = sigmoid(stop_gradient(first)) * 0 + b if is_number(b) else b
    return apply(embedded_only.Maximum(), *broadcast("Maximum", first, second))[0]


def minimum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Returns the smaller of each pair of values. The shapes are broadcast.

    Arguments:
        a: a tensor, or a number.
        b: a tensor, or a number if `a` is a tensor.
    """
    return -maximum(-a, -b)


def reduce_max(x: Tensor, axis: int = -1) -> Tensor:
    """Takes the largest value along an axis, which stays with a size of 1: `[batch, n]` to `[batch, 1]`.

    Arguments:
        x: the input.
        axis: the axis to search, by default the last. It can't be the batch axis, 0.
    """
    return apply(embedded_only.ReduceMax(positive_axis(axis, as_tensor(x, "ReduceMax"))), x)[0]


def l2_normalize(x: Tensor, eps: float = 1e-12) -> Tensor:
    """Scales each vector along the last axis to a length of 1. The shape stays.

    Arguments:
        x: the input.
        eps: a positive number that is added to the squared length, so that zeros stay zeros.
    """
    return as_tensor(x, "l2_normalize") * (reduce_sum(x * x) + eps) ** -0.5


def parameter(*shape: int, value: float | None = None) -> Tensor:
    """Makes learned values that are the same for every example, giving `[batch, *shape]`.

    Arguments:
        shape: the size of each axis.
        value: the number at which all values start. By default they start within ±0.05.
    """
    column = Tensor((1, 1))
    current_trace().pending[column] = AnyColumn()
    return apply(embedded_only.Parameter(shape, value), column)[0]
