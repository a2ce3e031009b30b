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
    scalar_column,
)

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)


def as_times(column: pa.Array, name: str, stats: ReadStats) -> np.ndarray:
    """Converts a column of times to floats: numbers stay as they are, and dates become Unix seconds.

    A time without a zone counts as UTC.
    """
    column = scalar_column(column)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        moments = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
        values = as_numbers(moments.cast(pa.int64())) / 1e6
        is_date = np.ones(len(column), bool)
    else:
        text = as_text(column)
        is_date = ~is_a_number(text)
        dates = text.filter(pa.array(is_date)).dictionary_encode(null_encoding="encode")
        values = as_numbers(pc.if_else(is_date, pa.scalar(None, TEXT), text)).copy()
        seconds = np.array([_seconds(word) for word in dates.dictionary.to_pylist()])
        values[is_date] = seconds[dates.indices.to_numpy()]
    bad = np.isnan(values)
    if (row := first_true(bad)) is not None:
        found = (
            "the value is missing"
            if flags(column.is_null())[row]
            else f"{column[row].as_py()!r:.60} is no time"
        )
        raise BadValueError(
            f"{found}. A split by time needs numbers, or dates like 2024-05-31 or 2024-05-31 18:30.", row, bad
        )
    stats.counters.update({(name, "date"): int(is_date.sum()), (name, "not a date"): int((~is_date).sum())})
    return values


def _seconds(word: str | None) -> float:
    """Parses an ISO date or time as Unix seconds. Other text gives NaN."""
    try:
        moment = datetime.datetime.fromisoformat(
            re.sub(r" ?(Z|UTC)$", "+00:00", (word or "").replace("/", "-"))
        )
    except ValueError:
        return np.nan
    return (moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc) - _EPOCH).total_seconds()
