"""Finds files that hold the same rows as another file beside them, such as `a.csv.gz` beside `a.csv`."""

import collections
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from ctrforge.log import log
from preprocess.readers.folders import PARQUET_KINDS, DataFile, PassedOver, kind_of
from preprocess.readers.formats import COMPRESSION_SUFFIXES, open_decompressed

_FORMAT_SUFFIXES = {
    *PARQUET_KINDS,
    *COMPRESSION_SUFFIXES,
    "snappy",
    "csv",
    "tsv",
    "txt",
    "json",
    "jsonl",
    "ndjson",
}
_ENDING = re.compile(rf"(\.({'|'.join(_FORMAT_SUFFIXES)}))+$", re.IGNORECASE)


def without_copies(files: Sequence[DataFile], passed_over: PassedOver) -> list[DataFile]:
    """Leaves out the copies among a folder's files. Of files that only share a name, it warns."""
    namesakes = collections.defaultdict(list)
    for file in files:
        namesakes[_ENDING.sub("", str(file.path))].append(file)
    copies = set()
    for group in namesakes.values():
        if len(group) == 1:
            continue
        first, *others = (file.path for file in sorted(group, key=lambda file: file.is_doubtful))
        for other in others:
            if _is_named_parquet(first) and not _is_named_parquet(other):
                reason = f"taken for a copy of {first}. To read both, name both."
            elif _digest(first) == _digest(other):
                reason = f"it has the same content as {first}."
            else:
                log.warning(f"{first} and {other} have one name. If they hold the same rows, give only one.")
                continue
            passed_over.warnings[reason].append(other)
            copies.add(other)
    return [file for file in files if file.path not in copies]


def _is_named_parquet(path: Path) -> bool:
    return kind_of(path.name) in PARQUET_KINDS


def _digest(path: Path) -> bytes:
    """A hash of a file's uncompressed content."""
    digest = hashlib.sha256()
    with open_decompressed(path) as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    return digest.digest()
