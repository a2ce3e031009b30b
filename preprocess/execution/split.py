"""Holds validation rows out of the training files, at random or by time."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from ctrforge.errors import DataError
from preprocess.execution.raw_dataset import TIME_COLUMN, HoldoutSplit, RawDataset
from preprocess.execution.spill import read_tables, write_tables
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.times import time_parts
from preprocess.workflow.statistics import ExactQuantiles


def _count_and_times(context: None, block: Block, stats: ReadStats) -> tuple[int, pa.Table | None]:
    """A block's number of rows, and its times if the split is by time."""
    has_times = TIME_COLUMN in block.table.column_names
    return len(block.table), block.table.select([TIME_COLUMN]) if has_times else None


def split(dataset: RawDataset, fraction: float, seed: int, scratch: Path) -> tuple[RawDataset, RawDataset]:
    """Splits a dataset into training and validation rows, in one pass.

    If the dataset has a time column, the latest rows are held out, and rows of equal time stay together.
    Otherwise each row is held out with the probability `fraction`.
    """
    counts = []
    spill = scratch / "times.arrow"
    values = ExactQuantiles(scratch / "times")
    with write_tables([spill]) as write:
        for count, times in dataset.map(_count_and_times):
            counts.append(count)
            if times:
                write([times])
                values.add(time_parts(times[TIME_COLUMN])[0])
    holdout = HoldoutSplit(fraction, seed, [0, *itertools.accumulate(counts)])
    if values.count:
        training_rows = min(math.floor(values.count * (1 - fraction) + 1e-9), values.count - 1)
        value = values.at(training_rows)
        # The remainders decide among the rows that have this value.
        remainders = ExactQuantiles(scratch / "remainders")
        earlier = 0
        for times in read_tables(spill):
            block_values, block_remainders = time_parts(times[TIME_COLUMN])
            earlier += int((block_values < value).sum())
            remainders.add(block_remainders[block_values == value])
        remainder = remainders.at(training_rows - earlier)
        if not earlier and remainder == remainders.at(0):
            raise DataError(
                f"{dataset.name}, column {dataset.parser.time_column!r}: the earliest time reaches into the "
                f"last {fraction:.0%} of the rows, so none would be left to train on.",
                "Lower --valid_fraction.",
            )
        holdout = replace(holdout, time=(value, remainder))
    return dataset.with_parser(holdout=holdout), dataset.with_parser(holdout=holdout, selects_holdout=True)
