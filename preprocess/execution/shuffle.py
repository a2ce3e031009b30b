"""A uniform shuffle of any number of rows in bounded memory."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.data.writer import ROW_GROUP_ROWS, regrouped
from ctrforge.jit.decorators import serial

BYTES_IN_MEMORY = 24 << 20
PILES = 128
_ROWS_SAMPLED = 256
_TILE = 16
# A name that no file has.
_PACKED_COLUMN = "\0packed"


def shuffled(
    tables: Iterable[pa.Table], random: np.random.Generator, scratch: Path, whole: Collection[str] = ()
) -> Iterator[pa.Table]:
    """Deals rows onto piles on disk at random, then shuffles each pile in turn, the same way.

    The columns in `whole` have no missing values, which lets them move faster.
    """
    tables = iter(tables)
    first = []
    for table in tables:
        first.append(table)
        if sum(map(len, first)) >= _ROWS_SAMPLED:
            break
    if any(first):
        rows = max(BYTES_IN_MEMORY // _row_bytes(pa.concat_tables(first).slice(0, _ROWS_SAMPLED)), 2)
        narrow = pa.schema(
            [f for f in first[0].schema if f.name in whole and f.type in (pa.int32(), pa.float32())]
        )
        packed = (_packed(table, narrow) for table in itertools.chain(first, tables) if len(table))
        mixed = _shuffled(packed, rows, PILES, random, scratch)
        yield from (_unpacked(table, narrow) for table in regrouped(mixed, ROW_GROUP_ROWS))


@serial
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    for top in range(0, source.shape[0], _TILE):
        for left in range(0, source.shape[1], _TILE):
            for i in range(np.uintp(top), np.uintp(min(top + _TILE, source.shape[0]))):
                for j in range(np.uintp(left), np.uintp(min(left + _TILE, source.shape[1]))):
                    target[j, i] = source[i, j]


def _packed(table: pa.Table, narrow: pa.Schema) -> pa.Table:
    """With those four-byte columns as one, so that a row's values lie together."""
    if not narrow:
        return table
    rows = np.empty((len(table), len(narrow)), np.int32)
    _transpose(np.stack([one_array(table, name).to_numpy().view(np.int32) for name in narrow.names]), rows)
    column = pa.Array.from_buffers(pa.binary(4 * len(narrow)), len(table), [None, pa.py_buffer(rows)])
    return table.drop_columns(narrow.names).append_column(_PACKED_COLUMN, column)


def _unpacked(table: pa.Table, narrow: pa.Schema) -> pa.Table:
    if not narrow:
        return table
    packed, columns = one_array(table, _PACKED_COLUMN), np.empty((len(narrow), len(table)), np.int32)
    rows = np.frombuffer(packed.buffers()[1], np.int32, columns.size, 4 * len(narrow) * packed.offset)
    _transpose(np.require(rows, requirements="W").reshape(len(table), -1), columns)
    own = {f.name: pa.array(values).view(f.type) for f, values in zip(narrow, columns, strict=True)}
    return pa.table({**own, **{name: table[name] for name in table.column_names if name != _PACKED_COLUMN}})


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
