"""Reads a table of vectors, such as pretrained embeddings: one row for each raw value of a column."""

import contextlib
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import Origin, first_true, is_list, is_number, one_array
from ctrforge.errors import DataError, listing
from preprocess.readers.arrow_types import as_array
from preprocess.readers.block import Block, ReadOptions, ReadStats, matches
from preprocess.readers.formats import NotATableError
from preprocess.readers.headers import column_names, parts_of_table
from preprocess.readers.partitions import partitions
from preprocess.readers.sources import Source, as_sources, empty_error, names_of
from preprocess.readers.values import (
    TEXT,
    BadValueError,
    as_key,
    as_numbers,
    flags,
    is_a_number,
    item_by_item,
    lengths_of,
    with_points,
)

# The names under which pandas writes its index.
_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
# A column's kind follows from several values, so that a bad first row is reported as such.
_VALUES_SAMPLED = 5
# Whatever stands between two numbers of a printed vector, including numpy's names for their types.
_BETWEEN_NUMBERS = r"(np\.float\d+|[\s,;|()\[\]{}\"'])+"


@dataclass(frozen=True)
class VectorBlock:
    """Some raw values, as categories are compared, with a float32 vector for each."""

    values: pa.Array
    vectors: np.ndarray
    origin: Origin


class VectorTable:
    """A file, a DataFrame or a mapping that has vectors of `width` numbers by raw value.

    `key` is the first of `key_names` that is a column of the table, or None.
    """

    def __init__(self, given: Any, key_names: Sequence[str], width: int) -> None:
        self._width = width
        self._sources = [_from_mapping(given)] if isinstance(given, Mapping) else _files_of(given)
        self.name = names_of(self._sources)
        self._header, self.key = _header_and_key(self._sources, key_names)
        if len(self._header) == 1:
            raise DataError(
                f"{self.name} has only the column {self._header[0]!r}.",
                "Give a column of values, and their vectors beside it.",
            )
        self._options = ReadOptions(self._header)
        if self.key is None and any(_FRACTION.fullmatch(name) for name in self._header):  # no header
            self._header = ["value", *(f"number {n}" for n in range(1, len(self._header)))]
            self._options = ReadOptions(self._header, names=self._header)

    def blocks(self) -> Iterator[VectorBlock]:
        """Yields the rows that have both a value and a vector. A bad vector raises DataError."""
        layout = None
        count = 0
        for part in partitions(self._sources, self._options):
            block = part.read(self._options, ReadStats())
            if len(block.table):
                layout = layout or self._layout(block.table)
                converted = self._convert(block, *layout)
                count += len(converted.values)
                yield converted
        if layout is None:
            raise empty_error(self._sources)
        if not count:
            raise DataError(
                f"no row of {self.name} has both a value in {layout[0]!r} and a vector.", "Fill them in."
            )

    def _layout(self, table: pa.Table) -> tuple[str, list[str]]:
        """The column of values, and either the column of vectors or a column for each of their numbers."""
        key = self._header[matches(self._header, self.key)[0]] if self.key else None
        unnamed = [name for name in self._header if _INDEX.fullmatch(name)]
        counts = {name: _count_of_numbers(one_array(table, name)) for name in self._header if name != key}
        if key is None:
            # Only a table without any further column leaves no doubt which one has the values.
            key = next((name for name in (*unnamed, *counts) if counts[name] < 2), self._header[0])
            del counts[key]
            if len(counts) > 1 and set(counts.values()) != {1}:
                raise DataError(
                    f"it is unclear which column of {self.name} has the values: {listing(self._header)}.",
                    "Name it as the data names the column that the vectors are for.",
                )
        counts = {name: count for name, count in counts.items() if name not in unnamed}
        singles = [name for name, count in counts.items() if count == 1]
        lists = [name for name, count in counts.items() if count > 1]
        fitting = [name for name in lists if counts[name] == self._width]
        if len(fitting) > 1:
            raise DataError(
                f"{self.name} has vectors in both {fitting[0]!r} and {fitting[1]!r}.", "Keep one."
            )
        if fitting or len(singles) == self._width:
            return key, fitting or singles
        if not lists and not singles:
            raise DataError(
                f"{self.name} has no vectors; its columns are {listing(self._header)}.",
                "Give a column of lists of numbers, or a column for each number.",
            )
        found = counts[lists[0]] if lists else len(singles)
        where = f"in {lists[0]!r}" if lists else f"in {listing(singles, 4)}"
        if not lists and len(counts) == self._width:  # the other columns were probably meant as numbers
            texts = [name for name in counts if name not in singles]
            raise DataError(
                f"{self.name} has {found} of the table's {self._width} numbers ({where}), "
                f"and no numbers in {listing(texts, 4)}.",
                f"Write each number like -0.5, or set the table's `dim` to {found}.",
            )
        raise DataError(
            f"{self.name} has vectors of {found} numbers ({where}), but the table's width is {self._width}.",
            f"Set its `dim` to {found}, or give other vectors.",
        )

    def _convert(self, block: Block, key: str, columns: Sequence[str]) -> VectorBlock:
        is_given = np.any([flags(one_array(block.table, name).is_valid()) for name in columns], axis=0)
        block = block.only(is_given & flags(one_array(block.table, key).is_valid()))
        name = key
        try:
            values = as_key([one_array(block.table, key)])
            parts = []
            for name in columns:
                parts.append(_as_matrix(one_array(block.table, name), self._width // len(columns)))
        except BadValueError as error:
            raise block.origin.error(name, error.problem, error.row) from None
        return VectorBlock(values, np.concatenate(parts, axis=1), block.origin)


def _files_of(given: Any) -> list[Source]:
    return parts_of_table(as_sources(given, "vectors"), ReadOptions([], has_only_labels=True))


def _from_mapping(vectors: Mapping[Any, Any]) -> Source:
    lists = []
    for value, vector in vectors.items():
        try:
            lists.append(np.asarray(vector, np.float64).reshape(-1))
        except (TypeError, ValueError, RuntimeError):
            raise DataError(
                f"the vector of {value!r} is no list of numbers, but {vector!r:.60}.",
                "Give a list or a numpy array.",
            ) from None
    table = pa.table({"value": as_array(list(vectors)), "vector": pa.array(lists, pa.list_(pa.float64()))})
    return Source("the mapping of vectors", table)


def _header_and_key(sources: Sequence[Source], key_names: Sequence[str]) -> tuple[list[str], str | None]:
    """A table's columns, and the first of `key_names` among them, which tells the header from a title."""
    for name in key_names:
        with contextlib.suppress(NotATableError):
            header = [
                each.strip() for each in column_names(sources, ReadOptions([name], has_only_labels=True))
            ]
            if matches(header, name):
                return header, name
    return [each.strip() for each in column_names(sources, ReadOptions([]))], None


def _count_of_numbers(column: pa.Array) -> int:
    """How many numbers a column's values usually have: 0 for text, and more than 1 for vectors."""
    present = column.drop_null()[:_VALUES_SAMPLED]
    if not len(present) or is_number(present.type):
        return min(len(present), 1)
    return statistics.mode(_numbers_in(present[row : row + 1]) for row in range(len(present)))


def _numbers_in(value: pa.Array) -> int:
    with contextlib.suppress(BadValueError, pa.ArrowException):
        if not is_list(value.type) and is_a_number(with_points(value.cast(TEXT), "auto")).all():
            return 1
        return len(as_numbers(_as_lists(value).flatten(), "point", allows_infinite=True))
    return 0


def _as_lists(column: pa.Array) -> pa.Array:
    if is_list(column.type):
        return column
    spaced = pc.replace_substring_regex(column.cast(TEXT), _BETWEEN_NUMBERS, " ")
    return pc.split_pattern(pc.utf8_trim_whitespace(spaced), " ")


def _as_matrix(column: pa.Array, width: int) -> np.ndarray:
    """Converts a column of vectors, or with a `width` of 1 of numbers, to a finite float32 matrix."""
    if width > 1 or is_list(column.type):
        lists = _as_lists(column)
        lengths = lengths_of(lists)
        if (row := first_true(lengths != width)) is not None:
            raise BadValueError(f"the vector has {lengths[row]} numbers, and not {width}. Correct it.", row)
        parsed = item_by_item(lists, lambda items: pa.array(as_numbers(items, "point", is_feature=False)))
        numbers = parsed.flatten().to_numpy()
    else:
        numbers = as_numbers(column, "comma" if _has_commas(column) else "point", is_feature=False)
    with np.errstate(over="ignore"):
        matrix = numbers.astype(np.float32).reshape(-1, width)
    if (row := first_true(~np.isfinite(matrix).all(axis=1))) is not None:
        raise BadValueError("a number is missing, or too large for float32. Correct or drop the row.", row)
    return matrix


def _has_commas(column: pa.Array) -> bool:
    """Whether numbers are text with commas. No vector's number is large enough for one to mark thousands."""
    return column.type in (TEXT, pa.string()) and bool(pc.any(pc.match_substring(column, ",")).as_py())
