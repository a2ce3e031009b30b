"""The models for several labels: MMoE and ESMM."""

import math
from collections.abc import Mapping, Sequence

from ctrforge import graph
from ctrforge.errors import GraphError, listing
from ctrforge.graph import (
    Inputs,
    Objective,
    Tensor,
    concat,
    embedding,
    entire_space_loss,
    flatten,
    joint_logit,
    linear,
    mlp,
    output,
    sigmoid,
    softmax,
    stack,
)
from ctrforge.models.heads import Logits, embeddings_of_one_table, for_each_label

# A label with a handful of positives would otherwise drown the others in its noise.
_MAX_BALANCING_WEIGHT = 10.0


def mmoe(
    x: Inputs,
    dim: int = 16,
    tower_dim: int = 16,
    experts: int = 4,
    hidden: Sequence[int] = (128, 64),
    tower: Sequence[int] = (32,),
    dropout: float = 0.2,
    embedding_dropout: float = 0.3,
    balance: bool = True,
) -> Logits:
    """Multi-gate Mixture-of-Experts (Ma et al., 2018): each label's tower reads its own mix of shared MLPs.

    A softmax gate for each label weighs the experts, row by row. Returns each label's logit, `[batch, 1]`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each column's shared embedding.
        tower_dim: the width of the further embeddings that only one label's tower reads. The paper has none.
        experts: the number of experts.
        hidden: the widths of each expert's layers.
        tower: the widths of the hidden layers of each label's tower.
        dropout: the dropout rate after each hidden layer.
        embedding_dropout: the dropout rate of the shared embeddings.
        balance: whether the loss of a rare binary label gets a weight above 1, so that it is learned before
            the common labels overfit.
    """
    if experts < 2 or not hidden:
        raise GraphError(
            f"mmoe: it needs at least 2 experts with a layer each, not {experts} with hidden {list(hidden)}.",
            "For one shared MLP, use the model mlp.",
        )
    shared, *own = embeddings_of_one_table(x, [dim, *([tower_dim] * len(x.labels) if tower_dim else [])])
    features = concat(graph.dropout(shared, embedding_dropout), x.dense)
    outputs = stack(*(mlp(features, hidden, dropout=dropout, activate_last=True) for _ in range(experts)))

    def head() -> Tensor:
        mixture = softmax(linear(features, experts)) @ outputs
        return mlp(concat(mixture, own.pop(0)) if own else mixture, [*tower, 1], dropout=dropout)

    return for_each_label(x, head, _balancing_weights(x.positive_rates) if balance else {})


def _balancing_weights(rates: Mapping[str, float]) -> dict[str, float]:
    """The weights that give all binary labels the same loss under a model that predicts their mean rates.

    That loss is the label's entropy. The label with the largest keeps the weight 1.
    """
    entropies = {
        label: -p * math.log(p) - (1 - p) * math.log1p(-p) for label, p in rates.items() if 0 < p < 1
    }
    largest = max(entropies.values(), default=1)
    return {label: round(min(largest / own, _MAX_BALANCING_WEIGHT), 1) for label, own in entropies.items()}


def esmm(
    x: Inputs,
    dim: int = 16,
    hidden: Sequence[int] = (256, 128),
    dropout: float = 0.2,
    click: str | None = None,
    conversion: str | None = None,
) -> list[Objective | dict[str, Tensor]]:
    """Entire Space Multi-task Model (Ma et al., 2018): P(conversion) is P(click) * P(conversion | click).

    Each factor has a tower over shared embeddings, and both learn from all rows. Any other label gets a tower
    of its own. The conversion's score is P(conversion | click) if the data lacks that label on unclicked
    rows, and otherwise the product. The two are the named outputs `conversion_given_click` and
    `click_and_conversion`.

    Arguments:
        x: the data's feature columns.
        dim: the width of each column's embedding.
        hidden: the widths of each tower's hidden layers.
        dropout: the dropout rate after each hidden layer.
        click: the name of the click label. By default, the label after which the conversion is known, or
            else the first binary label.
        conversion: the name of the conversion label. By default, the binary label that is known only after
            another, or else the next binary label.
    """
    click, conversion = _click_and_conversion(x, click, conversion)
    features = concat(flatten(embedding(x.sparse, dim)), x.dense)
    towers = {label: mlp(features, [*hidden, 1], dropout=dropout) for label in x.labels}
    clicked, converted = towers[click], towers[conversion]
    output(sigmoid(clicked) * output(sigmoid(converted), "conversion_given_click"), "click_and_conversion")
    if conversion not in x.known_after:
        return [{**towers, conversion: joint_logit(clicked, converted)}]
    others = {label: tower for label, tower in towers.items() if label not in (click, conversion)}
    return [entire_space_loss(clicked, converted, click, conversion), others]


def _click_and_conversion(x: Inputs, click: str | None, conversion: str | None) -> tuple[str, str]:
    """Chooses the two labels of ESMM, where the user has not."""
    binary = [label for label in x.labels if label not in x.regression_labels]
    for name, label in (("click", click), ("conversion", conversion)):
        if label is not None and label not in binary:
            raise GraphError(f"esmm: {name} is {label!r}, but the binary labels are {listing(binary)}.")
    if len(binary) < 2 or (click and click == conversion):
        raise GraphError(
            "esmm: it needs two different binary labels, a click and a conversion.",
            "Preprocess with both, as in --label click conversion.",
        )
    pairs = [(first, second) for second, first in x.known_after.items() if second in binary]
    pairs += [(first, second) for first in binary for second in binary if first != second]
    return next(pair for pair in pairs if click in (None, pair[0]) and conversion in (None, pair[1]))
