"""Blocks of raw rows, the options and statistics of reading them, and the lookup of columns by name."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError, listing

MAX_COLUMNS = 10_000
# The key in `ReadStats.counters` under which rows without any value are counted.
EMPTY_ROWS = ("", "empty row")
_EXAMPLES_KEPT = 5


@dataclass
class ReadStats:
    """Counts gathered while reading raw rows: rows per source, observations per column, and skipped rows.

    The counts add up over blocks, so no conclusion depends on where the blocks were cut.
    """

    # The number of rows read from each source.
    rows: Counter[str] = field(default_factory=Counter)
    # Counts of what was observed, by column and kind of observation, such as ("day", "date").
    counters: Counter[tuple[str, str]] = field(default_factory=Counter)
    skipped: int = 0
    # The messages of the first few skipped rows.
    examples: list[str] = field(default_factory=list)

    def add(self, other: "ReadStats") -> None:
        """Adds the counts of `other` to these."""
        self.rows.update(other.rows)
        self.counters.update(other.counters)
        self.skipped += other.skipped
        self.examples = [*self.examples, *other.examples][:_EXAMPLES_KEPT]

    def skip(self, error: DataError, count: int = 1) -> None:
        """Counts skipped rows, and keeps the error's message as an example."""
        self.add(ReadStats(skipped=count, examples=[str(error)]))


@dataclass(frozen=True)
class ReadOptions:
    """Which columns to read from raw files, and how to parse the files."""

    # The columns to read.
    columns: Sequence[str]
    # Columns among `columns` in which words such as `NA` stay text, and don't mean a missing value.
    untouched: Sequence[str] = ()
    # The column names of a file that has no header.
    names: Sequence[str] = ()
    separator: str | None = None
    skips_bad_rows: bool = False
    # Columns that are only used as numbers, which the parser may convert at once.
    numeric: Collection[str] = ()
    # For each of `columns` that is a second copy of a file's column, the name of that column in the file.
    copies: Mapping[str, str] = field(default_factory=dict)
    # Whether no label is read. A row may then have no value at all, and a file only one column.
    is_unlabelled: bool = False
    # Columns among `names` that a file may lack, either all or none.
    optional: Sequence[str] = ()
    # Whether `names` were given for these very files, so that they may rename the columns of a header.
    renames: bool = False
    # Whether `columns` are only the labels, because the features are yet to be found.
    has_only_labels: bool = False
    # Columns that a file may lack. All their values are then missing.
    may_lack: Collection[str] = ()

    def with_copies(self, copies: Mapping[str, str]) -> "ReadOptions":
        """The same options, but also for reading each file column in `copies` under its key there."""
        return replace(self, columns=[*self.columns, *copies], copies={**self.copies, **copies})

    def without(self, columns: Collection[str]) -> "ReadOptions":
        """The same options, but for reading all columns except these."""
        if not columns:
            return self
        return replace(self, columns=[name for name in self.columns if name not in columns])

    @property
    def file_columns(self) -> list[str]:
        """The columns that a file must have, each once."""
        return list(dict.fromkeys(self.copies.get(name, name) for name in self.columns))

    @property
    def allows_one_column(self) -> bool:
        """Whether a file with a single column is enough."""
        return self.is_unlabelled and len(self.file_columns) == 1

    @property
    def possible_names(self) -> list[list[str]]:
        """The column lists that a file without a header may have: all `names`, then those not optional."""
        fewer = [name for name in self.names if name not in self.optional]
        if 1 < len(fewer) < len(self.names):
            return [list(self.names), fewer]
        return [list(self.names)]

    def positions(self, found: Sequence[str], source: str) -> list[int]:
        """The position of each of `columns` in `found`, the column names of a file."""
        by_name = dict(zip(self.file_columns, find_columns(found, self.file_columns, source), strict=True))
        return [by_name[self.copies.get(name, name)] for name in self.columns]


@dataclass(frozen=True)
class JoinedOrigin(Origin):
    """The origin of a block that holds the rows of several small files, one file after another."""

    parts: Sequence[Origin] = ()
    # The position of each part's first row.
    starts: np.ndarray = field(default_factory=lambda: np.zeros(1, int))

    @classmethod
    def of(cls, parts: Sequence[Origin], starts: np.ndarray) -> "JoinedOrigin":
        return cls(listing(dict.fromkeys(part.source for part in parts), limit=3), parts=parts, starts=starts)

    def place(self, row: int) -> str:
        position = int(row if self.kept is None else self.kept[row])
        number = int(np.searchsorted(self.starts, position, "right")) - 1
        return self.parts[number].place(position - self.starts[number])


@dataclass(frozen=True)
class Block:
    """A table of consecutive raw rows, with their origin for use in error messages."""

    table: pa.Table
    origin: Origin

    def only(self, mask: np.ndarray) -> "Block":
        """The block with only the rows where `mask` is true. The rows keep their line numbers."""
        if mask.all():
            return self
        kept = np.flatnonzero(mask) if self.origin.kept is None else self.origin.kept[mask]
        return Block(self.table.filter(mask), replace(self.origin, kept=kept))

    def source_numbers(self) -> np.ndarray:
        """For each row, which of the block's files it came from, counted from 0."""
        origin = self.origin
        if not isinstance(origin, JoinedOrigin):
            return np.zeros(len(self.table), int)
        positions = np.arange(len(self.table)) if origin.kept is None else origin.kept
        return np.searchsorted(origin.starts, positions, "right") - 1

    def rows_by_source(self, mask: np.ndarray | None = None) -> Counter[str]:
        """How many rows came from each source. With `mask`, only the rows where it is true count."""
        if not isinstance(self.origin, JoinedOrigin):
            return Counter({self.origin.source: len(self.table) if mask is None else int(mask.sum())})
        counts: Counter[str] = Counter()
        for part, count in zip(self.origin.parts, np.bincount(self.source_numbers(), mask), strict=False):
            counts[part.source] += int(count)
        return counts


def matches(found: Sequence[str], column: str) -> list[int]:
    """The positions of `column` in `found`: exact matches, or else those that ignore case and padding."""
    exact = [position for position, name in enumerate(found) if name == column]
    folded = column.strip().casefold()
    return exact or [position for position, name in enumerate(found) if name.strip().casefold() == folded]


def root_of(name: str, columns: Sequence[str]) -> tuple[str, str] | None:
    """Divides a name into the one of `columns` that it is a part of, and the path within that column."""
    for cut in reversed(list(re.finditer(r"\.|\[\d+\]", name))):
        if cut.start() and (found := matches(columns, name[: cut.start()])):
            return columns[found[0]], name[cut.start() :]
    return None


def rejoin_names(pieces: Sequence[str], found: Sequence[str]) -> list[str]:
    """Puts together the neighbours in a flag's list that are one name in `found`, such as `Revenue, USD`."""
    divided = {
        tuple(piece.strip().casefold() for piece in name.split(",") if piece.strip()): name.strip()
        for name in found
        if "," in name
    }
    names: list[str] = []
    start = 0
    while start < len(pieces):
        length = 1
        name = pieces[start]
        for key in sorted(filter(None, divided), key=len):
            run = pieces[start : start + len(key)]
            if tuple(piece.casefold() for piece in run) == key and not all(matches(found, p) for p in run):
                length = len(key)
                name = divided[key]
        names.append(name)
        start += length
    return names


def check_width(count: int, source: str) -> None:
    """Refuses a source that has more than `MAX_COLUMNS` columns."""
    if count > MAX_COLUMNS:
        raise DataError(f"{source} has {count:,} columns, and {MAX_COLUMNS:,} is the most. Is this a table?")


def find_columns(found: Sequence[str], columns: Sequence[str], source: str) -> list[int]:
    """The position of each of `columns` in `found`. Raises DataError if one is absent or ambiguous."""
    check_width(len(found), source)
    positions = []
    for column in columns:
        matching = matches(found, column)
        if len(matching) != 1 or matching[0] in positions:
            count = "more than one" if len(matching) > 1 else "no"
            raise DataError(
                f"{source} has {count} column {column!r}; its columns are {listing(found)}.",
                "Rename the columns, or use a workflow that fits the file.",
            )
        positions += matching
    return positions


def spelled(name: str, header: Sequence[str], source: str) -> str:
    """A column from a flag as the header spells it. It may be a field of a record, such as `device.os`."""
    if not matches(header, name) and (root := root_of(name, header)):
        return "".join(root)
    return header[find_columns(header, [name], source)[0]]
