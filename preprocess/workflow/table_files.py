"""Writes and reads the Parquet files of a workflow's encoders and side tables."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.data.decode import one_array
from ctrforge.data.parquet import open_parquet
from ctrforge.io.folder import StoredFolder
from preprocess.vocabulary.hashing import text_hashes
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary
from preprocess.workflow.side_table import SideTable
from preprocess.workflow.statistics import Encoding

# 2**64 divided by the golden ratio. Multiplying by it spreads each bit over the higher ones.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def encoding_digest(categories: Vocabulary, encoding: Encoding) -> str:
    """A hash of an encoder's categories and numbers. It ignores their order, which the memory limit sets."""
    total = start = 0
    for values in categories.values():
        bits = encoding.values[start : start + len(values)].view(np.uint32)
        mixed = (text_hashes(values).astype(np.uint64) << np.uint64(32) | bits) * _MIXER
        total += int((mixed ^ mixed >> np.uint64(29)).sum())
        start += len(values)
    return f"{total % 2**64:016x}"


def write_encoding(file: Path, categories: Vocabulary, encoding: Encoding) -> None:
    file.parent.mkdir(exist_ok=True)
    start = 0
    schema = FIELDS.append(pa.field("encoding", pa.float32()))
    with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for chunk in categories.chunks():
            writer.write_table(chunk.append_column("encoding", [encoding.values[start : start + len(chunk)]]))
            start += len(chunk)


def read_encoding(file: Path, unseen: float) -> tuple[Vocabulary, Encoding]:
    """Reads an encoder's numbers. Its categories stay on disk."""
    with open_parquet(file) as parquet:
        values = parquet.read(["encoding"])["encoding"].to_numpy()
    return Vocabulary((file,)), Encoding(np.append(values, np.float32(unseen)))


def write_side_table(folder: Path, number: int, side: SideTable) -> dict[str, Any]:
    """Writes a side table with its key as the first column, and returns its entry in `workflow.json`."""
    file = f"tables/{number}.parquet"
    (folder / file).parent.mkdir(exist_ok=True)
    pq.write_table(side.table.add_column(0, "_".join(side.on), [side.index.values]), folder / file)
    return {"on": list(side.on), "columns": side.table.column_names, "file": file}


def read_side_table(folder: StoredFolder, entry: dict[str, Any]) -> SideTable:
    with open_parquet(folder.verified(entry["file"])) as parquet:
        table = parquet.read().combine_chunks()
    index = StringIndex()
    index.add(one_array(table.select([0]), table.column_names[0]))
    name = f"the side table of {', '.join(entry['on'])}"
    return SideTable(name, tuple(entry["on"]), index, table.remove_column(0))
