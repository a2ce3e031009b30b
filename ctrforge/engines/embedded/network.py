"""A model's state, and the path that computes with it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.accumulation import GradientAccumulation
from ctrforge.engines.embedded.cpu.embedder import Lookup
from ctrforge.engines.embedded.cpu.path import TunedPath
from ctrforge.engines.embedded.distributed.sharded_embedder import ShardedEmbedder
from ctrforge.engines.embedded.embedder import Embedder, ReferenceEmbedder
from ctrforge.engines.embedded.forward import forward, scores
from ctrforge.engines.embedded.reference.path import ReferencePath
from ctrforge.engines.embedded.state import State
from ctrforge.metrics.stream import Scored

Kernels = Literal["reference", "numba", "triton"]


def usual_kernels(device: torch.device) -> Kernels:
    """Triton's become the default on a GPU once `python -m benchmarks.gpu` has passed on one."""
    return "numba" if device.type == "cpu" else "reference"


class Network:
    def __init__(
        self, state: State, kernels: Kernels | None = None, passes: GradientAccumulation | None = None
    ) -> None:
        self.state = state
        # As in HugeCTR, they weigh the reported losses but not the gradients.
        self.loss_weights = np.ones(len(state.graph.losses))
        kernels = kernels or usual_kernels(state.device)
        make_path: Any
        make_embedder: Any
        if kernels == "triton":
            from ctrforge.engines.embedded.cuda.embedder import TritonEmbedder as make_embedder
            from ctrforge.engines.embedded.cuda.path import TritonPath as make_path
        else:
            make_path, make_embedder = (
                (TunedPath, Lookup) if kernels == "numba" else (ReferencePath, ReferenceEmbedder)
            )
        self._embedders: list[Embedder] = []
        for node, table, shards in zip(state.graph.tables, state.tables, state.shards, strict=True):
            own = make_embedder(state, table, node.layer)
            self._embedders.append(
                own if state.communicator.size == 1 else ShardedEmbedder(state, node.layer, shards, own)
            )
        self._path = make_path(state, self._embedders, passes or GradientAccumulation())

    def stage(self, batch: Batch) -> Any:
        """What `step` takes. Another thread may call it."""
        return self._path.stage(batch)

    def step(self, staged: Any, rate: float, table_rates: Sequence[float] | None = None) -> torch.Tensor:
        """Returns each loss and then any penalty, without waiting for a GPU.

        Tables share the dense layers' rate by default.
        """
        sizes = self.state.step_sizes(rate, table_rates or [rate] * len(self.state.tables))
        losses = self._path.train(staged, sizes)
        self.state.finish_step(sizes)
        return losses

    def train(self, batch: Batch, rate: float, table_rates: Sequence[float] | None = None) -> float:
        return self._reported_loss(self.step(self.stage(batch), rate, table_rates))

    def _reported_loss(self, terms: torch.Tensor) -> float:
        losses, penalty = np.split(terms.cpu().numpy(), [len(self.loss_weights)])
        return float(losses @ self.loss_weights + penalty.sum())

    def accuracy(self) -> float | None:
        """On this rank's training rows since the last call."""
        return self._path.hits.take_share()

    def scores(self, batch: Batch) -> np.ndarray:
        """A rank without rows still answers the others' keys."""
        if len(batch):
            return self._as_scores(self._path.logits(self.stage(batch)))
        for node, embedder, keys in zip(self.state.graph.tables, self._embedders, batch.sparse, strict=True):
            embedder.read(keys, self.state.dense.new_empty((0, node.layer.width)), False)
        return np.empty(batch.labels.shape, np.float32)

    def scores_and_loss(self, batch: Batch) -> tuple[np.ndarray, float]:
        graph, logits = self.state.graph, self._path.logits(self.stage(batch))
        labels = (
            torch.from_numpy(batch.labels).to(self.state.device).split(list(graph.data.labels.values()), 1)
        )
        pairs = zip(graph.losses, logits, labels, strict=True)
        losses = torch.stack([forward(node.layer, [logit, label])[0].mean() for node, logit, label in pairs])
        total = self._reported_loss(torch.cat([losses, self.state.penalties(len(batch))]))
        return self._as_scores(logits), total

    def score(self, batches: Iterable[Batch]) -> Iterator[Scored]:
        return ((batch.labels, self.scores(batch)) for batch in batches)

    def _as_scores(self, logits: Sequence[torch.Tensor]) -> np.ndarray:
        # In float32, PyTorch rounds a batch's last few rows differently, which would split equal rows' ties.
        pairs = zip(self.state.graph.losses, logits, strict=True)
        return torch.cat([scores(node.layer, own.double()) for node, own in pairs], 1).float().cpu().numpy()
