"""The DSL's losses. A model function that returns a bare tensor gets the usual one for its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import GraphError
from ctrforge.graph.layers import losses
from ctrforge.graph.layers.base import checked_shapes
from ctrforge.graph.tensor import Tensor, as_tensor


@dataclass(frozen=True)
class Objective:
    """A loss that awaits its label columns. Without names it takes the data's only label, or all of them."""

    _layer: losses.Loss
    _logits: Tensor
    _labels: tuple[str, ...]


def _objective(
    kind: type[losses.Loss], logits: Tensor, labels: Sequence[str], l1: float, l2: float, **details: Any
) -> Objective:
    if l1 and l2:
        raise GraphError(f"{kind.__name__}: HugeCTR has either regulariser, not both. Give l1 or l2.")
    layer = kind("L2" if l2 else "L1", l2 or l1, **details)
    label_width = len(details.get("target_weight_vec", [1]))
    checked_shapes(layer, [as_tensor(logits, kind.__name__)._shape, (1, label_width)])
    return Objective(layer, logits, tuple(labels))


def binary_cross_entropy(
    logit: Tensor, label: str | None = None, *, l1: float = 0, l2: float = 0
) -> Objective:
    """`l1` or `l2` regularises the dense weights, divided by one GPU's batch size as in HugeCTR."""
    return _objective(losses.BinaryCrossEntropyLoss, logit, [label] if label else [], l1, l2)


def cross_entropy(logits: Tensor, label: str | None = None, *, l1: float = 0, l2: float = 0) -> Objective:
    """A softmax over two logits, of which the second is the click's."""
    return _objective(losses.CrossEntropyLoss, logits, [label] if label else [], l1, l2)


def multi_cross_entropy(
    logits: Tensor,
    labels: Sequence[str] = (),
    *,
    weights: Sequence[float] = (),
    l1: float = 0,
    l2: float = 0,
) -> Objective:
    """One logit for each label. The loss is the mean of their binary losses, each times its weight."""
    count = len(labels) or as_tensor(logits, "MultiCrossEntropyLoss").shape[-1]
    if weights and len(weights) != count:
        raise GraphError(f"MultiCrossEntropyLoss: it has {len(weights)} weights for {count} labels.")
    shares = tuple(map(float, weights)) or (1.0,) * count
    return _objective(losses.MultiCrossEntropyLoss, logits, labels, l1, l2, target_weight_vec=shares)


def squared_error(value: Tensor, label: str | None = None, *, l1: float = 0, l2: float = 0) -> Objective:
    """For a label that is a quantity. The trainer standardises it, and scores come back in its own units."""
    return _objective(losses.SquaredErrorLoss, value, [label] if label else [], l1, l2)
