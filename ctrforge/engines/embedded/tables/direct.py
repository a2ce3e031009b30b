"""An embedding table with a row for every possible key, so that a GPU finds rows without the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.memory import memory_bytes, to_device
from ctrforge.engines.embedded.tables.interface import (
    ROWS_PER_CHUNK,
    FoundRows,
    RowChunk,
    RowField,
    Table,
    chunk_slices,
)
from ctrforge.engines.embedded.tables.shards import Shards
from ctrforge.errors import SettingsError
from ctrforge.graph.summary import bytes_text
from ctrforge.optimizer import Optimizer

_REMEDY = "Leave --kernels out: the reference path holds only the keys that it sees."


@dataclass(frozen=True)
class SlotRanges:
    """The keys that one table's slots can hold, and the form in which a batch brings them."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    has_lists: bool
    key_type: np.dtype

    @classmethod
    def of(cls, schema: Schema) -> list["SlotRanges"]:
        """Returns the ranges of each table of a model's schema."""
        return [
            cls(
                offsets,
                sizes,
                any(slot.is_list or slot.position is not None for slot in slots),
                np.dtype(np.int32 if max(offsets) + max(sizes) < 2**31 else np.int64),
            )
            for offsets, sizes, slots in zip(schema.offsets, schema.slot_sizes, schema.sparse, strict=True)
        ]

    def of_rank(self, shards: Shards, rank: int) -> list[range]:
        """Returns for each slot the keys that a rank holds."""
        return shards.ranges(rank, self.offsets, self.sizes)


def reserved_bytes(rows: int, width: int, optimizer: Optimizer) -> int:
    """Returns the memory of a table of so many rows, with its embedder's four bytes for each."""
    return 4 * rows * (optimizer.depth * width + 2)


class DirectTable(Table):
    """A table that allocates all its rows at the start, and computes a key's row instead of hashing it.

    `ranges` are this rank's keys in each slot. The row of a key in slot `s` is `key + shifts[s]`, divided by
    the ranges' step. `updated_at` is -1 for a row that was never trained, and such a row is not saved.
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
        slots: SlotRanges,
        ranges: Sequence[range],
    ) -> None:
        super().__init__(width, optimizer, device)
        self._device = device
        # Whether `add` was given keys beyond the slot sizes, which leaves the table incomplete.
        self.has_refused_keys = False
        self.has_lists, self.key_type = slots.has_lists, slots.key_type
        self._first_keys = np.array([keys.start for keys in ranges])
        self._first_rows = np.cumsum([0, *map(len, ranges)])
        self._stride = max(keys.step for keys in ranges)
        self.shifts = self._first_rows[:-1] * self._stride - self._first_keys
        count = int(self._first_rows[-1])
        if capacity is not None and count > capacity:
            raise SettingsError(
                f"--kernels triton reserves all {count:,} rows, which is more than the workspace holds.",
                _REMEDY,
            )
        needed = reserved_bytes(count, width, optimizer)
        if needed > memory_bytes(device):
            raise SettingsError(
                f"--kernels triton reserves {bytes_text(needed)}, more than {device} has.", _REMEDY
            )
        self.blocks = torch.zeros((count, optimizer.depth, width), dtype=torch.float32, device=device)
        self.updated_at = torch.full((count,), -1, dtype=torch.int32, device=device)
        for keys, first_row, limit in zip(ranges, self._first_rows.tolist(), initial_limits, strict=False):
            for chunk in chunk_slices(len(keys) if limit else 0, self.blocks[:, 0]):
                own = keys[chunk]
                vectors = _drawn(torch.arange(own.start, own.stop, own.step, device=device), width, stream)
                self.blocks[first_row:][chunk, 0] = vectors * limit

    def find(self, keys: np.ndarray) -> FoundRows:
        rows = self._rows_in_any_slot(keys)
        on_device = to_device(np.maximum(rows, 0), self._device)
        updated_at = self.updated_at[on_device].cpu().numpy()
        is_trained = (rows >= 0) & (updated_at >= 0)
        return FoundRows(self.blocks[on_device], updated_at, np.where(is_trained, np.arange(len(keys)), -1))

    def find_or_add(self, keys: np.ndarray, slots: np.ndarray, step: int) -> np.ndarray:
        return self.rows_of(keys, slots)

    def add(self, rows: RowChunk, step: int) -> None:
        if not len(rows.keys):
            return
        positions = self._rows_in_any_slot(rows.keys)  # the files of a table sharded by key record no slots
        if (positions < 0).any():  # no error yet, because the other ranks are still loading
            self.has_refused_keys = True
            return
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
        if not len(held):
            return np.full(len(keys), -1)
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


def _drawn(keys: torch.Tensor, width: int, stream: int) -> torch.Tensor:
    """Computes on the keys' device what `draw_rows` does for a limit of 1. Products wrap around in int64."""
    steps = torch.arange(1, width + 1, device=keys.device) * _signed(0x9E3779B97F4A7C15)
    bits = _shifted(_mix(_mix(_mix(keys) ^ stream)[:, None] + steps), 40)
    return 2 * ((bits.double() + 0.5) / 2.0**24) - 1


def _mix(bits: torch.Tensor) -> torch.Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
    """Shifts int64 values to the right as if they had no sign."""
    return (bits >> count) & ((1 << 64 - count) - 1)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
