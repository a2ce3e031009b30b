"""Cuts sources into partitions that any worker can read. Small files share a partition."""

import itertools
import re
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import stamped_fingerprint
from ctrforge.data.decode import Origin
from ctrforge.data.parquet import open_parquet
from ctrforge.errors import DataError
from preprocess.readers import lines
from preprocess.readers.arrow_types import as_array, plain_table
from preprocess.readers.block import Block, JoinedOrigin, ReadOptions, ReadStats, matches, root_of
from preprocess.readers.fields import Fields
from preprocess.readers.formats import is_parquet, other_format_error
from preprocess.readers.json_lines import JsonRows, is_json_lines
from preprocess.readers.layout import LayoutFinder
from preprocess.readers.records import line_offsets, one_row_a_line
from preprocess.readers.small_parquet import with_small_tables
from preprocess.readers.sources import Source
from preprocess.readers.text import TextRows
from preprocess.readers.values import TEXT

_BLOCK_ROWS = 32_768
_BLOCK_BYTES = 8 << 20
# The NUL character keeps the name of a whole record apart from every wanted column.
_ROOT_PREFIX = "\0"


@dataclass(frozen=True)
class TableRows:
    """Rows that are already an Arrow table, from Parquet or from memory."""

    table: pa.Table
    origin: Origin

    def read(self, options: ReadOptions, stats: ReadStats) -> Block:
        return Block(plain_table(self.table), self.origin)


@dataclass(frozen=True)
class Partition:
    """Consecutive rows of one source, or of several small ones, that a worker can parse on its own."""

    rows: TableRows | TextRows | JsonRows
    # For each column that comes from the names of folders, or that is absent, its value in each source.
    folder_values: Mapping[str, Sequence[str | None]]
    # For each column that is a part of a record or vector: the file's column, and the path within it.
    paths: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def read(self, options: ReadOptions, stats: ReadStats) -> Block:
        """Parses the rows into a block that has `options.columns`."""
        if not self.folder_values and not self.paths:
            return self.rows.read(options, stats)
        block = self.rows.read(_stored_columns(options, self.folder_values, self.paths), stats)
        numbers = block.source_numbers()
        fields = Fields(block.table, block.origin.source)

        def column(name: str) -> pa.Array | pa.ChunkedArray:
            if name in self.paths:
                root, path = self.paths[name]
                return fields.part(_ROOT_PREFIX + root, path, name)
            if name in self.folder_values:
                return pa.array(self.folder_values[name], TEXT).take(numbers)
            return block.table[name]

        return Block(pa.table({name: column(name) for name in options.columns}), block.origin)


def _stored_columns(
    options: ReadOptions, constants: Collection[str], paths: Mapping[str, tuple[str, str]]
) -> ReadOptions:
    """The options for the columns that a file itself stores, with each record or vector read once."""
    roots = {_ROOT_PREFIX + root: root for root, _ in paths.values()}
    return options.without([*constants, *paths]).with_copies(roots)


class _Located(NamedTuple):
    """Where a source has the wanted columns."""

    # These two are as in `Partition`.
    values: dict[str, list[str | None]]
    paths: dict[str, tuple[str, str]]
    # The columns to read from the source itself, and their positions there.
    names: Sequence[str]
    positions: list[int]


def partitions(sources: Sequence[Source], options: ReadOptions) -> Iterator[Partition]:
    """Yields the partitions of all sources, in order."""
    cutter = _Cutter(options)
    loaded = with_small_tables(sources, len(options.columns))
    return _with_small_ones_joined(part for source, table in loaded for part in cutter.cut(source, table))


def text_chunks(source: Source) -> Generator[tuple[int, bytes], None, None]:
    """Yields a text file's chunks and their line numbers, from the first line that is not blank."""
    chunks = lines.read_lines(source)
    for line, chunk in chunks:
        if not chunk.isspace():
            if re.match(rb"\s*\[\s*\{", chunk):
                raise other_format_error(
                    source.name, "one JSON list", "Save it as JSON Lines, with one object a line."
                )
            blank = len(chunk) - len(chunk.lstrip(b"\n"))
            yield line + blank, chunk[blank:]
            yield from chunks


def table_names(found: Sequence[Any], options: ReadOptions) -> list[str]:
    """A table's column names as strings. Columns that are only numbered 0, 1, ... get `options.names`."""
    labels = [str(label) for label in found]
    fitting = (names for names in options.possible_names if labels == [str(n) for n in range(len(names))])
    return next(fitting, labels)


class _Cutter:
    """Cuts one source after another. What it finds out about one file's columns, it reuses for the next."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._layouts = LayoutFinder(options)
        self._found: dict[Any, tuple[dict[str, str], _Located]] = {}

    def cut(self, source: Source, table: pa.Table | None) -> Iterator[Partition]:
        """Cuts a source. `table` holds its rows if it is a file that has already been read."""
        if table is not None:
            return self._cut_table(source, table)
        if not source.is_file:
            return self._cut_table(source, source.content)
        return self._cut_parquet(source) if is_parquet(source.content) else self._cut_text(source)

    def _folder_keys(self, source: Source, found: Sequence[str]) -> dict[str, str]:
        """For each wanted column that a file lacks and a folder's name gives, the key in that name."""
        keys = [key for key in source.folder_values if not matches(found, key)]
        wanted = {name: self._options.copies.get(name, name) for name in self._options.columns}
        return {name: keys[hits[0]] for name, column in wanted.items() if (hits := matches(keys, column))}

    def _locate(self, source: Source, found: Sequence[str]) -> _Located:
        """Finds the wanted columns in a source that has the columns `found`."""
        case = (tuple(found), tuple(source.folder_values))
        if case not in self._found:
            options = self._options
            keys = self._folder_keys(source, found)
            wanted = {name: options.copies.get(name, name) for name in options.columns if name not in keys}
            others = {name: column for name, column in wanted.items() if not matches(found, column)}
            paths = {name: path for name, column in others.items() if (path := root_of(column, found))}
            absent = [name for name in others if name in options.may_lack and name not in paths]
            stored = _stored_columns(options, [*keys, *absent], paths)
            positions = stored.positions(found, source.name)
            self._found[case] = (
                keys,
                _Located({name: [None] for name in absent}, paths, stored.columns, positions),
            )
        keys, located = self._found[case]
        values = {name: [source.folder_values[key]] for name, key in keys.items()}
        return located._replace(values={**located.values, **values})

    def _cut_text(self, source: Source) -> Iterator[Partition]:
        chunks = text_chunks(source)
        line, chunk = next(chunks, (0, b""))
        if not chunk:
            return
        if is_json_lines(chunk):
            first_row = JsonRows(chunk[: chunk.index(b"\n") + 1], Origin(source.name))
            keys = self._folder_keys(source, first_row.keys()) if source.folder_values else {}
            values = {name: [source.folder_values[key]] for name, key in keys.items()}
            for first, text in itertools.chain([(line, chunk)], chunks):
                yield Partition(JsonRows(text, Origin(source.name, first, "line")), values)
            return
        layout = self._layouts.find(source, line, chunk)
        values, paths, _, positions = self._locate(source, layout.names)
        below_header = line + layout.lines_to_skip, chunk.split(b"\n", layout.lines_to_skip)[-1]
        for first, text in one_row_a_line(
            itertools.chain([below_header], chunks), layout.separator, len(layout.names)
        ):
            origin = Origin(source.name, first, "line", line_offsets(text))
            yield Partition(TextRows(text, origin, layout, positions), values, paths)

    def _cut_parquet(self, source: Source) -> Iterator[Partition]:
        with open_parquet(source.content, buffer_size=1 << 16) as file:
            metadata = file.metadata
            if not metadata.num_rows:
                return
            schema = file.schema_arrow
            _check_is_raw(schema, source.name)
            found = schema.names
            values, paths, names, positions = self._locate(source, table_names(found, self._options))
            chosen = [found[position] for position in positions]
            size = sum(metadata.row_group(number).total_byte_size for number in range(file.num_row_groups))
            batch_rows = min(max(_BLOCK_BYTES * metadata.num_rows // max(size, 1), 1), _BLOCK_ROWS)
            first = 1
            for rows in file.iter_batches(batch_rows, columns=list(dict.fromkeys(chosen)), use_threads=False):
                table = pa.Table.from_batches([rows]).select(chosen).rename_columns(list(names))
                yield Partition(TableRows(table, Origin(source.name, first)), values, paths)
                first += len(rows)

    def _cut_table(self, source: Source, frame: Any) -> Iterator[Partition]:
        if not len(frame):
            return
        is_arrow = isinstance(frame, pa.Table)
        if is_arrow:
            _check_is_raw(frame.schema, source.name)
        found = table_names(frame.schema.names if is_arrow else frame.columns, self._options)
        values, paths, names, positions = self._locate(source, found)
        for start in range(0, len(frame), _BLOCK_ROWS):
            if is_arrow:
                rows = frame.slice(start, _BLOCK_ROWS) if len(frame) > _BLOCK_ROWS else frame
                table = rows.select(positions).rename_columns(list(names))
            else:
                arrays = [as_array(frame.iloc[start : start + _BLOCK_ROWS, column]) for column in positions]
                table = pa.table(arrays, names=list(names))
            yield Partition(TableRows(table, Origin(source.name, start + 1)), values, paths)


def _check_is_raw(fields: pa.Schema, source: str) -> None:
    """Refuses a table that preprocessing itself wrote."""
    if stamped_fingerprint(fields):
        raise DataError(
            f"{source} is already preprocessed.",
            "Give the raw rows, or the dataset's folder to use it as it is.",
        )


def _with_small_ones_joined(parts: Iterable[Partition]) -> Iterator[Partition]:
    """Joins neighbours of the same form, because every block has a fixed cost in every operator."""
    group: list[Partition] = []
    share = 0.0
    for part in parts:
        own_share = _share_of_a_partition(part)
        if group and (share + own_share > 1 or not _can_join(group[-1], part)):
            yield _join(group)
            group = []
            share = 0.0
        group.append(part)
        share += own_share
        if share >= 1:  # don't hold a full partition back while the next is read
            yield _join(group)
            group = []
            share = 0.0
    if group:
        yield _join(group)


def _share_of_a_partition(part: Partition) -> float:
    """How much of a joined partition's largest size these rows take."""
    rows = part.rows
    if isinstance(rows, TableRows):
        return max(len(rows.table) / _BLOCK_ROWS, rows.table.get_total_buffer_size() / _BLOCK_BYTES)
    return 4 * len(rows.chunk) / lines.CHUNK_BYTES


def _can_join(first: Partition, second: Partition) -> bool:
    one, other = first.rows, second.rows
    if type(one) is not type(other) or first.folder_values.keys() != second.folder_values.keys():
        return False
    if first.paths != second.paths:
        return False
    if isinstance(one, TableRows) and isinstance(other, TableRows):
        return one.table.schema.equals(other.table.schema)
    if isinstance(one, TextRows) and isinstance(other, TextRows):
        return (one.layout, one.positions) == (other.layout, other.positions)
    return True


def _join(group: Sequence[Partition]) -> Partition:
    if len(group) == 1:
        return group[0]
    parts: list[Any] = [part.rows for part in group]
    is_table = isinstance(parts[0], TableRows)
    counts = [len(rows.table) if is_table else rows.chunk.count(b"\n") for rows in parts]
    origin = JoinedOrigin.of([rows.origin for rows in parts], np.cumsum([0, *counts[:-1]]))
    if is_table:
        joined = TableRows(pa.concat_tables([rows.table for rows in parts]), origin)
    else:
        joined = replace(parts[0], chunk=b"".join(rows.chunk for rows in parts), origin=origin)
    names = group[0].folder_values
    values = {name: [part.folder_values[name][0] for part in group] for name in names}
    return Partition(joined, values, group[0].paths)
