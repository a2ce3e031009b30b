"""The embedding lookup and update on one GPU or several. No launch or exchange depends on a batch's content.

With several ranks, every rank gathers the keys of all batches, and pools the rows that it holds. If the table
is sharded by slot, those are whole bags, which go to their ranks by all-to-all. If it is sharded by key, they
are parts of every bag, which a reduce-scatter adds up. The gradients go back the same way.
"""

import math
from typing import Any

import numpy as np
import torch

from ctrforge.engines.embedded.cuda import table_kernels as kernels
from ctrforge.engines.embedded.cuda.batches import DeviceKeys
from ctrforge.engines.embedded.cuda.launching import (
    MANY_WARPS,
    VALUES_PER_PROGRAM,
    launch,
    launch_on_values,
    optimizer_constants,
)
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.direct import DirectTable
from ctrforge.engines.embedded.tables.growing import power_of_two
from ctrforge.engines.embedded.tables.interface import Table
from ctrforge.graph.layers.embedding import Embedding

_FIRST_STEPS_RESERVED = 1 << 16


class TritonEmbedder:
    """An `Embedder` that works on a `DirectTable` without the host, so that a CUDA graph can record it."""

    # The count of finished steps, and the moving average's decay at the coming one. `RecordedStep` sets both.
    step: torch.Tensor
    ema_decay: torch.Tensor

    def __init__(self, state: State, table: Table, layer: Embedding) -> None:
        assert isinstance(table, DirectTable)  # the kernels address rows without a hash map
        device, optimizer, lazy_updates = state.device, table.optimizer, table.lazy_updates
        self._state = state
        self._table = table
        self._group: Any = state.communicator
        self._width = layer.width
        self._slots = len(table.shifts)
        self._by_slot = self._group.size > 1 and state.shards[state.tables.index(table)].by_slot
        slot_step = self._group.size if self._by_slot else 1
        self._local_slots = math.ceil(self._slots / slot_step)
        self._shifts = to_device(table.shifts, device)
        self._owners = torch.empty_like(table.updated_at)
        self._rows = self._shifts.new_empty(0)
        factor = lazy_updates.factor(1.0) if optimizer.moves_absent_rows else 0.0
        self._terms = to_device(lazy_updates.terms * factor, device)
        self._sums = self._terms.new_empty((0, lazy_updates.sums.shape[1]))
        self.reserve_sums()
        columns = power_of_two(layer.width)
        constants = optimizer_constants(optimizer)
        self._constants: dict[str, Any] = {
            **constants,
            **{f"LOG_{name}": math.log(max(constants[name], 1e-30)) for name in ("BETA1", "BETA2")},
            "AVERAGED": int(optimizer.ema_decay > 0),
            "SUMS": self._sums.shape[1],
            "HORIZON": len(self._terms),
            "AVERAGE_HORIZON": lazy_updates.average_horizon,
            "L2": optimizer.embedding_l2,
            "GRADIENT_GAIN": optimizer.gradient_gain,
            "LAZY": optimizer.moves_absent_rows,
            "MEAN": layer.combiner == "mean",
            "WIDTH": layer.width,
            "COLUMNS": columns,
            "ROWS": max(VALUES_PER_PROGRAM // columns, 1),
            "num_warps": MANY_WARPS,
            "RANKS": self._group.size,
            "SLOTS": self._slots,
            "LOCAL_SLOTS": self._local_slots,
            "SLOT_STEP": slot_step,
            "KEY_STEP": self._group.size // slot_step,
        }

    def reserve_sums(self) -> bool:
        """Makes room for the coming step's lazy-update sums. Returns whether they were reallocated."""
        step = self._state.step
        if step < len(self._sums) - 1:
            return False
        self._sums = self._terms.new_zeros((max(2 * step + 2, _FIRST_STEPS_RESERVED), self._sums.shape[1]))
        past = self._table.lazy_updates.sums[: step + 1]
        self._sums[: len(past)] = to_device(past, self._state.device)
        return True

    def read(
        self, keys: DeviceKeys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None
    ) -> None:
        group = self._group
        if group.size == 1:
            return self._pool(keys, keys.packed, pooled, training)
        output = pooled
        if not training:
            keys = self._padded_alike(keys)
            output = pooled.new_empty((keys.bag_count, self._width))
        examples = keys.bag_count // self._slots
        local = pooled.new_empty((group.size * examples * self._local_slots, self._width))
        self._pool(keys, group.all_gather(keys.packed), local, training)
        if self._by_slot:
            received = group.all_to_all(local)
            self._launch(kernels.regroup_bags, len(output), output, received, examples, TO_RANKS=False)
        else:
            group.reduce_scatter(local, output)
        if not training:
            pooled.copy_(output[: len(pooled)])

    def _padded_alike(self, keys: DeviceKeys) -> DeviceKeys:
        """Pads keys to the same size on all ranks, whose batches differ in scoring. It waits for the GPU."""
        sizes = to_device(np.array([keys.bag_count, len(keys.values)]), self._state.device)
        bag_count, key_count = self._group.all_gather(sizes).view(-1, 2).amax(0).tolist()
        return keys.padded(max(bag_count, self._slots), key_count)

    def _pool(self, own: DeviceKeys, gathered: torch.Tensor, pooled: torch.Tensor, training: bool) -> None:
        """Pools this rank's bags. `gathered` has the keys of all ranks, each laid out like `own`."""
        first_slot = self._group.rank if self._by_slot else 0
        bags = gathered, len(own.packed), own.bag_count // self._slots, first_slot, len(pooled)
        if training:
            self._bags, self._is_multi_hot = bags, own.is_multi_hot
            self._reserve_positions(self._group.size * len(own.values) if own.is_multi_hot else len(pooled))
        step = self.step if training else self._shifts.new_full((1,), self._state.step)
        arguments = *self._table_arguments(step), self._shifts, len(self._table.blocks), pooled, *bags
        self._launch(kernels.look_up, len(pooled), *arguments, TRAINING=training, MULTI_HOT=own.is_multi_hot)

    def _reserve_positions(self, count: int) -> None:
        """Prepares a row number and a merged gradient for each key that a batch can bring to this rank."""
        if count != len(self._rows):
            self._rows = self._rows.new_full((count,), -1)
            self._merged = self._table.blocks.new_zeros((count, self._width))
        if self._is_multi_hot:  # the last batch may have had more keys
            self._rows.fill_(-1)

    def update(self, gradients: torch.Tensor, step_size: torch.Tensor) -> None:
        group = self._group
        if self._by_slot:
            examples = len(gradients) // self._slots
            by_rank = gradients.new_empty((group.size * examples * self._local_slots, self._width))
            self._launch(kernels.regroup_bags, len(gradients), gradients, by_rank, examples, TO_RANKS=True)
            gradients = group.all_to_all(by_rank)
        elif group.size > 1:
            gradients = group.all_gather(gradients)
        arguments: tuple[Any, ...] = self._owners, self._rows, gradients, self._merged, *self._bags
        self._launch(kernels.merge_gradients, len(gradients), *arguments, MULTI_HOT=self._is_multi_hot)
        count = len(self._rows)
        arguments = *self._table_arguments(self.step), self._merged, step_size, self.ema_decay, count
        self._launch(kernels.update_rows, count, *arguments)
        if len(self._table.lazy_updates.sums):
            horizon = self._constants["AVERAGE_HORIZON" if self._constants["AVERAGED"] else "HORIZON"]
            arguments = self._sums, self._terms, self.step, step_size, self.ema_decay
            launch_on_values(kernels.record_step, horizon, *arguments, **self._constants)

    def _table_arguments(self, step: torch.Tensor) -> list[Any]:
        """Returns the leading arguments of the `look_up` and `update_rows` kernels."""
        table = self._table
        epsilon = table.optimizer.epsilon
        return [table.blocks, table.updated_at, self._owners, self._sums, step, self._rows, epsilon]

    def _launch(self, kernel: Any, count: int, *arguments: Any, **constants: Any) -> None:
        launch(kernel, count, self._constants["ROWS"], *arguments, **self._constants, **constants)
