"""Overlaps producing a stream with consuming it."""

import contextlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, each made on a background thread while the one before it is in use."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="ctrforge-prefetch")
    try:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
    finally:
        # The collector may close an abandoned stream on that very thread, which can't wait for itself.
        with contextlib.suppress(RuntimeError):
            pool.shutdown()
