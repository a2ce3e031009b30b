"""A read-only embedding table that stays in a saved model's files."""

from collections.abc import Iterator

import numpy as np
import torch

from ctrforge.engines.embedded.tables.interface import FoundRows, RowChunk, RowField, Table
from ctrforge.optimizer import Optimizer
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.weights import TableRows

_ONLY_FOR_SCORING = "a stored table is only for scoring"


class StoredTable(Table):
    """A saved model's table, memory-mapped for scoring. Only the rows of one batch reach the device."""

    def __init__(self, rows: TableRows, device: torch.device) -> None:
        super().__init__(rows.vectors.shape[1], Optimizer("sgd"), device)  # SGD has no states
        self._vectors = StoredVectors(rows)

    def find(self, keys: np.ndarray) -> FoundRows:
        blocks = torch.from_numpy(self._vectors.of(keys)[:, None]).to(self.blocks.device)
        return FoundRows(blocks, np.zeros(len(keys), np.int32), np.arange(len(keys)))

    def try_copy_vectors(self, keys: np.ndarray, output: np.ndarray) -> bool:
        self._vectors.of(keys, output)
        return True

    def find_or_add(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        raise NotImplementedError(_ONLY_FOR_SCORING)

    def add(self, rows: RowChunk, step: int) -> None:
        raise NotImplementedError(_ONLY_FOR_SCORING)

    def chunks(self, field: RowField) -> Iterator[np.ndarray]:
        raise NotImplementedError(_ONLY_FOR_SCORING)

    def vectors(self, step: int) -> Iterator[np.ndarray]:
        raise NotImplementedError(_ONLY_FOR_SCORING)
