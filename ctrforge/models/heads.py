"""Gives a built-in model one output, or head, for each of the data's labels."""

from collections.abc import Callable

from ctrforge.graph import Inputs, Tensor
from ctrforge.graph.objectives import Heads

# One label's logit or predicted quantity as `[batch, 1]`, or for several labels a dict of those by label.
Logits = Tensor | dict[str, Tensor]


def for_each_label(x: Inputs, make_head: Callable[[], Tensor]) -> Logits:
    """Calls `make_head` once for each label, so that each has the layers of that call to itself."""
    if len(x.labels) == 1:
        return make_head()
    return Heads({label: make_head() for label in x.labels})
