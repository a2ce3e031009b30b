"""Profiles the values of each raw column, so that the column's role can be inferred."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import is_list, is_number
from ctrforge.metrics.moments import Moments
from preprocess.execution.leaks import sample_of
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.calendar import COMPACT_DATE, ISO_TIME, calendar_part
from preprocess.readers.fields import Fields, decode_nested, map_keys
from preprocess.readers.values import (
    TEXT,
    BadValueError,
    Decimal,
    as_text,
    bytes_of,
    flags,
    is_a_number,
    lengths_of,
    matching,
    with_points,
)
from preprocess.vocabulary.hashing import text_hashes
from preprocess.workflow.side_table import JoinedColumns, SideTable

# In order of preference. Hive writes \x02 between the items of an array.
LIST_SEPARATORS = "|,;^\x02 "
# A record with more fields is a map from arbitrary keys, and not a set of columns.
MAX_FIELDS = 200
# As in the Avazu log, where 14102100 is the first hour of 21 October 2014.
COMPACT_HOUR_FORMAT = "%y%m%d%H"
_TIME_LAYOUTS = (
    ("iso time", ISO_TIME, None),
    ("compact date", COMPACT_DATE, None),
    ("compact hour", r"^\d{8}$", COMPACT_HOUR_FORMAT),
)
# A date in any common layout, such as 31.05.2024, 5/31/24, 31 May 2024 or May 31, 2024, and maybe a time.
_ANY_DATE = (
    r"^((19|20)\d\d[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d|"
    r"\d\d?[- ]\pL{3,9}[- ](19|20)\d\d|\pL{3,9} \d\d?, (19|20)\d\d)(,?[ T]\d\d?:.*)?$"
)
# How a date ends if it was written from a type that holds times.
_MIDNIGHT = r"[ T]00:00(:00([.,]0+)?)?$"
_VECTOR = r'^\[([-+.,"\d\seE]|null|nan|NaN)*\]$'
_MAX_DEPTH = 8
_HASHES_KEPT = 4096
# A number with a currency, a unit or other digits, such as $1.50, (3.25), 12 kg or 7%.
_AMOUNT = (
    r"^[-+(]*(\p{Sc} ?|[A-Z]{3} )?-?\p{Nd}[\p{Nd} ]*([.,\x{FF0E}]\p{Nd}+){0,2} ?(\p{Sc}|%|\pL{1,3})?\)?$"
)


@dataclass
class ColumnProfile:
    """A summary of a column's values: their kinds, their range and the number of distinct ones."""

    # The number of values that are not missing.
    present: int = 0
    # How many values are of each kind, such as "text" or "fraction". A value can be of several kinds.
    kinds: dict[str, int] = field(default_factory=dict)
    # The moments and the range of the values that are finite numbers.
    moments: Moments = field(default_factory=Moments)
    low: float = np.inf
    high: float = -np.inf
    # A k-minimum-values sketch, from which the number of distinct values is estimated.
    smallest_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # A value such as `8,32`, which may be a number or a list.
    comma_example: str | None = None
    # The lengths of the column's lists, or of its shortest and longest ones.
    lengths: set[int] = field(default_factory=set)
    # For a column of records, the profile of each field.
    fields: dict[str, "ColumnProfile"] = field(default_factory=dict)

    def add(self, other: "ColumnProfile") -> None:
        """Merges in the profile of another block of the same column."""
        self.present += other.present
        self.kinds = {
            kind: self.kinds.get(kind, 0) + other.kinds.get(kind, 0) for kind in {*self.kinds, *other.kinds}
        }
        self.moments.add(other.moments)
        self.low = min(self.low, other.low)
        self.high = max(self.high, other.high)
        self.smallest_hashes = np.union1d(self.smallest_hashes, other.smallest_hashes)[:_HASHES_KEPT]
        self.comma_example = self.comma_example or other.comma_example
        self.lengths |= other.lengths
        for key, profile in other.fields.items():
            if key in self.fields or len(self.fields) <= MAX_FIELDS:
                self.fields.setdefault(key, ColumnProfile()).add(profile)

    def fraction_of(self, kind: str) -> float:
        """The fraction of the present values that are of this kind."""
        return self.kinds.get(kind, 0) / max(self.present, 1)

    @property
    def distinct(self) -> float:
        """The number of distinct values: exact up to `_HASHES_KEPT`, and within a few percent beyond."""
        hashes = self.smallest_hashes
        return len(hashes) if len(hashes) < _HASHES_KEPT else (len(hashes) - 1) * 2**32 / hashes[-1]


@dataclass(frozen=True)
class Profiler:
    """What a worker needs to profile the columns of a block."""

    columns: Sequence[str]
    labels: Sequence[str]
    tables: Sequence[SideTable]
    decimal: Decimal
    list_separator: str | None

    def profile(self, block: Block, stats: ReadStats) -> tuple[dict[str, ColumnProfile], dict[str, pa.Array]]:
        """Returns each column's profile, and a sample of the rows for `LeakFinder`."""
        joined = JoinedColumns(block.table, self.tables)
        sampled = {label: joined[label] for label in self.labels}
        profiles = {}
        for name in self.columns:
            with error_context(block.origin, name):
                profiles[name] = self._profile(name, joined[name], block.origin.source, sampled)
        return profiles, sample_of(sampled)

    def _profile(
        self, name: str, column: pa.Array, source: str, sampled: dict[str, pa.Array]
    ) -> ColumnProfile:
        """Profiles a column, or the fields of its records. Adds what holds single values to `sampled`."""
        keys = _record_keys(column) if name.count(".") < _MAX_DEPTH else None
        if keys is None:
            sampled[name] = column
            return _profile_column(column, self.decimal, self.list_separator)
        present = len(column) - column.null_count
        profile = ColumnProfile(present, {"nested": present, "record": present})
        fields = Fields(pa.table({name: column}), source)
        for key in keys[: MAX_FIELDS + 1]:
            path = f"{name}.{key}"
            profile.fields[key] = self._profile(path, fields.part(name, f".{key}", path), source, sampled)
        return profile


def _record_keys(column: pa.Array) -> list[str] | None:
    """The names of the fields in a column of structs, maps or JSON objects, or None for any other column."""
    if pa.types.is_struct(column.type):
        return [field.name for field in column.type]
    if pa.types.is_map(column.type):
        return list(map_keys(column))
    if column.type not in (TEXT, pa.string()) or not pc.all(pc.starts_with(column, "{")).as_py():
        return None
    rows = [decode_nested(text) for text in column.drop_null().to_pylist()]
    if not all(isinstance(row, dict) for row in rows):
        return None
    return list(dict.fromkeys(key for row in rows for key in row))


def _extremes(lengths: np.ndarray) -> set[int]:
    """The shortest and the longest of the lists that are not empty."""
    lengths = lengths[lengths > 0]
    return {int(lengths.min()), int(lengths.max())} if len(lengths) else set()


def _profile_column(column: pa.Array, decimal: Decimal, list_separator: str | None) -> ColumnProfile:
    column = column.filter(pc.invert(column.is_null(nan_is_null=True)))
    if pa.types.is_nested(column.type):
        items = column.type.value_type if is_list(column.type) else column.type
        has_categories = not pa.types.is_floating(items) and not pa.types.is_nested(items)
        lengths = _extremes(lengths_of(column)) if is_number(items) else set()
        totals = {"list" if has_categories else "nested": len(column)}
        if lengths and not flags(pc.is_inf(column.flatten().cast(pa.float64(), safe=False))).any():
            totals["vector"] = len(column)
        elif is_list(column.type):
            totals["vector"] = int((lengths_of(column) == 0).sum())
        return ColumnProfile(len(column), totals, lengths=lengths)
    try:
        text = as_text(column)
    except BadValueError:  # bytes, or floats beyond whole numbers
        if not is_number(column.type):
            return ColumnProfile(len(column), {"nested": len(column)})
        text = column.cast(TEXT)
    counted = pc.value_counts(text)
    distinct = counted.field("values")
    counts = counted.field("counts").to_numpy()
    normalised = with_points(distinct, decimal)
    is_numeric = is_a_number(normalised)
    values = pc.utf8_ltrim(normalised.filter(pa.array(is_numeric)), "+").cast(pa.float64()).to_numpy()
    finite = np.isfinite(values)
    kinds = {
        "text": counts[~is_numeric],
        "fraction": counts[is_numeric][values != np.floor(values)],
        "amount": counts[matching(distinct, _AMOUNT) & ~is_numeric],
        "nested": counts[matching(distinct, r'^\[([ "]*-?\d*\.\d*[1-9]| *[\[{]).*\]$')],
        "leading zero": counts[matching(distinct, r"^0\d+$")],
        "list": counts[matching(distinct, r"^\[.*\]$")],
        "any date": counts[matching(distinct, _ANY_DATE)],
    }
    kinds |= {kind: counts[mask] for kind, mask in _time_kinds(distinct).items()}
    is_vector = matching(distinct, _VECTOR)
    kinds["vector"] = counts[is_vector]
    vectors = distinct.filter(is_vector)
    content = bytes_of(distinct)
    for separator in filter(None, [*LIST_SEPARATORS, list_separator]):
        if separator.encode() in content:
            has_separator = flags(pc.match_substring(distinct, separator))
            kinds[f"has {separator}"] = counts[has_separator]
            kinds[f"text with {separator}"] = counts[has_separator & ~is_numeric]
            kinds[f"list by {separator}"] = counts[_are_lists(distinct, separator) & ~is_numeric]
    if b"." in content and is_numeric.any() and not is_number(column.type):
        kinds["decimal point"] = counts[matching(distinct, r"^[-+]?\d*\.(\d{1,2}|\d{4,})$")]
    comma_example = None
    if b"," in content:
        is_pair = matching(distinct, r"^\d+,(\d{1,2}|\d{4,})$")
        comma_example = next(iter(distinct.filter(pa.array(is_pair))[:1].to_pylist()), None)
        kinds["comma pair"] = counts[is_pair]
        kinds["zero after comma"] = counts[matching(distinct, r",0\d")]
        kinds["zero at end"] = counts[matching(distinct, r",\d*[1-9]0$")]
        # The values as they were written, in which `3,00` is not yet 3.
        kinds["bare integer"] = matching(column.cast(TEXT), r"^\d+$")
    numbers = np.repeat(values[finite], counts[is_numeric][finite])
    return ColumnProfile(
        present=len(text),
        kinds={kind: int(kind_counts.sum()) for kind, kind_counts in kinds.items()},
        moments=Moments.of(numbers),
        low=numbers.min(initial=np.inf),
        high=numbers.max(initial=-np.inf),
        smallest_hashes=np.unique(text_hashes(distinct))[:_HASHES_KEPT],
        comma_example=comma_example,
        lengths=_extremes(pc.count_substring_regex(vectors, r"[^\[\],\s]+").to_numpy()),
    )


def _time_kinds(distinct: pa.Array) -> dict[str, np.ndarray]:
    """For each way to write times that all the values follow, a mask of the values."""
    kinds = {}
    for kind, pattern, format in _TIME_LAYOUTS:
        if matching(distinct[:1], pattern).any() and matching(distinct, pattern).all():
            with contextlib.suppress(BadValueError):  # such as 31 February
                calendar_part(distinct, "year", "UTC", format)
                kinds[kind] = np.ones(len(distinct), bool)
                kinds["time of day"] = matching(distinct, ":") & ~matching(distinct, _MIDNIGHT)
    return kinds


def _are_lists(distinct: pa.Array, separator: str) -> np.ndarray:
    """A mask of the values that are whole numbers with the separator between them, or lists of words.

    A value counts as a list of words if its first and last items are also values on their own.
    """
    pattern = "".join(f"\\x{{{ord(character):x}}}" for character in separator)
    are_lists = matching(distinct, rf"^\d+({pattern} ?\d+)+$")
    if separator == " ":  # names often consist of other names
        return are_lists
    has_known_ends = flags(pc.match_substring(distinct, separator))
    for rest in (f"(?s){pattern}.*", f"(?s)^.*{pattern} *"):
        ends = pc.replace_substring_regex(distinct, rest, "")
        has_known_ends = has_known_ends & flags(pc.is_in(ends, distinct))
    return are_lists | has_known_ends
