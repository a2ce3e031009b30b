"""Tells whether raw rows have changed, so that work on them is resumed only if they haven't."""

import hashlib
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.io import bigquery, mirror
from preprocess.readers.sources import Source

_ROWS_TO_HASH = 10_000


def signature_of(source: Source) -> Any:
    """What tells a source from a changed one: a file's name, size and time, or a hash of a table's rows."""
    if bigquery.is_table(source.name):  # two reads may differ in their order
        return source.name, pq.read_metadata(source.content).num_rows
    if source.is_file:
        status = source.content.stat()
        return source.name, mirror.version_of(source.content) or (status.st_size, status.st_mtime_ns)
    table = source.content
    is_arrow = isinstance(table, pa.Table)
    digest = hashlib.sha256(repr(list(table.column_names if is_arrow else table.columns)).encode())
    for start in range(0, len(table), _ROWS_TO_HASH):
        rows = table[start : start + _ROWS_TO_HASH] if is_arrow else table.iloc[start : start + _ROWS_TO_HASH]
        digest.update(repr(rows.to_pydict() if is_arrow else rows.to_numpy().tolist()).encode())
    return digest.hexdigest()
