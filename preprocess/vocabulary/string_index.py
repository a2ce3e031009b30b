"""A hash table of strings that persists across blocks of rows.

Arrow rebuilds its hash table at every call, which would cost each block as much as the whole vocabulary.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import inline, serial
from ctrforge.jit.intrinsics import eight_bytes, pointer_at, pointer_to, prefetch

# The codes of a null, and of a string that the index does not hold.
MISSING = -2
UNKNOWN = -1

# A bucket holds the top bits of a string's hash, then the string's code + 1. An empty bucket holds 0.
_CODE_BITS = np.uint64(40)
_CODE_MASK = np.uint64(2**40 - 1)
_PREFETCH_GROUP = 32


@inline
def _load_word(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Loads up to eight bytes of `data[start:stop]` as one integer."""
    if stop - start >= 8:
        return eight_bytes(data, start)
    bits = np.uint64(0)
    for i in range(start, stop):
        bits = bits << np.uint64(8) | np.uint64(data[i])
    return bits


@inline
def _hash(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Hashes `data[start:stop]` to 64 bits. These hashes are never stored, so the formula may change."""
    bits = np.uint64(stop - start)
    for i in range(start, stop, 8):
        bits = (bits ^ _load_word(data, i, stop)) * np.uint64(0xBF58476D1CE4E5B9)
        bits ^= bits >> np.uint64(29)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> np.uint64(32))


@inline
def _bytes_equal(a: np.ndarray, a_start: int, b: np.ndarray, b_start: int, length: int) -> bool:
    i = 0
    while i < length and _load_word(a, a_start + i, a_start + length) == _load_word(
        b, b_start + i, b_start + length
    ):
        i += 8
    return i >= length


@inline
def _prefetch_group(
    buckets: np.ndarray, stored_offsets: np.ndarray, stored_data: np.ndarray, hashes: np.ndarray
) -> None:
    """Prefetches the memory that looking up `hashes` will read.

    One lookup has three cache misses in a row. Prefetching for a group lets their misses overlap.
    """
    mask = np.uint64(len(buckets) - 1)
    for bits in hashes:
        prefetch(buckets, np.int64(bits & mask))
    for bits in hashes:
        prefetch(stored_offsets, np.int64(buckets[bits & mask] & _CODE_MASK) - 1)
    for bits in hashes:
        prefetch(stored_data, stored_offsets[max(int(np.int64(buckets[bits & mask] & _CODE_MASK)) - 1, 0)])


@inline
def _probe(table: Any, bucket_count: int, bits: np.uint64, data: Any, start: int, length: int) -> Any:
    """Returns the code of the string that has the hash `bits`, or UNKNOWN, and the last bucket looked at."""
    buckets, stored_offsets, stored_data = table
    bucket = np.int64(bits & np.uint64(bucket_count - 1))
    while buckets[bucket] != 0:
        if buckets[bucket] >> _CODE_BITS == bits >> _CODE_BITS:
            code = np.int64(buckets[bucket] & _CODE_MASK) - 1
            stored_start = stored_offsets[code]
            if stored_offsets[code + 1] - stored_start == length and _bytes_equal(
                stored_data, stored_start, data, start, length
            ):
                return code, bucket
        bucket = (bucket + 1) & (bucket_count - 1)
    return np.int64(UNKNOWN), bucket


@inline
def find_one(addresses: Any, text: Any, length: int) -> int:
    """The code of one string, or UNKNOWN, in the index that has these `addresses`. It is for kernels."""
    table = (
        pointer_at(addresses[1], np.uint64),
        pointer_at(addresses[2], np.int64),
        pointer_at(addresses[3], np.uint8),
    )
    return _probe(table, addresses[0], _hash(text, 0, length), text, 0, length)[0]


@serial
def _look_up(
    buckets: np.ndarray,
    stored_offsets: np.ndarray,
    stored_data: np.ndarray,
    count: int,
    offsets: np.ndarray,
    data: np.ndarray,
    codes: np.ndarray,
    add: bool,
) -> int:
    """Writes each string's code into `codes`, and returns how many strings the table then holds.

    Rows whose code is MISSING are skipped. With `add`, unknown strings are inserted.
    """
    hashes = np.zeros(_PREFETCH_GROUP, np.uint64)
    table = pointer_to(buckets, 0), pointer_to(stored_offsets, 0), pointer_to(stored_data, 0)
    text = pointer_to(data, 0)
    for i in range(len(codes)):
        if i % _PREFETCH_GROUP == 0:
            for j in range(i, min(i + _PREFETCH_GROUP, len(codes))):
                hashes[j - i] = _hash(data, offsets[j], offsets[j + 1])
            _prefetch_group(buckets, stored_offsets, stored_data, hashes)
        if codes[i] == MISSING:
            continue
        start, length = offsets[i], offsets[i + 1] - offsets[i]
        bits = hashes[i % _PREFETCH_GROUP]
        code, bucket = _probe(table, len(buckets), bits, text, start, length)
        if code == UNKNOWN and add:
            code = count
            count += 1
            buckets[bucket] = (bits & ~_CODE_MASK) | np.uint64(count)
            stored_offsets[count] = stored_offsets[code] + length
            for j in range(length):
                stored_data[stored_offsets[code] + j] = data[start + j]
        codes[i] = code
    return count


@serial
def _add_counts(codes: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
    """Adds each row's weight to the count of its code, skipping negative codes."""
    for i in range(len(codes)):
        if codes[i] >= 0:
            counts[codes[i]] += weights[i]


def string_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and the bytes of a `large_string` array, as read-only numpy views."""
    _, offsets, data = text.buffers()
    arrays = (
        np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1],
        np.frombuffer(data or b"", np.uint8),
    )
    for array in arrays:
        array.flags.writeable = False  # one type, so one compiled kernel
    return arrays


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    """`array` if it has `size` items, or else a copy that is large enough and padded with zeros."""
    if size <= len(array):
        return array
    larger = np.zeros(max(size, len(array) + len(array) // 2), array.dtype)
    larger[: len(array)] = array
    return larger


class StringIndex:
    """A hash table that gives `large_string` values the codes 0, 1, 2... as they arrive, and counts them."""

    def __init__(self) -> None:
        self._size = 0
        self._buckets = np.zeros(16, np.uint64)
        self._offsets = np.zeros(1, np.int64)
        self._data = np.zeros(0, np.uint8)
        self._counts = np.zeros(0, np.int64)

    @property
    def values(self) -> pa.Array:
        """The distinct strings, in the order of their codes."""
        buffers = pa.py_buffer(self._offsets[: self._size + 1]), pa.py_buffer(self._data)
        return pa.LargeStringArray.from_buffers(self._size, *buffers)

    @property
    def counts(self) -> np.ndarray:
        """How often each string was added, in the order of the codes."""
        return self._counts[: self._size]

    @property
    def nbytes(self) -> int:
        arrays = self._buckets, self._offsets, self._data, self._counts
        return sum(array.nbytes for array in arrays) if self._size else 0

    @property
    def addresses(self) -> tuple[int, int, int, int]:
        """The number of buckets and where the arrays are, for `find_one`. Adding strings outdates them."""
        return (
            len(self._buckets),
            self._buckets.ctypes.data,
            self._offsets.ctypes.data,
            self._data.ctypes.data,
        )

    def __len__(self) -> int:
        return self._size

    def reserve(self, count: int, nbytes: int) -> None:
        """Allocates space for `count` more strings that have `nbytes` bytes in total."""
        capacity = self._size + count
        self._offsets = _grown(self._offsets, capacity + 1)
        self._data = _grown(self._data, int(self._offsets[self._size]) + nbytes)
        self._counts = _grown(self._counts, capacity)
        if 4 * capacity > 3 * len(self._buckets):
            self._buckets = np.zeros(1 << (capacity + capacity // 2).bit_length(), np.uint64)
            known = self.values
            self._size = 0
            self._codes(known, add=True)  # each string is written back over itself

    def add(self, text: pa.Array, weights: np.ndarray | None = None) -> np.ndarray:
        """Inserts and counts the strings, and returns each one's code, or MISSING for a null.

        A string counts once, or by its entry in `weights`.
        """
        if len(text):
            offsets = string_buffers(text)[0]
            self.reserve(len(text), int(offsets[-1] - offsets[0]))
        codes = self._codes(text, add=True)
        _add_counts(
            codes, np.ones(len(text), np.int64) if weights is None else np.array(weights), self._counts
        )
        return codes

    def find(self, text: pa.Array) -> np.ndarray:
        """Returns each string's code: UNKNOWN if the index lacks the string, and MISSING for a null."""
        return self._codes(text, add=False)

    def _codes(self, text: pa.Array, add: bool) -> np.ndarray:
        codes = np.full(len(text), UNKNOWN, np.int64)
        if text.null_count:
            codes[text.is_null().to_numpy(zero_copy_only=False)] = MISSING
        if len(text):
            table = self._buckets, self._offsets, self._data, self._size
            self._size = _look_up(*table, *string_buffers(text), codes, add)
        return codes

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles the index with writable arrays, because numba would recompile for read-only ones."""
        vars(self).update(
            {name: np.require(x, requirements="W") if np.ndim(x) else x for name, x in state.items()}
        )
