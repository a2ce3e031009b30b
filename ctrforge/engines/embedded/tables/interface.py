"""The interface of an embedding table.

A row's block is a `[depth, width]` matrix: the row's vector, followed by the optimizer's states for it. With
a moving average, the block ends with the average's offset: the average less the vector. The offset starts at
zero, as the states do.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ctrforge.engines.embedded.tables.lazy_updates import LazyUpdates
from ctrforge.optimizer import Optimizer

# Tables are saved and loaded in chunks, so that neither needs much memory beside the table.
ROWS_PER_CHUNK = 1 << 16
_VALUES_PER_CHUNK = 1 << 21

RowField = Literal["keys", "slots", "blocks", "updated_at"]


class RowChunk(NamedTuple):
    """Some rows on their way into a table. Optimizer states that `blocks` lacks are taken as zero."""

    keys: np.ndarray
    slots: np.ndarray
    blocks: np.ndarray
    updated_at: np.ndarray


class FoundRows(NamedTuple):
    """The result of a search for keys: key `i` has `blocks[rows[i]]`, as of step `updated_at[rows[i]]`.

    Row -1 stands for a vector of zeros. The arrays may be the table's own, and must not be changed.
    """

    blocks: torch.Tensor
    updated_at: np.ndarray
    rows: np.ndarray


class Table(ABC):
    """An embedding table, which maps int64 keys to vectors and to their optimizer states.

    Training updates row `r` in place in `blocks[r]`, and records the step in `updated_at[r]`. `lazy_updates`
    brings a row from that step to the current one.
    """

    def __init__(self, width: int, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self.lazy_updates = LazyUpdates(optimizer)
        self.blocks = torch.empty((0, optimizer.depth, width), dtype=torch.float32, device=device)
        # An int32 array, or a tensor in a table whose rows are found on the device.
        self.updated_at: Any = np.empty(0, np.int32)

    @property
    def blocks(self) -> torch.Tensor:
        return self._blocks

    @blocks.setter
    def blocks(self, blocks: torch.Tensor) -> None:
        self._blocks = blocks
        vars(self).pop("array", None)

    @functools.cached_property
    def array(self) -> np.ndarray:
        """The `blocks` of a table on the CPU, as numba's kernels take them."""
        return self.blocks.numpy()

    @abstractmethod
    def find(self, keys: np.ndarray) -> FoundRows:
        """Finds keys for scoring, without changing the table. An unknown key reads as zeros."""

    def try_copy_vectors(self, keys: np.ndarray, output: np.ndarray) -> bool:
        """Copies the keys' vectors into `output` if that is faster than `find`. Returns whether it did."""
        return False

    @abstractmethod
    def find_or_add(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        """Returns the rows in `blocks` of distinct keys, for training. A new key gets an initial vector."""

    def add_new(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        """Like `find_or_add`, for keys that `find` has just missed."""
        return self.find_or_add(keys, slots, step)

    @abstractmethod
    def add(self, rows: RowChunk, step: int) -> None:
        """Adds saved rows, whose keys the table does not hold yet."""

    @abstractmethod
    def chunks(self, field: RowField) -> Iterator[np.ndarray]:
        """Yields one field of every row as it is stored, a chunk at a time."""

    @abstractmethod
    def vectors(self, step: int) -> Iterator[np.ndarray]:
        """Yields every row's `scoring_vectors` as they stand after `step`, in the order of `chunks`."""

    def scoring_vectors(self, blocks: torch.Tensor) -> torch.Tensor:
        """Returns what up-to-date blocks are scored and saved as: their vectors, or the moving averages."""
        return blocks[:, 0] + blocks[:, -1] if self.optimizer.ema_decay else blocks[:, 0]


def chunk_slices(count: int, blocks: np.ndarray | torch.Tensor) -> Iterator[slice]:
    """Cuts `count` rows, each shaped like a row of `blocks`, into chunks of a few megabytes."""
    size = min(ROWS_PER_CHUNK, max(_VALUES_PER_CHUNK // math.prod(blocks.shape[1:]), 1))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
