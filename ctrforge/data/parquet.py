"""Opens Parquet files, naming the file in whatever goes wrong."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.errors import DataError, SettingsError
from ctrforge.io import mirror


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
    check_pyarrow()
    try:
        with pq.ParquetFile(
            mirror.fetch(path), page_checksum_verification=True, pre_buffer=False, buffer_size=buffer_size
        ) as file:
            yield file
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Restore it, or make it again.") from None
    except PermissionError:
        raise DataError(f"{path} can't be read: permission denied. Check its owner and mode.") from None
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(
            f"{path} is empty, truncated or not Parquet ({cause}). Restore it, or make it again."
        ) from None
