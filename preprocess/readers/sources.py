"""Turns the paths and in-memory tables that a user gives into a list of sources."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from ctrforge.errors import DataError, SettingsError, as_typed, listing
from ctrforge.io import bigquery
from ctrforge.log import log
from preprocess.readers.arrow_types import from_stream
from preprocess.readers.copies import without_copies
from preprocess.readers.folders import Lister


@dataclass(frozen=True)
class Source:
    """One raw file or in-memory table, with the name that messages give it."""

    name: str
    # A file's path, an Arrow table or a pandas DataFrame.
    content: Any
    # The value of --encoding.
    encoding: str | None = None
    # These three are as in `DataFile`.
    folder_values: Mapping[str, str | None] = field(default_factory=dict)
    open_keys: Sequence[str] = ()
    is_doubtful: bool = False
    # The topics of the warnings so far, shared by all sources of one input.
    warned: set[str] = field(default_factory=set, compare=False)
    # What `with_small_tables` has kept of this source for the next pass, if anything.
    kept: list[tuple[pa.Table | None, int]] = field(default_factory=list, compare=False, init=False)

    @property
    def is_file(self) -> bool:
        return isinstance(self.content, Path)

    def warn_once(self, topic: str, message: str) -> None:
        """Logs a warning, unless any pass over any file of this input has logged one on the same topic."""
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning(message)


def as_sources(given: Any, role: str, encoding: str | None = None) -> list[Source]:
    """Turns a path, a bq:// URL, a DataFrame, an Arrow table or a list of these into sources.

    `role` names the input in messages, such as `train`. Files that are passed over are logged.
    """
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise SettingsError(f"{role} is an empty list. Give at least one file.")
    lister = Lister(has_several_locations=len(items) > 1)
    warned: set[str] = set()
    sources = []
    for item in items:
        if bigquery.is_table(item):
            sources.append(Source(item, bigquery.local_copy(item), warned=warned))
        elif isinstance(item, str | os.PathLike):
            sources += [
                Source(
                    as_typed(file.path),
                    file.path,
                    encoding,
                    file.folder_values,
                    file.open_keys,
                    file.is_doubtful,
                    warned,
                )
                for file in without_copies(lister.files_at(os.fspath(item)), lister.passed_over)
            ]
        elif isinstance(item, pa.Table) or _is_pandas(item):
            sources.append(Source(f"the {role} table", item))
        elif hasattr(item, "__arrow_c_stream__"):
            sources.append(Source(f"the {role} table", from_stream(item)))
        else:
            raise SettingsError(f"{role} must be paths or DataFrames, not {type(item).__name__}.")
    if not sources:
        raise DataError(
            f"{listing(items)} has no data files.",
            lister.passed_over.describe() or "Give Parquet, CSV, TSV or JSON Lines files.",
        )
    lister.passed_over.log()
    return sources


def _is_pandas(item: Any) -> bool:
    return hasattr(item, "iloc") and hasattr(item, "columns")


def names_of(sources: Sequence[Source]) -> str:
    """The names of some sources, shortened for a message."""
    return listing(dict.fromkeys(source.name for source in sources), limit=3)


def empty_error(sources: Sequence[Source]) -> DataError:
    """The error for sources of which none has a row."""
    verb = "is" if len({source.name for source in sources}) == 1 else "are all"
    return DataError(f"{names_of(sources)} {verb} empty.", "Give a file that has rows.")


def log_files_read(sources: Sequence[Source], rows: Mapping[str, int]) -> int:
    """Logs how many rows and files a pass read, and which files were empty. Returns the number read.

    `rows` has the pass's count of rows for each source's name.
    """
    files = list(dict.fromkeys(source.name for source in sources if source.is_file))
    empty = [name for name in files if not rows.get(name)]
    if empty:
        log.info(f"passed over {listing(empty, 50)}: no rows.")
    count = len(files) - len(empty)
    if len(files) > 1:
        total = sum(rows.get(name, 0) for name in files)
        log.info(f"read {total:,} rows from {count:,} file{'s' * (count != 1)}")
    return count
