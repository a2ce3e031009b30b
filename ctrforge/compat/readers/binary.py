"""What the readers of HugeCTR's binary formats share."""

from pathlib import Path

import numpy as np

from ctrforge.data.batch import Keys, offsets_of
from ctrforge.errors import DataError
from ctrforge.io import mirror


def map_bytes(file: Path) -> np.ndarray:
    """Memory-maps a data file as bytes."""
    try:
        if mirror.fetch(file).is_file() and not file.stat().st_size:
            raise DataError(f"{file} is empty. Write the data again.")
        return np.asarray(np.memmap(file, np.uint8, "r"))
    except OSError as error:
        raise DataError(f"{file} can't be read: {error.strerror}. Check the path.") from None


def key_type(i64: bool) -> np.dtype:
    """The type of the keys in a file."""
    return np.dtype("<i8" if i64 else "<u4")


def keys_of(values: np.ndarray, lengths: np.ndarray) -> Keys:
    """One sparse input's keys, given the `[rows, slots]` counts of keys in its bags."""
    offsets = None if (lengths == 1).all() else offsets_of(lengths)
    return Keys(values.astype(np.int64).reshape(-1), lengths.shape[1], offsets)


def check_finite(numbers: np.ndarray, file: Path, first_row: int, remedy: str) -> None:
    """Raises DataError if a matrix of labels or dense values holds NaN or an infinity."""
    rows = np.flatnonzero(~np.isfinite(numbers).all(axis=1))
    if len(rows):
        raise DataError(
            f"{file}, row {first_row + rows[0] + 1:,}: a label or dense value is not finite. {remedy}"
        )
