"""A hash table of strings that lasts from block to block.

Arrow rebuilds its table at every call, which would cost each block as much as the whole vocabulary.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import inline, serial
from ctrforge.jit.intrinsics import eight_bytes, prefetch

MISSING = -2
UNKNOWN = -1

# A bucket holds the top bits of a string's hash above its number + 1, or 0 if it is free.
_NUMBER_BITS = np.uint64(40)
_GROUP = 32
_NUMBER_MASK = np.uint64(2**40 - 1)


@inline
def _word(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Up to eight bytes from `start`, as one number."""
    if stop - start >= 8:
        return eight_bytes(data, start)
    bits = np.uint64(0)
    for i in range(start, stop):
        bits = bits << np.uint64(8) | np.uint64(data[i])
    return bits


@inline
def _hash(data: np.ndarray, start: int, stop: int) -> np.uint64:
    bits = np.uint64(stop - start)
    for i in range(start, stop, 8):
        bits = (bits ^ _word(data, i, stop)) * np.uint64(0xBF58476D1CE4E5B9)
        bits ^= bits >> np.uint64(29)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> np.uint64(32))


@inline
def _same(a: np.ndarray, a_start: int, b: np.ndarray, b_start: int, length: int) -> bool:
    i = 0
    while i < length and _word(a, a_start + i, a_start + length) == _word(b, b_start + i, b_start + length):
        i += 8
    return i >= length


@inline
def _fetch_ahead(
    buckets: np.ndarray, own_offsets: np.ndarray, own_data: np.ndarray, hashes: np.ndarray
) -> None:
    """A lookup misses the cache three times in turn. A group of them can wait for each together."""
    mask = np.uint64(len(buckets) - 1)
    for bits in hashes:
        prefetch(buckets, np.int64(bits & mask))
    for bits in hashes:
        prefetch(own_offsets, np.int64(buckets[bits & mask] & _NUMBER_MASK) - 1)
    for bits in hashes:
        prefetch(own_data, own_offsets[max(int(np.int64(buckets[bits & mask] & _NUMBER_MASK)) - 1, 0)])


@serial
def _look_up(
    buckets: np.ndarray,
    own_offsets: np.ndarray,
    own_data: np.ndarray,
    count: int,
    offsets: np.ndarray,
    data: np.ndarray,
    numbers: np.ndarray,
    add: bool,
) -> int:
    """Fills in `numbers`, except where they are MISSING. Returns the new count of strings."""
    hashes = np.zeros(_GROUP, np.uint64)
    for i in range(len(numbers)):
        if i % _GROUP == 0:
            for j in range(i, min(i + _GROUP, len(numbers))):
                hashes[j - i] = _hash(data, offsets[j], offsets[j + 1])
            _fetch_ahead(buckets, own_offsets, own_data, hashes)
        if numbers[i] == MISSING:
            continue
        start, length = offsets[i], offsets[i + 1] - offsets[i]
        bits = hashes[i % _GROUP]
        bucket = np.int64(bits & np.uint64(len(buckets) - 1))
        number = UNKNOWN
        while buckets[bucket] != 0:
            if buckets[bucket] >> _NUMBER_BITS == bits >> _NUMBER_BITS:
                other = int(np.int64(buckets[bucket] & _NUMBER_MASK)) - 1
                own_start = own_offsets[other]
                if own_offsets[other + 1] - own_start == length and _same(
                    own_data, own_start, data, start, length
                ):
                    number = other
                    break
            bucket = (bucket + 1) & (len(buckets) - 1)
        if number == UNKNOWN and add:
            number, count = count, count + 1
            buckets[bucket] = (bits & ~_NUMBER_MASK) | np.uint64(count)
            own_offsets[count] = own_offsets[number] + length
            for j in range(length):
                own_data[own_offsets[number] + j] = data[start + j]
        numbers[i] = number
    return count


@serial
def _tally(numbers: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(numbers)):
        if numbers[i] >= 0:
            counts[numbers[i]] += weights[i]


def parts_of(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, data = text.buffers()
    arrays = (
        np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1],
        np.frombuffer(data or b"", np.uint8),
    )
    for array in arrays:
        array.flags.writeable = False  # one type, so one compiled kernel
    return arrays


def _with_room(array: np.ndarray, size: int) -> np.ndarray:
    if size <= len(array):
        return array
    larger = np.zeros(max(size, len(array) + len(array) // 2), array.dtype)
    larger[: len(array)] = array
    return larger


class StringIndex:
    """Numbers `large_string` values in the order of their arrival, and counts them."""

    def __init__(self) -> None:
        self._size = 0
        self._buckets = np.zeros(16, np.uint64)
        self._offsets = np.zeros(1, np.int64)
        self._data = np.zeros(0, np.uint8)
        self._counts = np.zeros(0, np.int64)

    @property
    def values(self) -> pa.Array:
        buffers = pa.py_buffer(self._offsets[: self._size + 1]), pa.py_buffer(self._data)
        return pa.LargeStringArray.from_buffers(self._size, *buffers)

    @property
    def counts(self) -> np.ndarray:
        return self._counts[: self._size]

    @property
    def nbytes(self) -> int:
        arrays = self._buckets, self._offsets, self._data, self._counts
        return sum(array.nbytes for array in arrays) if self._size else 0

    def __len__(self) -> int:
        return self._size

    def reserve(self, count: int, size: int) -> None:
        """Makes room for that many more strings, of that many bytes in all."""
        most = self._size + count
        self._offsets = _with_room(self._offsets, most + 1)
        self._data = _with_room(self._data, int(self._offsets[self._size]) + size)
        self._counts = _with_room(self._counts, most)
        if 4 * most > 3 * len(self._buckets):
            self._buckets = np.zeros(1 << (most + most // 2).bit_length(), np.uint64)
            known, self._size = self.values, 0
            self._numbers(known, add=True)  # each string is written back over itself

    def add(self, text: pa.Array, weights: np.ndarray | None = None) -> np.ndarray:
        """Returns each value's number, or MISSING."""
        if len(text):
            offsets = parts_of(text)[0]
            self.reserve(len(text), int(offsets[-1] - offsets[0]))
        numbers = self._numbers(text, add=True)
        _tally(numbers, np.ones(len(text), np.int64) if weights is None else np.array(weights), self._counts)
        return numbers

    def find(self, text: pa.Array) -> np.ndarray:
        """Each value's number, UNKNOWN or MISSING."""
        return self._numbers(text, add=False)

    def _numbers(self, text: pa.Array, add: bool) -> np.ndarray:
        numbers = np.full(len(text), UNKNOWN, np.int64)
        if text.null_count:
            numbers[text.is_null().to_numpy(zero_copy_only=False)] = MISSING
        if len(text):
            own = self._buckets, self._offsets, self._data, self._size
            self._size = _look_up(*own, *parts_of(text), numbers, add)
        return numbers

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Arrays may arrive read-only, which would be another type to the kernels."""
        vars(self).update(
            {name: np.require(x, requirements="W") if np.ndim(x) else x for name, x in state.items()}
        )
