"""Looks values up in a vocabulary that doesn't fit in memory. Both are cut by hash into shares that do."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.execution.spill import read_tables, write_tables
from preprocess.memory import release_memory
from preprocess.vocabulary.hashing import text_hashes
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import Vocabulary


def positions_in(vocabulary: Vocabulary, blocks: Iterable[pa.Array], most_bytes: int, folder: Path) -> None:
    """Leaves in `folder` what `read_positions` gives."""
    folder.mkdir()
    count = max(math.ceil(vocabulary.index_bytes / most_bytes), 1)
    known, asked = ([folder / f"{kind}{share}" for share in range(count)] for kind in ("known", "asked"))
    with write_tables(known) as write:
        first = 0
        for values in vocabulary.values():
            write(
                _shares(
                    pa.table([values, np.arange(first, first + len(values))], ["value", "position"]), count
                )[1]
            )
            first += len(values)
    with write_tables([folder / "order", *asked]) as write:
        for text in blocks:
            order, shares = _shares(pa.table([text], ["value"]), count)
            write([pa.table({"order": order}), *shares])
    for share, (values_file, text_file) in enumerate(zip(known, asked, strict=True)):
        _answer(values_file, text_file, folder / f"found{share}")
        values_file.unlink()
        text_file.unlink()
        release_memory()


def _shares(table: pa.Table, count: int) -> tuple[np.ndarray, list[pa.Table]]:
    owners = text_hashes(table["value"].combine_chunks()) % count
    order, sizes = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count)
    dealt = table.take(order)
    return order, [dealt.slice(stop - size, size) for stop, size in zip(sizes.cumsum(), sizes, strict=True)]


def _answer(values_file: Path, text_file: Path, found_file: Path) -> None:
    index, sizes = (
        StringIndex(),
        [
            (len(table), pc.sum(pc.binary_length(table["value"])).as_py() or 0)
            for table in read_tables(values_file)
        ],
    )
    index.reserve(sum(count for count, _ in sizes), sum(size for _, size in sizes))
    for table in read_tables(values_file):  # each value's count holds its position
        index.add(table["value"].combine_chunks(), table["position"].to_numpy())
    with write_tables([found_file]) as write:
        for table in read_tables(text_file):
            numbers = index.find(table["value"].combine_chunks())
            numbers[numbers >= 0] = index.counts[numbers[numbers >= 0]]
            write([pa.table({"position": numbers})])


def read_positions(folder: Path) -> Iterator[np.ndarray]:
    """For each block, what `StringIndex.find` would give."""
    count = len(list(folder.glob("found*")))
    files = [folder / "order", *(folder / f"found{share}" for share in range(count))]
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(contextlib.closing(read_tables(file))) for file in files]
        for order, *shares in zip(*streams, strict=True):
            positions = np.empty(len(order), np.int64)
            positions[order[0].to_numpy()] = np.concatenate([share[0].to_numpy() for share in shares])
            yield positions
