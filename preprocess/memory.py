"""Divides a memory limit among the parts of a job."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ctrforge.errors import SettingsError

MEBIBYTE = 1 << 20
LEAST_LIMIT = 700 * MEBIBYTE
# Python with its libraries, and the blocks on their way to the files.
_FIXED = 400 * MEBIBYTE
_PER_WORKER = 100 * MEBIBYTE


@dataclass(frozen=True)
class Budget:
    workers: int
    # For counts in memory, which are briefly held twice as they grow or are sorted.
    counts: int
    merging: int
    indexes: int

    @classmethod
    def of(cls, limit: int | None, workers: int) -> "Budget":
        free = (limit or max(_machine_bytes() // 2, LEAST_LIMIT)) - _FIXED
        workers = max(min(workers, free // 3 // _PER_WORKER), 1)
        free -= workers * _PER_WORKER
        return cls(workers, counts=free // 2, merging=free, indexes=2 * free // 3)


def parse_limit(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise SettingsError(f"--memory_limit must be a size such as 8GB or 800MiB, not {text!r}.")
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if size < LEAST_LIMIT:
        raise SettingsError(f"--memory_limit must be at least {LEAST_LIMIT // MEBIBYTE}MiB, not {text!r}.")
    return size


def _machine_bytes(limit_file: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(size, int(limit_file.read_text()))
    except (OSError, ValueError):  # no control group, or a limit of "max"
        return size


def release_memory() -> None:
    """Allocators keep what was freed, and the next stage may use another."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
