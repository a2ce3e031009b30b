"""Tells whether a run's inputs have changed, so that it is resumed only if they haven't."""

import hashlib
import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.io import bigquery, mirror
from ctrforge.io.folder import checksum
from ctrforge.store.model import WORKFLOW_FOLDER, WORKFLOW_FORMAT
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


def checksums_at(path: Path) -> list[str]:
    """The checksum of a small file, such as a recipe, or that of the fitted workflow in a folder."""
    manifests = (folder / WORKFLOW_FORMAT.manifest_name for folder in (path, path / WORKFLOW_FOLDER))
    return [checksum(file) for file in (path, *manifests) if os.path.isfile(file)]
