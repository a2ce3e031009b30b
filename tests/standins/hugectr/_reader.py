"""The Parquet reader, with `repeat_dataset=True` (src/data_readers/, src/pybind/add_input.cpp)."""

import itertools
import json
import os
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import _cudf
from ._process import abort, log, require


class Slot(NamedTuple):
    """One column's keys. Row i has `keys[starts[i] : starts[i + 1]]`."""

    starts: np.ndarray
    keys: np.ndarray


class Keys(NamedTuple):
    """One sparse input of a batch. `cells` gives each key's row * slot count + slot."""

    keys: np.ndarray
    cells: np.ndarray
    rows: int
    slots: int


class Batch(NamedTuple):
    labels: np.ndarray
    dense: np.ndarray
    sparse: dict


def _hang(message):
    """A reader thread logs a runtime_error and ends (include/data_readers/data_reader_worker_group.hpp)."""
    abort(f"{message}; HugeCTR would hang, waiting for its reader")


def _read_file_list(path):
    require(os.path.isfile(path), f"file list open failed: {path}")
    with open(path, newline="\n") as file:
        count, *lines = file.read().split("\n")
    require(int(count) > 0, "The file format is invalid or there is no data file in the file list.")
    return (lines + [""] * int(count))[: int(count)]


def _flatten(column):
    """A column's values and, for a list column, where each row starts. Nothing reads the validity mask."""
    array, starts = pa.concat_arrays(column.chunks), None
    if pa.types.is_fixed_size_list(array.type):
        array = array.cast(pa.list_(array.type.value_type))
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        array, starts = array.values, array.offsets.to_numpy()
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        _hang(f"Parquet key type error: {array.type}")
    return array.fill_null(0).to_numpy(), starts


class Reader:
    """An endless stream of batches. `inputs` has the sparse inputs' parameters."""

    def __init__(self, params, source, batch_size, label_dim, dense_dim, inputs, wide_keys, gpus=1):
        if params.data_reader_type != "Parquet":
            raise NotImplementedError("the stand-in simulates the Parquet reader only")
        self._files = _read_file_list(source)
        self._batch_size, self._label_dim, self._width = batch_size, label_dim, label_dim + dense_dim
        self._inputs, self._key_bytes = inputs, 8 if wide_keys else 4
        self._offsets = [0, *itertools.accumulate(params.slot_size_array)][:-1]
        self._read_metadata(os.path.dirname(self._files[0]))
        self._last_group = None, None
        # In sequence the workers share one stream. Otherwise each has its own files, and they take turns.
        workers = 1 if params.read_file_sequentially else min(params.num_workers, len(self._files), gpus)
        self._workers = itertools.cycle([self._batches(first, workers) for first in range(workers)])
        self._next = next(next(self._workers))  # the reader's threads start at once

    def _read_metadata(self, folder):
        path = os.path.join(folder, "_metadata.json")
        require(os.path.isfile(path), f"file_stream.is_open() failed: {path}")
        with open(path) as file:
            metadata = json.load(file)
        self._group_counts = {}
        for stats in metadata["file_stats"]:
            name = os.path.basename(stats["file_name"])
            if os.path.exists(os.path.join(folder, name)):
                footer = pq.read_metadata(os.path.join(folder, name))
                if footer.num_rows != stats["num_rows"]:
                    abort("Parquet file number of rows mismatch with _metadata.json")
                self._group_counts[name] = footer.num_row_groups
        labels, dense, self._key_columns = (
            sorted({column["index"] for column in metadata[kind]}) for kind in ("labels", "conts", "cats")
        )
        self._float_columns = labels + dense

    def _row_groups(self, first, stride):
        for position in itertools.count(first, stride):
            path = self._files[position % len(self._files)]
            if os.path.basename(path) not in self._group_counts:
                abort(f"_metadata.json does not describe {path}")
            if not self._files[0].endswith(".parquet") or not os.path.exists(path):
                _hang(f"failed to read a file: {path}")
            for number in range(self._group_counts[os.path.basename(path)]):
                if self._last_group[0] != (path, number):
                    self._last_group = (path, number), self._decode(_cudf.read_row_group(path, number))
                yield self._last_group[1]

    def _decode(self, table):
        if max(self._float_columns + self._key_columns) >= table.num_columns:
            abort("_metadata.json names a column index that the file lacks")
        slot_count = sum(source.slot_num for source in self._inputs)
        if len(self._key_columns) < slot_count:
            abort("_metadata.json has fewer categorical columns than the model has slots")
        floats = np.hstack([self._floats(table.column(index)) for index in self._float_columns])
        if floats.shape[1] != self._width:
            _hang("Parquet reader: Dense dim of given file and dense dim doesn't match")
        offsets = itertools.chain(self._offsets, itertools.repeat(0))
        return floats, [self._slot(table.column(i), next(offsets)) for i in self._key_columns[:slot_count]]

    def _floats(self, column):
        values, _ = _flatten(column)
        if len(values) % len(column):
            _hang("dense dim is not fixed")
        if values.dtype != np.float32:
            log("Parquet reader: Vector Dense KeyType Must be float", "ERROR")
            values = np.resize(values.view(np.uint8), 4 * len(values)).view(np.float32)
        return values.reshape(len(column), -1)

    def _slot(self, column, offset):
        keys, starts = _flatten(column)
        if keys.dtype.kind not in "iu" or keys.itemsize != self._key_bytes:
            _hang("Parquet key type error")
        keys = keys.astype(np.int64) + offset
        starts = np.arange(len(keys) + 1) if starts is None else starts
        return Slot(starts, keys if self._key_bytes == 8 else keys % 2**32)

    def _batches(self, first, stride):
        pieces, filled = [], 0
        for floats, slots in self._row_groups(first, stride):
            start = 0
            while start < len(floats):
                end = min(len(floats), start + self._batch_size - filled)
                pieces.append((floats[start:end], slots, start, end, filled))
                filled, start = filled + end - start, end
                if filled == self._batch_size:
                    yield self._join(pieces)
                    pieces, filled = [], 0

    def _join(self, pieces):
        floats, sparse, first_slot = np.vstack([piece[0] for piece in pieces]), {}, 0
        for source in self._inputs:
            keys, cells = [], []
            for (_, slots, start, end, row), slot in itertools.product(pieces, range(source.slot_num)):
                starts, values = slots[first_slot + slot]
                keys.append(values[starts[start] : starts[end]])
                rows = np.repeat(np.arange(row, row + end - start), np.diff(starts[start : end + 1]))
                cells.append(rows * source.slot_num + slot)
            keys, cells = np.concatenate(keys), np.concatenate(cells)
            if len(keys) > self._batch_size * sum(source.nnz_per_slot):
                abort(f"the keys of {source.top_name} overrun the buffer that nnz_per_slot sized")
            order = np.argsort(cells, kind="stable")
            sparse[source.top_name] = Keys(keys[order], cells[order], self._batch_size, source.slot_num)
            first_slot += source.slot_num
        return Batch(floats[:, : self._label_dim], floats[:, self._label_dim :], sparse)

    def read(self):
        batch, self._next = self._next, next(next(self._workers))
        return batch
