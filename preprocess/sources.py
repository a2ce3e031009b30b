"""Raw files and in-memory tables, read as blocks of the columns that a workflow needs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from ctrforge.data.dataset import stamped_fingerprint
from ctrforge.data.decode import Origin
from ctrforge.data.parquet import open_parquet
from ctrforge.errors import DataError, SettingsError, as_typed
from ctrforge.prefetch import prefetched
from ctrforge.store import mirror
from ctrforge.store.paths import local_path
from preprocess.block import Block, find_columns
from preprocess.text import read_text_blocks

_BLOCK_ROWS = 65_536


@dataclass(frozen=True)
class Source:
    name: str
    # A file's path, an Arrow table or a DataFrame.
    content: Any


def as_sources(given: Any, role: str) -> list[Source]:
    """`given` is a path, a DataFrame, an Arrow table, or a list of them. `role` names it in messages."""
    sources = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str | os.PathLike):
            sources += [Source(as_typed(file), file) for file in _files(local_path(item))]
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


def _files(path: Path) -> list[Path]:
    if os.path.isdir(path):
        if files := sorted(file for file in path.glob("[!._]*.parquet")):
            return files
        raise DataError(f"{path} is a folder without .parquet files. Name the files themselves.")
    if not os.path.exists(path):
        raise DataError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise DataError(f"{path} is not a regular file, and it must be read twice. Save it to a file first.")
    return [path]


def read_blocks(sources: Sequence[Source], columns: Sequence[str], names: Sequence[str]) -> Iterator[Block]:
    """`names` are the columns of a file without a header."""
    return prefetched(block for source in sources for block in _nonempty_blocks(source, columns, names))


def _nonempty_blocks(source: Source, columns: Sequence[str], names: Sequence[str]) -> Iterator[Block]:
    if not isinstance(source.content, Path):
        blocks = _table_blocks(source, columns, names)
    elif _is_parquet(mirror.fetch(source.content)):
        blocks = _parquet_blocks(source.content, columns, names)
    else:
        blocks = read_text_blocks(source.content, columns, names)
    rows = 0
    for block in blocks:
        rows += len(block.table)
        if len(block.table):
            yield block
    if not rows:
        raise DataError(f"{source.name} is empty. Leave it out, or restore its rows.")


def _is_parquet(path: Path) -> bool:
    try:
        with open(path, "rb") as stream:
            return stream.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check its owner and mode.") from None


def _positions(found: Sequence[Any], columns: Sequence[str], names: Sequence[str], source: str) -> list[int]:
    """A frame that was read without a header has numbered columns, which `names` stand for."""
    labels = [str(label) for label in found]
    return find_columns(names if labels == [str(n) for n in range(len(names))] else labels, columns, source)


def _check_is_raw(fields: pa.Schema, source: str) -> None:
    if stamped_fingerprint(fields):
        raise DataError(
            f"{source} is already preprocessed. Give the raw rows or, to use it as it is, its folder."
        )


def _parquet_blocks(path: Path, columns: Sequence[str], names: Sequence[str]) -> Iterator[Block]:
    with open_parquet(path) as file:
        _check_is_raw(file.schema_arrow, str(path))
        found = file.schema_arrow.names
        chosen = [found[position] for position in _positions(found, columns, names, str(path))]
        first = 1
        for rows in file.iter_batches(_BLOCK_ROWS, columns=chosen):
            yield Block(pa.table([rows[name] for name in chosen], names=columns), Origin(str(path), first))
            first += len(rows)


def _table_blocks(source: Source, columns: Sequence[str], names: Sequence[str]) -> Iterator[Block]:
    frame = source.content
    is_arrow = isinstance(frame, pa.Table)
    if is_arrow:
        _check_is_raw(frame.schema, source.name)
    positions = _positions(frame.column_names if is_arrow else frame.columns, columns, names, source.name)
    for start in range(0, len(frame), _BLOCK_ROWS):
        if is_arrow:
            arrays = frame.slice(start, _BLOCK_ROWS).select(positions).columns
        else:
            arrays = [
                _from_pandas(frame.iloc[start : start + _BLOCK_ROWS, position]) for position in positions
            ]
        yield Block(pa.table(arrays, names=columns), Origin(source.name, start + 1))


def _from_pandas(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # an object column that mixes types
        return pa.array(
            series.astype(object).map(_as_word, na_action="ignore"), pa.string(), from_pandas=True
        )


def _as_word(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
