"""Finds the separator and the header of a delimited text file, from the field counts of its first lines."""

import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import TypeVar

from ctrforge.errors import DataError, listing
from preprocess.readers.block import ReadOptions, check_width, matches, rejoin_names, root_of
from preprocess.readers.formats import NotATableError, refuse_sparse_format
from preprocess.readers.lines import MAX_LINE_BYTES
from preprocess.readers.records import join_lines
from preprocess.readers.sources import Source

# MovieLens's separator.
DOUBLE_COLON = "::"
# The separators that are detected, in order of preference, with their names for messages.
SEPARATORS = {
    "\t": "tabs",
    "\x01": "Hive's \\x01",
    DOUBLE_COLON: "double colons",
    ",": "commas",
    ";": "semicolons",
    "|": "bars",
    " ": "spaces",
}
# Control characters, any of which can stand in for a separator of several bytes.
_SPARE_BYTES = bytes([*range(0x1B, 0x0D, -1), *range(8, 0, -1)])
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_LABEL_WORDS = {"true", "false", "yes", "no", "na", "n/a", "nan", "null", "none", "\\n", "?", ""}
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


def sample_lines(chunk: bytes, separators: Sequence[str] = tuple(SEPARATORS)[:-1]) -> list[str]:
    """The first rows of a chunk, from which the file's layout is decided. A row may hold line breaks."""
    head = chunk[: chunk.find(b"\n", 1 << 16) + 1 or None]
    if head.count(b"\n") < 10 * _SAMPLE_LINES:
        head = b"".join(line + b"\n" for line in chunk.split(b"\n", 10 * _SAMPLE_LINES)[:-1])
    return [line.decode() for line in join_lines(head, separators).split(b"\n", _SAMPLE_LINES)[:-1]]


def one_byte_for(separator: str, text: bytes) -> str:
    """The separator if it is a single byte, and otherwise a single byte that the text doesn't hold."""
    if len(separator.encode()) == 1:
        return separator
    for byte in _SPARE_BYTES:
        if byte not in text:
            return chr(byte)
    raise DataError(f"text that holds every control character can't be split at {separator!r}.")


def split_fields(line: str, separator: str) -> list[str]:
    """Splits one line into fields, by the quoting rules of CSV."""
    if len(separator) > 1:
        delimiter = one_byte_for(separator, line.encode())
        fields = split_fields(line.replace(separator, delimiter), delimiter)
        return [field.replace(delimiter, separator) for field in fields]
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
    if separator in ("\t", "\x01", DOUBLE_COLON):  # these are too rare in values to need the evidence
        return True
    return not any(other in field for row in rows for field in row[:2] for other in "\t,;|")


class LayoutFinder:
    """Finds the layouts of text files. A file that begins like the one before it gets the same layout."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._latest: TextLayout | None = None
        # The latest file's lines up to and including its header.
        self._latest_head = b""

    def find(self, source: Source, first_line: int, chunk: bytes) -> TextLayout:
        """Finds the layout of a file from its first chunk, which begins on line number `first_line`."""
        if self._latest is None or not self._begins_alike(self._latest, chunk):
            keys = list(source.folder_values)
            options = self._options.without([name for name in self._options.columns if matches(keys, name)])
            self._latest = _find_layout(source, first_line, chunk, options)
            self._latest_head = chunk[: len(chunk) - len(chunk.split(b"\n", self._latest.lines_to_skip)[-1])]
        return self._latest

    def _begins_alike(self, layout: TextLayout, chunk: bytes) -> bool:
        if layout.lines_to_skip:
            return chunk.startswith(self._latest_head)
        fields = split_fields(chunk[: chunk.index(b"\n")].decode(), layout.separator)
        # A header has no numbers, and where labels are optional an empty last field needs a closer look.
        is_clear = bool(fields and fields[-1]) or not self._options.optional
        return len(fields) == len(layout.names) and any(map(_NUMBER.fullmatch, fields)) and is_clear


def _find_layout(source: Source, first_line: int, chunk: bytes, options: ReadOptions) -> TextLayout:
    """The header is the line that names the wanted columns. A file without one needs `options.names`."""
    lines = sample_lines(chunk, [options.separator]) if options.separator else sample_lines(chunk)
    if options.separator:
        separators = [options.separator]
    elif options.allows_one_column:  # a single column of phrases would pass for several
        separators = [separator for separator in SEPARATORS if separator != " "]
    else:
        separators = list(_plausible(list(SEPARATORS), lines))

    header = _find_header(lines, separators, options)
    if header:
        check_width(len(header.names), source.name)
        _check_no_rows_above(source.name, first_line, lines, header)
        names = [name.replace("\r", "\n") for name in header.names]
        names = list(options.names) if options.renames and _can_rename(names, options.names) else names
        return TextLayout(header.separator, names, _lines_in(lines[: header.lines_to_skip]))

    separator, width = guess_separator(lines, separators, [len(n) for n in options.possible_names if n])
    number, line = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    location = f"{source.name}, line {first_line + number}"
    rows = [split_fields(line, separator) for line in lines if line.strip()]
    if not options.names or any(len(row) != len(options.names) for row in rows):
        refuse_sparse_format(lines, source.name)
    check_width(width, source.name)
    if not options.names:
        raise NotATableError(
            f"{location}: no header names the columns {listing(options.file_columns)}; "
            f"the line has {listing(split_fields(line[:200], separator))}.",
            "Check the names, or give --names or --separator.",
        )
    # One line of full width shows that shorter lines are ragged, rather than unlabelled.
    widest = max(map(len, rows), default=0)
    names = next((names for names in options.possible_names if len(names) == widest), list(options.names))
    if len(rows[0]) == len(names) and begins_with_header(rows):
        source.warn_once(
            "header",
            f"{location} is taken for a header, and its columns {listing(rows[0], 4)} "
            f"are read as {listing(names, 4)}.",
        )
        return TextLayout(separator, names, _lines_in(lines[: number + 1]))
    _check_label_is_present(location, rows, names, options)
    ends_in_separator = all(fields[len(names) :] == [""] for fields in rows)
    return TextLayout(separator, [*names, ""] if ends_in_separator else names, 0)


def _lines_in(rows: Sequence[str]) -> int:
    """How many of a file's lines these rows of `sample_lines` take."""
    return sum(1 + row.count("\r") for row in rows)


def _find_header(lines: Sequence[str], separators: Sequence[str], options: ReadOptions) -> TextLayout | None:
    """Finds the line that has most of the wanted names. A misspelt name is then reported as such."""
    wanted = options.file_columns
    if len(wanted) < 2 and not options.allows_one_column:
        wanted = list(options.names) or wanted
    if not wanted:  # the names of folders give all that is known to be wanted
        separator, width = guess_separator(lines, separators)
        rows = [split_fields(line.replace("\r", "\n"), separator) for line in lines]
        number = next((n for n, row in enumerate(rows) if len(row) == width), 0)
        return TextLayout(separator, rows[number], number + 1)
    candidates = []
    for number, line in enumerate(lines):
        for separator in separators:
            fields = split_fields(line, separator)
            folded = {name.replace("\r", "\n").strip().casefold() for name in fields}
            names = rejoin_names(wanted, fields) if options.has_only_labels and "," in line else wanted
            found = sum(
                name.strip().casefold() in folded or root_of(name, fields) is not None for name in names
            )
            if (len(fields) > 1 or options.allows_one_column) and 2 * found > len(names):
                candidates.append(TextLayout(separator, fields, number + 1))

    def fits_next_row(layout: TextLayout) -> bool:
        row = next((line for line in lines[layout.lines_to_skip :] if line.strip()), "")
        return len(split_fields(row, layout.separator)) == len(layout.names)

    # A title can hold the label's name too.
    return max(candidates, key=fits_next_row, default=None)


def _can_rename(header: Sequence[str], names: Sequence[str]) -> bool:
    """Whether `names` differ from a header without moving any of its columns to another place."""
    places = [matches(header, name) for name in names]
    is_in_place = all(found in ([], [position]) for position, found in enumerate(places))
    return len(header) == len(names) and is_in_place and not all(places)


def begins_with_header(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is a header: it has only distinct words, and one stands above only numbers."""
    first = [field.strip() for field in rows[0]]
    columns = [[field.strip() for field in column] for column in zip(*rows[1:], strict=False)]
    if len(set(first)) < len(first) or any(map(_NUMBER.fullmatch, first)):
        return False
    if any(name.lower() in _LABEL_WORDS for name in first[1:]):
        return False
    if any(name in column for name, column in zip(first, columns, strict=False)):
        return False
    return any(all(map(_NUMBER.fullmatch, column)) for column in columns)


def _check_label_is_present(
    location: str, rows: Sequence[Sequence[str]], names: Sequence[str], options: ReadOptions
) -> None:
    """Refuses a file to score if it has no header, and it is unclear whether its rows have the label.

    A separator at the end of each line gives unlabelled rows as many fields as labelled ones.
    """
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
