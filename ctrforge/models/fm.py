"""The models without hidden layers: logistic regression and the factorization machine."""

from ctrforge.graph import (
    Inputs,
    Tensor,
    concat,
    embedding,
    flatten,
    fm_order2,
    linear,
    reduce_sum,
    reshape,
    split,
    weight_multiply,
)


def logistic(x: Inputs) -> Tensor:
    """Logistic regression: a weight for each id and for each continuous column, and a bias.

    `x` is the data's feature columns. Returns the logit, `[batch, 1]`.
    """
    return _first_order(flatten(embedding(x.sparse, 1)), x.dense)


def fm(x: Inputs, dim: int = 10) -> Tensor:
    """A factorization machine (Rendle, 2010): `logistic`, plus the dot products of all pairs of fields.

    Each column is a field. A continuous column's vector is a learned one, times the column's value. Returns
    the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each field's vector.
    """
    # One table holds each key's vector and, in an extra column, its first-order weight.
    rows = reshape(embedding(x.sparse, dim + 1), dim + 1)
    factors, weights = map(flatten, split(rows, [dim, 1]))
    fields = concat(factors, weight_multiply(x.dense, dim))
    return _first_order(weights, x.dense) + reduce_sum(fm_order2(fields, dim))


def _first_order(weights: Tensor, dense: Tensor) -> Tensor:
    """Returns the sum of the ids' weights, a linear function of the continuous columns, and a bias."""
    if weights.empty:
        return linear(dense, 1, weight_init="zero", bias_init="zero")
    total = reduce_sum(weights)
    # Only a linear layer has a bias, so without continuous columns it reads a column of zeros.
    return total + linear(total - total if dense.empty else dense, 1, weight_init="zero", bias_init="zero")
