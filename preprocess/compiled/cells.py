"""Reads one value of MessagePack inside a kernel, as the text or the number that training would see.

A cell is given by its memory address. Text is an address and a length.
"""

from typing import Any

import numpy as np

from ctrforge.jit.decorators import inline
from ctrforge.jit.intrinsics import float_from_bits, pointer_at
from preprocess.readers.text import MISSING_WORDS

# The kinds of cell. A list's payload is its length, and its items follow it.
NULL, BOOLEAN, INTEGER, FLOAT, STRING, LIST, OTHER = range(7)
# These take the place of a text's length.
MISSING, DEFERRED = -1, -2
# A longer text is deferred, so that a cross fits a buffer of fixed size.
MAX_TEXT_BYTES = 2048
# The bytes that any whole number or boolean needs as text.
NUMBER_BYTES = 24
# A column's cleaning has one bit for each of MISSING_WORDS that counts as missing, and this one for trimming.
TRIMS = 1 << len(MISSING_WORDS)
FULL_CLEANING = 2 * TRIMS - 1


def _packed(word: str) -> int:
    return int.from_bytes(b"\x01" + word.encode(), "big")


_MISSING_WORDS = tuple(map(_packed, MISSING_WORDS))
_CAPITAL_BOOLEANS = tuple(map(_packed, ("True", "TRUE", "False", "FALSE")))
_TRUE, _FALSE = tuple(b"true"), tuple(b"false")
_POWERS_OF_TEN = tuple(10.0**power for power in range(16))
_MINUS, _POINT, _COMMA, _COLON, _SPACE, _ZERO, _NINE, _EXPONENT = b"-.,: 09E"
_PERIOD, _DAYS, _TIME, _SECONDS = b"PDTS"


@inline
def _big_endian(data: Any, start: int, size: int) -> int:
    value = 0
    for i in range(start, start + size):
        value = value << 8 | np.int64(data[i])
    return value


@inline
def read_cell(address: int) -> tuple[int, int, int]:
    """Returns a cell's kind, its payload, and the address after its header.

    The payload of a string is its length, and that of a float is its bits.
    """
    data = pointer_at(address, np.uint8)
    tag = np.int64(data[0])
    if 0xA0 <= tag < 0xC0:
        return STRING, tag - 0xA0, address + 1
    if tag < 0x80 or tag >= 0xE0:
        return INTEGER, np.int64(np.int8(tag)), address + 1
    if tag == 0xC0:
        return NULL, 0, address + 1
    if tag == 0xCB:
        return FLOAT, _big_endian(data, 1, 8), address + 9
    if 0xCC <= tag <= 0xD3:
        size = 1 << (tag & 3)
        value = _big_endian(data, 1, size)
        if tag >= 0xD0:  # signed
            return INTEGER, value << (64 - 8 * size) >> (64 - 8 * size), address + 1 + size
        return INTEGER if value >= 0 else OTHER, value, address + 1 + size
    if 0xD9 <= tag <= 0xDD:
        size = 1 << (tag - 0xD9 if tag <= 0xDB else tag - 0xDB)
        return STRING if tag <= 0xDB else LIST, _big_endian(data, 1, size), address + 1 + size
    if 0x90 <= tag < 0xA0:
        return LIST, tag - 0x90, address + 1
    if tag == 0xC2 or tag == 0xC3:
        return BOOLEAN, tag - 0xC2, address + 1
    return OTHER, 0, address


@inline
def after_cell(address: int) -> int:
    """The address that follows a cell of any type, including any items or entries that it has."""
    remaining = 1
    while remaining:
        remaining -= 1
        kind, payload, end = read_cell(address)
        if kind == STRING:
            end += payload
        elif kind == LIST:
            remaining += payload
        elif end == address:
            data = pointer_at(address, np.uint8)
            tag = np.int64(data[0])
            if tag < 0x90:  # a short map
                end += 1
                remaining += 2 * (tag - 0x80)
            elif tag >= 0xDE:  # a long map
                size = 2 << (tag - 0xDE)
                end += 1 + size
                remaining += 2 * _big_endian(data, 1, size)
            elif tag >= 0xD4:  # an extension of fixed size
                end += 2 + (1 << (tag - 0xD4))
            else:  # bytes, or an extension and its type. The encoder writes no float32.
                size = 1 << (tag - 0xC4) % 3
                end += 1 + size + _big_endian(data, 1, size) + (tag >= 0xC7)
        address = end
    return address


@inline
def _short_word(text: Any, length: int) -> int:
    """Packs a word of up to five bytes as `_packed` does. A longer one gives 0."""
    return 1 << 8 * length | _big_endian(text, 0, length) if length <= 5 else 0


@inline
def _is_missing_word(word: int, cleaning: int) -> bool:
    found = False
    for position, missing in enumerate(_MISSING_WORDS):
        found |= word == missing and cleaning >> position & 1 == 1
    return found


@inline
def _may_be_respelled(text: Any, length: int) -> bool:
    """Whether `as_text` or `without_padding` might change a text, or it may have been a time in Python.

    MessagePack's encoder writes times and durations in ISO's notation, and Arrow has another.
    """
    if length >= 8 and text[2] == _COLON and text[5] == _COLON:
        return True
    sign = 1 if text[0] == _MINUS else 0
    if length >= 3 and text[sign] == _PERIOD and (text[length - 1] == _DAYS or text[length - 1] == _SECONDS):
        return text[sign + 1] == _TIME or _ZERO <= text[sign + 1] <= _NINE
    if text[0] != _MINUS and not _ZERO <= text[0] <= _NINE:
        return False
    if length >= 19 and text[4] == _MINUS and text[13] == _COLON:
        return True
    if length > 3 and text[1] == _EXPONENT and text[2] == _MINUS:
        return True
    if text[length - 1] != _ZERO:
        return False
    marks = 0
    for i in range(1, length):
        is_mark = text[i] == _POINT or text[i] == _COMMA
        if not is_mark and not _ZERO <= text[i] <= _NINE:
            return False
        marks += is_mark
    return marks == 1


@inline
def _may_be_padded(text: Any, length: int) -> bool:
    last = text[length - 1]
    starts = text[0] == _SPACE or (text[0] == 0xC2 and text[1] == 0xA0)
    return starts or last == _SPACE or (last == 0xA0 and text[length - 2] == 0xC2)


@inline
def whole_number_text(value: float, buffer: int) -> tuple[int, int]:
    """Writes a float as text into `buffer` if it is whole, as `as_text` does."""
    if np.isnan(value):
        return buffer, MISSING
    if value != np.floor(value) or abs(value) >= 2.0**53:
        return buffer, DEFERRED
    return _integer_text(np.int64(value), buffer)


@inline
def _integer_text(value: Any, buffer: int) -> tuple[int, int]:
    text = pointer_at(buffer, np.uint8)
    start = NUMBER_BYTES
    rest = np.uint64(abs(value))
    while rest or start == NUMBER_BYTES:
        start -= 1
        text[start] = np.uint64(_ZERO) + rest % np.uint64(10)
        rest //= np.uint64(10)
    if value < 0:
        start -= 1
        text[start] = _MINUS
    return buffer + start, NUMBER_BYTES - start


@inline
def as_text(address: int, cleaning: int, buffer: int) -> tuple[int, int]:
    """A cell as a category's text. A number or a boolean is written into `buffer`."""
    kind, payload, start = read_cell(address)
    if kind == STRING:
        text = pointer_at(start, np.uint8)
        word = _short_word(text, payload)
        if word != 0:
            if _is_missing_word(word, cleaning):
                return start, MISSING
            if word in _CAPITAL_BOOLEANS:
                return start, DEFERRED
        if payload and (
            _may_be_respelled(text, payload) or (cleaning & TRIMS and _may_be_padded(text, payload))
        ):
            return start, DEFERRED
        return start, payload if payload <= MAX_TEXT_BYTES else DEFERRED
    if kind == INTEGER:
        return _integer_text(payload, buffer)
    if kind == FLOAT:
        return whole_number_text(float_from_bits(payload), buffer)
    if kind == BOOLEAN:
        text = pointer_at(buffer, np.uint8)
        for i in range(5 - payload):
            text[i] = _TRUE[i] if payload else _FALSE[i]
        return buffer, 5 - payload
    return buffer, MISSING if kind == NULL else DEFERRED


@inline
def parse_number(text: Any, length: int, reads_points: bool) -> float:
    """The number in a text of up to 15 digits, which one division rounds correctly. Other text gives inf."""
    first = 1 if length and text[0] == _MINUS else 0
    point = length
    digits = 0
    for i in range(first, length):
        if text[i] == _POINT and reads_points and point == length and first < i < length - 1:
            point = i
        elif _ZERO <= text[i] <= _NINE:
            digits = 10 * digits + (text[i] - _ZERO)
        else:
            return np.inf
    if not 0 < length - first - (point < length) <= 15:
        return np.inf
    value = digits / _POWERS_OF_TEN[max(length - 1 - point, 0)]
    return -value if first else value


@inline
def as_number(address: int, cleaning: int, reads_points: bool) -> float:
    """A cell as a number: NaN if it is missing, and infinite if it must be deferred."""
    kind, payload, start = read_cell(address)
    if kind in (INTEGER, BOOLEAN):
        return float(payload)
    if kind == FLOAT:
        return float_from_bits(payload)
    if kind == STRING:
        text = pointer_at(start, np.uint8)
        if _is_missing_word(_short_word(text, payload), cleaning):
            return np.nan
        return parse_number(text, payload, reads_points)
    return np.nan if kind == NULL else np.inf
