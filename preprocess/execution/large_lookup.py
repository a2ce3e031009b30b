"""Looks values up in a vocabulary that doesn't fit in memory, by a partitioned hash join on disk."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.execution.spill import partition_table, read_tables, write_tables
from preprocess.memory import release_memory
from preprocess.vocabulary.hashing import text_hashes
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import Vocabulary


def look_up_on_disk(vocabulary: Vocabulary, blocks: Iterable[pa.Array], max_bytes: int, folder: Path) -> None:
    """Finds each string of `blocks` in the vocabulary, with hash tables of about `max_bytes` at most.

    The results are written to the new `folder`, from which `read_positions` reads them.
    """
    folder.mkdir()
    count = max(math.ceil(vocabulary.index_bytes / max_bytes), 1)
    vocabulary_files = [folder / f"vocabulary{number}" for number in range(count)]
    query_files = [folder / f"queries{number}" for number in range(count)]
    with write_tables(vocabulary_files) as write:
        first = 0
        for values in vocabulary.values():
            table = pa.table({"value": values, "position": np.arange(first, first + len(values))})
            _, parts = _partition_by_hash(table, count)
            write(parts)
            first += len(values)
    with write_tables([folder / "order", *query_files]) as write:
        for text in blocks:
            order, parts = _partition_by_hash(pa.table({"value": text}), count)
            write([pa.table({"order": order}), *parts])
    for number, (vocabulary_file, query_file) in enumerate(zip(vocabulary_files, query_files, strict=True)):
        _join_partition(vocabulary_file, query_file, folder / f"results{number}")
        vocabulary_file.unlink()
        query_file.unlink()
        release_memory()


def _partition_by_hash(table: pa.Table, count: int) -> tuple[np.ndarray, list[pa.Table]]:
    return partition_table(table, text_hashes(table["value"].combine_chunks()) % count, count)


def _join_partition(vocabulary_file: Path, query_file: Path, result_file: Path) -> None:
    """Looks one partition's strings up in the same partition of the vocabulary, and writes the positions."""
    length = text_bytes = 0
    for table in read_tables(vocabulary_file):
        length += len(table)
        text_bytes += pc.sum(pc.binary_length(table["value"])).as_py() or 0
    index = StringIndex()
    index.reserve(length, text_bytes)
    # Each value is added once, so its count in the index can store its position in the whole vocabulary.
    for table in read_tables(vocabulary_file):
        index.add(table["value"].combine_chunks(), table["position"].to_numpy())
    with write_tables([result_file]) as write:
        for table in read_tables(query_file):
            codes = index.find(table["value"].combine_chunks())
            is_found = codes >= 0
            codes[is_found] = index.counts[codes[is_found]]
            write([pa.table({"position": codes})])


def read_positions(folder: Path) -> Iterator[np.ndarray]:
    """Yields, for each block given to `look_up_on_disk`, what `StringIndex.find` would have returned."""
    count = len(list(folder.glob("results*")))
    files = [folder / "order", *(folder / f"results{number}" for number in range(count))]
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(contextlib.closing(read_tables(file))) for file in files]
        for order, *parts in zip(*streams, strict=True):
            positions = np.empty(len(order), np.int64)
            positions[order[0].to_numpy()] = np.concatenate([part[0].to_numpy() for part in parts])
            yield positions
