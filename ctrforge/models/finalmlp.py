"""The FinalMLP model."""

from collections.abc import Sequence

from ctrforge.errors import GraphError
from ctrforge.graph import (
    Inputs,
    Tensor,
    concat,
    embedding,
    flatten,
    linear,
    mlp,
    reduce_sum,
    sigmoid,
    split,
    weight_multiply,
)
from ctrforge.models.heads import Logits, for_each_label


def finalmlp(
    x: Inputs,
    dim: int = 10,
    hidden1: Sequence[int] = (400, 400, 400),
    hidden2: Sequence[int] = (800,),
    heads: int = 4,
    dropout: float = 0.2,
    batch_norm: bool = False,
    context1: Sequence[str] = (),
    context2: Sequence[str] = (),
    gate_hidden: Sequence[int] = (64,),
) -> Logits:
    """FinalMLP (Mao et al., 2023): two MLPs over the same field vectors, joined by a bilinear function.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each field's vector.
        hidden1: the widths of the first MLP's layers.
        hidden2: the widths of the second MLP's layers.
        heads: the number of equal parts into which both MLPs' outputs are cut. Each part of one is
            multiplied only with the same part of the other.
        dropout: the dropout rate after each layer of the two MLPs.
        batch_norm: whether batch normalisation comes before each ReLU of the two MLPs.
        context1: the names of the columns, such as the user's, from which a gate weighs the first MLP's
            input. Without any, that MLP has no gate.
        context2: the same for the second MLP, such as the item's columns.
        gate_hidden: the widths of each gate's hidden layers.
    """
    if not hidden1 or not hidden2 or heads < 1 or hidden1[-1] % heads or hidden2[-1] % heads:
        raise GraphError(
            f"finalmlp: {heads} heads can't share the last layers of hidden1 {list(hidden1)} and hidden2 "
            f"{list(hidden2)} equally.",
            "End both with a width that is a multiple of `heads`.",
        )
    fields = _fields(x, dim)

    def stream(hidden: Sequence[int], context: Sequence[str]) -> Tensor:
        features = fields
        if context:  # the paper doubles the gate, which the next linear layer can do as well
            features *= sigmoid(mlp(_fields(x.select(*context), dim), [*gate_hidden, *fields.shape]))
        return mlp(features, hidden, dropout=dropout, activate_last=True, batch_norm=batch_norm)

    first, second = stream(hidden1, context1), stream(hidden2, context2)

    def head() -> Tensor:
        # The biases give the term that is linear in `second`. Small initial weights keep the many products'
        # sum near zero.
        projected = [
            linear(part, hidden2[-1] // heads, weight_init="uniform", bias_init="uniform")
            for part in split(first, [hidden1[-1] // heads] * heads)
        ]
        return linear(first, 1, bias_init="zero") + reduce_sum(concat(*projected) * second)

    return for_each_label(x, head)


def _fields(x: Inputs, dim: int) -> Tensor:
    """Returns a vector for each column, side by side."""
    return concat(flatten(embedding(x.sparse, dim)), weight_multiply(x.dense, dim))
