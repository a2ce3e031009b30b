"""The losses of the model DSL. A model that returns a bare tensor gets the default loss for its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import GraphError
from ctrforge.graph.layers import losses
from ctrforge.graph.layers.base import checked_shapes
from ctrforge.graph.tensor import Tensor, as_tensor


@dataclass(frozen=True)
class Objective:
    """A loss on a model's output, as `binary_cross_entropy` and the other loss functions return it.

    A model function returns one, or a list with one for each label. The attributes are internal to the graph
    builder, and may change.
    """

    layer: losses.Loss
    logits: Tensor
    labels: tuple[str, ...]  # empty for all of the data's labels


def _objective(
    loss_type: type[losses.Loss], logits: Tensor, labels: Sequence[str], l1: float, l2: float, **fields: Any
) -> Objective:
    """Creates a loss layer with its regulariser, and checks the shape of the logits."""
    if l1 and l2:
        raise GraphError(f"{loss_type.__name__}: HugeCTR has either regulariser, not both.", "Give l1 or l2.")
    layer = loss_type("L2" if l2 else "L1", l2 or l1, **fields)
    label_width = len(fields.get("target_weight_vec", [1]))
    checked_shapes(layer, [as_tensor(logits, loss_type.__name__).spec.shape, (1, label_width)])
    return Objective(layer, logits, tuple(labels))


def binary_cross_entropy(
    logit: Tensor, label: str | None = None, *, l1: float = 0, l2: float = 0
) -> Objective:
    """Returns the binary cross-entropy loss of a logit, which is the default for a 0/1 label.

    Arguments:
        logit: the model's output before the sigmoid, `[batch, 1]`.
        label: the label column's name, which may be left out if the data has only one label.
        l1: the weight of an L1 penalty on the dense weights. As in HugeCTR, it is divided by one GPU's batch
            size.
        l2: the weight of an L2 penalty, likewise. Only one of `l1` and `l2` may be given.
    """
    return _objective(losses.BinaryCrossEntropyLoss, logit, [label] if label else [], l1, l2)


def cross_entropy(logits: Tensor, label: str | None = None, *, l1: float = 0, l2: float = 0) -> Objective:
    """Returns the softmax cross-entropy loss over the two classes of a 0/1 label.

    Arguments:
        logits: the model's output, `[batch, 2]`. The second column is the logit of the label 1.
        label: the label column's name, which may be left out if the data has only one label.
        l1: the weight of an L1 penalty on the dense weights. As in HugeCTR, it is divided by one GPU's batch
            size.
        l2: the weight of an L2 penalty, likewise. Only one of `l1` and `l2` may be given.
    """
    return _objective(losses.CrossEntropyLoss, logits, [label] if label else [], l1, l2)


def multi_cross_entropy(
    logits: Tensor,
    labels: Sequence[str] = (),
    *,
    weights: Sequence[float] = (),
    l1: float = 0,
    l2: float = 0,
) -> Objective:
    """Returns the mean of several labels' binary cross-entropy losses, each times its weight.

    Arguments:
        logits: the model's output, `[batch, labels]`, with one logit for each label.
        labels: the label columns' names, in the order of the logits. By default, all of the data's labels.
        weights: a weight for each label. By default, all are 1.
        l1: the weight of an L1 penalty on the dense weights. As in HugeCTR, it is divided by one GPU's batch
            size.
        l2: the weight of an L2 penalty, likewise. Only one of `l1` and `l2` may be given.
    """
    count = len(labels) or as_tensor(logits, "MultiCrossEntropyLoss").shape[-1]
    if weights and len(weights) != count:
        raise GraphError(f"MultiCrossEntropyLoss: it has {len(weights)} weights for {count} labels.")
    label_weights = tuple(map(float, weights)) or (1.0,) * count
    return _objective(losses.MultiCrossEntropyLoss, logits, labels, l1, l2, target_weight_vec=label_weights)


def squared_error(value: Tensor, label: str | None = None, *, l1: float = 0, l2: float = 0) -> Objective:
    """Returns the mean squared error of a prediction, which is the default loss for regression.

    The trainer standardises the label, and scores are converted back to the label's units.

    Arguments:
        value: the model's output, `[batch, 1]`.
        label: the label column's name, which may be left out if the data has only one label.
        l1: the weight of an L1 penalty on the dense weights. As in HugeCTR, it is divided by one GPU's batch
            size.
        l2: the weight of an L2 penalty, likewise. Only one of `l1` and `l2` may be given.
    """
    return _objective(losses.SquaredErrorLoss, value, [label] if label else [], l1, l2)
