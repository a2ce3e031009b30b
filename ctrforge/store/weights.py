"""Reads and writes HugeCTR's weight files, which have no headers. Sizes are checked against the graph."""

import json
import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctrforge.errors import ModelError
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.io import mirror
from ctrforge.io.paths import read_json

_REMEDY = "Restore the model, or check that the files belong together."
# HugeCTR starts each dense optimizer state on a 256-byte boundary, and dumps the gap between them too.
_STATE_ALIGNMENT = 256 // 4


@dataclass(frozen=True)
class ModelFiles:
    """The names that HugeCTR gives the files of a model called `name`."""

    name: str
    iteration: int = 0
    # The number in the name of each table's files, if those aren't the tables' positions in the graph.
    table_numbers: tuple[int, ...] = ()

    @property
    def graph(self) -> str:
        return f"{self.name}.json"

    @property
    def dense(self) -> str:
        return f"{self.name}_dense_{self.iteration}.model"

    @property
    def statistics(self) -> str:
        return f"{self.dense}.ntp.json"

    @property
    def dense_optimizer(self) -> str:
        return f"{self.name}_opt_dense_{self.iteration}.model"

    def table(self, position: int) -> str:
        return f"{self.name}{self._number(position)}_sparse_{self.iteration}.model"

    def table_optimizer(self, position: int) -> str:
        return f"{self.name}{self._number(position)}_opt_sparse_{self.iteration}.model"

    def _number(self, position: int) -> int:
        return self.table_numbers[position] if self.table_numbers else position

    def binaries(self, tables: int) -> list[str]:
        """Every file and folder that `save_params_to_files` may write."""
        sparse = [name(position) for position in range(tables) for name in (self.table, self.table_optimizer)]
        return [self.dense, self.statistics, self.dense_optimizer, *sparse]


@dataclass(frozen=True)
class TableRows:
    """The rows of one saved embedding table: each key, with its slot and its vector.

    `slots` is None for a Distributed table, whose files don't record slots.
    """

    keys: np.ndarray
    slots: np.ndarray | None
    vectors: np.ndarray


@dataclass(frozen=True)
class Weights:
    """All of a model's trained values: dense parameters, BatchNorm statistics and embedding tables."""

    # All dense layers' parameters as one vector, in HugeCTR's order.
    dense: np.ndarray
    # Each BatchNorm layer's running mean and variance, as [2, width].
    statistics: Sequence[np.ndarray]
    tables: Sequence[TableRows]

    @classmethod
    def read(
        cls, locate: Callable[[str], Path], files: ModelFiles, graph: Graph, mapped: bool = False
    ) -> "Weights":
        """Reads a model's weight files.

        `locate` turns a file's name into its path. With `mapped`, the tables are memory-mapped and stay on
        disk.
        """
        read = map_array if mapped else read_array
        tables = [
            read_table(locate, files.table(n), table.layer, read) for n, table in enumerate(graph.tables)
        ]
        statistics = read_statistics(locate(files.statistics), graph) if graph.batch_norms else []
        return cls(read_array(locate(files.dense), "<f4", graph.dense_parameter_count), statistics, tables)

    def write(self, folder: Path, files: ModelFiles) -> None:
        write_dense(folder, files, self.dense, self.statistics)
        for position, rows in enumerate(self.tables):
            write_table(folder / files.table(position), rows.keys, rows.slots, [rows.vectors])


def check_count(file: Path, dtype: str, count: int | None = None) -> int:
    """Returns the number of `dtype` values in a file, after checking that it equals `count` if given."""
    try:
        size = mirror.fetch(file).stat().st_size
    except OSError as error:
        raise ModelError(f"{file} can't be read: {error.strerror}.", _REMEDY) from None
    width = np.dtype(dtype).itemsize
    if size % width or count not in (None, size // width):
        needed = f"a multiple of {width}" if count is None else f"{count * width:,}"
        raise ModelError(f"{file} has {size:,} bytes, but the model needs {needed}.", _REMEDY)
    return size // width


def read_array(file: Path, dtype: str, count: int | None = None) -> np.ndarray:
    """Reads a headerless binary file into memory. It must hold `count` values, if that is given."""
    check_count(file, dtype, count)
    try:
        return np.fromfile(file, dtype)
    except OSError as error:
        raise ModelError(f"{file} can't be read: {error.strerror}.", _REMEDY) from None


def map_array(file: Path, dtype: str, count: int | None = None) -> np.ndarray:
    """Memory-maps a headerless binary file, read-only. It must hold `count` values, if that is given."""
    if not check_count(file, dtype, count):
        return np.empty(0, dtype)
    try:
        return np.asarray(np.memmap(file, dtype, "r"))
    except OSError as error:
        raise ModelError(f"{file} can't be read: {error.strerror}.", _REMEDY) from None


def mapped_file(array: np.ndarray) -> Path | None:
    """The file that the array is mapped from, if it is mapped from a named one."""
    base: object = array
    while isinstance(base, np.ndarray) and not isinstance(base, np.memmap):
        base = base.base
    return Path(base.filename) if isinstance(base, np.memmap) and base.filename else None


def _advise(array: np.ndarray, advice: int) -> None:
    """Calls `madvise` on the memory map behind an array. For any other array it does nothing."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap):
        base.madvise(advice)


def release_pages(array: np.ndarray) -> None:
    """Drops a memory-mapped array's pages from this process's memory. They are read again on demand."""
    _advise(array, mmap.MADV_DONTNEED)


def expect_scattered_reads(array: np.ndarray) -> np.ndarray:
    """Turns off read-ahead for a memory-mapped array, and returns the array.

    With random lookups, reading ahead would push the rows that are needed out of memory.
    """
    _advise(array, mmap.MADV_RANDOM)
    return array


def read_keys(
    locate: Callable[[str], Path], folder: str, layer: Embedding, read: Callable[..., np.ndarray]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Reads a saved table's keys, and their slots if the table records them."""
    keys = read(locate(f"{folder}/key"), "<i8")
    slots = read(locate(f"{folder}/slot_id"), "<i8", len(keys)) if layer.shard_by == "slot" else None
    return keys, slots


def read_table(
    locate: Callable[[str], Path], folder: str, layer: Embedding, read: Callable[..., np.ndarray] = read_array
) -> TableRows:
    """Reads the saved embedding table in `folder`. `read` is `read_array` or `map_array`."""
    keys, slots = read_keys(locate, folder, layer, read)
    vectors = read(locate(f"{folder}/emb_vector"), "<f4", len(keys) * layer.width)
    return TableRows(keys, slots, vectors.reshape(-1, layer.width))


def read_statistics(file: Path, graph: Graph) -> list[np.ndarray]:
    """Reads each BatchNorm layer's running mean and variance, as an array of shape `[2, width]`."""
    try:
        found = [np.array([e["mean"], e["var"]], np.float32) for e in read_json(file, ModelError)["layers"]]
    except (KeyError, TypeError, ValueError):
        found = []
    if [pair.shape for pair in found] != [(2, graph.shapes[node.name][-1]) for node in graph.batch_norms]:
        raise ModelError(f"{file} does not hold the statistics of the graph's BatchNorm layers.", _REMEDY)
    return found


def dense_state_offsets(parameters: int, states: int) -> list[int]:
    """Where each optimizer state starts in HugeCTR's dense optimizer dump, counted in float32 values."""
    stride = parameters + -parameters % _STATE_ALIGNMENT
    return [state * stride for state in range(states)]


def dense_optimizer_count(parameters: int, states: int) -> int:
    """The number of float32 values in HugeCTR's dense optimizer dump, with the gap between Adam's states."""
    return dense_state_offsets(parameters, states)[-1] + parameters if states else 0


def read_dense_states(file: Path, parameters: int, states: int) -> np.ndarray:
    """Reads a dense optimizer dump as `[states, parameters]`, with or without a gap between states."""
    if check_count(file, "<f4") == states * parameters:
        return read_array(file, "<f4").reshape(states, parameters)
    values = read_array(file, "<f4", dense_optimizer_count(parameters, states))
    return np.stack([values[start : start + parameters] for start in dense_state_offsets(parameters, states)])


def write_dense_states(file: Path, values: np.ndarray) -> None:
    """Writes optimizer states of shape `[states, parameters]` as HugeCTR's dense optimizer dump."""
    states, parameters = values.shape
    dump = np.zeros(dense_optimizer_count(parameters, states), np.float32)
    for start, state in zip(dense_state_offsets(parameters, states), values, strict=True):
        dump[start : start + parameters] = state
    write_array(file, [dump], "<f4")


def write_array(file: Path, pieces: Iterable[np.ndarray], dtype: str) -> None:
    """Writes arrays one after another into a headerless binary file."""
    with open(file, "wb") as stream:
        for piece in pieces:
            stream.write(np.ascontiguousarray(piece, dtype).reshape(-1).data)


def write_dense(folder: Path, files: ModelFiles, dense: np.ndarray, statistics: Sequence[np.ndarray]) -> None:
    """Writes the dense parameters and, if there are any, the BatchNorm statistics."""
    write_array(folder / files.dense, [dense], "<f4")
    if statistics:
        layers = [
            {"type": "BatchNorm", "mean": mean.tolist(), "var": var.tolist()} for mean, var in statistics
        ]
        (folder / files.statistics).write_text(json.dumps({"layers": layers}), encoding="ascii")


def write_table(
    folder: Path, keys: np.ndarray, slots: np.ndarray | None, vectors: Iterable[np.ndarray]
) -> None:
    """Writes an embedding table's files. `vectors` come in pieces, so saving needs no copy of the table."""
    folder.mkdir(exist_ok=True)
    write_array(folder / "key", [keys], "<i8")
    if slots is not None:
        write_array(folder / "slot_id", [slots], "<u8")
    write_array(folder / "emb_vector", vectors, "<f4")
