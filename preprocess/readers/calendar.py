"""Reads a part of each time in a column, such as the hour, on the clock of a time zone."""

import datetime
import re
import zoneinfo
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import first_true
from ctrforge.errors import SettingsError, suggestion
from preprocess.readers.times import iso_seconds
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

Part = Literal["minute", "hour", "weekday", "day", "month", "year"]
ISO_TIME = r"^\d{4}[-/]\d\d[-/]\d\d([ T]\d\d:\d\d[-+:.,\d ]*(Z|UTC)?)?$"
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_PARTS = {
    "minute": pc.minute,
    "hour": pc.hour,
    "weekday": pc.day_of_week,
    "day": pc.day,
    "month": pc.month,
    "year": pc.year,
}
# The years 2 to 9998, which Python's datetime can shift to any zone.
_EARLIEST, _LATEST = -62_100_000_000, 253_300_000_000
_PLAIN_ISO_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([ T]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+][01]\d:[0-5]\d)?)?", re.ASCII
)
_UNIT_LIMITS = (1e11, 1e14, 1e17)


def find_zone(name: str, setting: str) -> datetime.tzinfo:
    """The time zone with this IANA name. `setting` is what the error for an unknown one calls it."""
    try:
        return datetime.timezone.utc if name == "UTC" else zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        known = zoneinfo.available_timezones()
        raise SettingsError(
            f"{setting}: there is no time zone {name!r}.{suggestion(name, known)}",
            "Give a name such as Europe/Paris." if known else "Run `pip install tzdata`.",
        ) from None


def calendar_part(column: pa.Array, part: Part, time_zone: str, format: str | None) -> pa.Array:
    """One part of each time as int64, with null for a missing time."""
    column = scalar_column(column)
    missing = flags(column.is_null(nan_is_null=True))
    seconds, is_date = _unix_seconds(column, format)
    bad = ~missing & ~((seconds > _EARLIEST) & (seconds < _LATEST))
    if (row := first_true(bad)) is not None:
        expected = (
            f"Write it in the format {format!r}."
            if format
            else "Write it like 2024-05-31 18:30 or as a Unix time, or give DatePart its format."
        )
        raise BadValueError(
            f"{as_text(column[row : row + 1])[0].as_py()!r:.60} is no time. {expected}", row, bad
        )
    whole = np.floor(np.where(missing, 0, seconds)).astype(np.int64)
    if time_zone != "UTC":
        whole += _utc_offsets(whole, find_zone(time_zone, "DatePart: time_zone")) * ~is_date
    return _PARTS[part](pa.array(whole, pa.timestamp("s"), mask=missing))


def wall_clock(value: Any, zone: datetime.tzinfo, format: str | None) -> datetime.datetime | None:
    """One time on a zone's clock, as `calendar_part` reads it, or None unless the time is written plainly."""
    kind = type(value)
    is_date = False
    if kind is str and not format and value.isascii() and value.isdigit() and 8 < len(value) < 20:
        kind = int
        value = int(value)
    if format and kind in (str, int):
        seconds = _formatted_seconds(str(value), format)
        is_date = not _has_time_of_day(format)
    elif not format and kind in (int, float) and 1e8 <= value < 2**63:  # a smaller number may be a date
        seconds = float(value // 1) / 1000.0 ** sum(float(value // 1) >= limit for limit in _UNIT_LIMITS)
    elif not format and kind is str and _PLAIN_ISO_TIME.fullmatch(value):
        seconds = iso_seconds(value)[0]
        is_date = len(value) == len("2024-05-31")
    elif isinstance(value, datetime.datetime) and value == value:  # pandas' missing time differs from itself
        seconds = (value if value.tzinfo else value.replace(tzinfo=datetime.timezone.utc)).timestamp()
    else:
        return None
    if not 0 <= seconds < 4e9:  # far from 1970, fractions of a second are rounded in several ways
        return None
    offset = None if is_date else datetime.datetime.fromtimestamp(seconds // 900 * 900, zone).utcoffset()
    return (
        datetime.datetime(1970, 1, 1) + datetime.timedelta(0, seconds // 1) + (offset or datetime.timedelta())
    )


def unix_seconds(numbers: np.ndarray) -> np.ndarray:
    """Converts Unix times to seconds. Each one's unit is the first that puts it before the year 5138."""
    thousands = np.searchsorted(_UNIT_LIMITS, np.abs(numbers), "right")
    return numbers / 1000.0**thousands


def _unix_seconds(column: pa.Array, format: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Each time in Unix seconds, or NaN if it is none; and a mask of the dates that have no time of day."""
    is_date = np.full(len(column), pa.types.is_date(column.type))
    if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        times = column.cast(pa.timestamp("s", getattr(column.type, "tz", None)), safe=False)
        return as_numbers(times.cast(pa.int64())), is_date
    if pa.types.is_floating(column.type):  # `as_text` refuses floats that are too large for ids
        column = pc.floor(column).cast(pa.int64(), safe=False) if not format else column
    # Not yet in one spelling, in which a time at midnight would be a date.
    written = column.cast(TEXT) if column.type in (TEXT, pa.string()) else as_text(column)
    encoded = written.fill_null("").dictionary_encode()
    words, codes = encoded.dictionary, encoded.indices.to_numpy()
    if format:
        seconds = np.array([_formatted_seconds(word, format) for word in words.to_pylist()], float)
        return seconds[codes], np.full(len(column), not _has_time_of_day(format))
    words = pc.replace_substring_regex(words, r"^(\d{8})\.0+$", r"\1")
    dashed = pc.replace_substring_regex(words, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
    words = pc.if_else(matching(words, COMPACT_DATE), dashed, words)
    is_number = is_a_number(words)
    seconds = np.empty(len(words))
    seconds[is_number] = unix_seconds(as_numbers(words.filter(is_number)))
    seconds[~is_number] = _iso_seconds(words.filter(~is_number))
    return seconds[codes], matching(words, r"^\d{4}[-/]\d\d[-/]\d\d$")[codes]


def _iso_seconds(words: pa.Array) -> np.ndarray:
    """Parses ISO times with Arrow if all are written alike, and otherwise one by one."""
    present = pc.if_else(pc.equal(words, ""), None, words)
    for zone in (None, "UTC"):
        try:
            return as_numbers(present.cast(pa.timestamp("us", zone)).cast(pa.int64())) // 1e6
        except pa.ArrowInvalid:
            continue
    return np.array([iso_seconds(word)[0] for word in words.to_pylist()])


def _has_time_of_day(format: str) -> bool:
    return any(code in format for code in ("%H", "%I", "%X", "%c"))


def _formatted_seconds(word: str, format: str) -> float:
    try:
        moment = datetime.datetime.strptime(word, format)
    except ValueError:
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()


def _utc_offsets(seconds: np.ndarray, zone: datetime.tzinfo) -> np.ndarray:
    """The seconds by which the zone's clock is ahead at each time. Clocks change on a quarter of an hour."""
    quarters, codes = np.unique(seconds // 900, return_inverse=True)
    offsets = [
        datetime.datetime.fromtimestamp(900 * quarter, zone).utcoffset() for quarter in quarters.tolist()
    ]
    return np.array([offset.total_seconds() if offset else 0 for offset in offsets], np.int64)[codes]
