"""The sparse part of a tuned step. Its cost follows the batch's keys, never the table's size."""

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.cpu.kernels.routing import pool_bags
from ctrforge.engines.embedded.cpu.kernels.updates import catch_up_rows, decays_for, rule_for, update_rows
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.growing import Table, power_of_two
from ctrforge.engines.embedded.tables.key_kernels import group_bags, number_keys
from ctrforge.engines.embedded.tables.stored import StoredTable
from ctrforge.graph.layers.embedding import Embedding


class Lookup:
    """Reads each of a batch's distinct keys once, and later updates each once."""

    def __init__(self, state: State, table: Table, layer: Embedding) -> None:
        self._state, self._table, self._layer = state, table, layer
        self._rule = rule_for(table.optimizer, 0.0)
        self._decays = decays_for(self._rule)
        self._allocate(0)

    def _allocate(self, capacity: int) -> None:
        self._seen = np.empty(power_of_two(2 * capacity), np.int32)
        self._distinct = np.empty(capacity, np.int64)
        self._first_cells, self._numbers, self._cells = np.empty((3, capacity), np.int32)
        self._starts = np.empty(capacity + 2, np.int32)
        self._vectors = np.empty((capacity, self._layer.width), np.float32)
        self._one_per_cell = np.arange(capacity + 1)

    def read(self, keys: Keys, output: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        state, table, size = self._state, self._table, len(keys.values)
        if isinstance(table, StoredTable) and keys.offsets is None:  # nothing to settle or to pool
            table.stored.of(keys.values, output.numpy())
            return
        if size > len(self._distinct):
            self._allocate(size if keys.offsets is None and slots is None else size + size // 4)
        self._keys = keys
        self._offsets = self._one_per_cell[: size + 1] if keys.offsets is None else keys.offsets
        count = number_keys(
            keys.values, self._offsets, self._seen, self._distinct, self._first_cells, self._numbers
        )
        if training:
            cells = self._first_cells[:count]
            slots = cells % keys.slot_count if slots is None else slots[cells]
            self._rows = table.admit(self._distinct[:count], slots, state.step)
        else:
            self._rows = table.index.find(self._distinct[:count])

        blocks, sums = table.blocks.numpy(), table.lazy_updates.sums
        catch_up_rows(
            self._rule,
            blocks,
            table.settled_at,
            self._rows,
            sums,
            self._decays,
            state.step,
            training,
            self._vectors,
            torch.get_num_threads(),
        )
        pooled = output.numpy()
        pool_bags(self._vectors, self._numbers, self._offsets, pooled)
        self._divide_for_mean(pooled)

    def update(self, cell_gradients: torch.Tensor, step_size: float) -> None:
        gradients = cell_gradients.numpy()
        self._divide_for_mean(gradients)
        starts = self._starts[: len(self._rows) + 2]
        group_bags(self._numbers[: len(self._keys.values)], self._offsets, starts, self._cells)
        rule = rule_for(self._table.optimizer, step_size)
        update_rows(
            rule,
            self._table.blocks.numpy(),
            self._rows,
            starts,
            self._cells,
            gradients,
            torch.get_num_threads(),
        )
        self._table.settled_at[self._rows] = self._state.step + 1

    def _divide_for_mean(self, cells: np.ndarray) -> None:
        if self._layer.combiner == "mean" and self._keys.offsets is not None:
            cells /= np.maximum(np.diff(self._offsets), 1).astype(np.float32)[:, None]
