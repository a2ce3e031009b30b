"""Reads side tables, for `JoinExternal` and --join."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.errors import DataError, SettingsError, listing
from ctrforge.io.bigquery import reading_once
from preprocess.readers.block import ReadOptions, ReadStats, find_columns, matches, spelled
from preprocess.readers.headers import column_names, folder_columns, parts_of_table
from preprocess.readers.partitions import partitions
from preprocess.readers.sources import as_sources, empty_error, names_of
from preprocess.readers.values import KEY_SEPARATOR, BadValueError, as_key, flags
from preprocess.vocabulary.string_index import StringIndex
from preprocess.workflow.columns import Columns, Feature, Step
from preprocess.workflow.side_table import SideTable


@dataclass(frozen=True, eq=False)
class JoinExternal(Step):
    """Adds the columns of a side table to each row, by a left join.

    `joined = "user" >> JoinExternal("users.csv", on="user")` gives the key and the table's columns, from
    which `joined["age"] >> Normalize()` selects. The columns that features use are stored with the workflow,
    so scoring needs only the key. A key that the table lacks gives missing values. Only the constructor and
    `>>` are public.

    Args:
        df_ext: The side table, as a path, a DataFrame or an Arrow table. It must fit in memory, and have
            one row for each key.
        on: The log's key column, or a list of columns.
        on_ext: The side table's key columns, if they have other names than the log's.
        columns_ext: The side table's columns to add. By default, all are added.
    """

    df_ext: Any
    on: tuple[str, ...]
    on_ext: tuple[str, ...] | None = None
    columns_ext: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("on", "on_ext", "columns_ext"):
            if isinstance(names := getattr(self, name), str):  # one name, even if it holds a space
                object.__setattr__(self, name, [names])
        super().__post_init__()
        if not self.on or len(self.on_ext or self.on) != len(self.on):
            raise self._argument_error("`on` must name the key's columns, and `on_ext` as many.")

    def applied_to(self, columns: Columns) -> Columns:
        side = self.read()
        return columns + Columns(tuple(map(Feature.of, side.table.column_names)), (side,))

    @reading_once()
    def read(self, encoding: str | None = None) -> SideTable:
        """Reads the side table, and checks that each key has one row."""
        key_names = self.on_ext or self.on
        options = ReadOptions(list(key_names), has_only_labels=True)
        sources = parts_of_table(as_sources(self.df_ext, "side", encoding), options)
        name = names_of(sources)
        header = [column.strip() for column in column_names(sources, options)]
        header += [key for key in folder_columns(sources) if not matches(header, key)]
        keys = [header[position] for position in find_columns(header, key_names, name)]
        chosen = [header[position] for position in find_columns(header, self.columns_ext or (), name)]
        others = [column for column in chosen or header if column and column not in keys]
        if not others:
            raise DataError(f"{name} has no column beside its key.", "Join a table that has more columns.")
        options = ReadOptions([*keys, *others])
        blocks = [part.read(options, ReadStats()).table for part in partitions(sources, options)]
        if not sum(map(len, blocks)):
            raise empty_error(sources)
        try:
            table = pa.concat_tables(blocks, promote_options="permissive").combine_chunks()
        except pa.ArrowException:
            raise DataError(f"the files of {name} differ in their types.", "Save them alike.") from None
        return _indexed(name, self.on, table, keys, others)


def _indexed(
    name: str, on: tuple[str, ...], table: pa.Table, keys: Sequence[str], others: Sequence[str]
) -> SideTable:
    """Builds a side table. Rows without a key and exact repeats of a row are left out."""
    try:
        text = as_key([one_array(table, key) for key in keys])
    except BadValueError as error:
        raise DataError(f"{name}, column {listing(keys)}: {error.problem}") from None
    table = table.select(others).filter(flags(text.is_valid()))
    index = StringIndex()
    codes = index.add(text.drop_null())
    first_rows = np.unique(codes, return_index=True)[1]
    for row in np.flatnonzero(first_rows[codes] != np.arange(len(codes))):
        if repr(table.slice(row, 1).to_pylist()) != repr(table.slice(first_rows[codes[row]], 1).to_pylist()):
            key = index.values[codes[row]].as_py().replace(KEY_SEPARATOR, ", ")
            raise DataError(
                f"{name} has different rows for the key {key!r:.80}.",
                "Keep one row for each key, or join on more columns.",
            )
    return SideTable(name, on, index, table.take(first_rows))


def split_join_flag(text: str, flag: str = "--join") -> tuple[str, str]:
    """Divides a value of --join, or of another flag of that form, into its path and its key."""
    path, _, key = text.rpartition(":")
    if not path or not key.strip() or key.startswith("//"):
        raise SettingsError(f"{flag} must be FILE:KEY, such as users.csv:user_id, not {text!r}.")
    return path, key


def read_join_flags(
    given: Sequence[str], log_columns: Sequence[str], encoding: str | None, stored: Sequence[SideTable] = ()
) -> tuple[SideTable, ...]:
    """Reads the tables that --join names. A key may be a column of the log, or of an earlier table.

    A column whose name is taken gets the key as a prefix, as in `user_id_city`. `stored` has the tables of
    a fitted workflow. Those that precede the one with the same key count as earlier tables.
    """
    taken = [name.strip() for name in log_columns]
    tables = []
    for text in given:
        path, key = split_join_flag(text)
        pairs = [[name.strip() for name in part.split("=", 1)] for part in key.split(",")]
        known = list(dict.fromkeys([*taken, *(name for old in stored for name in old.on)]))
        on = [spelled(pair[0], known, "the log") for pair in pairs]
        earlier = [name for old in _tables_before(tuple(on), stored) for name in old.table.column_names]
        side = JoinExternal(path, tuple(on), tuple(pair[-1] for pair in pairs)).read(encoding)
        names = []
        for name in side.table.column_names:
            while matches([*taken, *earlier], name):
                name = "_".join([*on, name])
            names.append(name)
            taken.append(name)
        tables.append(replace(side, table=side.table.rename_columns(names)))
    return tuple(tables)


def _tables_before(key: tuple[str, ...], tables: Sequence[SideTable]) -> Sequence[SideTable]:
    """The tables that are joined before the first one that has this key."""
    keys = [side.on for side in tables]
    return tables[: keys.index(key)] if key in keys else tables
