"""The loss layers. Each takes logits and a label tensor, and gives one loss for each example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, shape_text


@dataclass(frozen=True)
class Loss(Layer):
    """The base of the loss layers, with an optional L1 or L2 penalty on the dense weights.

    The penalty's weight is `lambda_`, divided by one GPU's batch size. `loss_weight` multiplies the loss and
    its gradient, but not the penalty. A label of NaN is missing, and adds nothing to the loss.
    """

    input_count: ClassVar[int | None] = 2
    json_names: ClassVar[Mapping[str, str]] = {"target_weight_vec": "target_weight"}

    regularizer_type: str = "L1"
    lambda_: float = 0.0
    # HugeCTR has no such argument, so it is stored only if it is not 1.
    loss_weight: float = field(default=1.0, kw_only=True)

    @property
    def label_weights(self) -> tuple[float, ...]:
        """The number by which each label's loss is multiplied, before they are added up."""
        return (self.loss_weight,)

    def with_label_weights(self, weights: Sequence[float]) -> "Loss":
        return replace(self, loss_weight=float(weights[0]))

    def logit_width(self, label_width: int) -> int:
        """Returns how many logits the loss needs for a label tensor of this width."""
        return label_width

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        logit, label = inputs
        if label[1] != 1 and not isinstance(self, MultiCrossEntropyLoss):
            raise GraphError(f"it takes one label, but got {label[1]}. Use MultiCrossEntropyLoss.")
        width = self.logit_width(label[1])
        if logit != (1, width):
            count = "one logit" if width == 1 else f"{width} logits"
            raise GraphError(
                f"a model must end in {count} an example, {shape_text((1, width))}, but this one ends in "
                f"{shape_text(logit)}. Finish with linear(..., {width})."
            )
        if not self.lambda_ >= 0:
            raise GraphError(f"the regulariser's weight must be at least 0, not {self.lambda_!r}.")
        return [(1, 1)]

    def to_arguments(self) -> dict[str, Any]:
        arguments = super().to_arguments()
        if self.loss_weight == 1:
            del arguments["loss_weight"]
        regularizer = {name: arguments.pop(name) for name in ("regularizer_type", "lambda")}
        return {**arguments, "use_regularizer": True, **regularizer} if self.lambda_ else arguments

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Layer:
        if not arguments.get("use_regularizer"):
            arguments = {**arguments, "lambda": 0.0}
        return super().from_arguments(arguments)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_json().items() if key != "use_regularizer"}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Layer:
        regularizer = {
            "use_regularizer": "regularizer" in entry,
            "regularizer_type": entry.get("regularizer", "L1"),
        }
        return cls.from_arguments(
            {**entry, **regularizer, "target_weight_vec": entry.get("target_weight", ())}
        )


@dataclass(frozen=True)
class BinaryCrossEntropyLoss(Loss):
    """The binary cross-entropy of one logit and a 0/1 label."""

    stem = "loss"


@dataclass(frozen=True)
class CrossEntropyLoss(Loss):
    """The softmax cross-entropy of two logits and a 0/1 label. The second logit is that of the label 1."""

    stem = "loss"

    def hugectr_objection(self, *inputs: Shape) -> str:
        return "its metrics and inference take the two class probabilities for two rows"

    def logit_width(self, label_width: int) -> int:
        return 2


@dataclass(frozen=True)
class MultiCrossEntropyLoss(Loss):
    """The weighted mean of several labels' binary cross-entropies. A label below -0.5 adds nothing."""

    stem = "loss"

    target_weight_vec: tuple[float, ...] = ()

    @property
    def label_weights(self) -> tuple[float, ...]:
        return tuple(weight / len(self.target_weight_vec) for weight in self.target_weight_vec)

    def with_label_weights(self, weights: Sequence[float]) -> Loss:
        return replace(self, target_weight_vec=tuple(float(weight * len(weights)) for weight in weights))

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        if len(self.target_weight_vec) != inputs[1][1]:
            raise GraphError(f"it has {len(self.target_weight_vec)} weights for {inputs[1][1]} labels.")
        return super().output_shapes(*inputs)


@dataclass(frozen=True)
class EntireSpaceLoss(MultiCrossEntropyLoss):
    """ESMM's loss, on the logits of a click and of a conversion given a click. HugeCTR has no such layer.

    It is the weighted sum of two binary cross-entropies: of the click, and of the conversion against the
    product of both probabilities. A conversion that is missing on an unclicked row counts as 0. The scores
    are the two logits' sigmoids.
    """

    stem = "loss"

    @property
    def label_weights(self) -> tuple[float, ...]:
        return self.target_weight_vec

    def with_label_weights(self, weights: Sequence[float]) -> Loss:
        return replace(self, target_weight_vec=tuple(map(float, weights)))

    def hugectr_objection(self, *inputs: Shape) -> str:
        return "it has no loss on a product of probabilities"


@dataclass(frozen=True)
class SquaredErrorLoss(Loss):
    """The squared error of a standardised label, for regression. HugeCTR has no such layer.

    The model predicts `(label - centre) / spread`. With `log`, `log(1 + label)` takes the label's place.
    """

    stem = "loss"

    log: bool = False
    centre: float = 0.0
    spread: float = 1.0

    def hugectr_objection(self, *inputs: Shape) -> str:
        return "it has no loss for regression"
