"""The DeepFM model."""

from collections.abc import Sequence

from ctrforge.graph import (
    Inputs,
    Tensor,
    concat,
    embedding,
    flatten,
    fm_order2,
    mlp,
    reduce_sum,
    reshape,
    split,
    weight_multiply,
)


def deepfm(
    x: Inputs,
    dim: int = 10,
    hidden: Sequence[int] = (400, 400, 400),
    dropout: float = 0.5,
    batch_norm: bool = False,
) -> Tensor:
    """DeepFM (Guo et al., 2017): a factorization machine and an MLP over the same field vectors.

    Each column is a field. A continuous column's vector is a learned one, times the column's value. Returns
    the logit, `[batch, 1]`, which is the sum of the first-order, second-order and MLP terms.

    Arguments:
        x: the data's feature columns.
        dim: the width of each field's vector.
        hidden: the widths of the MLP's hidden layers.
        dropout: the dropout rate after each hidden layer.
        batch_norm: whether batch normalisation comes before each hidden layer's ReLU.
    """
    # One table holds each key's vector and, in an extra column, its first-order weight.
    rows = reshape(embedding(x.sparse, dim + 1), dim + 1)
    factors, weights = map(flatten, split(rows, [dim, 1]))
    dense_factors = weight_multiply(x.dense, dim)
    dense_weights = weight_multiply(x.dense, 1)

    fields = concat(factors, dense_factors)
    deep = mlp(fields, [*hidden, 1], dropout=dropout, batch_norm=batch_norm)
    second_order = reduce_sum(fm_order2(fields, dim))
    first_order = reduce_sum(concat(weights, dense_weights))
    return deep + second_order + first_order
