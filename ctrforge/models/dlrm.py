from collections.abc import Sequence
from typing import Literal

from ctrforge.graph import (
    Inputs,
    Tensor,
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


def dlrm(
    x: Inputs,
    dim: int = 16,
    bottom: Sequence[int] = (512, 256, 64),
    top: Sequence[int] = (512, 256),
    dropout: float = 0.0,
    combine: Literal["dot", "concat"] = "dot",
    widths: dict[str, int] | Literal["auto"] | None = None,
) -> Tensor:
    """DLRM (Naumov et al., 2019): dot products between all fields, or the fields themselves, then an MLP.

    A last layer of `dim` is added to `bottom`, and one of 1 to `top`. Dropout applies to `top`. `widths`
    gives columns other widths than `dim`, with "auto" NVTabular's. For dot products, those are projected.
    """
    slots, given = len(x.sparse), widths or {}
    if given == "auto":
        given = {name: usual_width(size) for name, size in x.sparse.cardinalities.items()}
    vectors = sized_embeddings(x.sparse, given, dim) if given else embedding(x.sparse, dim)
    if given and combine == "dot":
        own = (flatten(embedding(x.select(n).sparse, given.get(n, dim))) for n in x.sparse.cardinalities)
        vectors = reshape(concat(*(v if v.shape == (dim,) else linear(v, dim) for v in own)), slots, dim)
    first = x.dense if x.dense.empty else mlp(x.dense, [*bottom, dim], activate_last=True)
    if combine == "concat" or slots + (not first.empty) < 2:
        features = concat(first, flatten(vectors))
    elif first.empty:
        # The first column stands in for the dense vector.
        first, others = split(flatten(vectors), [dim, (slots - 1) * dim])
        features = interaction(first, reshape(others, slots - 1, dim))
    else:
        features = interaction(first, vectors)
    return mlp(features, [*top, 1], dropout=dropout)
