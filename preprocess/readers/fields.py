"""Reads a field of a record or an item of a vector as a column, by a name such as `device.os` or `vec[0]`."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import is_list, one_array
from ctrforge.errors import DataError, listing
from preprocess.readers.arrow_types import plain_array
from preprocess.readers.block import matches, root_of
from preprocess.readers.text import clean_fields
from preprocess.readers.values import TEXT, flags, lengths_of, read_list

# Numbers stay text, so that long ids keep their digits.
JSON_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda word: None if word == "NaN" else word
)
_ITEM = re.compile(r"\[(\d{1,9})\]")


def value_at(value: Any, path: str) -> Any:
    """The part of a decoded JSON value that a path such as `.os` or `[0]` names, or None if it has none."""
    while path and value is not None:
        if isinstance(value, list) and (item := _ITEM.match(path)):
            position = int(item[1])
            value, path = value[position] if position < len(value) else None, path[item.end() :]
        elif isinstance(value, dict) and path[1:] in value:
            return value[path[1:]]
        elif isinstance(value, dict) and (step := _first_step(path, list(value))):
            value, path = value[step[0]], step[1]
        else:
            return None
    return value


def _first_step(path: str, keys: Sequence[str]) -> tuple[str, str] | None:
    """The key with which a path such as `.geo.city` begins, and the rest of the path."""
    if not path.startswith("."):
        return None
    found = matches(keys, path[1:])
    return (keys[found[0]], "") if found else root_of(path[1:], keys)


def as_field(value: Any) -> str | None:
    """A JSON value as the text that a CSV field would hold. A list or a record stays in JSON's notation."""
    if value is None or isinstance(value, str):
        return value and value.encode(errors="replace").decode()
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


def decode_nested(text: str | None) -> Any:
    """Parses a JSON object, or a list as JSON, Python or numpy prints it. Other text is returned as it is."""
    if not text or text[0] + text[-1] not in ("{}", "[]"):
        return text
    try:
        return JSON_DECODER.decode(text)
    except (ValueError, RecursionError):
        return read_list(text) if text[0] == "[" else text


class Fields:
    """The columns of a table, and the parts of those that hold records or vectors."""

    def __init__(self, table: pa.Table, source: str) -> None:
        self._table = table
        self._source = source
        self._decoded: dict[str, list[Any]] = {}

    def column(self, name: str) -> pa.Array:
        """The column or the part with this name."""
        root = None if name in self._table.column_names else root_of(name, self._table.column_names)
        return self.part(*root, name) if root else one_array(self._table, name)

    def part(self, root: str, path: str, name: str) -> pa.Array:
        """The part of column `root` at `path`. `name` is what messages call that part."""
        column = one_array(self._table, root)
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.type not in (TEXT, pa.string()):
            return self._arrow_part(column, path, name)
        if root not in self._decoded:
            self._decoded[root] = [decode_nested(text) for text in column.to_pylist()]
            if any(isinstance(value, str) for value in self._decoded[root]):
                raise self._absent(name, "holds text that is neither a JSON object nor a list")
        values = [as_field(value_at(value, path)) for value in self._decoded[root]]
        return clean_fields(pa.array(values, TEXT), is_untouched=False)

    def _arrow_part(self, column: pa.Array, path: str, name: str) -> pa.Array:
        while path and not pa.types.is_null(column.type):
            if pa.types.is_struct(column.type):
                keys = [field.name for field in column.type]
                if (step := _first_step(path, keys)) is None:
                    raise self._absent(name, f"has the fields {listing(keys)}")
                column, path = plain_array(pc.struct_field(column, [keys.index(step[0])])), step[1]
            elif pa.types.is_map(column.type):
                by_name = map_keys(column)
                if (step := _first_step(path, list(by_name))) is None:
                    return pa.nulls(len(column))
                column, path = plain_array(pc.map_lookup(column, by_name[step[0]], "last")), step[1]
            elif is_list(column.type) and (item := _ITEM.match(path)):
                lengths = lengths_of(column)
                positions = np.cumsum(lengths) - lengths + int(item[1])
                column = column.flatten().take(pa.array(positions, mask=lengths <= int(item[1])))
                path = path[item.end() :]
            elif flags(column.is_valid()).any():
                raise self._absent(name, f"holds {column.type} values")
            else:
                return pa.nulls(len(column))
        return column

    def _absent(self, name: str, problem: str) -> DataError:
        return DataError(
            f"{self._source} has no column {name!r}, and the column that it would be a part of {problem}.",
            "Rename the columns, or use a workflow that fits the file.",
        )


def map_keys(column: pa.MapArray) -> dict[str, pa.Scalar]:
    """The keys that occur in a column of maps, by the names that they have as fields."""
    start, stop = column.offsets[0].as_py(), column.offsets[-1].as_py()
    return {str(key.as_py()): key for key in pc.unique(column.keys[start:stop])}
