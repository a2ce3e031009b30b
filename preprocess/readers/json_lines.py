"""Parses JSON Lines, which has one object a line, into the same blocks of strings as delimited text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError
from preprocess.readers.bad_rows import skip_or_raise
from preprocess.readers.block import Block, ReadOptions, ReadStats, matches, root_of
from preprocess.readers.fields import JSON_DECODER, as_field, value_at
from preprocess.readers.text import clean_fields


def is_json_lines(chunk: bytes) -> bool:
    """Whether a file's first chunk begins with a JSON object."""
    return chunk.lstrip()[:1] == b"{"


@dataclass(frozen=True)
class JsonRows:
    """A chunk of whole lines of JSON Lines."""

    chunk: bytes
    origin: Origin

    def _objects(self) -> Iterator[dict[str, Any] | str | None]:
        """Yields each line's object; a description of the problem for a bad line; None for a blank one."""
        for line in self.chunk.decode().split("\n")[:-1]:
            try:
                value = JSON_DECODER.decode(line) if line.strip() else None
                yield value if isinstance(value, dict) or not line.strip() else "it is not a JSON object"
            except (ValueError, RecursionError) as error:
                yield f"it is not JSON ({getattr(error, 'msg', 'nested too deeply')})"

    def keys(self) -> list[str]:
        """Every key that an object in the chunk has, in order of first appearance."""
        return list(dict.fromkeys(key for row in self._objects() if isinstance(row, dict) for key in row))

    def read(self, options: ReadOptions, stats: ReadStats) -> Block:
        """Parses the chunk into a block. An absent key is a missing value."""
        rows = []
        kept = []
        wanted = options.file_columns
        roots: dict[tuple[str, ...], Any] = {}
        for number, row in enumerate(self._objects()):
            if isinstance(row, str):
                error = DataError(f"{self.origin.place(number)}: {row}.", "Put one object on each line.")
                skip_or_raise(error, options.skips_bad_rows, stats)
            elif row is not None:
                if not all(name in row for name in wanted):
                    row = _wanted_values(row, wanted, roots)
                rows.append(row)
                kept.append(number)
        columns = {
            name: pa.array([as_field(row[options.copies.get(name, name)]) for row in rows], pa.large_string())
            for name in options.columns
        }
        columns = {name: clean_fields(column, name in options.untouched) for name, column in columns.items()}
        return Block(pa.table(columns), replace(self.origin, kept=np.array(kept, int)))


def _wanted_values(
    row: dict[str, Any], wanted: Sequence[str], roots: dict[tuple[str, ...], Any]
) -> dict[str, Any]:
    """A row's value for each wanted column, whose key may be spelled otherwise, or lie inside a record.

    `roots` remembers where the columns are in objects that have the same keys.
    """
    keys = tuple(row)
    if keys not in roots:
        found = {name: matches(keys, name) for name in wanted}
        roots[keys] = {
            name: (keys[hits[-1]], "") if hits else root_of(name, keys) for name, hits in found.items()
        }
    return {name: root and value_at(row[root[0]], root[1]) for name, root in roots[keys].items()}
