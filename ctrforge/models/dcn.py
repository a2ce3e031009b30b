"""The Deep & Cross Networks, DCN and DCN V2."""

from collections.abc import Sequence

from ctrforge.graph import Inputs, concat, cross, embedding, flatten, linear, mlp
from ctrforge.models.heads import Logits, for_each_label


def dcn(
    x: Inputs,
    dim: int = 16,
    depth: int = 6,
    hidden: Sequence[int] = (1024, 1024),
    dropout: float = 0.5,
    batch_norm: bool = False,
) -> Logits:
    """Deep & Cross Network (Wang et al., 2017): cross layers beside an MLP.

    Both parts read the embeddings and the continuous columns, and a linear layer joins their outputs. Returns
    the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each column's embedding.
        depth: the number of cross layers.
        hidden: the widths of the MLP's hidden layers.
        dropout: the dropout rate after each hidden layer.
        batch_norm: whether batch normalisation comes before each hidden layer's ReLU.
    """
    return dcnv2(x, dim, depth, 0, hidden, dropout, batch_norm)


def dcnv2(
    x: Inputs,
    dim: int = 16,
    depth: int = 3,
    rank: int = 512,
    hidden: Sequence[int] = (1024, 1024),
    dropout: float = 0.5,
    batch_norm: bool = False,
) -> Logits:
    """DCN V2 (Wang et al., 2021): `dcn` with a low-rank matrix in place of each cross layer's vector.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each column's embedding.
        depth: the number of cross layers.
        rank: the rank of each cross layer's matrix. A rank of 0 gives the original DCN.
        hidden: the widths of the MLP's hidden layers.
        dropout: the dropout rate after each hidden layer.
        batch_norm: whether batch normalisation comes before each hidden layer's ReLU.
    """
    features = concat(flatten(embedding(x.sparse, dim)), x.dense)
    crossed = cross(features, depth, rank=rank)
    deep = mlp(features, hidden, dropout=dropout, activate_last=True, batch_norm=batch_norm)
    joined = concat(deep, crossed)
    return for_each_label(x, lambda: linear(joined, 1))
