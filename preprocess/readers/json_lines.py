"""One JSON object a line. Its values are then read like the fields of any text file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError
from preprocess.readers.block import Block, ReadOptions, ReadStats
from preprocess.readers.text import cleaned

_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda word: None if word == "NaN" else word
)


def is_json_lines(chunk: bytes) -> bool:
    return chunk.lstrip()[:1] == b"{"


@dataclass(frozen=True)
class JsonPartition:
    chunk: bytes
    origin: Origin

    def _objects(self) -> Iterator[dict[str, Any] | str | None]:
        """For each line its object, what is wrong with it, or None if it is blank."""
        for line in self.chunk.decode().split("\n")[:-1]:
            try:
                value = _DECODER.decode(line) if line.strip() else None
                yield value if isinstance(value, dict) or not line.strip() else "it is not a JSON object"
            except (ValueError, RecursionError) as error:
                yield f"it is not JSON ({getattr(error, 'msg', 'nested too deeply')})"

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self._objects() if isinstance(row, dict) for key in row))

    def read(self, reading: ReadOptions, stats: ReadStats) -> Block:
        rows, kept, sought = [], [], reading.sought
        for number, row in enumerate(self._objects()):
            if isinstance(row, str):
                place = f"{self.origin.source}, line {self.origin.first + number}"
                fault = DataError(f"{place}: {row}. Put one object on each line, or pass --on_bad_rows skip.")
                if not reading.skips_bad_rows:
                    raise fault
                stats.skip(fault)
            elif row is not None:
                if not all(name in row for name in sought):
                    folded = {key.strip().casefold(): value for key, value in row.items()}
                    row = {name: row.get(name, folded.get(name.strip().casefold())) for name in sought}
                rows.append(row)
                kept.append(number)
        columns = {
            name: pa.array(
                [_as_field(row[reading.copies.get(name, name)]) for row in rows], pa.large_string()
            )
            for name in reading.columns
        }
        columns = {name: cleaned(column, name in reading.untouched) for name, column in columns.items()}
        return Block(
            pa.table(columns), Origin(self.origin.source, self.origin.first, "line", np.array(kept, int))
        )


def _as_field(value: Any) -> str | None:
    """As a CSV file would hold it, a list too."""
    if value is None or isinstance(value, str):
        return value and value.encode(errors="replace").decode()
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
