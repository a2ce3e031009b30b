"""Fits count and target encoders, and computes the numbers that the training rows themselves get.

Each encoder's categories are spilled with their row numbers, and summed up by fold. If they don't fit in
memory, they are partitioned by hash, and each partition is summed up alone.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.data.decode import one_array
from ctrforge.errors import DataError
from preprocess.execution.raw_dataset import RawDataset, RowValues, time_name
from preprocess.execution.spill import partition_table, read_tables, write_tables
from preprocess.memory import Budget
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.times import time_parts
from preprocess.vocabulary.hashing import text_hashes, uniform_by_row
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary, counts_table
from preprocess.workflow.encoders import Encoder, JoinGroupby, TargetEncoding
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.statistics import Encoding, ExactQuantiles

_PARTITIONS = 16
# A hash has eight hexadecimal digits, and each level of partitions uses one.
_MAX_DEPTH = 7
# Keeps the folds apart from a validation split that has the same seed.
_FOLD_STREAM = 1 << 40


def fit_encoders(
    fitted: FittedWorkflow, dataset: RawDataset, budget: Budget, scratch: Path
) -> FittedWorkflow:
    """Fits the workflow's encoders in one pass, and makes `dataset` yield its rows' encoded values."""
    encoders = fitted.workflow.encoders
    if not encoders:
        return fitted
    files = {name: scratch / f"encoder{number}" for number, name in enumerate(encoders)}
    starts = [0]
    with write_tables(list(files.values())) as write:
        for tables in dataset.map(_encoder_rows, encoders, scratch):
            rows = np.arange(starts[-1], starts[-1] + len(tables[0]))
            write([table.append_column("row", [rows]) for table in tables])
            starts.append(starts[-1] + len(rows))
    if not starts[-1]:
        raise dataset.no_rows_error()
    statistics = dict(fitted.statistics)
    categories = {}
    for name, encoder in encoders.items():
        folds = _Folds.of(encoder, files[name], f"{dataset.name}, feature {name!r}")
        categories[name], statistics[name, 0] = _fit(folds, files[name], starts[-1], budget.counts // 4)
    dataset.row_values = RowValues({name: file.with_suffix(".rows") for name, file in files.items()}, starts)
    return replace(fitted, statistics=statistics, encoded_categories=categories, fitted_rows=starts[-1])


def _encoder_rows(encoders: Mapping[str, Encoder], block: Block, stats: ReadStats) -> list[pa.Table]:
    """For each encoder, a table of the block's categories, with the labels and times that it needs."""
    tables = []
    for name, encoder in encoders.items():
        columns = {"category": block.table[name], "label": np.zeros(len(block.table), np.float32)}
        if isinstance(encoder, TargetEncoding):
            columns["label"] = block.table[encoder.target]
            if encoder.time:
                columns["time"] = time_parts(block.table[time_name(encoder.time)])[0]
        tables.append(pa.table(columns))
    return tables


def _known_labels(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """What each row adds to a count and to a sum of labels. A row that lacks the label adds nothing."""
    labels = table["label"].to_numpy().astype(np.float64)
    return (~np.isnan(labels)).astype(np.float64), np.nan_to_num(labels)


@dataclass(frozen=True)
class _Folds:
    """Assigns an encoder's rows to folds or periods, and says which rows each of them may see."""

    encoder: Encoder
    count: int = 1
    # For periods: the last time of each period but the last.
    boundaries: np.ndarray | None = None
    # The mean label outside each fold, followed by the mean of all rows.
    priors: np.ndarray | None = None

    @classmethod
    def of(cls, encoder: Encoder, file: Path, source: str) -> "_Folds":
        if not isinstance(encoder, TargetEncoding):
            return cls(encoder, priors=np.zeros(2))
        folds = cls(encoder, encoder.kfold)
        if encoder.time:
            times = ExactQuantiles(file.with_suffix(".times"))
            for table in read_tables(file):
                times.add(table["time"].to_numpy())
            boundaries = np.unique(times.quantiles(encoder.periods))
            folds = cls(encoder, len(boundaries) + 1, boundaries)
        counts, sums = np.zeros((2, folds.count))
        for table in read_tables(file):
            is_known, labels = _known_labels(table)
            numbers = folds.numbers(table)
            counts += np.bincount(numbers, is_known, folds.count)
            sums += np.bincount(numbers, labels, folds.count)
        if np.count_nonzero(counts) < 2:
            cause = "there are too few rows"
            if encoder.time:
                cause = f"nearly all rows have the same {encoder.time!r}"
            raise DataError(f"{source}: {cause}, so no row has others to learn from.", "Give more rows.")
        priors = (sums.sum() - np.r_[sums, 0]) / (counts.sum() - np.r_[counts, 0])
        return replace(folds, priors=priors)

    def numbers(self, table: pa.Table) -> np.ndarray:
        """The fold of each row in a table of consecutive rows."""
        if not isinstance(self.encoder, TargetEncoding) or not len(table):
            return np.zeros(len(table), np.int64)
        if self.boundaries is not None:
            return np.searchsorted(self.boundaries, table["time"].to_numpy())
        uniform = uniform_by_row(table["row"][0].as_py(), len(table), _FOLD_STREAM + self.encoder.fold_seed)
        return (uniform * self.count).astype(np.int64)

    def visible(self, totals: np.ndarray) -> np.ndarray:
        """Turns totals by category and fold into the totals that a row of that category and fold may see."""
        if isinstance(self.encoder, JoinGroupby):
            return totals - self.encoder.leave_one_out
        everything = totals.sum(-1, keepdims=True) if self.boundaries is None else totals.cumsum(-1)
        return everything - totals


def _fit(folds: _Folds, file: Path, rows: int, max_bytes: int) -> tuple[Vocabulary, Encoding]:
    """Learns one encoder from its spilled rows, and writes each row's number into a `.rows` file."""
    assert folds.priors is not None
    row_values = file.with_suffix(".rows")
    with write_tables([file.with_suffix(".0")]) as write, open(row_values, "wb") as stream:
        for table in read_tables(file):
            stream.write(bytes(4 * len(table)))  # a full disk must show here, and not in the mapped file
            write([table.select(["category", "label", "row"]).append_column("fold", [folds.numbers(table)])])
    file.unlink()
    values = []
    with pq.ParquetWriter(file.with_suffix(".parquet"), FIELDS, use_dictionary=False) as writer:
        for part, index, totals in _summed_partitions(file.with_suffix(".0"), folds.count, max_bytes):
            counts, sums = totals
            by_fold = folds.encoder.encode(folds.visible(counts), folds.visible(sums), folds.priors[:-1])
            for table in read_tables(part):
                codes = index.find(one_array(table, "category"))
                # Mapped anew for each table, so that written pages don't count as the process's memory.
                mapped = np.memmap(row_values, np.float32, "r+", shape=rows)
                mapped[table["row"].to_numpy()] = by_fold[codes, table["fold"].to_numpy()]
            writer.write_table(counts_table(index.values, index.counts))
            values.append(folds.encoder.encode(counts.sum(1), sums.sum(1), folds.priors[-1]))
    unseen = folds.encoder.encode(np.zeros(1), np.zeros(1), folds.priors[-1])
    encoding = Encoding(np.concatenate([*values, unseen], dtype=np.float32))
    return Vocabulary((file.with_suffix(".parquet"),)), encoding


def _summed_partitions(
    file: Path, folds: int, max_bytes: int, depth: int = 0
) -> Iterator[tuple[Path, StringIndex, np.ndarray]]:
    """Yields files that divide the rows by category, each with what `_summed` returns for it."""
    if summed := _summed(file, folds, max_bytes if depth < _MAX_DEPTH else None):
        yield file, *summed
        file.unlink()
        return
    parts = [file.with_name(f"{file.name}-{number}") for number in range(_PARTITIONS)]
    with write_tables(parts) as write:
        for table in read_tables(file):
            digits = text_hashes(one_array(table, "category")) // _PARTITIONS**depth % _PARTITIONS
            write(partition_table(table, digits, _PARTITIONS)[1])
    file.unlink()
    yield from itertools.chain.from_iterable(
        _summed_partitions(part, folds, max_bytes, depth + 1) for part in parts
    )


def _summed(file: Path, folds: int, max_bytes: int | None) -> tuple[StringIndex, np.ndarray] | None:
    """Indexes a file's categories, with their counts and sums of labels as `[2, categories, folds]`.

    Returns None if these need more than `max_bytes`.
    """
    index = StringIndex()
    for table in read_tables(file):
        index.add(one_array(table, "category"))
        if max_bytes is not None and len(index) * (48 + 16 * folds) + index.values.nbytes > max_bytes:
            return None
    totals = np.zeros((2, len(index) * folds))
    for table in read_tables(file):
        cells = index.find(one_array(table, "category")) * folds + table["fold"].to_numpy()
        for total, values in zip(totals, _known_labels(table), strict=True):
            np.add.at(total, cells, values)
    return index, totals.reshape(2, len(index), folds)
