"""Prefetches an iterator's next item on a background thread."""

import contextlib
import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ctrforge.errors import SettingsError

T = TypeVar("T")


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """Yields an iterator's items, producing the next one on a background thread while one is in use."""
    process = os.getpid()
    pool = ThreadPoolExecutor(1, thread_name_prefix="ctrforge-prefetch")
    try:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
            if os.getpid() != process:  # the pool's thread stayed in the parent
                raise SettingsError(
                    "this process was forked while its parent was reading batches, and can't go on reading.",
                    "Begin reading after the fork, or start the process with multiprocessing's spawn method.",
                )
    finally:
        # The garbage collector may close this generator on the pool's thread, which can't join itself.
        with contextlib.suppress(RuntimeError):
            pool.shutdown()
