"""The embedding lookup and update as numba kernels. Their cost follows the batch, not the table's size."""

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.cpu.kernels.routing import pool_bags
from ctrforge.engines.embedded.cpu.kernels.updates import catch_up_rows, decays_for, rule_for, update_rows
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.growing import power_of_two
from ctrforge.engines.embedded.tables.interface import Table
from ctrforge.engines.embedded.tables.key_kernels import group_bags, number_keys
from ctrforge.graph.layers.embedding import Embedding


class NumbaEmbedder:
    """An `Embedder` for a CPU, which reads each distinct key's row once and updates it once, in place."""

    def __init__(self, state: State, table: Table, layer: Embedding) -> None:
        self._state = state
        self._table = table
        self._layer = layer
        self._rule = rule_for(table.optimizer, 0.0, table.optimizer.ema_decay)
        self._decays = decays_for(self._rule)
        self._allocate(0)

    def _allocate(self, capacity: int) -> None:
        """Allocates the kernels' scratch arrays for batches of up to `capacity` keys."""
        self._seen = np.empty(power_of_two(2 * capacity), np.int32)
        self._distinct = np.empty(capacity, np.int64)
        self._first_bags, self._numbers, self._bags, self._idle_steps = np.empty((4, capacity), np.int32)
        self._starts = np.empty(capacity + 2, np.int32)
        self._vectors = np.empty((capacity, self._layer.width), np.float32)
        self._one_hot_offsets = np.arange(capacity + 1)

    def read(self, keys: Keys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        state, table = self._state, self._table
        output = pooled.numpy()
        if not training and keys.offsets is None and table.try_copy_vectors(keys.values, output):
            return
        size = len(keys.values)
        if size > len(self._distinct):
            is_size_fixed = keys.offsets is None and slots is None
            self._allocate(size if is_size_fixed else size + size // 4)
        self._keys = keys
        self._offsets = self._one_hot_offsets[: size + 1] if keys.offsets is None else keys.offsets
        count = number_keys(
            keys.values, self._offsets, self._seen, self._distinct, self._first_bags, self._numbers
        )
        if training:
            bags = self._first_bags[:count]
            slots = bags % keys.slot_count if slots is None else slots[bags]
            self._rows = table.find_or_add(self._distinct[:count], slots, state.step)
            blocks, updated_at = table.blocks, table.updated_at
        else:
            blocks, updated_at, self._rows = table.find(self._distinct[:count])
        catch_up_rows(
            self._rule,
            blocks.numpy(),
            updated_at,
            self._rows,
            table.lazy_updates.sums,
            self._decays,
            state.step,
            training,
            self._vectors,
            self._idle_steps,
            torch.get_num_threads(),
        )
        pool_bags(self._vectors, self._numbers, self._offsets, output)
        self._divide_for_mean(output)

    def update(self, gradients: torch.Tensor, step_size: float) -> None:
        bag_gradients = gradients.numpy()
        self._divide_for_mean(bag_gradients)
        starts = self._starts[: len(self._rows) + 2]
        group_bags(self._numbers[: len(self._keys.values)], self._offsets, starts, self._bags)
        optimizer = self._table.optimizer
        update_rows(
            rule_for(optimizer, step_size, optimizer.ema_decay_at(self._state.step + 1)),
            self._table.blocks.numpy(),
            self._rows,
            self._idle_steps,
            starts,
            self._bags,
            bag_gradients,
            torch.get_num_threads(),
        )
        self._table.updated_at[self._rows] = self._state.step + 1

    def _divide_for_mean(self, values: np.ndarray) -> None:
        """Divides each bag's row of `values` by the bag's length, if the combiner is the mean."""
        if self._layer.combiner == "mean" and self._keys.offsets is not None:
            values /= np.maximum(np.diff(self._offsets), 1).astype(np.float32)[:, None]
