"""A block's column as its distinct strings and a code for each row, so that each string is looked up once."""

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import serial
from ctrforge.jit.intrinsics import eight_bytes
from preprocess.readers.values import TEXT
from preprocess.vocabulary.string_index import StringIndex, parts_of


@serial
def _encode_short(offsets: np.ndarray, data: np.ndarray, codes: np.ndarray, first_rows: np.ndarray) -> int:
    """Numbers strings of up to eight bytes by first sight. Returns their count, or -1 at a longer one."""
    bits = 4
    while 1 << bits < 2 * len(codes):
        bits += 1
    buckets, words = np.zeros(1 << bits, np.int32), np.empty(len(codes) + 1, np.uint64)
    shift, mask, count = np.uint64(64 - bits), np.uint64((1 << bits) - 1), 0
    for row in range(np.uintp(len(codes))):
        start, length = offsets[row], offsets[row + np.uintp(1)] - offsets[row]
        if length > 8:
            return -1
        word = np.uint64(0)
        if start + 8 <= len(data):
            word = eight_bytes(data, start)
        else:
            for i in range(length):
                word |= np.uint64(data[start + i]) << np.uint64(8 * i)
        # Filled up with 0xFF, which UTF-8 never has. Two shifts, as one of 64 is undefined.
        word |= ~np.uint64(0) << np.uint64(4 * length) << np.uint64(4 * length)
        bucket = (word ^ word >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15) >> shift
        while buckets[bucket] != 0 and words[np.uintp(buckets[bucket])] != word:
            bucket = (bucket + np.uint64(1)) & mask
        if buckets[bucket] == 0:
            first_rows[count] = row
            count += 1
            buckets[bucket], words[count] = count, word
        codes[row] = buckets[bucket] - 1
    return count


def encoded(text: pa.Array) -> pa.DictionaryArray:
    """The dictionary may hold values that no row has."""
    codes, first_rows = np.empty((2, len(text)), np.int32)
    if len(text) and (count := _encode_short(*parts_of(text), codes, first_rows)) >= 0:
        # A missing value may still have bytes, and be the first row that has them.
        all_present = pa.Array.from_buffers(TEXT, len(text), [None, *text.buffers()[1:]], offset=text.offset)
        values = all_present.take(first_rows[:count])
    else:
        index = StringIndex()
        codes = index.add(text)
        values = pa.concat_arrays([index.values])  # without the spare room
    own = codes.astype(np.int16 if len(values) < 2**15 else np.int32)
    present = text.is_valid().buffers()[1] if text.null_count else None
    indices = pa.Array.from_buffers(pa.from_numpy_dtype(own.dtype), len(own), [present, pa.py_buffer(own)])
    return pa.DictionaryArray.from_arrays(indices, values, safe=False)


def is_encoded(column: pa.Array) -> bool:
    kind = column.type
    return (
        pa.types.is_dictionary(kind)
        and kind.value_type == TEXT
        and pa.types.is_signed_integer(kind.index_type)
    )


def codes_of(column: pa.DictionaryArray) -> np.ndarray:
    """A missing value's is -1."""
    indices = column.indices
    return (indices.fill_null(-1) if indices.null_count else indices).to_numpy()
