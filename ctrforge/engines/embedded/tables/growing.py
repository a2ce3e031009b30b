"""An embedding table that maps any int64 key to a row, and grows with the keys it sees."""

import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.tables.key_kernels import draw_rows, find_rows, insert_keys
from ctrforge.engines.embedded.tables.lazy_updates import LazyUpdates
from ctrforge.engines.embedded.tables.pages import enlarged, new_pages
from ctrforge.errors import EngineError, SettingsError
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import TableRows

ROWS_PER_PIECE, _VALUES_PER_PIECE = 1 << 16, 1 << 21
Column = Literal["keys", "slots", "blocks", "settled_at"]


class Rows(NamedTuple):
    """Optimizer states that `blocks` lacks are zero."""

    keys: np.ndarray
    slots: np.ndarray
    blocks: np.ndarray
    settled_at: np.ndarray


def pieces_of(count: int, blocks: np.ndarray | torch.Tensor) -> Iterator[slice]:
    """Cuts `count` rows, shaped as in `blocks`, into pieces that are small beside a table."""
    step = min(ROWS_PER_PIECE, max(_VALUES_PER_PIECE // math.prod(blocks.shape[1:]), 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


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
        self.lazy_updates = LazyUpdates(optimizer)
        self.index = KeyIndex(np.empty(0, np.int64))
        self.blocks = torch.empty((0, 1 + optimizer.state_count, width), dtype=torch.float32, device=device)
        self._pages: mmap.mmap | None = None
        self.settled_at = np.empty(0, np.int32)
        self.slots = np.empty(0, np.int32)
        self._initial_limits = np.array(initial_limits)
        self._stream = stream
        self._capacity = capacity

    def __len__(self) -> int:
        return len(self.index)

    def load(self, rows: TableRows, step: int) -> None:
        """Replaces all rows, and clears their optimizer state. Of equal keys, the last counts."""
        self._check_room(len(rows.keys), step)
        blocks = rows.vectors[:, None]
        if self.optimizer.state_count:
            blocks = np.pad(blocks, [(0, 0), (0, self.optimizer.state_count), (0, 0)])
        self.index = KeyIndex(rows.keys)
        self.blocks, self._pages = self.blocks.new_empty(0), None  # the old rows make room first
        self.blocks = torch.from_numpy(blocks).to(self.blocks.device)
        self.settled_at = np.full(len(rows.keys), step, np.int32)
        self.slots = np.zeros(len(rows.keys), np.int32) if rows.slots is None else rows.slots.astype(np.int32)

    def pieces(self, column: Column) -> Iterator[np.ndarray]:
        values = self.index.keys if column == "keys" else getattr(self, column)[: len(self)]
        for rows in pieces_of(len(self), self.blocks):
            piece = values[rows]
            yield piece.cpu().numpy() if isinstance(piece, torch.Tensor) else piece

    def vectors(self, step: int) -> Iterator[np.ndarray]:
        return self.current_values(np.arange(len(self)), step)

    def current_blocks(self, rows: np.ndarray, step: int) -> torch.Tensor:
        """A copy of the rows as they stand after `step`."""
        blocks = self.blocks.index_select(0, to_device(rows, self.blocks.device))
        self.lazy_updates.catch_up(blocks, self.settled_at[rows], step)
        return blocks

    def current_values(self, rows: np.ndarray, step: int, depth: int = 0) -> Iterator[np.ndarray]:
        """The rows' weights, or at a `depth` one of their optimizer states, a piece at a time."""
        for piece in pieces_of(len(rows), self.blocks):
            yield self.current_blocks(rows[piece], step)[:, depth].cpu().numpy()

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
            vectors = np.empty((len(new), self.blocks.shape[2]), np.float32)
            draw_rows(keys[new], self._initial_limits[slots[new]], self._stream, vectors)
            self.add(Rows(keys[new], slots[new], vectors[:, None], np.full(len(new), step, np.int32)), step)
        return rows

    def add(self, rows: Rows, step: int) -> None:
        start, stop, depth = len(self), len(self) + len(rows.keys), rows.blocks.shape[1]
        self._check_room(stop, step)
        self._reserve(start, stop)
        self.index.append(rows.keys)
        self.slots = grown(self.slots, start, stop)
        self.slots[start:stop] = rows.slots
        self.settled_at = grown(self.settled_at, start, stop)
        self.settled_at[start:stop] = rows.settled_at
        self.blocks[start:stop, :depth] = to_device(rows.blocks, self.blocks.device)
        self.blocks[start:stop, depth:] = 0

    def _reserve(self, used: int, needed: int) -> None:
        if needed <= len(self.blocks):
            return
        if self.blocks.is_cpu:
            return self._enlarge(used, 2 * needed)
        self._enlarge_on_gpu(used, needed)

    def _enlarge_on_gpu(self, used: int, needed: int) -> None:
        """The rows wait in the host's memory, so that the GPU never holds two copies of the table."""
        shape, waiting = self.blocks.shape[1:], self.blocks[:used].cpu()
        self.blocks = self.blocks.new_empty((0, *shape))
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info(self.blocks.device)[0] // (shape.numel() * waiting.element_size())
        # Spare rows take at most half of the memory that is left, because a step needs memory too.
        spare = min(needed // 4, max(room - needed, 0) // 2)
        try:
            self.blocks = self.blocks.new_empty((min(needed + spare, self._capacity or 2 * needed), *shape))
        except torch.OutOfMemoryError:
            self.blocks = self.blocks.new_empty((used, *shape))  # so that the model can still be saved
            raise
        finally:
            self.blocks[:used] = waiting

    def _enlarge(self, used: int, rows: int) -> None:
        shape = self.blocks.shape[1:]
        row_bytes = shape.numel() * self.blocks.element_size()
        try:
            if self._pages is None:
                self._pages = new_pages(rows * row_bytes, self.blocks[:used].numpy())
            else:
                self.blocks = self.blocks.new_empty((0, *shape))  # a view would keep them from moving
                self._pages = enlarged(self._pages, rows * row_bytes)
        except OSError as error:
            raise EngineError(
                f"a table of {used:,} keys has outgrown the memory. Use fewer ids, or more machines."
            ) from error
        finally:
            if self._pages is not None:
                values = np.frombuffer(self._pages, np.float32, len(self._pages) // row_bytes * shape.numel())
                self.blocks = torch.from_numpy(values).view(-1, *shape)
