"""A uniform shuffle of any number of rows in bounded memory."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.writer import regrouped

ROWS_IN_MEMORY = 131_072
PILES = 64


def shuffled(tables: Iterable[pa.Table], random: np.random.Generator, scratch: Path) -> Iterator[pa.Table]:
    """Deals rows onto piles on disk at random, then shuffles each pile in turn, the same way."""
    chunks = regrouped(tables, ROWS_IN_MEMORY)
    head = list(itertools.islice(chunks, 2))
    if len(head) < 2:
        yield from (chunk.take(random.permutation(len(chunk))) for chunk in head)
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        piles = [Path(folder) / f"{number}.arrow" for number in range(PILES)]
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(pa.OSFile(str(pile), "wb")) for pile in piles]
            writers = [stack.enter_context(pa.ipc.new_stream(file, head[0].schema)) for file in files]
            while (chunk := head.pop(0) if head else next(chunks, None)) is not None:
                _deal(chunk, writers, random)
        for pile in piles:
            yield from shuffled(_read_pile(pile), random, scratch)
            pile.unlink()


def _deal(
    chunk: pa.Table, writers: list[pa.ipc.RecordBatchStreamWriter], random: np.random.Generator
) -> None:
    targets = random.integers(len(writers), size=len(chunk), dtype=np.uint8)
    dealt = chunk.take(np.argsort(targets, kind="stable"))
    sizes = np.bincount(targets, minlength=len(writers))
    for writer, stop, size in zip(writers, sizes.cumsum(), sizes, strict=True):
        writer.write_table(dealt.slice(stop - size, size))


def _read_pile(pile: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(pile)) as file:
        yield from (pa.Table.from_batches([rows]) for rows in pa.ipc.open_stream(file))
