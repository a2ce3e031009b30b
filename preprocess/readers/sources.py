"""Finds raw files and in-memory tables, and cuts them into partitions that any worker can read."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from ctrforge.data.dataset import stamped_fingerprint
from ctrforge.data.decode import Origin
from ctrforge.data.parquet import open_parquet
from ctrforge.errors import DataError, SettingsError, as_typed
from ctrforge.io import mirror
from ctrforge.io.paths import local_path
from ctrforge.log import log
from preprocess.readers.block import Block, ReadOptions, ReadStats
from preprocess.readers.json_lines import JsonPartition, is_json_lines
from preprocess.readers.layout import find_layout
from preprocess.readers.lines import read_lines
from preprocess.readers.text import TextPartition

_BLOCK_ROWS = 32_768
_BLOCK_BYTES = 8 << 20
_TABLE_SUFFIXES = {".csv", ".gz", ".json", ".jsonl", ".ndjson", ".tsv", ".txt"}


@dataclass(frozen=True)
class Source:
    """One raw file or in-memory table, with the name that messages give it."""

    name: str
    # A file's path, an Arrow table or a DataFrame.
    content: Any


@dataclass(frozen=True)
class TablePartition:
    """A partition whose rows are already an Arrow table, from Parquet or from memory."""

    table: pa.Table
    origin: Origin

    def read(self, options: ReadOptions, stats: ReadStats) -> Block:
        return Block(self.table, self.origin)


Partition = TablePartition | TextPartition | JsonPartition


def as_sources(given: Any, role: str) -> list[Source]:
    """Turns a path, a DataFrame, an Arrow table or a list of these into sources.

    `role` names the input in messages, such as `train`.
    """
    sources = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str | os.PathLike):
            sources += [Source(as_typed(file), file) for file in find_files(os.fspath(item))]
        elif isinstance(item, pa.Table) or _is_pandas(item):
            sources.append(Source(f"the {role} table", item))
        elif hasattr(item, "__arrow_c_stream__"):  # Polars and others
            sources.append(Source(f"the {role} table", pa.table(item)))
        else:
            raise SettingsError(f"{role} must be paths or DataFrames, not {type(item).__name__}.")
    if not sources:
        raise SettingsError(f"{role} is an empty list. Give at least one file.")
    return sources


def _is_pandas(item: Any) -> bool:
    return hasattr(item, "iloc") and hasattr(item, "columns")


def find_files(location: str) -> list[Path]:
    """Lists the files that a path, folder or glob pattern stands for, with day_2 before day_10."""
    path = local_path(location)
    found = [path]
    if not os.path.exists(path) and glob.has_magic(location):
        mirror.sync_listing(next(folder for folder in path.parents if not glob.has_magic(str(folder))))
        found = list(map(Path, glob.glob(str(path), recursive=True)))
        if not found:
            raise DataError(f"no file matches {location}. Check the pattern.")
    files = {file for path in found for file in _table_files(path)}
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _table_files(path: Path) -> list[Path]:
    """The file at `path`, or the Parquet files below that folder, or else the text files below it."""
    if os.path.isdir(path):
        inside = [file for file in path.rglob("*") if file.is_file()]
        visible = [
            file for file in inside if not any(part[0] in "._" for part in file.relative_to(path).parts)
        ]
        for suffixes in ({".parquet"}, _TABLE_SUFFIXES | {""}):
            files = [
                file for file in visible if file.suffix.lower() in suffixes and file.stem.upper() != "README"
            ]
            if files:
                named = [part for part in files[0].relative_to(path).parts[:-1] if "=" in part]
                if named:
                    log.warning(f"{path}: a folder's name, such as {named[0]}, is not read as a column.")
                return files
        raise DataError(
            f"{path} is a folder without Parquet, CSV, TSV or JSON files. Name the files themselves."
        )
    if not os.path.exists(path):
        raise DataError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise DataError(f"{path} is not a regular file, and it must be read twice. Save it to a file first.")
    return [path]


def column_names(sources: Sequence[Source], options: ReadOptions) -> list[str]:
    """All column names of the first source. `options.columns` is used to tell a header from a title."""
    source = sources[0]
    if not isinstance(source.content, Path):
        frame = source.content
        return _resolve_names(frame.column_names if isinstance(frame, pa.Table) else frame.columns, options)
    if is_parquet(source.content):
        with open_parquet(source.content) as file:
            return _resolve_names(file.schema_arrow.names, options)
    for line, chunk in _chunks(source.content):
        if not is_json_lines(chunk):
            return list(find_layout(source.name, line, chunk, options).names)
        # An object may leave any key out.
        parts = (part for part in partitions(sources, options) if isinstance(part, JsonPartition))
        return list({key.casefold(): key for part in parts for key in part.keys()}.values())  # noqa: SIM118
    raise empty_error(source)


def empty_error(source: Source) -> DataError:
    """The error for a source without rows."""
    return DataError(f"{source.name} is empty. Leave it out, or restore its rows.")


def partitions(sources: Sequence[Source], options: ReadOptions) -> Iterator[Partition]:
    """Yields the partitions of all sources, in order."""
    for source in sources:
        if not isinstance(source.content, Path):
            yield from _table_partitions(source, options)
        elif is_parquet(source.content):
            yield from _parquet_partitions(source, options)
        else:
            yield from _text_partitions(source, options)


def is_parquet(path: Path) -> bool:
    """Whether a file is Parquet, by its first bytes or its suffix."""
    try:
        with open(mirror.fetch(path), "rb") as stream:
            return stream.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check its owner and mode.") from None


def _chunks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields a text file's chunks and their line numbers, from the first line that is not blank."""
    lines = read_lines(path)
    for line, chunk in lines:
        if chunk.strip():
            if re.match(rb"\s*\[\s*\{", chunk):
                raise DataError(f"{path} is one JSON list. Save it as JSON Lines, with one object a line.")
            blank = len(chunk) - len(chunk.lstrip(b"\n"))
            yield line + blank, chunk[blank:]
            yield from lines


def _text_partitions(source: Source, options: ReadOptions) -> Iterator[Partition]:
    layout = None
    is_json = False
    for line, chunk in _chunks(source.content):
        is_json = is_json or (layout is None and is_json_lines(chunk))
        if is_json:
            yield JsonPartition(chunk, Origin(source.name, line, "line"))
            continue
        if layout is None:
            layout = find_layout(source.name, line, chunk, options)
            positions = options.positions(layout.names, source.name)
            line += layout.lines_to_skip
            chunk = chunk.split(b"\n", layout.lines_to_skip)[-1]
        if chunk:
            yield TextPartition(chunk, Origin(source.name, line, "line"), layout, positions)


def _resolve_names(found: Sequence[Any], options: ReadOptions) -> list[str]:
    """A table's column names as strings. Columns that are only numbered 0, 1, ... get `options.names`."""
    labels = [str(label) for label in found]
    fitting = (names for names in options.possible_names if labels == [str(n) for n in range(len(names))])
    return next(fitting, labels)


def _check_is_raw(fields: pa.Schema, source: str) -> None:
    """Refuses a table that preprocessing itself wrote."""
    if stamped_fingerprint(fields):
        raise DataError(
            f"{source} is already preprocessed.",
            "Give the raw rows, or the dataset's folder to use it as it is.",
        )


def _parquet_partitions(source: Source, options: ReadOptions) -> Iterator[Partition]:
    with open_parquet(source.content, buffer_size=1 << 16) as file:
        _check_is_raw(file.schema_arrow, source.name)
        found = file.schema_arrow.names
        chosen = [
            found[position] for position in options.positions(_resolve_names(found, options), source.name)
        ]
        size = sum(file.metadata.row_group(number).total_byte_size for number in range(file.num_row_groups))
        batch_rows = min(max(_BLOCK_BYTES * file.metadata.num_rows // max(size, 1), 1), _BLOCK_ROWS)
        first = 1
        for rows in file.iter_batches(batch_rows, columns=list(dict.fromkeys(chosen)), use_threads=False):
            table = pa.table([rows[name] for name in chosen], names=list(options.columns))
            yield TablePartition(table, Origin(source.name, first))
            first += len(rows)


def _table_partitions(source: Source, options: ReadOptions) -> Iterator[Partition]:
    frame = source.content
    is_arrow = isinstance(frame, pa.Table)
    if is_arrow:
        _check_is_raw(frame.schema, source.name)
    positions = options.positions(column_names([source], options), source.name)
    for start in range(0, len(frame), _BLOCK_ROWS):
        if is_arrow:
            arrays = frame.slice(start, _BLOCK_ROWS).select(positions).columns
        else:
            arrays = [as_array(frame.iloc[start : start + _BLOCK_ROWS, position]) for position in positions]
        yield TablePartition(pa.table(arrays, names=list(options.columns)), Origin(source.name, start + 1))


def as_array(values: Any) -> pa.Array:
    """Converts a pandas Series or any other sequence to an Arrow array. Mixed types become strings."""
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    values = values if hasattr(values, "__array__") else list(values)
    try:
        array = pa.array(values, from_pandas=True)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    except (pa.ArrowException, OverflowError):  # objects of mixed types
        absent = values.isna() if hasattr(values, "isna") else [v is None or v != v for v in values]
        words = [
            None if is_absent else _as_string(value) for value, is_absent in zip(values, absent, strict=True)
        ]
        return pa.array(words, pa.string())


def _as_string(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
