"""Applies --on_bad_rows: a row that can't be read either stops the command, or is counted and skipped."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.errors import DataError
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import BadValueError

# Converts a raw column, given its name and the stats to count in. It raises BadValueError for a bad value.
Converter = Callable[[pa.Array, str, ReadStats], pa.Array | np.ndarray]


def skip_or_raise(error: DataError, skips_bad_rows: bool, stats: ReadStats, count: int = 1) -> None:
    """Counts bad rows as skipped, or else raises their error with skipping as a further remedy."""
    if not skips_bad_rows:
        raise DataError(*error.args, "To leave bad rows out, pass --on_bad_rows skip.") from None
    stats.skip(error, count)


def convert_columns(
    block: Block, converters: Mapping[str, tuple[str, Converter]], skips_bad_rows: bool, stats: ReadStats
) -> tuple[Block, ReadStats]:
    """Converts a block's columns, and skips or refuses the rows that have a bad value.

    `converters` maps each output column to its input column and its converter. Skipped rows are counted in
    `stats`. Returns the converted block, and what the converters counted in the rows that remain.
    """
    while True:
        columns = {}
        counted = ReadStats()
        try:
            for output, (name, convert) in converters.items():
                columns[output] = convert(one_array(block.table, name), name, counted)
        except BadValueError as bad_value:
            error = block.origin.error(name, bad_value.problem, bad_value.row)
            if bad_value.rows is None:
                raise error from None
            skip_or_raise(error, skips_bad_rows, stats, int(bad_value.rows.sum()))
            block = block.only(~bad_value.rows)
        else:
            return Block(pa.table(columns), block.origin), counted
