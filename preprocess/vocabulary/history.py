"""What a vocabulary remembers from one `--extend` to the next. None of it changes how a row is transformed.

A value is *pending* while it has been counted but has no id. A value or id is *idle* for as many extensions
in a row as its value has been absent from the training rows.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.data.parquet import open_parquet
from preprocess.readers.values import TEXT

# The pending values, with their counts over all extensions.
PENDING = "pending"
# A row for each value of the vocabulary, in order. `reused_at` is 0 for an id that still has its first value,
# and otherwise the generation of the workflow that gave the id its present value.
USAGE = "usage"
FIELDS_BY_KIND = {
    PENDING: pa.schema([("value", TEXT), ("count", pa.int64()), ("idle", pa.int32())]),
    USAGE: pa.schema([("idle", pa.int32()), ("reused_at", pa.int32())]),
}

# A function for each kind of table that returns its Parquet file. Scoring calls none, and so fetches no file.
History = Mapping[str, Callable[[], Path]]


def read_history(history: History, kind: str) -> pa.Table:
    """Reads one kind of table, which is empty if the history lacks it."""
    if kind not in history:
        return FIELDS_BY_KIND[kind].empty_table()
    with open_parquet(history[kind]()) as file:
        return file.read(use_threads=False).cast(FIELDS_BY_KIND[kind])


def write_history(tables: Mapping[str, pa.Table], folder: Path) -> History:
    """Writes the tables that have rows into `folder`, so that they need no memory until they are stored."""
    files = {kind: folder / f"{kind}.parquet" for kind, table in tables.items() if len(table)}
    for kind, file in files.items():
        folder.mkdir(exist_ok=True)
        table = tables[kind].cast(FIELDS_BY_KIND[kind])
        pq.write_table(table, file, use_dictionary=["count", "idle", "reused_at"], write_statistics=False)
    return {kind: file.absolute for kind, file in files.items()}


def reuse_generations(history: History) -> np.ndarray:
    """The `reused_at` of each value of the vocabulary, or an empty array if eviction was never on."""
    return read_history(history, USAGE)["reused_at"].to_numpy()
