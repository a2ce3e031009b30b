"""Numba kernels that hash int64 keys: to find rows, to deduplicate a batch, and to initialise rows."""

import numpy as np

from ctrforge.jit.decorators import inline, parallel, prange, serial
from ctrforge.jit.intrinsics import prefetch

# An index is a power-of-two count of [key, row + 1] buckets, probed linearly. Row + 1 of 0 marks a free one.

# A loop prefetches the bucket of the key that is this many positions ahead.
_LOOKAHEAD = 16


@inline
def _mix(bits: np.uint64) -> np.uint64:
    """Hashes 64 bits with SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def _first_bucket(key: int, bucket_count: int) -> int:
    """Returns the bucket at which the search for a key starts."""
    return int(np.int64(_mix(np.uint64(key)) & np.uint64(bucket_count - 1)))


@inline
def _bucket_of(buckets: np.ndarray, key: int) -> int:
    """Returns the bucket that holds a key, or else the free bucket where the key belongs."""
    bucket = _first_bucket(key, len(buckets))
    while buckets[bucket, 1] != 0 and buckets[bucket, 0] != key:
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@parallel
def find_rows(buckets: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> None:
    """Writes each key's row into `rows`, and -1 for a key that is not in the index."""
    for i in prange(len(keys)):
        prefetch(
            buckets, 2 * _first_bucket(keys[min(int(np.int64(i)) + _LOOKAHEAD, len(keys) - 1)], len(buckets))
        )
        rows[i] = buckets[_bucket_of(buckets, keys[i]), 1] - 1


@serial
def insert_keys(buckets: np.ndarray, keys: np.ndarray, first_row: int) -> None:
    """Adds keys to an index, with consecutive rows from `first_row`."""
    for i in range(len(keys)):
        prefetch(buckets, 2 * _first_bucket(keys[min(i + _LOOKAHEAD, len(keys) - 1)], len(buckets)))
        bucket = _bucket_of(buckets, keys[i])
        buckets[bucket, 0] = keys[i]
        buckets[bucket, 1] = first_row + i + 1


@serial
def number_keys(
    keys: np.ndarray,
    offsets: np.ndarray,
    seen: np.ndarray,
    distinct: np.ndarray,
    first_bags: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Deduplicates a batch's keys in order of first occurrence, and returns how many are distinct.

    It fills `distinct` with those keys, `first_bags` with the first bag that holds each, and `numbers` with
    the position in `distinct` of every key in `keys`. `seen` is scratch space.
    """
    seen[:] = -1
    count = 0
    for bag in range(len(offsets) - 1):
        for i in range(offsets[bag], offsets[bag + 1]):
            key = keys[i]
            bucket = _first_bucket(key, len(seen))
            while seen[bucket] >= 0 and distinct[seen[bucket]] != key:
                bucket = (bucket + 1) & (len(seen) - 1)
            if seen[bucket] < 0:
                seen[bucket] = count
                distinct[count] = key
                first_bags[count] = bag
                count += 1
            numbers[i] = seen[bucket]
    return count


@serial
def group_bags(numbers: np.ndarray, offsets: np.ndarray, starts: np.ndarray, bags: np.ndarray) -> None:
    """Lists the bags in which each distinct key occurs, by a counting sort.

    Key `k` occurs in `bags[starts[k]:starts[k + 1]]`. `starts` needs two more entries than there are keys.
    """
    starts[:] = 0
    for i in range(len(numbers)):
        starts[numbers[i] + 2] += 1
    for k in range(2, len(starts)):
        starts[k] += starts[k - 1]
    for bag in range(len(offsets) - 1):
        for i in range(offsets[bag], offsets[bag + 1]):
            bags[starts[numbers[i] + 1]] = bag
            starts[numbers[i] + 1] += 1


@serial
def draw_rows(keys: np.ndarray, limits: np.ndarray, stream: int, vectors: np.ndarray) -> None:
    """Fills `vectors` with uniform values within each key's limit, set by the stream and the key alone."""
    for i in range(len(keys)):
        state = _mix(_mix(np.uint64(keys[i])) ^ np.uint64(stream))
        for j in range(vectors.shape[1]):
            state += np.uint64(0x9E3779B97F4A7C15)
            unit = (np.float64(_mix(state) >> np.uint64(40)) + 0.5) / 2.0**24
            vectors[i, j] = (2 * unit - 1) * limits[i]
