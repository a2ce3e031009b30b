"""Divides reading among the ranks, without changing which rows make up a batch."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np

from ctrforge.data.batch import Batch, rebatched
from ctrforge.data.reader import Reader, Window
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.distributed.row_transfer import receive_batch, send_batches
from ctrforge.errors import CtrforgeError
from ctrforge.metrics.stream import Scored
from ctrforge.runtime.prefetch import mapped_ahead, prefetched


def local_batches(
    group: ProcessGroup, reader: Reader, batch_size: int, seed: int | None, start: int
) -> Generator[Batch, None, None]:
    """Yields this rank's part of each batch that `reader.forever` would give.

    The windows of rows fall to the ranks in turn. Each rank decodes and shuffles several of its own at once,
    and scatters their rows to the others.
    """
    local_size = batch_size // group.size

    def local_windows() -> Iterator[tuple[Window, int]]:
        """Yields the windows that fall to this rank, each with the position of its first row in a batch."""
        position = 0
        for number, window in enumerate(reader.windows(seed, start)):
            if number % group.size == group.rank:
                yield window, position % batch_size
            position += window.rows

    def divide(placed: tuple[Window, int]) -> list[Batch] | CtrforgeError:
        """Decodes and shuffles a window, and returns it as one compact part for every rank."""
        window, position = placed
        try:
            rows = reader.unshuffled(window)
        except CtrforgeError as error:  # every rank raises it, at the step that needs those rows
            return error
        owners = np.resize(np.roll(np.arange(batch_size) // local_size, -position), window.rows)
        order = window.order()
        return [rows.take(order[owners == rank]) for rank in range(group.size)]

    def scattered_windows() -> Iterator[tuple[int, Batch | CtrforgeError]]:
        """For each window of shuffled rows, yields its total count of rows and this rank's part of them."""
        for number, window in enumerate(reader.windows(seed, start)):
            source = number % group.size
            part = _send(group, next(divided)) if source == group.rank else _receive(group, source)
            yield window.rows, part.expanded() if isinstance(part, Batch) else part

    with (
        closing(
            mapped_ahead(divide, local_windows(), reader.workers, lambda each: each[0].weight)
        ) as divided,
        closing(prefetched(scattered_windows())) as arriving,
    ):
        parts: deque[Batch] = deque()
        batches = rebatched(iter(parts.popleft, None), local_size)
        # Counted over all ranks, so that each fetches a window at the same step and none is left waiting.
        rows_ready = 0
        while True:
            while rows_ready < batch_size:
                count, part = next(arriving)
                if isinstance(part, CtrforgeError):
                    raise part
                parts.append(part)
                rows_ready += count
            yield next(batches)
            rows_ready -= batch_size


def _send(group: ProcessGroup, parts: list[Batch] | CtrforgeError) -> Batch | CtrforgeError:
    """Sends the other ranks their parts of a window, or its error, and returns this rank's own."""
    others = [rank for rank in range(group.size) if rank != group.rank]
    if isinstance(parts, CtrforgeError):
        send_batches(dict.fromkeys(others), group.rows_group)
        return group.scatter_rows([parts] * group.size, group.rank)
    send_batches({rank: parts[rank] for rank in others}, group.rows_group)
    return parts[group.rank]


def _receive(group: ProcessGroup, source: int) -> Batch | CtrforgeError:
    part = receive_batch(source, group.rows_group)
    return group.scatter_rows([], source) if part is None else part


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
    with closing(reader.decode_ahead(pieces[group.rank :: group.size])) as decoded:
        for first in range(0, len(pieces), group.size):
            rows = next(decoded, None) or reader.no_rows()
            longest = max(piece.rows for piece in pieces[first : first + group.size])
            starts = (min(start, len(rows)) for start in range(0, longest, batch_size))
            scores = [score(rows.slice(start, start + batch_size)) for start in starts]
            yield from group.gather([(rows.labels, np.concatenate(scores))] if len(rows) else [])
