"""A model's state, and the path that computes with it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.forward import forward, probabilities
from ctrforge.engines.embedded.reference import ReferencePath
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tuned.path import TunedPath
from ctrforge.metrics.binary import Scored


class Network:
    def __init__(self, state: State, tuned: bool = True) -> None:
        self.state = state
        # As in HugeCTR, they weigh the reported losses but not the gradients.
        self.loss_weights = np.ones(len(state.graph.losses))
        self._path = TunedPath(state) if tuned and state.device.type == "cpu" else ReferencePath(state)

    def train(self, batch: Batch, rate: float, table_rates: Sequence[float] | None = None) -> float:
        """One step. Tables share the dense layers' learning rate unless they are given their own."""
        sizes = self.state.step_sizes(rate, table_rates or [rate] * len(self.state.tables))
        losses = self._path.train(batch, sizes)
        self.state.finish_step(sizes)
        return float(losses @ self.loss_weights)

    def probabilities(self, batch: Batch) -> np.ndarray:
        return self._as_probabilities(self._path.logits(batch))

    def probabilities_and_loss(self, batch: Batch) -> tuple[np.ndarray, float]:
        graph, logits = self.state.graph, self._path.logits(batch)
        labels = (
            torch.from_numpy(batch.labels).to(self.state.device).split(list(graph.data.labels.values()), 1)
        )
        pairs = zip(graph.losses, logits, labels, strict=True)
        losses = [forward(node.layer, [logit, label])[0].mean().item() for node, logit, label in pairs]
        return self._as_probabilities(logits), float(
            (losses + self.state.penalties(len(batch))) @ self.loss_weights
        )

    def score(self, batches: Iterable[Batch]) -> Iterator[Scored]:
        return ((batch.labels, self.probabilities(batch)) for batch in batches)

    def _as_probabilities(self, logits: Sequence[torch.Tensor]) -> np.ndarray:
        columns = map(probabilities, (node.layer for node in self.state.graph.losses), logits)
        return torch.cat(list(columns), dim=1).cpu().numpy()
