"""A side table: a table of users, items or the like, whose columns reach the log's rows through a key."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from preprocess.readers.block import root_of
from preprocess.readers.fields import Fields
from preprocess.readers.values import as_key
from preprocess.vocabulary.string_index import StringIndex


@dataclass(frozen=True, eq=False)
class SideTable:
    """A table in memory with one row for each key."""

    # What messages call the table.
    name: str
    # The log's columns that make up the key.
    on: tuple[str, ...]
    # Finds the row of each key, as `as_key` writes it.
    index: StringIndex
    # The other columns, with their values as they were read.
    table: pa.Table

    def provides(self, column: str) -> bool:
        """Whether the table has this column, or the record or vector that it is a part of."""
        names = self.table.column_names
        return column in names or (root_of(column, names) is not None and column not in self.on)

    def select(self, columns: Iterable[str]) -> "SideTable":
        """The table with only these columns. Each part of a record or vector becomes a column."""
        columns = list(columns)
        if columns == self.table.column_names:
            return self
        fields = Fields(self.table, self.name)
        return replace(self, table=pa.table({name: fields.column(name) for name in columns}))

    def rows_of(self, keys: Sequence[pa.Array]) -> pa.Array:
        """The table's row for each key, or null where it has none. `keys` are the log's key columns."""
        rows = self.index.find(as_key(keys))
        return pa.array(rows, mask=rows < 0)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the keys and values, which goes into the workflow's fingerprint."""
        digest = hashlib.sha256()
        for column in (self.index.values, *self.table.columns):
            for start in range(0, len(column), 1 << 16):
                digest.update(repr(column[start : start + (1 << 16)].to_pylist()).encode())
        return digest.hexdigest()


class JoinedColumns:
    """The columns of some rows of the log, and those that side tables add to them by a left join."""

    def __init__(self, rows: pa.Table, tables: Sequence[SideTable]) -> None:
        self._rows = rows
        self._tables = tables
        self._found: dict[SideTable, pa.Array] = {}

    def __getitem__(self, name: str) -> pa.Array:
        for side in self._tables:
            if name in side.table.column_names:
                return one_array(side.table, name).take(self._rows_in(side))
        return one_array(self._rows, name)

    def _rows_in(self, side: SideTable) -> pa.Array:
        if side not in self._found:
            self._found[side] = side.rows_of([self[name] for name in side.on])
        return self._found[side]

    def matches(self, side: SideTable) -> int:
        """The number of rows whose key the side table has."""
        return int(np.count_nonzero(self._rows_in(side).is_valid()))
