"""Divides reading among the ranks, without changing which rows make up a batch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np

from ctrforge.data.batch import Batch
from ctrforge.data.reader import Reader
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.errors import CtrforgeError
from ctrforge.metrics.stream import Scored
from ctrforge.runtime.prefetch import prefetched


def local_batches(
    group: ProcessGroup, reader: Reader, batch_size: int, seed: int | None, start: int
) -> Generator[Batch, None, None]:
    """Yields this rank's part of each batch that `reader.forever` would give.

    The ranks take turns to decode and shuffle a window of rows, and scatter its rows to the others.
    """
    local_size = batch_size // group.size

    def windows_to_scatter() -> Iterator[list[Batch | CtrforgeError]]:
        """Decodes the windows that fall to this rank, and yields each as one part for every rank."""
        position = 0
        for number, window in enumerate(reader.windows(seed, start)):
            if number % group.size == group.rank:
                owners = np.arange(position, position + window.rows) % batch_size // local_size
                try:
                    rows = reader.read(window)
                    yield [rows.take(np.flatnonzero(owners == rank)) for rank in range(group.size)]
                except CtrforgeError as error:  # every rank raises it, at the step that needs those rows
                    yield [error] * group.size
            position += window.rows

    def scattered_windows() -> Iterator[tuple[int, Batch | CtrforgeError]]:
        """For each window of shuffled rows, yields its total count of rows and this rank's part of them."""
        for number, window in enumerate(reader.windows(seed, start)):
            source = number % group.size
            yield window.rows, group.scatter_rows(next(local_windows) if source == group.rank else [], source)

    with (
        closing(prefetched(windows_to_scatter())) as local_windows,
        closing(prefetched(scattered_windows())) as arriving,
    ):
        parts: list[Batch] = []
        # Counted over all ranks, so that each fetches a window at the same step and none is left waiting.
        rows_ready = 0
        while True:
            while rows_ready < batch_size:
                count, part = next(arriving)
                if isinstance(part, CtrforgeError):
                    raise part
                parts.append(part)
                rows_ready += count
            rows = Batch.join(parts)
            yield rows.slice(0, local_size)
            parts, rows_ready = [rows.slice(local_size, len(rows))], rows_ready - batch_size


def score_on_all_ranks(
    group: ProcessGroup,
    score: Callable[[Batch], np.ndarray],
    reader: Reader,
    batch_size: int,
    max_rows: int | None,
) -> Iterator[Scored]:
    """Scores a dataset on all ranks together, and yields the results to rank 0 in the order of the files.

    In each round, every rank decodes and scores one piece of the files.
    """
    pieces = reader.first_pieces(max_rows)
    with closing(prefetched(map(reader.decode, pieces[group.rank :: group.size]))) as decoded:
        for first in range(0, len(pieces), group.size):
            rows = next(decoded, None) or reader.no_rows()
            longest = max(piece.rows for piece in pieces[first : first + group.size])
            starts = (min(start, len(rows)) for start in range(0, longest, batch_size))
            scores = [score(rows.slice(start, start + batch_size)) for start in starts]
            yield from group.gather([(rows.labels, np.concatenate(scores))] if len(rows) else [])
