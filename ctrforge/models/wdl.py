"""The Wide & Deep model."""

from collections.abc import Sequence

from ctrforge.graph import Inputs, Tensor, concat, embedding, flatten, linear, mlp, reduce_sum
from ctrforge.models.heads import Logits, for_each_label


def wdl(
    x: Inputs,
    dim: int = 16,
    hidden: Sequence[int] = (1024, 1024),
    dropout: float = 0.5,
    wide: Sequence[str] = (),
) -> Logits:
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
    weights_by_label = [flatten(embedding(wide_columns, 1)) for _ in x.labels]
    features = concat(flatten(embedding(deep_columns, dim)), x.dense)
    shared = mlp(features, hidden, dropout=dropout, activate_last=True)

    def head() -> Tensor:
        deep, weights = linear(shared, 1), weights_by_label.pop(0)
        return deep if weights.empty else deep + reduce_sum(weights)

    return for_each_label(x, head)
