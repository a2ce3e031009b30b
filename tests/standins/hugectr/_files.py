"""HugeCTR's ways to read and write a file (src/io/local_filesystem.cpp)."""

import contextlib
import os

import numpy as np

from ._process import abort, log

# The paths that the current call has written.
written = set()


@contextlib.contextmanager
def errors_only_logged():
    """Saving and loading return an error code instead of raising (src/pybind/model.cpp)."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        log(error, "ERROR")


def write(path, pieces, size=None):
    """Writes arrays at the byte offsets that `pieces` maps to them. The gaps, up to `size`, are zeros."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
    except OSError:
        abort(f"File not open for writing: {path}")
    written.add(path)
    with contextlib.suppress(OSError), open(path, "r+b") as file:  # nothing checks the stream after a write
        for offset, values in pieces.items():
            file.seek(offset)
            file.write(bytes(values))
        file.truncate(size)


def write_with_mpi(path, values):
    """MPI_File_open does not truncate, so a longer file keeps its end."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(values.tobytes())
    written.add(path)


def size_of(path):
    if not os.path.isfile(path):
        abort(f"File not open: {path}")
    return os.path.getsize(path)


def read(path, dtype):
    return np.fromfile(path, dtype, size_of(path) // np.dtype(dtype).itemsize)


def read_whole(path, count):
    """A buffer of `count` zeros with the whole file read into it, however long the file is."""
    if size_of(path) > 4 * count:
        abort(f"{path} overruns a buffer of {4 * count} bytes")
    values = read(path, np.float32)
    return np.pad(values, (0, count - len(values)))


def read_part(path, count, start=0):
    """`count` floats, from float number `start`. NaN stands for uninitialised memory past the file's end."""
    present = min(max(size_of(path) // 4 - start, 0), count)
    values = np.fromfile(path, np.float32, present, offset=4 * start) if present else np.zeros(0, np.float32)
    return np.pad(values, (0, count - present), constant_values=np.nan)
