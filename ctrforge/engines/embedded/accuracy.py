"""Accuracy on the training rows, counted during the steps."""

from collections.abc import Sequence
from typing import Any

from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.losses import CrossEntropyLoss, SquaredErrorLoss


class TrainAccuracy:
    """A running count of the binary training labels that were predicted correctly.

    `counts` is two float64 zeros, as an array or as a tensor, and `add` takes values of the same kind. On a
    GPU the counts stay on the device, so that no step waits for them.
    """

    def __init__(self, graph: Graph, counts: Any) -> None:
        self._losses = [node.layer for node in graph.losses]
        self._correct = counts[:1]
        self._total = counts[1:]

    def add(self, logits: Sequence[Any], labels: Sequence[Any], weights: Any = None) -> None:
        """Counts one batch, given the logits and the labels of each loss, and any weights of the rows."""
        for loss, logit, label in zip(self._losses, logits, labels, strict=True):
            if isinstance(loss, SquaredErrorLoss):
                continue
            predicted = logit[:, 1:] > logit[:, :1] if isinstance(loss, CrossEntropyLoss) else logit > 0
            is_known = label == label  # a missing label is NaN
            for count, rows in ((self._correct, predicted == label), (self._total, is_known)):
                count += (rows if weights is None else rows * weights[:, None]).sum()

    def compute_and_reset(self) -> float | None:
        """Returns the accuracy since the last call, or None if no label was counted."""
        correct, total = float(self._correct[0]), float(self._total[0])
        self._correct[:] = self._total[:] = 0
        return correct / total if total else None
