"""Reads user-item pairs, with their times where a split needs them."""

import itertools
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ctrforge.data.decode import first_true, one_array
from ctrforge.errors import DataError, listing
from ctrforge.log import log
from preprocess.execution.raw_dataset import BlockParser, RawDataset
from preprocess.execution.workers import Workers
from preprocess.ranking.tensors import is_tensor_file, read_matrix
from preprocess.readers.block import Block, ReadOptions, ReadStats, find_columns
from preprocess.readers.json_lines import is_json_lines
from preprocess.readers.lines import read_lines
from preprocess.readers.sources import Source, column_names, empty_error, is_parquet
from preprocess.readers.times import as_times
from preprocess.readers.values import BadValueError, as_text, flags

USUAL_NAMES = ("user", "item", "rating", "timestamp")
_NAMES = {
    "user": r"(user|customer|visitor|member|reviewer)s?[ _-]?(id)?|uid",
    "item": r"(item|movie|product|article|book|song|track|video|game)s?[ _-]?(id)?|iid|sku|asin",
    "time": r"(event)?[ _-]?(time|timestamp|date|datetime)|ts",
    "label": r"label|click(ed)?|target",
}
_LINES_SEARCHED = 20


@dataclass(frozen=True)
class PairOptions:
    names: Sequence[str] = ()
    separator: str | None = None
    skips_bad_rows: bool = False
    # What a fitted workflow calls the user and the item.
    known: Sequence[str] = ()
    time_column: str | None = None


def first_lines(source: Source) -> list[str]:
    """Empty, unless the source is delimited text."""
    if not isinstance(source.content, Path) or is_tensor_file(source) or is_parquet(source.content):
        return []
    with closing(read_lines(source.content)) as chunks:
        chunk = next((chunk.lstrip(b"\n") for _, chunk in chunks if chunk.strip()), b"")
    if not chunk:
        raise empty_error(source)
    lines = (line.decode().strip() for line in chunk.split(b"\n", _LINES_SEARCHED)[:_LINES_SEARCHED])
    return [] if is_json_lines(chunk) else [line for line in lines if line]


def read_pairs(source: Source, options: PairOptions, with_times: bool) -> tuple[pa.Table, list[str]]:
    """Columns `user`, `item` and perhaps `time`, and what the source calls the first two."""
    if is_tensor_file(source):
        matrix = read_matrix(source)
        if matrix.shape[1] != 2:
            raise DataError(
                f"{source.name} has {matrix.shape[1]} columns. Give a tensor of [user, item] rows."
            )
        source, options = Source(source.name, pa.table(list(matrix.T), names=USUAL_NAMES[:2])), PairOptions()
    found, names, separator = layout_of(source, options)
    if labels := [name for name in found if re.fullmatch(_NAMES["label"], name.strip().lower())]:
        raise DataError(
            f"{source.name} has the column {labels[0]!r}, but every pair would be a positive. Keep only "
            "the positives and drop that column, or preprocess with --label in place of the preset."
        )
    columns = _user_and_item(found, options.known, source.name)
    if with_times:
        columns.append(_time(found, options.time_column, source.name))
    rows = RawDataset(
        [source], BlockParser(ReadOptions(columns, (), names, separator, options.skips_bad_rows)), Workers(2)
    )
    parts = list(rows.map(_checked, options.skips_bad_rows))
    if rows.stats.skipped:
        log.warning(
            f"{source.name}: skipped {rows.stats.skipped:,} bad rows, such as: {rows.stats.examples[0]}"
        )
    if not any(parts):
        raise empty_error(source)
    return pa.concat_tables(parts), [name.strip() for name in columns[:2]]


def layout_of(source: Source, options: PairOptions) -> tuple[list[str], Sequence[str], str | None]:
    """The source's columns, the names to read it with if it has no header, and its separator."""
    if not (lines := first_lines(source)):
        found = column_names([source], ReadOptions((), (), options.names))
        if found == [str(number) for number in range(len(found))]:  # a frame without a header
            return (usual := _usual_names(len(found))), usual, None
        return found, options.names, None
    marks = [options.separator] if options.separator else ["\t", "::", ",", ";", "|", " "]
    mark = _likeliest(marks, lines)
    while len(lines) > 1 and mark not in lines[-1]:  # a footer would hide the count of columns
        lines.pop()
    mark = "::" if mark == ":" and "::" in lines[-1] else mark
    rows = [[field.strip(' "') for field in line.split(mark)] for line in lines]
    header = next((row for row in rows if _named(row, "user") or {*options.known} & {*row}), None)
    if header is None and any(_stands_out(rows, pattern) for pattern in (r".*\d.*", r"[\d.]+")):
        header = rows[0]
    found = list(options.names) or header or _usual_names(len(rows[-1]))
    names = found
    if mark == "::":  # MovieLens's, which is read as colons with empty fields between them
        names = [
            name
            for pair in zip(found, (f"gap {n}" for n in itertools.count()), strict=False)
            for name in pair
        ][:-1]
    return found, () if header else names, mark[0]


def _likeliest(marks: Sequence[str], lines: Sequence[str]) -> str:
    # Titles can outnumber a short file's rows, and its last line can be a footer.
    seen = [m for m in marks if m in lines[-1] or 2 * sum(m in line for line in lines) > len(lines)]
    # Values can hold a mark too, so one that is in both last lines wins, unless it is a mere space.
    return max(seen, key=lambda m: m != " " and all(m in line for line in lines[-2:]), default=marks[0])


def _stands_out(rows: Sequence[Sequence[str]], pattern: str) -> bool:
    """Whether the first row alone has no such field."""
    first, *others = (any(re.fullmatch(pattern, field) for field in row) for row in rows)
    return not first and bool(others) and all(others)


def _usual_names(count: int) -> list[str]:
    return [*USUAL_NAMES, *(f"column {number + 1}" for number in range(len(USUAL_NAMES), count))][:count]


def _named(found: Sequence[str], role: str) -> list[str]:
    return [name for name in found if re.fullmatch(_NAMES[role], name.strip().lower())]


def _user_and_item(found: Sequence[str], known: Sequence[str], source: str) -> list[str]:
    if known and {*known} <= {name.strip() for name in found}:
        return list(known)
    users, items = _named(found, "user"), _named(found, "item")
    if len(found) == 2 and len(users + items) < 2:
        return list(reversed(found) if users == found[1:] or items == found[:1] else found)
    if len(users) != 1 or len(items) != 1:
        raise DataError(
            f"{source} must have one column `user` and one `item`, but has {listing(found)}. Rename them."
        )
    return users + items


def _time(found: Sequence[str], given: str | None, source: str) -> str:
    times = (
        [found[position] for position in find_columns(found, [given], source)]
        if given
        else _named(found, "time")
    )
    if len(times) != 1:
        raise DataError(
            f"{source} needs one column of times, for each user's latest item to be held out, but has "
            f"{listing(found)}. Name it with --split_by, or give --valid."
        )
    return times[0]


def _checked(skips_bad_rows: bool, block: Block, stats: ReadStats) -> pa.Table:
    while True:
        columns = {}
        try:
            for role, name in zip(("user", "item", "time"), block.table.column_names, strict=False):
                column = one_array(block.table, name)
                columns[role] = as_times(column, name, ReadStats()) if role == "time" else _ids(column)
            return pa.table(columns)
        except BadValueError as error:
            fault = block.origin.error(name, error.problem, error.row)
            if error.rows is None or not skips_bad_rows:
                raise fault from None
            stats.skip(fault, int(error.rows.sum()))
            block = block.only(~error.rows)


def _ids(column: pa.Array) -> pa.Array:
    text = as_text(column)
    if (row := first_true(missing := flags(text.is_null()))) is not None:
        raise BadValueError("the id is missing. Correct it, or pass --on_bad_rows skip.", row, missing)
    return text
