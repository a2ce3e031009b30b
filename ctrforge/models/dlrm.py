from collections.abc import Sequence

from ctrforge.graph import Inputs, Tensor, embedding, flatten, interaction, mlp, reshape, split


def dlrm(
    x: Inputs,
    dim: int = 16,
    bottom: Sequence[int] = (512, 256, 64),
    top: Sequence[int] = (512, 256),
    dropout: float = 0.0,
) -> Tensor:
    """DLRM (Naumov et al., 2019): dot products between all fields, then an MLP.

    A last layer of `dim` is added to `bottom`, and one of 1 to `top`. Dropout applies to `top`.
    """
    vectors, slots = embedding(x.sparse, dim), len(x.sparse)
    if not x.dense.empty:
        first = mlp(x.dense, [*bottom, dim], activate_last=True)
        features = interaction(first, vectors) if slots else first
    elif slots > 1:
        # The first column stands in for the dense vector.
        first, others = split(flatten(vectors), [dim, (slots - 1) * dim])
        features = interaction(first, reshape(others, slots - 1, dim))
    else:
        features = flatten(vectors)
    return mlp(features, [*top, 1], dropout=dropout)
