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
    weight_multiply,
)
from ctrforge.models.heads import Logits, embeddings_of_one_table, for_each_label


def logistic(x: Inputs) -> Logits:
    """Logistic regression: a weight for each id and for each continuous column, and a bias.

    `x` is the data's feature columns. Returns the logit, `[batch, 1]`.
    """
    return for_each_label(x, lambda: _first_order(flatten(embedding(x.sparse, 1)), x.dense))


def fm(x: Inputs, dim: int = 10) -> Logits:
    """A factorization machine (Rendle, 2010): `logistic`, plus the dot products of all pairs of fields.

    Each column is a field. A continuous column's vector is a learned one, times the column's value. Returns
    the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each field's vector.
    """
    factors, *weights = factors_and_weights(x, dim)
    fields = concat(factors, weight_multiply(x.dense, dim))
    return for_each_label(x, lambda: _first_order(weights.pop(0), x.dense) + second_order(x, fields, dim))


def factors_and_weights(x: Inputs, dim: int) -> list[Tensor]:
    """Returns the categorical columns' vectors, and then for each label their first-order weights."""
    return embeddings_of_one_table(x, [dim, *[1] * len(x.labels)])


def second_order(x: Inputs, fields: Tensor, dim: int) -> Tensor:
    """Returns the sum of the dot products of all pairs of fields, for one label.

    Several labels share the fields' vectors, so each label weighs the vectors' dimensions in its own way.
    """
    products = fm_order2(fields, dim)
    return reduce_sum(products) if len(x.labels) == 1 else linear(products, 1, bias_init="zero")


def _first_order(weights: Tensor, dense: Tensor) -> Tensor:
    """Returns the sum of the ids' weights, a linear function of the continuous columns, and a bias."""
    if weights.empty:
        return linear(dense, 1, weight_init="zero", bias_init="zero")
    total = reduce_sum(weights)
    # Only a linear layer has a bias, so without continuous columns it reads a column of zeros.
    return total + linear(total - total if dense.empty else dense, 1, weight_init="zero", bias_init="zero")
