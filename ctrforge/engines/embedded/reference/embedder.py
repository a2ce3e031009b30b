"""The embedding lookup and update in plain PyTorch."""

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.embedder import Bags
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.reference.optimizers import l2_strength, optimizer_step
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.interface import Table
from ctrforge.graph.layers.embedding import Embedding


class ReferenceEmbedder:
    """An `Embedder` that copies a batch's rows out of the table, updates the copy, and writes it back."""

    def __init__(self, state: State, table: Table, layer: Embedding) -> None:
        self._state = state
        self._table = table
        self._layer = layer

    def read(self, keys: Keys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        table, step, device = self._table, self._state.step, self._state.device
        self._bags = bags = Bags(keys, self._layer.combiner, device, slots)
        if training:
            self._rows = rows = table.find_or_add(bags.keys, bags.slots, step)
            blocks, updated_at = table.blocks, table.updated_at
        else:
            blocks, updated_at, rows = table.find(bags.keys)
        known = np.flatnonzero(rows >= 0)
        self._blocks = blocks.index_select(0, to_device(rows[known], device))
        table.lazy_updates.catch_up(self._blocks, updated_at[rows[known]], step)
        vectors = pooled.new_zeros((len(rows), self._layer.width))
        found = self._blocks[:, 0] if training else table.scoring_vectors(self._blocks)
        vectors.index_copy_(0, to_device(known, device), found)
        bags.pool(vectors, pooled)

    def update(self, gradients: torch.Tensor, step_size: float) -> None:
        table, optimizer, device = self._table, self._table.optimizer, self._state.device
        step = self._state.step + 1
        weights = self._blocks[:, 0]
        merged = self._bags.key_gradients(gradients)
        if optimizer.embedding_l2:
            steps = to_device(step - table.updated_at[self._rows], device)
            merged += l2_strength(optimizer, steps, step_size)[:, None] * weights
        if optimizer.ema_decay:
            before = weights.clone()
            optimizer_step(optimizer, self._blocks[:, :-1], merged, step_size)
            self._blocks[:, -1].sub_(weights - before).mul_(optimizer.ema_decay_at(step))
        else:
            optimizer_step(optimizer, self._blocks, merged, step_size)
        table.blocks.index_copy_(0, to_device(self._rows, device), self._blocks)
        table.updated_at[self._rows] = step
