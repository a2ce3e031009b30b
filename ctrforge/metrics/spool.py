"""A value for each row, kept on disk to be read again and again."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ctrforge.io.paths import writing

CHUNK_ROWS = 1 << 16


class Spool:
    """`shape` is that of one row. Spools of equal length come in equal chunks."""

    def __init__(self, dtype: type, *shape: int) -> None:
        self._row = np.dtype((dtype, shape))
        self._rows = 0
        with writing(Path(tempfile.gettempdir())):
            self._file = tempfile.TemporaryFile(prefix="ctrforge-")  # noqa: SIM115

    def __len__(self) -> int:
        return self._rows

    def add(self, values: np.ndarray) -> None:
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
