"""Mapped memory for a table's rows. Linux enlarges it without a copy, and unwritten pages cost nothing."""

import contextlib
import mmap

import numpy as np

_HUGE_PAGE = 2 << 20


def _rounded(size: int) -> int:
    """Rounds a large size up to whole huge pages, because only those stay huge when memory moves."""
    return size if size < _HUGE_PAGE else -(-size // _HUGE_PAGE) * _HUGE_PAGE


def _with_huge_pages(pages: mmap.mmap) -> mmap.mmap:
    """Asks the system to back the memory with huge pages, which speed up scattered reads."""
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def new_pages(size: int, start: np.ndarray) -> mmap.mmap:
    """Allocates at least `size` bytes, which begin with a copy of `start`."""
    pages = _with_huge_pages(mmap.mmap(-1, _rounded(size), flags=mmap.MAP_PRIVATE))
    np.frombuffer(pages, start.dtype, start.size)[:] = start.reshape(-1)
    return pages


def enlarged(pages: mmap.mmap, size: int) -> mmap.mmap:
    """Returns at least `size` bytes that begin with the content of `pages`, copying only if it must."""
    try:
        pages.resize(_rounded(size))
    except (BufferError, SystemError, AttributeError, OSError):  # an array views it, or this isn't Linux
        return new_pages(size, np.frombuffer(pages, np.uint8))
    return pages
