"""What both paths do alike around the dense layers of a step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ctrforge.engines.embedded.forward import Context, scores
from ctrforge.engines.embedded.state import State
from ctrforge.graph.layers.losses import SquaredErrorLoss


class Hits:
    """Counts the training labels that were predicted rightly, on the device, so that no step waits."""

    def __init__(self, state: State) -> None:
        self._losses = [node.layer for node in state.graph.losses]
        self._applies = not any(isinstance(loss, SquaredErrorLoss) for loss in self._losses)
        self._right, self._all = torch.zeros(2, dtype=torch.int64, device=state.device)

    def add(self, logits: Sequence[torch.Tensor], labels: Sequence[torch.Tensor]) -> None:
        for loss, logit, label in zip(self._losses if self._applies else (), logits, labels, strict=False):
            self._right += (scores(loss, logit.float()).round_() == label).sum()
            self._all += label.numel()

    def take_share(self) -> float | None:
        right, count = int(self._right), int(self._all)
        self._right.zero_()
        self._all.zero_()
        return right / count if count else None


@dataclass(frozen=True)
class Passes:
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
