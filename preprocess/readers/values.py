"""Converts a raw column to numbers, categories or lists, in the same way whatever type its file gave it."""

import ast
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.batch import offsets_of
from ctrforge.data.decode import first_true, is_list, is_number

Decimal = Literal["auto", "point", "comma"]
MAX_LIST_LENGTH = 65_536
TEXT = pa.large_string()
# The unit separator of ASCII, which stands between the values of a combination.
KEY_SEPARATOR = "\x1f"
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
# Numbers whose thousands are grouped by commas, by points, or by spaces and apostrophes.
_BY_COMMAS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_BY_POINTS = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"
_GAP = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_BY_GAPS = rf"^[-+]?[1-9]\d{{0,2}}({_GAP}\d{{3}})+([.,]\d*)?$"
# A number such as 1,234, whose comma may mark decimals or thousands.
_AMBIGUOUS_COMMA = r"^[-+]?[1-9]\d{0,2},\d{3}$"


class BadValueError(Exception):
    """A column has a value that can't be converted. The caller adds the names of the file and the column.

    `problem` is the message, and `row` the first bad row. `rows` is a mask of all bad rows, or None if
    skipping them would not help.
    """

    def __init__(self, problem: str, row: int | None = None, rows: np.ndarray | None = None) -> None:
        self.problem = problem
        self.row = row
        self.rows = rows


def flags(mask: pa.Array) -> np.ndarray:
    """Converts an Arrow boolean array to a numpy mask, with nulls as False."""
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def matching(text: pa.Array, pattern: str) -> np.ndarray:
    """A mask of the strings in which the regular expression `pattern` is found."""
    return flags(pc.match_substring_regex(text, pattern))


def bytes_of(text: pa.Array) -> bytes:
    """The concatenated bytes of a string array, which are much faster to search than each string."""
    _, offsets, data = text.buffers()
    if not len(text):
        return b""
    start, stop = np.frombuffer(offsets, np.int64)[[text.offset, text.offset + len(text)]]
    return bytes(memoryview(data or b"")[start:stop])


def has_any_byte(text: pa.Array, wanted: bytes) -> bool:
    """Whether any string in a `large_string` array has one of these bytes."""
    content = bytes_of(text)
    return any(byte in content for byte in wanted)


def scalar_column(column: pa.Array) -> pa.Array:
    """Decodes a dictionary-encoded column, and refuses a column of lists or structs."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        raise BadValueError(f"it holds {column.type} values, where one value a row is needed.")
    return column


def as_numbers(
    column: pa.Array, decimal: Decimal = "auto", allows_infinite: bool = False, is_feature: bool = True
) -> np.ndarray:
    """Converts a column to float64, with NaN for missing values. By default, infinite values are refused.

    Only a feature can be left blank or given another role, so only its errors advise that.
    """
    column = scalar_column(column)
    if pa.types.is_decimal(column.type):  # its text has a decimal point, whatever the user's files have
        decimal = "point"
    if not is_number(column.type) and not pa.types.is_null(column.type):
        column = _parse_numbers(column if column.type == TEXT else as_text(column), decimal, is_feature)
    if column.type != pa.float64():
        column = column.cast(pa.float64(), safe=False)
    values = column.to_numpy(zero_copy_only=False)
    infinite = np.isinf(values)
    if not allows_infinite and (row := first_true(infinite)) is not None:
        alternative = ", or leave it blank" if is_feature else ""
        raise BadValueError(f"the value is infinite. Correct it{alternative}.", row, infinite)
    return values


def _parse_numbers(text: pa.Array, decimal: Decimal, is_feature: bool) -> pa.Array:
    """Parses strings as float64, with the decimal mark that `decimal` names."""
    if decimal != "comma":
        try:
            return text.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    row = first_true(matching(text, _AMBIGUOUS_COMMA)) if decimal == "auto" else None
    if row is not None:
        alternative = " If the column holds lists, pass --multi_hot." if is_feature else ""
        raise BadValueError(
            f"in {text[row].as_py()!r}, the comma may mark decimals or thousands. "
            f"Pass --decimal comma or --decimal point.{alternative}",
            row,
        )
    words = with_points(text, decimal)
    bad = flags(text.is_valid()) & ~is_a_number(words)
    if (row := first_true(bad)) is not None:
        alternative = ", or make the column categorical" if is_feature else ""
        raise BadValueError(
            f"{text[row].as_py()[:60]!r} is not a number. Write it like 1234.5{alternative}.", row, bad
        )
    return pc.utf8_ltrim(words, "+").cast(pa.float64())


def is_a_number(words: pa.Array) -> np.ndarray:
    """A mask of the strings that are numbers in plain notation, such as -1.5 or 2e3."""
    return matching(words, _NUMBER)


def with_points(text: pa.Array, decimal: Decimal) -> pa.Array:
    """Rewrites number strings with a decimal point and no thousands separators, and booleans as 1 and 0.

    Each value is rewritten independently of the others.
    """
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
    content = bytes_of(words)
    if b"e" in content or b"E" in content:
        for word, digit in (("true", "1"), ("false", "0")):
            words = pc.if_else(pc.equal(pc.utf8_lower(words), word), digit, words)
    return words


def as_text(column: pa.Array) -> pa.Array:
    """Converts a column to strings in one canonical spelling, in which categories are compared.

    For example, 260, 260.0, "260" and "260.0" all become "260".
    """
    column = scalar_column(column)
    if pa.types.is_floating(column.type):
        return _floats_as_text(column)
    try:
        text = column if column.type == TEXT else column.cast(TEXT)
    except pa.ArrowException:
        raise BadValueError(f"its {column.type} values are not UTF-8 text. Store them as text.") from None
    content = bytes_of(text)
    for character, pattern, replacement in _SPELLINGS:
        if character in content:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def without_padding(column: pa.Array) -> pa.Array:
    """Removes the zeros with which decimal types pad a category, as in `1.500000000` and `0E-9`.

    Up to five decimals stay as they are, because `1.10` and `1.1` may be different versions.
    """
    if pa.types.is_dictionary(column.type) and pa.types.is_decimal(column.type.value_type):
        column = column.dictionary_decode()
    if not pa.types.is_decimal(column.type) and column.type not in (TEXT, pa.string()):
        return column
    text = column.cast(TEXT)
    content = bytes_of(text)
    if b"-" in content and b"0E-" in content:
        text = pc.replace_substring_regex(text, r"^0E-\d+$", "0")
    if b"." in content:
        trimmed = pc.utf8_rtrim(pc.utf8_rtrim(text, "0"), ".")
        text = pc.if_else(matching(text, r"^-?\d+\.\d{5,}0$"), trimmed, text)
    return text


def as_key(columns: Sequence[pa.Array]) -> pa.Array:
    """Combines the categories of some columns into one text a row, which is null if all are missing."""
    texts = [as_text(without_padding(scalar_column(column))) for column in columns]
    if len(texts) == 1:
        return texts[0]
    separator = pa.scalar(KEY_SEPARATOR, TEXT)
    joined = pc.binary_join_element_wise(*texts, separator, null_handling="replace", null_replacement="")
    return pc.if_else(np.any([flags(text.is_valid()) for text in texts], axis=0), joined, None)


def _floats_as_text(column: pa.Array) -> pa.Array:
    """Converts floats to strings, writing whole values as integers."""
    values = as_numbers(column)
    if (row := first_true(np.abs(values) > _LARGEST_EXACT_FLOAT[column.type])) is not None:
        raise BadValueError(
            f"{values[row]:.0f} is too large for a float to hold exactly, so ids may have merged. "
            "Store the column as integers or text.",
            row,
        )
    whole = values == np.floor(values)
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(TEXT)
    stored_type = np.float32 if column.type == pa.float32() else np.float64  # which decides the digits
    others = pa.array(values.astype(stored_type), mask=whole | np.isnan(values)).cast(TEXT)
    return pc.if_else(whole, integers, others)


def as_lists(column: pa.Array, separator: str) -> pa.Array:
    """Converts a column to lists.

    Text is split at `separator`. Text in brackets is parsed as a list that JSON, Python or numpy printed.
    """
    if is_list(column.type):
        return column
    column = scalar_column(column)
    # Not yet in one spelling, in which "3,0" would be 3.
    text = column.cast(TEXT) if column.type in (TEXT, pa.string()) else as_text(column)
    lists = pc.split_pattern(text, separator)
    bracketed = matching(text, r"^\[.*\]$")
    if bracketed.any():
        read = [
            read_list(words) if is_bracketed else None
            for words, is_bracketed in zip(text.to_pylist(), bracketed, strict=True)
        ]
        lists = pc.if_else(bracketed, pa.array(read, lists.type), lists)
    items = pc.utf8_trim_whitespace(lists.flatten())
    is_item = ~flags(pc.equal(items, ""))
    rows = np.repeat(np.arange(len(lists)), lengths_of(lists))[is_item]
    return in_lists(items.filter(pa.array(is_item)), np.bincount(rows, minlength=len(lists)))


def read_list(text: str) -> list[str | None]:
    """Parses the items of a list in brackets, as JSON, Python or numpy prints it."""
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
    if quote in ("'", '"'):
        return list(inner.split(quote)[1::2])
    return list(inner.split("," if "," in inner else None))


def lengths_of(lists: pa.Array) -> np.ndarray:
    """The length of each list in a list array. A missing list has length 0."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def in_lists(items: pa.Array | np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Groups flat `items` into a list array whose lists have the given `lengths`."""
    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), items)


def item_by_item(column: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies `function` to a scalar column, or to the items of a list column.

    A missing list counts as an empty one.
    """
    if not is_list(column.type):
        return function(column)
    lengths = lengths_of(column)
    too_long = lengths > MAX_LIST_LENGTH
    if (row := first_true(too_long)) is not None:
        problem = f"the list has {lengths[row]:,} items, and {MAX_LIST_LENGTH:,} is the most. Shorten it."
        raise BadValueError(problem, row, too_long)
    try:
        return in_lists(function(column.flatten()), lengths)
    except BadValueError as error:
        item_rows = np.repeat(np.arange(len(column)), lengths)
        rows = None if error.rows is None else np.bincount(item_rows[error.rows], minlength=len(column)) > 0
        raise BadValueError(
            error.problem, None if error.row is None else item_rows[error.row], rows
        ) from None


def items_of(column: pa.Array) -> pa.Array:
    """The flat items of a list column; any other column as it is."""
    return column.flatten() if is_list(column.type) else column
