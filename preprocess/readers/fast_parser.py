"""A fast way through the commonest text: no quotes, no spaces, and every line whole.

It gives what text.py would, except that a column of plain whole numbers comes already as numbers.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import inline, serial
from ctrforge.jit.intrinsics import count_bits, eight_bytes, lowest_bit, movemask, set_eight_bytes

_LINE_FEED, _MINUS, _ZERO = b"\n-0"
_MOST_DIGITS = 15
# Rows whose text stays in the cache while each column is taken from them.
_TILE = 64


@serial
def _find_ends(data: np.ndarray, separator: int, width: int, ends: np.ndarray) -> int:
    """Field `n` lies between `ends[n]` and `ends[n + 1]`. Returns the count of rows, or 0 for other text."""
    count, lines = np.uintp(1), 0
    ends[0] = -1
    whole = len(data) - len(data) % 64
    for start in range(0, whole, 64):
        feeds = movemask(data, start, np.uint8(_LINE_FEED))
        marks = feeds | movemask(data, start, np.uint8(separator))
        lines += count_bits(feeds)
        for _ in range(count_bits(marks)):
            ends[count] = start + lowest_bit(marks)
            count += np.uintp(1)
            marks &= marks - np.uint64(1)
    for i in range(whole, len(data)):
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
def _whole_number(data: np.ndarray, start: int, stop: int) -> float:
    """Infinite for anything else."""
    if start == stop:
        return np.nan
    first, value = start + (data[start] == _MINUS), np.int64(0)
    is_number = 0 < stop - first <= _MOST_DIGITS
    for i in range(np.uintp(first), np.uintp(stop)):
        digit = np.int64(data[i]) - _ZERO
        is_number &= 0 <= digit <= 9
        value = 10 * value + digit
    return np.inf if not is_number else -float(value) if first > start else float(value)


@serial
def _read_numbers(
    data: np.ndarray, ends: np.ndarray, width: int, positions: np.ndarray, values: np.ndarray
) -> None:
    for first in range(0, values.shape[1], _TILE):
        for column in range(len(positions)):
            for row in range(first, min(first + _TILE, values.shape[1])):
                field = np.uintp(row * width + positions[column])
                values[column, row] = _whole_number(data, ends[field] + 1, ends[field + np.uintp(1)])


@inline
def _is_one_of(words: np.ndarray, data: np.ndarray, start: int, length: int) -> bool:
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
    """The columns lie one after another in `text`. `missing` are words of up to four bytes, packed."""
    rows, sizes = is_present.shape[1], np.zeros(len(positions) + 1, np.int64)
    for row in range(rows):
        for column in range(len(positions)):
            field = np.uintp(row * width + positions[column])
            sizes[column + 1] += ends[field + np.uintp(1)] - ends[field] - 1
    offsets[:, 0] = np.cumsum(sizes + 8)[:-1]  # copying may run eight bytes over
    for first in range(0, rows, _TILE):
        for column in range(len(positions)):
            place = offsets[column, first]
            for row in range(first, min(first + _TILE, rows)):
                field = np.uintp(row * width + positions[column])
                start = ends[field] + 1
                length = ends[field + np.uintp(1)] - start
                present = length > 4 or (length > 0 and not _is_one_of(missing, data, start, length))
                if length <= 8 and start + 8 <= len(data):
                    set_eight_bytes(text, place, eight_bytes(data, start))
                else:
                    for i in range(np.uintp(length)):
                        text[np.uintp(place) + i] = data[np.uintp(start) + i]
                place += length * present
                is_present[column, row], offsets[column, row + 1] = present, place


def parse_plain(
    chunk: bytes,
    separator: str,
    width: int,
    positions: Sequence[int],
    numeric: Sequence[bool],
    missing: Sequence[str],
) -> list[pa.Array] | None:
    """The columns at `positions`, or None if the text is not that plain."""
    data, ends = np.frombuffer(chunk, np.uint8), np.empty(len(chunk) + 2, np.int32)
    if not (rows := _find_ends(data, ord(separator), width, ends)):
        return None
    wanted = np.array(
        [position for position, is_numeric in zip(positions, numeric, strict=True) if is_numeric], np.int64
    )
    values = np.empty((len(wanted), rows))
    _read_numbers(data, ends, width, wanted, values)
    columns = {
        position: pa.Array.from_buffers(pa.float64(), rows, [None, pa.py_buffer(own)])
        for position, own in zip(wanted, values, strict=True)
        if not np.isinf(own).any()
    }

    wanted = np.array(
        [position for position in dict.fromkeys(positions) if position not in columns], np.int64
    )
    offsets, is_present = np.empty((len(wanted), rows + 1), np.int64), np.empty((len(wanted), rows), bool)
    text, packed = (
        np.empty(len(chunk) + 8 * len(wanted) + 8, np.uint8),
        np.array([int.from_bytes(b"\1" + word.encode(), "big") for word in missing]),
    )
    _read_text(data, ends, width, wanted, packed, offsets, is_present, text)
    for position, own, bits in zip(
        wanted, offsets, np.packbits(is_present, axis=1, bitorder="little"), strict=True
    ):
        columns[position] = pa.LargeStringArray.from_buffers(rows, *map(pa.py_buffer, (own, text, bits)))
    return [columns[position] for position in positions]
