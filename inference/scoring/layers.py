"""Each dense layer's arithmetic for scoring, in numpy and numba. Tensors have the graph's shapes."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ctrforge.engines.embedded.cpu.kernels.gemm import gemm
from ctrforge.graph.layers import attention, crossing, dense, elementwise, embedded_only, losses
from ctrforge.graph.layers.base import Layer, Shape
from inference.scoring import kernels
from inference.scoring.attention import attend, matrix_product, sequence_mask
from inference.scoring.normalization import layer_norm, masked_softmax, softmax

# Takes whether the rows share a context, and then the layer's inputs.
Forward = Callable[..., np.ndarray]
_CACHE_LINE = 64


def _aligned(values: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, so that no load of a vector touches two."""
    space = np.empty(values.size + _CACHE_LINE, np.float32)
    start = -space.ctypes.data % _CACHE_LINE // 4
    copy = space[start : start + values.size].reshape(values.shape)
    copy[...] = values
    return copy


def _affine(w: np.ndarray, bias: np.ndarray | None = None, relu: bool = False) -> Forward:
    inner, width = w.shape
    w = _aligned(w)
    address = gemm.compiled.address
    bias = np.zeros(width, np.float32) if bias is None else bias

    def forward(has_context: bool, x: np.ndarray) -> np.ndarray:
        rows = x if x.ndim == 2 else x.reshape(-1, inner)
        out = np.empty((len(rows), width), np.float32)
        kernels.affine(address, rows, w, bias, relu, has_context, out)
        return out if x.ndim == 2 else out.reshape(*x.shape[:-1], width)

    return forward


def _by_kernel(kernel: Callable[..., None], width: int, *weights: np.ndarray) -> Forward:
    def forward(_: bool, x: np.ndarray) -> np.ndarray:
        out = np.empty((len(x), width), np.float32)
        kernel(x, *weights, out)
        return out

    return forward


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _interaction(count: int) -> Forward:
    row, column = np.tril_indices(count, -1)
    pairs = row * count + column

    def forward(_: bool, first: np.ndarray, others: np.ndarray) -> np.ndarray:
        vectors = np.concatenate([first[:, None], others], axis=1)
        products = (vectors @ vectors.transpose(0, 2, 1).copy()).reshape(len(first), -1).take(pairs, axis=1)
        return np.concatenate([first, products, np.zeros((len(first), 1), np.float32)], axis=1)

    return forward


def _cross_layers(layer: crossing.MultiCross, weights: Sequence[np.ndarray]) -> Forward:
    steps: list[tuple[Forward, np.ndarray | np.float32]]
    if layer.projection_dim:
        parts = zip(weights[::3], weights[1::3], weights[2::3], strict=True)
        steps = [(_chained([_affine(u), _affine(v, bias)]), np.float32(0)) for u, v, bias in parts]
    else:
        steps = [(_affine(w[:, None]), bias) for w, bias in zip(weights[::2], weights[1::2], strict=True)]

    def forward(has_context: bool, first: np.ndarray) -> np.ndarray:
        x = first
        for factor, bias in steps:
            x = first * factor(has_context, x) + bias + x
        return x

    return forward


def _chained(parts: Sequence[Forward]) -> Forward:
    def forward(has_context: bool, x: np.ndarray) -> np.ndarray:
        for part in parts:
            x = part(has_context, x)
        return x

    return forward


def forward_of(layer: Layer, shapes: Sequence[Shape], weights: Sequence[np.ndarray], relu: bool) -> Forward:
    """The function that computes a layer. A loss layer takes only its logits, and gives its scores.

    For BatchNorm, `weights` end with the running mean and variance. `relu` adds ReLU to an InnerProduct.
    """
    match layer:
        case dense.InnerProduct():
            return _affine(weights[0], weights[1], relu)
        case dense.MLP():
            parts = zip(weights[::2], weights[1::2], layer.biases, layer.activations, strict=True)
            return _chained(
                [_affine(w, b if has_bias else None, act == "Relu") for w, b, has_bias, act in parts]
            )
        case dense.WeightMultiply():
            return _by_kernel(kernels.weight_multiply, weights[0].size, weights[0])
        case dense.LayerNorm():
            return lambda _, x: layer_norm(x, weights[0], weights[1], layer.eps)
        case dense.BatchNorm():
            scale, shift, mean, variance = weights
            spread = np.sqrt(variance + np.float32(layer.eps))
            return lambda _, x: (x - mean) / spread * scale + shift
        case crossing.FmOrder2():
            return _by_kernel(kernels.fm_order2, layer.out_dim)
        case crossing.Interaction():
            return _interaction(shapes[1][1] + 1)
        case crossing.MultiCross():
            return _cross_layers(layer, weights)
        case elementwise.ReLU():
            return lambda _, x: np.maximum(x, 0)
        case elementwise.Sigmoid() | losses.BinaryCrossEntropyLoss() | losses.MultiCrossEntropyLoss():
            return lambda _, x: _sigmoid(x)
        case elementwise.Softmax() if len(shapes) == 2:
            return lambda _, x, mask: masked_softmax(x, mask, layer.factor)
        case elementwise.Softmax():
            return lambda _, x: softmax(x)
        case elementwise.ELU():
            return lambda _, x: np.where(x > 0, x, np.float32(layer.elu_alpha) * np.expm1(x))
        case elementwise.ReduceSum():
            return lambda _, x: np.add.reduce(x, layer.axis, keepdims=True)
        case elementwise.ReduceMean():
            return lambda _, x: x.mean(layer.axis, keepdims=True)
        case elementwise.Add():
            return lambda _, *inputs: functools.reduce(np.add, inputs)
        case elementwise.Sub():
            return lambda _, x, y: x - y
        case elementwise.ElementwiseMultiply():
            return lambda _, *inputs: functools.reduce(np.multiply, inputs)
        case attention.SequenceMask():
            return lambda _, *lengths: sequence_mask(layer, *lengths)
        case attention.MatrixMultiply():
            return lambda _, left, right: matrix_product(left, right)
        case attention.MultiHeadAttention():
            return lambda _, *inputs: attend(layer, *inputs)
        case embedded_only.EmbeddedOnly():
            return _embedded_only(layer, weights)
        case losses.CrossEntropyLoss():
            return lambda _, x: softmax(x)[:, 1:]
        case losses.SquaredErrorLoss():
            spread, centre = np.float32(layer.spread), np.float32(layer.centre)
            return lambda _, x: np.expm1(x * spread + centre) if layer.log else x * spread + centre
    raise NotImplementedError(f"{layer.type} can't be scored")


def _embedded_only(layer: Layer, weights: Sequence[np.ndarray]) -> Forward:
    """The function that computes a layer which HugeCTR lacks."""
    match layer:
        case embedded_only.ScaleShift():
            return lambda _, x: x * np.float32(layer.scale) + np.float32(layer.shift)
        case embedded_only.Power():
            return lambda _, x: x ** float(layer.exponent)
        case embedded_only.Tanh():
            return lambda _, x: np.tanh(x)
        case embedded_only.GELU():
            return lambda _, x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        case embedded_only.Softplus():
            return lambda _, x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
        case embedded_only.Exp():
            return lambda _, x: np.exp(x)
        case embedded_only.Log():
            return lambda _, x: np.log(x)
        case embedded_only.Maximum():
            return lambda _, x, y: np.maximum(x, y)
        case embedded_only.ReduceMax():
            return lambda _, x: x.max(layer.axis, keepdims=True)
        case embedded_only.Parameter():
            return lambda _, x: weights[0][None].repeat(len(x), axis=0)
    raise NotImplementedError(f"{layer.type} can't be scored")
