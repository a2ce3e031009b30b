"""Hashing of int64 keys: the key-to-row index, a batch's distinct keys, and initial rows."""

import numpy as np

from ctrforge.jit.decorators import inline, parallel, prange, serial
from ctrforge.jit.intrinsics import prefetch

# An index is a power-of-two count of [key, row + 1] buckets, probed linearly. Row + 1 of 0 marks a free one.

# How many keys ahead a bucket is asked for.
_AHEAD = 16


@inline
def _mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def _home(key: int, bucket_count: int) -> int:
    return int(np.int64(_mix(np.uint64(key)) & np.uint64(bucket_count - 1)))


@inline
def _bucket_of(buckets: np.ndarray, key: int) -> int:
    bucket = _home(key, len(buckets))
    while buckets[bucket, 1] != 0 and buckets[bucket, 0] != key:
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@parallel
def find_rows(buckets: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
    """An unknown key gets row -1."""
    for i in prange(len(keys)):
        prefetch(buckets, 2 * _home(keys[min(int(np.int64(i)) + _AHEAD, len(keys) - 1)], len(buckets)))
        rows[i] = buckets[_bucket_of(buckets, keys[i]), 1] - 1


@serial
def insert_keys(buckets: np.ndarray, keys: np.ndarray, first_row: int) -> None:
    for i in range(len(keys)):
        prefetch(buckets, 2 * _home(keys[min(i + _AHEAD, len(keys) - 1)], len(buckets)))
        bucket = _bucket_of(buckets, keys[i])
        buckets[bucket, 0] = keys[i]
        buckets[bucket, 1] = first_row + i + 1


@serial
def number_keys(
    keys: np.ndarray,
    offsets: np.ndarray,
    seen: np.ndarray,
    distinct: np.ndarray,
    first_cells: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Numbers the distinct keys in order of first sight, and returns their count. `seen` is scratch space."""
    seen[:] = -1
    count = 0
    for cell in range(len(offsets) - 1):
        for i in range(offsets[cell], offsets[cell + 1]):
            key = keys[i]
            bucket = _home(key, len(seen))
            while seen[bucket] >= 0 and distinct[seen[bucket]] != key:
                bucket = (bucket + 1) & (len(seen) - 1)
            if seen[bucket] < 0:
                seen[bucket] = count
                distinct[count] = key
                first_cells[count] = cell
                count += 1
            numbers[i] = seen[bucket]
    return count


@serial
def group_bags(numbers: np.ndarray, offsets: np.ndarray, starts: np.ndarray, cells: np.ndarray) -> None:
    """A counting sort: key `k` occurs in `cells[starts[k]:starts[k + 1]]`. `starts` has two spare entries."""
    starts[:] = 0
    for i in range(len(numbers)):
        starts[numbers[i] + 2] += 1
    for k in range(2, len(starts)):
        starts[k] += starts[k - 1]
    for cell in range(len(offsets) - 1):
        for i in range(offsets[cell], offsets[cell + 1]):
            cells[starts[numbers[i] + 1]] = cell
            starts[numbers[i] + 1] += 1


@serial
def draw_rows(keys: np.ndarray, limits: np.ndarray, stream: int, vectors: np.ndarray) -> None:
    """Uniform values within each key's limit, which depend on the stream and the key alone."""
    for i in range(len(keys)):
        state = _mix(_mix(np.uint64(keys[i])) ^ np.uint64(stream))
        for j in range(vectors.shape[1]):
            state += np.uint64(0x9E3779B97F4A7C15)
            unit = (np.float64(_mix(state) >> np.uint64(40)) + 0.5) / 2.0**24
            vectors[i, j] = (2 * unit - 1) * limits[i]
