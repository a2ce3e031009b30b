"""What all of a column's training values look like. Profiles of blocks add up in any order."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import is_list, is_number, one_array
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import (
    TEXT,
    BadValueError,
    Decimal,
    as_text,
    flags,
    is_a_number,
    matching,
    with_points,
)
from preprocess.vocabulary.hashing import text_hashes
from preprocess.workflow.statistics import Moments

LIST_SEPARATORS = "|,; "
_HASHES_KEPT = 4096
# A number with a currency, a unit or other digits, such as $1.50, (3.25), 12 kg or 7%.
_AMOUNT = (
    r"^[-+(]*(\p{Sc} ?|[A-Z]{3} )?-?\p{Nd}[\p{Nd} ]*([.,\x{FF0E}]\p{Nd}+){0,2} ?(\p{Sc}|%|\pL{1,3})?\)?$"
)


@dataclass
class Profile:
    present: int = 0
    # Counts of values of each kind.
    kinds: dict[str, int] = field(default_factory=dict)
    moments: Moments = field(default_factory=Moments)
    low: float = np.inf
    high: float = -np.inf
    smallest_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def add(self, other: "Profile") -> None:
        self.present += other.present
        self.kinds = {
            kind: self.kinds.get(kind, 0) + other.kinds.get(kind, 0) for kind in {*self.kinds, *other.kinds}
        }
        self.moments.add(other.moments)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.smallest_hashes = np.union1d(self.smallest_hashes, other.smallest_hashes)[:_HASHES_KEPT]

    def share(self, kind: str) -> float:
        return self.kinds.get(kind, 0) / max(self.present, 1)

    @property
    def distinct(self) -> float:
        """Exact up to `_HASHES_KEPT`, and within a few percent beyond."""
        hashes = self.smallest_hashes
        return len(hashes) if len(hashes) < _HASHES_KEPT else (len(hashes) - 1) * 2**32 / hashes[-1]


def profile_block(decimal: Decimal, block: Block, stats: ReadStats) -> dict[str, Profile]:
    return {name: _profile(one_array(block.table, name), decimal) for name in block.table.column_names}


def _profile(column: pa.Array, decimal: Decimal) -> Profile:
    column = column.filter(pc.invert(column.is_null(nan_is_null=True)))
    if pa.types.is_nested(column.type):
        has_categories = is_list(column.type) and not pa.types.is_floating(column.type.value_type)
        return Profile(len(column), {"list" if has_categories else "nested": len(column)})
    try:
        text = as_text(column)
    except BadValueError:  # bytes, or floats beyond whole numbers
        if not is_number(column.type):
            return Profile(len(column), {"nested": len(column)})
        text = column.cast(TEXT)
    counted = pc.value_counts(text)
    words, counts = counted.field("values"), counted.field("counts").to_numpy()
    pointed = with_points(words, decimal)
    is_numeric = is_a_number(pointed)
    values = pc.utf8_ltrim(pointed.filter(pa.array(is_numeric)), "+").cast(pa.float64()).to_numpy()
    finite = np.isfinite(values)
    kinds = {
        "text": counts[~is_numeric],
        "fraction": counts[is_numeric][values != np.floor(values)],
        "amount": counts[matching(words, _AMOUNT) & ~is_numeric],
        "nested": counts[matching(words, r'^\[[ "]*-?\d*\.\d*[1-9].*\]$')],
        "leading zero": counts[matching(words, r"^0\d+$")],
        "list": counts[matching(words, r"^\[.*\]$")],
        **{separator: counts[flags(pc.match_substring(words, separator))] for separator in LIST_SEPARATORS},
    }
    numbers = np.repeat(values[finite], counts[is_numeric][finite])
    extremes = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
    hashes = np.unique(text_hashes(words))[:_HASHES_KEPT]
    return Profile(
        len(text),
        {kind: int(found.sum()) for kind, found in kinds.items()},
        Moments.of(numbers),
        *extremes,
        hashes,
    )
