"""The training step, and the interface of the backends that compute its dense layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.accuracy import TrainAccuracy
from ctrforge.engines.embedded.embedder import Embedder
from ctrforge.engines.embedded.forward import Context
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.engines.embedded.tables.direct import DirectTable
from ctrforge.engines.embedded.tracing import span

# A batch in the form that a backend's `stage` gives it. Like `Batch`, it has a length, `sparse` and `slice`.
StagedBatch = Any
# The value of each loss, the gradient of the dense weights, and the gradient of each table's pooled vectors.
LossesAndGradients = tuple[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]]


@dataclass(frozen=True)
class StepOptions:
    """The choices that change how a training step is computed."""

    # Gradient accumulation: a batch passes through the dense layers in this many equal parts.
    micro_batches: int = 1
    # Whether the reference backend uses torch.compile.
    compiles: bool = False
    # Gets the dense gradient before the update. Several ranks replace it in place with their mean.
    gradient_hook: Callable[[torch.Tensor], None] | None = None
    # Whether the Triton backend's step may be recorded as a CUDA graph.
    records: bool = True


class Backend(ABC):
    """An implementation of the dense layers and of their optimizer update."""

    accuracy: TrainAccuracy

    @abstractmethod
    def stage(self, batch: Batch) -> StagedBatch:
        """Puts a batch on the device, in the form that the other methods take. Any thread may call it."""

    @abstractmethod
    def embedding_buffers(self, rows: int, training: bool) -> Sequence[torch.Tensor]:
        """Returns for each table a contiguous tensor, into which a batch's pooled vectors are written.

        It is called once for each batch, before `forward_backward` or `logits`.
        """

    @abstractmethod
    def forward_backward(
        self, batch: StagedBatch, embedded: Sequence[torch.Tensor], contexts: Mapping[str, Context]
    ) -> LossesAndGradients:
        """Runs one micro-batch forwards and backwards through the dense layers, and adds it to `accuracy`.

        The results are divided by the count of micro-batches. The next call may overwrite the gradients.
        """

    @abstractmethod
    def logits(self, batch: StagedBatch, embedded: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs the dense layers in evaluation mode. Returns each loss layer's logits, in reused buffers."""

    @abstractmethod
    def update_dense(self, gradient: torch.Tensor, step_size: Any) -> None:
        """Takes one optimizer step on the dense weights."""


class Step:
    """One training step on any backend: lookup, dense layers, penalty, averaging over ranks, and update."""

    # Whether the steps are replayed from a CUDA graph.
    records = False

    def __init__(
        self, state: State, backend: Backend, embedders: Sequence[Embedder], options: StepOptions
    ) -> None:
        self._state = state
        self._backend = backend
        self._embedders = embedders
        self._options = options
        self._widths = [node.layer.width for node in state.graph.tables]
        self._is_regularized = any(node.layer.lambda_ for node in state.graph.losses)

    def train(self, batch: StagedBatch, sizes: StepSizes) -> torch.Tensor:
        """Updates the model from a batch. Returns each loss, followed by the penalty if there is one."""
        return self._run(batch, self._state.contexts(training=True), sizes)

    def logits(self, batch: StagedBatch) -> list[torch.Tensor]:
        """Scores a batch, and returns the logits of each loss layer in buffers that the next call reuses."""
        return self._backend.logits(batch, self._look_up(batch, training=False))

    def _run(self, batch: StagedBatch, contexts: Mapping[str, Context], sizes: StepSizes) -> torch.Tensor:
        # A CUDA graph records this method, so nothing in it may read a tensor's value on the host.
        state, backend, options = self._state, self._backend, self._options
        embedded = self._look_up(batch, training=True)
        with span("dense layers"):
            if options.micro_batches == 1:
                losses, dense_gradient, gradients = backend.forward_backward(batch, embedded, contexts)
            else:
                losses, dense_gradient, gradients = self._accumulate(batch, embedded, contexts)
        if state.precision.scales_loss:
            unscaled = state.precision.unscaled([dense_gradient, *gradients], state.communicator)
            dense_gradient, *gradients = unscaled
        if self._is_regularized:
            losses = torch.cat([losses, state.penalty(len(batch), dense_gradient)])
        if options.gradient_hook:
            options.gradient_hook(dense_gradient)
        with span("update"):
            for embedder, gradient, node, table, size in zip(
                self._embedders, gradients, state.graph.tables, state.tables, sizes.tables, strict=True
            ):
                if node.layer.trainable:
                    embedder.update(self._by_bag(gradient, node.layer.width), size)
                elif isinstance(table, DirectTable):  # it learns from an update which of its rows are in use
                    embedder.update(torch.zeros_like(gradient).view(-1, node.layer.width), size)
            state.decay_weights(sizes.shrinkage)
            backend.update_dense(dense_gradient, sizes.dense)
            state.update_average(sizes.ema_weight)
        return losses

    def _look_up(self, batch: StagedBatch, training: bool) -> Sequence[torch.Tensor]:
        """Returns each table's pooled vectors for the whole batch."""
        embedded = self._backend.embedding_buffers(len(batch), training)
        with span("lookup"):
            for embedder, keys, pooled, width in zip(
                self._embedders, batch.sparse, embedded, self._widths, strict=True
            ):
                embedder.read(keys, self._by_bag(pooled, width), training)
        return embedded

    def _by_bag(self, values: torch.Tensor, width: int) -> torch.Tensor:
        """Views a table's pooled vectors, or their gradients, with a row for each bag."""
        return values.view(-1, width)

    def _accumulate(
        self, batch: StagedBatch, embedded: Sequence[torch.Tensor], contexts: Mapping[str, Context]
    ) -> LossesAndGradients:
        """Sums the losses and gradients of the micro-batches. `embedded` is overwritten by its gradient."""
        count = self._options.micro_batches
        size = len(batch) // count
        for number in range(count):
            start = number * size
            vectors = [pooled[start : start + size] for pooled in embedded]
            losses, dense_gradient, gradients = self._backend.forward_backward(
                batch.slice(start, start + size), vectors, _micro_batch_contexts(contexts, number, count)
            )
            for target, gradient in zip(vectors, gradients, strict=True):
                target.copy_(gradient)
            if number == 0:
                total_losses = losses
                total_gradient = dense_gradient.clone()
            else:
                total_losses += losses
                total_gradient += dense_gradient
        return total_losses, total_gradient, embedded


def _micro_batch_contexts(contexts: Mapping[str, Context], number: int, count: int) -> dict[str, Context]:
    """Returns contexts in which a micro-batch's rows get the dropout masks that they have in the batch."""
    return {
        name: replace(context, mask=replace(context.mask, part=context.mask.part * count + number))
        for name, context in contexts.items()
    }
