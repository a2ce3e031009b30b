"""Finds the column names of sources, and by them the files in a folder that are not parts of its table."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from ctrforge.data.decode import Origin
from ctrforge.data.parquet import open_parquet
from preprocess.readers.block import ReadOptions, matches, rejoin_names, root_of
from preprocess.readers.folders import PassedOver
from preprocess.readers.formats import OTHER_COLUMNS, NotATableError, is_parquet
from preprocess.readers.json_lines import JsonRows, is_json_lines
from preprocess.readers.layout import LayoutFinder, sample_lines, split_fields
from preprocess.readers.partitions import partitions, table_names, text_chunks
from preprocess.readers.sources import Source, empty_error


def header_of(source: Source, options: ReadOptions) -> list[str] | None:
    """The column names at the start of a source, or None if it is empty.

    `options.columns` tell a header from a title.
    """
    frame = source.content
    if not source.is_file:
        names = frame.column_names if isinstance(frame, pa.Table) else frame.columns
        return table_names(names, options) if len(frame) else None
    if is_parquet(source.content):
        with open_parquet(source.content) as file:
            return table_names(file.schema_arrow.names, options) if file.metadata.num_rows else None
    line, chunk = first_chunk(source)
    if is_json_lines(chunk):
        return JsonRows(chunk[: chunk.find(b"\n", 1 << 16) + 1 or None], Origin(source.name)).keys()
    return list(LayoutFinder(options).find(source, line, chunk).names) if chunk else None


def first_chunk(source: Source) -> tuple[int, bytes]:
    """A text file's first chunk that is not blank, with its line number. An empty file has no bytes."""
    with closing(text_chunks(source)) as chunks:
        return next(chunks, (0, b""))


def first_header(sources: Sequence[Source], options: ReadOptions) -> tuple[Source, list[str]]:
    """The first source that is not empty, and the column names at its start."""
    for source in sources:
        if (names := header_of(source, options)) is not None:
            return source, names
    raise empty_error(sources)


def column_names(sources: Sequence[Source], options: ReadOptions) -> list[str]:
    """All columns of the first source that is not empty, without those that the names of folders give."""
    source, names = first_header(sources, options)
    if not source.is_file or is_parquet(source.content) or not is_json_lines(first_chunk(source)[1]):
        return names
    # An object may leave any key out.
    parts = (part.rows for part in partitions(sources, options) if isinstance(part.rows, JsonRows))
    return list({key.casefold(): key for rows in parts for key in rows.keys()}.values())  # noqa: SIM118


def folder_columns(sources: Sequence[Source]) -> list[str]:
    """The keys of the Hive partitioning that all sources share.

    A key is left out if the user's own paths fix it to one value, as `logs/day=1/` does.
    """
    keys = [key for key in sources[0].folder_values if all(key in each.folder_values for each in sources)]
    return [
        key
        for key in keys
        if key in sources[0].open_keys or len({each.folder_values[key] for each in sources}) > 1
    ]


def whole_names(names: Sequence[str], sources: Sequence[Source], options: ReadOptions) -> list[str]:
    """Puts together again the column names that a flag's list divided at their commas."""
    return rejoin_names(names, first_header(sources, options)[1]) if len(names) > 1 else list(names)


def parts_of_table(sources: Sequence[Source], options: ReadOptions) -> list[Source]:
    """Leaves out, with a warning, each doubtful file that lacks most of the table's columns.

    The table's columns are those that `options` asks for. If it asks only for labels, they are those of the
    first file that is not doubtful.
    """
    certain = [source for source in sources if not source.is_doubtful]
    if len(certain) == len(sources):
        return list(sources)
    if options.has_only_labels:
        headers = (header_of(source, options) for source in certain)
        names = next(filter(None, headers), None)
        options = replace(options, columns=[name for name in names if name]) if names else options
    passed_over = PassedOver()
    kept = []
    for source in sources:
        if source.is_doubtful and (reason := _why_not_a_part(source, options)):
            passed_over.warnings[reason].append(source.name)
        else:
            kept.append(replace(source, is_doubtful=False))
    if not kept:  # reading the files will say what is wrong with them
        return list(sources)
    passed_over.log()
    return kept


def _why_not_a_part(source: Source, options: ReadOptions) -> str | None:
    """The reason why a file is not a part of the table, or None if it is one or is empty."""
    try:
        names = header_of(source, options)
    except NotATableError as error:
        return error.reason
    if names is None:
        return None
    wanted = [name for name in options.file_columns if not matches(list(source.folder_values), name)]
    wanted = rejoin_names(wanted, names)
    found = [name for name in wanted if matches(names, name) or root_of(name, names)]
    if wanted and 2 * len(found) <= len(wanted):
        return OTHER_COLUMNS
    if [name for name in names if name] not in options.possible_names or is_parquet(source.content):
        return None
    # A file without a header was given the names, whatever it holds.
    line, chunk = first_chunk(source)
    if is_json_lines(chunk):
        return None
    separator = LayoutFinder(options).find(source, line, chunk).separator
    fits = any(len(split_fields(text, separator)) == len(names) for text in sample_lines(chunk))
    return None if fits else OTHER_COLUMNS
