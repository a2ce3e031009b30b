"""Writes a dataset folder that HugeCTR, NVTabular and ctrforge all read."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.dataset import FINGERPRINT_KEY, METADATA_FILE, NEGATIVE_RATE_KEY, SCHEMA_FILE, WEIGHT_KEY
from ctrforge.data.file_list import FILE_LIST, write_file_list
from ctrforge.data.label_counts import LabelCounts
from ctrforge.data.parquet import check_pyarrow
from ctrforge.data.pbtxt import schema_text
from ctrforge.data.row_groups import EncodedGroup, write_groups
from ctrforge.data.schema import Schema
from ctrforge.io.paths import mounted_path, write_json
from ctrforge.io.staging import Staging
from ctrforge.runtime.environment import usable_cores
from ctrforge.runtime.prefetch import mapped_ahead

ROW_GROUP_ROWS = 32_768
ROW_GROUPS_PER_FILE = 32
_DEFAULT_WORKERS = 8
_BYTES_PER_WORKER = 16 << 20
# Dictionaries make smaller files than Snappy does, which are read three times as fast.
_PARQUET_OPTIONS = {
    "compression": "none",
    "use_dictionary": True,
    "write_page_checksum": True,
    # The cuDF in HugeCTR's image supports version 2 only in part, and newer pyarrow writes it by default.
    "data_page_version": "1.0",
}


def arrow_schema(schema: Schema) -> pa.Schema:
    """The Arrow schema of a dataset's files: int64 ids, and float32 dense columns, labels and weights.

    HugeCTR's reader would silently misread any other types.
    """
    keys = [(slot.name, pa.list_(pa.int64()) if slot.is_list else pa.int64()) for slot in schema.slots]
    floats = [*schema.dense, *schema.labels, *([schema.weight] if schema.weight else [])]
    return pa.schema([*keys, *((name, pa.float32()) for name in floats)])


def table_weight(table: pa.Table) -> float:
    """How many workers' share of the memory a table takes, which matters if it is very wide."""
    return table.nbytes / _BYTES_PER_WORKER


def regrouped(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Regroups a stream of tables into tables of exactly `rows` rows. Only the last can be shorter."""
    pending = None
    for table in tables:
        pending = table if pending is None else pa.concat_tables([pending, table])
        while len(pending) >= rows:
            yield pending.slice(0, rows)
            pending = pending.slice(rows)
    if pending is not None and len(pending):
        yield pending


def _row_groups_by_file(tables: Iterable[pa.Table], sizes: Iterable[int]) -> Iterator[tuple[int, pa.Table]]:
    """Splits tables into row groups for files of `sizes` rows, and yields each with its file's number."""
    groups = regrouped(tables, ROW_GROUP_ROWS)
    pending = None
    for number, left in enumerate(sizes):
        while left:
            if not pending:
                pending = next(groups, None)
            if pending is None:
                return
            group = pending.slice(0, left)
            pending = pending.slice(len(group))
            left -= len(group)
            yield number, group
    next(groups, None)  # lets the generator behind `tables` run to its end


def write_dataset(
    staging: Staging,
    tables: Iterable[pa.Table],
    schema: Schema,
    fingerprint: str | None,
    file_sizes: Iterable[int] | None = None,
    kept: Sequence[str] = (),
    negative_rate: float | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Writes a dataset's Parquet and metadata files into `staging`, and returns its manifest's entries.

    `file_sizes` gives the number of rows in each file. `kept` names columns to write beside the schema's.
    `negative_rate` is the share of the negatives that `tables` still have, if they were downsampled.
    `workers` threads encode the row groups. The files don't depend on their number.
    """
    check_pyarrow()
    max_keys = {slot.name: slot.max_keys if slot.ids_of else 1 for slot in schema.slots if slot.is_list}
    file_rows: dict[str, int] = {}
    label_counts = LabelCounts(schema)
    fields = arrow_schema(schema)
    groups = _row_groups_by_file(tables, file_sizes or itertools.repeat(ROW_GROUP_ROWS * ROW_GROUPS_PER_FILE))
    first = list(itertools.islice(groups, 1))
    fields = pa.schema([*fields, *(group.schema.field(name) for _, group in first for name in kept)])
    # Stamped on every file, so that a file which was made otherwise is detected.
    stamps = {FINGERPRINT_KEY: fingerprint, WEIGHT_KEY: schema.weight, NEGATIVE_RATE_KEY: negative_rate}
    if any(stamps.values()):
        fields = fields.with_metadata({key: str(value) for key, value in stamps.items() if value})

    def encode(numbered: tuple[int, pa.Table]) -> tuple[int, pa.Table, EncodedGroup]:
        group = numbered[1].select(fields.names).combine_chunks().cast(fields)
        counted = group.select([*max_keys, *schema.labels])
        return numbered[0], counted, EncodedGroup(group, _PARQUET_OPTIONS)

    def count(group: pa.Table, encoded: EncodedGroup) -> EncodedGroup:
        label_counts.add(group)
        for column, longest in max_keys.items():
            max_keys[column] = max(longest, pc.max(pc.list_value_length(group[column])).as_py())
        return encoded

    numbered = itertools.chain(first, groups)
    workers = workers or min(usable_cores(), _DEFAULT_WORKERS)
    with closing(mapped_ahead(encode, numbered, workers, lambda pair: table_weight(pair[1]))) as ready:
        for number, file_groups in itertools.groupby(ready, lambda triple: triple[0]):
            name = f"part_{number}.parquet"
            file_rows[name] = write_groups(staging.path / name, (count(*rest) for _, *rest in file_groups))

    write_description(staging.path, staging.root, file_rows, schema, fields.names)
    slots = tuple(replace(slot, max_keys=max_keys.get(slot.name, 1)) for slot in schema.slots)
    (staging.path / SCHEMA_FILE).write_text(schema_text(replace(schema, sparse=(slots,))), encoding="ascii")
    task = {} if schema.task == "binary" else {"task": schema.task}
    weighting = {"weight": schema.weight, "negative_rate": negative_rate}
    sequences = {slot.name: slot.ids_of for slot in schema.slots if slot.ids_of}
    in_version_3 = {
        "sequences": sequences,
        "regression_labels": schema.regression_labels,
        "missing_labels": label_counts.missing_labels(),
    }
    return {
        "format_version": 3 if any(in_version_3.values()) else 2 if any(weighting.values()) else 1,
        **{name: value for name, value in (weighting | in_version_3).items() if value},
        "rows": sum(file_rows.values()),
        "workflow_fingerprint": fingerprint,
        "max_keys": max_keys,
        **task,
        **({"positive_rates": rates} if (rates := label_counts.positive_rates()) else {}),
    }


def write_description(
    folder: Path, final_folder: Path, file_rows: Mapping[str, int], schema: Schema, columns: Sequence[str]
) -> None:
    """Writes into `folder` the `_metadata.json` and the file list that HugeCTR's reader needs.

    They describe data files that have these `columns`, and that will end up in `final_folder`.
    """

    def described(names: Iterable[str]) -> list[dict[str, Any]]:
        return [{"col_name": name, "index": columns.index(name)} for name in names]

    metadata = {
        "file_stats": [{"file_name": name, "num_rows": rows} for name, rows in file_rows.items()],
        "cats": described(slot.name for slot in schema.slots),
        "conts": described(schema.dense),
        "labels": described(schema.labels),
    }
    write_json(folder / METADATA_FILE, metadata)
    write_file_list(folder / FILE_LIST, [mounted_path(final_folder) / name for name in file_rows])
