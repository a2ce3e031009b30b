"""Recognises a column of times, and assigns its rows to calendar days for --slice_by."""

import datetime
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import is_list
from inference.evaluation.segments import MISSING, OTHER, REMAINING_SEGMENTS, Grouping, Segment
from inference.scoring.feeds import Feed
from preprocess.readers.values import as_numbers, as_text, flags, is_a_number, matching, scalar_column

MAX_DAYS = 366
_ISO_TIME = r"^\d{4}-\d\d-\d\d$|^\d{4}[-/]\d\d[-/]\d\d[T ]\d\d"
# An id or an amount can be as large as a Unix time, so a column of numbers must also be named like a time.
_TIME_NAME = re.compile(r"time|date|epoch|(^|[^a-z])(ts|t|dt|at|day|when|created)($|[^a-z])")
# 1980 and 2100. No number lies between them in two of the units.
_EARLIEST_SECOND, _LATEST_SECOND = 315_532_800, 4_102_444_800
_TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_UNIX_EPOCH_DAY = datetime.date(1970, 1, 1).toordinal()
# The segment number of the days before the latest `MAX_DAYS`. A day's own number is its ordinal, from 1.
_EARLIER = 0


class DayGrouping(Grouping):
    """Groups rows by day if the column turns out to hold times, and otherwise as `fallback` does.

    The first chunk that has values decides: the column holds times if most of those values are times.
    """

    def __init__(self, fallback: Grouping, feed: Feed) -> None:
        super().__init__(fallback.column, feed, np.int32)
        self._fallback = fallback
        self._holds_times: bool | None = None
        self._days = np.empty(0, np.int64)
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.column).lower()
        self._may_be_unix_time = bool(_TIME_NAME.search(words))

    def add(self, values: pa.Array, counted: np.ndarray | None = None) -> None:
        if is_list(values.type):
            self._holds_times = False
        if self._holds_times is not False:
            super().add(values, counted)
        if self._holds_times is not True:
            self._fallback.add(values, counted)

    def _read(self, values: pa.Array) -> np.ndarray:
        days = _days_of(scalar_column(values), self._may_be_unix_time)
        if self._holds_times is None and (days != MISSING).any():
            self._holds_times = bool((days > 0).sum() > (days == OTHER).sum())
        self._days = np.union1d(self._days, days[days > 0])
        return days

    def segments(self) -> list[Segment]:
        if not self._holds_times:
            return self._fallback.segments()
        self._days = self._days[-MAX_DAYS:]
        dates = [datetime.date.fromordinal(day) for day in self._days.tolist()]
        days = [Segment(date.toordinal(), f"={date}") for date in dates]
        return [Segment(_EARLIER, f" before {dates[0]}"), *days, *REMAINING_SEGMENTS]

    def segment_numbers(self) -> Iterator[np.ndarray]:
        if not self._holds_times:
            return self._fallback.segment_numbers()
        return (np.where((days > 0) & (days < self._days[0]), _EARLIER, days) for days in self.spool)

    def close(self) -> None:
        super().close()
        self._fallback.close()


def _days_of(values: pa.Array, may_be_unix_time: bool) -> np.ndarray:
    """Each value's day as an ordinal, `MISSING` for no value, or `OTHER` for a value that is no time."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        numbers = as_numbers(values)
        return np.where(np.isnan(numbers), MISSING, _unix_days(numbers) if may_be_unix_time else OTHER)
    # As text, a typed time is in its own zone.
    text = as_text(values)
    days = np.where(flags(pc.not_equal(text, "")), OTHER, MISSING)
    is_iso = matching(text, _ISO_TIME)
    dates = pc.utf8_slice_codeunits(text.filter(pa.array(is_iso)), 0, 10).dictionary_encode()
    ordinals = np.array([_ordinal(date) for date in dates.dictionary.to_pylist()], np.int64)
    days[is_iso] = ordinals[dates.indices.to_numpy()]
    if may_be_unix_time:
        is_number = is_a_number(text)
        numbers = pc.utf8_ltrim(text.filter(pa.array(is_number)), "+").cast(pa.float64())
        days[is_number] = _unix_days(numbers.to_numpy())
    return days


def _ordinal(date: str) -> int:
    try:
        return datetime.date.fromisoformat(date.replace("/", "-")).toordinal()
    except ValueError:
        return OTHER


def _unix_days(numbers: np.ndarray) -> np.ndarray:
    """The days in UTC of Unix times in seconds, milliseconds, microseconds or nanoseconds."""
    days = np.full(len(numbers), OTHER)
    for ticks in _TICKS_PER_SECOND:
        fits = (numbers >= _EARLIEST_SECOND * ticks) & (numbers < _LATEST_SECOND * ticks)
        days[fits] = _UNIX_EPOCH_DAY + numbers[fits] // (86_400 * ticks)
    return days
