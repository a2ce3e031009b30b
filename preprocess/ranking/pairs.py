"""Reads user-item pairs, with their times where a split needs them."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ctrforge.data.decode import first_true
from ctrforge.errors import DataError, listing
from ctrforge.log import log
from preprocess.execution.raw_dataset import BlockParser, RawDataset
from preprocess.execution.workers import Workers
from preprocess.ranking.tensors import is_tensor_file, read_matrix
from preprocess.readers.bad_rows import Converter, convert_columns
from preprocess.readers.block import Block, ReadOptions, ReadStats, find_columns
from preprocess.readers.json_lines import is_json_lines
from preprocess.readers.layout import DOUBLE_COLON, SEPARATORS, guess_separator, sample_lines, split_fields
from preprocess.readers.lines import read_lines
from preprocess.readers.sources import Source, column_names, empty_error, is_parquet
from preprocess.readers.times import as_times
from preprocess.readers.values import BadValueError, as_text, flags

# The columns of a file that has no header.
DEFAULT_NAMES = ("user", "item", "rating", "timestamp")
# The column names by which each role is recognised.
_ROLE_PATTERNS = {
    "user": r"(user|customer|visitor|member|reviewer)s?[ _-]?(id)?|uid",
    "item": r"(item|movie|product|article|book|song|track|video|game)s?[ _-]?(id)?|iid|sku|asin",
    "time": r"(event)?[ _-]?(time|timestamp|date|datetime)|ts",
    "label": r"label|click(ed)?|target",
}


@dataclass(frozen=True)
class PairOptions:
    """How to read files of user-item pairs."""

    # The column names of a file that has no header.
    names: Sequence[str] = ()
    separator: str | None = None
    skips_bad_rows: bool = False
    # What a fitted workflow calls the user and the item.
    known: Sequence[str] = ()
    time_column: str | None = None


def first_lines(source: Source) -> list[str]:
    """The first non-blank lines of a text source; none for Parquet, JSON Lines, tensors or tables."""
    if not isinstance(source.content, Path) or is_tensor_file(source) or is_parquet(source.content):
        return []
    with closing(read_lines(source.content)) as chunks:
        chunk = next((chunk.lstrip(b"\n") for _, chunk in chunks if chunk.strip()), b"")
    if not chunk:
        raise empty_error(source)
    return [] if is_json_lines(chunk) else [line for line in sample_lines(chunk) if line.strip()]


def read_pairs(source: Source, options: PairOptions, with_times: bool) -> tuple[pa.Table, list[str]]:
    """Reads a source into a table of `user`, `item` and, if asked for, `time`.

    Also returns the source's names for the user and item columns.
    """
    if is_tensor_file(source):
        matrix = read_matrix(source)
        if matrix.shape[1] != 2:
            raise DataError(
                f"{source.name} has {matrix.shape[1]} columns. Give a tensor of [user, item] rows."
            )
        source = Source(source.name, pa.table(list(matrix.T), names=DEFAULT_NAMES[:2]))
        options = PairOptions()
    found, names, separator = describe_columns(source, options)
    if labels := _columns_for(found, "label"):
        raise DataError(
            f"{source.name} has the column {labels[0]!r}, but every pair would be a positive.",
            "Keep only the positives and drop that column, "
            "or preprocess with --label in place of the preset.",
        )
    columns = _user_and_item(found, options.known, source.name)
    if with_times:
        columns.append(_time_column(found, options.time_column, source.name))
    read_options = ReadOptions(columns, (), names, separator, options.skips_bad_rows)
    rows = RawDataset([source], BlockParser(read_options), Workers(2))
    parts = list(rows.map(_convert_block, options.skips_bad_rows))
    if rows.stats.skipped:
        log.warning(
            f"{source.name}: skipped {rows.stats.skipped:,} bad rows, such as: {rows.stats.examples[0]}"
        )
    if not any(parts):
        raise empty_error(source)
    return pa.concat_tables(parts), [name.strip() for name in columns[:2]]


def describe_columns(source: Source, options: PairOptions) -> tuple[list[str], Sequence[str], str | None]:
    """Returns a source's columns, and the `names` and `separator` with which to read it.

    The `names` are empty if the source has a header.
    """
    lines = first_lines(source)
    if not lines:
        found = column_names([source], ReadOptions((), (), options.names))
        if found == [str(number) for number in range(len(found))]:  # a frame without a header
            found = _default_names(len(found))
            return found, found, None
        return found, options.names, None

    widths = [len(options.names)] if options.names else []
    separator, width = guess_separator(lines, _separators(options.separator), widths)
    rows = [[field.strip() for field in split_fields(line, separator)] for line in lines]
    header = _header([row for row in rows if len(row) > 1], options.known)
    found = list(options.names) or header or _default_names(width)
    if header:
        return found, (), separator[0]
    return found, _with_gaps(found) if separator == DOUBLE_COLON else found, separator[0]


def _separators(given: str | None) -> list[str]:
    """The separators that a file of pairs may have, in order of preference."""
    if given == ":":
        return [DOUBLE_COLON, ":"]
    if given:
        return [given]
    tab, *others = SEPARATORS
    return [tab, DOUBLE_COLON, *others]


def _with_gaps(names: Sequence[str]) -> list[str]:
    """Adds a name for the empty field inside each `::`, as the parsers split at single colons."""
    return [name for number, column in enumerate(names) for name in (column, f"gap {number}")][:-1]


def _header(rows: Sequence[list[str]], known: Sequence[str]) -> list[str] | None:
    """The row that names the user column, or else a first row that is the only one without numbers."""
    for row in rows:
        if _columns_for(row, "user") or set(known) & set(row):
            return row
    for pattern in (r".*\d.*", r"[\d.]+"):
        has_number = [any(re.fullmatch(pattern, field) for field in row) for row in rows]
        if len(rows) > 1 and not has_number[0] and all(has_number[1:]):
            return rows[0]
    return None


def _default_names(count: int) -> list[str]:
    """The names of the `count` columns of a source that has no header."""
    return [*DEFAULT_NAMES, *(f"column {number + 1}" for number in range(len(DEFAULT_NAMES), count))][:count]


def _columns_for(found: Sequence[str], role: str) -> list[str]:
    """The names in `found` that are usual for `role`, such as `movieId` for `item`."""
    return [name for name in found if re.fullmatch(_ROLE_PATTERNS[role], name.strip().lower())]


def _user_and_item(found: Sequence[str], known: Sequence[str], source: str) -> list[str]:
    """Picks the user and item columns from `found`, preferring a fitted workflow's `known` names."""
    if known and {*known} <= {name.strip() for name in found}:
        return list(known)
    users, items = _columns_for(found, "user"), _columns_for(found, "item")
    if len(found) == 2 and len(users + items) < 2:
        return list(reversed(found) if users == found[1:] or items == found[:1] else found)
    if len(users) != 1 or len(items) != 1:
        raise DataError(
            f"{source} must have one column `user` and one `item`, but has {listing(found)}.",
            "Rename the columns.",
        )
    return users + items


def _time_column(found: Sequence[str], given: str | None, source: str) -> str:
    """Picks the time column from `found`: the `given` one, or else the only one with a usual name."""
    if given:
        return found[find_columns(found, [given], source)[0]]
    times = _columns_for(found, "time")
    if len(times) != 1:
        raise DataError(
            f"{source} needs one column of times, for each user's latest item to be held out, "
            f"but has {listing(found)}.",
            "Name the column with --split_by, or give --valid.",
        )
    return times[0]


def _convert_block(skips_bad_rows: bool, block: Block, stats: ReadStats) -> pa.Table:
    """Converts a block's two or three columns to `user` and `item` as text, and `time` as numbers."""
    user, item, *times = block.table.column_names
    converters: dict[str, tuple[str, Converter]] = {"user": (user, _as_ids), "item": (item, _as_ids)}
    if times:
        converters["time"] = (times[0], as_times)
    converted, _ = convert_columns(block, converters, skips_bad_rows, stats)
    return converted.table


def _as_ids(column: pa.Array, name: str, stats: ReadStats) -> pa.Array:
    """Converts a column of ids to text, and refuses a missing id."""
    text = as_text(column)
    missing = flags(text.is_null())
    if (row := first_true(missing)) is not None:
        raise BadValueError("the id is missing. Correct the row.", row, missing)
    return text
