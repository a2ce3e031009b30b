"""Streams a dataset as batches, decoding and shuffling ahead in the background.

An epoch visits the files' pieces in a random order, a window of several pieces at a time, and mixes the rows
within each window. The order depends on the random seed and the epoch alone.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctrforge.data.batch import Batch, rebatched
from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode
from ctrforge.data.parquet import open_parquet
from ctrforge.data.schema import Schema
from ctrforge.prefetch import prefetched

PIECE_ROWS = 32_768
WINDOW_ROWS = 131_072


@dataclass(frozen=True)
class _Piece:
    """Consecutive row groups of one file."""

    path: Path
    row_groups: Sequence[int]
    first_row: int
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
                self._pieces.append(_Piece(part.path, list(run), starts[run.start], rows))
        self._decoded: dict[tuple[Path, int], Batch] = {}

    def once(self, batch_size: int, max_batches: int | None = None) -> Generator[Batch, None, None]:
        """Every row once, in the order of the files. The last batch can be short."""
        with closing(prefetched(map(self._decode, self._pieces))) as blocks:
            yield from itertools.islice(rebatched(blocks, batch_size), max_batches)

    def forever(self, batch_size: int, seed: int | None, start: int = 0) -> Generator[Batch, None, None]:
        """Full batches, epoch after epoch, from row `start` of that stream. No seed, no shuffling."""
        with (
            ThreadPoolExecutor(self._workers, thread_name_prefix="ctrforge-decode") as pool,
            closing(prefetched(self._windows(pool, seed, start))) as windows,
        ):
            yield from rebatched(windows, batch_size)

    def _windows(self, pool: ThreadPoolExecutor, seed: int | None, start: int) -> Iterator[Batch]:
        first_epoch, skip = divmod(start, self._rows)
        for epoch in itertools.count(first_epoch):
            pieces = self._pieces
            if seed is not None:
                pieces = [pieces[i] for i in np.random.default_rng([seed, epoch, 0]).permutation(len(pieces))]
            for number, run in enumerate(_runs([piece.rows for piece in pieces], WINDOW_ROWS), start=1):
                chosen = pieces[run.start : run.stop]
                rows = sum(piece.rows for piece in chosen)
                if skip < rows:
                    window = Batch.join(list(pool.map(self._decode, chosen)))
                    if seed is not None:
                        window = window.take(np.random.default_rng([seed, epoch, number]).permutation(rows))
                    yield window.slice(skip, rows)
                skip = max(0, skip - rows)

    def _decode(self, piece: _Piece) -> Batch:
        if (piece.path, piece.first_row) in self._decoded:
            return self._decoded[piece.path, piece.first_row]
        with open_parquet(piece.path) as file:
            table = file.read_row_groups(piece.row_groups, columns=self._schema.columns, use_threads=False)
        batch = decode(table, self._schema, Origin(str(piece.path), piece.first_row + 1))
        if self._rows <= WINDOW_ROWS:  # a small dataset is read many times, and fits in memory
            self._decoded[piece.path, piece.first_row] = batch
        return batch
