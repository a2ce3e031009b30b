"""Memory for a table's rows. Linux enlarges it without a copy, and unwritten pages cost nothing."""

import contextlib
import mmap

import numpy as np

_HUGE_PAGE = 2 << 20


def _rounded(size: int) -> int:
    """Only whole huge pages stay whole when they move."""
    return size if size < _HUGE_PAGE else -(-size // _HUGE_PAGE) * _HUGE_PAGE


def _as_huge(pages: mmap.mmap) -> mmap.mmap:
    """That speeds up scattered reads."""
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def new_pages(size: int, start: np.ndarray) -> mmap.mmap:
    """At least `size` bytes, which begin with a copy of `start`."""
    pages = _as_huge(mmap.mmap(-1, _rounded(size), flags=mmap.MAP_PRIVATE))
    np.frombuffer(pages, start.dtype, start.size)[:] = start.reshape(-1)
    return pages


def enlarged(pages: mmap.mmap, size: int) -> mmap.mmap:
    try:
        pages.resize(_rounded(size))
    except (BufferError, SystemError, AttributeError, OSError):  # an array views them, or this isn't Linux
        return new_pages(size, np.frombuffer(pages, np.uint8))
    return pages
