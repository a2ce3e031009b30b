"""Spills tables to temporary Arrow files, and reads them back."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array


def partition_table(table: pa.Table, targets: np.ndarray, count: int) -> tuple[np.ndarray, list[pa.Table]]:
    """Splits a table into `count` parts, with row i going to part `targets[i]`.

    Returns the original row numbers in their new order, and the parts.
    """
    order = np.argsort(targets, kind="stable")
    sizes = np.bincount(targets, minlength=count)
    grouped = table.take(order)
    return order, [grouped.slice(stop - size, size) for stop, size in zip(sizes.cumsum(), sizes, strict=True)]


@contextlib.contextmanager
def write_tables(files: Sequence[Path]) -> Iterator[Callable[[Sequence[pa.Table]], None]]:
    """Opens Arrow files for writing, and yields a function that appends one table to each file."""
    with contextlib.ExitStack() as stack:
        sinks = [stack.enter_context(pa.OSFile(str(file), "wb")) for file in files]
        writers: list[pa.ipc.RecordBatchStreamWriter] = []

        def write(tables: Sequence[pa.Table]) -> None:
            if not writers:
                for sink, table in zip(sinks, tables, strict=True):
                    writers.append(stack.enter_context(pa.ipc.new_stream(sink, table.schema)))
            for writer, table in zip(writers, tables, strict=True):
                # Exactly one batch, even for an empty table, so that readers of several files stay in step.
                columns = [one_array(table, name) for name in table.column_names]
                writer.write_batch(pa.record_batch(columns, schema=table.schema))

        yield write


def read_tables(file: Path) -> Generator[pa.Table, None, None]:
    """Yields the tables that `write_tables` appended to `file`, in order."""
    with pa.OSFile(str(file)) as source:
        if not source.size():  # no table was written
            return
        for batch in pa.ipc.open_stream(source):
            yield pa.Table.from_batches([batch])
