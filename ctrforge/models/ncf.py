"""The neural collaborative filtering models, NeuMF and GMF, for data of users and items."""

from collections.abc import Sequence

from ctrforge.errors import GraphError
from ctrforge.graph import Inputs, Tensor, concat, embedding, flatten, linear, mlp, split
from ctrforge.models.heads import Logits, for_each_label


def neumf(
    x: Inputs, factors: int = 32, layers: Sequence[int] = (128, 64, 32), dropout: float = 0.0
) -> Logits:
    """NeuMF (He et al., 2017): the product of a user's and an item's factors, beside an MLP.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns, which must be exactly two categorical ones: the user and the item.
        factors: the number of factors that a user and an item each have.
        layers: the width of the MLP's input, and then of its hidden layers. The input's width must be even,
            because the user and the item each give half of it.
        dropout: the dropout rate after each hidden layer.
    """
    if not layers or layers[0] % 2:
        raise GraphError("neumf: `layers` must begin with an even width, which user and item share.")
    half = layers[0] // 2
    # One table holds both of a key's vectors, so that one lookup finds them.
    user_factors, user, item_factors, item = split(_user_and_item(x, factors + half), [factors, half] * 2)
    deep = mlp(concat(user, item), layers[1:], dropout=dropout, activate_last=True)
    joined = concat(user_factors * item_factors, deep)
    return for_each_label(x, lambda: linear(joined, 1))


def gmf(x: Inputs, factors: int = 32) -> Logits:
    """Generalised matrix factorisation: a linear layer on the product of a user's and an item's factors.

    Returns the logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns, which must be exactly two categorical ones: the user and the item.
        factors: the number of factors that a user and an item each have.
    """
    user, item = split(_user_and_item(x, factors), [factors] * 2)
    product = user * item
    return for_each_label(x, lambda: linear(product, 1))


def _user_and_item(x: Inputs, width: int) -> Tensor:
    """Returns the user's and the item's embeddings side by side, as `[batch, 2 * width]`."""
    if len(x.sparse) != 2 or not x.dense.empty:
        raise GraphError(
            f"this model reads a user and an item only, but the data has {len(x.sparse)} categorical and "
            f"{x.dense.shape[0]} continuous columns. Preprocess with --preset ncf, or --drop the others."
        )
    return flatten(embedding(x.sparse, width))
