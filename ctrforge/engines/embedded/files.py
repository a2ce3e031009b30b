"""A model's state to and from files. Rows pass through the leading rank a piece at a time.

A model's vectors have their deferred steps applied, which rounds differently from applying them later. So a
checkpoint also holds the rows as they are, in the order of the model's keys.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.growing import Rows, pieces_of
from ctrforge.engines.interface import Resume
from ctrforge.store.checkpoint import STATE_FOLDER
from ctrforge.store.weights import (
    ModelFiles,
    TableRows,
    Weights,
    map_array,
    read_array,
    read_keys,
    read_statistics,
    release_pages,
    write_array,
)

# A file, this rank's pieces of its content, and their type in the file.
_Column = tuple[Path, Iterable[np.ndarray], str]


def save_weights(state: State, folder: Path, files: ModelFiles) -> None:
    columns: list[_Column] = []
    for position, (node, table) in enumerate(zip(state.graph.tables, state.tables, strict=True)):
        home = folder / files.table(position)
        columns.append((home / "key", table.pieces("keys"), "<i8"))
        if node.layer.shard_by == "slot":
            columns.append((home / "slot_id", table.pieces("slots"), "<u8"))
        columns.append((home / "emb_vector", table.vectors(state.step), "<f4"))
    _write_together(state, columns)
    if state.communicator.is_leader:
        state.save_dense(folder, files)


def save_state(state: State, folder: Path) -> None:
    folder = folder / STATE_FOLDER
    columns: list[_Column] = []
    for position, table in enumerate(state.tables):
        columns.append((folder / f"table{position}_rows", table.pieces("blocks"), "<f4"))
        columns.append((folder / f"table{position}_settled_at", table.pieces("settled_at"), "<i4"))
    _write_together(state, columns)
    if state.communicator.is_leader:
        folder.mkdir(exist_ok=True)
        for position, table in enumerate(state.tables):
            write_array(folder / f"table{position}_sums", [table.lazy_updates.sums[: state.step + 1]], "<f8")
        write_array(folder / "dense", [state.dense.cpu().numpy()], "<f4")


def _write_together(state: State, columns: Iterable[_Column]) -> None:
    """After a failed write, the leader still receives every piece, so that the ranks stay in step."""
    failure = None
    for file, pieces, dtype in columns:
        collected = state.communicator.gather(pieces)
        if state.communicator.is_leader and failure is None:
            try:
                file.parent.mkdir(exist_ok=True)
                write_array(file, collected, dtype)
            except OSError as error:
                failure = error
        for _ in collected:
            pass
    if failure:
        raise failure


def load_weights(state: State, weights: Weights) -> None:
    """Only the leader's `weights` need their tables."""
    state.load_dense(weights.dense, weights.statistics)
    for position in range(len(state.tables)):
        _deal(
            state, position, _pieces(weights.tables[position]) if state.communicator.is_leader else iter(())
        )


def load_state(state: State, resume: Resume) -> None:
    folder, graph, communicator = resume.folder / STATE_FOLDER, state.graph, state.communicator
    state.step, shared = resume.step, None
    if communicator.is_leader:
        dense = read_array(folder / "dense", "<f4", state.dense.numel()).reshape(state.dense.shape)
        statistics = (
            read_statistics(resume.folder / resume.files.statistics, graph) if graph.batch_norms else []
        )
        sums = [read_array(folder / f"table{n}_sums", "<f8").reshape(-1, 2) for n in range(len(state.tables))]
        shared = dense, statistics, sums
    shared = communicator.broadcast(shared)
    assert shared is not None
    dense, statistics, sums = shared
    state.load_dense(dense[0], statistics)
    state.dense[1:] = torch.from_numpy(dense[1:])
    for position, table in enumerate(state.tables):
        table.lazy_updates.restore(sums[position])
        _deal(state, position, _stored_rows(state, resume, position) if communicator.is_leader else iter(()))


def _stored_rows(state: State, resume: Resume, position: int) -> Iterator[Rows]:
    folder, layer = resume.folder / STATE_FOLDER, state.graph.tables[position].layer
    keys, slots = read_keys(resume.folder.joinpath, resume.files.table(position), layer, map_array)
    shape = len(keys), *state.tables[position].blocks.shape[1:]
    blocks = map_array(folder / f"table{position}_rows", "<f4", math.prod(shape)).reshape(shape)
    settled_at = map_array(folder / f"table{position}_settled_at", "<i4", len(keys))
    return _pieces(TableRows(keys, slots, blocks), settled_at)


def _pieces(rows: TableRows, settled_at: np.ndarray | None = None) -> Iterator[Rows]:
    zeros = np.broadcast_to(np.int32(0), len(rows.keys))
    blocks = rows.vectors if rows.vectors.ndim == 3 else rows.vectors[:, None]
    columns = [
        rows.keys,
        zeros if rows.slots is None else rows.slots,
        blocks,
        zeros if settled_at is None else settled_at,
    ]
    for piece in pieces_of(len(rows.keys), blocks):
        yield Rows(*(np.array(column[piece]) for column in columns))
        for column in columns:
            release_pages(column)


def _deal(state: State, position: int, pieces: Iterator[Rows]) -> None:
    communicator, shards = state.communicator, state.shards[position]
    while True:
        parts: list[Rows | None] = [None] * communicator.size
        if (rows := next(pieces, None)) is not None:
            owners = shards.owners(rows.keys, rows.slots)
            parts = [Rows(*(column[owners == rank] for column in rows)) for rank in range(communicator.size)]
        if (own := communicator.scatter(parts)) is None:
            return
        state.tables[position].add(own, state.step)
