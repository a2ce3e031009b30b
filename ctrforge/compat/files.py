"""Saves and loads a script's weight and optimizer files, in the layout that HugeCTR's GPUs write."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ctrforge.compat.errors import ScriptError
from ctrforge.compat.tables import ScriptTable
from ctrforge.engines.embedded.state import State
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
    """Saves and loads the state of a script's model, without its embedding collections, as HugeCTR does.

    `embeddings` are the graph's first tables, and are identified by their position.
    """

    def __init__(self, state: State, embeddings: Sequence[ScriptTable]) -> None:
        self._state = state
        self._tables = state.growing_tables[: len(embeddings)]
        self._sizes = [table.size for table in embeddings]
        self._key_spaces = [table.key_spaces for table in embeddings]

    def save(self, prefix: str, iteration: int) -> None:
        """Writes all weights and optimizer states, under HugeCTR's names for `prefix` and `iteration`."""
        folder, name = os.path.split(prefix)
        root = local_path(folder or ".")
        files = ModelFiles(name, iteration)
        state = self._state
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            state.save_dense(root, files)
            write_dense_states(root / files.dense_optimizer, state.dense[1:].cpu().numpy())
            for position, table in enumerate(self._tables):
                keys, by_gpu = self._keys_and_rows(position)
                rows = np.concatenate(by_gpu)
                slots = table.slots[rows] if state.graph.tables[position].layer.shard_by == "slot" else None
                write_table(
                    root / files.table(position), keys[rows], slots, table.current_values(rows, state.step)
                )
                if table.optimizer.state_count:
                    self._save_table_states(root / files.table_optimizer(position), position, by_gpu)
            for written in files.binaries(len(self._tables)):
                mirror.publish(root / written)

    def _keys_and_rows(self, position: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns a table's keys as the script knows them, and the rows that each GPU would hold."""
        table = self._tables[position]
        gpus = self._sizes[position].gpus
        slots = table.slots[: len(table)]
        keys = table.index.keys - key_layout.space_offsets(slots, self._key_spaces[position])
        gpu_of_row = (slots if self._state.graph.tables[position].layer.shard_by == "slot" else keys) % gpus
        return keys, [np.flatnonzero(gpu_of_row == gpu) for gpu in range(gpus)]

    def _save_table_states(self, file: Path, position: int, by_gpu: list[np.ndarray]) -> None:
        """Writes a table's optimizer states, as one block for each state and GPU.

        Each block is as long as the table's capacity. Unused rows are left as holes in the file.
        """
        table = self._tables[position]
        block_bytes = 4 * table.blocks.shape[2] * max(self._sizes[position].capacity, *map(len, by_gpu))
        depths = range(1, table.optimizer.state_count + 1)  # depth 0 holds the weights
        with open(file, "wb") as stream:
            for number, (depth, rows) in enumerate(itertools.product(depths, by_gpu)):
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
        self._tables[position].load(
            key_layout.in_key_spaces(rows, self._key_spaces[position]), self._state.step
        )

    def load_table_states(self, position: int, file: Path) -> None:
        """Loads a table's optimizer states, whose rows must be in the order of its loaded weights."""
        table = self._tables[position]
        _, by_gpu = self._keys_and_rows(position)
        depth = table.optimizer.state_count
        width = table.blocks.shape[2]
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
