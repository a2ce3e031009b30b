"""The DSL's functions for sequences of vectors: masks, transposition and attention."""

from ctrforge.graph.functions import linear
from ctrforge.graph.layers.attention import MultiHeadAttention, SequenceMask
from ctrforge.graph.layers.base import checked_shapes
from ctrforge.graph.tensor import Tensor, apply, as_tensor, with_shape


def sequence_mask(length: Tensor, size: int) -> Tensor:
    """Marks the positions of a sequence that hold an item with 1, and the others with 0: `[batch, size]`.

    Arguments:
        length: each row's number of items, `[batch, 1]`, as `lengths` gives it.
        size: the number of positions.
    """
    return with_shape(apply(SequenceMask(1, size), length, length)[0], (size,))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    heads: int = 1,
    length: Tensor | None = None,
    query_length: Tensor | None = None,
) -> Tensor:
    """Computes scaled dot-product attention, without projections. The result has the shape of `query`.

    Arguments:
        query: the queries, `[batch, m, width]`.
        key: the keys, `[batch, n, width]`.
        value: the values, in the shape of `key`.
        heads: the number of equal parts of the width, each of which attends on its own.
        length: each row's number of keys, `[batch, 1]`. The later keys are padding, and are ignored.
        query_length: each row's number of queries. The results of later queries mean nothing.
    """
    whole = MultiHeadAttention(heads, is_whole=True)
    checked_shapes(whole, [as_tensor(x, whole.type).spec.shape for x in (query, key, value)])
    queries, keys = query.shape[0], key.shape[0]
    masks = []
    if length is not None:
        if query_length is None:
            # A row without keys has nothing to attend to, so its only query may count as padding.
            query_length = length if queries == 1 else length * 0 + queries
        masks = apply(SequenceMask(queries, keys), query_length, length)
    return apply(whole, query, key, value, *masks)[0]


def self_attention(x: Tensor, *, heads: int = 1, length: Tensor | None = None) -> Tensor:
    """Lets each vector of a sequence attend to all, through learned projections. The shape stays.

    Arguments:
        x: the sequence, `[batch, n, width]`.
        heads: the number of equal parts of the width, each of which attends on its own.
        length: each row's number of vectors, `[batch, 1]`. The later ones are ignored, and their results mean
            nothing.
    """
    width = as_tensor(x, "MultiHeadAttention").shape[-1]
    query, key, value = (linear(x, width) for _ in range(3))
    return attention(query, key, value, heads=heads, length=length, query_length=length)
