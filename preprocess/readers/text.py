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
from preprocess.readers.layout import SEPARATORS, TextLayout, one_byte_for, split_fields
from preprocess.readers.records import restore_line_breaks

# The words for a missing value. The compiled parser needs each to be at most four bytes long.
MISSING_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N", "?")
_PUNCTUATION = '\t,;| "'
_NO_BREAK_SPACE = "\xa0"
# The characters that are trimmed from a field's ends.
PADDING = f" {_NO_BREAK_SPACE}"


@dataclass(frozen=True)
class TextRows:
    """A chunk of whole rows of delimited text, one row a line."""

    chunk: bytes
    origin: Origin
    layout: TextLayout
    # The position of each wanted column among the file's.
    positions: Sequence[int]

    def read(self, options: ReadOptions, stats: ReadStats) -> Block:
        """Parses the chunk with the fastest parser that can handle it, and drops blank rows."""
        chunk = self.chunk
        separator = self.layout.separator
        # The parsers split at a single byte.
        delimiter = one_byte_for(separator, chunk)
        if delimiter != separator:
            chunk = chunk.replace(separator.encode(), delimiter.encode())
        has_spaces = b" " in chunk or (b"\xc2" in chunk and _NO_BREAK_SPACE.encode() in chunk)
        has_quotes = b'"' in chunk
        if not (has_spaces or options.untouched or has_quotes):
            width = len(self.layout.names)
            numeric = [name in options.numeric for name in options.columns]
            plain = parse_plain(chunk, delimiter, width, self.positions, numeric, MISSING_WORDS)
            if plain:
                return Block(pa.table(plain, names=list(options.columns)), self.origin)
        if has_spaces:
            chunk = re.sub(rb"(?m)^ +$", b"", chunk)
        table = self._parse_with_arrow(chunk, delimiter, keeps_missing_words=bool(options.untouched))
        good = None
        if table is None:
            table, good = self._parse_by_line(chunk, delimiter, options, stats)
        columns = table.columns
        if has_quotes and delimiter != separator:
            columns = [pc.replace_substring(column, delimiter, separator) for column in columns]
        if has_quotes and b"\r" in chunk:
            columns = list(map(restore_line_breaks, columns))
        if has_spaces or options.untouched or good is not None:
            pairs = zip(options.columns, columns, strict=True)
            columns = [clean_fields(column, name in options.untouched) for name, column in pairs]
        block = Block(pa.table(columns, names=list(options.columns)), self.origin)
        punctuation = _PUNCTUATION + delimiter
        filled = _filled_rows(block.table, chunk, " " if options.is_unlabelled else punctuation)
        if good is not None:
            filled &= good
        if options.is_unlabelled:
            only_separators = filled & ~_filled_rows(block.table, chunk, punctuation)
            stats.counters[EMPTY_ROWS] += int(only_separators.sum())
        return block.only(filled)

    def _parse_with_arrow(self, chunk: bytes, separator: str, keeps_missing_words: bool) -> pa.Table | None:
        """Parses the chunk with Arrow's CSV reader, or returns None if it must be parsed line by line.

        Every line gives a row, even a blank one, so that each row's line number is known.
        """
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
                    delimiter=separator,
                    ignore_empty_lines=False,
                    quote_char=has_quotes and '"',
                    newlines_in_values=has_quotes,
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
        self, chunk: bytes, separator: str, options: ReadOptions, stats: ReadStats
    ) -> tuple[pa.Table, np.ndarray]:
        """Parses the chunk line by line, which is slow but can name a bad line.

        Returns a row for every line, and a mask of the lines that are neither bad nor blank.
        """
        rows = []
        good = []
        for row, line in enumerate(chunk.decode().split("\n")[:-1]):
            fields = split_fields(line.rstrip(" "), separator)
            is_whole = options.is_unlabelled and len(fields) == len(self.layout.names)
            is_blank = not line.strip(" " if is_whole else _PUNCTUATION + separator)
            error = None if is_blank else self._row_error(row, len(fields), _has_open_quote(line, separator))
            if error:
                skip_or_raise(error, options.skips_bad_rows, stats)
            good.append(not is_blank and not error)
            rows.append([fields[position] or None if good[-1] else None for position in self.positions])
        columns = [pa.array(column, pa.large_string()) for column in zip(*rows, strict=True)]
        return pa.table(columns, names=list(map(str, self.positions))), np.array(good)

    def _row_error(self, row: int, field_count: int, has_open_quote: bool) -> DataError | None:
        """The error for a row with an open quote or the wrong number of fields; None for a good row."""
        names = self.layout.names
        if field_count == len(names) and not has_open_quote:
            return None
        location = self.origin.place(row)
        if has_open_quote:
            return DataError(
                f"{location}: a quote is not closed.",
                "Close the field's quote, and double any quote inside it.",
            )
        separators = SEPARATORS.get(self.layout.separator, repr(self.layout.separator))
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
    words = pc.utf8_trim(column, PADDING)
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
