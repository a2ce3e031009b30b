"""The sparse part of a step, and its reference form."""

from typing import Any, Protocol

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.reference.optimizers import optimizer_step
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.growing import Table
from ctrforge.graph.layers.embedding import Embedding


class Embedder(Protocol):
    """Vectors and gradients have one row for each cell."""

    def read(self, keys: Any, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        """Fills in `pooled`. `slots` has each cell's slot, where the cells aren't laid out row by row."""

    def update(self, gradients: torch.Tensor, step_size: Any) -> None:
        """Follows a `read` in training, and may overwrite the gradients."""


class Bags:
    """A batch's distinct keys, and the way from their vectors to the cells' and back."""

    def __init__(
        self, keys: Keys, combiner: str, device: torch.device, slots: np.ndarray | None = None
    ) -> None:
        self.keys, first, numbers = np.unique(keys.values, return_index=True, return_inverse=True)
        lengths = np.diff(keys.cell_offsets())
        cells = np.repeat(np.arange(len(lengths)), lengths)
        self.slots = cells[first] % keys.slot_count if slots is None else slots[cells[first]]
        self._numbers, self._cells = to_device(numbers, device), to_device(cells, device)
        divisors = np.maximum(lengths, 1).astype(np.float32)[:, None]
        self._divisors = to_device(divisors, device) if combiner == "mean" else 1

    def pool(self, vectors: torch.Tensor, pooled: torch.Tensor) -> None:
        pooled.zero_().index_add_(0, self._cells, vectors.index_select(0, self._numbers)).div_(self._divisors)

    def merge(self, gradients: torch.Tensor) -> torch.Tensor:
        merged = gradients.new_zeros((len(self.keys), gradients.shape[1]))
        return merged.index_add_(0, self._numbers, (gradients / self._divisors).index_select(0, self._cells))


class ReferenceEmbedder:
    def __init__(self, state: State, table: Table, layer: Embedding) -> None:
        self._state, self._table, self._layer = state, table, layer

    def read(self, keys: Keys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        table, step, device = self._table, self._state.step, self._state.device
        self._cells = cells = Bags(keys, self._layer.combiner, device, slots)
        rows = table.admit(cells.keys, cells.slots, step) if training else table.index.find(cells.keys)
        known = np.flatnonzero(rows >= 0)
        self._rows, self._blocks = rows, table.current_blocks(rows[known], step)
        vectors = pooled.new_zeros((len(rows), self._layer.width))
        cells.pool(vectors.index_copy_(0, to_device(known, device), self._blocks[:, 0]), pooled)

    def update(self, gradients: torch.Tensor, step_size: float) -> None:
        table = self._table
        optimizer_step(table.optimizer, self._blocks, self._cells.merge(gradients), step_size)
        table.blocks.index_copy_(0, to_device(self._rows, self._state.device), self._blocks)
        table.settled_at[self._rows] = self._state.step + 1
