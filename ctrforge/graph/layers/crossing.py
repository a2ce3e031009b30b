"""The feature-crossing layers, which multiply fields with each other."""

import math
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import GraphError
from ctrforge.graph.initializers import Constant, TruncatedNormal
from ctrforge.graph.layers.base import (
    Layer,
    Shape,
    Weight,
    block_size_objection,
    check_rank,
    check_size,
    shape_text,
)


@dataclass(frozen=True)
class FmOrder2(Layer):
    """A factorization machine's second-order term, over fields that are each `out_dim` wide."""

    stem = "fmorder2_"

    out_dim: int

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the vector width", self.out_dim)
        check_rank(inputs[0], 2)
        if inputs[0][1] % self.out_dim:
            raise GraphError(
                f"its input's width {inputs[0][1]} is not a multiple of the vector width {self.out_dim}. "
                "Give every field the same width."
            )
        return [(inputs[0][0], self.out_dim)]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return block_size_objection(self.out_dim)


@dataclass(frozen=True)
class Interaction(Layer):
    """DLRM's dot interaction: the dense vector, the dot products of all pairs of vectors, and one zero."""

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

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        slots = inputs[1][1]
        return f"the products of {slots} slots exceed CUDA's shared memory; 156 fit" if slots > 156 else None


@dataclass(frozen=True)
class MultiCross(Layer):
    """The cross layers of DCN, or with a `projection_dim` the low-rank cross layers of DCN V2."""

    stem = "multicross"
    json_block = "mc_param"

    num_layers: int
    projection_dim: int = 0
    weight_init_type: str = "Default"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the count of layers", self.num_layers)
        if self.projection_dim:
            check_size("the rank", self.projection_dim)
        check_rank(inputs[0], 2)
        return [inputs[0]]

    def weights(self, *inputs: Shape) -> list[Weight]:
        width = inputs[0][1]
        rank = self.projection_dim
        normal = TruncatedNormal(math.sqrt(2 / (width + (rank or width))), cut=10)
        initial = Constant(0.0) if self.weight_init_type == "Zero" else normal
        shapes: list[tuple[int, ...]] = [(width, rank), (rank, width)] if rank else [(width,)]
        return [
            *(Weight(shape, initial) for shape in shapes),
            Weight((width,), Constant(0.0), is_regularized=False),
        ] * self.num_layers

    def to_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_arguments().items() if value}
