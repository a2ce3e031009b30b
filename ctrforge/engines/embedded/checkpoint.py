"""What a checkpoint holds beside the model, so that a resumed run repeats an unbroken one bit for bit.

The model's vectors have their deferred steps applied, which rounds differently. So rows are stored as they
are, in the order of the model's keys.
"""

from pathlib import Path

import numpy as np
import torch

from ctrforge.engines.embedded.state import State
from ctrforge.engines.interface import Resume
from ctrforge.store.checkpoint import STATE_FOLDER
from ctrforge.store.weights import read_array, read_keys, read_statistics, write_array

_ROWS_PER_PIECE = 1 << 16


def save_state(state: State, folder: Path) -> None:
    folder = folder / STATE_FOLDER
    folder.mkdir()
    write_array(folder / "dense", [state.dense.cpu().numpy()], "<f4")
    for position, table in enumerate(state.tables):
        pieces = table.blocks[: len(table)].split(_ROWS_PER_PIECE)
        write_array(folder / f"table{position}_rows", (piece.cpu().numpy() for piece in pieces), "<f4")
        write_array(folder / f"table{position}_settled_at", [table.settled_at[: len(table)]], "<i4")
        write_array(folder / f"table{position}_sums", [table.deferred.sums[: state.step + 1]], "<f8")


def load_state(state: State, resume: Resume) -> None:
    folder, graph = resume.folder / STATE_FOLDER, state.graph
    state.step = resume.step
    state.dense.view(-1).copy_(torch.from_numpy(read_array(folder / "dense", "<f4", state.dense.numel())))
    if graph.batch_norms:
        statistics = read_statistics(resume.folder / resume.files.statistics, graph)
        for ours, values in zip(state.statistics.values(), statistics, strict=True):
            ours.copy_(torch.from_numpy(values))
    for position, (node, table) in enumerate(zip(graph.tables, state.tables, strict=True)):
        keys, slots = read_keys(resume.folder.joinpath, resume.files.table(position), node.layer)
        shape = len(keys), *table.blocks.shape[1:]
        blocks = read_array(folder / f"table{position}_rows", "<f4", int(np.prod(shape))).reshape(shape)
        settled_at = read_array(folder / f"table{position}_settled_at", "<i4", len(keys))
        table.replace_rows(keys, slots, blocks, settled_at, state.step)
        table.deferred.restore(read_array(folder / f"table{position}_sums", "<f8").reshape(-1, 2))
