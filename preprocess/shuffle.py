"""A uniform shuffle of any number of rows in bounded memory."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.writer import regrouped
from preprocess.values import one_array

BYTES_IN_MEMORY = 24 << 20
PILES = 128
_ROWS_SAMPLED = 256


def shuffled(tables: Iterable[pa.Table], random: np.random.Generator, scratch: Path) -> Iterator[pa.Table]:
    """Deals rows onto piles on disk at random, then shuffles each pile in turn, the same way."""
    tables = iter(tables)
    first = []
    for table in tables:
        first.append(table)
        if sum(map(len, first)) >= _ROWS_SAMPLED:
            break
    if any(first):
        rows = max(BYTES_IN_MEMORY // _row_bytes(pa.concat_tables(first).slice(0, _ROWS_SAMPLED)), 2)
        yield from _shuffled(itertools.chain(first, tables), rows, PILES, random, scratch)


def _row_bytes(sample: pa.Table) -> int:
    """From the values alone, so that the order doesn't depend on how the rows arrived."""
    total = 16  # for its place in the new order
    for column in sample.columns:
        is_fixed = pa.types.is_primitive(column.type)
        total += 4 if is_fixed else 4 * len(repr(column.to_pylist())) // len(sample)
    return total


def _shuffled(
    tables: Iterable[pa.Table], rows: int, pile_count: int, random: np.random.Generator, scratch: Path
) -> Generator[pa.Table, None, None]:
    chunks = regrouped(tables, rows)
    head = list(itertools.islice(chunks, 2))
    if len(head) < 2:
        yield from (chunk.take(random.permutation(len(chunk))) for chunk in head)
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        piles, sizes = (
            [Path(folder) / f"{number}.arrow" for number in range(pile_count)],
            np.zeros(pile_count, int),
        )
        with write_tables(piles) as write:
            while (chunk := head.pop(0) if head else next(chunks, None)) is not None:
                targets = random.integers(pile_count, size=len(chunk), dtype=np.uint8)
                dealt, counts = (
                    chunk.take(np.argsort(targets, kind="stable")),
                    np.bincount(targets, minlength=pile_count),
                )
                write(
                    [
                        dealt.slice(stop - count, count)
                        for stop, count in zip(counts.cumsum(), counts, strict=True)
                    ]
                )
                sizes += counts
        for pile, size in zip(piles, sizes, strict=True):
            yield from _shuffled(read_tables(pile), rows, min(2 * -(-size // rows), PILES), random, scratch)
            pile.unlink()


@contextlib.contextmanager
def write_tables(files: Sequence[Path]) -> Iterator[Callable[[Sequence[pa.Table]], None]]:
    """Gives a function that adds one table to each file."""
    with contextlib.ExitStack() as stack:
        sinks = [stack.enter_context(pa.OSFile(str(file), "wb")) for file in files]
        writers: list[pa.ipc.RecordBatchStreamWriter] = []

        def write(tables: Sequence[pa.Table]) -> None:
            if not writers:
                pairs = zip(sinks, tables, strict=True)
                writers.extend(
                    stack.enter_context(pa.ipc.new_stream(sink, table.schema)) for sink, table in pairs
                )
            for writer, table in zip(writers, tables, strict=True):
                # One batch each, an empty one too, so that readers of several files stay in step.
                columns = [one_array(table, name) for name in table.column_names]
                writer.write_batch(pa.record_batch(columns, schema=table.schema))

        yield write


def read_tables(file: Path) -> Generator[pa.Table, None, None]:
    with pa.OSFile(str(file)) as source:
        yield from (
            pa.Table.from_batches([rows]) for rows in (pa.ipc.open_stream(source) if source.size() else ())
        )
