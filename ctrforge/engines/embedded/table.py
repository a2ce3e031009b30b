"""An embedding table that maps any int64 key to a row, and grows with the keys it sees."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ctrforge.engines.embedded.deferred import DeferredSteps
from ctrforge.engines.embedded.kernels.keys import draw_rows, find_rows, insert_keys
from ctrforge.errors import SettingsError
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import TableRows

_ROWS_PER_PIECE = 1 << 16


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 1).bit_length()


class KeyIndex:
    """Gives keys consecutive rows in the order of their arrival."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = keys
        self._count = len(keys)
        self._rebuild()

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> np.ndarray:
        return self._keys[: self._count]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1."""
        rows = np.empty(len(keys), np.int64)
        find_rows(self._buckets, keys, rows)
        return rows

    def append(self, new_keys: np.ndarray) -> None:
        start, self._count = self._count, self._count + len(new_keys)
        self._keys = grown(self._keys, start, self._count)
        self._keys[start : self._count] = new_keys
        if 3 * self._count > 2 * len(self._buckets):
            self._rebuild()
        else:
            insert_keys(self._buckets, new_keys, start)

    def _rebuild(self) -> None:
        self._buckets = np.zeros((power_of_two(2 * self._count + 16), 2), np.int64)
        insert_keys(self._buckets, self.keys, 0)


def grown(array: np.ndarray, used: int, needed: int) -> np.ndarray:
    """An array with room for `needed` rows. Spare rows take no memory until they are written."""
    if needed <= len(array):
        return array
    larger = np.empty((2 * needed, *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger


class Table:
    """Row `r` has `blocks[r]`: its weights and the optimizer's states, as of step `settled_at[r]`."""

    def __init__(
        self,
        width: int,
        optimizer: Optimizer,
        initial_limits: Sequence[float],
        stream: int,
        capacity: int | None,
        device: torch.device,
    ) -> None:
        self.optimizer = optimizer
        self.deferred = DeferredSteps(optimizer)
        self.index = KeyIndex(np.empty(0, np.int64))
        self.blocks = torch.empty((0, 1 + optimizer.state_count, width), dtype=torch.float32, device=device)
        self.settled_at = np.empty(0, np.int32)
        self.slots = np.empty(0, np.int32)
        self._initial_limits = np.array(initial_limits)
        self._stream = stream
        self._capacity = capacity

    def __len__(self) -> int:
        return len(self.index)

    def load(self, rows: TableRows, step: int) -> None:
        """Replaces all rows, and clears their optimizer state. Of equal keys, the last counts."""
        blocks = rows.vectors[:, None]
        if self.optimizer.state_count:
            blocks = np.pad(blocks, [(0, 0), (0, self.optimizer.state_count), (0, 0)])
        self.replace_rows(rows.keys, rows.slots, blocks, np.full(len(rows.keys), step, np.int32), step)

    def replace_rows(
        self,
        keys: np.ndarray,
        slots: np.ndarray | None,
        blocks: np.ndarray,
        settled_at: np.ndarray,
        step: int,
    ) -> None:
        self._check_room(len(keys), step)
        self.index = KeyIndex(keys)
        self.blocks = torch.from_numpy(blocks).to(self.blocks.device)
        self.settled_at = settled_at
        self.slots = np.zeros(len(keys), np.int32) if slots is None else slots.astype(np.int32)

    def settled_blocks(self, rows: np.ndarray, step: int) -> torch.Tensor:
        """A copy of the rows as they stand after `step`."""
        blocks = self.blocks.index_select(0, torch.from_numpy(rows).to(self.blocks.device))
        self.deferred.settle(blocks, self.settled_at[rows], step)
        return blocks

    def settled_values(self, rows: np.ndarray, step: int, depth: int = 0) -> Iterator[np.ndarray]:
        """The rows' weights, or at a `depth` one of their optimizer states, a piece at a time."""
        for start in range(0, len(rows), _ROWS_PER_PIECE):
            yield self.settled_blocks(rows[start : start + _ROWS_PER_PIECE], step)[:, depth].cpu().numpy()

    def _check_room(self, count: int, step: int) -> None:
        if self._capacity is not None and count > self._capacity:
            raise SettingsError(
                f"step {step + 1} needs {count:,} keys in a table, but its workspace has room for "
                f"{self._capacity:,}. Raise --workspace_size_per_gpu, "
                "or a script's workspace_size_per_gpu_in_mb."
            )

    def admit(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        """The rows of distinct keys, new ones being added as of `step`."""
        rows = self.index.find(keys)
        new = np.flatnonzero(rows < 0)
        if len(new):
            rows[new] = np.arange(len(self), len(self) + len(new))
            self._append(keys[new], slots[new], step)
        return rows

    def _append(self, keys: np.ndarray, slots: np.ndarray, step: int) -> None:
        start, stop = len(self), len(self) + len(keys)
        self._check_room(stop, step)
        self.index.append(keys)
        self.slots = grown(self.slots, start, stop)
        self.slots[start:stop] = slots
        self.settled_at = grown(self.settled_at, start, stop)
        self.settled_at[start:stop] = step
        self._reserve(start, stop)

        vectors = np.empty((len(keys), self.blocks.shape[2]), np.float32)
        draw_rows(keys, self._initial_limits[slots], self._stream, vectors)
        self.blocks[start:stop, 0] = torch.from_numpy(vectors)
        self.blocks[start:stop, 1:] = 0

    def _reserve(self, used: int, needed: int) -> None:
        if self.blocks.is_cpu:  # numpy asks for huge pages, which speeds up scattered reads
            self.blocks = torch.from_numpy(grown(self.blocks.numpy(), used, needed))
        elif needed > len(self.blocks):
            spare = self.blocks.new_empty((needed + needed // 2 - used, *self.blocks.shape[1:]))
            self.blocks = torch.cat([self.blocks[:used], spare])
