"""Reads a dataset's row weights without its other columns, and reports on how its rows are weighted."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import Origin, decode_weights
from ctrforge.data.parquet import open_parquet
from ctrforge.data.schema import Schema
from ctrforge.errors import DataError
from ctrforge.log import log


def read_weights(data: Dataset) -> Iterator[np.ndarray]:
    """Yields the checked weights of a dataset that has some, in chunks and in the order of the files."""
    assert data.weight
    data.check_fits(Schema((), (), (), weight=data.weight))
    for part in data.parts:
        first = 1
        with open_parquet(part.path) as file:
            for rows in file.iter_batches(columns=[data.weight], use_threads=False):
                yield decode_weights(pa.table(rows), data.weight, Origin(str(part.path), first))
                first += len(rows)


def mean_weight(data: Dataset) -> float:
    """The mean weight of a dataset's rows, which is 1 without a weight column. Raises if it is 0."""
    if not data.weight:
        return 1.0
    total = sum(float(chunk.sum(dtype=np.float64)) for chunk in read_weights(data))
    if not total:
        raise zero_weights_error(str(data.source), data.weight)
    return total / data.rows


def warn_if_downsampled(data: Dataset) -> None:
    """Warns that a dataset's metrics mislead, if it lacks some of its negatives."""
    if data.negative_rate != 1:
        log.warning(
            f"{data.source} was made with --negative_rate {data.negative_rate:g}, so its log loss and "
            "calibration are not those of all rows. Measure on rows that were not downsampled."
        )


def zero_weights_error(source: str, column: str) -> DataError:
    return DataError(
        f"{source}, column {column!r}: every weight is 0, so no row counts.",
        "Give some rows a weight above 0.",
    )
