"""Converts the column of --split_by to numbers that sort in order of time."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import first_true
from preprocess.readers.block import ReadStats
from preprocess.readers.values import (
    TEXT,
    BadValueError,
    as_numbers,
    as_text,
    flags,
    is_a_number,
    matching,
    scalar_column,
)

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
_TICKS_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def as_times(column: pa.Array, name: str, stats: ReadStats) -> pa.Array:
    """Converts a column of times to pairs of floats, because one float can't tell nanoseconds apart.

    The pairs sort in order of time. A number becomes the nearest float and the difference from it. A date
    becomes whole Unix seconds and the fraction of a second. A time without a zone counts as UTC.
    """
    column = scalar_column(column)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"), safe=False)
    if pa.types.is_timestamp(column.type):
        per_second = _TICKS_IN_A_SECOND[column.type.unit]
        seconds, ticks = np.divmod(column.cast(pa.int64()).fill_null(0).to_numpy(), per_second)
        values = np.where(flags(column.is_null()), np.nan, seconds)
        remainders = ticks / per_second
        is_date = np.ones(len(column), bool)
    else:
        text = as_text(column)
        is_date = ~is_a_number(text)
        dates = text.filter(pa.array(is_date)).dictionary_encode(null_encoding="encode")
        values = as_numbers(pc.if_else(is_date, pa.scalar(None, TEXT), text)).copy()
        remainders = _rounding_errors(text, values)
        parsed = np.array([iso_seconds(word) for word in dates.dictionary.to_pylist()]).reshape(-1, 2)
        values[is_date], remainders[is_date] = parsed[dates.indices.to_numpy()].T
    bad = np.isnan(values)
    if (row := first_true(bad)) is not None:
        value = column[row].as_py()
        found = "the value is missing" if value is None else f"{value!r:.60} is no time"
        raise BadValueError(
            f"{found}. A split by time needs numbers, or dates like 2024-05-31 or 2024-05-31 18:30.", row, bad
        )
    stats.counters.update({(name, "date"): int(is_date.sum()), (name, "not a date"): int((~is_date).sum())})
    return pa.StructArray.from_arrays([pa.array(values), pa.array(remainders)], ["value", "remainder"])


def time_parts(times: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """The two floats of each time that `as_times` made. The first one sorts first."""
    values, remainders = times.flatten()
    return values.to_numpy(), remainders.to_numpy()


def _rounding_errors(text: pa.Array, values: np.ndarray) -> np.ndarray:
    """What each whole number in `text` lost when it became the float in `values`."""
    errors = np.zeros(len(values))
    if (values >= 2**53).any():
        is_long = matching(text, r"^\d{16,19}$")
        exact = text.filter(pa.array(is_long)).cast(pa.uint64()).to_numpy()
        errors[is_long] = (exact - values[is_long].astype(np.uint64)).view(np.int64)
    return errors


def iso_seconds(word: str | None) -> tuple[float, float]:
    """Parses an ISO date or time as whole Unix seconds and a fraction. Other text gives NaN."""
    word = re.sub(r" ?(Z|UTC)$", "+00:00", (word or "").replace("/", "-"))
    fraction = 0.0
    if digits := re.search(r"(?<=:\d\d)[.,](\d+)", word):
        fraction = float(f"0.{digits[1]}")
        word = word.replace(digits[0], "")
    try:
        moment = datetime.datetime.fromisoformat(word)
    except ValueError:
        return np.nan, 0.0
    return (moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc) - _EPOCH).total_seconds(), fraction
