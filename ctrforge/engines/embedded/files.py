"""Saves and loads a model's weights and its checkpoint state. Table rows pass through rank 0 in chunks.

A saved model's vectors have their lazy updates applied, which rounds differently from applying them later. So
a checkpoint also holds the rows as they are stored, in the order of the model's keys. With a moving average,
the model's files hold the average, and the weights that training goes on from are only in the state.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.interface import RowChunk, chunk_slices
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

# A file, this rank's chunks of its content, and their type in the file.
_ShardedFile = tuple[Path, Iterable[np.ndarray], str]


def save_weights(state: State, folder: Path, files: ModelFiles) -> None:
    """Writes the dense weights and the tables as HugeCTR's files. Every rank must call it."""
    columns: list[_ShardedFile] = []
    for position, (node, table) in enumerate(zip(state.graph.tables, state.tables, strict=True)):
        table_folder = folder / files.table(position)
        columns.append((table_folder / "key", table.chunks("keys"), "<i8"))
        if node.layer.shard_by == "slot":
            columns.append((table_folder / "slot_id", table.chunks("slots"), "<u8"))
        columns.append((table_folder / "emb_vector", table.vectors(state.step), "<f4"))
    _gather_and_write(state, columns)
    if state.communicator.is_leader:
        state.save_dense(folder, files)


def save_state(state: State, folder: Path) -> None:
    """Writes what a checkpoint needs beside the weights: optimizer states and the lazy updates' history."""
    folder = folder / STATE_FOLDER
    columns: list[_ShardedFile] = []
    for position, table in enumerate(state.tables):
        columns.append((folder / f"table{position}_rows", table.chunks("blocks"), "<f4"))
        # "settled_at" is the name of `updated_at` in the checkpoint format.
        columns.append((folder / f"table{position}_settled_at", table.chunks("updated_at"), "<i4"))
    _gather_and_write(state, columns)
    if state.communicator.is_leader:
        folder.mkdir(exist_ok=True)
        for position, table in enumerate(state.tables):
            write_array(folder / f"table{position}_sums", [table.lazy_updates.sums[: state.step + 1]], "<f8")
        write_array(folder / "dense", [state.dense.cpu().numpy()], "<f4")
        if state.average:
            write_array(folder / "average", [values.cpu().numpy() for values in _average_state(state)], "<f4")


def _average_state(state: State) -> list[torch.Tensor]:
    """Returns what an average adds to a checkpoint: its dense weights, and the unaveraged statistics."""
    assert state.average
    return [state.average.dense, *state.statistics.values()]


def _load_average_state(state: State, file: Path) -> None:
    """Restores the tensors of `_average_state` on every rank, from the leader's file."""
    tensors = _average_state(state)
    sizes = [tensor.numel() for tensor in tensors]
    stored = read_array(file, "<f4", sum(sizes)) if state.communicator.is_leader else np.empty(0)
    parts = torch.from_numpy(state.communicator.broadcast(stored)).split(sizes)
    for tensor, values in zip(tensors, parts, strict=True):
        tensor.copy_(values.view(tensor.shape))


def _gather_and_write(state: State, columns: Iterable[_ShardedFile]) -> None:
    """Gathers each file's chunks from all ranks, and writes them on the leader.

    After a failed write, the leader still receives every chunk, so that the ranks stay in step.
    """
    failure = None
    for file, chunks, dtype in columns:
        gathered = state.communicator.gather(chunks)
        if state.communicator.is_leader and failure is None:
            try:
                file.parent.mkdir(exist_ok=True)
                write_array(file, gathered, dtype)
            except OSError as error:
                failure = error
        for _ in gathered:  # the chunks move only while every rank iterates
            pass
    if failure:
        raise failure


def load_weights(state: State, weights: Weights) -> None:
    """Loads a saved model's weights into a new state. Only the leader's `weights` need their tables."""
    state.load_dense(weights.dense, weights.statistics)
    load_rows(state, dict(enumerate(weights.tables)))


def load_rows(state: State, tables: Mapping[int, TableRows]) -> None:
    """Adds rows to a new state's tables, given by position. Only the leader needs to have the rows."""
    for position in range(len(state.tables)):
        has_rows = state.communicator.is_leader and position in tables
        _scatter_rows(state, position, _chunks(tables[position]) if has_rows else iter(()))


def load_state(state: State, resume: Resume) -> None:
    """Restores the weights, the optimizer states and the step count from a checkpoint."""
    folder = resume.folder / STATE_FOLDER
    graph, communicator = state.graph, state.communicator
    state.step = resume.step
    shared = None
    if communicator.is_leader:
        dense = read_array(folder / "dense", "<f4", state.dense.numel()).reshape(state.dense.shape)
        statistics = (
            read_statistics(resume.folder / resume.files.statistics, graph) if graph.batch_norms else []
        )
        sums = [read_array(folder / f"table{n}_sums", "<f8") for n in range(len(state.tables))]
        shared = dense, statistics, sums
    shared = communicator.broadcast(shared)
    assert shared is not None
    dense, statistics, sums = shared
    state.load_dense(dense[0], statistics)
    state.dense[1:] = torch.from_numpy(dense[1:])
    if state.average:
        _load_average_state(state, folder / "average")
    for position, table in enumerate(state.tables):
        table.lazy_updates.restore(sums[position].reshape(-1, table.lazy_updates.sums.shape[1]))
        chunks = _stored_rows(state, resume, position) if communicator.is_leader else iter(())
        _scatter_rows(state, position, chunks)


def _stored_rows(state: State, resume: Resume, position: int) -> Iterator[RowChunk]:
    """Yields the rows of one of a checkpoint's tables, a chunk at a time."""
    folder = resume.folder / STATE_FOLDER
    layer = state.graph.tables[position].layer
    keys, slots = read_keys(resume.folder.joinpath, resume.files.table(position), layer, map_array)
    shape = len(keys), *state.tables[position].blocks.shape[1:]
    blocks = map_array(folder / f"table{position}_rows", "<f4", math.prod(shape)).reshape(shape)
    updated_at = map_array(folder / f"table{position}_settled_at", "<i4", len(keys))
    return _chunks(TableRows(keys, slots, blocks), updated_at)


def _chunks(rows: TableRows, updated_at: np.ndarray | None = None) -> Iterator[RowChunk]:
    """Yields copies of memory-mapped rows a chunk at a time, and releases the pages that were read."""
    zeros = np.broadcast_to(np.int32(0), len(rows.keys))
    blocks = rows.vectors if rows.vectors.ndim == 3 else rows.vectors[:, None]
    columns = [
        rows.keys,
        zeros if rows.slots is None else rows.slots,
        blocks,
        zeros if updated_at is None else updated_at,
    ]
    for chunk in chunk_slices(len(rows.keys), blocks):
        yield RowChunk(*(np.array(column[chunk]) for column in columns))
        for column in columns:
            release_pages(column)


def _scatter_rows(state: State, position: int, chunks: Iterator[RowChunk]) -> None:
    """Sends each row of the leader's chunks to the rank that holds its key, which adds it to the table."""
    communicator, shards = state.communicator, state.shards[position]
    while True:
        parts: list[RowChunk | None] = [None] * communicator.size
        rows = next(chunks, None)
        if rows is not None:
            owners = shards.owners(rows.keys, rows.slots)
            parts = [
                RowChunk(*(column[owners == rank] for column in rows)) for rank in range(communicator.size)
            ]
        local_rows = communicator.scatter(parts)
        if local_rows is None:
            return
        state.tables[position].add(local_rows, state.step)
