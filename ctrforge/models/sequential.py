"""The models that read a user's history: DIN and BST."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ctrforge import graph
from ctrforge.errors import GraphError, listing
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
    repeat,
    reshape,
    self_attention,
    sigmoid,
    transpose,
)
from ctrforge.models.heads import Logits, for_each_label


class _Interest(NamedTuple):
    """What a model makes of an item and its history."""

    features: Tensor
    # The item's vector times a sum of the past items' vectors.
    match: Tensor


def din(
    x: Inputs,
    dim: int = 16,
    attention_hidden: Sequence[int] = (32,),
    hidden: Sequence[int] = (128, 64),
    dropout: float = 0.0,
    vectors: str | None = None,
    freeze_vectors: bool = False,
) -> Logits:
    """Deep Interest Network (Zhou et al., 2018): an MLP weighs each past item by how it relates to the item.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns, with at least one sequence.
        dim: the width of each column's embedding.
        attention_hidden: the widths of the hidden layers of the MLP that weighs the past items.
        hidden: the widths of the final MLP's hidden layers.
        dropout: the dropout rate after each hidden layer of the final MLP.
        vectors: a file of vectors by raw value, from which the items' embeddings start. If the sequences have
            several columns of items, write `FILE:COLUMN`.
        freeze_vectors: whether training leaves the embeddings of those items as they start.
    """

    def interest(columns: Inputs, table: Table) -> _Interest:
        ((history, item_name),) = columns.sequences.items()
        item = embedding(columns.select(item_name).sparse, table)
        past = embedding(columns.select(history).sparse, table, combiner=None)
        items = repeat(item, past.shape[0], axis=1)
        weights = sigmoid(mlp(concat(items, past, items * past), [*attention_hidden, 1]))
        # Padding has vectors of zeros, so its weights have no effect.
        pooled = transpose(weights) @ past
        match = pooled * item
        return _Interest(concat(pooled, match), match)

    tables = _tables("din", x, dim, vectors, freeze_vectors)
    return _logits(x, tables, interest, hidden, dropout)


def bst(
    x: Inputs,
    dim: int = 32,
    heads: int = 2,
    blocks: int = 1,
    hidden: Sequence[int] = (128, 64),
    dropout: float = 0.0,
    vectors: str | None = None,
    freeze_vectors: bool = False,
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
        vectors: a file of vectors by raw value, from which the items' embeddings start. If the sequences have
            several columns of items, write `FILE:COLUMN`.
        freeze_vectors: whether training leaves the embeddings of those items as they start.
    """

    def interest(columns: Inputs, table: Table) -> _Interest:
        items, length = _item_and_history(columns, table)
        size = items.shape[0]
        # HugeCTR has no free parameters, so the bias of a layer without input holds the positions' vectors.
        states = items + reshape(linear(length - length, size * dim), size, dim)
        for _ in range(blocks):
            attended = self_attention(states, heads=heads, length=length)
            states = layer_norm(states + graph.dropout(attended, dropout))
            states = layer_norm(states + graph.dropout(mlp(states, [2 * dim, dim]), dropout))
        # Padding has vectors of zeros, so the product leaves it out.
        item, past = items[:, :1], items[:, 1:]
        pooled = reduce_sum(states[:, 1:] * past, axis=1)
        return _Interest(concat(states[:, :1], pooled, pooled * item), reduce_sum(past, axis=1) * item)

    tables = _tables("bst", x, dim, vectors, freeze_vectors)
    return _logits(x, tables, interest, hidden, dropout)


def _item_and_history(columns: Inputs, table: Table) -> tuple[Tensor, Tensor]:
    """Returns the vectors of the item and then of the past items, and their number without the padding."""
    item, history = (columns.select(name).sparse for name in columns.sparse.cardinalities)
    if not item.slots[0].is_list:
        return embedding(columns.sparse, table, combiner=None), reduce_sum(lengths(columns.sparse))
    # A multi-hot item is pooled, so that it takes one position however many values it has.
    vectors = concat(embedding(item, table), embedding(history, table, combiner=None), axis=1)
    return vectors, lengths(history) + 1


def _logits(
    x: Inputs,
    tables: Mapping[str, Table],
    interest: Callable[[Inputs, Table], _Interest],
    hidden: Sequence[int],
    dropout: float,
) -> Logits:
    """Applies an MLP to the plain columns, and to what `interest` makes of each item and its history."""
    plain = [
        embedding(x.select(*(name for name in tables if tables[name] is table)).sparse, table)
        for table in dict.fromkeys(tables.values())
    ]
    interests = [interest(x.select(item, history), tables[item]) for history, item in x.sequences.items()]
    features = concat(*map(flatten, plain), x.dense, *(flatten(each.features) for each in interests))
    deep = mlp(features, hidden, dropout=dropout, activate_last=True)
    # Without this term, some runs learn that a liked item points away from its history, and stall there.
    similarity = reduce_sum(concat(*(flatten(each.match) for each in interests)))
    return for_each_label(x, lambda: linear(concat(deep, similarity), 1) + similarity)


def _tables(model: str, x: Inputs, dim: int, vectors: str | None, freeze_vectors: bool) -> dict[str, Table]:
    """Returns the table of each categorical column that is not a sequence."""
    if not x.sequences:
        raise GraphError(f"{model}: the data has no sequence.", "Preprocess with --sequence HISTORY:ITEM.")
    if freeze_vectors and not vectors:
        raise GraphError(f"{model}: --freeze_vectors applies with --vectors only. Leave it out.")
    tables = dict.fromkeys(x.drop(*x.sequences).sparse.cardinalities, Table(dim))
    # Items with given vectors have a table of their own, which can be frozen without the other columns.
    return tables | _table_with_vectors(model, x, dim, vectors, not freeze_vectors) if vectors else tables


def _table_with_vectors(model: str, x: Inputs, dim: int, vectors: str, trainable: bool) -> dict[str, Table]:
    """Returns the table that --vectors asks for, by the name of the column of items that it is for."""
    items = list(dict.fromkeys(x.sequences.values()))
    file, item = split_vectors_flag(vectors)
    if item is None and len(items) == 1:
        item = items[0]
    if item is None or item not in items:
        problem = f"no sequence has the ids of {item!r}" if item else "there are several columns of items"
        raise GraphError(
            f"{model}: {problem}.", f"Write --vectors FILE:COLUMN, with one of {listing(items)}."
        )
    return {item: Table(dim, vectors=file, trainable=trainable)}


def split_vectors_flag(text: str) -> tuple[str, str | None]:
    """Divides a value of --vectors into its path and the column after a colon, if it names one."""
    path, _, column = text.rpartition(":")
    is_part_of_path = not path or "/" in column or os.path.exists(text)
    return (text, None) if is_part_of_path else (path, column)
