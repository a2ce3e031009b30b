"""A uniform shuffle of any number of rows in bounded memory."""

import itertools
import math
import tempfile
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.data.writer import ROW_GROUP_ROWS, regrouped, table_weight
from ctrforge.jit.decorators import serial
from ctrforge.runtime.prefetch import mapped_ahead
from preprocess.execution.spill import partition_table, read_tables, write_tables

# Rows up to this size are shuffled in memory. Changing these two numbers changes the seeded order.
BYTES_IN_MEMORY = 24 << 20
MAX_BUCKETS = 128
_ROWS_SAMPLED = 256
_TILE = 16
# The NUL character keeps this name apart from every column of a user's file.
_PACKED_COLUMN = "\0packed"


def shuffled(
    tables: Iterable[pa.Table],
    random: np.random.Generator,
    scratch: Path,
    non_null: Collection[str] = (),
    workers: int = 1,
) -> Iterator[pa.Table]:
    """Yields the rows of `tables` in a uniformly random order, using files under `scratch` if necessary.

    The columns named in `non_null` must have no missing values, which lets them be moved faster. `workers`
    threads pack and unpack those columns. The order doesn't depend on their number.
    """
    tables = iter(tables)
    first = []
    for table in tables:
        first.append(table)
        if sum(map(len, first)) >= _ROWS_SAMPLED:
            break
    if not any(first):
        return
    sample = pa.concat_tables(first).slice(0, _ROWS_SAMPLED)
    rows_in_memory = max(BYTES_IN_MEMORY // _row_bytes(sample), 2)
    packed_fields = pa.schema(
        [f for f in first[0].schema if f.name in non_null and f.type in (pa.int32(), pa.float32())]
    )

    def on_workers(function: Callable[..., pa.Table], blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
        return mapped_ahead(partial(function, packed_fields=packed_fields), blocks, workers, table_weight)

    packed = on_workers(_packed, filter(len, itertools.chain(first, tables)))
    mixed = _bucket_shuffle(packed, rows_in_memory, MAX_BUCKETS, random, scratch)
    yield from on_workers(_unpacked, regrouped(mixed, ROW_GROUP_ROWS))


@serial
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Writes the transpose of `source` into `target`, in tiles that fit the cache."""
    for top in range(0, source.shape[0], _TILE):
        for left in range(0, source.shape[1], _TILE):
            for i in range(np.uintp(top), np.uintp(min(top + _TILE, source.shape[0]))):
                for j in range(np.uintp(left), np.uintp(min(left + _TILE, source.shape[1]))):
                    target[j, i] = source[i, j]


def _packed(table: pa.Table, packed_fields: pa.Schema) -> pa.Table:
    """Merges four-byte columns into one binary column, so that moving a row is a single copy."""
    if not packed_fields:
        return table
    rows = np.empty((len(table), len(packed_fields)), np.int32)
    _transpose(
        np.stack([one_array(table, name).to_numpy().view(np.int32) for name in packed_fields.names]), rows
    )
    column = pa.Array.from_buffers(pa.binary(4 * len(packed_fields)), len(table), [None, pa.py_buffer(rows)])
    return table.drop_columns(packed_fields.names).append_column(_PACKED_COLUMN, column)


def _unpacked(table: pa.Table, packed_fields: pa.Schema) -> pa.Table:
    """Restores the columns that `_packed` merged."""
    if not packed_fields:
        return table
    packed = one_array(table, _PACKED_COLUMN)
    columns = np.empty((len(packed_fields), len(table)), np.int32)
    rows = np.frombuffer(packed.buffers()[1], np.int32, columns.size, 4 * len(packed_fields) * packed.offset)
    _transpose(np.require(rows, requirements="W").reshape(len(table), -1), columns)
    restored = {
        f.name: pa.array(values).view(f.type) for f, values in zip(packed_fields, columns, strict=True)
    }
    others = {name: table[name] for name in table.column_names if name != _PACKED_COLUMN}
    return pa.table({**restored, **others})


def _row_bytes(sample: pa.Table) -> int:
    """Estimates a row's size in bytes.

    Only the values count, and not Arrow's buffers, so that the shuffle doesn't depend on the input's format.
    """
    total = 16  # for the row's entry in the permutation
    for column in sample.columns:
        is_fixed = pa.types.is_primitive(column.type)
        total += 4 if is_fixed else 4 * len(repr(column.to_pylist())) // len(sample)
    return total


def _bucket_shuffle(
    tables: Iterable[pa.Table],
    rows_in_memory: int,
    bucket_count: int,
    random: np.random.Generator,
    scratch: Path,
) -> Generator[pa.Table, None, None]:
    """Permutes the rows in memory if they fit, or else scatters them over files and shuffles each file."""
    chunks = regrouped(tables, rows_in_memory)
    head = list(itertools.islice(chunks, 2))
    if len(head) < 2:
        yield from (chunk.take(random.permutation(len(chunk))) for chunk in head)
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        buckets = [Path(folder) / f"{number}.arrow" for number in range(bucket_count)]
        sizes = np.zeros(bucket_count, int)
        with write_tables(buckets) as write:
            # Popping frees the first two chunks, which itertools.chain would keep alive.
            while (chunk := head.pop(0) if head else next(chunks, None)) is not None:
                targets = random.integers(bucket_count, size=len(chunk), dtype=np.uint8)
                _, parts = partition_table(chunk, targets, bucket_count)
                write(parts)
                sizes += [len(part) for part in parts]
        for bucket, size in zip(buckets, sizes, strict=True):
            inner_count = min(2 * math.ceil(size / rows_in_memory), MAX_BUCKETS)
            yield from _bucket_shuffle(read_tables(bucket), rows_in_memory, inner_count, random, scratch)
            bucket.unlink()
