"""The L1 and L2 penalties on the dense weights, computed as HugeCTR computes them."""

import torch

from ctrforge.graph.graph import Graph


class Regularizer:
    """The penalties that a graph's losses declare.

    `gpus` is how many GPUs this rank's batch stands for, and `ranks` is how many ranks train the model.
    """

    def __init__(self, graph: Graph, device: torch.device, gpus: int = 1, ranks: int = 1) -> None:
        self._losses = [node.layer for node in graph.losses if node.layer.lambda_]
        self._gpus = gpus
        self._ranks = ranks
        # 1 for each value of the dense file that the penalties' gradient reaches, and 0 for the others.
        self._mask = torch.zeros(graph.dense_parameter_count if self._losses else 0, device=device)
        if self._losses:
            weights = [weight for node in graph.nodes for weight in graph.weights(node)]
            for weight, part in zip(weights, self._mask.split([w.count for w in weights]), strict=True):
                part.fill_(weight.is_regularized)

    def penalty(self, weights: torch.Tensor, rows: int, gradient: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the penalty for a batch of `rows` as one value, and adds its gradient to `gradient`."""
        total = weights.new_zeros(1)
        for loss in self._losses:
            strength = loss.lambda_ * self._gpus / rows
            is_l2 = loss.regularizer_type == "L2"
            total += strength * (weights.square().sum() / 2 if is_l2 else weights.abs().sum())
            if gradient is not None:
                # HugeCTR's L1 takes a weight of exactly 0 for a negative one.
                slope = weights if is_l2 else (weights > 0) * 2.0 - 1
                # HugeCTR averages the GPUs' losses, but sums the gradients of their penalties.
                gradient.addcmul_(slope, self._mask, value=strength * self._gpus * self._ranks)
        return total


class ScriptRegularizer(Regularizer):
    """The penalty as a HugeCTR script gets it: only that of the loss whose label's name sorts first."""

    def __init__(
        self, graph: Graph, device: torch.device, gpus: int, train_rows: int, eval_rows: int
    ) -> None:
        super().__init__(graph, device, gpus)
        first, *others = sorted(graph.losses, key=lambda node: node.bottoms[1])
        self.first_loss = first.name
        self.ignored_losses = [node.name for node in others if node.layer.lambda_]
        self._losses = [first.layer] if first.layer.lambda_ else []
        self._loss_count = len(graph.losses)
        self._train_rows = train_rows
        self._eval_rows = eval_rows

    def penalty(self, weights: torch.Tensor, rows: int, gradient: torch.Tensor | None = None) -> torch.Tensor:
        # HugeCTR divides by the full batch size even in a short batch, and adds the penalty to every loss.
        full_rows = self._eval_rows if gradient is None else self._train_rows
        return self._loss_count * super().penalty(weights, full_rows, gradient)
