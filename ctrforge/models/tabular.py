"""A plain MLP for tabular data."""

from collections.abc import Sequence

from ctrforge import graph
from ctrforge.errors import GraphError
from ctrforge.graph import Inputs, concat, linear, relu, sized_embeddings
from ctrforge.models.heads import Logits, for_each_label


def mlp(
    x: Inputs,
    hidden: Sequence[int] = (512, 256),
    dropout: Sequence[float] | float = 0.01,
    embedding_dropout: float = 0.04,
    batch_norm: bool = True,
    dim: int | None = None,
    widths: dict[str, int] | None = None,
) -> Logits:
    """An MLP over the categorical columns' embeddings and the continuous columns.

    Returns the logit, or for regression the predicted value, as `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        hidden: the widths of the MLP's hidden layers.
        dropout: the dropout rate after the hidden layers: one rate for all, or one for each.
        embedding_dropout: the dropout rate of the embeddings.
        batch_norm: whether batch normalisation is applied to the continuous columns and after each ReLU.
        dim: the embedding width of the columns that `widths` leaves out. By default, each gets NVTabular's
            width for its number of ids.
        widths: embedding widths by column name.
    """
    rates = list(dropout) if isinstance(dropout, Sequence) else [dropout]
    if len(rates) not in (1, len(hidden)):
        raise GraphError(
            f"mlp: {len(rates)} dropout rates for {len(hidden)} layers. Give one, or one for each."
        )
    normalise = graph.batch_norm if batch_norm else lambda values: values
    features = concat(
        graph.dropout(sized_embeddings(x.sparse, widths, dim), embedding_dropout), normalise(x.dense)
    )
    for width, rate in zip(hidden, rates * len(hidden), strict=False):
        features = graph.dropout(normalise(relu(linear(features, width))), rate)
    return for_each_label(x, lambda: linear(features, 1))
