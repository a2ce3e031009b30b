"""Converts the layers for sequences to ONNX operators: masks and attention."""

from collections.abc import Sequence

import numpy as np

from ctrforge.graph.layers.attention import MultiHeadAttention, SequenceMask
from ctrforge.graph.layers.base import Shape
from ctrforge.graph.layers.elementwise import Softmax
from inference.onnx_export.builder import OnnxBuilder


def lower_masked_softmax(b: OnnxBuilder, x: str, mask: str) -> str:
    penalty = b.node("Mul", b.node("Sub", b.floats(1), mask), b.floats(Softmax.MASKED))
    masked = b.node("Sub", x, penalty)
    powers = b.node("Exp", b.node("Sub", masked, b.node("ReduceMax", masked, axes=[-1], keepdims=1)))
    total = b.node("ReduceSum", powers, b.ints([-1]), keepdims=1)
    return b.node("Div", powers, b.node("Add", total, b.floats(Softmax.EPSILON)))


def lower_sequence_mask(b: OnnxBuilder, layer: SequenceMask, lengths: Sequence[str]) -> str:
    def is_inside(length: str, *shape: int) -> str:
        counts = b.floats(np.arange(1, max(shape) + 1).reshape(shape))
        return b.node("LessOrEqual", counts, b.reshape(length, -1, 1, 1, 1))

    rows = is_inside(lengths[0], layer.max_sequence_len_from, 1)
    return b.cast(b.node("And", rows, is_inside(lengths[1], 1, layer.max_sequence_len_to)), np.float32)


def lower_attention(
    b: OnnxBuilder, layer: MultiHeadAttention, inputs: Sequence[str], shapes: Sequence[Shape]
) -> list[str]:
    def scores_of(query: str, key: str, head_width: int) -> str:
        products = b.node("MatMul", query, b.node("Transpose", key, perm=[0, 1, 3, 2]))
        return b.node("Mul", products, b.floats(head_width**-0.5))

    def mix(weights: str, value: str) -> str:
        by_query = b.node("Transpose", b.node("MatMul", weights, value), perm=[0, 2, 1, 3])
        return b.reshape(by_query, -1, *layer.output_shapes(*shapes)[0][1:])

    form = layer.form(len(inputs))
    if form in ("scores", "mix"):
        return [scores_of(inputs[0], inputs[1], shapes[0][3]) if form == "scores" else mix(*inputs)]
    heads = layer.num_attention_heads
    head_width = shapes[0][2] // heads
    query, key, value = (
        b.node("Transpose", b.reshape(x, -1, shape[1], heads, head_width), perm=[0, 2, 1, 3])
        for x, shape in zip(inputs[:3], shapes, strict=False)
    )
    scores = scores_of(query, key, head_width)
    if form == "scores and values":
        return [scores, value]
    if len(inputs) == 4:
        return [mix(lower_masked_softmax(b, scores, inputs[3]), value)]
    return [mix(b.node("Softmax", scores, axis=-1), value)]
