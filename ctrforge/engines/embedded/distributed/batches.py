"""Divides reading among the ranks, without changing which rows make up a batch."""

from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from ctrforge.data.batch import Batch
from ctrforge.data.reader import Reader
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.network import Network
from ctrforge.errors import CtrforgeError
from ctrforge.metrics.stream import Scored
from ctrforge.runtime.prefetch import prefetched


def own_batches(
    group: ProcessGroup, reader: Reader, batch_size: int, seed: int | None, start: int
) -> Generator[Batch, None, None]:
    """This rank's part of each of `reader.forever`'s batches.

    The ranks take turns to decode and mix a window, and deal its rows out.
    """
    share = batch_size // group.size

    def windows_to_deal() -> Iterator[list[Batch | CtrforgeError]]:
        position = 0
        for number, window in enumerate(reader.windows(seed, start)):
            if number % group.size == group.rank:
                owners = np.arange(position, position + window.rows) % batch_size // share
                try:
                    rows = reader.read(window)
                    yield [rows.take(np.flatnonzero(owners == rank)) for rank in range(group.size)]
                except CtrforgeError as error:  # every rank raises it, at the step that needs those rows
                    yield [error] * group.size
            position += window.rows

    def dealt() -> Iterator[tuple[int, Batch | CtrforgeError]]:
        for number, window in enumerate(reader.windows(seed, start)):
            dealer = number % group.size
            yield window.rows, group.scatter_rows(next(own_windows) if dealer == group.rank else [], dealer)

    with closing(prefetched(windows_to_deal())) as own_windows, closing(prefetched(dealt())) as arriving:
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
            yield rows.slice(0, share)
            parts, rows_ready = [rows.slice(share, len(rows))], rows_ready - batch_size


def scored_together(
    group: ProcessGroup, network: Network, reader: Reader, batch_size: int, max_rows: int | None
) -> Iterator[Scored]:
    """In each round every rank scores one piece of the files. The leader gets them all, in order."""
    pieces = reader.first_pieces(max_rows)
    with closing(prefetched(map(reader.decode, pieces[group.rank :: group.size]))) as own:
        for first in range(0, len(pieces), group.size):
            rows = next(own, None) or reader.no_rows()
            longest = max(piece.rows for piece in pieces[first : first + group.size])
            starts = (min(start, len(rows)) for start in range(0, longest, batch_size))
            scores = [network.scores(rows.slice(start, start + batch_size)) for start in starts]
            yield from group.gather([(rows.labels, np.concatenate(scores))] if len(rows) else [])
