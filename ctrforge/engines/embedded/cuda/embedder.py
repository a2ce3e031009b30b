"""The embedding lookup and update as three Triton launches, none of which depends on the batch's content."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.cpu.kernels.updates import KINDS
from ctrforge.engines.embedded.cuda import kernels
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.direct import DirectTable
from ctrforge.engines.embedded.tables.growing import power_of_two
from ctrforge.engines.embedded.tables.interface import Table
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.optimizer import Optimizer

VALUES_PER_PROGRAM = 1024
_FIRST_STEPS_RESERVED = 1 << 16


class DeviceRows(NamedTuple):
    """The table row of each key in a batch, on the device. `rows` may be longer than the list of keys."""

    rows: torch.Tensor
    offsets: torch.Tensor | None


def optimizer_constants(optimizer: Optimizer) -> dict[str, Any]:
    """Returns an optimizer as compile-time constants of the kernels. BETA1 also stands for the momentum."""
    beta1 = optimizer.momentum if optimizer.kind in ("momentum", "nesterov") else optimizer.beta1
    numbers = {"BETA1": beta1, "BETA2": optimizer.beta2, "EPSILON": optimizer.epsilon}
    return {"KIND": KINDS[optimizer.kind], "DEPTH": 1 + optimizer.state_count, **numbers}


def launch(kernel: Any, count: int, per_program: int, *arguments: Any, **constants: Any) -> None:
    """Launches a kernel on `count` items, `per_program` in each program.

    Of the `constants`, it passes only those that the kernel takes.
    """
    taken = {name: value for name, value in constants.items() if name in kernel.arg_names}
    if count:
        kernel[(math.ceil(count / per_program),)](*arguments, **taken)


class TritonEmbedder:
    """An `Embedder` that works on a `DirectTable` without the host, so that a CUDA graph can record it."""

    def __init__(self, state: State, table: Table, layer: Embedding) -> None:
        assert isinstance(table, DirectTable)  # the kernels address rows without a hash map
        self._state = state
        self._table = table
        self._owners = torch.empty_like(table.updated_at)
        self._terms = to_device(table.lazy_updates.terms, state.device)
        self._distances = torch.arange(len(self._terms), 0, -1, device=state.device)
        self._step = torch.tensor([state.step], device=state.device)
        # The moving average's decay at the coming step, which `RecordedStep` replaces by a tensor of its own.
        self.ema_decay = torch.zeros(1, device=state.device)
        self._sums = self._terms.new_empty((0, table.lazy_updates.sums.shape[1]))
        self.reserve_sums()
        columns = power_of_two(layer.width)
        constants = optimizer_constants(table.optimizer)
        self._constants: dict[str, Any] = {
            **constants,
            **{f"LOG_{name}": math.log(max(constants[name], 1e-30)) for name in ("BETA1", "BETA2")},
            "AVERAGED": int(table.optimizer.ema_decay > 0),
            "SUMS": self._sums.shape[1],
            "L2": table.optimizer.embedding_l2,
            "GRADIENT_GAIN": table.optimizer.gradient_gain,
            "LAZY": table.optimizer.moves_absent_rows,
            "MEAN": layer.combiner == "mean",
            "WIDTH": layer.width,
            "COLUMNS": columns,
            "ROWS": max(VALUES_PER_PROGRAM // columns, 1),
        }

    def reserve_sums(self) -> bool:
        """Makes room for the coming step's lazy-update sums. Returns whether they were reallocated."""
        step = self._state.step
        if step < len(self._sums) - 1:
            return False
        self._sums = self._terms.new_zeros((max(2 * step + 2, _FIRST_STEPS_RESERVED), self._sums.shape[1]))
        past = self._table.lazy_updates.sums[: step + 1]
        self._sums[: len(past)] = torch.from_numpy(past)
        average_horizon = min(self._table.lazy_updates.average_horizon, len(self._sums))
        self._average_distances = torch.arange(average_horizon, 0, -1, device=self._state.device)
        return True

    def read(
        self, keys: Keys | DeviceRows, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None
    ) -> None:
        if isinstance(keys, Keys):  # sent by the ranks that need them
            assert slots is not None
            keys = DeviceRows(to_device(self._table.rows_of(keys.values, slots), pooled.device), None)
        self._rows = keys.rows
        self._is_multi_hot = keys.offsets is not None
        self._offsets = keys.rows if keys.offsets is None else keys.offsets
        self._launch(
            kernels.look_up, len(pooled), *self._table_arguments(), pooled, len(pooled), TRAINING=training
        )

    def update(self, gradients: torch.Tensor, step_size: torch.Tensor) -> None:
        merged = gradients.new_zeros((len(self._rows), gradients.shape[1]))
        bags = len(gradients)
        self._launch(
            kernels.merge_gradients, bags, self._owners, self._rows, self._offsets, gradients, merged, bags
        )
        arguments = *self._table_arguments(), merged, step_size, self.ema_decay, bags
        self._launch(kernels.update_rows, len(self._rows), *arguments)

    def finish_step(self, step_size: torch.Tensor) -> None:
        """Counts a finished step, and does on the device what `LazyUpdates.record` does on the host."""
        self._step += 1
        optimizer = self._table.optimizer
        if optimizer.moves_absent_rows:
            steps = self._step - self._distances
            terms = self._terms * self._table.lazy_updates.factor(step_size) * (steps >= 0)[:, None]
            if optimizer.ema_decay:  # L gets what A gets
                terms = torch.cat([terms, torch.zeros_like(terms[:, :1]), terms[:, :1]], 1)
            self._sums.index_add_(0, steps.clamp(min=0), terms)
        if optimizer.ema_decay:
            steps = self._step - self._average_distances
            positions = steps.clamp(min=0)
            forgotten, lags = self._sums.index_select(0, positions)[:, 2:].unbind(1)
            weights = (1 - self.ema_decay) * (steps >= 0)
            changes = torch.stack([weights * (1 - forgotten), -weights * lags], 1)
            self._sums[:, 2:].index_add_(0, positions, changes)

    def _table_arguments(self) -> list[torch.Tensor]:
        """Returns the leading arguments of the `look_up` and `update_rows` kernels."""
        table = self._table
        return [
            table.blocks,
            table.updated_at,
            self._owners,
            self._sums,
            self._step,
            self._rows,
            self._offsets,
        ]

    def _launch(self, kernel: Any, count: int, *arguments: Any, **constants: Any) -> None:
        launch(
            kernel,
            count,
            self._constants["ROWS"],
            *arguments,
            MULTI_HOT=self._is_multi_hot,
            **self._constants,
            **constants,
        )
