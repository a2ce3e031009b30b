"""A categorical column's vocabulary, held in memory or in Parquet files."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrforge.data.parquet import open_parquet
from preprocess.readers.values import TEXT, bytes_of
from preprocess.vocabulary.history import History
from preprocess.vocabulary.string_index import StringIndex

FIELDS = pa.schema([("value", TEXT), ("count", pa.int64())])
ROWS_PER_CHUNK = 16_384
# What a StringIndex needs for each value beside its text: an offset, a count and buckets.
_BYTES_PER_VALUE = 40


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The values of a categorical column that have their own ids, with their counts, in order of id.

    Each of `parts` is a table with the schema `FIELDS`, or a Parquet file that is read in chunks.
    """

    parts: tuple[pa.Table | Path, ...]
    history: History = field(default_factory=dict)

    def chunks(self) -> Iterator[pa.Table]:
        """Yields the values and their counts, as tables of at most `ROWS_PER_CHUNK` rows."""
        for part in self.parts:
            if isinstance(part, pa.Table):
                for start in range(0, len(part), ROWS_PER_CHUNK):
                    yield part.slice(start, ROWS_PER_CHUNK)
                continue
            with open_parquet(part, buffer_size=1 << 16) as file:
                for rows in file.iter_batches(ROWS_PER_CHUNK, columns=FIELDS.names, use_threads=False):
                    yield pa.Table.from_batches([rows]).cast(FIELDS)

    def values(self) -> Iterator[pa.Array]:
        """Yields the values, as arrays of at most `ROWS_PER_CHUNK` strings."""
        return (chunk["value"].combine_chunks() for chunk in self.chunks())

    @cached_property
    def _length_and_bytes(self) -> tuple[int, int]:
        sizes = [(len(values), pc.sum(pc.binary_length(values)).as_py() or 0) for values in self.values()]
        return sum(count for count, _ in sizes), sum(size for _, size in sizes)

    def __len__(self) -> int:
        return self._length_and_bytes[0]

    @property
    def index_bytes(self) -> int:
        """An estimate of the memory that `index()` needs."""
        length, text_bytes = self._length_and_bytes
        return _BYTES_PER_VALUE * length + text_bytes

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the values in order, which goes into the workflow's fingerprint."""
        digest = hashlib.sha256()
        for values in self.values():
            digest.update(pc.binary_length(values).to_numpy().astype("<i8").tobytes())
        for values in self.values():
            digest.update(bytes_of(values))
        return digest.hexdigest()

    def index(self) -> StringIndex:
        """Builds a hash table from each value to its position in the vocabulary."""
        index = StringIndex()
        index.reserve(*self._length_and_bytes)
        for values in self.values():
            index.add(values)
        return index


def counts_table(values: pa.Array, counts: np.ndarray | pa.Array) -> pa.Table:
    """A table of values and their counts, with the schema `FIELDS`."""
    return pa.table([values, counts], schema=FIELDS)


def write_counts(file: Path, chunks: Iterable[pa.Table]) -> None:
    """Writes tables with the schema `FIELDS` to a Parquet file."""
    with pq.ParquetWriter(file, FIELDS, use_dictionary=False, write_statistics=False) as writer:
        for chunk in filter(len, chunks):
            writer.write_table(chunk)
