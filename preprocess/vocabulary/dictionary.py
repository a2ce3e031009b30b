"""Dictionary encoding of a block's strings, so that each distinct string is looked up only once."""

import numpy as np
import pyarrow as pa

from ctrforge.jit.decorators import serial
from ctrforge.jit.intrinsics import eight_bytes
from preprocess.readers.values import TEXT
from preprocess.vocabulary.string_index import StringIndex, string_buffers


@serial
def _encode_short(offsets: np.ndarray, data: np.ndarray, codes: np.ndarray, first_rows: np.ndarray) -> int:
    """Dictionary-encodes strings of up to eight bytes, in the order of their first occurrence.

    Fills `codes` for each row, and `first_rows` for each distinct string. Returns the number of distinct
    strings, or -1 if a string is longer.
    """
    bits = 4
    while 1 << bits < 2 * len(codes):
        bits += 1
    buckets = np.zeros(1 << bits, np.int32)
    words = np.empty(len(codes) + 1, np.uint64)
    shift = np.uint64(64 - bits)
    mask = np.uint64((1 << bits) - 1)
    count = 0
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
        # Pad with 0xFF, which UTF-8 never has. Shift twice, because a shift by 64 bits is undefined.
        word |= ~np.uint64(0) << np.uint64(4 * length) << np.uint64(4 * length)
        bucket = (word ^ word >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15) >> shift
        while buckets[bucket] != 0 and words[np.uintp(buckets[bucket])] != word:
            bucket = (bucket + np.uint64(1)) & mask
        if buckets[bucket] == 0:
            first_rows[count] = row
            count += 1
            buckets[bucket] = count
            words[count] = word
        codes[row] = buckets[bucket] - 1
    return count


def dictionary_encode(text: pa.Array) -> pa.DictionaryArray:
    """Dictionary-encodes a `large_string` array. The dictionary may hold values that no row has."""
    codes, first_rows = np.empty((2, len(text)), np.int32)
    count = _encode_short(*string_buffers(text), codes, first_rows) if len(text) else -1
    if count >= 0:
        # Ignore the validity bitmap: a null may still have bytes, and be the first row with those bytes.
        all_present = pa.Array.from_buffers(TEXT, len(text), [None, *text.buffers()[1:]], offset=text.offset)
        values = all_present.take(first_rows[:count])
    else:
        index = StringIndex()
        codes = index.add(text)
        values = pa.concat_arrays([index.values])  # a copy, without the index's spare capacity
    narrow = codes.astype(np.int16 if len(values) < 2**15 else np.int32)
    present = text.is_valid().buffers()[1] if text.null_count else None
    indices = pa.Array.from_buffers(
        pa.from_numpy_dtype(narrow.dtype), len(narrow), [present, pa.py_buffer(narrow)]
    )
    return pa.DictionaryArray.from_arrays(indices, values, safe=False)


def is_dictionary_encoded(column: pa.Array) -> bool:
    """Whether the column has the kind of type that `dictionary_encode` returns."""
    kind = column.type
    return (
        pa.types.is_dictionary(kind)
        and kind.value_type == TEXT
        and pa.types.is_signed_integer(kind.index_type)
    )


def dictionary_codes(column: pa.DictionaryArray) -> np.ndarray:
    """Each row's position in the column's dictionary, or -1 for a null."""
    indices = column.indices
    return (indices.fill_null(-1) if indices.null_count else indices).to_numpy()
