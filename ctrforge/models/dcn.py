from collections.abc import Sequence

from ctrforge.graph import Inputs, Tensor, concat, cross, embedding, flatten, linear, mlp


def dcn(
    x: Inputs, dim: int = 16, depth: int = 6, hidden: Sequence[int] = (1024, 1024), dropout: float = 0.5
) -> Tensor:
    """Deep & Cross Network (Wang et al., 2017): `depth` cross layers beside an MLP."""
    return dcnv2(x, dim, depth, 0, hidden, dropout)


def dcnv2(
    x: Inputs,
    dim: int = 16,
    depth: int = 3,
    rank: int = 512,
    hidden: Sequence[int] = (1024, 1024),
    dropout: float = 0.5,
) -> Tensor:
    """DCN V2 (Wang et al., 2021): each cross layer has a matrix of that `rank` in place of a vector."""
    features = concat(flatten(embedding(x.sparse, dim)), x.dense)
    crossed = cross(features, depth, rank=rank)
    deep = mlp(features, hidden, dropout=dropout, activate_last=True)
    return linear(concat(deep, crossed), 1)
