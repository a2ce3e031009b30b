"""Reads user-item pairs, with their times where a split needs them."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from ctrforge.data.decode import first_true
from ctrforge.errors import DataError, listing
from ctrforge.log import log
from preprocess.execution.raw_dataset import BlockParser
from preprocess.execution.workers import Workers
from preprocess.ranking.tensors import is_tensor_file, read_matrix
from preprocess.readers.bad_rows import Converter, convert_columns
from preprocess.readers.block import ReadOptions, ReadStats, find_columns, matches
from preprocess.readers.folders import PassedOver
from preprocess.readers.formats import OTHER_COLUMNS, NotATableError, is_parquet, refuse_sparse_format
from preprocess.readers.headers import column_names, first_chunk, folder_columns, header_of
from preprocess.readers.json_lines import is_json_lines
from preprocess.readers.layout import DOUBLE_COLON, SEPARATORS, guess_separator, sample_lines, split_fields
from preprocess.readers.partitions import Partition, partitions
from preprocess.readers.sources import Source, empty_error, log_files_read, names_of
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
# A source's columns, and the `names` and `separator` with which to read it.
_Columns = tuple[list[str], Sequence[str], str | None]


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
    if not source.is_file or is_tensor_file(source) or is_parquet(source.content):
        return []
    _, chunk = first_chunk(source)
    return [] if is_json_lines(chunk) else [line for line in sample_lines(chunk) if line.strip()]


def with_content(sources: Sequence[Source], options: PairOptions) -> list[Source]:
    """Leaves out the files that are empty, and the doubtful ones that differ from the others' columns."""
    passed_over = PassedOver()
    kept: list[Source] = []
    expected = None
    for source in sorted(sources, key=lambda source: source.is_doubtful):
        try:
            if is_empty(source):
                passed_over.notes["no rows."].append(source.name)
            elif source.is_doubtful and kept:
                expected = expected or describe_columns(kept[0], options)[0]
                if describe_columns(source, options)[0] == expected:
                    kept.append(source)
                else:
                    passed_over.warnings[OTHER_COLUMNS].append(source.name)
            else:
                kept.append(source)
        except NotATableError as error:
            if not source.is_doubtful:
                raise
            passed_over.warnings[error.reason].append(source.name)
    if not kept:
        raise DataError(passed_over.describe()) if passed_over.warnings else empty_error(sources)
    passed_over.log()
    identities = set(map(id, kept))
    return [source for source in sources if id(source) in identities]


def is_empty(source: Source) -> bool:
    """Whether a source is a blank text file, or a table without rows."""
    if is_tensor_file(source):
        return False
    if source.is_file and not is_parquet(source.content):
        return not first_chunk(source)[1]
    return header_of(source, ReadOptions(())) is None


def read_pairs(
    sources: Sequence[Source], options: PairOptions, with_times: bool
) -> tuple[pa.Table, list[str]]:
    """Reads sources into a table of `user`, `item` and, if asked for, `time`.

    Also returns the first source's names for the user and item columns.
    """
    keys = folder_columns(sources)
    described = (_describe(source, options) for source in sources)
    parts = []
    stats = ReadStats()
    first_names: list[str] = []
    # Files of one layout are read together, so that small ones share their blocks.
    for (found, names, separator), group in itertools.groupby(described, key=lambda pair: pair[1]):
        alike = [source for source, _ in group]
        if labels := _columns_for(found, "label"):
            raise DataError(
                f"{alike[0].name} has the column {labels[0]!r}, but every pair would be a positive.",
                "Keep only the positives and drop that column, "
                "or preprocess with --label in place of the preset.",
            )
        columns = _user_and_item(found, options.known, alike[0].name)
        first_names = first_names or [name.strip() for name in columns]
        if with_times:
            columns.append(_time_column(found, keys, options.time_column, alike[0].name))
        read_options = ReadOptions(columns, (), names, separator, options.skips_bad_rows, renames=True)
        parser = BlockParser(read_options)
        for table, part_stats in Workers(2).map(_read_partition, parser, partitions(alike, read_options)):
            parts.append(table)
            stats.add(part_stats)
    if stats.skipped:
        log.warning(f"{names_of(sources)}: skipped {stats.skipped:,} bad rows, such as: {stats.examples[0]}")
    if not any(parts):
        raise empty_error(sources)
    log_files_read([source for source in sources if not is_tensor_file(source)], stats.rows)
    return pa.concat_tables(parts), first_names


def _describe(source: Source, options: PairOptions) -> tuple[Source, _Columns]:
    """Returns a source and its columns, after turning a tensor file into a table."""
    if is_tensor_file(source):
        matrix = read_matrix(source)
        if matrix.shape[1] != 2:
            raise DataError(
                f"{source.name} has {matrix.shape[1]} columns. Give a tensor of [user, item] rows."
            )
        source = Source(source.name, pa.table(list(matrix.T), names=DEFAULT_NAMES[:2]))
        options = PairOptions()
    return source, describe_columns(source, options)


def describe_columns(source: Source, options: PairOptions) -> _Columns:
    """Returns a source's columns, and the `names` and `separator` with which to read it.

    The `names` are empty if the source has a header, unless the user gave names in its place.
    """
    lines = first_lines(source)
    if not lines:
        found = column_names([source], ReadOptions((), (), options.names))
        if found == [str(number) for number in range(len(found))]:  # a frame without a header
            found = _default_names(len(found))
            return found, found, None
        return found, options.names, None

    if not options.names:
        refuse_sparse_format(lines, source.name)
    widths = [len(options.names)] if options.names else []
    separator, width = guess_separator(lines, _separators(options.separator), widths)
    rows = [[field.strip() for field in split_fields(line, separator)] for line in lines]
    header = _header([row for row in rows if len(row) > 1], options.known)
    found = list(options.names) or header or _default_names(width)
    return found, options.names if header else found, separator


def _separators(given: str | None) -> list[str]:
    """The separators that a file of pairs may have, in order of preference."""
    if given == ":":
        return [DOUBLE_COLON, ":"]
    return [given] if given else list(SEPARATORS)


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
    # RecBole's headers add a type to each name, as in `user_id:token`.
    pattern = f"({_ROLE_PATTERNS[role]})(:(token|float))?"
    return [name for name in found if re.fullmatch(pattern, name.strip().lower())]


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


def _time_column(found: Sequence[str], keys: Sequence[str], given: str | None, source: str) -> str:
    """Picks the time column: the `given` one, or else the only one with a usual name.

    `found` are the file's columns, and `keys` those that the names of its folders give.
    """
    if given:
        names = found if matches(found, given) else [*found, *keys]
        return names[find_columns(names, [given], source)[0]]
    times = _columns_for(found, "time") or _columns_for(keys, "time")
    if len(times) != 1:
        raise DataError(
            f"{source} needs one column of times, for each user's latest item to be held out, "
            f"but has {listing(found)}.",
            "Name the column with --split_by, or give --valid.",
        )
    return times[0]


def _read_partition(parser: BlockParser, partition: Partition) -> tuple[pa.Table, ReadStats]:
    """Reads two or three columns as `user` and `item` in text, and `time` as `as_times` gives it."""
    stats = ReadStats()
    block = parser.parse(partition, 0, stats)
    user, item, *times = block.table.column_names
    converters: dict[str, tuple[str, Converter]] = {"user": (user, _as_ids), "item": (item, _as_ids)}
    if times:
        converters["time"] = (times[0], as_times)
    converted, _ = convert_columns(block, converters, parser.options.skips_bad_rows, stats)
    return converted.table, stats


def _as_ids(column: pa.Array, name: str, stats: ReadStats) -> pa.Array:
    """Converts a column of ids to text, and refuses a missing id."""
    text = as_text(column)
    missing = flags(text.is_null())
    if (row := first_true(missing)) is not None:
        raise BadValueError("the id is missing. Correct the row.", row, missing)
    return text
