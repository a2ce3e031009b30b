"""The embedding lookup and update as numba kernels. Their cost follows the batch, not the table's size."""

import functools

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.cpu.distinct_keys import DistinctKeys
from ctrforge.engines.embedded.cpu.kernels.routing import pool_bags
from ctrforge.engines.embedded.cpu.kernels.updates import catch_up_rows, decays_for, rule_for, update_rows
from ctrforge.engines.embedded.cpu.threads import thread_count
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.interface import Table
from ctrforge.graph.layers.embedding import Embedding


class NumbaEmbedder:
    """An `Embedder` for a CPU, which reads each distinct key's row once and updates it once, in place."""

    def __init__(self, state: State, table: Table, layer: Embedding) -> None:
        self._state = state
        self._table = table
        self._layer = layer
        self._rule = rule_for(table.optimizer, 0.0, table.optimizer.ema_decay)
        self._decays = decays_for(self._rule)
        # Steps reuse two buffers, and a call into PyTorch is slow once a step has emptied the caches.
        self._array_of = functools.lru_cache(maxsize=2)(torch.Tensor.numpy)
        self._allocate(0)

    def _allocate(self, capacity: int) -> None:
        """Allocates the kernels' scratch arrays for batches of up to `capacity` keys."""
        self._distinct = DistinctKeys(capacity)
        self._idle_steps = np.empty(capacity, np.int32)
        self._vectors = np.empty((capacity, self._layer.width), np.float32)
        self._one_hot_offsets = np.arange(capacity + 1)

    def read(self, keys: Keys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        state, table = self._state, self._table
        output = self._array_of(pooled)
        if not training and keys.offsets is None and table.try_copy_vectors(keys.values, output):
            return
        size = len(keys.values)
        if size > self._distinct.capacity:
            is_size_fixed = keys.offsets is None and slots is None
            self._allocate(size if is_size_fixed else size + size // 4)
        self._keys = keys
        self._offsets = self._one_hot_offsets[: size + 1] if keys.offsets is None else keys.offsets
        threads = thread_count()
        self._distinct.find(keys.values, self._offsets, threads)
        if training:
            self._rows = self._find_or_add(slots)
            blocks, updated_at = table.array, table.updated_at
        else:
            found, updated_at, self._rows = table.find(self._distinct.keys)
            blocks = found.numpy()
        catch_up_rows(
            self._rule,
            blocks,
            updated_at,
            self._rows,
            table.lazy_updates.sums,
            self._decays,
            state.step,
            training,
            self._vectors,
            self._idle_steps,
            threads,
        )
        pool_bags(self._vectors, self._distinct.numbers, self._offsets, output)
        self._divide_for_mean(output)

    def _find_or_add(self, slots: np.ndarray | None) -> np.ndarray:
        """Returns each distinct key's row. New keys get their rows in the batch's order."""
        keys = self._distinct.keys
        rows = self._table.find(keys).rows
        (new,) = (rows < 0).nonzero()
        if len(new):
            new, bags = self._distinct.in_batch_order(new)
            new_slots = bags % self._keys.slot_count if slots is None else slots[bags]
            rows[new] = self._table.add_new(keys[new], new_slots, self._state.step)
        return rows

    def update(self, gradients: torch.Tensor, step_size: float) -> None:
        bag_gradients = self._array_of(gradients)
        self._divide_for_mean(bag_gradients)
        optimizer = self._table.optimizer
        update_rows(
            rule_for(optimizer, step_size, optimizer.ema_decay_at(self._state.step + 1)),
            self._table.array,
            self._table.updated_at,
            self._state.step + 1,
            self._rows,
            self._idle_steps,
            *self._distinct.grouped_bags(),
            bag_gradients,
            thread_count(),
        )

    def _divide_for_mean(self, values: np.ndarray) -> None:
        """Divides each bag's row of `values` by the bag's length, if the combiner is the mean."""
        if self._layer.combiner == "mean" and self._keys.offsets is not None:
            values /= np.maximum(np.diff(self._offsets), 1).astype(np.float32)[:, None]
