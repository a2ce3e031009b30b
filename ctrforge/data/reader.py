"""Streams a dataset as batches, decoding and shuffling ahead in the background.

An epoch visits the files' pieces in a random order, a window of several pieces at a time, and mixes the rows
within each window. The order depends on the random seed and the epoch alone.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ctrforge.data.batch import Batch, rebatched
from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode
from ctrforge.data.parquet import open_parquet
from ctrforge.data.schema import Schema
from ctrforge.runtime.prefetch import prefetched

PIECE_ROWS = 32_768
WINDOW_ROWS = 131_072


@dataclass(frozen=True)
class Piece:
    """Consecutive row groups of one file."""

    path: Path
    row_groups: Sequence[int]
    first_row: int
    rows: int


@dataclass(frozen=True)
class Window:
    """`rows` of some pieces, from `start` on, once the seed `mixing` has mixed them."""

    pieces: Sequence[Piece]
    epoch: int
    mixing: tuple[int, int, int] | None
    start: int
    rows: int


def _runs(sizes: Sequence[int], at_least: int) -> Iterator[range]:
    """Splits positions into consecutive runs whose sizes reach `at_least`. Empty runs are left out."""
    start = total = 0
    for position, size in enumerate(sizes, start=1):
        total += size
        if total >= at_least or (total and position == len(sizes)):
            yield range(start, position)
            start, total = position, 0


class Reader:
    def __init__(self, dataset: Dataset, schema: Schema, workers: int = 1) -> None:
        dataset.check_fits(schema)
        self._schema = schema
        self._rows = dataset.rows
        self._workers = workers
        self._pieces = []
        for part in dataset.parts:
            starts = [0, *itertools.accumulate(part.row_groups)]
            for run in _runs(part.row_groups, PIECE_ROWS):
                rows = starts[run.stop] - starts[run.start]
                self._pieces.append(Piece(part.path, list(run), starts[run.start], rows))
        self._begun: tuple[Window, Future[Batch]] | None = None
        self._decoded: dict[tuple[Path, int], Batch] = {}

    def once(self, batch_size: int, max_batches: int | None = None) -> Generator[Batch, None, None]:
        """Every row once, in the order of the files. The last batch can be short."""
        with closing(prefetched(map(self.decode, self._pieces))) as blocks:
            yield from itertools.islice(rebatched(blocks, batch_size), max_batches)

    def begin(self, seed: int | None, start: int) -> None:
        """Reads the first window of `forever` in the background, while the caller gets ready."""
        pool, window = (
            ThreadPoolExecutor(1, thread_name_prefix="ctrforge-begin"),
            next(self.windows(seed, start)),
        )
        self._begun = window, pool.submit(self._read, window)
        pool.shutdown(wait=False)

    def forever(self, batch_size: int, seed: int | None, start: int = 0) -> Generator[Batch, None, None]:
        """Full batches, epoch after epoch, from row `start` of that stream. No seed, no shuffling."""
        with closing(prefetched(map(self.read, self.windows(seed, start)))) as windows:
            yield from rebatched(windows, batch_size)

    def windows(self, seed: int | None, start: int) -> Iterator[Window]:
        first_epoch, skip = divmod(start, self._rows)
        for epoch in itertools.count(first_epoch):
            pieces = self._pieces
            if seed is not None:
                pieces = [pieces[i] for i in np.random.default_rng([seed, epoch, 0]).permutation(len(pieces))]
            for number, run in enumerate(_runs([piece.rows for piece in pieces], WINDOW_ROWS), start=1):
                chosen = pieces[run.start : run.stop]
                rows = sum(piece.rows for piece in chosen)
                if skip < rows:
                    yield Window(
                        chosen, epoch, None if seed is None else (seed, epoch, number), skip, rows - skip
                    )
                skip = max(0, skip - rows)

    def stretch(self, seed: int | None, epoch: int, start: int, rows: int) -> Iterator[Window]:
        """Those rows of one epoch."""
        windows = self.windows(seed, epoch * self._rows + start)
        while rows > 0:
            window = next(windows)
            yield replace(window, rows=min(window.rows, rows))
            rows -= window.rows

    def read(self, window: Window) -> Batch:
        begun, self._begun = self._begun, None
        return begun[1].result() if begun and begun[0] == window else self._read(window)

    def _read(self, window: Window) -> Batch:
        with ThreadPoolExecutor(self._workers, thread_name_prefix="ctrforge-decode") as pool:
            rows = Batch.join(list(pool.map(self._in_epoch, window.pieces, itertools.repeat(window.epoch))))
        if window.mixing:
            rows = rows.take(np.random.default_rng(window.mixing).permutation(len(rows)))
        return rows.slice(window.start, window.start + window.rows)

    def _in_epoch(self, piece: Piece, epoch: int) -> Batch:
        return self.decode(piece)

    def first_pieces(self, max_rows: int | None) -> list[Piece]:
        pieces, left = [], max_rows or self._rows
        for piece in self._pieces:
            if left > 0:
                pieces.append(replace(piece, rows=min(piece.rows, left)))
            left -= piece.rows
        return pieces

    def no_rows(self) -> Batch:
        return self._decode(replace(self._pieces[0], row_groups=[]))

    def decode(self, piece: Piece) -> Batch:
        batch = self._decoded.get((piece.path, piece.first_row)) or self._decode(piece)
        if self._rows <= WINDOW_ROWS:  # a small dataset is read many times, and fits in memory
            self._decoded[piece.path, piece.first_row] = batch
        return batch.slice(0, piece.rows)

    def _decode(self, piece: Piece) -> Batch:
        with open_parquet(piece.path) as file:
            table = file.read_row_groups(piece.row_groups, columns=self._schema.columns, use_threads=False)
        return decode(table, self._schema, Origin(str(piece.path), piece.first_row + 1))
