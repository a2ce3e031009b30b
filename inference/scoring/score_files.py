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
    """Writes one or more tables with the same schema to `stream` as one Parquet file."""
    groups = regrouped(tables, ROW_GROUP_ROWS)
    first = next(groups)
    with pq.ParquetWriter(stream, first.schema) as writer:
        for table in itertools.chain([first], groups):
            writer.write_table(table)


def write_csv(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    """Writes the tables to `stream` as one CSV file, and escapes text that looks like a formula."""
    for number, table in enumerate(tables):
        names = _escape_formulas(pa.array(table.column_names)).to_pylist()
        columns = list(map(_as_csv_column, table.columns, table.column_names))
        csv.write_csv(pa.table(columns, names=names), stream, csv.WriteOptions(include_header=not number))


def _as_csv_column(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray | pa.Array:
    """Converts a column to a type that CSV can hold. Lists and structs become JSON text."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_nested(kind):
        values = column.to_pylist()
        return pa.array(
            [
                None if value is None else json.dumps(value, ensure_ascii=False, default=str)
                for value in values
            ],
            pa.string(),
        )
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column.cast(kind)
    try:
        return _escape_formulas(column.cast(kind).cast(pa.large_string()))
    except pa.ArrowException:
        raise DataError(
            f"column {name!r}: its {kind} values are not text. Write to a .parquet file."
        ) from None


def _escape_formulas(text: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Puts an apostrophe before text that a spreadsheet would run as a formula, even in quotes."""
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER)
    )
    return (
        pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
        if pc.any(is_formula).as_py()
        else text
    )
