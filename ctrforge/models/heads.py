"""Gives a built-in model one output, or head, for each of the data's labels."""

from collections.abc import Callable, Mapping, Sequence

from ctrforge.graph import Inputs, Tensor, embedding, flatten, reshape, split
from ctrforge.graph.objectives import Heads

# One label's logit or predicted quantity as `[batch, 1]`, or for several labels a dict of those by label.
Logits = Tensor | dict[str, Tensor]


def for_each_label(
    x: Inputs, make_head: Callable[[], Tensor], weights: Mapping[str, float] | None = None
) -> Logits:
    """Calls `make_head` once for each label, so that each has the layers of that call to itself.

    `weights` are those of the labels' losses, where they are not 1.
    """
    if len(x.labels) == 1:
        return make_head()
    return Heads({label: make_head() for label in x.labels}, weights or {})


def embeddings_of_one_table(x: Inputs, widths: Sequence[int]) -> list[Tensor]:
    """Embeds the categorical columns at each width, as `[batch, columns * width]`, with only one lookup."""
    rows = reshape(embedding(x.sparse, sum(widths)), sum(widths))
    return list(map(flatten, split(rows, widths)))
