"""A saved model's table, which stays in its files. Only a batch's rows ever reach the device."""

import weakref

import numpy as np
import torch

from ctrforge.engines.embedded.tables.growing import Table
from ctrforge.optimizer import Optimizer
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.weights import TableRows


class StoredTable(Table):
    """To an embedder, it is a small table that holds just the keys that were last looked for."""

    def __init__(self, rows: TableRows, device: torch.device) -> None:
        super().__init__(rows.vectors.shape[1], Optimizer("sgd"), (), 0, 0, device)
        self.stored = StoredVectors(rows)
        self.index = weakref.proxy(self)  # a cycle would keep the files mapped until the collector runs

    def __len__(self) -> int:
        return len(self.blocks)

    def find(self, keys: np.ndarray) -> np.ndarray:
        self.blocks = torch.from_numpy(self.stored.of(keys)[:, None]).to(self.blocks.device)
        self.settled_at = np.zeros(len(keys), np.int32)
        return np.arange(len(keys))
