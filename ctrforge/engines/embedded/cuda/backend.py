"""The dense layers on a GPU: cuBLAS's matrix products, with fused Triton kernels between them."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch

from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.engines.embedded.accuracy import TrainAccuracy
from ctrforge.engines.embedded.cuda import dense_kernels, table_kernels
from ctrforge.engines.embedded.cuda.batches import PackedBatch
from ctrforge.engines.embedded.cuda.column_sums import ColumnSum
from ctrforge.engines.embedded.cuda.launching import launch_on_values, optimizer_constants
from ctrforge.engines.embedded.cuda.operations import Backward, Linear, Pass
from ctrforge.engines.embedded.cuda.plan import Call, Plan
from ctrforge.engines.embedded.forward import Context
from ctrforge.engines.embedded.reference.backend import DeviceBatch
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import Backend, LossesAndGradients, StepOptions
from ctrforge.engines.embedded.tables.direct import DirectTable


class _Values:
    """The buffers of one forward pass, and the copies that have been made of their columns."""

    def __init__(self, batch: DeviceBatch, embedded: Sequence[torch.Tensor]) -> None:
        self._rows = len(batch)
        self.buffers = dict(
            enumerate([batch.dense, batch.labels, *(pooled.flatten(1) for pooled in embedded)])
        )
        self._copies: dict[tuple[ColumnSum, torch.dtype], torch.Tensor] = {}

    def read(self, columns: ColumnSum, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if (columns, dtype) not in self._copies:
            self._copies[columns, dtype] = columns(
                [self.buffers[n] for n in columns.sources], self._rows, dtype
            )
        return self._copies[columns, dtype]


class TritonBackend(Backend):
    """A backend that follows a `Plan` of fused operations, and never waits for the device.

    The dense weights keep the layout of HugeCTR's file. Each pass begins with one kernel that copies the
    linear layers' matrices into an aligned and padded form, in the type of the matrix products.
    """

    def __init__(self, state: State, options: StepOptions) -> None:
        self._state = state
        self._share = 1 / options.micro_batches
        self._plan = Plan(state)
        self._weights = state.by_layer(state.dense[0])
        self._accuracy_counts = torch.zeros(2, dtype=torch.float64, device=state.device)
        self.accuracy = TrainAccuracy(state.graph, self._accuracy_counts)
        # A linear layer that no loss depends on leaves its part of the padded gradients unwritten.
        linear_calls = [call for call in self._plan.calls if isinstance(call.operation, Linear)]
        self._writes_all_gradients = all(call.gradients is not None for call in linear_calls)

    def stage(self, batch: Batch) -> PackedBatch:
        return PackedBatch.upload(batch, cast(list[DirectTable], self._state.tables), self._state.device)

    def embedding_buffers(self, rows: int, training: bool) -> list[torch.Tensor]:
        graph = self._state.graph
        return [self._state.dense.new_empty((rows, *graph.shapes[node.name][1:])) for node in graph.tables]

    def forward_backward(
        self, batch: DeviceBatch, embedded: Sequence[torch.Tensor], contexts: Mapping[str, Context]
    ) -> LossesAndGradients:
        state, plan = self._state, self._plan
        count = state.dense.shape[1]
        totals = state.dense.new_empty(count + len(state.graph.losses))
        current = self._begin(batch, contexts, totals)
        values = _Values(batch, embedded)
        # Autograd stays on this thread, whose stream is the one that may be recorded.
        with state.precision.matmul_precision(), torch.autograd.set_multithreading_enabled(False):
            tape = [(call, self._run(call, current, values)) for call in plan.calls]
            if not plan.counts_accuracy:
                logits = list(map(values.read, plan.logits))
                labels = batch.labels.split(list(state.graph.data.labels.values()), dim=1)
                self.accuracy.add(logits, labels, current.row_weights)
            del values
            gradients = self._run_backward(tape, len(batch))
        positions = plan.padded_positions
        arguments = current.padded_gradients, totals, positions
        launch_on_values(dense_kernels.add_padded_gradients, len(positions), *arguments, COUNT=len(positions))
        pairs = zip(gradients, embedded, strict=True)
        return current.losses, totals[:count], [each.float().contiguous().view_as(x) for each, x in pairs]

    def logits(self, batch: DeviceBatch, embedded: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        state = self._state
        current = self._begin(batch, state.contexts(training=False), state.dense.new_empty(0))
        values = _Values(batch, embedded)
        for call in self._plan.calls:
            if not call.is_for_training:
                self._run(call, current, values)
        return list(map(values.read, self._plan.logits))

    def _begin(self, batch: DeviceBatch, contexts: Mapping[str, Context], totals: torch.Tensor) -> Pass:
        """Pads the weights and clears `totals`: the dense gradient and the losses, or nothing in scoring."""
        state, positions = self._state, self._plan.padded_positions
        training, count = len(totals) > 0, state.dense.shape[1]
        dtype = state.precision.product_type if training else torch.float32
        padded = state.dense.new_empty(len(positions), dtype=dtype)
        launch_on_values(
            dense_kernels.pad_weights,
            max(len(positions), len(totals)),
            *(padded, state.dense, positions, totals),
            COUNT=len(positions),
            CLEARED=len(totals),
        )
        is_cleared = training and not self._writes_all_gradients
        return Pass(
            examples=len(batch),
            training=training,
            precision=state.precision,
            dtype=dtype,
            contexts=contexts,
            weights=self._weights,
            gradients=state.by_layer(totals[:count]) if training else {},
            padded_weights=padded,
            padded_gradients=torch.zeros_like(padded) if is_cleared else torch.empty_like(padded),
            losses=totals[count:],
            share=self._share,
            row_weights=batch.extras.get(WEIGHTS),
            accuracy_counts=self._accuracy_counts,
        )

    def _run(self, call: Call, current: Pass, values: _Values) -> Backward:
        """Runs a call forwards, and returns its backward pass."""
        dtype = current.dtype if call.operation.is_product else torch.float32
        outputs, backward = call.operation.run(current, *(values.read(x.read, dtype) for x in call.inputs))
        values.buffers.update(zip(call.outputs, outputs, strict=True))
        return backward

    def _run_backward(self, tape: list[tuple[Call, Backward]], rows: int) -> list[torch.Tensor]:
        """Empties the tape from its end, and returns the gradient of each table's pooled vectors."""
        of_inputs: dict[int, torch.Tensor] = {}

        def added_up(gradient: ColumnSum) -> torch.Tensor:
            return gradient([of_inputs[source] for source in gradient.sources], rows, torch.float32)

        while tape:
            call, backward = tape.pop()
            if call.gradients is not None:
                passed = enumerate(backward(*map(added_up, call.gradients)), call.first_input)
                of_inputs.update((number, gradient) for number, gradient in passed if gradient is not None)
        return list(map(added_up, self._plan.table_gradients))

    def update_dense(self, gradient: torch.Tensor, step_size: torch.Tensor) -> None:
        optimizer = self._state.optimizer
        launch_on_values(
            table_kernels.update_dense,
            len(gradient),
            *(self._state.dense, gradient, step_size, optimizer.epsilon),
            COUNT=len(gradient),
            **optimizer_constants(optimizer),
        )
