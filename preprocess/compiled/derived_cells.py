"""The cells that Python prepares for the kernel: the parts of times, split lists, and whole columns."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from preprocess.compiled.cells import TRIMS
from preprocess.readers.calendar import find_zone, wall_clock
from preprocess.readers.text import MISSING_WORDS, PADDING
from preprocess.readers.values import read_list
from preprocess.workflow.derived import DatePart
from preprocess.workflow.operators import Split
from preprocess.workflow.sequences import SequenceOf

# A cell that the kernel always defers.
_DEFER = msgspec.msgpack.Ext(0, b"")
_MAX_CACHED_TEXT = 64
_cached_wall_clock = functools.lru_cache(4096, typed=True)(wall_clock)


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN, or one of pandas' missing values."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def cleaned(text: str, cleaning: int) -> str | None:
    """Text as a file's reader would give it: trimmed, and None if it is a word for a missing value."""
    text = text.strip(PADDING) if cleaning & TRIMS else text
    return None if text in MISSING_WORDS and cleaning >> MISSING_WORDS.index(text) & 1 else text


def _encodable(value: Any) -> Any:
    """A stand-in for a value whose type MessagePack lacks."""
    if is_missing(value):
        return None
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO":
        return cells_of(np.atleast_1d(value)) if value.ndim else cells_of(value.reshape(1))[0]
    return _DEFER


_encode = msgspec.msgpack.Encoder(enc_hook=_encodable).encode


def encode(rows: Sequence[Sequence[Any]]) -> bytes:
    """Writes rows of cells as MessagePack."""
    try:
        return _encode(rows)
    except (OverflowError, RecursionError, TypeError, ValueError):  # such as an integer beyond 64 bits
        return _encode([list(map(_or_deferred, row)) for row in rows])


def _or_deferred(value: Any) -> Any:
    try:
        return msgspec.Raw(_encode(value))
    except (OverflowError, RecursionError, TypeError, ValueError):
        return _DEFER


def cells_of(column: Any) -> Sequence[Any]:
    """The cells of a list, a numpy array or an Arrow array."""
    if isinstance(column, pa.Array):
        kind = column.type.value_type if hasattr(column.type, "value_type") else column.type
        if kind in (pa.float16(), pa.float32()) and kind == column.type:
            return cells_of(column.to_numpy(zero_copy_only=False))
        try:
            return column.to_pylist()
        except (ValueError, OverflowError, pa.ArrowException):  # a time that Python can't hold
            return [_DEFER] * len(column)
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype.kind not in "biufUO" or column.dtype == np.longdouble:
        return [_DEFER] * len(column)
    if column.dtype.kind == "f" and column.itemsize < 8:
        # Such a float may be a rounded id, which training refuses.
        is_rounded = np.abs(column) > 2 ** (np.finfo(column.dtype).nmant + 1)
        if is_rounded.any():
            return np.where(is_rounded, np.array(_DEFER, object), column.astype(object)).tolist()
    return column.tolist()


def deriver(operator: DatePart | Split) -> Callable[[Any, int], Any]:
    """The function that applies a chain's first operator to a cell, given its column's cleaning."""
    if isinstance(operator, SequenceOf):
        return functools.partial(_sequence, operator)
    if isinstance(operator, Split):
        return functools.partial(_split, operator.separator)
    return functools.partial(_date_part, operator, find_zone(operator.time_zone, "DatePart: time_zone"))


def _split(separator: str, value: Any, cleaning: int) -> Any:
    """Splits text as `as_lists` does. In a column that is trimmed, a list's items are trimmed too."""
    if type(value) is str or (type(value) is int and abs(value) < 2**64):
        if (text := cleaned(str(value), cleaning)) is None:
            return None
        is_bracketed = text[:1] == "[" and text[-1] == "]" and "\n" not in text
        return trimmed_items(read_list(text) if is_bracketed else text.split(separator))
    if type(value) in (list, tuple):
        return trimmed_items(value) if cleaning & TRIMS else value
    return value if value is None else _DEFER


def _sequence(operator: SequenceOf, value: Any, cleaning: int) -> Any:
    """The latest items of a list, or of a text that is split as `SequenceOf.lists` does."""
    if type(value) is str and (value := cleaned(value, cleaning)) is not None:
        value = operator.plain_text(value)
    elif isinstance(value, np.ndarray) and value.ndim == 1:
        value = cells_of(value)
    items = _split(operator.separator, value, 0)
    if type(items) not in (list, tuple):
        return items
    if str not in set(map(type, items)):
        return items[-operator.limit :]
    latest = trimmed_items(items)[-operator.limit :]
    return [None if type(item) is str and item in MISSING_WORDS else item for item in latest]


def trimmed_items(items: Iterable[Any]) -> list[Any]:
    """A list's items without the spaces around them, and without those that are then empty."""
    trimmed = (item.strip() if type(item) is str else item for item in items)
    return [item for item in trimmed if type(item) is not str or item]


def _date_part(operator: DatePart, zone: Any, value: Any, cleaning: int) -> Any:
    if type(value) is str:
        value = cleaned(value, cleaning)
    if is_missing(value):
        return None
    is_small = type(value) in (int, float) or (type(value) is str and len(value) <= _MAX_CACHED_TEXT)
    moment = (_cached_wall_clock if is_small else wall_clock)(value, zone, operator.format)
    if moment is None:
        return _DEFER
    return moment.weekday() if operator.part == "weekday" else getattr(moment, operator.part)
