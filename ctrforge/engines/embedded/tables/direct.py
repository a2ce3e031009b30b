"""A table with a row for every key that the slot sizes allow, so that a GPU finds rows without the host."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ctrforge.engines.embedded.devices import memory_bytes, to_device
from ctrforge.engines.embedded.tables.growing import ROWS_PER_PIECE, Column, Rows
from ctrforge.engines.embedded.tables.key_kernels import draw_rows
from ctrforge.engines.embedded.tables.lazy_updates import LazyUpdates
from ctrforge.errors import SettingsError
from ctrforge.graph.summary import bytes_text
from ctrforge.optimizer import Optimizer

_REMEDY = "Leave --kernels out: the reference path holds only the keys that it sees."


class DirectTable:
    """`ranges` are this rank's keys in each slot. A row that training has not met is settled at -1."""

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
        self.optimizer, self.lazy_updates, self._device = optimizer, LazyUpdates(optimizer), device
        self.first_key = ranges[0].start
        self._first_keys = np.array([keys.start for keys in ranges])
        self._first_rows = np.cumsum([0, *map(len, ranges)])
        self._stride, count = max(keys.step for keys in ranges), int(self._first_rows[-1])
        shape = count, 1 + optimizer.state_count, width
        if capacity is not None and count > capacity:
            raise SettingsError(
                f"--kernels triton reserves all {count:,} rows, over the workspace. {_REMEDY}"
            )
        if (needed := 4 * count * (shape[1] * width + 2)) > memory_bytes(device):
            raise SettingsError(
                f"--kernels triton reserves {bytes_text(needed)}, more than {device} has. {_REMEDY}"
            )
        self.blocks = torch.zeros(shape, dtype=torch.float32, device=device)
        self.settled_at = torch.full((count,), -1, dtype=torch.int32, device=device)
        for start in range(0, count, ROWS_PER_PIECE):
            keys, slots = self._keys_at(np.arange(start, min(start + ROWS_PER_PIECE, count)))
            vectors = np.empty((len(keys), width), np.float32)
            draw_rows(keys, np.array(initial_limits)[slots], stream, vectors)
            self.blocks[start : start + len(keys), 0] = torch.from_numpy(vectors)

    def rows_of(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return self._first_rows[slots] + (keys - self._first_keys[slots]) // self._stride

    def _keys_at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slots = np.searchsorted(self._first_rows, rows, "right") - 1
        return self._first_keys[slots] + (rows - self._first_rows[slots]) * self._stride, slots

    def add(self, rows: Rows, step: int) -> None:
        held = np.flatnonzero(np.diff(self._first_rows))
        # A Distributed table's files record no slots.
        slots = held[np.searchsorted(self._first_keys[held], rows.keys, "right") - 1]
        places = self.rows_of(rows.keys, slots)
        if ((places < 0) | (places >= self._first_rows[slots + 1])).any():
            raise SettingsError(f"the model has keys beyond the slot sizes. {_REMEDY}")
        on_device = to_device(places, self._device)
        self.blocks[on_device, : rows.blocks.shape[1]] = to_device(rows.blocks, self._device)
        self.settled_at[on_device] = to_device(rows.settled_at, self._device)

    def _trained(self) -> Iterator[torch.Tensor]:
        for start in range(0, len(self.blocks), ROWS_PER_PIECE):
            yield start + (self.settled_at[start : start + ROWS_PER_PIECE] >= 0).nonzero()[:, 0]

    def pieces(self, column: Column) -> Iterator[np.ndarray]:
        for rows in self._trained():
            if column in ("keys", "slots"):
                yield self._keys_at(rows.cpu().numpy())[column == "slots"]
            else:
                yield getattr(self, column)[rows].cpu().numpy()

    def vectors(self, step: int) -> Iterator[np.ndarray]:
        for rows in self._trained():
            blocks = self.blocks[rows]
            self.lazy_updates.catch_up(blocks, self.settled_at[rows].cpu().numpy(), step)
            yield blocks[:, 0].cpu().numpy()
