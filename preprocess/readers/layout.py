"""Finds the separator and the header of a delimited text file, from the field counts of its first lines."""

import csv
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import TypeVar

from ctrforge.errors import DataError, listing
from preprocess.readers.block import ReadOptions, check_width
from preprocess.readers.lines import MAX_LINE_BYTES

# The separators that are detected, in order of preference, with their names for messages.
SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
# MovieLens's separator, which is detected only in files of user-item pairs.
DOUBLE_COLON = "::"
_SAMPLE_LINES = 20
_Line = TypeVar("_Line")
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class TextLayout:
    """The separator and column names of a delimited text file, and where its rows begin."""

    separator: str
    names: Sequence[str]
    # The number of lines up to and including the header; 0 if the file has no header.
    lines_to_skip: int


def sample_lines(chunk: bytes) -> list[str]:
    """The first lines of a chunk, from which the file's layout is decided."""
    return [line.decode() for line in chunk.split(b"\n", _SAMPLE_LINES)[:-1]]


def split_fields(line: str, separator: str) -> list[str]:
    """Splits one line into fields, by the quoting rules of CSV."""
    if separator == DOUBLE_COLON:
        return [field.strip(' "') for field in line.split(separator)]
    if separator == " ":
        line = line.rstrip(" ")
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return line.split(separator)


def guess_separator(
    lines: Sequence[str], separators: Sequence[str], widths: Collection[int] = ()
) -> tuple[str, int]:
    """Returns the separator that gives the lines a consistent number of fields, and that number.

    `widths` are the numbers of fields that the file may have. Without them, any number will do, and the
    rows are taken to begin with two ids. Of equally good separators, the earliest in `separators` wins.
    """
    lines = [line for line in lines if line.strip()]

    def width_with(separator: str) -> int:
        counts = [len(split_fields(line, separator)) for line in reversed(_likely_rows(lines))]
        return mode([count for count in counts if count > 1] or [1])

    def score(separator: str) -> tuple[bool, bool, int, int]:
        expected = set(widths or [width_with(separator)]) - {1}
        split = [split_fields(line, separator) for line in lines]
        rows = _likely_rows(split)
        fitting = [row for row in rows if len(row) in expected]
        fits = 2 * len(fitting) >= len(rows)
        fitting_lines = sum(len(row) in expected for row in split)
        if widths:
            # The total finds the separator of a file whose lines are all too long or too short.
            return fits, False, fitting_lines, sum(map(len, split))
        return fits, fits and _isolates_ids(separator, fitting), fitting_lines, 0

    separator = max(_plausible(separators, lines), key=score)
    return separator, width_with(separator)


def _likely_rows(lines: Sequence[_Line]) -> Sequence[_Line]:
    """The later half of a sample, because titles may outnumber the rows of a short file."""
    return lines[len(lines) // 2 :]


def _plausible(separators: Sequence[str], lines: Sequence[str]) -> Sequence[str]:
    """Drops the space from `separators` if another one is in half the rows, as values often hold spaces."""
    rows = _likely_rows([line for line in lines if line.strip()])
    others = [separator for separator in separators if separator != " "]
    if any(2 * sum(separator in row for row in rows) >= len(rows) for separator in others):
        return others
    return separators


def _isolates_ids(separator: str, rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first two fields of each row hold no other separator, as ids seldom do.

    Both `;` and `,` split `1;2;4,5` consistently, but only `;` isolates two ids.
    """
    if separator in ("\t", DOUBLE_COLON):  # these are too rare in values to need the evidence
        return True
    return not any(other in field for row in rows for field in row[:2] for other in "\t,;|")


def find_layout(source: str, first_line: int, chunk: bytes, options: ReadOptions) -> TextLayout:
    """Finds the layout of a file from its first chunk, which begins on line number `first_line`.

    The header is the line that names the wanted columns. A file without one needs `options.names`.
    """
    lines = sample_lines(chunk)
    if options.separator:
        separators = [options.separator]
    elif options.allows_one_column:  # a single column of phrases would pass for several
        separators = [separator for separator in SEPARATORS if separator != " "]
    else:
        separators = list(_plausible(list(SEPARATORS), lines))

    header = _find_header(source, lines, separators, options)
    if header:
        _check_no_rows_above(source, first_line, lines, header)
        return header

    separator, _ = guess_separator(lines, separators, [len(n) for n in options.possible_names if n])
    number, line = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    location = f"{source}, line {first_line + number}"
    if not options.names:
        raise DataError(
            f"{location}: no header names the columns {listing(options.file_columns)}; "
            f"the line has {listing(split_fields(line[:200], separator))}.",
            "Check the names, or give --names or --separator.",
        )
    rows = [split_fields(line, separator) for line in lines if line.strip()]
    # One line of full width shows that shorter lines are ragged, rather than unlabelled.
    widest = max(map(len, rows), default=0)
    names = next((names for names in options.possible_names if len(names) == widest), list(options.names))
    _check_label_is_present(location, rows, names, options)
    ends_in_separator = all(fields[len(names) :] == [""] for fields in rows)
    return TextLayout(separator, [*names, ""] if ends_in_separator else names, 0)


def _find_header(
    source: str, lines: Sequence[str], separators: Sequence[str], options: ReadOptions
) -> TextLayout | None:
    """Finds the line that has most of the wanted names. A misspelt name is then reported as such."""
    wanted = options.file_columns
    if len(wanted) < 2 and not options.allows_one_column:
        wanted = list(options.names) or wanted
    candidates = []
    for number, line in enumerate(lines):
        for separator in separators:
            fields = split_fields(line, separator)
            check_width(len(fields), source)
            folded = {name.strip().casefold() for name in fields}
            found = sum(name.strip().casefold() in folded for name in wanted)
            if (len(fields) > 1 or options.allows_one_column) and 2 * found > len(wanted):
                candidates.append(TextLayout(separator, fields, number + 1))

    def fits_next_row(layout: TextLayout) -> bool:
        row = next((line for line in lines[layout.lines_to_skip :] if line.strip()), "")
        return len(split_fields(row, layout.separator)) == len(layout.names)

    # A title can hold the label's name too.
    return max(candidates, key=fits_next_row, default=None)


def _check_label_is_present(
    location: str, rows: Sequence[Sequence[str]], names: Sequence[str], options: ReadOptions
) -> None:
    """Refuses rows that may lack their label, and reach the full width only by ending in a separator."""
    labels = [position for position, name in enumerate(names[:-1]) if name in options.optional]
    if len(labels) != 1 or len(options.optional) != 1:
        return
    end_in_empty_field = all(row[len(names) - 1 :] == [""] for row in rows)
    if end_in_empty_field and any(row[labels[0]].strip() not in ("0", "1") for row in rows):
        raise DataError(
            f"{location}: the rows end in an empty field, "
            f"so it is not clear that they have the label {names[labels[0]]!r}.",
            "Give the file's columns as --names, or add a header.",
        )


def _check_no_rows_above(source: str, first_line: int, lines: Sequence[str], header: TextLayout) -> None:
    """Refuses data above the header, which would otherwise be dropped as a title."""
    width = len(header.names)
    above = lines[: header.lines_to_skip - 1]
    for number, line in enumerate(above, start=first_line):
        fields = split_fields(line, header.separator)
        if len(fields) == width and sum(map(bool, fields)) > max(width // 2, 2):
            raise DataError(
                f"{source}, line {number}: it looks like a row, "
                f"but stands above the header on line {first_line + len(above)}.",
                "Put the header first.",
            )
