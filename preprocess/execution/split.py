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
    has_times = TIME_COLUMN in block.table.column_names
    return len(block.table), block.table[TIME_COLUMN].to_numpy() if has_times else np.empty(0)


def split(rows: RawDataset, fraction: float, seed: int, scratch: Path) -> tuple[RawDataset, RawDataset]:
    """By time, the latest rows are held out, and those of one moment stay together."""
    counts, times = [], ExactQuantiles(scratch / "times")
    for count, values in rows.map(_count_and_times):
        counts.append(count)
        times.add(values)
    cut = HoldoutSplit(fraction, seed, [0, *itertools.accumulate(counts)])
    if times.count:
        cut = replace(
            cut, time=times.at(min(math.floor(times.count * (1 - fraction) + 1e-9), times.count - 1))
        )
        if cut.time == times.at(0):
            raise DataError(
                f"{rows.name}, column {rows.parser.time_column!r}: the earliest time reaches into the "
                "last "
                f"{fraction:.0%} of the rows, so none would be left to train on. Lower --valid_fraction."
            )
    return rows.with_(cut=cut), rows.with_(cut=cut, takes_held_out=True)
