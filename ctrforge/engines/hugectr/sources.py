"""Gives HugeCTR's reader files that it reads correctly.

That reader takes columns by position, reads any bytes as float32, ignores nulls, checks no id and takes paths
literally. So a dataset gets a description of its own in a scratch folder, or a copy where that is not enough.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.batch import offsets_of
from ctrforge.data.dataset import DATASET_FORMAT, METADATA_FILE, Dataset
from ctrforge.data.decode import Origin, decode, is_list, is_number, one_array
from ctrforge.data.file_list import FILE_LIST
from ctrforge.data.parquet import open_parquet
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import ROW_GROUP_ROWS, arrow_schema, write_dataset, write_description
from ctrforge.engines.hugectr.cudf_support import cudf_can_decode
from ctrforge.errors import DataError
from ctrforge.io.paths import read_json
from ctrforge.io.staging import replacing
from ctrforge.log import log

# The most that one reader worker's rows may exceed another's, as a ratio.
_UNEVEN_SHARES = 1.05


def evaluation_shape(data: Dataset, batch_size: int, max_batches: int | None, gpus: int) -> tuple[int, int]:
    """The count and size of equal validation batches that cover nearly all the rows.

    HugeCTR's reader never rewinds, so each validation must consume its file exactly.
    """
    rows = min(data.rows, batch_size * (max_batches or data.rows))
    if rows < gpus:
        raise DataError(f"{data.source} has {rows} rows, too few to share among {gpus} GPUs. Use more.")
    batches = min(math.ceil(rows / batch_size), rows // gpus)
    return batches, rows // batches // gpus * gpus


def reader_workers(file_list: Path, most: int) -> int:
    """The largest count of reader workers, up to `most`, among which the files' rows divide evenly.

    The workers take the files in turn and give one batch each in turn, so a worker with fewer rows would
    repeat rows before the others had read theirs. `read_file_sequentially` would avoid that, but its
    threads share flags without a lock, and can hang.
    """
    rows = [
        entry["num_rows"] for entry in read_json(file_list.with_name(METADATA_FILE), DataError)["file_stats"]
    ]
    for workers in range(min(most, len(rows)), 1, -1):
        shares = [sum(rows[worker::workers]) for worker in range(workers)]
        if max(shares) <= _UNEVEN_SHARES * min(shares):
            return workers
    return 1


def from_row(data: Dataset, row: int) -> Dataset:
    """The dataset with its files rotated to start at the file that holds that training row.

    HugeCTR's reader can't seek, so this is how a resumed run gets near its place in the data.
    """
    ends = list(itertools.accumulate(part.rows for part in data.parts))
    first = bisect.bisect_right(ends, row % data.rows) if row else 0
    return replace(data, parts=data.parts[first:] + data.parts[:first])


def stage(data: Dataset, schema: Schema, folder: Path) -> Path:
    """Prepares the whole dataset for HugeCTR in `folder`, and returns its file list.

    The files are linked where HugeCTR reads them correctly as they are, and copied otherwise.
    """
    data.check_fits(schema)
    if not _is_readable_in_place(data, schema):
        log.info(f"copying {data.source} to {folder}, with the columns and encodings that HugeCTR needs")
        return stage_copy(data, schema, folder, data.rows, one_file=False)
    if not data.provenance.fingerprint:  # `ctrforge preprocess` has checked its own
        log.info(f"checking every value of {data.source}")
        for _ in _checked_tables(data, schema):
            pass
    folder.mkdir()
    rows = {}
    for number, part in enumerate(part for part in data.parts if part.rows):
        (folder / f"part_{number}.parquet").symlink_to(part.path.absolute())
        rows[f"part_{number}.parquet"] = part.rows
    write_description(folder, folder, rows, schema, data.parts[0].columns)
    return folder / FILE_LIST


def stage_copy(data: Dataset, schema: Schema, folder: Path, rows: int, one_file: bool = True) -> Path:
    """Copies exactly the first `rows` into `folder` in the form HugeCTR needs, and returns the file list.

    The copy has a column for each slot, and the lists' lengths as further continuous columns. Its columns get
    numbers for names, because several slots may read the same column.
    """
    numbers = map("column_{}".format, itertools.count())
    slots = tuple(
        Slot(next(numbers), slot.size, slot.position is not None or _is_list(data, slot.name))
        for slot in schema.slots
    )
    dense = tuple(next(numbers) for _ in (*schema.dense, *schema.lengths))
    numbered = Schema(tuple(next(numbers) for _ in schema.labels), dense, (slots,))
    fields = arrow_schema(numbered)

    def tables() -> Iterator[pa.Table]:
        left = rows
        for table in _checked_tables(data, schema):
            yield pa.table(_columns(table.slice(0, left), schema), fields.names).cast(fields, safe=False)
            if (left := left - len(table)) <= 0:
                return

    with replacing(folder, DATASET_FORMAT) as staging:
        staging.commit(write_dataset(staging, tables(), numbered, None, [rows] if one_file else None))
    return folder / FILE_LIST


def _columns(table: pa.Table, schema: Schema) -> list[pa.Array]:
    """The columns that HugeCTR reads: one for each slot, then the continuous ones, the lengths and labels."""
    counts = {
        name: _id_counts(one_array(table, name))
        for name in {*schema.lengths, *(slot.name for slot in schema.slots if slot.position is not None)}
    }
    slots = [
        one_array(table, slot.name)
        if slot.position is None
        else _item_lists(one_array(table, slot.name), counts[slot.name], slot.position)
        for slot in schema.slots
    ]
    lengths = [pa.array(counts[name]) for name in schema.lengths]
    dense, labels = ([one_array(table, name) for name in names] for names in (schema.dense, schema.labels))
    return [*slots, *dense, *lengths, *labels]


def _id_counts(column: pa.Array) -> np.ndarray:
    return pc.list_value_length(column).to_numpy() if is_list(column.type) else np.ones(len(column), np.int32)


def _item_lists(column: pa.Array, counts: np.ndarray, position: int) -> pa.Array:
    """Each row's item at a position, counted from the latest, as a list of that item or of none.

    HugeCTR looks an empty list up as zeros. Its samples pad with the id -1, which learns a vector instead.
    """
    is_present = counts > position
    items = column.flatten() if is_list(column.type) else column
    starts = offsets_of(is_present).astype(np.int32)
    return pa.ListArray.from_arrays(starts, items.take(counts.cumsum()[is_present] - 1 - position))


def _is_list(data: Dataset, column: str) -> bool:
    return column in data.parts[0].list_columns


def _is_readable_in_place(data: Dataset, schema: Schema) -> bool:
    """Whether the files' column order, types and encodings are those that HugeCTR needs."""
    if schema.lengths or any(slot.position is not None for slot in schema.slots):
        return False
    first = data.parts[0]
    slots = tuple(replace(slot, is_list=_is_list(data, slot.name)) for slot in schema.slots)
    needed = arrow_schema(replace(schema, sparse=(slots,)))
    for names in ([slot.name for slot in slots], schema.dense, schema.labels):
        positions = list(map(first.columns.index, names))
        if positions != sorted(set(positions)):
            return False
    alike = all(part.fields.equals(first.fields) for part in data.parts)
    # It decodes every column, and takes numbers only.
    alike = alike and all(is_number(f.type) or f.name in data.categorical for f in first.fields)
    alike = alike and all(first.fields.field(field.name).type == field.type for field in needed)
    return alike and all(cudf_can_decode(part.path) for part in data.parts)


def _checked_tables(data: Dataset, schema: Schema) -> Iterator[pa.Table]:
    """Yields the dataset's rows, and raises DataError at a value that a model would misread."""
    for part in data.parts:
        with open_parquet(part.path) as file:
            first = 1
            for rows in file.iter_batches(ROW_GROUP_ROWS, columns=schema.columns):
                table = pa.Table.from_batches([rows])
                decode(table, schema, Origin(str(part.path), first))
                first += len(table)
                yield table
