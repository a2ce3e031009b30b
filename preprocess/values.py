"""Reads a raw column as numbers or as categories, the same way whatever type its file gave it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import first_true, is_list, is_number

_LARGEST_EXACT_FLOAT = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}
# How writers spell whole floats, times and booleans, and a character that each spelling must contain.
_SPELLINGS = [
    (b".", r"^(-?\d+|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\.0+$", r"\1"),
    (b":", r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1"),
    (b"T", r"^(True|TRUE)$", "true"),
    (b"F", r"^(False|FALSE)$", "false"),
]
_LABEL_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


class BadValueError(Exception):
    """Raised without a file or column name, which the caller adds."""

    def __init__(self, problem: str, row: int | None = None) -> None:
        self.problem = problem
        self.row = row


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if is_list(column.type) or pa.types.is_nested(column.type):
        raise BadValueError(f"it holds {column.type} values, and preprocessing takes one value a row.")
    return column


def as_numbers(column: pa.Array) -> np.ndarray:
    """float64 values, with NaN for the missing ones."""
    column = _plain(column)
    if not is_number(column.type) and not pa.types.is_null(column.type):
        column = _parse_numbers(column if pa.types.is_large_string(column.type) else as_text(column))
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if (row := first_true(np.isinf(values))) is not None:
        raise BadValueError("the value is infinite. Correct it, or leave it blank.", row)
    return values


def as_labels(column: pa.Array) -> np.ndarray:
    try:
        return as_numbers(column)
    except BadValueError:
        words = pc.utf8_lower(as_text(column))
        for word, digit in _LABEL_WORDS.items():
            words = pc.if_else(pc.equal(words, word), digit, words)
    try:
        return as_numbers(words)
    except BadValueError as error:
        found = words[error.row].as_py()[:60]
        raise BadValueError(
            f"the label is {found!r}, but must be 0 or 1. Correct or drop the row.", error.row
        ) from None


def _parse_numbers(text: pa.Array) -> pa.Array:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        pass
    # Bisect for the first value that fails, because Arrow names no position.
    good, bad = 0, len(text)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            text[good:middle].cast(pa.float64())
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    raise BadValueError(
        f"{text[good].as_py()[:60]!r} is not a number. Write it like 1234.5, or leave it blank.", good
    )


def as_text(column: pa.Array) -> pa.Array:
    """Categories are compared as text, in one spelling: 260, 260.0, "260" and "260.0" are one value."""
    column = _plain(column)
    if pa.types.is_floating(column.type):
        return _floats_as_text(column)
    try:
        return _in_one_spelling(column.cast(pa.large_string()))
    except pa.ArrowException:
        raise BadValueError(f"its {column.type} values are not UTF-8 text. Store them as text.") from None


def _in_one_spelling(text: pa.Array) -> pa.Array:
    _, offsets, data = text.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[text.offset, text.offset + len(text)]]
    content = bytes(memoryview(data or b"")[start:stop])
    for sign, pattern, replacement in _SPELLINGS:
        if sign in content:  # far cheaper than the pattern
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
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.large_string())
    others = pa.array(values, mask=whole | np.isnan(values)).cast(pa.large_string())
    return pc.if_else(whole, integers, others)
