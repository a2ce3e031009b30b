"""Divides a memory limit among the stages of preprocessing."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ctrforge.errors import SettingsError

MEBIBYTE = 1 << 20
MIN_LIMIT = 700 * MEBIBYTE
# The memory of Python, its libraries, and the blocks that are waiting to be written.
_BASE_BYTES = 400 * MEBIBYTE
_BYTES_PER_WORKER = 100 * MEBIBYTE


@dataclass(frozen=True)
class Budget:
    """How many workers fit in a memory limit, and how many bytes each stage of preprocessing may use."""

    workers: int
    # Bytes for value counts during fitting. Counts are briefly held twice as they grow or are sorted.
    counts: int
    # Bytes for DuckDB, when it merges counts that were spilled to disk.
    merging: int
    # Bytes for the vocabularies' hash tables during transforming.
    indexes: int

    @classmethod
    def of(cls, limit: int | None, workers: int) -> "Budget":
        """The budget for up to `workers` workers in `limit` bytes, or in half of the machine's memory."""
        free = (limit or max(_machine_bytes() // 2, MIN_LIMIT)) - _BASE_BYTES
        workers = max(min(workers, free // 3 // _BYTES_PER_WORKER), 1)
        free -= workers * _BYTES_PER_WORKER
        return cls(workers, counts=free // 2, merging=free, indexes=2 * free // 3)


def parse_limit(text: str) -> int:
    """Converts the text of --memory_limit, such as 8GB or 800MiB, to bytes."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise SettingsError(f"--memory_limit must be a size such as 8GB or 800MiB, not {text!r}.")
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if size < MIN_LIMIT:
        raise SettingsError(f"--memory_limit must be at least {MIN_LIMIT // MEBIBYTE}MiB, not {text!r}.")
    return size


def _machine_bytes(limit_file: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    """The machine's physical memory, or the container's limit if that is lower."""
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(size, int(limit_file.read_text()))
    except (OSError, ValueError):  # no control group, or a limit of "max"
        return size


def release_memory() -> None:
    """Returns freed memory to the operating system.

    Arrow's allocator and malloc each keep what was freed, and the next stage may use the other one.
    """
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
