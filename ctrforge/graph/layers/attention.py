"""HugeCTR's layers for sequences: masks, matrix products and attention."""

from dataclasses import dataclass
from typing import Literal

from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, block_size_objection, check_size, shape_text

# What a MultiHeadAttention layer computes:
# - "whole": the attention's result, from 3-axis Q, K, V and a mask or none, as in HugeCTR 25.03.
# - "scores and values": the scores and V split into heads, from 3-axis Q, K and V, as in 23.08.
# - "scores": the scores, from Q and K that are split into heads, as in 23.08.
# - "mix": the heads' weighted sums side by side, from weights and V that is split into heads, as in 23.08.
AttentionForm = Literal["whole", "scores and values", "scores", "mix"]


def _shapes_text(shapes: tuple[Shape, ...]) -> str:
    return " and ".join(map(shape_text, shapes))


@dataclass(frozen=True)
class SequenceMask(Layer):
    """Gives `[batch, 1, from, to]`: 1 where the row and the column are below two lengths, and otherwise 0."""

    stem = "sequence_mask"
    input_count = 2
    has_gradient = False

    max_sequence_len_from: int = 1
    max_sequence_len_to: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the size", self.max_sequence_len_from)
        check_size("the size", self.max_sequence_len_to)
        if inputs[0] != inputs[1] or inputs[0][1:] != (1,):
            raise GraphError(f"each length must be [batch, 1], but they are {_shapes_text(inputs)}.")
        return [(inputs[0][0], 1, self.max_sequence_len_from, self.max_sequence_len_to)]


@dataclass(frozen=True)
class MatrixMultiply(Layer):
    """The matrix product over the last two axes of two tensors, whose other axes are equal."""

    stem = "matmul"
    input_count = 2

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        left, right = inputs
        if len(left) < 3 or left[:-2] != right[:-2] or left[-1] != right[-2]:
            raise GraphError(
                f"it takes [batch, m, n] and [batch, n, k], but got {_shapes_text(inputs)}.",
                "Transpose or reshape one of them.",
            )
        return [(*left[:-1], right[-1])]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return "it multiplies tensors of at most 4 axes" if len(inputs[0]) > 4 else None


@dataclass(frozen=True)
class MultiHeadAttention(Layer):
    """Scaled dot-product attention without projections, or one of the two halves that 23.08 cuts it into.

    HugeCTR tells its forms apart by the layer's inputs and outputs. `is_whole` stands for having one output.
    """

    stem = "attention"
    input_count = 2
    optional_inputs = 2

    num_attention_heads: int = 1
    transpose_b: bool = False
    is_whole: bool = False

    def form(self, input_count: int) -> AttentionForm:
        if input_count == 2:
            return "scores" if self.transpose_b else "mix"
        return "whole" if self.is_whole else "scores and values"

    def for_outputs(self, count: int) -> "MultiHeadAttention":
        return MultiHeadAttention(self.num_attention_heads, self.transpose_b, count == 1)

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the count of heads", self.num_attention_heads)
        form = self.form(len(inputs))
        if form in ("scores", "mix"):
            return [self._half_shape(*inputs)]
        query, key, value, *mask = inputs
        heads = self.num_attention_heads
        if len(query) != 3 or key != value or key[::2] != query[::2] or len(key) != 3:
            raise GraphError(
                "it takes queries [batch, m, width], and keys and values [batch, n, width], but got "
                f"{_shapes_text(inputs[:3])}."
            )
        rows, queries, width = query
        if width % heads:
            raise GraphError(f"the width {width} is not a multiple of the {heads} heads.", "Change either.")
        masks = [(rows, 1, queries, key[1])] if form == "whole" else []
        if mask not in ([], masks):
            raise GraphError(f"it can't take the mask {shape_text(mask[0])} for {_shapes_text(inputs[:2])}.")
        if form == "whole":
            return [query]
        return [(rows, heads, queries, key[1]), (rows, heads, key[1], width // heads)]

    def _half_shape(self, left: Shape, right: Shape) -> Shape:
        inner = 3 if self.transpose_b else 2
        if not len(left) == len(right) == 4 or left[:2] != right[:2] or left[3] != right[inner]:
            raise GraphError(f"it can't multiply {_shapes_text((left, right))} head by head.")
        rows, heads, queries, _ = left
        return (rows, heads, queries, right[2]) if self.transpose_b else (rows, queries, heads * right[3])

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        if len(inputs) > 2 and inputs[0] != inputs[1]:
            return "in release 23.08, it needs as many queries as keys"
        if len(inputs) > 2:
            return block_size_objection(inputs[0][2])
        return block_size_objection(inputs[1][1] * inputs[1][3]) if not self.transpose_b else None

    def hugectr_caveat(self, *inputs: Shape) -> str | None:
        if self.form(len(inputs)) == "whole" and len(inputs) == 3:
            return "without a mask, a score above 88 overflows in its softmax and gives NaN"
        return None

    def to_arguments(self) -> dict[str, object]:
        return {"num_attention_heads": self.num_attention_heads, "transpose_b": self.transpose_b}
