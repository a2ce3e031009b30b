from collections.abc import Sequence

from ctrforge.graph import Inputs, Tensor, concat, embedding, flatten, mlp, reduce_sum


def wdl(
    x: Inputs,
    dim: int = 16,
    hidden: Sequence[int] = (1024, 1024),
    dropout: float = 0.5,
    wide: Sequence[str] = (),
) -> Tensor:
    """Wide & Deep (Cheng et al., 2016): a weight for each key, added to an MLP.

    The columns named in `wide`, such as feature crosses, feed only the wide part. Without any, all feed both.
    """
    wide_columns = x.select(*wide).sparse if wide else x.sparse
    deep_columns = x.select(*(name for name in x.sparse.cardinalities if name not in wide)).sparse
    weights = flatten(embedding(wide_columns, 1))
    deep = mlp(concat(flatten(embedding(deep_columns, dim)), x.dense), [*hidden, 1], dropout=dropout)
    return deep if weights.empty else deep + reduce_sum(weights)
