"""Delimited text as blocks of strings. No type is guessed, so no value's meaning depends on its block."""

import csv
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError, listing
from preprocess.readers.block import EMPTY_ROWS, Block, ReadOptions, ReadStats, check_width
from preprocess.readers.fast_parser import parse_plain
from preprocess.readers.lines import MAX_LINE_BYTES

# Of up to four bytes, for plain_text.py.
MISSING_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N", "?")
_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_PUNCTUATION = "".join([*_SEPARATORS, ' "'])
_NO_BREAK_SPACE = "\xa0"
_LINES_SEARCHED = 20
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class Layout:
    separator: str
    names: Sequence[str]
    # The header and whatever stands above it.
    lines_to_skip: int


def _fields(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return line.split(separator)


def find_layout(source: str, first: int, chunk: bytes, reading: ReadOptions) -> Layout:
    lines = [line.decode() for line in chunk.split(b"\n", _LINES_SEARCHED)[:-1]]
    separators = [reading.separator] if reading.separator else list(_SEPARATORS)
    may_be_narrow = reading.is_unlabelled and len(reading.sought) == 1
    sought = reading.sought if len(reading.sought) > 1 or may_be_narrow else reading.names or reading.sought
    candidates = []
    for number, line in enumerate(lines):
        for separator in separators:
            fields = _fields(line, separator)
            check_width(len(fields), source)
            folded = {name.strip().casefold() for name in fields}
            found = sum(name.strip().casefold() in folded for name in sought)
            # Most of the names make a header, so that a misspelt one is reported as such.
            if (len(fields) > 1 or may_be_narrow) and 2 * found > len(sought):
                candidates.append(Layout(separator, fields, number + 1))

    def fits_next_row(layout: Layout) -> bool:
        row = next((line for line in lines[layout.lines_to_skip :] if line.strip()), "")
        return len(_fields(row, layout.separator)) == len(layout.names)

    if candidates:
        header = max(candidates, key=fits_next_row)  # a title can have the label's name too
        above = lines[: header.lines_to_skip - 1]
        _check_no_rows_above(source, first, above, header.separator, len(header.names))
        return header

    number, line = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))

    def fitness(choice: tuple[list[str], str]) -> tuple[int, int]:
        names, separator = choice
        counts = [len(_fields(line, separator)) for line in lines]
        # One line of full width shows that the others are ragged, and not without their labels.
        is_possible = len(names) == len(reading.names) or max(counts) <= len(names)
        return counts.count(len(names)) if len(names) > 1 and is_possible else 0, sum(counts)

    names, separator = max(itertools.product(reading.possible_names, separators), key=fitness)
    if names:
        rows = [_fields(line, separator) for line in lines if line.strip()]
        _check_labels_are_there(f"{source}, line {first + number}", rows, names, reading)
        ends_in_separator = all(fields[len(names) :] == [""] for fields in rows)
        return Layout(separator, [*names, ""] if ends_in_separator else names, 0)
    raise DataError(
        f"{source}, line {first + number}: no header names the columns {listing(reading.sought)}; "
        "the line has "
        f"{listing(_fields(line[:200], separator))}. Check the names, or give --names or --separator."
    )


def _check_labels_are_there(
    place: str, rows: Sequence[Sequence[str]], names: Sequence[str], reading: ReadOptions
) -> None:
    """Rows that lack their label and end in a separator have as many fields as labelled ones."""
    labels = [position for position, name in enumerate(names[:-1]) if name in reading.optional]
    is_in_doubt = len(labels) == len(reading.optional) == 1 and all(
        row[len(names) - 1 :] == [""] for row in rows
    )
    if is_in_doubt and any(row[labels[0]].strip() not in ("0", "1") for row in rows):
        raise DataError(
            f"{place}: the rows end in an empty field, so it is not clear that they have the label "
            f"{names[labels[0]]!r}. Give their columns as --names, or add a header."
        )


def _check_no_rows_above(source: str, first: int, lines: Sequence[str], separator: str, width: int) -> None:
    for number, fields in enumerate((_fields(line, separator) for line in lines), start=first):
        if len(fields) == width and sum(map(bool, fields)) > max(width // 2, 2):
            raise DataError(
                f"{source}, line {number}: it looks like a row, but stands above the header on line "
                f"{first + len(lines)}. Put the header first."
            )


@dataclass(frozen=True)
class TextPartition:
    """Whole lines. `positions` are those of the wanted columns."""

    chunk: bytes
    origin: Origin
    layout: Layout
    positions: Sequence[int]

    def read(self, reading: ReadOptions, stats: ReadStats) -> Block:
        chunk = self.chunk
        has_spaces = b" " in chunk or (not chunk.isascii() and _NO_BREAK_SPACE.encode() in chunk)
        if not (has_spaces or reading.untouched or b'"' in chunk):
            shape = self.layout.separator, len(self.layout.names), self.positions
            numeric = [name in reading.numeric for name in reading.columns]
            if plain := parse_plain(chunk, *shape, numeric, MISSING_WORDS):
                return Block(pa.table(plain, names=list(reading.columns)), self.origin)
        if has_spaces:
            chunk = re.sub(rb"(?m)^ +$", b"", chunk)
        table, good = self._parse(chunk, bool(reading.untouched)), None
        if is_exact := table is None:
            table, good = self._parse_by_line(chunk, reading, stats)
        assert table is not None
        columns = table.columns
        if has_spaces or reading.untouched or is_exact:
            pairs = zip(reading.columns, columns, strict=True)
            columns = [cleaned(column, name in reading.untouched) for name, column in pairs]
        block = Block(pa.table(columns, names=list(reading.columns)), self.origin)
        filled = _filled_rows(block.table, chunk, " " if reading.is_unlabelled else _PUNCTUATION)
        filled = filled if good is None else filled & good
        if reading.is_unlabelled:
            stats.counters[EMPTY_ROWS] += int(
                (filled & ~_filled_rows(block.table, chunk, _PUNCTUATION)).sum()
            )
        return block.only(filled)

    def _parse(self, chunk: bytes, keeps_words: bool) -> pa.Table | None:
        """One row for each line, blank ones included, so that a row's line number is known."""
        separator, has_quotes = self.layout.separator, b'"' in chunk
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
                    null_values=[""] if keeps_words else MISSING_WORDS,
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
        self, chunk: bytes, reading: ReadOptions, stats: ReadStats
    ) -> tuple[pa.Table, np.ndarray]:
        """Slower, but it knows which line is wrong. Also returns which are not."""
        rows, good = [], []
        for number, line in enumerate(chunk.decode().split("\n")[:-1], start=self.origin.first):
            fields = _fields(line.rstrip(" "), self.layout.separator)
            is_whole = reading.is_unlabelled and len(fields) == len(self.layout.names)
            is_blank = not line.strip(" " if is_whole else _PUNCTUATION)
            problem = None if is_blank else self._problem(line, len(fields))
            if problem:
                fault = DataError(f"{self.origin.source}, line {number}: {problem}")
                if not reading.skips_bad_rows:
                    raise fault
                stats.skip(fault)
            good.append(not is_blank and not problem)
            rows.append([fields[position] or None if good[-1] else None for position in self.positions])
        columns = [pa.array(column, pa.large_string()) for column in zip(*rows, strict=True)]
        return pa.table(columns, names=list(map(str, self.positions))), np.array(good)

    def _problem(self, line: str, count: int) -> str | None:
        names, separator = self.layout.names, self.layout.separator
        if _has_open_quote(line, separator):
            return "a quote is not closed. Keep each row on one line."
        if count == len(names):
            return None
        cut = f", so column {names[count]!r} is absent" if count < len(names) else ""
        return (
            f"it has {count} of {len(names)} fields separated by "
            f"{_SEPARATORS.get(separator, repr(separator))}{cut}. "
            "Correct the line, or pass --on_bad_rows skip; a last line may have been cut off."
            f"{'' if self.layout.lines_to_skip else ' If the file has other columns, give them as --names.'}"
        )


def _has_open_quote(line: str, separator: str) -> bool:
    return '"' in line and any("\n" in field for field in _fields(line + "\n", separator))


def cleaned(column: pa.Array, is_untouched: bool) -> pa.Array:
    words = pc.utf8_trim(column, f" {_NO_BREAK_SPACE}")
    missing = pa.array([""] if is_untouched else MISSING_WORDS, pa.large_string())
    return pc.if_else(pc.is_in(words, missing), None, words)


def _filled_rows(table: pa.Table, chunk: bytes, filler: str) -> np.ndarray:
    """A line with nothing but the characters of `filler` is blank."""
    if not all(column.null_count for column in table.columns):
        return np.ones(len(table), bool)
    filled = functools.reduce(pc.or_, (column.is_valid() for column in table.columns)).to_numpy().copy()
    lines = chunk.split(b"\n")
    for row in np.flatnonzero(~filled):  # the row may have values in columns that aren't read
        filled[row] = bool(lines[row].strip(filler.encode()))
    return filled
