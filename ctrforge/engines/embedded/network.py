"""A model that can train on a batch and score one, with the kernels chosen for its device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.cpu.backend import NumbaBackend
from ctrforge.engines.embedded.cpu.embedder import NumbaEmbedder
from ctrforge.engines.embedded.cpu.step import NumbaStep
from ctrforge.engines.embedded.devices import adapt_to_fork
from ctrforge.engines.embedded.distributed.sharded_embedder import ShardedEmbedder
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.forward import forward, scores
from ctrforge.engines.embedded.reference.backend import ReferenceBackend
from ctrforge.engines.embedded.reference.embedder import ReferenceEmbedder
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import Backend, StagedBatch, Step, StepOptions
from ctrforge.engines.embedded.tables.interface import Table
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.metrics.stream import Scored

Kernels = Literal["reference", "numba", "triton"]


def default_kernels(device: torch.device) -> Kernels:
    """Returns a device's kernels for tables that grow. Triton's need a row for every key."""
    return "numba" if device.type == "cpu" else "reference"


def _implementation(
    kernels: Kernels,
) -> tuple[
    Callable[[State, StepOptions], Backend], Callable[[State, Table, Embedding], Embedder], type[Step]
]:
    """Returns the classes of the backend, the embedder and the step that use a kind of kernels."""
    match kernels:
        case "reference":
            return ReferenceBackend, ReferenceEmbedder, Step
        case "numba":
            return NumbaBackend, NumbaEmbedder, NumbaStep
        case "triton":  # imported here, because Triton may not be installed
            from ctrforge.engines.embedded.cuda.backend import TritonBackend
            from ctrforge.engines.embedded.cuda.embedder import TritonEmbedder
            from ctrforge.engines.embedded.cuda.recording import RecordedStep

            return TritonBackend, TritonEmbedder, RecordedStep


class Network:
    """A model's state together with the step that trains it and scores with it."""

    def __init__(
        self, state: State, kernels: Kernels | None = None, options: StepOptions | None = None
    ) -> None:
        self.state = state
        # As in HugeCTR, these weights scale the reported losses but not the gradients.
        self.loss_weights = np.ones(len(state.graph.losses))
        options = options or StepOptions()
        make_backend, make_embedder, make_step = _implementation(kernels or default_kernels(state.device))
        self._embedders: list[Embedder] = []
        for node, table, shards in zip(state.graph.tables, state.tables, state.shards, strict=True):
            embedder = make_embedder(state, table, node.layer)
            if state.communicator.size > 1 and kernels != "triton":  # which makes its own exchanges
                embedder = ShardedEmbedder(state, node.layer, shards, embedder)
            self._embedders.append(embedder)
        self._backend = make_backend(state, options)
        self._step = make_step(state, self._backend, self._embedders, options)
        self._scoring_step = self._step
        if state.average:
            self._scoring_step = Step(state, make_backend(state.average, options), self._embedders, options)

    @property
    def records(self) -> bool:
        """Whether the training steps are replayed from a CUDA graph, once they have warmed up."""
        return self._step.records

    def stage(self, batch: Batch) -> StagedBatch:
        """Puts a batch on the device, in the form that `step` takes. Any thread may call it."""
        adapt_to_fork(self.state.device)
        return self._backend.stage(batch)

    def step(
        self, staged: StagedBatch, rate: float, table_rates: Sequence[float] | None = None
    ) -> torch.Tensor:
        """Takes one training step on a staged batch, without waiting for a GPU.

        It returns each loss, followed by the penalty if there is one. Without `table_rates`, the tables use
        the dense layers' learning rate.
        """
        sizes = self.state.step_sizes(rate, table_rates or [rate] * len(self.state.tables))
        losses = self._step.train(staged, sizes)
        self.state.finish_step(sizes)
        return losses

    def train(self, batch: Batch, rate: float, table_rates: Sequence[float] | None = None) -> float:
        """Takes one training step on a batch, and returns its loss."""
        return self._reported_loss(self.step(self.stage(batch), rate, table_rates))

    def _reported_loss(self, terms: torch.Tensor) -> float:
        """Returns the loss that HugeCTR reports: the weighted sum of the losses, plus any penalty."""
        losses, penalty = np.split(terms.cpu().numpy(), [len(self.loss_weights)])
        return float(losses @ self.loss_weights + penalty.sum())

    def accuracy(self) -> float | None:
        """Returns the accuracy on this rank's training rows since the last call."""
        return self._backend.accuracy.compute_and_reset()

    def scores(self, batch: Batch) -> np.ndarray:
        """Returns a batch's predictions, with one column for each label."""
        if len(batch):
            return self._as_scores(self._scoring_step.logits(self.stage(batch)))
        # A rank without rows must still look up the keys that the other ranks send.
        sparse = self.stage(batch).sparse if self.state.communicator.size > 1 else ()
        for node, embedder, keys in zip(self.state.graph.tables, self._embedders, sparse, strict=False):
            embedder.read(keys, self.state.dense.new_empty((0, node.layer.width)), False)
        return np.empty(batch.labels.shape, np.float32)

    def scores_and_loss(self, batch: Batch) -> tuple[np.ndarray, float]:
        """Returns a batch's predictions and its loss, without training."""
        graph = self.state.graph
        logits = self._scoring_step.logits(self.stage(batch))
        label_widths = list(graph.data.labels.values())
        labels = torch.from_numpy(batch.labels).to(self.state.device).split(label_widths, 1)
        pairs = zip(graph.losses, logits, labels, strict=True)
        losses = torch.stack([forward(node.layer, [logit, label])[0].mean() for node, logit, label in pairs])
        total = self._reported_loss(torch.cat([losses, self.state.penalty(len(batch))]))
        return self._as_scores(logits), total

    def score(self, batches: Iterable[Batch]) -> Iterator[Scored]:
        """Yields the labels and the predictions of each batch."""
        return ((batch.labels, self.scores(batch)) for batch in batches)

    def _as_scores(self, logits: Sequence[torch.Tensor]) -> np.ndarray:
        # In float32, PyTorch rounds a batch's last few rows differently, which would split equal rows' ties.
        pairs = zip(self.state.graph.losses, logits, strict=True)
        columns = [scores(node.layer, logit.double()) for node, logit in pairs]
        return torch.cat(columns, 1).float().cpu().numpy()
