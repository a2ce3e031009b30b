"""Arrays that are too long for memory, kept in temporary files."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ctrforge.io.paths import writing

CHUNK_ROWS = 1 << 16


class Spool:
    """An array in a temporary file, which is appended to and then read in chunks any number of times.

    `shape` is the shape of one row. Spools of equal length yield chunks of equal length.
    """

    def __init__(self, dtype: type, *shape: int) -> None:
        self._row = np.dtype((dtype, shape))
        self._rows = 0
        with writing(Path(tempfile.gettempdir())):
            self._file = tempfile.TemporaryFile(prefix="ctrforge-")  # noqa: SIM115

    def __len__(self) -> int:
        return self._rows

    def add(self, values: np.ndarray) -> None:
        """Appends rows."""
        with writing(Path(tempfile.gettempdir())):
            self._file.write(np.ascontiguousarray(values, self._row.base).tobytes())
            self._file.flush()
        self._rows += len(values)

    def __iter__(self) -> Iterator[np.ndarray]:
        size = self._row.itemsize
        for start in range(0, self._rows, CHUNK_ROWS):
            yield np.frombuffer(os.pread(self._file.fileno(), CHUNK_ROWS * size, start * size), self._row)

    def close(self) -> None:
        self._file.close()
