"""The regularizer of a HugeCTR script, which has quirks beyond those that the trainer shares."""

import torch

from ctrforge.compat.trial import warn_once
from ctrforge.engines.embedded.regularizer import Regularizer
from ctrforge.graph.graph import Graph


class ScriptRegularizer(Regularizer):
    """HugeCTR applies the regularizer of the loss whose label's name sorts first, and no other."""

    def __init__(
        self, graph: Graph, device: torch.device, gpus: int, train_rows: int, eval_rows: int
    ) -> None:
        super().__init__(graph, device, gpus)
        first, *others = sorted(graph.losses, key=lambda node: node.bottoms[1])
        if ignored := [node.name for node in others if node.layer.lambda_]:
            warn_once(
                f"the regularizers of {ignored} have no effect: HugeCTR applies only that of the loss whose "
                f"label's name sorts first. Declare the regularizer on {first.name!r}."
            )
        self._losses = [first.layer] if first.layer.lambda_ else []
        self._loss_count, self._train_rows, self._eval_rows = len(graph.losses), train_rows, eval_rows

    def penalty(self, weights: torch.Tensor, rows: int, gradient: torch.Tensor | None = None) -> torch.Tensor:
        # HugeCTR divides by the full batch size even in a short batch, and adds the penalty to every loss.
        full_rows = self._eval_rows if gradient is None else self._train_rows
        return self._loss_count * super().penalty(weights, full_rows, gradient)
