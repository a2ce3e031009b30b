"""Reads a raw column as numbers, categories or lists, the same way whatever type its file gave it."""

import ast
import json
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.batch import offsets_of
from ctrforge.data.decode import first_true, is_list, is_number

Decimal = Literal["auto", "point", "comma"]
MAX_LIST_LENGTH = 65_536
TEXT = pa.large_string()
_LARGEST_EXACT_FLOAT = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}
# How writers spell whole floats, times and booleans, and a character that each spelling must contain.
_SPELLINGS = [
    (b".", r"^(-?\d+|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\.0+$", r"\1"),
    (b",", r"^(-?\d+),00?$", r"\1"),
    (b":", r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1"),
    (b"T", r"^(True|TRUE)$", "true"),
    (b"F", r"^(False|FALSE)$", "false"),
]
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)$"
_BY_COMMAS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_BY_POINTS = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"
_GAP = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_BY_GAPS = rf"^[-+]?[1-9]\d{{0,2}}({_GAP}\d{{3}})+([.,]\d*)?$"
EITHER_WAY = r"^[-+]?[1-9]\d{0,2},\d{3}$"


class BadValueError(Exception):
    """Raised without a file or column name, which the caller adds. `rows` marks all that could be skipped."""

    def __init__(self, problem: str, row: int | None = None, rows: np.ndarray | None = None) -> None:
        self.problem, self.row, self.rows = problem, row, rows


def flags(mask: pa.Array) -> np.ndarray:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def matching(text: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, pattern))


def bytes_of(text: pa.Array) -> bytes:
    """A look into these is far cheaper than a pattern."""
    _, offsets, data = text.buffers()
    start, stop = (
        np.frombuffer(offsets, np.int64)[[text.offset, text.offset + len(text)]] if len(text) else (0, 0)
    )
    return bytes(memoryview(data or b"")[start:stop])


def plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        raise BadValueError(f"it holds {column.type} values, where one value a row is needed.")
    return column


def as_numbers(column: pa.Array, decimal: Decimal = "auto") -> np.ndarray:
    """float64 values, with NaN for the missing ones."""
    column = plain(column)
    if not is_number(column.type) and not pa.types.is_null(column.type):
        column = _parse_numbers(column if column.type == TEXT else as_text(column), decimal)
    if column.type != pa.float64():
        column = column.cast(pa.float64(), safe=False)
    values = column.to_numpy(zero_copy_only=False)
    if (row := first_true(infinite := np.isinf(values))) is not None:
        raise BadValueError("the value is infinite. Correct it, or leave it blank.", row, infinite)
    return values


def _parse_numbers(text: pa.Array, decimal: Decimal) -> pa.Array:
    if decimal != "comma":
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    if decimal == "auto" and (row := first_true(matching(text, EITHER_WAY))) is not None:
        raise BadValueError(
            f"in {text[row].as_py()!r}, the comma may mark decimals or thousands. Pass --decimal comma or "
            "--decimal point.",
            row,
        )
    words = with_points(text, decimal)
    if (row := first_true(bad := flags(text.is_valid()) & ~is_a_number(words))) is not None:
        raise BadValueError(
            f"{text[row].as_py()[:60]!r} is not a number. Write it like 1234.5, "
            "or make the column categorical.",
            row,
            bad,
        )
    return pc.utf8_ltrim(words, "+").cast(pa.float64())


def is_a_number(words: pa.Array) -> np.ndarray:
    return matching(words, _NUMBER)


def with_points(text: pa.Array, decimal: Decimal) -> pa.Array:
    """Numbers with a decimal point and nothing between thousands. Each value is read on its own."""
    words = text if bytes_of(text).isascii() else pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    words = pc.if_else(matching(words, _BY_GAPS), pc.replace_substring_regex(words, _GAP, ""), words)
    if decimal != "comma":
        words = pc.if_else(matching(words, _BY_COMMAS), pc.replace_substring(words, ",", ""), words)
    if decimal != "point":
        grouped = matching(words, _BY_POINTS)
        if decimal == "auto":  # 1.234 is left alone
            grouped = grouped & matching(words, r",|\..*\.")
        words = pc.replace_substring(
            pc.if_else(grouped, pc.replace_substring(words, ".", ""), words), ",", "."
        )
    if b"e" in (content := bytes_of(words)) or b"E" in content:
        for word, digit in (("true", "1"), ("false", "0")):
            words = pc.if_else(pc.equal(pc.utf8_lower(words), word), digit, words)
    return words


def as_text(column: pa.Array) -> pa.Array:
    """Categories are compared as text, in one spelling: 260, 260.0, "260" and "260.0" are one value."""
    column = plain(column)
    if pa.types.is_floating(column.type):
        return _floats_as_text(column)
    try:
        text = column if column.type == TEXT else column.cast(TEXT)
    except pa.ArrowException:
        raise BadValueError(f"its {column.type} values are not UTF-8 text. Store them as text.") from None
    content = bytes_of(text)
    for sign, pattern, replacement in _SPELLINGS:
        if sign in content:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _floats_as_text(column: pa.Array) -> pa.Array:
    values = as_numbers(column)
    if (row := first_true(np.abs(values) > _LARGEST_EXACT_FLOAT[column.type])) is not None:
        raise BadValueError(
            f"{values[row]:.0f} is too large for a float to hold exactly, so ids may have merged. "
            "Store the column as integers or text.",
            row,
        )
    whole = values == np.floor(values)
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(TEXT)
    own_type = np.float32 if column.type == pa.float32() else np.float64  # which decides the digits
    others = pa.array(values.astype(own_type), mask=whole | np.isnan(values)).cast(TEXT)
    return pc.if_else(whole, integers, others)


def as_lists(column: pa.Array, separator: str) -> pa.Array:
    """Text is split at `separator` or, in brackets, read as JSON or Python prints a list."""
    if is_list(column.type):
        return column
    column = plain(column)
    # Not yet in one spelling, in which "3,0" would be 3.
    text = column.cast(TEXT) if column.type in (TEXT, pa.string()) else as_text(column)
    lists = pc.split_pattern(text, separator)
    if (bracketed := matching(text, r"^\[.*\]$")).any():
        read = [
            _read_list(words) if is_one else None
            for words, is_one in zip(text.to_pylist(), bracketed, strict=True)
        ]
        lists = pc.if_else(bracketed, pa.array(read, lists.type), lists)
    items = pc.utf8_trim_whitespace(lists.flatten())
    is_item = ~flags(pc.equal(items, ""))
    rows = np.repeat(np.arange(len(lists)), lengths_of(lists))[is_item]
    return in_lists(items.filter(pa.array(is_item)), np.bincount(rows, minlength=len(lists)))


def _read_list(text: str) -> list[str | None]:
    readers: list[Callable[[str], Any]] = [
        lambda t: json.loads(t, parse_int=str, parse_float=str),
        ast.literal_eval,
    ]
    # numpy prints no commas, and Python would join its strings.
    for read in readers if "," in text else readers[:1]:
        try:
            return [None if item is None else str(item) for item in read(text)]
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    inner = text[1:-1]
    quote = inner.lstrip()[:1]
    return list(
        inner.split(quote)[1::2] if quote and quote in "'\"" else inner.split("," if "," in inner else None)
    )


def lengths_of(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def in_lists(items: pa.Array | np.ndarray, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), items)


def item_by_item(column: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies a function of plain columns to a list column too. A missing list is an empty one."""
    if not is_list(column.type):
        return function(column)
    lengths = lengths_of(column)
    if (row := first_true(too_long := lengths > MAX_LIST_LENGTH)) is not None:
        problem = f"the list has {lengths[row]:,} items, and {MAX_LIST_LENGTH:,} is the most. Shorten it."
        raise BadValueError(problem, row, too_long)
    try:
        return in_lists(function(column.flatten()), lengths)
    except BadValueError as error:
        owners = np.repeat(np.arange(len(column)), lengths)
        rows = None if error.rows is None else np.bincount(owners[error.rows], minlength=len(column)) > 0
        raise BadValueError(error.problem, None if error.row is None else owners[error.row], rows) from None


def items_of(column: pa.Array) -> pa.Array:
    return column.flatten() if is_list(column.type) else column
