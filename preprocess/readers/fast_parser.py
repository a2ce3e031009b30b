"""A compiled parser for the commonest delimited text: no quotes, no spaces, and no short or long lines.

It gives the same columns as the general parsers in text.py, except that integers are already converted.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import inline, serial
from ctrforge.jit.intrinsics import count_bits, eight_bytes, lowest_bit, movemask, set_eight_bytes

_LINE_FEED, _MINUS, _ZERO = b"\n-0"
# A float64 holds every integer of this many digits exactly.
_MAX_DIGITS = 15
# Rows are parsed in tiles of this size, so that their text stays in the CPU cache for all columns.
_TILE = 64


@serial
def _find_ends(data: np.ndarray, separator: int, width: int, ends: np.ndarray) -> int:
    """Fills `ends` with the positions of separators and line feeds, and returns the number of rows.

    Field `n` lies between `ends[n]` and `ends[n + 1]`. Returns 0 unless each line has `width` fields.
    """
    count = np.uintp(1)
    lines = 0
    ends[0] = -1
    vector_end = len(data) - len(data) % 64
    for start in range(0, vector_end, 64):
        line_feeds = movemask(data, start, np.uint8(_LINE_FEED))
        delimiters = line_feeds | movemask(data, start, np.uint8(separator))
        lines += count_bits(line_feeds)
        for _ in range(count_bits(delimiters)):
            ends[count] = start + lowest_bit(delimiters)
            count += np.uintp(1)
            delimiters &= delimiters - np.uint64(1)
    for i in range(vector_end, len(data)):
        ends[count] = i
        count += np.uintp((data[i] == separator) | (data[i] == _LINE_FEED))
        lines += data[i] == _LINE_FEED
    if count - 1 != lines * width:
        return 0
    for row in range(1, lines + 1):
        end = ends[row * width]
        if data[end] != _LINE_FEED or end - ends[(row - 1) * width] == width:  # ragged, or blank
            return 0
    return lines


@inline
def _parse_integer(data: np.ndarray, start: int, stop: int) -> float:
    """Parses `data[start:stop]` as an integer. An empty field gives NaN, and other text infinity."""
    if start == stop:
        return np.nan
    first = start + (data[start] == _MINUS)
    value = np.int64(0)
    is_number = 0 < stop - first <= _MAX_DIGITS
    for i in range(np.uintp(first), np.uintp(stop)):
        digit = np.int64(data[i]) - _ZERO
        is_number &= 0 <= digit <= 9
        value = 10 * value + digit
    return np.inf if not is_number else -float(value) if first > start else float(value)


@serial
def _read_numbers(
    data: np.ndarray, ends: np.ndarray, width: int, positions: np.ndarray, values: np.ndarray
) -> None:
    """Fills `values[column, row]` with the integers in the columns at `positions`."""
    for first in range(0, values.shape[1], _TILE):
        for column in range(len(positions)):
            for row in range(first, min(first + _TILE, values.shape[1])):
                field = np.uintp(row * width + positions[column])
                values[column, row] = _parse_integer(data, ends[field] + 1, ends[field + np.uintp(1)])


@inline
def _is_one_of(words: np.ndarray, data: np.ndarray, start: int, length: int) -> bool:
    """Whether the field at `start` is one of `words`, each packed as a 1 followed by its bytes."""
    packed = 1
    for i in range(start, start + length):
        packed = packed << 8 | data[i]
    found = False
    for word in words:
        found |= word == packed
    return found


@serial
def _read_text(
    data: np.ndarray,
    ends: np.ndarray,
    width: int,
    positions: np.ndarray,
    missing: np.ndarray,
    offsets: np.ndarray,
    is_present: np.ndarray,
    text: np.ndarray,
) -> None:
    """Copies the columns at `positions` into `text`, one after another, in Arrow's layout for strings.

    Also fills `offsets` and `is_present`. `missing` holds the packed words for a missing value,
    each of up to four bytes.
    """
    rows = is_present.shape[1]
    sizes = np.zeros(len(positions) + 1, np.int64)
    for row in range(rows):
        for column in range(len(positions)):
            field = np.uintp(row * width + positions[column])
            sizes[column + 1] += ends[field + np.uintp(1)] - ends[field] - 1
    offsets[:, 0] = np.cumsum(sizes + 8)[:-1]  # copying may run eight bytes over
    for first in range(0, rows, _TILE):
        for column in range(len(positions)):
            cursor = offsets[column, first]
            for row in range(first, min(first + _TILE, rows)):
                field = np.uintp(row * width + positions[column])
                start = ends[field] + 1
                length = ends[field + np.uintp(1)] - start
                present = length > 4 or (length > 0 and not _is_one_of(missing, data, start, length))
                if length <= 8 and start + 8 <= len(data):
                    set_eight_bytes(text, cursor, eight_bytes(data, start))
                else:
                    for i in range(np.uintp(length)):
                        text[np.uintp(cursor) + i] = data[np.uintp(start) + i]
                cursor += length * present
                is_present[column, row] = present
                offsets[column, row + 1] = cursor


def parse_plain(
    chunk: bytes,
    separator: str,
    width: int,
    positions: Sequence[int],
    numeric: Sequence[bool],
    missing: Sequence[str],
) -> list[pa.Array] | None:
    """Parses the columns at `positions` of a chunk with `width` fields in each line.

    `numeric` marks the columns to try as integers, and `missing` lists the words for a missing value.
    Returns None if a line is blank or has another number of fields.
    """
    data = np.frombuffer(chunk, np.uint8)
    ends = np.empty(len(chunk) + 2, np.int32)
    rows = _find_ends(data, ord(separator), width, ends)
    if not rows:
        return None

    wanted = np.array(list(itertools.compress(positions, numeric)), np.int64)
    values = np.empty((len(wanted), rows))
    _read_numbers(data, ends, width, wanted, values)
    columns = {
        position: pa.Array.from_buffers(pa.float64(), rows, [None, pa.py_buffer(numbers)])
        for position, numbers in zip(wanted, values, strict=True)
        if not np.isinf(numbers).any()
    }

    # Every other column is read as text, including a numeric one that holds more than integers.
    wanted = np.array(
        [position for position in dict.fromkeys(positions) if position not in columns], np.int64
    )
    offsets = np.empty((len(wanted), rows + 1), np.int64)
    is_present = np.empty((len(wanted), rows), bool)
    text = np.empty(len(chunk) + 8 * len(wanted) + 8, np.uint8)
    packed_missing = np.array([int.from_bytes(b"\1" + word.encode(), "big") for word in missing])
    _read_text(data, ends, width, wanted, packed_missing, offsets, is_present, text)
    validity = np.packbits(is_present, axis=1, bitorder="little")
    for position, column_offsets, bitmap in zip(wanted, offsets, validity, strict=True):
        buffers = map(pa.py_buffer, (column_offsets, text, bitmap))
        columns[position] = pa.LargeStringArray.from_buffers(rows, *buffers)
    return [columns[position] for position in positions]
