"""The sparse part of a step in three launches, none of which depends on the batch's content."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.cpu.kernels.updates import KINDS
from ctrforge.engines.embedded.cuda import kernels
from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.direct import DirectTable
from ctrforge.engines.embedded.tables.growing import power_of_two
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.optimizer import Optimizer

VALUES_PER_PROGRAM = 1024
_FIRST_STEPS_RESERVED = 1 << 16


class DeviceRows(NamedTuple):
    """As `Keys`, but of rows. `rows` may be longer than the cells need."""

    rows: torch.Tensor
    offsets: torch.Tensor | None


def rule_constants(optimizer: Optimizer) -> dict[str, Any]:
    beta1 = optimizer.beta1 if optimizer.kind == "adam" else optimizer.momentum
    numbers = {"BETA1": beta1, "BETA2": optimizer.beta2, "EPSILON": optimizer.epsilon}
    return {"KIND": KINDS[optimizer.kind], "DEPTH": 1 + optimizer.state_count, **numbers}


def launch(kernel: Any, count: int, per_program: int, *arguments: Any, **constants: Any) -> None:
    """Passes the kernel those of the constants that it takes."""
    taken = {name: value for name, value in constants.items() if name in kernel.arg_names}
    if count:
        kernel[(math.ceil(count / per_program),)](*arguments, **taken)


class TritonEmbedder:
    def __init__(self, state: State, table: DirectTable, layer: Embedding) -> None:
        self._state, self._table = state, table
        self._claims = torch.empty_like(table.settled_at)
        self._terms = to_device(table.lazy_updates.terms, state.device)
        self._distances = torch.arange(len(self._terms), 0, -1, device=state.device)
        self._step = torch.tensor([state.step], device=state.device)
        self._sums = self._terms.new_empty((0, 2))
        self.reserve()
        columns, rule = power_of_two(layer.width), rule_constants(table.optimizer)
        self._constants = {
            **rule,
            **{f"LOG_{name}": math.log(max(rule[name], 1e-30)) for name in ("BETA1", "BETA2")},
            "DEFERS": table.optimizer.moves_absent_rows,
            "MEAN": layer.combiner == "mean",
            "WIDTH": layer.width,
            "COLUMNS": columns,
            "ROWS": max(VALUES_PER_PROGRAM // columns, 1),
        }

    def reserve(self) -> bool:
        """Makes room for the coming step's deferred sums. True if they have moved."""
        if (step := self._state.step) < len(self._sums) - 1:
            return False
        self._sums = self._terms.new_zeros((max(2 * step + 2, _FIRST_STEPS_RESERVED), 2))
        past = self._table.lazy_updates.sums[: step + 1]
        self._sums[: len(past)] = torch.from_numpy(past)
        return True

    def read(
        self, keys: Keys | DeviceRows, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None
    ) -> None:
        if isinstance(keys, Keys):  # asked by other ranks
            assert slots is not None
            keys = DeviceRows(to_device(self._table.rows_of(keys.values, slots), pooled.device), None)
        self._rows, self._lists = keys.rows, keys.offsets is not None
        self._offsets = keys.rows if keys.offsets is None else keys.offsets
        self._launch(kernels.look_up, len(pooled), *self._arguments(), pooled, len(pooled), TRAINING=training)

    def update(self, gradients: torch.Tensor, step_size: torch.Tensor) -> None:
        merged, cells = gradients.new_zeros((len(self._rows), gradients.shape[1])), len(gradients)
        self._launch(
            kernels.merge_gradients, cells, self._claims, self._rows, self._offsets, gradients, merged, cells
        )
        self._launch(kernels.update_rows, len(self._rows), *self._arguments(), merged, step_size, cells)

    def finish_step(self, step_size: torch.Tensor) -> None:
        """`DeferredSteps.record`, on the device."""
        self._step += 1
        if self._table.optimizer.moves_absent_rows:
            steps = self._step - self._distances
            terms = self._terms * self._table.lazy_updates.factor(step_size) * (steps >= 0)[:, None]
            self._sums.index_add_(0, steps.clamp(min=0), terms)

    def _arguments(self) -> list[torch.Tensor]:
        table = self._table
        return [
            table.blocks,
            table.settled_at,
            self._claims,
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
            LISTS=self._lists,
            **self._constants,
            **constants,
        )
