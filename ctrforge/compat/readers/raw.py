"""Reads HugeCTR's Raw and RawAsync formats: one file of rows of equal size, without a header."""

import itertools
from collections.abc import Generator

import numpy as np

from ctrforge.compat.limits import warn_once
from ctrforge.compat.readers.binary import check_finite, key_type, keys_of, map_bytes
from ctrforge.compat.readers.options import ReaderOptions
from ctrforge.data.batch import Batch
from ctrforge.errors import DataError
from ctrforge.graph.graph import DataLayer
from ctrforge.io.paths import local_path


class RawFile:
    """A file whose rows each hold labels, dense values and a fixed number of keys."""

    def __init__(self, location: str, data: DataLayer, options: ReaderOptions) -> None:
        self._file = local_path(location)
        self._options = options
        self._hotness = [
            np.array(source.max_keys if options.multi_hot else [1] * len(source.max_keys))
            for source in data.sparse
        ]
        # The Raw reader takes 32 bits from the file, whatever the width of the model's keys.
        stored_key = (
            np.dtype("<i4" if options.i64 else "<u4") if options.format == "Raw" else key_type(options.i64)
        )
        key_count = int(sum(hotness.sum() for hotness in self._hotness))
        row = np.dtype(
            [
                ("labels", "<f4" if options.float_labels else "<i4", (data.label_width,)),
                ("dense", "<f4" if options.float_dense else "<i4", (data.dense_width,)),
                ("keys", stored_key, (key_count,)),
            ]
        )
        content = map_bytes(self._file)
        stored, extra_bytes = divmod(len(content), row.itemsize)
        if extra_bytes and not 0 < options.rows <= stored:
            raise DataError(
                f"{self._file} has {len(content):,} bytes, which is no whole number of rows. A row of "
                f"{data.label_width} labels, {data.dense_width} dense values and {key_count} keys of "
                f"{8 * stored_key.itemsize} bits takes {row.itemsize} bytes. Check the Input and "
                "i64_input_key against the file, and that the file is complete."
            )
        if options.rows > stored:
            warn_once(
                f"{self._file} has {stored:,} rows, but the reader is told of {options.rows:,}. "
                "HugeCTR would read beyond the file's end. Here only the file's rows are read."
            )
        self.rows = min(stored, options.rows or stored)
        self._records = content[: self.rows * row.itemsize].view(row)

    def batches(self, size: int, repeat: bool) -> Generator[Batch, None, None]:
        """Yields the file's batches. No batch joins the end of the file to its start."""
        starts = np.arange(self.rows // size) * size
        if self._options.shuffle_seed is not None:
            np.random.default_rng(self._options.shuffle_seed).shuffle(starts)
        is_dropped = repeat and self._options.drops_incomplete_batch
        if is_dropped and not len(starts):
            warn_once(
                f"the {self.rows:,} rows of {self._file} don't fill a batch of {size:,}, so HugeCTR would "
                "wait for ever. Here each step trains on those rows."
            )
        if self.rows % size and not (is_dropped and len(starts)):
            starts = np.append(starts, len(starts) * size)
        for start in itertools.cycle(starts) if repeat else starts:
            yield self._batch(int(start), size)

    def _batch(self, start: int, size: int) -> Batch:
        records = self._records[start : start + size]
        labels, dense = records["labels"].astype(np.float32), records["dense"].astype(np.float32)
        remedy = "Check whether the file holds floats or integers."
        if not self._options.float_dense:
            with np.errstate(all="ignore"):
                dense = np.log1p(dense)
            remedy = f"An integer x is read as ln(x + 1), so it can't be negative. {remedy}"
        check_finite(np.hstack([labels, dense]), self._file, start, remedy)
        ends = np.cumsum([hotness.sum() for hotness in self._hotness], dtype=int)
        sparse = tuple(
            keys_of(values, np.tile(hotness, (len(records), 1)))
            for values, hotness in zip(np.split(records["keys"], ends, axis=1), self._hotness, strict=False)
        )
        return Batch(labels, dense, sparse)
