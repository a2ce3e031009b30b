"""A script's weight and optimizer files, laid out as HugeCTR's GPUs would write them."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ctrforge.compat.errors import ScriptError
from ctrforge.engines.embedded.state import State
from ctrforge.graph.sizing import TableSize
from ctrforge.io import mirror
from ctrforge.io.paths import local_path, writing
from ctrforge.store import key_layout
from ctrforge.store.weights import (
    ModelFiles,
    check_count,
    read_array,
    read_dense_states,
    read_table,
    write_dense_states,
    write_table,
)


class ScriptFiles:
    def __init__(self, state: State, sizes: Sequence[TableSize], key_spaces: Sequence[int]) -> None:
        self._state, self._sizes, self._key_spaces = state, sizes, key_spaces

    def save(self, prefix: str, iteration: int) -> None:
        folder, name = os.path.split(prefix)
        root, files, state = local_path(folder or "."), ModelFiles(name, iteration), self._state
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            state.save_dense(root, files)
            write_dense_states(root / files.dense_optimizer, state.dense[1:].cpu().numpy())
            for position, table in enumerate(state.tables):
                keys, by_gpu = self._keys_and_rows(position)
                rows = np.concatenate(by_gpu)
                slots = table.slots[rows] if state.graph.tables[position].layer.shard_by == "slot" else None
                write_table(
                    root / files.table(position), keys[rows], slots, table.current_values(rows, state.step)
                )
                if table.optimizer.state_count:
                    self._save_table_states(root / files.table_optimizer(position), position, by_gpu)
            for written in files.binaries(len(state.tables)):
                mirror.publish(root / written)

    def _keys_and_rows(self, position: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """The table's keys as the script knows them, and which rows each GPU would hold."""
        table, gpus = self._state.tables[position], self._sizes[position].gpus
        slots = table.slots[: len(table)]
        keys = table.index.keys - key_layout.space_offsets(slots, self._key_spaces[position])
        homes = (slots if self._state.graph.tables[position].layer.shard_by == "slot" else keys) % gpus
        return keys, [np.flatnonzero(homes == gpu) for gpu in range(gpus)]

    def _save_table_states(self, file: Path, position: int, by_gpu: list[np.ndarray]) -> None:
        """State by state and GPU by GPU, each as long as the capacity. Unused rows are left as holes."""
        table = self._state.tables[position]
        block_bytes = 4 * table.blocks.shape[2] * max(self._sizes[position].capacity, *map(len, by_gpu))
        with open(file, "wb") as stream:
            for number, (depth, rows) in enumerate(
                (d + 1, r) for d in range(table.optimizer.state_count) for r in by_gpu
            ):
                stream.seek(number * block_bytes)
                for piece in table.current_values(rows, self._state.step, depth):
                    stream.write(piece.astype("<f4").tobytes())
            stream.truncate(table.optimizer.state_count * len(by_gpu) * block_bytes)

    def load_dense(self, file: Path) -> None:
        self._state.dense[0] = torch.from_numpy(read_array(file, "<f4", self._state.dense.shape[1]))

    def load_dense_states(self, file: Path) -> None:
        states = self._state.dense[1:]
        states.copy_(torch.from_numpy(read_dense_states(file, states.shape[1], len(states))))

    def load_table(self, position: int, folder: Path) -> None:
        rows = read_table(Path, str(folder), self._state.graph.tables[position].layer)
        self._state.tables[position].load(
            key_layout.in_key_spaces(rows, self._key_spaces[position]), self._state.step
        )

    def load_table_states(self, position: int, file: Path) -> None:
        table, (_, by_gpu) = self._state.tables[position], self._keys_and_rows(position)
        depth, width = table.optimizer.state_count, table.blocks.shape[2]
        if not depth:
            return
        if not len(table):
            raise ScriptError(
                f"{file} holds states for rows that aren't loaded. Call load_sparse_weights first."
            )
        capacity = max(check_count(file, "<f4") // (depth * len(by_gpu) * width), *map(len, by_gpu), 1)
        check_count(file, "<f4", depth * len(by_gpu) * capacity * width)
        stored = np.memmap(file, "<f4", "r", shape=(depth, len(by_gpu), capacity, width))
        for gpu, rows in enumerate(by_gpu):
            states = torch.from_numpy(stored[:, gpu, : len(rows)].transpose(1, 0, 2).copy())
            table.blocks[torch.from_numpy(rows), 1:] = states.to(table.blocks.device)
