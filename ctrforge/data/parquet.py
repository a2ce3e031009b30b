"""Opens Parquet files, naming the file in whatever goes wrong."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.errors import DataError, SettingsError
from ctrforge.io import mirror

_MAX_OPEN_FILES = 16


def check_pyarrow() -> None:
    """Refuses a pyarrow older than 15.

    NVIDIA's image comes with an older one, and ctrforge is installed there without a check of its
    dependencies.
    """
    if int(pa.__version__.split(".")[0]) < 15:
        raise SettingsError(f"pyarrow {pa.__version__} is too old. Run `pip install 'pyarrow>=15'`.")


@contextlib.contextmanager
def open_parquet(path: Path, buffer_size: int = 0) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file, and turns any failure to read it into a DataError.

    Without a `buffer_size`, each column of a row group is read at once.
    """
    with _reading(path), _parquet_file(mirror.fetch(path), buffer_size=buffer_size) as file:
        yield file


class OpenParquetFiles:
    """Reads row groups from any thread, and keeps the latest files open with their footers parsed.

    On a bucket's mount, opening and closing a file can take longer than reading a row group.
    """

    def __init__(self) -> None:
        self._forget_files()

    def _forget_files(self) -> None:
        self._lock = threading.Lock()
        self._files = functools.lru_cache(_MAX_OPEN_FILES)(_SharedFile)
        self._process = os.getpid()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OpenParquetFiles, ()  # another process opens the files for itself

    def read(self, path: Path, row_groups: Sequence[int], columns: Sequence[str]) -> pa.Table:
        if self._process != os.getpid():  # a thread that stayed in the parent may have held a lock
            self._forget_files()
        with self._lock:
            file = self._files(path)
        with _reading(path):
            return file.read(row_groups, columns)


class _SharedFile:
    """A Parquet file that is opened once, however many threads ask for it at the same time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._opened: tuple[pa.NativeFile, pq.FileMetaData] | None = None
        # A ParquetFile serves one thread at a time, and making one holds the interpreter's lock.
        self._idle: list[pq.ParquetFile] = []

    def read(self, row_groups: Sequence[int], columns: Sequence[str]) -> pa.Table:
        with self._lock:
            if self._opened is None:
                stream = pa.OSFile(str(mirror.fetch(self._path)))
                self._opened = stream, _parquet_file(stream).metadata
            stream, footer = self._opened
            file = self._idle.pop() if self._idle else _parquet_file(stream, metadata=footer)
        table = file.read_row_groups(row_groups, columns=columns, use_threads=False)
        self._idle.append(file)
        return table


def _parquet_file(source: Path | pa.NativeFile, **options: object) -> pq.ParquetFile:
    check_pyarrow()
    return pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False, **options)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Restore it, or make it again.") from None
    except PermissionError:
        raise DataError(f"{path} can't be read: permission denied. Check its owner and mode.") from None
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(
            f"{path} is empty, truncated or not Parquet ({cause}). Restore it, or make it again."
        ) from None
