"""The Wide & Deep model."""

from collections.abc import Sequence

from ctrforge.graph import Inputs, Tensor, concat, embedding, flatten, mlp, reduce_sum


def wdl(
    x: Inputs,
    dim: int = 16,
    hidden: Sequence[int] = (1024, 1024),
    dropout: float = 0.5,
    wide: Sequence[str] = (),
) -> Tensor:
    """Wide & Deep (Cheng et al., 2016): a linear model over the categorical ids, added to an MLP.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each column's embedding in the deep part.
        hidden: the widths of the MLP's hidden layers.
        dropout: the dropout rate after each hidden layer.
        wide: the names of the columns that feed the wide part, such as feature crosses. The other columns
            feed the deep part. By default, all categorical columns feed both.
    """
    wide_columns = x.select(*wide).sparse if wide else x.sparse
    deep_columns = x.select(*(name for name in x.sparse.cardinalities if name not in wide)).sparse
    weights = flatten(embedding(wide_columns, 1))
    deep = mlp(concat(flatten(embedding(deep_columns, dim)), x.dense), [*hidden, 1], dropout=dropout)
    return deep if weights.empty else deep + reduce_sum(weights)
