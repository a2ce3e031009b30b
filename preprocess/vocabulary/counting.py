"""Counts a column's values in memory while they fit, and otherwise on disk, where DuckDB merges them."""

import glob
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.errors import OutputError
from preprocess.memory import Budget, release_memory
from preprocess.readers.values import as_text
from preprocess.vocabulary.dictionary import dictionary_codes, dictionary_encode, is_dictionary_encoded
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import ROWS_PER_CHUNK, Vocabulary, counts_table, write_counts

_TOTALS = "SELECT value, sum(count)::BIGINT AS count FROM counts {anti_join} GROUP BY value"
_FREQUENT = "SELECT value, count FROM totals WHERE count >= {min_count:d} ORDER BY 2 DESC, 1"

# Takes a table of values and their counts.
_Receiver = Callable[[pa.Table], None]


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
        self.folder = folder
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
        self.folder.mkdir(exist_ok=True)
        self.spills.append(self.folder / f"counts{len(self.spills)}.parquet")
        counted = Vocabulary((counts_table(self._index.values, self._index.counts),))
        write_counts(self.spills[-1], counted.chunks())
        self._index = StringIndex()
        release_memory()

    def contains(self, values: Vocabulary) -> np.ndarray:
        """For each of `values`, whether it has been counted."""
        found = np.concatenate(
            [np.empty(0, bool), *(self._index.find(each) >= 0 for each in values.values())]
        )
        if self.spills and len(found):
            start = 0
            for index in _indexes(values, self._budget.counts // 2):
                for spilled in Vocabulary(tuple(self.spills)).values():
                    codes = index.find(spilled)
                    found[start + codes[codes >= 0]] = True
                start += len(index)
        return found

    def most_frequent(
        self,
        min_count: int,
        max_values: int | None,
        known: Vocabulary | None,
        on_rest: _Receiver | None = None,
    ) -> Vocabulary:
        """The vocabulary of the most frequent values that are not in `known`, by descending count.

        Ties are ordered by value, so that the order of the rows doesn't matter. This call consumes the
        counts. `on_rest` receives the other values that are not in `known`, in any order.
        """
        if self.spills or (known is not None and known.index_bytes > self._budget.counts):
            return self._merged_on_disk(min_count, max_values, known, on_rest)
        seen = self._index
        self._index = StringIndex()
        new = counts_table(seen.values, seen.counts)
        if known is not None:
            new = new.filter(known.index().find(seen.values) < 0)
        del seen
        if on_rest:
            _pass_rare(Vocabulary((new,)), min_count, on_rest)
        frequent = new.filter(new["count"].to_numpy() >= min_count)
        del new
        order = pc.sort_indices(frequent, [("count", "descending"), ("value", "ascending")])
        if on_rest and max_values is not None and max_values < len(order):
            on_rest(frequent.take(order[max_values:]))
        return Vocabulary((frequent.take(order[:max_values]),))

    def _merged_on_disk(
        self, min_count: int, max_values: int | None, known: Vocabulary | None, on_rest: _Receiver | None
    ) -> Vocabulary:
        """Computes `most_frequent` from the spilled files with DuckDB. The result stays on disk."""
        import duckdb

        self.spill()
        views = {"counts": self.spills}
        if known is not None:
            views["known"] = [self.folder / "known.parquet"]
            write_counts(views["known"][0], known.chunks())
        query = _TOTALS.format(anti_join="" if known is None else "ANTI JOIN known USING (value)")
        totals_file = self.folder / "totals.parquet"
        config = {
            "memory_limit": f"{self._budget.merging}B",
            "threads": 1,
            "temp_directory": str(self.folder / "merging"),
        }
        merged, result = self.folder / "merged.parquet", self.folder / "vocabulary.parquet"
        try:
            with duckdb.connect(config=config) as database:
                database.execute("SET enable_progress_bar = false")
                for name, files in views.items():
                    patterns = [glob.escape(str(file)) for file in files]
                    database.read_parquet(patterns, hive_partitioning=False).create_view(name)
                totals = database.sql(query)
                # DuckDB would hold a fetched result, or one with LIMIT, in memory. So write it all to a file.
                if on_rest and min_count > 1:
                    totals.write_parquet(str(totals_file), row_group_size=ROWS_PER_CHUNK)
                    totals = database.read_parquet(glob.escape(str(totals_file)), hive_partitioning=False)
                totals.create_view("totals")
                frequent = database.sql(_FREQUENT.format(min_count=min_count))
                frequent.write_parquet(str(merged), row_group_size=ROWS_PER_CHUNK)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            cause = str(error).partition("\n")[0]
            raise OutputError(
                f"the counts can't be merged ({cause}). Raise --memory_limit, or free some disk."
            ) from None
        for file in self.spills:
            file.unlink()
        release_memory()
        if on_rest and min_count > 1:
            _pass_rare(Vocabulary((totals_file,)), min_count, on_rest)
            totals_file.unlink()
        if max_values is None:
            return Vocabulary((merged,))
        write_counts(result, _first(Vocabulary((merged,)), max_values, on_rest))
        merged.unlink()
        return Vocabulary((result,))


def _pass_rare(values: Vocabulary, min_count: int, receiver: _Receiver) -> None:
    """Passes on the values whose counts are below `min_count`."""
    if min_count > 1:
        for chunk in values.chunks():
            receiver(chunk.filter(chunk["count"].to_numpy() < min_count))


def _first(values: Vocabulary, count: int, on_rest: _Receiver | None) -> Iterator[pa.Table]:
    """Yields the first `count` values with their counts, and passes the others to `on_rest`."""
    for chunk in values.chunks():
        yield chunk.slice(0, count)
        if len(chunk) > count:
            if on_rest is None:
                return
            on_rest(chunk.slice(count))
        count = max(count - len(chunk), 0)


def _indexes(values: Vocabulary, max_bytes: int) -> Iterator[StringIndex]:
    """Yields hash tables of about `max_bytes` each, which together hold the `values` in order."""
    index = StringIndex()
    for chunk in values.values():
        if index.nbytes > max_bytes:
            yield index
            index = StringIndex()
        index.add(chunk)
    yield index
