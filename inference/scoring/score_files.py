"""Writes scored rows as Parquet, or as CSV that is safe to open in a spreadsheet."""

import itertools
import json
from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from ctrforge.data.writer import ROW_GROUP_ROWS, regrouped
from ctrforge.errors import DataError

_FORMULA = r"^([\t\r]|\s*[-+=@])"
_SIGNED_NUMBER = r"^[-+](\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?$"


def write_parquet(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    groups = regrouped(tables, ROW_GROUP_ROWS)
    first = next(groups)
    with pq.ParquetWriter(stream, first.schema) as writer:
        for table in itertools.chain([first], groups):
            writer.write_table(table)


def write_csv(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    for number, table in enumerate(tables):
        names = _inert(pa.array(table.column_names)).to_pylist()
        columns = list(map(_as_fields, table.columns, table.column_names))
        csv.write_csv(pa.table(columns, names=names), stream, csv.WriteOptions(include_header=not number))


def _as_fields(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray | pa.Array:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_nested(kind):
        values = column.to_pylist()
        return pa.array(
            [None if own is None else json.dumps(own, ensure_ascii=False, default=str) for own in values],
            pa.string(),
        )
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column.cast(kind)
    try:
        return _inert(column.cast(kind).cast(pa.large_string()))
    except pa.ArrowException:
        raise DataError(
            f"column {name!r}: its {kind} values are not text. Write to a .parquet file."
        ) from None


def _inert(text: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """A spreadsheet would run a formula even in quotes. An apostrophe before it makes it text."""
    runs = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER)
    )
    return pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text) if pc.any(runs).as_py() else text
