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


def deepfm(x: Inputs, dim: int = 10, hidden: Sequence[int] = (400, 400, 400), dropout: float = 0.5) -> Tensor:
    """DeepFM (Guo et al., 2017): a factorization machine and an MLP over the same field vectors."""
    # One table holds each key's vector and, in an extra column, its first-order weight.
    rows = reshape(embedding(x.sparse, dim + 1), dim + 1)
    factors, weights = map(flatten, split(rows, [dim, 1]))
    dense_factors, dense_weights = weight_multiply(x.dense, dim), weight_multiply(x.dense, 1)

    fields = concat(factors, dense_factors)
    deep = mlp(fields, [*hidden, 1], dropout=dropout)
    second_order = reduce_sum(fm_order2(fields, dim))
    first_order = reduce_sum(concat(weights, dense_weights))
    return deep + second_order + first_order
