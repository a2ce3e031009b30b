"""A read-only hash index over a saved embedding table's key file, which may be larger than memory.

The index uses linear probing. A hash bucket holds only a row's number + 1, or 0 if it is empty, and the key
is read from the file. An index of several shards is built one shard at a time, into a temporary file. A file
on a Cloud Storage mount is first copied to the local disk, because on the mount each read that misses the
page cache is a request over the network.
"""

import math
import shutil
import tempfile
from pathlib import Path

import numpy as np

from ctrforge.io.paths import is_on_mount, writing
from ctrforge.jit.decorators import inline, parallel, prange, serial
from ctrforge.jit.intrinsics import prefetch
from ctrforge.jit.simd import LANES, load, move, splat, store
from ctrforge.log import log
from ctrforge.store.weights import TableRows, expect_scattered_reads, mapped_file, release_pages

KEYS_PER_SHARD = 1 << 24
# In place of a position, for a slot that pools all ids of its column.
WHOLE_BAG = -1
_KEYS_PER_PIECE = 1 << 20
_BYTES_PER_COPY = 1 << 26
_PREFETCH_GROUP = 64


@inline
def _shard_and_hash(key: int, shards: int) -> tuple[int, np.uint64]:
    """Hashes a key to its shard's number, and to 32 further bits that choose its bucket."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    bits ^= bits >> np.uint64(32)
    return _reduce_range(bits >> np.uint64(32), shards), bits & np.uint64(0xFFFFFFFF)


@inline
def _reduce_range(bits: np.uint64, count: int) -> int:
    """Maps a 32-bit hash to a number below `count`, without a division."""
    return int(np.int64(bits * np.uint64(count) >> np.uint64(32)))


@serial
def _count_by_shard(keys: np.ndarray, counts: np.ndarray) -> None:
    """Adds to `counts` the number of keys that hash to each shard."""
    for key in keys:
        counts[_shard_and_hash(key, len(counts))[0]] += 1


@serial
def _insert(keys: np.ndarray, first_row: int, shard: int, shards: int, buckets: np.ndarray) -> None:
    """Inserts into one shard's `buckets` the rows of those keys that hash to that shard.

    Keys are inserted backwards, so that a search finds the last of several equal keys.
    """
    for i in range(len(keys) - 1, -1, -1):
        key_shard, bits = _shard_and_hash(keys[i], shards)
        if key_shard == shard:
            bucket = _reduce_range(bits, len(buckets))
            while buckets[bucket]:
                bucket = bucket + 1 if bucket + 1 < len(buckets) else 0
            buckets[bucket] = first_row + i + 1


@inline
def _find_group(
    buckets: np.ndarray,
    starts: np.ndarray,
    stored: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    first: int,
) -> None:
    """Finds the rows of one group of keys, from `keys[first]` on."""
    last = min(first + _PREFETCH_GROUP, len(keys))
    # A search has two cache misses, for the bucket and then the key. Prefetching overlaps a group's.
    for i in range(first, last):
        shard, bits = _shard_and_hash(keys[i], len(starts) - 1)
        rows[i] = starts[shard] + _reduce_range(bits, starts[shard + 1] - starts[shard])
        prefetch(buckets, rows[i])
    for i in range(first, last):
        prefetch(stored, np.int64(buckets[rows[i]]) - 1)
    for i in range(first, last):
        bucket = rows[i]
        while buckets[bucket] and stored[buckets[bucket] - 1] != keys[i]:
            shard = _shard_and_hash(keys[i], len(starts) - 1)[0]
            bucket = bucket + 1 if bucket + 1 < starts[shard + 1] else starts[shard]
        rows[i] = np.int64(buckets[bucket]) - 1


@parallel
def _find(
    buckets: np.ndarray, starts: np.ndarray, stored: np.ndarray, keys: np.ndarray, rows: np.ndarray
) -> None:
    """Writes each key's row in `stored` to `rows`, or -1. `starts` has each shard's first bucket."""
    for group in prange(-(-len(keys) // _PREFETCH_GROUP)):
        _find_group(buckets, starts, stored, keys, rows, int(np.int64(group)) * _PREFETCH_GROUP)


@inline
def _repeats(bags: np.ndarray, row: int, column: int) -> bool:
    """Whether a row has the very same bag as the first row."""
    return (
        row > 0 and bags[row, column, 0] == bags[0, column, 0] and bags[row, column, 1] == bags[0, column, 1]
    )


@inline
def _span(bags: np.ndarray, row: int, column: int, position: int) -> tuple[int, int]:
    """The start and the end of the ids that a slot reads: a whole bag, or one item counted from its end."""
    start, end = bags[row, column, 0], bags[row, column, 1]
    if position == WHOLE_BAG:
        return start, end
    return max(start, end - position - 1), max(start, end - position)


@serial
def _pool(
    index: tuple[np.ndarray, np.ndarray, np.ndarray],
    vectors: np.ndarray,
    bags: np.ndarray,
    ids: np.ndarray,
    slots: np.ndarray,
    is_mean: bool,
    out: np.ndarray,
) -> None:
    """Writes the sum or the mean of each bag's vectors to `out[row, slot]`, on one thread."""
    count = 0
    for row in range(len(bags)):
        for slot, column in enumerate(slots[0]):
            start, end = _span(bags, row, column, slots[2, slot])
            count += 0 if _repeats(bags, row, column) else end - start
    keys, found = np.empty(count, np.int64), np.empty(count, np.int64)
    key = 0
    for row in range(len(bags)):
        for slot, column in enumerate(slots[0]):
            if not _repeats(bags, row, column):
                start, end = _span(bags, row, column, slots[2, slot])
                for position in range(start, end):
                    keys[key] = ids[position] + slots[1, slot]
                    key += 1
    for first in range(0, count, _PREFETCH_GROUP):
        _find_group(index[0], index[1], index[2], keys, found, first)
    width = vectors.shape[1]
    key = 0
    for row in range(len(bags)):
        for slot, column in enumerate(slots[0]):
            start, end = _span(bags, row, column, slots[2, slot])
            size = end - start
            is_repeat = _repeats(bags, row, column)
            for j in range(0, width, LANES):
                total = load(out, slot * width + j, width - j) if is_repeat else splat(0)
                for each in range(key, key if is_repeat else key + size):
                    prefetch(vectors, found[min(each + _PREFETCH_GROUP // 4, count - 1)] * width)
                    if found[each] >= 0:
                        total = total + load(vectors, found[each] * width + j, width - j)
                if is_mean and size > 1 and not is_repeat:
                    total = total / splat(size)
                store(out, (row * slots.shape[1] + slot) * width + j, total, width - j)
            key += 0 if is_repeat else size


@parallel
def _gather(vectors: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Copies the vectors at `rows` to `out`. A row of -1 gives zeros."""
    width = out.shape[1]
    for i in prange(len(rows)):
        prefetch(vectors, rows[min(int(np.int64(i)) + _PREFETCH_GROUP // 4, len(rows) - 1)] * width)
        if rows[i] >= 0:
            move(vectors, rows[i] * width, out, np.int64(i) * width, width, False)
        else:
            for j in range(width):
                out[i, j] = 0


def _read_only(array: np.ndarray) -> np.ndarray:
    """A contiguous, read-only view, so that numba compiles one kernel for mapped and other arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _on_local_disk(array: np.ndarray) -> np.ndarray:
    """Copies an array that is mapped from a Cloud Storage mount to a temporary file, and maps that file.

    Any other array is returned as it is.
    """
    source = mapped_file(array)
    if source is None or not is_on_mount(source):
        return array
    folder = Path(tempfile.gettempdir())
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
    """A hash index that finds the row of a key in a saved table's array of keys."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = _read_only(_on_local_disk(keys))
        counts = np.zeros(math.ceil(max(len(keys), 1) / KEYS_PER_SHARD), np.int64)
        _count_by_shard(self._keys, counts)
        self._starts = np.r_[0, np.cumsum(2 * counts + 1)]
        self._dtype = np.uint32 if len(keys) < 2**32 else np.int64
        self._buckets = _read_only(self._build_shard(0) if len(counts) == 1 else self._build_shards_on_disk())
        expect_scattered_reads(self._keys)

    def _build_shard(self, shard: int) -> np.ndarray:
        """Builds one shard's hash buckets in memory, in one pass over all keys."""
        buckets = np.zeros(self._starts[shard + 1] - self._starts[shard], self._dtype)
        for start in reversed(range(0, len(self._keys), _KEYS_PER_PIECE)):
            # `_insert` walks backwards, which is slow on a disk. The copy reads the file forwards.
            piece = _read_only(self._keys[start : start + _KEYS_PER_PIECE].copy())
            _insert(piece, start, shard, len(self._starts) - 1, buckets)
        return buckets

    def _build_shards_on_disk(self) -> np.ndarray:
        """Writes the hash buckets of all shards to a temporary file, and maps that file."""
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile(prefix="ctrforge-") as file:
            for shard in range(len(self._starts) - 1):
                file.write(self._build_shard(shard).data)
            file.flush()
            return expect_scattered_reads(np.asarray(np.memmap(file, self._dtype, "r")))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The buckets, each shard's first bucket, and the keys, as the kernels take them."""
        return self._buckets, self._starts, self._keys

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, or -1 for an absent key. A key that is stored twice gives its last row."""
        rows = np.empty(len(keys), np.int64)
        _find(*self.arrays, _read_only(keys), rows)
        return rows


class StoredVectors:
    """A read-only embedding table for scoring, whose rows may be in memory or mapped from a file."""

    def __init__(self, rows: TableRows) -> None:
        self._index = StoredKeys(rows.keys)
        self._vectors = _read_only(expect_scattered_reads(_on_local_disk(rows.vectors)))

    def of(self, keys: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Looks up the vector of each key. A key that the table lacks gives zeros."""
        out = np.empty((len(keys), self._vectors.shape[1]), np.float32) if out is None else out
        _gather(self._vectors, self._index.find(keys), out)
        return out

    def pooled(self, bags: np.ndarray, ids: np.ndarray, slots: np.ndarray, is_mean: bool) -> np.ndarray:
        """Looks up and pools bags of ids on the calling thread. Returns `[rows, slots, width]`.

        `bags[row, column]` holds the start and the end of a bag in `ids`. `slots[0]` has each slot's column,
        `slots[1]` its offset, and `slots[2]` the position of its one item from the end, or `WHOLE_BAG`. A bag
        that all rows share is looked up once.
        """
        out = np.empty((len(bags), slots.shape[1], self._vectors.shape[1]), np.float32)
        _pool(self._index.arrays, self._vectors, bags, ids, slots, is_mean, out)
        return out
