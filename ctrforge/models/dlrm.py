"""The Deep Learning Recommendation Model, DLRM."""

from collections.abc import Sequence
from typing import Literal

from ctrforge.graph import (
    Inputs,
    concat,
    embedding,
    flatten,
    interaction,
    linear,
    mlp,
    reshape,
    sized_embeddings,
    split,
)
from ctrforge.graph.sizing import usual_width
from ctrforge.models.heads import Logits, for_each_label


def dlrm(
    x: Inputs,
    dim: int = 16,
    bottom: Sequence[int] = (512, 256, 64),
    top: Sequence[int] = (512, 256),
    dropout: float = 0.0,
    combine: Literal["dot", "concat"] = "dot",
    widths: dict[str, int] | Literal["auto"] | None = None,
) -> Logits:
    """DLRM (Naumov et al., 2019): an MLP over the dot products of all pairs of fields.

    The fields are the embeddings, and a bottom MLP's output for the continuous columns. Returns the logit,
    `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each field's vector.
        bottom: the hidden widths of the bottom MLP. A last layer of width `dim` is added.
        top: the hidden widths of the top MLP. A last layer of width 1 is added.
        dropout: the dropout rate after each hidden layer of the top MLP.
        combine: "dot" gives the top MLP the dot products, and "concat" gives it the fields themselves.
        widths: embedding widths other than `dim`, by column name, or "auto" for NVTabular's widths. For dot
            products, a linear layer projects them to `dim`.
    """
    slots = len(x.sparse)
    column_widths = widths or {}
    if column_widths == "auto":
        column_widths = {name: usual_width(size) for name, size in x.sparse.cardinalities.items()}
    vectors = sized_embeddings(x.sparse, column_widths, dim) if column_widths else embedding(x.sparse, dim)
    if column_widths and combine == "dot":
        # Dot products need vectors of one width, so the other widths are projected to `dim`.
        projected = []
        for name in x.sparse.cardinalities:
            vector = flatten(embedding(x.select(name).sparse, column_widths.get(name, dim)))
            projected.append(vector if vector.shape == (dim,) else linear(vector, dim))
        vectors = reshape(concat(*projected), slots, dim)
    first = x.dense if x.dense.empty else mlp(x.dense, [*bottom, dim], activate_last=True)
    field_count = slots if first.empty else slots + 1
    if combine == "concat" or field_count < 2:
        features = concat(first, flatten(vectors))
    elif first.empty:
        # The first column stands in for the dense vector.
        first, others = split(flatten(vectors), [dim, (slots - 1) * dim])
        features = interaction(first, reshape(others, slots - 1, dim))
    else:
        features = interaction(first, vectors)
    shared = mlp(features, top, dropout=dropout, activate_last=True)
    return for_each_label(x, lambda: linear(shared, 1))
