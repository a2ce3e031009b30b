"""Prefetches an iterator's next item on a background thread."""

import contextlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """Yields an iterator's items, producing the next one on a background thread while one is in use."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="ctrforge-prefetch")
    try:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
    finally:
        # The garbage collector may close this generator on the pool's thread, which can't join itself.
        with contextlib.suppress(RuntimeError):
            pool.shutdown()
