"""Holds validation rows out of the training files, at random or by time."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctrforge.errors import DataError
from preprocess.execution.raw_dataset import TIME_COLUMN, HoldoutSplit, RawDataset
from preprocess.readers.block import Block, ReadStats
from preprocess.workflow.statistics import ExactQuantiles


def _count_and_times(context: None, block: Block, stats: ReadStats) -> tuple[int, np.ndarray]:
    """A block's number of rows, and its times if the split is by time."""
    has_times = TIME_COLUMN in block.table.column_names
    return len(block.table), block.table[TIME_COLUMN].to_numpy() if has_times else np.empty(0)


def split(dataset: RawDataset, fraction: float, seed: int, scratch: Path) -> tuple[RawDataset, RawDataset]:
    """Splits a dataset into training and validation rows, in one pass.

    If the dataset has a time column, the latest rows are held out, and rows of equal time stay together.
    Otherwise each row is held out with the probability `fraction`.
    """
    counts = []
    times = ExactQuantiles(scratch / "times")
    for count, values in dataset.map(_count_and_times):
        counts.append(count)
        times.add(values)
    holdout = HoldoutSplit(fraction, seed, [0, *itertools.accumulate(counts)])
    if times.count:
        training_rows = min(math.floor(times.count * (1 - fraction) + 1e-9), times.count - 1)
        holdout = replace(holdout, time=times.at(training_rows))
        if holdout.time == times.at(0):
            raise DataError(
                f"{dataset.name}, column {dataset.parser.time_column!r}: the earliest time reaches into the "
                f"last {fraction:.0%} of the rows, so none would be left to train on.",
                "Lower --valid_fraction.",
            )
    return dataset.with_parser(holdout=holdout), dataset.with_parser(holdout=holdout, selects_holdout=True)
