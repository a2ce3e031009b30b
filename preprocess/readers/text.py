"""Parses delimited text into blocks of strings.

No type is guessed, so the meaning of a value never depends on its block.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError
from preprocess.readers.bad_rows import skip_or_raise
from preprocess.readers.block import EMPTY_ROWS, Block, ReadOptions, ReadStats
from preprocess.readers.fast_parser import parse_plain
from preprocess.readers.layout import SEPARATORS, TextLayout, split_fields

# The words for a missing value. The compiled parser needs each to be at most four bytes long.
MISSING_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N", "?")
_PUNCTUATION = "".join([*SEPARATORS, '"'])
_NO_BREAK_SPACE = "\xa0"


@dataclass(frozen=True)
class TextPartition:
    """A chunk of whole lines of a delimited text file, which any worker can parse."""

    chunk: bytes
    origin: Origin
    layout: TextLayout
    # The position of each wanted column among the file's.
    positions: Sequence[int]

    def read(self, options: ReadOptions, stats: ReadStats) -> Block:
        """Parses the chunk with the fastest parser that can handle it, and drops blank rows."""
        chunk = self.chunk
        has_spaces = b" " in chunk or (not chunk.isascii() and _NO_BREAK_SPACE.encode() in chunk)
        if not (has_spaces or options.untouched or b'"' in chunk):
            width = len(self.layout.names)
            numeric = [name in options.numeric for name in options.columns]
            plain = parse_plain(chunk, self.layout.separator, width, self.positions, numeric, MISSING_WORDS)
            if plain:
                return Block(pa.table(plain, names=list(options.columns)), self.origin)
        if has_spaces:
            chunk = re.sub(rb"(?m)^ +$", b"", chunk)
        table = self._parse_with_arrow(chunk, keeps_missing_words=bool(options.untouched))
        good = None
        if table is None:
            table, good = self._parse_by_line(chunk, options, stats)
        columns = table.columns
        if has_spaces or options.untouched or good is not None:
            pairs = zip(options.columns, columns, strict=True)
            columns = [clean_fields(column, name in options.untouched) for name, column in pairs]
        block = Block(pa.table(columns, names=list(options.columns)), self.origin)
        filled = _filled_rows(block.table, chunk, " " if options.is_unlabelled else _PUNCTUATION)
        if good is not None:
            filled &= good
        if options.is_unlabelled:
            only_separators = filled & ~_filled_rows(block.table, chunk, _PUNCTUATION)
            stats.counters[EMPTY_ROWS] += int(only_separators.sum())
        return block.only(filled)

    def _parse_with_arrow(self, chunk: bytes, keeps_missing_words: bool) -> pa.Table | None:
        """Parses the chunk with Arrow's CSV reader, or returns None if it must be parsed line by line.

        Every line gives a row, even a blank one, so that each row's line number is known.
        """
        separator = self.layout.separator
        has_quotes = b'"' in chunk
        if separator == " " or (
            has_quotes and re.search(rb'(?m)(^|%b) +"' % re.escape(separator.encode()), chunk)
        ):
            return None  # Arrow would take each space for a separator, or these quotes for part of the value
        numbered = [str(position) for position in range(len(self.layout.names))]
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(chunk),
                arrow_csv.ReadOptions(column_names=numbered, block_size=len(chunk) + 1, use_threads=False),
                arrow_csv.ParseOptions(
                    delimiter=separator, ignore_empty_lines=False, quote_char=has_quotes and '"'
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(numbered, pa.large_string()),
                    include_columns=[numbered[position] for position in self.positions],
                    null_values=[""] if keeps_missing_words else MISSING_WORDS,
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not has_quotes:
            return table
        last_line = chunk[chunk.rfind(b"\n", 0, -1) + 1 : -1].decode()
        return None if len(table) != chunk.count(b"\n") or _has_open_quote(last_line, separator) else table

    def _parse_by_line(
        self, chunk: bytes, options: ReadOptions, stats: ReadStats
    ) -> tuple[pa.Table, np.ndarray]:
        """Parses the chunk line by line, which is slow but can name a bad line.

        Returns a row for every line, and a mask of the lines that are neither bad nor blank.
        """
        rows = []
        good = []
        for number, line in enumerate(chunk.decode().split("\n")[:-1], start=self.origin.first):
            fields = split_fields(line.rstrip(" "), self.layout.separator)
            is_whole = options.is_unlabelled and len(fields) == len(self.layout.names)
            is_blank = not line.strip(" " if is_whole else _PUNCTUATION)
            error = None if is_blank else self._line_error(line, number, len(fields))
            if error:
                skip_or_raise(error, options.skips_bad_rows, stats)
            good.append(not is_blank and not error)
            rows.append([fields[position] or None if good[-1] else None for position in self.positions])
        columns = [pa.array(column, pa.large_string()) for column in zip(*rows, strict=True)]
        return pa.table(columns, names=list(map(str, self.positions))), np.array(good)

    def _line_error(self, line: str, number: int, field_count: int) -> DataError | None:
        """The error for a line with an open quote or the wrong number of fields; None for a good line."""
        names = self.layout.names
        separator = self.layout.separator
        location = f"{self.origin.source}, line {number}"
        if _has_open_quote(line, separator):
            return DataError(f"{location}: a quote is not closed.", "Keep each row on one line.")
        if field_count == len(names):
            return None
        separators = SEPARATORS.get(separator, repr(separator))
        absent = f", so column {names[field_count]!r} is absent" if field_count < len(names) else ""
        cause = f"{location}: it has {field_count} of {len(names)} fields separated by {separators}{absent}."
        remedy = "Correct the line; a last line may have been cut off."
        if not self.layout.lines_to_skip:
            remedy += " If the file has other columns, give them as --names."
        return DataError(cause, remedy)


def _has_open_quote(line: str, separator: str) -> bool:
    return '"' in line and any("\n" in field for field in split_fields(line + "\n", separator))


def clean_fields(column: pa.Array, is_untouched: bool) -> pa.Array:
    """Trims the spaces around each field, and turns the words for a missing value into nulls.

    In an untouched column, only an empty field is missing.
    """
    words = pc.utf8_trim(column, f" {_NO_BREAK_SPACE}")
    missing = pa.array([""] if is_untouched else MISSING_WORDS, pa.large_string())
    return pc.if_else(pc.is_in(words, missing), None, words)


def _filled_rows(table: pa.Table, chunk: bytes, blank_characters: str) -> np.ndarray:
    """A mask of the rows whose line holds more than `blank_characters`."""
    if not all(column.null_count for column in table.columns):
        return np.ones(len(table), bool)
    filled = functools.reduce(pc.or_, (column.is_valid() for column in table.columns)).to_numpy().copy()
    lines = chunk.split(b"\n")
    for row in np.flatnonzero(~filled):  # the row may have values in columns that aren't read
        filled[row] = bool(lines[row].strip(blank_characters.encode()))
    return filled
