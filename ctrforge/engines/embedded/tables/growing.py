"""An embedding table that maps any int64 key to a row, and grows with the keys it sees."""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.tables.interface import FoundRows, RowChunk, RowField, Table, chunk_slices
from ctrforge.engines.embedded.tables.key_kernels import draw_rows, find_rows, insert_keys
from ctrforge.engines.embedded.tables.pages import enlarged, new_pages
from ctrforge.errors import EngineError, SettingsError
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import TableRows


def power_of_two(at_least: int) -> int:
    """Returns the smallest power of two that is at least `at_least`, and at least 2."""
    return 1 << max(at_least - 1, 1).bit_length()


class KeyIndex:
    """A hash map from keys to rows, which numbers the keys in the order in which they are added."""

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
        """Returns each key's row, or -1 for an unknown key."""
        rows = np.empty(len(keys), np.int64)
        find_rows(self._buckets, keys, rows)
        return rows

    def append(self, new_keys: np.ndarray) -> None:
        """Gives the next rows to keys that the index does not hold yet."""
        start = self._count
        self._count += len(new_keys)
        self._keys = _with_capacity(self._keys, start, self._count)
        self._keys[start : self._count] = new_keys
        if 3 * self._count > 2 * len(self._buckets):
            self._rebuild()
        else:
            insert_keys(self._buckets, new_keys, start)

    def _rebuild(self) -> None:
        """Inserts all keys into new buckets, of which at least half stay free."""
        self._buckets = np.zeros((power_of_two(2 * self._count + 16), 2), np.int64)
        insert_keys(self._buckets, self.keys, 0)


def _with_capacity(array: np.ndarray, used: int, needed: int) -> np.ndarray:
    """Returns `array`, or a larger copy of its `used` rows if it has fewer than `needed`.

    Spare rows take no memory until they are written.
    """
    if needed <= len(array):
        return array
    larger = np.empty((2 * needed, *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger


class GrowingTable(Table):
    """A table that holds only the keys that it has seen, in a hash map, as HugeCTR's tables do.

    A new key's vector is uniform within its slot's entry of `initial_limits`, drawn from the random `stream`.
    `capacity` is the most keys that the table may hold.
    """

    def __init__(
        self,
        width: int,
        optimizer: Optimizer,
        initial_limits: Sequence[float],
        stream: int,
        capacity: int | None,
        device: torch.device,
    ) -> None:
        super().__init__(width, optimizer, device)
        self.index = KeyIndex(np.empty(0, np.int64))
        self._pages: mmap.mmap | None = None
        self.slots = np.empty(0, np.int32)
        self._initial_limits = np.array(initial_limits)
        self._stream = stream
        self._capacity = capacity

    def __len__(self) -> int:
        return len(self.index)

    def load(self, rows: TableRows, step: int) -> None:
        """Replaces all rows, and clears their optimizer state. If a key repeats, its last row is used."""
        self._check_capacity(len(rows.keys), step)
        blocks = rows.vectors[:, None]
        if self.optimizer.depth > 1:
            blocks = np.pad(blocks, [(0, 0), (0, self.optimizer.depth - 1), (0, 0)])
        self.index = KeyIndex(rows.keys)
        self.blocks = self.blocks.new_empty(0)  # frees the old rows first
        self._pages = None
        self.blocks = torch.from_numpy(blocks).to(self.blocks.device)
        self.updated_at = np.full(len(rows.keys), step, np.int32)
        self.slots = np.zeros(len(rows.keys), np.int32) if rows.slots is None else rows.slots.astype(np.int32)

    def chunks(self, field: RowField) -> Iterator[np.ndarray]:
        values = self.index.keys if field == "keys" else getattr(self, field)[: len(self)]
        for rows in chunk_slices(len(self), self.blocks):
            chunk = values[rows]
            yield chunk.cpu().numpy() if isinstance(chunk, torch.Tensor) else chunk

    def vectors(self, step: int) -> Iterator[np.ndarray]:
        return self.current_values(np.arange(len(self)), step)

    def current_values(self, rows: np.ndarray, step: int, depth: int = 0) -> Iterator[np.ndarray]:
        """Yields the rows' `scoring_vectors` as they stand after `step`, a chunk at a time.

        With a `depth` above 0, it yields that optimizer state instead of the vectors.
        """
        for chunk in chunk_slices(len(rows), self.blocks):
            blocks = self.blocks.index_select(0, to_device(rows[chunk], self.blocks.device))
            self.lazy_updates.catch_up(blocks, self.updated_at[rows[chunk]], step)
            yield (blocks[:, depth] if depth else self.scoring_vectors(blocks)).cpu().numpy()

    def _check_capacity(self, count: int, step: int) -> None:
        if self._capacity is not None and count > self._capacity:
            raise SettingsError(
                f"step {step + 1} needs {count:,} keys in a table, but its workspace has room for "
                f"{self._capacity:,}.",
                "Raise --workspace_size_per_gpu, or a script's workspace_size_per_gpu_in_mb.",
            )

    def find(self, keys: np.ndarray) -> FoundRows:
        return FoundRows(self.blocks, self.updated_at, self.index.find(keys))

    def find_or_add(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        rows = self.index.find(keys)
        new = np.flatnonzero(rows < 0)
        if len(new):
            rows[new] = self.add_new(keys[new], slots[new], step)
        return rows

    def add_new(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        start = len(self)
        vectors = self.initial_vectors(keys, slots)
        self.add(RowChunk(keys, slots, vectors[:, None], np.full(len(keys), step, np.int32)), step)
        return np.arange(start, start + len(keys))

    def initial_vectors(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Returns the vectors that keys of these slots start with, without adding them."""
        vectors = np.empty((len(keys), self.blocks.shape[2]), np.float32)
        draw_rows(keys, self._initial_limits[slots], self._stream, vectors)
        return vectors

    def add(self, rows: RowChunk, step: int) -> None:
        start = len(self)
        stop = start + len(rows.keys)
        depth = rows.blocks.shape[1]
        self._check_capacity(stop, step)
        self._reserve(start, stop)
        self.index.append(rows.keys)
        self.slots = _with_capacity(self.slots, start, stop)
        self.slots[start:stop] = rows.slots
        self.updated_at = _with_capacity(self.updated_at, start, stop)
        self.updated_at[start:stop] = rows.updated_at
        # Most steps add a few rows, for which numpy's indexing is several times as fast as PyTorch's.
        is_cpu = self.blocks.is_cpu
        blocks: Any = self.array if is_cpu else self.blocks
        blocks[start:stop, :depth] = rows.blocks if is_cpu else to_device(rows.blocks, self.blocks.device)
        blocks[start:stop, depth:] = 0

    def _reserve(self, used: int, needed: int) -> None:
        """Makes `blocks` hold at least `needed` rows, and keeps the first `used` ones."""
        if needed <= self.blocks.shape[0]:
            return
        if self.blocks.is_cpu:
            self._enlarge_on_cpu(used, 2 * needed)
        else:
            self._enlarge_on_gpu(used, needed)

    def _enlarge_on_gpu(self, used: int, needed: int) -> None:
        """Reallocates `blocks` by way of the host's memory, so that the GPU never holds two copies."""
        shape = self.blocks.shape[1:]
        on_host = self.blocks[:used].cpu()
        self.blocks = self.blocks.new_empty((0, *shape))
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info(self.blocks.device)[0] // (shape.numel() * on_host.element_size())
        # Spare rows take at most half of the memory that is left, because a step needs memory too.
        spare = min(needed // 4, max(room - needed, 0) // 2)
        try:
            self.blocks = self.blocks.new_empty((min(needed + spare, self._capacity or 2 * needed), *shape))
        except torch.OutOfMemoryError:
            self.blocks = self.blocks.new_empty((used, *shape))  # so that the model can still be saved
            raise
        finally:
            self.blocks[:used] = on_host

    def _enlarge_on_cpu(self, used: int, rows: int) -> None:
        """Enlarges `blocks` to `rows` rows in mapped memory, which Linux can resize without a copy."""
        shape = self.blocks.shape[1:]
        row_bytes = shape.numel() * self.blocks.element_size()
        try:
            if self._pages is None:
                self._pages = new_pages(rows * row_bytes, self.blocks[:used].numpy())
            else:
                self.blocks = self.blocks.new_empty((0, *shape))  # a view would keep the pages from moving
                self._pages = enlarged(self._pages, rows * row_bytes)
        except OSError as error:
            raise EngineError(
                f"a table of {used:,} keys has outgrown the memory.", "Use fewer ids, or more machines."
            ) from error
        finally:
            if self._pages is not None:
                values = np.frombuffer(self._pages, np.float32, len(self._pages) // row_bytes * shape.numel())
                self.blocks = torch.from_numpy(values).view(-1, *shape)
