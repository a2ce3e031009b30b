"""The values of a column that have ids of their own, in the order of those ids."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.parquet import open_parquet
from preprocess.readers.values import TEXT, bytes_of
from preprocess.vocabulary.string_index import StringIndex

FIELDS = pa.schema([("value", TEXT), ("count", pa.int64())])
ROWS_PER_PIECE = 16_384
# An index's offsets, counts and buckets.
_BYTES_PER_VALUE = 40


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """`parts` are tables of `FIELDS`, or Parquet files with them, which are read a piece at a time."""

    parts: tuple[pa.Table | Path, ...]

    def pieces(self) -> Iterator[pa.Table]:
        for part in self.parts:
            if isinstance(part, pa.Table):
                yield from (
                    part.slice(start, ROWS_PER_PIECE) for start in range(0, len(part), ROWS_PER_PIECE)
                )
                continue
            with open_parquet(part, buffer_size=1 << 16) as file:
                for rows in file.iter_batches(ROWS_PER_PIECE, columns=FIELDS.names, use_threads=False):
                    yield pa.Table.from_batches([rows]).cast(FIELDS)

    def values(self) -> Iterator[pa.Array]:
        return (piece["value"].combine_chunks() for piece in self.pieces())

    @cached_property
    def _extent(self) -> tuple[int, int]:
        sizes = [(len(values), pc.sum(pc.binary_length(values)).as_py() or 0) for values in self.values()]
        return sum(count for count, _ in sizes), sum(size for _, size in sizes)

    def __len__(self) -> int:
        return self._extent[0]

    @property
    def index_bytes(self) -> int:
        return _BYTES_PER_VALUE * self._extent[0] + self._extent[1]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for values in self.values():
            digest.update(pc.binary_length(values).to_numpy().astype("<i8").tobytes())
        for values in self.values():
            digest.update(bytes_of(values))
        return digest.hexdigest()

    def index(self) -> StringIndex:
        index = StringIndex()
        index.reserve(*self._extent)
        for values in self.values():
            index.add(values)
        return index


def as_table(values: pa.Array, counts: np.ndarray | pa.Array) -> pa.Table:
    return pa.table([values, counts], schema=FIELDS)
