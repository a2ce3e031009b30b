"""Delimited text as blocks of strings. No type is guessed, so no value's meaning depends on its block."""

import csv
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError, listing
from preprocess.block import Block, find_columns, matches
from preprocess.lines import read_lines

MISSING_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N", "?")
_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_LINES_SEARCHED = 20


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: Sequence[str]
    # The header and whatever stands above it.
    lines_to_skip: int


def read_text_blocks(path: Path, columns: Sequence[str], names: Sequence[str]) -> Iterator[Block]:
    layout = None
    for line, chunk in read_lines(path):
        if layout is None:
            blank = len(chunk) - len(chunk.lstrip(b"\n"))
            line, chunk = line + blank, chunk[blank:]
            if not chunk.strip():
                continue
            layout = _find_layout(path, line, chunk, columns, names)
            positions = find_columns(layout.names, columns, str(path))
            line, chunk = line + layout.lines_to_skip, chunk.split(b"\n", layout.lines_to_skip)[-1]
        if chunk:
            table = _parse(path, line, chunk, layout, positions).rename_columns(columns)
            yield _without_blank_rows(table, chunk, Origin(str(path), line, "line"))


def _fields(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return line.split(separator)


def _find_layout(
    path: Path, first: int, chunk: bytes, columns: Sequence[str], names: Sequence[str]
) -> _Layout:
    lines = [line.decode() for line in chunk.split(b"\n", _LINES_SEARCHED)[:-1]]
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            fields = _fields(line, separator)
            # Most of the names make a header, so that a misspelt one is reported as such.
            if 2 * sum(bool(matches(fields, column)) for column in columns) > len(columns):
                _check_no_rows_above(path, first, lines[:number], separator, len(fields))
                return _Layout(separator, fields, number + 1)

    number, line = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    separator = max(_SEPARATORS, key=lambda s: sum(len(_fields(line, s)) for line in lines))
    if names:
        rows = [_fields(line, separator) for line in lines if line.strip()]
        ends_in_separator = all(fields[len(names) :] == [""] for fields in rows)
        return _Layout(separator, [*names, ""] if ends_in_separator else names, 0)
    raise DataError(
        f"{path}, line {first + number}: no header names the columns {listing(columns)}; the line has "
        f"{listing(_fields(line[:200], separator))}. Add a header, or give the workflow `names`."
    )


def _check_no_rows_above(path: Path, first: int, lines: Sequence[str], separator: str, width: int) -> None:
    for number, fields in enumerate((_fields(line, separator) for line in lines), start=first):
        if len(fields) == width and sum(map(bool, fields)) > max(width // 2, 2):
            raise DataError(
                f"{path}, line {number}: it looks like a row, but stands above the header on line "
                f"{first + len(lines)}. Put the header first."
            )


def _parse(path: Path, first: int, chunk: bytes, layout: _Layout, positions: Sequence[int]) -> pa.Table:
    """One row for each line, blank ones included, so that a row's line number is known."""
    has_spaces = b" " in chunk
    if has_spaces:
        chunk = re.sub(rb"(?m)^ +$", b"", chunk)
    numbered = [str(position) for position in range(len(layout.names))]
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(chunk),
            arrow_csv.ReadOptions(column_names=numbered, block_size=len(chunk) + 1, use_threads=False),
            arrow_csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(numbered, pa.large_string()),
                include_columns=[numbered[position] for position in positions],
                null_values=MISSING_WORDS,
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        table = None
    if table is None or (
        b'"' in chunk and (len(table) != chunk.count(b"\n") or _ends_in_quote(chunk, layout))
    ):
        raise _malformed_line(path, first, chunk, layout)
    return (
        pa.table([_trimmed(column) for column in table.columns], table.column_names) if has_spaces else table
    )


def _has_open_quote(line: str, separator: str) -> bool:
    return '"' in line and any("\n" in field for field in _fields(line + "\n", separator))


def _ends_in_quote(chunk: bytes, layout: _Layout) -> bool:
    return _has_open_quote(chunk[chunk.rfind(b"\n", 0, -1) + 1 : -1].decode(), layout.separator)


def _malformed_line(path: Path, first: int, chunk: bytes, layout: _Layout) -> DataError:
    expected, separator = len(layout.names), layout.separator
    for number, line in enumerate(chunk.decode().split("\n"), start=first):
        if _has_open_quote(line, separator):
            return DataError(f"{path}, line {number}: a quote is not closed. Keep each row on one line.")
        count = len(_fields(line, separator))
        if line and count != expected:
            cut = f", so column {layout.names[count]!r} is absent" if count < expected else ""
            return DataError(
                f"{path}, line {number}: it has {count} of {expected} fields separated by "
                f"{_SEPARATORS[separator]}{cut}. Correct or remove the line; "
                "a last line may have been cut off."
            )
    return DataError(f"{path}, from line {first}: a quoted field can't be read. Remove spaces around quotes.")


def _trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    words = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(words, pa.array(MISSING_WORDS, pa.large_string())), None, words)


def _without_blank_rows(table: pa.Table, chunk: bytes, origin: Origin) -> Block:
    if not all(column.null_count for column in table.columns):
        return Block(table, origin)
    filled = functools.reduce(pc.or_, (column.is_valid() for column in table.columns)).to_numpy().copy()
    lines, punctuation = chunk.split(b"\n"), "".join([*_SEPARATORS, ' "']).encode()
    for row in np.flatnonzero(~filled):  # the row may have values in columns that aren't read
        filled[row] = bool(lines[row].strip(punctuation))
    kept = np.flatnonzero(filled)
    return Block(table.take(kept), Origin(origin.source, origin.first, origin.unit, kept))
