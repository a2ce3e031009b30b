"""Works ahead of a consumer on background threads, and keeps the order of the results."""

import collections
import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ctrforge.errors import SettingsError

T = TypeVar("T")
R = TypeVar("R")


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """Yields an iterator's items, producing the next one on a background thread while one is in use."""
    with _threads(1) as (pool, check_not_forked):
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
            check_not_forked()


def mapped_ahead(
    function: Callable[[T], R], items: Iterable[T], workers: int, weight: Callable[[T], float] = lambda _: 1
) -> Generator[R, None, None]:
    """Yields `function(item)` for each item in order, while up to `workers` threads work on the next items.

    An item whose `weight` is above 1 counts as that many, so that large items don't fill the memory.
    `items` is read on the caller's thread.
    """
    with _threads(workers) as (pool, check_not_forked):
        pending: collections.deque[tuple[Future[R], float]] = collections.deque()
        try:
            for item in items:
                pending.append((pool.submit(function, item), max(weight(item), 1)))
                del item  # so that its memory is freed as soon as the function is done with it
                while sum(own for _, own in pending) - pending[0][1] >= workers:
                    yield pending.popleft()[0].result()
                    check_not_forked()
            while pending:
                yield pending.popleft()[0].result()
                check_not_forked()
        finally:
            for future, _ in pending:
                future.cancel()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[tuple[ThreadPoolExecutor, Callable[[], None]]]:
    """Yields a pool, and a function that raises in a forked process, which lacks the pool's threads."""
    process = os.getpid()
    pool = ThreadPoolExecutor(count, thread_name_prefix="ctrforge-prefetch")

    def check_not_forked() -> None:
        if os.getpid() != process:
            raise SettingsError(
                "this process was forked while its parent was reading batches, and can't go on reading.",
                "Begin reading after the fork, or start the process with multiprocessing's spawn method.",
            )

    try:
        yield pool, check_not_forked
    finally:
        # The garbage collector may close a generator on the pool's thread, which can't join itself.
        with contextlib.suppress(RuntimeError):
            pool.shutdown()
