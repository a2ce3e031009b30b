"""Reads and writes the column names, tags and id ranges in NVTabular's `schema.pbtxt`.

protobuf is not used because NVIDIA's image pins a release that conflicts with most others.
"""

import codecs
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrforge.data.schema import Schema
from ctrforge.errors import DataError
from ctrforge.io.paths import read_text

_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[{}]|[^\s{}:,;"'#]+""")


@dataclass(frozen=True)
class Feature:
    """One column's entry in a schema.pbtxt."""

    name: str
    tags: tuple[str, ...]
    cardinality: int | None


def read_features(file: Path) -> list[Feature]:
    try:
        features = [_feature(block) for block in _parse(read_text(file, DataError))["feature"]]
    except (ValueError, IndexError, TypeError, StopIteration):
        features = []
    if not features:
        raise DataError(f"{file} is damaged, or not a schema.pbtxt. Restore it, or preprocess again.")
    return features


def _parse(text: str) -> dict[str, list[Any]]:
    """Parses protobuf's text format into nested dicts, which map each field's name to a list of values."""
    open_blocks: list[dict[str, list[Any]]] = [defaultdict(list)]
    tokens = (token for token in _TOKEN.findall(text) if not token.startswith("#"))
    for key in tokens:
        if key == "}":
            open_blocks.pop()
        elif (value := next(tokens)) == "{":
            open_blocks[-1][key].append(defaultdict(list))
            open_blocks.append(open_blocks[-1][key][-1])
        else:
            open_blocks[-1][key].append(value)
    (top,) = open_blocks
    return top


def _feature(block: dict[str, list[Any]]) -> Feature:
    tags = [_unquote(tag) for annotation in block["annotation"] for tag in annotation["tag"]]
    largest = [int(value) for domain in block["int_domain"] for value in domain["max"]]
    return Feature(_unquote(block["name"][0]), tuple(tags), largest[0] + 1 if largest else None)


def _unquote(token: str) -> str:
    return codecs.decode(token[1:-1].encode(), "unicode_escape").encode("latin-1").decode()


def _quote(name: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in name.encode()) + '"'


def schema_text(schema: Schema) -> str:
    """The content of the schema.pbtxt that describes a schema's columns."""

    def feature(name: str, lines: list[str]) -> str:
        return "".join(["feature {\n", *(f"  {line}\n" for line in [f"name: {_quote(name)}", *lines]), "}\n"])

    def tag(name: str) -> list[str]:
        return ["annotation {", f'  tag: "{name}"', "}"]

    blocks = []
    for slot in schema.slots:
        counts = ["value_count {", f"  max: {slot.max_keys}", "}"] if slot.is_list else []
        domain = [f"  name: {_quote(slot.name)}", f"  max: {slot.size - 1}", "  is_categorical: true"]
        lines = [*counts, "type: INT", "int_domain {", *domain, "}", *tag("categorical")]
        blocks.append(feature(slot.name, lines))
    blocks += [feature(name, ["type: FLOAT", *tag("continuous")]) for name in schema.dense]
    blocks += [feature(name, ["type: FLOAT", *tag("target")]) for name in schema.labels]
    return "".join(blocks)
