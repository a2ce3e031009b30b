"""Profiles the values of each raw column, so that the column's role can be inferred."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import is_list, is_number, one_array
from ctrforge.metrics.moments import Moments
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import (
    TEXT,
    BadValueError,
    Decimal,
    as_text,
    bytes_of,
    flags,
    is_a_number,
    matching,
    with_points,
)
from preprocess.vocabulary.hashing import text_hashes

# In order of preference. Hive writes \x02 between the items of an array.
LIST_SEPARATORS = "|,;^\x02 "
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

    def fraction_of(self, kind: str) -> float:
        """The fraction of the present values that are of this kind."""
        return self.kinds.get(kind, 0) / max(self.present, 1)

    @property
    def distinct(self) -> float:
        """The number of distinct values: exact up to `_HASHES_KEPT`, and within a few percent beyond."""
        hashes = self.smallest_hashes
        return len(hashes) if len(hashes) < _HASHES_KEPT else (len(hashes) - 1) * 2**32 / hashes[-1]


def profile_block(
    context: tuple[Decimal, str | None], block: Block, stats: ReadStats
) -> dict[str, ColumnProfile]:
    """Profiles each column of a block, for `RawDataset.map`. `context` is --decimal and --list_separator."""
    return {
        name: _profile_column(one_array(block.table, name), *context) for name in block.table.column_names
    }


def _profile_column(column: pa.Array, decimal: Decimal, list_separator: str | None) -> ColumnProfile:
    column = column.filter(pc.invert(column.is_null(nan_is_null=True)))
    if pa.types.is_nested(column.type):
        items = column.type.value_type if is_list(column.type) else column.type
        has_categories = not pa.types.is_floating(items) and not pa.types.is_nested(items)
        return ColumnProfile(len(column), {"list" if has_categories else "nested": len(column)})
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
    }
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
    )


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
        has_known_ends = has_known_ends & flags(
            pc.is_in(pc.replace_substring_regex(distinct, rest, ""), distinct)
        )
    return are_lists | has_known_ends
