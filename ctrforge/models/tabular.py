from collections.abc import Sequence

from ctrforge import graph
from ctrforge.errors import GraphError
from ctrforge.graph import Inputs, Tensor, concat, linear, relu, sized_embeddings


def mlp(
    x: Inputs,
    hidden: Sequence[int] = (512, 256),
    dropout: Sequence[float] | float = 0.01,
    embedding_dropout: float = 0.04,
    batch_norm: bool = True,
    dim: int | None = None,
    widths: dict[str, int] | None = None,
) -> Tensor:
    """An MLP over each column's embedding and the continuous columns.

    `dropout` is one rate, or one for each hidden layer. `widths` and `dim` are those of `sized_embeddings`.
    """
    rates = list(dropout) if isinstance(dropout, Sequence) else [dropout]
    if len(rates) not in (1, len(hidden)):
        raise GraphError(
            f"mlp: {len(rates)} dropout rates for {len(hidden)} layers. Give one, or one for each."
        )
    normalised = graph.batch_norm if batch_norm else lambda values: values
    features = concat(
        graph.dropout(sized_embeddings(x.sparse, widths, dim), embedding_dropout), normalised(x.dense)
    )
    for width, rate in zip(hidden, rates * len(hidden), strict=False):
        features = graph.dropout(normalised(relu(linear(features, width))), rate)
    return linear(features, 1)
