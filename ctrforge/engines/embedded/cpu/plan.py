"""A graph's dense layers, compiled into programs over fixed buffers."""

import numpy as np
import torch

from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.engines.embedded.cpu.addresses import AddressSpace
from ctrforge.engines.embedded.cpu.buffers import Contexts, Parameters
from ctrforge.engines.embedded.cpu.kernels.gemm import BLOCK_ROWS
from ctrforge.engines.embedded.cpu.lowering import Lowering
from ctrforge.engines.embedded.cpu.matrices import MatrixProduct
from ctrforge.engines.embedded.cpu.program import Program
from ctrforge.engines.embedded.cpu.threads import thread_count
from ctrforge.graph.graph import Graph

# Enough for scoring, and for training on the usual number of threads and on a few that are tried.
_PROGRAMS_KEPT = 8
# In a model of sequences, a chunk's values and gradients take about this many bytes at most.
_CHUNK_BYTES = 2 << 20


class Plan:
    """The dense layers of a graph, compiled for batches of one size."""

    def __init__(
        self, graph: Graph, examples: int, parameters: dict[str, Parameters], loss_scale: float
    ) -> None:
        """`loss_scale` multiplies the losses and their gradients.

        With gradient accumulation, it is the fraction of the whole batch that `examples` make up.
        """
        self._examples = examples
        self._loss_scale = loss_scale
        self._programs: dict[tuple[bool, int], Program] = {}
        space = AddressSpace(examples)
        lowering = Lowering(graph, space, parameters)
        dense_input = lowering.new_tensor(graph.data.dense, needs_gradient=False)
        labels = [lowering.new_tensor(name, needs_gradient=False) for name in graph.data.labels]
        self.embedded = [lowering.new_tensor(table.name, needs_gradient=True) for table in graph.tables]
        lowering.add_nodes()
        logits = [lowering.buffer_of(name) for name in graph.logits]
        self._losses = [lowering.buffer_of(loss.name) for loss in graph.losses]
        self._buffers, self._operations = space.buffers, space.operations
        self._inputs_and_results = [dense_input, *labels, *self.embedded, *logits, *self._losses]
        # These are kept as numpy arrays, because each use of a tensor would cost several times as much.
        self._dense = dense_input.value.numpy()
        self.labels = [buffer.value.numpy() for buffer in labels]
        self.logits = [buffer.value.numpy() for buffer in logits]
        self._loss_values = [buffer.value.numpy() for buffer in self._losses]
        self._loss_gradients = [buffer.gradient.numpy() for buffer in self._losses]
        self._row_weights: np.ndarray | None = None

    def run(self, rows: Batch, contexts: Contexts, training: bool) -> None:
        """Computes the logits, and in training also the losses and all gradients.

        The caller must first write the rows' pooled embeddings to the buffers in `embedded`.
        """
        self._dense[:] = rows.dense
        start = 0
        for labels in self.labels:
            labels[:] = rows.labels[:, start : start + labels.shape[1]]
            start += labels.shape[1]
        key = training, thread_count()
        program = self._programs.pop(key) if key in self._programs else self._record(*key)
        self._programs[key] = program  # the least recently used one stays first
        if len(self._programs) > _PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]
        if training:
            self._set_row_weights(rows.extras.get(WEIGHTS))
        for operation in self._operations:
            operation.prepare(contexts)
        program.run()

    def _set_row_weights(self, weights: np.ndarray | None) -> None:
        """Scales the gradient with which each row's backward pass begins. No kernel knows of weights."""
        if weights is None and self._row_weights is None:
            return
        self._row_weights = None if weights is None else weights[:, None]
        factors = 1 if self._row_weights is None else self._row_weights
        for gradient in self._loss_gradients:
            gradient[:] = factors * (self._loss_scale / self._examples)

    def losses(self) -> torch.Tensor:
        """Returns the mean of each loss in the last training run, times `loss_scale`."""
        with np.errstate(all="ignore"):  # the loop reports divergence
            by_loss = self._loss_values
            if self._row_weights is not None:
                by_loss = [values * self._row_weights for values in by_loss]
            means = [values.sum() * (self._loss_scale / values.size) for values in by_loss]
            return torch.from_numpy(np.array(means, np.float32))

    def _record(self, training: bool, threads: int) -> Program:
        """Records the program for a training step or for scoring."""
        program = Program(self._examples, threads, training, self._max_chunk_rows())
        for buffer in self._buffers:
            if not any(buffer.shares_memory_with(other) for other in self._inputs_and_results):
                program.declare_temporary(buffer.value)
                program.declare_temporary(buffer.gradient)
        for operation in self._operations:
            if training or operation.outputs[0] not in self._losses:
                operation.forward(program)
        if training:
            self._record_backward(program)
        program.finish()
        return program

    def _max_chunk_rows(self) -> int:
        """Returns the most examples in a chunk. That is fewer where each example holds whole matrices."""
        if not any(isinstance(operation, MatrixProduct) for operation in self._operations):
            return BLOCK_ROWS
        example_bytes = sum(2 * buffer.value[0].nbytes for buffer in self._buffers)
        return min(max(_CHUNK_BYTES // example_bytes // 16, 1) * 16, BLOCK_ROWS)

    def _record_backward(self, program: Program) -> None:
        """Records the backward pass, leaving out the operations that no loss depends on."""
        for buffer in self._buffers:
            buffer.written[:] = False
        for loss in self._losses:
            loss.gradient.fill_(self._loss_scale / self._examples)
            loss.written[:] = loss.needs_gradient
        for operation in reversed(self._operations):
            if any(output.written.any() for output in operation.outputs):
                for output in operation.outputs:
                    output.zero_unwritten_gradient(program)
                operation.backward(program)
        for buffer in self.embedded:
            buffer.zero_unwritten_gradient(program)
