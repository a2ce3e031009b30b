"""Converts each dense layer to ONNX operators that compute what the embedded engine does when scoring."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ctrforge.graph.layers import attention, crossing, dense, elementwise, embedded_only, losses, routing
from ctrforge.graph.layers.base import Layer, Shape
from inference.onnx_export.attention import lower_attention, lower_masked_softmax, lower_sequence_mask
from inference.onnx_export.builder import OnnxBuilder


def lower_layer(
    b: OnnxBuilder,
    layer: Layer,
    inputs: Sequence[str],
    shapes: Sequence[Shape],
    weights: Sequence[np.ndarray],
) -> list[str]:
    """Adds the ONNX operators of one layer to the builder `b`, and returns the names of the layer's outputs.

    For BatchNorm, `weights` end with the running mean and variance. A loss layer's output is its scores.
    """
    x, shape = inputs[0], shapes[0]

    def affine(value: str, matrix: np.ndarray, bias: np.ndarray | None = None) -> str:
        product = b.node("MatMul", value, b.floats(matrix))
        return product if bias is None else b.node("Add", product, b.floats(bias))

    def reduce_sum(value: str, axis: int, keep: bool = False) -> str:
        return b.node("ReduceSum", value, b.ints([axis]), keepdims=int(keep))

    def square(value: str) -> str:
        return b.node("Mul", value, value)

    def slice_columns(value: str, start: int, stop: int) -> str:
        return b.node("Slice", value, b.ints([start]), b.ints([stop]), b.ints([-1]))

    match layer:
        case dense.InnerProduct():
            return [affine(x, *weights)]
        case dense.MLP():
            for part, (activation, has_bias) in enumerate(zip(layer.activations, layer.biases, strict=True)):
                x = affine(x, weights[2 * part], weights[2 * part + 1] if has_bias else None)
                x = b.node("Relu", x) if activation == "Relu" else x
            return [x]
        case dense.WeightMultiply():
            products = b.node("Mul", b.reshape(x, -1, shape[1], 1), b.floats(weights[0]))
            return [b.reshape(products, -1, weights[0].size)]
        case dense.LayerNorm():
            return [
                b.node("LayerNormalization", x, *map(b.floats, weights), axis=-1, epsilon=float(layer.eps))
            ]
        case dense.BatchNorm():
            return [b.node("BatchNormalization", x, *map(b.floats, weights), epsilon=float(layer.eps))]
        case crossing.FmOrder2():
            fields = b.reshape(x, -1, shape[1] // layer.out_dim, layer.out_dim)
            doubled = b.node("Sub", square(reduce_sum(fields, 1)), reduce_sum(square(fields), 1))
            return [b.node("Mul", doubled, b.floats(0.5))]
        case crossing.Interaction():
            count = shapes[1][1] + 1
            vectors = b.node("Concat", b.reshape(x, -1, 1, shape[1]), inputs[1], axis=1)
            products = b.node("MatMul", vectors, b.node("Transpose", vectors, perm=[0, 2, 1]))
            row, column = np.tril_indices(count, -1)
            pairs = b.node(
                "Gather", b.reshape(products, -1, count * count), b.ints(row * count + column), axis=1
            )
            return [b.node("Pad", b.node("Concat", x, pairs, axis=1), b.ints([0, 0, 0, 1]))]
        case crossing.MultiCross() if layer.projection_dim:
            for u, v, bias in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
                x = b.node("Add", b.node("Mul", inputs[0], affine(affine(x, u), v, bias)), x)
            return [x]
        case crossing.MultiCross():
            for w, bias in zip(weights[::2], weights[1::2], strict=True):
                crossed = b.node("Mul", inputs[0], affine(x, w[:, None]))
                x = b.node("Add", b.node("Add", crossed, b.floats(bias)), x)
            return [x]
        case elementwise.ReLU():
            return [b.node("Relu", x)]
        case elementwise.Sigmoid() | losses.BinaryCrossEntropyLoss() | losses.MultiCrossEntropyLoss():
            return [b.node("Sigmoid", x)]
        case elementwise.Softmax() if len(inputs) == 2:
            scaled = x if layer.factor is None else b.node("Mul", x, b.floats(layer.factor))
            return [lower_masked_softmax(b, scaled, inputs[1])]
        case elementwise.PReLU_Dice():  # over the rows of the batch, as in HugeCTR's own converter
            centred = b.node("Sub", x, b.node("ReduceMean", x, axes=[0]))
            variance = b.node("Add", b.node("ReduceMean", square(centred), axes=[0]), b.floats(layer.eps))
            share = b.node("Sigmoid", b.node("Div", centred, b.node("Sqrt", variance)))
            return [b.node("Mul", x, _scale_shift(b, share, 1 - layer.elu_alpha, layer.elu_alpha))]
        case elementwise.Softmax():
            return [b.node("Softmax", x, axis=-1)]
        case elementwise.ELU():
            return [b.node("Elu", x, alpha=float(layer.elu_alpha))]
        case elementwise.Dropout():
            return [x]
        case elementwise.ReduceSum():
            return [reduce_sum(x, layer.axis, keep=True)]
        case elementwise.ReduceMean():
            return [b.node("ReduceMean", x, axes=[layer.axis], keepdims=1)]
        case elementwise.Add() | elementwise.Sub():
            return [functools.reduce(functools.partial(b.node, layer.type), inputs)]
        case elementwise.ElementwiseMultiply():
            return [functools.reduce(functools.partial(b.node, "Mul"), inputs)]
        case routing.Reshape() if layer.selected_slots:
            selected = b.node("Gather", x, b.ints(layer.selected_slots), axis=1)
            return [b.reshape(selected, -1, len(layer.selected_slots) * shape[2])]
        case routing.Reshape():
            return [b.reshape(x, -1, *([layer.time_step] if layer.time_step else []), layer.leading_dim)]
        case routing.Slice():
            return [
                x if stop - start == shape[-1] else slice_columns(x, start, stop)
                for start, stop in layer.ranges
            ]
        case routing.Concat():
            return [b.node("Concat", *inputs, axis=layer.axis_for(len(shape)))]
        case routing.Scale() if layer.axis:
            return [b.reshape(b.node("Tile", x, b.ints([1, layer.factor])), -1, shape[1])]
        case routing.Scale():
            return [b.node("Gather", x, b.ints(np.arange(shape[1]).repeat(layer.factor)), axis=1)]
        case routing.FusedReshapeConcatGeneral():
            joined = b.node("Concat", *inputs, axis=2)
            parts = [joined]
            if isinstance(layer, routing.FusedReshapeConcat):
                parts = b.node_outputs("Split", 2, joined, b.ints([shape[1] - 1, 1]), axis=1)
            return [b.reshape(part, -1, sum(each[2] for each in shapes)) for part in parts]
        case attention.SequenceMask():
            return [lower_sequence_mask(b, layer, inputs)]
        case attention.MatrixMultiply():
            return [b.node("MatMul", *inputs)]
        case attention.MultiHeadAttention():
            return lower_attention(b, layer, inputs, shapes)
        case embedded_only.EmbeddedOnly():
            return [_lower_embedded_only(b, layer, inputs, shape, weights)]
        case losses.CrossEntropyLoss():
            return [slice_columns(b.node("Softmax", x, axis=1), 1, 2)]
        case losses.SquaredErrorLoss():
            values = _scale_shift(b, x, layer.spread, layer.centre)
            return [b.node("Sub", b.node("Exp", values), b.floats(1)) if layer.log else values]
    raise NotImplementedError(f"{layer.type} has no ONNX form")


def _scale_shift(b: OnnxBuilder, x: str, scale: float, shift: float) -> str:
    return b.node("Add", b.node("Mul", x, b.floats(scale)), b.floats(shift))


def _lower_embedded_only(
    b: OnnxBuilder, layer: Layer, inputs: Sequence[str], shape: Shape, weights: Sequence[np.ndarray]
) -> str:
    """Adds the operators of a layer that HugeCTR lacks. `shape` is that of its first input."""
    x = inputs[0]
    match layer:
        case embedded_only.ScaleShift():
            return _scale_shift(b, x, layer.scale, layer.shift)
        case embedded_only.Power():
            return b.node("Pow", x, b.floats(layer.exponent))
        case embedded_only.Tanh() | embedded_only.Softplus() | embedded_only.Exp() | embedded_only.Log():
            return b.node(layer.type, x)
        case embedded_only.GELU():
            slope = math.sqrt(2 / math.pi)
            inner = b.node("Mul", x, _scale_shift(b, b.node("Mul", x, x), 0.044715 * slope, slope))
            return b.node("Mul", x, _scale_shift(b, b.node("Tanh", inner), 0.5, 0.5))
        case embedded_only.StopGradient():
            return x
        case embedded_only.Maximum():
            return b.node("Max", *inputs)
        case embedded_only.ReduceMax():
            return b.node("ReduceMax", x, axes=[layer.axis], keepdims=1)
        case embedded_only.Parameter():
            return b.for_each_row(x, weights[0])
        case embedded_only.Broadcast():
            return b.node("Expand", x, b.ints([1, *layer.shape]))
        case embedded_only.Transpose():
            order = list(range(len(shape)))
            first, second = layer.axes
            order[first], order[second] = second, first
            return b.node("Transpose", x, perm=order)
        case embedded_only.Unflatten():
            return b.reshape(x, -1, *layer.shape)
        case embedded_only.Take():
            return b.node("Gather", x, b.ints(layer.indices), axis=len(shape) - 1)
    raise NotImplementedError(f"{layer.type} has no ONNX form")
