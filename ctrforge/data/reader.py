"""Streams a dataset as batches, decoding and shuffling ahead in the background.

A piece is a few consecutive row groups of one file. An epoch visits the pieces in a random order, a window of
several pieces at a time, and shuffles the rows within each window. The order depends on the seed and the
epoch alone, so reading can resume at any row. Each thread reads a whole window, so threads share no work.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.batch import Batch, rebatched
from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode_compact
from ctrforge.data.parquet import OpenParquetFiles
from ctrforge.data.schema import Schema
from ctrforge.runtime.prefetch import mapped_ahead

PIECE_ROWS = 32_768
WINDOW_ROWS = 131_072


@dataclass(frozen=True)
class Piece:
    """Consecutive row groups of one Parquet file, which are read and decoded as a unit."""

    path: Path
    row_groups: Sequence[int]
    first_row: int
    rows: int


@dataclass(frozen=True)
class Window:
    """A shuffle buffer: several pieces whose rows are shuffled together.

    After shuffling with `shuffle_seed`, if there is one, `rows` rows from position `start` on are used.
    """

    pieces: Sequence[Piece]
    epoch: int
    shuffle_seed: tuple[int, int, int] | None
    start: int
    rows: int

    @property
    def weight(self) -> int:
        """How many usual windows' memory this one takes. A file's row groups may have millions of rows."""
        return sum(piece.rows for piece in self.pieces) // WINDOW_ROWS

    def order(self) -> np.ndarray:
        """The numbers of the rows to use, among those of all the pieces, in the order of their use."""
        if self.shuffle_seed is None:
            return np.arange(self.start, self.start + self.rows)
        count = sum(piece.rows for piece in self.pieces)
        return np.random.default_rng(self.shuffle_seed).permutation(count)[self.start :][: self.rows]


def _runs(sizes: Sequence[int], at_least: int) -> Iterator[range]:
    """Splits positions into consecutive runs whose sizes reach `at_least`. Empty runs are left out."""
    start = total = 0
    for position, size in enumerate(sizes, start=1):
        total += size
        if total >= at_least or (total and position == len(sizes)):
            yield range(start, position)
            start, total = position, 0


class Reader:
    """Reads the schema's columns of a dataset as batches, decoding on `workers` threads."""

    def __init__(self, dataset: Dataset, schema: Schema, workers: int = 1) -> None:
        dataset.check_fits(schema)
        self._schema = replace(schema, allows_missing_labels=bool(dataset.missing_labels))
        self._rows = dataset.rows
        self.workers = workers
        self._files = OpenParquetFiles()
        self._pieces = []
        for part in dataset.parts:
            starts = [0, *itertools.accumulate(part.row_groups)]
            for run in _runs(part.row_groups, PIECE_ROWS):
                rows = starts[run.stop] - starts[run.start]
                self._pieces.append(Piece(part.path, list(run), starts[run.start], rows))
        self._first_window: tuple[Window, Future[Batch]] | None = None
        self._decoded: dict[tuple[Path, int], Batch] = {}

    def once(self, batch_size: int, max_batches: int | None = None) -> Generator[Batch, None, None]:
        """Yields one pass over the dataset in batches, unshuffled. The last batch can be short."""
        with closing(self.decode_ahead(self._pieces)) as blocks:
            yield from itertools.islice(rebatched(blocks, batch_size), max_batches)

    def begin(self, seed: int | None, start: int) -> None:
        """Starts reading the first window of `forever` in the background, while the caller sets up."""
        pool = ThreadPoolExecutor(1, thread_name_prefix="ctrforge-begin")
        window = next(self.windows(seed, start))
        self._first_window = window, pool.submit(self._join_in_parallel, window)
        pool.shutdown(wait=False)

    def forever(self, batch_size: int, seed: int | None, start: int = 0) -> Generator[Batch, None, None]:
        """Yields full batches endlessly, epoch after epoch, skipping the first `start` rows of that stream.

        A `seed` of None turns shuffling off.
        """
        with closing(self.read_ahead(self.windows(seed, start))) as windows:
            yield from rebatched(windows, batch_size)

    def windows(self, seed: int | None, start: int) -> Iterator[Window]:
        """Yields the windows of epoch after epoch, skipping the first `start` rows. It reads no data."""
        first_epoch, skip = divmod(start, self._rows)
        for epoch in itertools.count(first_epoch):
            pieces = self._pieces
            if seed is not None:
                pieces = [pieces[i] for i in np.random.default_rng([seed, epoch, 0]).permutation(len(pieces))]
            for number, run in enumerate(_runs([piece.rows for piece in pieces], WINDOW_ROWS), start=1):
                chosen = pieces[run.start : run.stop]
                rows = sum(piece.rows for piece in chosen)
                if skip < rows:
                    shuffle_seed = None if seed is None else (seed, epoch, number)
                    yield Window(chosen, epoch, shuffle_seed, skip, rows - skip)
                skip = max(0, skip - rows)

    def windows_of_range(self, seed: int | None, epoch: int, start: int, rows: int) -> Iterator[Window]:
        """Yields the windows that cover `rows` rows of one epoch, from its row `start` on."""
        windows = self.windows(seed, epoch * self._rows + start)
        while rows > 0:
            window = next(windows)
            yield replace(window, rows=min(window.rows, rows))
            rows -= window.rows

    def read_ahead(self, windows: Iterable[Window]) -> Generator[Batch, None, None]:
        """Yields each window's rows as `read` gives them, working on several windows at once."""
        return mapped_ahead(self.read, windows, self.workers, lambda window: window.weight)

    def read(self, window: Window) -> Batch:
        """Decodes and shuffles a window's rows."""
        rows = self.unshuffled(window)
        if window.shuffle_seed:
            rows = rows.take(window.order())
        else:
            rows = rows.slice(window.start, window.start + window.rows)
        return rows.expanded()

    def unshuffled(self, window: Window) -> Batch:
        """All rows of a window's pieces as one compact batch. `begin` may have read them already."""
        first = self._first_window
        if first and first[0] == window:
            self._first_window = None
            return first[1].result()
        return Batch.join([self._rows_in_epoch(piece, window.epoch) for piece in window.pieces])

    def _join_in_parallel(self, window: Window) -> Batch:
        """As `unshuffled`, but with a thread for each piece, because training is waiting to start."""
        with ThreadPoolExecutor(self.workers, thread_name_prefix="ctrforge-decode") as pool:
            blocks = pool.map(self._rows_in_epoch, window.pieces, itertools.repeat(window.epoch))
            return Batch.join(list(blocks))

    def _rows_in_epoch(self, piece: Piece, epoch: int) -> Batch:
        """A piece's rows in a given epoch, as a compact batch. A subclass may make them differ by epoch."""
        return self._cached(piece)

    def first_pieces(self, max_rows: int | None) -> list[Piece]:
        """The pieces that hold the dataset's first `max_rows` rows, or all rows, in the files' order."""
        pieces = []
        left = max_rows or self._rows
        for piece in self._pieces:
            if left > 0:
                pieces.append(replace(piece, rows=min(piece.rows, left)))
            left -= piece.rows
        return pieces

    def no_rows(self) -> Batch:
        """An empty batch with the schema's columns."""
        return self._decode(replace(self._pieces[0], row_groups=[])).expanded()

    def decode_ahead(self, pieces: Iterable[Piece]) -> Generator[Batch, None, None]:
        """Yields each piece as a batch, working on several pieces at once."""
        return mapped_ahead(self.decode, pieces, self.workers, lambda piece: piece.rows // WINDOW_ROWS)

    def decode(self, piece: Piece) -> Batch:
        """Reads one piece as a batch."""
        return self._cached(piece).expanded()

    def _cached(self, piece: Piece) -> Batch:
        """A piece as a compact batch. The pieces of a small dataset are kept once they are decoded."""
        batch = self._decoded.get((piece.path, piece.first_row)) or self._decode(piece)
        if self._rows <= WINDOW_ROWS:  # a small dataset is read many times, and fits in memory
            self._decoded[piece.path, piece.first_row] = batch
        return batch.slice(0, piece.rows)

    def _decode(self, piece: Piece) -> Batch:
        table = self._files.read(piece.path, piece.row_groups, self._schema.columns)
        return self._convert(table, Origin(str(piece.path), piece.first_row + 1))

    def _convert(self, table: pa.Table, origin: Origin) -> Batch:
        """Checks a piece's columns, and returns them as a compact batch."""
        return decode_compact(table, self._schema, origin)
