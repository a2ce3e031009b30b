"""Finds the rows of delimited text that span several lines, because a quoted field holds a line break.

Such a line break becomes a carriage return, which `read_lines` never yields. Every row is then one line to
the parsers, and `restore_line_breaks` undoes the change in the parsed values.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.readers.lines import MAX_LINE_BYTES

_QUOTE, _LINE_FEED, _CARRIAGE_RETURN = b'"\n\r'


def one_row_a_line(
    chunks: Iterable[tuple[int, bytes]], separator: str, width: int
) -> Iterator[tuple[int, bytes]]:
    """Joins each row's lines in numbered chunks of a file that has `width` fields in a row."""
    held_line = 0
    held = b""
    for line, chunk in chunks:
        if held:
            line = held_line
            chunk = held + chunk
        joined = join_lines(chunk, [separator], width, may_continue=True)
        if held := chunk[len(joined) :]:
            held_line = line + chunk.count(b"\n", 0, len(joined))
        if joined:
            yield line, joined
    if held:
        yield held_line, join_lines(held, [separator], width)


def join_lines(chunk: bytes, separators: Sequence[str], width: int = 0, may_continue: bool = False) -> bytes:
    """Replaces the line feeds inside quoted fields with carriage returns.

    With `may_continue`, the result stops before a row whose quote may close in the next chunk. A quote that
    never closes is left for the parser to refuse.
    """
    starts = _lines_with_odd_quotes(chunk) if b'"' in chunk else []
    if not starts:
        return chunk
    pattern = _row_pattern(separators)
    joined = bytearray(chunk)
    end = 0
    for start in starts:
        if start < end:
            continue
        row = pattern.match(chunk, start, start + MAX_LINE_BYTES)
        if row is None and may_continue and len(chunk) - start < MAX_LINE_BYTES:
            return bytes(joined[:start])
        if row and not (width and _are_separate_rows(row[0], separators[0].encode(), width)):
            end = row.end()
            joined[start : end - 1] = row[0][:-1].replace(b"\n", b"\r")
    return bytes(joined)


def _lines_with_odd_quotes(chunk: bytes) -> list[int]:
    """The positions at which the lines with an odd number of quotes begin."""
    data = np.frombuffer(chunk, np.uint8)
    bounds = np.r_[0, np.flatnonzero(data == _LINE_FEED) + 1]
    counts = np.diff(np.searchsorted(np.flatnonzero(data == _QUOTE), bounds))
    return bounds[:-1][counts % 2 == 1].tolist()


def _row_pattern(separators: Sequence[str]) -> re.Pattern[bytes]:
    """Matches one row by the rules of RFC 4180, but allows quotes inside an unquoted field."""
    separator = "(?:" + "|".join(map(re.escape, separators)) + ")"
    padding = "" if " " in "".join(separators) else " *"
    quoted = f'{padding}"[^"]*(?:""[^"]*)*"{padding}'
    unquoted = f'(?!{padding}")(?:(?!{separator})[^\n])*'
    field = f"(?:{quoted}|{unquoted})"
    return re.compile(f"{field}(?:{separator}{field})*\n".encode())


def _are_separate_rows(text: bytes, separator: bytes, width: int) -> bool:
    """Whether what reads as one row is more likely several whole rows between two stray quotes."""
    lines = [line for line in text.split(b"\n") if line]
    if width < 2 or any(line.count(separator) != width - 1 for line in lines):
        return False
    # Values often hold commas but seldom tabs, and tab-separated files are often written without quoting.
    return separator == b"\t" or (width > 2 and len(lines) > 2)


def line_offsets(chunk: bytes) -> np.ndarray | None:
    """For each row of a joined chunk, the number of the file's lines before it. None if each row is one."""
    if b"\r" not in chunk:
        return None
    data = np.frombuffer(chunk, np.uint8)
    breaks = data[(data == _LINE_FEED) | (data == _CARRIAGE_RETURN)]
    return np.r_[0, np.flatnonzero(breaks == _LINE_FEED)[:-1] + 1]


def restore_line_breaks(column: pa.Array) -> pa.Array:
    """Gives the parsed values of a joined chunk their line feeds back."""
    return pc.replace_substring(column, "\r", "\n")
