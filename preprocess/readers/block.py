"""A stretch of raw rows, what was noticed in it, and the matching of a workflow's columns to a file's."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError, listing

MAX_COLUMNS = 10_000
# A sign of no one column.
EMPTY_ROWS = ("", "empty row")
_EXAMPLES_KEPT = 5


@dataclass
class ReadStats:
    """Adds up over blocks, so that nothing concluded from it depends on where they were cut."""

    # By source.
    rows: Counter[str] = field(default_factory=Counter)
    # By column, or source, and the kind of sign.
    counters: Counter[tuple[str, str]] = field(default_factory=Counter)
    skipped: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, other: "ReadStats") -> None:
        self.rows.update(other.rows)
        self.counters.update(other.counters)
        self.skipped += other.skipped
        self.examples = [*self.examples, *other.examples][:_EXAMPLES_KEPT]

    def skip(self, fault: DataError, count: int = 1) -> None:
        self.add(
            ReadStats(skipped=count, examples=[re.sub(r",? or pass --on_bad_rows skip", "", str(fault))])
        )


@dataclass(frozen=True)
class ReadOptions:
    """What to read from raw files, and how."""

    # Those that are wanted. `untouched` ones, which are among them, keep their words for a missing value.
    columns: Sequence[str]
    untouched: Sequence[str] = ()
    # Of a file without a header.
    names: Sequence[str] = ()
    separator: str | None = None
    skips_bad_rows: bool = False
    # Those that will only be read as numbers.
    numeric: Collection[str] = ()
    # What the file calls those that are a second reading of another column.
    copies: Mapping[str, str] = field(default_factory=dict)
    # Without a label, a row may have no value at all, and a file only one column.
    is_unlabelled: bool = False
    # Those of `names` that a file may lack, all together.
    optional: Sequence[str] = ()

    @property
    def sought(self) -> list[str]:
        """The file's columns that are read."""
        return [name for name in self.columns if name not in self.copies]

    @property
    def possible_names(self) -> list[list[str]]:
        """Of a file without a header, the likelier first."""
        fewer = [name for name in self.names if name not in self.optional]
        return [list(self.names), *([fewer] if 1 < len(fewer) < len(self.names) else [])]

    def positions(self, found: Sequence[str], source: str) -> list[int]:
        """Where each of `columns` is among a file's."""
        places = dict(zip(self.sought, find_columns(found, self.sought, source), strict=True))
        return [places[self.copies.get(name, name)] for name in self.columns]


@dataclass(frozen=True)
class Block:
    table: pa.Table
    origin: Origin

    def only(self, mask: np.ndarray) -> "Block":
        if mask.all():
            return self
        kept = np.flatnonzero(mask) if self.origin.kept is None else self.origin.kept[mask]
        return Block(self.table.filter(mask), replace(self.origin, kept=kept))


def matches(found: Sequence[str], column: str) -> list[int]:
    """Where the column is. Case and surrounding spaces count only if that is what tells names apart."""
    exact = [position for position, name in enumerate(found) if name == column]
    return exact or [
        p for p, name in enumerate(found) if name.strip().casefold() == column.strip().casefold()
    ]


def check_width(count: int, source: str) -> None:
    if count > MAX_COLUMNS:
        raise DataError(f"{source} has {count:,} columns, and {MAX_COLUMNS:,} is the most. Is this a table?")


def find_columns(found: Sequence[str], columns: Sequence[str], source: str) -> list[int]:
    check_width(len(found), source)
    positions = []
    for column in columns:
        places = matches(found, column)
        if len(places) != 1 or places[0] in positions:
            count = "more than one" if len(places) > 1 else "no"
            raise DataError(
                f"{source} has {count} column {column!r}; its columns are {listing(found)}.",
                "Rename them, or use a workflow that fits.",
            )
        positions += places
    return positions
