"""Counts a column's values in memory while they fit, and otherwise on disk, where DuckDB merges them."""

import glob
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrforge.errors import OutputError
from preprocess.memory import Budget, release_memory
from preprocess.readers.values import as_text
from preprocess.vocabulary.dictionary import dictionary_codes, dictionary_encode, is_dictionary_encoded
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import FIELDS, ROWS_PER_CHUNK, Vocabulary, counts_table

_MERGE = """
    SELECT value, sum(count)::BIGINT AS count FROM counts {anti_join}
    GROUP BY value HAVING sum(count) >= {min_count:d} ORDER BY 2 DESC, 1
"""


def count_values(column: pa.Array) -> pa.Table:
    """A table of the column's distinct values as text, each with its count. Nulls are left out."""
    column = column if is_dictionary_encoded(column) else dictionary_encode(as_text(column))
    counts = np.bincount(dictionary_codes(column).astype(np.intp) + 1, minlength=len(column.dictionary) + 1)[
        1:
    ]
    counted = counts_table(as_text(column.dictionary), counts)
    return counted if counts.all() else counted.filter(counts > 0)


class ValueCounts:
    """Accumulates the counts of one column's values over many blocks. It can spill to files in `folder`."""

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._folder = folder
        self._budget = budget
        self._index = StringIndex()
        self.spills: list[Path] = []

    @property
    def nbytes(self) -> int:
        return self._index.nbytes

    def add(self, counted: pa.Table) -> None:
        """Adds a table of counts from `count_values`."""
        self._index.add(counted["value"].combine_chunks(), counted["count"].to_numpy())

    def spill(self) -> None:
        """Moves the counts that are in memory to a new Parquet file."""
        self._folder.mkdir(exist_ok=True)
        self.spills.append(self._folder / f"counts{len(self.spills)}.parquet")
        _write_parquet(self.spills[-1], Vocabulary((counts_table(self._index.values, self._index.counts),)))
        self._index = StringIndex()
        release_memory()

    def most_frequent(self, min_count: int, max_values: int | None, known: Vocabulary | None) -> Vocabulary:
        """The vocabulary of the most frequent values that are not in `known`, by descending count.

        Ties are ordered by value, so that the order of the rows doesn't matter. This call consumes the
        counts.
        """
        if self.spills or (known is not None and known.index_bytes > self._budget.counts):
            return self._merged_on_disk(min_count, max_values, known)
        seen = self._index
        self._index = StringIndex()
        is_kept = seen.counts >= min_count
        if known is not None:
            is_kept &= known.index().find(seen.values) < 0
        frequent = counts_table(seen.values, seen.counts).filter(is_kept)
        del seen
        order = pc.sort_indices(frequent, [("count", "descending"), ("value", "ascending")])
        return Vocabulary((frequent.take(order[:max_values]),))

    def _merged_on_disk(self, min_count: int, max_values: int | None, known: Vocabulary | None) -> Vocabulary:
        """Computes `most_frequent` from the spilled files with DuckDB. The result stays on disk."""
        import duckdb

        self.spill()
        views = {"counts": self.spills}
        if known is not None:
            views["known"] = [self._folder / "known.parquet"]
            _write_parquet(views["known"][0], known)
        query = _MERGE.format(
            anti_join="" if known is None else "ANTI JOIN known USING (value)", min_count=min_count
        )
        config = {
            "memory_limit": f"{self._budget.merging}B",
            "threads": 1,
            "temp_directory": str(self._folder / "merging"),
        }
        merged, result = self._folder / "merged.parquet", self._folder / "vocabulary.parquet"
        try:
            with duckdb.connect(config=config) as database:
                database.execute("SET enable_progress_bar = false")
                for name, files in views.items():
                    patterns = [glob.escape(str(file)) for file in files]
                    database.read_parquet(patterns, hive_partitioning=False).create_view(name)
                # DuckDB would hold a fetched result, or one with LIMIT, in memory. So write it all to a file.
                database.sql(query).write_parquet(str(merged), row_group_size=ROWS_PER_CHUNK)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            cause = str(error).partition("\n")[0]
            raise OutputError(
                f"the counts can't be merged ({cause}). Raise --memory_limit, or free some disk."
            ) from None
        for file in self.spills:
            file.unlink()
        release_memory()
        if max_values is None:
            return Vocabulary((merged,))
        _write_parquet(result, Vocabulary((merged,)), max_values)
        merged.unlink()
        return Vocabulary((result,))


def _write_parquet(file: Path, values: Vocabulary, max_values: float = math.inf) -> None:
    """Writes a vocabulary's first `max_values` values and their counts to a Parquet file."""
    with pq.ParquetWriter(file, FIELDS, use_dictionary=False, write_statistics=False) as writer:
        for chunk in values.chunks():
            if max_values <= 0:
                return
            writer.write_table(chunk.slice(0, min(len(chunk), max_values)))
            max_values -= len(chunk)
