"""The DeepFM model."""

from collections.abc import Sequence

from ctrforge.graph import Inputs, Tensor, concat, linear, mlp, reduce_sum, weight_multiply
from ctrforge.models.fm import factors_and_weights, second_order
from ctrforge.models.heads import Logits, for_each_label


def deepfm(
    x: Inputs,
    dim: int = 10,
    hidden: Sequence[int] = (400, 400, 400),
    dropout: float = 0.5,
    batch_norm: bool = False,
) -> Logits:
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
    factors, *weights = factors_and_weights(x, dim)
    dense_factors = weight_multiply(x.dense, dim)
    weights_by_label = [(own, weight_multiply(x.dense, 1)) for own in weights]

    fields = concat(factors, dense_factors)
    shared = mlp(fields, hidden, dropout=dropout, activate_last=True, batch_norm=batch_norm)

    def head() -> Tensor:
        deep = linear(shared, 1)
        pairs = second_order(x, fields, dim)
        first_order = reduce_sum(concat(*weights_by_label.pop(0)))
        return deep + pairs + first_order

    return for_each_label(x, head)
