"""Finds keys in a table's key file, which may be larger than memory.

A bucket holds only a row's number + 1, or 0 if it is free, and the key is read from the file. An index
beyond one shard is built a shard at a time, into a temporary file. A file in a mounted bucket is first copied
to the local disk, because there each read that misses the page cache is a request over the network.
"""

import math
import shutil
import tempfile
from pathlib import Path

import numpy as np

from ctrforge.io.paths import is_on_mount, writing
from ctrforge.jit.decorators import inline, parallel, prange, serial
from ctrforge.jit.intrinsics import prefetch
from ctrforge.jit.simd import move
from ctrforge.log import log
from ctrforge.store.weights import TableRows, expect_scattered_reads, mapped_file, release_pages

KEYS_PER_SHARD = 1 << 24
_KEYS_PER_PIECE = 1 << 20
_BYTES_PER_COPY = 1 << 26
_GROUP = 64


@inline
def _hashes(key: int, shards: int) -> tuple[int, np.uint64]:
    """The key's shard, and 32 other bits."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    bits ^= bits >> np.uint64(32)
    return _scaled(bits >> np.uint64(32), shards), bits & np.uint64(0xFFFFFFFF)


@inline
def _scaled(bits: np.uint64, count: int) -> int:
    return int(np.int64(bits * np.uint64(count) >> np.uint64(32)))


@serial
def _count(keys: np.ndarray, counts: np.ndarray) -> None:
    for key in keys:
        counts[_hashes(key, len(counts))[0]] += 1


@serial
def _insert(keys: np.ndarray, first_row: int, shard: int, shards: int, buckets: np.ndarray) -> None:
    """Backwards, so that a search meets the last of equal keys first."""
    for i in range(len(keys) - 1, -1, -1):
        own, bits = _hashes(keys[i], shards)
        if own == shard:
            bucket = _scaled(bits, len(buckets))
            while buckets[bucket]:
                bucket = bucket + 1 if bucket + 1 < len(buckets) else 0
            buckets[bucket] = first_row + i + 1


@parallel
def _find(
    buckets: np.ndarray, starts: np.ndarray, stored: np.ndarray, keys: np.ndarray, rows: np.ndarray
) -> None:
    for group in prange(-(-len(keys) // _GROUP)):
        first = int(np.int64(group)) * _GROUP
        last = min(first + _GROUP, len(keys))
        # A search misses the cache twice in turn. A group of them can wait for each together.
        for i in range(first, last):
            shard, bits = _hashes(keys[i], len(starts) - 1)
            rows[i] = starts[shard] + _scaled(bits, starts[shard + 1] - starts[shard])
            prefetch(buckets, rows[i])
        for i in range(first, last):
            prefetch(stored, np.int64(buckets[rows[i]]) - 1)
        for i in range(first, last):
            bucket = rows[i]
            while buckets[bucket] and stored[buckets[bucket] - 1] != keys[i]:
                shard = _hashes(keys[i], len(starts) - 1)[0]
                bucket = bucket + 1 if bucket + 1 < starts[shard + 1] else starts[shard]
            rows[i] = np.int64(buckets[bucket]) - 1


@parallel
def _take(vectors: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> None:
    width = taken.shape[1]
    for i in prange(len(rows)):
        prefetch(vectors, rows[min(int(np.int64(i)) + _GROUP // 4, len(rows) - 1)] * width)
        if rows[i] >= 0:
            move(vectors, rows[i] * width, taken, np.int64(i) * width, width, False)
        else:
            for j in range(width):
                taken[i, j] = 0


def _read_only(array: np.ndarray) -> np.ndarray:
    """One type, so one compiled kernel."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _off_the_mount(array: np.ndarray) -> np.ndarray:
    """The array itself or, if it is mapped from a mounted bucket, a copy mapped from a temporary file."""
    source, folder = mapped_file(array), Path(tempfile.gettempdir())
    if source is None or not is_on_mount(source):
        return array
    if 2 * array.nbytes > shutil.disk_usage(folder).free:  # the index and the output need room too
        log.warning(
            f"{folder} has no room for a copy of {source}, so its rows are read from the bucket, which is "
            "slow. Point $TMPDIR at a larger disk; on Vertex AI, raise --disk_size_gb."
        )
        return array
    with writing(folder), tempfile.TemporaryFile(prefix="ctrforge-") as file:
        for piece in np.array_split(array.reshape(-1), 1 + array.nbytes // _BYTES_PER_COPY):
            file.write(piece.data)
            release_pages(array)
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "r", shape=array.shape))


class StoredKeys:
    def __init__(self, keys: np.ndarray) -> None:
        self._keys = _read_only(_off_the_mount(keys))
        counts = np.zeros(math.ceil(max(len(keys), 1) / KEYS_PER_SHARD), np.int64)
        _count(self._keys, counts)
        self._starts = np.r_[0, np.cumsum(2 * counts + 1)]
        self._dtype = np.uint32 if len(keys) < 2**32 else np.int64
        self._buckets = _read_only(self._shard(0) if len(counts) == 1 else self._shards_on_disk())
        expect_scattered_reads(self._keys)

    def _shard(self, shard: int) -> np.ndarray:
        buckets = np.zeros(self._starts[shard + 1] - self._starts[shard], self._dtype)
        for start in reversed(range(0, len(self._keys), _KEYS_PER_PIECE)):
            piece = _read_only(self._keys[start : start + _KEYS_PER_PIECE].copy())  # a disk reads forwards
            _insert(piece, start, shard, len(self._starts) - 1, buckets)
        return buckets

    def _shards_on_disk(self) -> np.ndarray:
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile(prefix="ctrforge-") as file:
            for shard in range(len(self._starts) - 1):
                file.write(self._shard(shard).data)
            file.flush()
            return expect_scattered_reads(np.asarray(np.memmap(file, self._dtype, "r")))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1. Of equal keys, the last counts."""
        rows = np.empty(len(keys), np.int64)
        _find(self._buckets, self._starts, self._keys, _read_only(keys), rows)
        return rows


class StoredVectors:
    """A table that is only read, wherever its rows lie."""

    def __init__(self, rows: TableRows) -> None:
        self._index = StoredKeys(rows.keys)
        self._vectors = _read_only(expect_scattered_reads(_off_the_mount(rows.vectors)))

    def of(self, keys: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Zeros for a key that the table lacks."""
        out = np.empty((len(keys), self._vectors.shape[1]), np.float32) if out is None else out
        _take(self._vectors, self._index.find(keys), out)
        return out
