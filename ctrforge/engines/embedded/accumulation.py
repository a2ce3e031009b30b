"""What both paths do alike around the dense layers of a step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ctrforge.engines.embedded.forward import Context
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.losses import CrossEntropyLoss, SquaredErrorLoss


class TrainAccuracy:
    """Counts the training labels that were predicted rightly, in tensors or in arrays, as `counts` is.

    On a GPU the two `counts` stay there, so that no step waits.
    """

    def __init__(self, graph: Graph, counts: Any) -> None:
        self._losses = [node.layer for node in graph.losses]
        self._applies = not any(isinstance(loss, SquaredErrorLoss) for loss in self._losses)
        self._right, self._all = counts[:1], counts[1:]

    def add(self, logits: Sequence[Any], labels: Sequence[Any]) -> None:
        for loss, logit, label in zip(self._losses if self._applies else (), logits, labels, strict=False):
            predicted = logit[:, 1:] > logit[:, :1] if isinstance(loss, CrossEntropyLoss) else logit > 0
            self._right += (predicted == label).sum()
            self._all += math.prod(label.shape)

    def take_share(self) -> float | None:
        right, count = int(self._right[0]), int(self._all[0])
        self._right[:] = self._all[:] = 0
        return right / count if count else None


@dataclass(frozen=True)
class GradientAccumulation:
    """A step looks all its rows up at once, and sends them through the dense layers in `count` parts."""

    count: int = 1
    compiles: bool = False
    # Replaces a rank's dense gradient by the mean of all ranks'.
    average: Callable[[torch.Tensor], None] = field(default=lambda gradient: None)

    def rows(self, total: int, number: int) -> slice:
        return slice(total // self.count * number, total // self.count * (number + 1))

    def contexts(self, of_step: Mapping[str, Context], number: int) -> Mapping[str, Context]:
        """A part's dropout masks are those of its rows in the whole batch."""
        if self.count == 1:
            return of_step
        return {
            name: replace(context, mask=replace(context.mask, part=context.mask.part * self.count + number))
            for name, context in of_step.items()
        }
