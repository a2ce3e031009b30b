"""Makes the reader's large arrays in memory that is reused.

malloc gives a large block back to the operating system when it is freed, so every window of rows would fault
its pages in anew. Arrow's allocator keeps them for the next window.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

_MIN_POOLED_BYTES = 1 << 16


def empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """As `np.empty`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pa.allocate_buffer(size))


def copied(values: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """A C-contiguous copy of an array, in another type if one is given."""
    result = empty(values.shape, dtype or values.dtype)
    result[...] = values
    return result


def taken(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A copy of the rows with the given numbers, which are not checked."""
    # In its default mode, `take` would fill a temporary array first.
    return values.take(rows, 0, empty((len(rows), *values.shape[1:]), values.dtype), "clip")


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The rows of several arrays, one after another."""
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    return np.concatenate(parts, out=empty(shape, np.result_type(*{part.dtype for part in parts})))
