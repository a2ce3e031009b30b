"""An embedding table with a row for every possible key, so that a GPU finds rows without the host."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ctrforge.engines.embedded.memory import memory_bytes, to_device
from ctrforge.engines.embedded.tables.interface import ROWS_PER_CHUNK, FoundRows, RowChunk, RowField, Table
from ctrforge.engines.embedded.tables.key_kernels import draw_rows
from ctrforge.errors import SettingsError
from ctrforge.graph.summary import bytes_text
from ctrforge.optimizer import Optimizer

_REMEDY = "Leave --kernels out: the reference path holds only the keys that it sees."


class DirectTable(Table):
    """A table that allocates all its rows at the start, and computes a key's row instead of hashing it.

    `ranges` are this rank's keys in each slot. `updated_at` is -1 for a row that was never trained, and such
    a row is not saved.
    """

    updated_at: torch.Tensor

    def __init__(
        self,
        width: int,
        optimizer: Optimizer,
        initial_limits: Sequence[float],
        stream: int,
        capacity: int | None,
        device: torch.device,
        ranges: Sequence[range],
    ) -> None:
        super().__init__(width, optimizer, device)
        self._device = device
        self.first_key = ranges[0].start
        self._first_keys = np.array([keys.start for keys in ranges])
        self._first_rows = np.cumsum([0, *map(len, ranges)])
        self._stride = max(keys.step for keys in ranges)
        count = int(self._first_rows[-1])
        shape = count, optimizer.depth, width
        if capacity is not None and count > capacity:
            raise SettingsError(
                f"--kernels triton reserves all {count:,} rows, which is more than the workspace holds.",
                _REMEDY,
            )
        needed = 4 * count * (shape[1] * width + 2)
        if needed > memory_bytes(device):
            raise SettingsError(
                f"--kernels triton reserves {bytes_text(needed)}, more than {device} has.", _REMEDY
            )
        self.blocks = torch.zeros(shape, dtype=torch.float32, device=device)
        self.updated_at = torch.full((count,), -1, dtype=torch.int32, device=device)
        for start in range(0, count, ROWS_PER_CHUNK):
            keys, slots = self._keys_and_slots(np.arange(start, min(start + ROWS_PER_CHUNK, count)))
            vectors = np.empty((len(keys), width), np.float32)
            draw_rows(keys, np.array(initial_limits)[slots], stream, vectors)
            self.blocks[start : start + len(keys), 0] = torch.from_numpy(vectors)

    def find(self, keys: np.ndarray) -> FoundRows:
        rows = self._rows_in_any_slot(keys)
        on_device = to_device(np.maximum(rows, 0), self._device)
        updated_at = self.updated_at[on_device].cpu().numpy()
        is_trained = (rows >= 0) & (updated_at >= 0)
        return FoundRows(self.blocks[on_device], updated_at, np.where(is_trained, np.arange(len(keys)), -1))

    def find_or_add(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        return self.rows_of(keys, slots)

    def add(self, rows: RowChunk, step: int) -> None:
        positions = self._rows_in_any_slot(rows.keys)  # the files of a table sharded by key record no slots
        if (positions < 0).any():
            raise SettingsError("the model has keys beyond the slot sizes.", _REMEDY)
        on_device = to_device(positions, self._device)
        self.blocks[on_device, : rows.blocks.shape[1]] = to_device(rows.blocks, self._device)
        self.updated_at[on_device] = to_device(rows.updated_at, self._device)

    def chunks(self, field: RowField) -> Iterator[np.ndarray]:
        for rows in self._trained_rows():
            if field in ("keys", "slots"):
                keys, slots = self._keys_and_slots(rows.cpu().numpy())
                yield keys if field == "keys" else slots
            else:
                yield getattr(self, field)[rows].cpu().numpy()

    def vectors(self, step: int) -> Iterator[np.ndarray]:
        for rows in self._trained_rows():
            blocks = self.blocks[rows]
            self.lazy_updates.catch_up(blocks, self.updated_at[rows].cpu().numpy(), step)
            yield self.scoring_vectors(blocks).cpu().numpy()

    def rows_of(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Computes the rows of keys whose slots are known."""
        return self._first_rows[slots] + (keys - self._first_keys[slots]) // self._stride

    def _rows_in_any_slot(self, keys: np.ndarray) -> np.ndarray:
        """Computes the rows of keys whose slots are unknown. A key beyond the slot sizes gets row -1."""
        held = np.flatnonzero(np.diff(self._first_rows))
        slots = held[np.searchsorted(self._first_keys[held], keys, "right") - 1]
        rows = self.rows_of(keys, slots)
        return np.where((keys < self._first_keys[slots]) | (rows >= self._first_rows[slots + 1]), -1, rows)

    def _keys_and_slots(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slots = np.searchsorted(self._first_rows, rows, "right") - 1
        return self._first_keys[slots] + (rows - self._first_rows[slots]) * self._stride, slots

    def _trained_rows(self) -> Iterator[torch.Tensor]:
        """Yields the numbers of the rows that have been trained, a chunk at a time."""
        for start in range(0, len(self.blocks), ROWS_PER_CHUNK):
            yield start + (self.updated_at[start : start + ROWS_PER_CHUNK] >= 0).nonzero()[:, 0]
