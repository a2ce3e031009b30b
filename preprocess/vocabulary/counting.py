"""Counts a column's values: in memory while they fit, and else on disk, where DuckDB merges them."""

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
from preprocess.vocabulary.dictionary import codes_of, encoded, is_encoded
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import FIELDS, ROWS_PER_PIECE, Vocabulary, as_table

_MERGE = """
    SELECT value, sum(count)::BIGINT AS count FROM counts {anti_join}
    GROUP BY value HAVING sum(count) >= {at_least:d} ORDER BY 2 DESC, 1
"""


def count_values(column: pa.Array) -> pa.Table:
    """One block's values, with their counts."""
    column = column if is_encoded(column) else encoded(as_text(column))
    counts = np.bincount(codes_of(column).astype(np.intp) + 1, minlength=len(column.dictionary) + 1)[1:]
    counted = as_table(as_text(column.dictionary), counts)
    return counted if counts.all() else counted.filter(counts > 0)


class ValueCounts:
    def __init__(self, folder: Path, budget: Budget) -> None:
        self._folder, self._budget = folder, budget
        self._index, self.spills = StringIndex(), list[Path]()

    @property
    def nbytes(self) -> int:
        return self._index.nbytes

    def add(self, counted: pa.Table) -> None:
        self._index.add(counted["value"].combine_chunks(), counted["count"].to_numpy())

    def spill(self) -> None:
        self._folder.mkdir(exist_ok=True)
        self.spills.append(self._folder / f"counts{len(self.spills)}.parquet")
        _write(self.spills[-1], Vocabulary((as_table(self._index.values, self._index.counts),)))
        self._index = StringIndex()
        release_memory()

    def most_frequent(self, at_least: int, at_most: int | None, known: Vocabulary | None) -> Vocabulary:
        """Of those not `known`, by falling count. Ties go by value, so the rows' order doesn't matter."""
        if self.spills or (known is not None and known.index_bytes > self._budget.counts):
            return self._merged_on_disk(at_least, at_most, known)
        seen, self._index = self._index, StringIndex()
        is_kept = seen.counts >= at_least
        if known is not None:
            is_kept &= known.index().find(seen.values) < 0
        frequent = as_table(seen.values, seen.counts).filter(is_kept)
        del seen
        order = pc.sort_indices(frequent, [("count", "descending"), ("value", "ascending")])
        return Vocabulary((frequent.take(order[:at_most]),))

    def _merged_on_disk(self, at_least: int, at_most: int | None, known: Vocabulary | None) -> Vocabulary:
        import duckdb

        self.spill()
        views = {"counts": self.spills}
        if known is not None:
            views["known"] = [self._folder / "known.parquet"]
            _write(views["known"][0], known)
        query = _MERGE.format(
            anti_join="" if known is None else "ANTI JOIN known USING (value)", at_least=at_least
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
                # To a file and without LIMIT, as it would hold either kind of result in memory.
                database.sql(query).write_parquet(str(merged), row_group_size=ROWS_PER_PIECE)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            cause = str(error).partition("\n")[0]
            raise OutputError(
                f"the counts can't be merged ({cause}). Raise --memory_limit, or free some disk."
            ) from None
        for file in self.spills:
            file.unlink()
        release_memory()
        if at_most is None:
            return Vocabulary((merged,))
        _write(result, Vocabulary((merged,)), at_most)
        merged.unlink()
        return Vocabulary((result,))


def _write(file: Path, values: Vocabulary, at_most: float = math.inf) -> None:
    with pq.ParquetWriter(file, FIELDS, use_dictionary=False, write_statistics=False) as writer:
        for piece in values.pieces():
            if at_most <= 0:
                return
            writer.write_table(piece.slice(0, min(len(piece), at_most)))
            at_most -= len(piece)
