"""A dataset's record of the ids that `preprocess --evict_after` gave to other values.

A workflow's *generation* is the number of workflows that it descends from. An older model or dataset is
outdated in each id that was reused in a later generation than its own.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrforge.data.dataset import Dataset
from ctrforge.data.parquet import open_parquet

# A Parquet file without the suffix, so that no pattern such as *.parquet takes it for rows.
REUSED_IDS_FILE = "_reused_ids"
_FIELDS = pa.schema([("column", pa.string()), ("id", pa.int64()), ("reused_at", pa.int32())])


def write_reused_ids(folder: Path, columns: Iterable[tuple[str, np.ndarray, np.ndarray]]) -> None:
    """Writes each column's name, its reused ids in ascending order, and the generation of each reuse."""
    options = {"use_dictionary": ["column", "reused_at"], "column_encoding": {"id": "DELTA_BINARY_PACKED"}}
    with pq.ParquetWriter(folder / REUSED_IDS_FILE, _FIELDS, **options) as writer:
        for name, ids, generations in columns:
            writer.write_table(pa.table([pa.repeat(name, len(ids)), ids, generations], schema=_FIELDS))


def ids_reused_since(fingerprint: str | None, data: Dataset) -> dict[str, np.ndarray]:
    """By column, the ids that stand for other values in `data` than in the older workflow `fingerprint`."""
    provenance = data.provenance
    if fingerprint not in provenance.lineage or fingerprint in (
        provenance.fingerprint,
        *provenance.ancestors,
    ):
        return {}
    # A vocabulary may return to an earlier state, and so may its fingerprint. The latest one counts.
    generation = max(number for number, each in enumerate(provenance.lineage) if each == fingerprint)
    found: dict[str, list[np.ndarray]] = {}
    with open_parquet(data.folder.verified(REUSED_IDS_FILE)) as file:
        for group in range(file.num_row_groups):  # each holds one column's ids
            table = file.read_row_group(group)
            if ids := table["id"].filter(pc.greater(table["reused_at"], generation)):
                found.setdefault(table["column"][0].as_py(), []).append(ids.to_numpy())
    return {name: np.concatenate(parts) for name, parts in found.items()}
