"""HugeCTR's `hugectr.tools` module, whose DataGenerator writes random data in each reader's format.

As in HugeCTR, the data differs from run to run, and holds no signal to learn.
"""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.compat.errors import ScriptError, as_script_errors, unsupported
from ctrforge.compat.limits import hugectr_log
from ctrforge.compat.parameters import DataGeneratorParams
from ctrforge.compat.readers.binary import key_type
from ctrforge.data.batch import offsets_of
from ctrforge.graph.layers.base import check_size
from ctrforge.io.output_file import replacing_file
from ctrforge.io.paths import local_path

__all__ = ["DataGenerator", "DataGeneratorParams"]
_EXPONENTS = {"Long": 0.9, "Medium": 1.1, "Short": 1.3}
_ROWS_PER_BLOCK = 65536


def __getattr__(name: str) -> Any:
    raise AttributeError(name) if name.startswith("_") else unsupported(f"hugectr.tools.{name}")


class DataGenerator:
    """HugeCTR's writer of random training and evaluation data."""

    @as_script_errors()
    def __init__(self, data_generator_params: DataGeneratorParams) -> None:
        # HugeCTR copies the parameters too, so that later changes to them don't reach this generator.
        params = self._params = DataGeneratorParams(**vars(data_generator_params))
        self._random = np.random.default_rng()
        self._sizes = list(params.slot_size_array)
        self._hotness = list(params.nnz_array) or [1] * params.num_slot
        for name, values in (("slot_size_array", self._sizes), ("nnz_array", self._hotness)):
            if len(values) != params.num_slot:
                raise ScriptError(f"{name} has {len(values)} entries, but num_slot is {params.num_slot}.")
            for value in values:
                check_size(f"each entry of {name}", value)
        for name in ("label_dim", "num_files", "eval_num_files", "num_samples_per_file"):
            if name == "label_dim" or params.format.name in ("Parquet", "Norm"):
                check_size(name, getattr(params, name))
        self._exponent = None
        if params.dist_type.name == "PowerLaw":
            self._exponent = _EXPONENTS.get(params.power_law_type.name, params.alpha)
            if self._exponent <= 0 or abs(self._exponent - 1) < 1e-6:
                raise ScriptError(f"alpha must be above 0 and must not be 1, but it is {params.alpha}.")
        key_count = sum(self._sizes) if params.format.name == "Norm" else max(self._sizes, default=0)
        if key_count > 2**32 and not params.i64_input_key:
            raise ScriptError(f"{key_count:,} keys don't fit 32 bits. Pass i64_input_key=True.")
        self._key_type = key_type(params.i64_input_key)

    @as_script_errors()
    def generate(self) -> None:
        """Writes the training data, and then the evaluation data."""
        params = self._params
        for source, folder_name, files, rows in (
            (params.source, "train", params.num_files, params.num_samples),
            (params.eval_source, "val", params.eval_num_files, params.eval_num_samples),
        ):
            folder = os.path.join(os.path.dirname(source) or ".", folder_name)
            if params.format.name == "Parquet":
                paths = [f"{folder}/gen_{number}.parquet" for number in range(files)]
                _write_text(f"{folder}/_metadata.json", json.dumps(self._metadata(paths)))
                _write_listed_files(source, paths, self._write_parquet)
            elif params.format.name != "Norm":
                with replacing_file(local_path(source)) as stream:
                    self._write_raw(stream, rows)
            elif local_path(source).exists():
                hugectr_log(f"{source} exists, so it is kept. Remove it to generate new data.")
                continue
            else:
                _write_listed_files(
                    source, [f"{folder}/gen_{n}.data" for n in range(files)], self._write_norm
                )
            hugectr_log(f"{source} done!")

    def _ids(self, size: int, shape: Any) -> np.ndarray:
        """Draws ids below `size`, uniformly or by the power law."""
        if self._exponent is None:
            return self._random.integers(size, size=shape)
        power = 1 - self._exponent
        ranks = ((size**power - 1) * self._random.random(shape) + 1) ** (1 / power)
        return np.minimum(np.rint(ranks).astype(np.int64), size) - 1

    def _column_names(self) -> list[str]:
        labels = self._params.label_dim
        count = labels + self._params.dense_dim + len(self._sizes)
        return [f"label{index}" if index < labels else f"C{index}" for index in range(count)]

    def _metadata(self, paths: list[str]) -> dict[str, Any]:
        """The content of `_metadata.json`, which gives the files' rows and the columns' roles."""
        params = self._params
        columns = [{"col_name": name, "index": index} for index, name in enumerate(self._column_names())]
        first_slot = params.label_dim + params.dense_dim
        return {
            "file_stats": [{"file_name": path, "num_rows": params.num_samples_per_file} for path in paths],
            "labels": columns[: params.label_dim],
            "conts": columns[params.label_dim : first_slot],
            "cats": columns[first_slot:],
        }

    def _write_parquet(self, stream: BinaryIO) -> None:
        params = self._params
        rows = params.num_samples_per_file
        columns = list(
            map(pa.array, self._random.random((params.label_dim + params.dense_dim, rows), np.float32))
        )
        for size, most in zip(self._sizes, self._hotness, strict=True):
            offsets = offsets_of(self._random.integers(1, most + 1, rows))
            ids = pa.array(self._ids(size, offsets[-1]).astype(self._key_type))
            columns.append(ids if most == 1 else pa.ListArray.from_arrays(offsets.astype(np.int32), ids))
        # The cuDF of HugeCTR's image misreads compressed pages of version 2.
        pq.write_table(pa.table(columns, self._column_names()), stream, data_page_version="1.0")

    def _write_norm(self, stream: BinaryIO) -> None:
        params = self._params
        has_checksums = params.check_type.name == "Sum"
        counts = params.num_samples_per_file, params.label_dim, params.dense_dim, len(self._sizes)
        stream.write(_records([np.array([[has_checksums, *counts, 0, 0, 0]], "<i8")], has_checksums))
        offsets = offsets_of(np.array(self._sizes, np.int64))
        for block in _blocks(params.num_samples_per_file):
            rows = len(block)
            fields = [self._random.random((rows, params.label_dim + params.dense_dim), np.float32)]
            for size, offset, count in zip(self._sizes, offsets, self._hotness, strict=False):
                keys = offset + self._ids(size, (rows, count))
                fields += [np.full((rows, 1), count, "<i4"), keys.astype(self._key_type)]
            stream.write(_records(fields, has_checksums))

    def _write_raw(self, stream: BinaryIO, rows: int) -> None:
        params = self._params
        number_type = np.dtype("<f4") if params.float_label_dense else self._key_type
        for block in _blocks(rows):
            labels = np.repeat(block[:, None] % 2, params.label_dim, axis=1)
            dense = np.tile(np.arange(params.dense_dim), (len(block), 1))
            keys = [
                self._ids(size, (len(block), count)).astype(self._key_type)
                for size, count in zip(self._sizes, self._hotness, strict=True)
            ]
            stream.write(_records([np.hstack([labels, dense]).astype(number_type), *keys], False))


def _blocks(rows: int) -> Iterator[np.ndarray]:
    """Yields the numbers of a file's rows, a block at a time."""
    return (np.arange(start, min(start + _ROWS_PER_BLOCK, rows)) for start in range(0, rows, _ROWS_PER_BLOCK))


def _records(fields: list[np.ndarray], has_checksums: bool) -> bytes:
    """The bytes of rows that join these matrices, each row between its length and its checksum if asked."""
    content = np.hstack([field.view(np.uint8) for field in fields])
    if has_checksums:
        lengths = np.full((len(content), 1), content.shape[1], "<i4").view(np.uint8)
        content = np.hstack([lengths, content, content.sum(axis=1, dtype=np.uint8, keepdims=True)])
    return content.tobytes()


def _write_listed_files(file_list: str, paths: list[str], write: Callable[[BinaryIO], None]) -> None:
    """Writes data files, and last their list, so that an interrupted run leaves no list of missing files."""
    for path in paths:
        with replacing_file(local_path(path)) as stream:
            write(stream)
    _write_text(file_list, "".join(f"{line}\n" for line in [len(paths), *paths]))


def _write_text(location: str, text: str) -> None:
    with replacing_file(local_path(location)) as stream:
        stream.write(os.fsencode(text))
