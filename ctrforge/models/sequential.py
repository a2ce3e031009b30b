"""The models that read a user's history: DIN and BST."""

from collections.abc import Callable, Sequence

from ctrforge import graph
from ctrforge.errors import GraphError
from ctrforge.graph import (
    Inputs,
    Table,
    Tensor,
    concat,
    embedding,
    flatten,
    layer_norm,
    lengths,
    linear,
    mlp,
    reduce_sum,
    reshape,
    self_attention,
    sequence_mask,
    transpose,
    weight_multiply,
)
from ctrforge.models.heads import Logits, for_each_label


def din(
    x: Inputs,
    dim: int = 16,
    attention_hidden: Sequence[int] = (32,),
    hidden: Sequence[int] = (128, 64),
    dropout: float = 0.0,
) -> Logits:
    """Deep Interest Network (Zhou et al., 2018): an MLP weighs each past item by how it relates to the item.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns, with at least one sequence.
        dim: the width of each column's embedding.
        attention_hidden: the widths of the hidden layers of the MLP that weighs the past items.
        hidden: the widths of the final MLP's hidden layers.
        dropout: the dropout rate after each hidden layer of the final MLP.
    """

    def interest(columns: Inputs, table: Table) -> Tensor:
        ((history, item_name),) = columns.sequences.items()
        item = embedding(columns.select(item_name).sparse, table)
        past = embedding(columns.select(history).sparse, table, combiner=None)
        size = past.shape[0]
        is_item = reshape(sequence_mask(lengths(columns.select(history).sparse), size), size, 1)
        # A product repeats the item, because HugeCTR's Scale would lose most of its gradient.
        items = is_item @ item
        weights = mlp(concat(items, past, items * past), [*attention_hidden, 1])
        # Padding has vectors of zeros, so its weights have no effect.
        pooled = transpose(weights) @ past
        return concat(pooled, pooled * item)

    shared = mlp(_features("din", x, dim, interest), hidden, dropout=dropout, activate_last=True)
    return for_each_label(x, lambda: linear(shared, 1))


def bst(
    x: Inputs,
    dim: int = 32,
    heads: int = 2,
    blocks: int = 1,
    hidden: Sequence[int] = (128, 64),
    dropout: float = 0.0,
) -> Logits:
    """Behavior Sequence Transformer (Chen et al., 2019): a transformer reads the item and the past items.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns, with at least one sequence.
        dim: the width of each column's embedding, which must be a multiple of `heads`.
        heads: the number of attention heads.
        blocks: the number of transformer blocks.
        hidden: the widths of the final MLP's hidden layers.
        dropout: the dropout rate in the blocks, and after each hidden layer of the final MLP.
    """

    def interest(columns: Inputs, table: Table) -> Tensor:
        vectors = embedding(columns.sparse, table, combiner=None)
        size = vectors.shape[0]
        length = reduce_sum(lengths(columns.sparse))
        is_item = sequence_mask(length, size)
        vectors += reshape(weight_multiply(is_item, dim), size, dim)  # a learned vector for each position
        for _ in range(blocks):
            attended = self_attention(vectors, heads=heads, length=length)
            vectors = layer_norm(vectors + graph.dropout(attended, dropout))
            vectors = layer_norm(vectors + graph.dropout(mlp(vectors, [2 * dim, dim]), dropout))
        # The product leaves out the padding, and gives each position a learned weight.
        pooled = reshape(weight_multiply(is_item, 1), 1, size) @ vectors
        return concat(vectors[:, :1], pooled, pooled * vectors[:, :1])

    shared = mlp(_features("bst", x, dim, interest), hidden, dropout=dropout, activate_last=True)
    return for_each_label(x, lambda: linear(shared, 1))


def _features(model: str, x: Inputs, dim: int, interest: Callable[[Inputs, Table], Tensor]) -> Tensor:
    """Returns the plain columns, and the summary that `interest` makes of each item and its history."""
    if not x.sequences:
        raise GraphError(f"{model}: the data has no sequence.", "Preprocess with --sequence HISTORY:ITEM.")
    table = Table(dim)
    plain = embedding(x.drop(*x.sequences).sparse, table)
    summaries = [interest(x.select(item, history), table) for history, item in x.sequences.items()]
    return concat(flatten(plain), x.dense, *map(flatten, summaries))
