"""Opens Parquet files, naming the file in whatever goes wrong."""

import contextlib
import functools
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
        self._open = functools.lru_cache(_MAX_OPEN_FILES)(_open_with_footer)

    def read(self, path: Path, row_groups: Sequence[int], columns: Sequence[str]) -> pa.Table:
        with _reading(path):
            stream, footer = self._open(path)
            file = _parquet_file(stream, metadata=footer)
            return file.read_row_groups(row_groups, columns=columns, use_threads=False)


def _open_with_footer(path: Path) -> tuple[pa.NativeFile, pq.FileMetaData]:
    stream = pa.OSFile(str(mirror.fetch(path)))
    return stream, _parquet_file(stream).metadata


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
