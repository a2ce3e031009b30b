"""The losses of the model DSL. A model that returns a bare tensor gets the default loss for its data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctrforge.errors import GraphError
from ctrforge.graph.arithmetic import softplus
from ctrforge.graph.functions import concat
from ctrforge.graph.layers import losses
from ctrforge.graph.layers.base import checked_shapes
from ctrforge.graph.probabilities import refuse_probabilities
from ctrforge.graph.tensor import Tensor, as_tensor, is_number


@dataclass(frozen=True)
class Objective:
    """A loss on a model's output, as `binary_cross_entropy` and the other loss functions return it.

    A model function returns one, or a list or a sum with one for each label. A number times a loss weighs
    the loss and its gradient. The attributes are internal to the graph builder, and may change.
    """

    layer: losses.Loss
    logits: Tensor
    labels: tuple[str, ...]  # empty for all of the data's labels

    def __mul__(self, weight: float) -> "Objective":
        if not is_number(weight) or not 0 <= weight < math.inf:
            raise GraphError(f"{self.layer.type}: its weight must be a number of at least 0, not {weight!r}.")
        weights = [weight * own for own in self.layer.label_weights]
        return replace(self, layer=self.layer.with_label_weights(weights))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Objective":
        if not is_number(divisor) or not divisor > 0:
            raise GraphError(f"{self.layer.type}: its divisor must be a number above 0, not {divisor!r}.")
        return self * (1 / divisor)

    def __add__(self, other: "Objective | Sequence[Objective]") -> "LossSum":
        return LossSum([self]) + other

    __radd__ = __add__


class LossSum(tuple[Objective, ...]):
    """The result of adding losses, which a model function can return like a list of them."""

    def __add__(self, other: Any) -> "LossSum":
        if is_number(other) and other == 0:  # sum() starts from 0
            return self
        terms = other if isinstance(other, list | tuple) else [other]
        if not all(isinstance(term, Objective) for term in terms):
            raise GraphError(f"only another loss can be added to a loss, not {other!r}.")
        return LossSum([*self, *terms])

    __radd__ = __add__

    def __mul__(self, weight: Any) -> "LossSum":
        return LossSum(term * weight for term in self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "LossSum":
        return LossSum(term / divisor for term in self)


class Heads(dict[str, Tensor]):
    """A built-in model's outputs by label, with the `weights` of their losses where those are not 1."""

    def __init__(self, outputs: Mapping[str, Tensor], weights: Mapping[str, float]) -> None:
        super().__init__(outputs)
        self.weights = weights


def _objective(
    loss_type: type[losses.Loss], logits: Tensor, labels: Sequence[str], l1: float, l2: float, **fields: Any
) -> Objective:
    """Creates a loss layer with its regulariser, and checks the shape of the logits."""
    if l1 and l2:
        raise GraphError(f"{loss_type.__name__}: HugeCTR has either regulariser, not both.", "Give l1 or l2.")
    if isinstance(logits, Mapping) and len(labels) == 1:  # a built-in model's result on several labels
        logits = logits.get(labels[0], logits)
    layer = loss_type("L2" if l2 else "L1", l2 or l1, **fields)
    label_width = len(fields.get("target_weight_vec", [1]))
    checked_shapes(layer, [as_tensor(logits, loss_type.__name__).spec.shape, (1, label_width)])
    if loss_type is losses.CrossEntropyLoss:  # only the difference of its logits counts
        refuse_probabilities(logits, layer.type, limit=1)
    elif loss_type is not losses.SquaredErrorLoss:
        refuse_probabilities(logits, layer.type)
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


def joint_logit(first: Tensor, second: Tensor) -> Tensor:
    """Returns the logit of `sigmoid(first) * sigmoid(second)`, for a loss on a product of probabilities.

    The result and its gradient stay accurate where the product itself would round to 0 or 1.

    Arguments:
        first: the logit of one event, such as a click.
        second: the logit of another event given the first, such as a conversion after a click.
    """
    for logit in (first, second):
        refuse_probabilities(as_tensor(logit, "joint_logit"), "joint_logit")
    return second - softplus(softplus(second) - first)


def entire_space_loss(
    click_logit: Tensor, conversion_logit: Tensor, click: str, conversion: str
) -> Objective:
    """Returns ESMM's loss, for a conversion label that is missing on unclicked rows.

    It is the sum of the click's binary cross-entropy and that of the product of both probabilities, for which
    an unclicked row has no conversion. The conversion's score is its probability given a click.

    Arguments:
        click_logit: the logit of a click, `[batch, 1]`.
        conversion_logit: the logit of a conversion given a click, `[batch, 1]`.
        click: the name of the click's label column.
        conversion: the name of the conversion's label column.
    """
    logits = concat(click_logit, conversion_logit)
    return _objective(losses.EntireSpaceLoss, logits, [click, conversion], 0, 0, target_weight_vec=(1.0, 1.0))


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
