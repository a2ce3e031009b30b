"""Saves and loads the tables of an embedding collection, in the layout of HugeCTR's `embedding_dump`.

A collection's folder has `meta_data`, and for its table number N the files `keyN` and `weightN`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctrforge.compat.embedding_collection import Collection
from ctrforge.compat.errors import ScriptError
from ctrforge.compat.readers.binary import key_type
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.growing import GrowingTable
from ctrforge.engines.embedded.tables.interface import chunk_slices
from ctrforge.io.output_file import replacing_file
from ctrforge.store.weights import map_array, read_array

_HEAD_BYTES = 128
# The first number in the head of a file of keys, and in that of a file of weights.
_KEY_FILE, _WEIGHT_FILE = 1, 2
# `meta_data` starts with five int32. Each table then takes an int32 number, a uint64 count, an int32 width.
_META_START, _META_BYTES_PER_TABLE = 20, 16


@dataclass(frozen=True)
class _CollectionTable:
    """A table of a compiled model's collection."""

    name: str
    rows: GrowingTable
    # The number of rows, or 0 if the table grows.
    size: int
    shard_count: int

    @property
    def width(self) -> int:
        return self.rows.blocks.shape[2]

    def key_chunks(self) -> Iterator[np.ndarray]:
        """Yields all keys in chunks, shard after shard. A table with a size has all keys below it."""
        held = self.rows.index.keys
        for shard in range(self.shard_count):
            keys = (
                np.arange(shard, self.size, self.shard_count)
                if self.size
                else held[held % self.shard_count == shard]
            )
            yield from (keys[chunk] for chunk in chunk_slices(len(keys), self.rows.blocks))

    def vectors(self, keys: np.ndarray) -> np.ndarray:
        """The keys' vectors. A key that was never looked up has its initial vector."""
        blocks = self.rows.blocks
        vectors = self.rows.initial_vectors(keys, np.zeros(len(keys), int))
        rows = self.rows.index.find(keys)
        vectors[rows >= 0] = blocks[to_device(rows[rows >= 0], blocks.device), 0].cpu().numpy()
        return vectors


class CollectionFiles:
    """Dumps and loads the tables of a model's collections, which are the last tables of its graph."""

    def __init__(self, state: State, collections: Sequence[Collection]) -> None:
        self._state = state
        self._collections = collections
        self._names = [name for collection in collections for name in collection.tables]
        if not self._names:
            raise ScriptError(
                "the model has no embedding collection. Save a SparseEmbedding with save_params_to_files, "
                "and load it with load_sparse_weights."
            )

    def dump(self, root: Path, names: Sequence[str], i64: bool) -> None:
        for folder, tables in self._chosen(root, names).items():
            _dump_tables(folder, tables, i64)

    def load(self, root: Path, names: Sequence[str]) -> None:
        """Checks the files of all chosen tables, and only then loads them."""
        dumps = [
            (table.rows, *_open_dump(folder, number, table))
            for folder, tables in self._chosen(root, names).items()
            for number, table in tables.items()
        ]
        for rows, keys, vectors in dumps:
            _load_rows(rows, keys, vectors, self._state.step)

    def _chosen(self, root: Path, names: Sequence[str]) -> dict[Path, dict[int, _CollectionTable]]:
        """The named tables, or else all, by their collection's folder in a dump and their number in it."""
        if isinstance(names, str) or not set(names) <= set(self._names):
            raise ScriptError(f"table_names must be a list of names among {self._names}, not {names!r}.")
        held = dict(zip(self._names, self._state.growing_tables[-len(self._names) :], strict=True))
        chosen: dict[Path, dict[int, _CollectionTable]] = {}
        for position, collection in enumerate(self._collections):
            folder = root / f"embedding_collection_{position}"
            for number, (name, table) in enumerate(collection.tables.items()):
                if name in (names or self._names):
                    size, shards = table.size.declared_rows, collection.shard_counts[name]
                    chosen.setdefault(folder, {})[number] = _CollectionTable(name, held[name], size, shards)
        return chosen


def _dump_tables(folder: Path, tables: Mapping[int, _CollectionTable], i64: bool) -> None:
    """Writes some of a collection's tables, by their numbers. Any other files in `folder` stay."""
    for number, table in tables.items():
        with (
            replacing_file(folder / f"key{number}") as keys,
            replacing_file(folder / f"weight{number}") as weights,
        ):
            keys.write(_head(_KEY_FILE, number))
            weights.write(_head(_WEIGHT_FILE, number))
            for chunk in table.key_chunks():
                keys.write(chunk.astype(key_type(i64)).tobytes())
                weights.write(table.vectors(chunk).astype("<f4").tobytes())
    with replacing_file(folder / "meta_data") as meta:
        meta.write(np.array([len(tables), i64, 0, 0, 0, *tables], "<i4").tobytes())
        meta.write(np.array([table.size or len(table.rows) for table in tables.values()], "<u8").tobytes())
        meta.write(np.array([table.width for table in tables.values()], "<i4").tobytes())


def _head(kind: int, number: int) -> bytes:
    return np.array([kind, number], "<i4").tobytes().ljust(_HEAD_BYTES, b"\0")


def _open_dump(folder: Path, number: int, table: _CollectionTable) -> tuple[np.ndarray, np.ndarray]:
    """Checks a dumped table against the model's, and returns its memory-mapped keys and vectors."""
    stored_key, shapes = _read_meta(folder / "meta_data")
    if number not in shapes:
        raise ScriptError(
            f"{folder} lacks table number {number}, which is {table.name!r}. Load only the tables that were "
            "dumped, with table_names."
        )
    count, width = shapes[number]
    if width != table.width:
        raise ScriptError(
            f"{folder} has vectors of {width} values for the table {table.name!r}, whose ev_size is "
            f"{table.width}. Tables are matched by the order of their first lookups."
        )
    keys = _mapped(folder / f"key{number}", _head(_KEY_FILE, number), stored_key, count)
    vectors = _mapped(folder / f"weight{number}", _head(_WEIGHT_FILE, number), np.dtype("<f4"), count * width)
    if table.size and count and not 0 <= keys.min() <= keys.max() < table.size:
        raise ScriptError(
            f"{folder} has keys from {keys.min()} to {keys.max()} for the table {table.name!r}, whose "
            f"max_vocabulary_size is {table.size}. Enlarge the table, or give it a size of -1."
        )
    return keys, vectors.reshape(count, width)


def _load_rows(table: GrowingTable, keys: np.ndarray, vectors: np.ndarray, step: int) -> None:
    """Sets the vectors of these keys. As in HugeCTR, other rows and all optimizer states stay as they are."""
    for chunk in chunk_slices(len(keys), table.blocks):
        distinct, places = np.unique(keys[chunk].astype(np.int64), return_index=True)
        rows = table.find_or_add(distinct, np.zeros(len(distinct), int), step)
        device = table.blocks.device
        table.blocks[to_device(rows, device), 0] = to_device(vectors[chunk][places], device)


def _read_meta(file: Path) -> tuple[np.dtype, dict[int, tuple[int, int]]]:
    """Returns a dump's key type, and each table's count of keys and width by the table's number."""
    content = read_array(file, "u1").tobytes()
    count, key_code = np.frombuffer(content.ljust(8), "<i4", 2).tolist()
    if count < 1 or len(content) != _META_START + _META_BYTES_PER_TABLE * count or key_code not in (0, 1):
        raise _damaged(file)
    numbers = np.frombuffer(content, "<i4", count, _META_START).tolist()
    key_counts = np.frombuffer(content, "<u8", count, _META_START + 4 * count).tolist()
    widths = np.frombuffer(content, "<i4", count, _META_START + 12 * count).tolist()
    return key_type(key_code), dict(zip(numbers, zip(key_counts, widths, strict=True), strict=True))


def _mapped(file: Path, head: bytes, kind: np.dtype, count: int) -> np.ndarray:
    """Memory-maps the `count` values that follow a file's head."""
    content = map_array(file, "u1", _HEAD_BYTES + count * kind.itemsize)
    if content[:8].tobytes() != head[:8]:
        raise _damaged(file)
    return content[_HEAD_BYTES:].view(kind)


def _damaged(file: Path) -> ScriptError:
    return ScriptError(f"{file} is damaged, or was not written by embedding_dump. Dump the tables again.")
