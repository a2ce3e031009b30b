"""Makes passes over raw data: each partition is read, checked and converted, then given to a function."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, is_list, one_array
from ctrforge.errors import DataError, listing
from preprocess.execution.block_cache import CachedBlock, encode_categoricals
from preprocess.execution.data_quality import (
    check_consistency,
    count_day_numbers,
    count_number_formats,
    count_rounded_ids,
)
from preprocess.execution.workers import Workers
from preprocess.readers.block import Block, ReadOptions, ReadStats
from preprocess.readers.labels import as_labels, as_quantities, check_any_label
from preprocess.readers.partitions import Partition, partitions
from preprocess.readers.sources import Source, empty_error, names_of
from preprocess.readers.times import as_times, time_parts
from preprocess.readers.values import (
    TEXT,
    BadValueError,
    as_numbers,
    has_any_byte,
    item_by_item,
    lengths_of,
    without_padding,
)
from preprocess.readers.weights import as_weights
from preprocess.vocabulary.hashing import uniform_by_row
from preprocess.workflow.definition import Workflow
from preprocess.workflow.inputs import feature_input
from preprocess.workflow.operators import Split
from preprocess.workflow.side_table import JoinedColumns

# The column for the times of --split_by. The NUL character keeps it apart from every column of a user's file.
TIME_COLUMN = "\0time"


def time_name(column: str) -> str:
    """The name under which a parsed block holds the times of `column`, for target encoding."""
    return f"{TIME_COLUMN} {column}"


@contextlib.contextmanager
def error_context(origin: Origin, column: str) -> Iterator[None]:
    """Turns a BadValueError into a DataError that names the file, the row and `column`."""
    try:
        yield
    except BadValueError as error:
        raise origin.error(column, error.problem, error.row) from None


@dataclass(frozen=True)
class HoldoutSplit:
    """The rule that holds rows out for validation: those from a time on, or a seeded random fraction."""

    fraction: float
    seed: int
    # The position of each partition's first row.
    starts: Sequence[int]
    # For a split by time: the earliest time that is held out, in the two parts that `as_times` gives.
    time: tuple[float, float] | None = None

    def is_held_out(self, block: Block, number: int) -> np.ndarray:
        """For each row of the block from partition `number`, whether the row goes to validation."""
        if self.time is not None:
            values, remainders = time_parts(block.table[TIME_COLUMN])
            return (values > self.time[0]) | ((values == self.time[0]) & (remainders >= self.time[1]))
        return uniform_by_row(self.starts[number], len(block.table), self.seed) < self.fraction


@dataclass(frozen=True)
class BlockParser:
    """Reads a partition into a block whose columns have the types that a workflow needs.

    Without a workflow, the block stays as it was read.
    """

    options: ReadOptions
    workflow: Workflow | None = None
    time_column: str | None = None
    holdout: HoldoutSplit | None = None
    # Whether to keep the rows that `holdout` holds out, or else the others.
    selects_holdout: bool = False

    def parse(self, partition: Partition, number: int, stats: ReadStats) -> Block:
        """Reads, converts and splits one partition. `number` is the partition's position in the pass."""
        block = partition.read(self.options, stats)
        stats.rows.update(block.rows_by_source())
        if self.workflow is None:
            return block
        block = self._convert(block, self.workflow, stats)
        if self.holdout is None:
            return block
        return block.only(self.holdout.is_held_out(block, number) == self.selects_holdout)

    def _convert(self, block: Block, workflow: Workflow, stats: ReadStats) -> Block:
        """Converts each column to the type that its role needs, and skips or refuses the bad rows.

        Every row that can be skipped is found here, so every pass drops the same rows.
        """
        while True:
            # An attempt that meets a bad row starts again without it, so its counters must be discarded.
            attempt = ReadStats()
            columns = {}
            name = ""
            joined = JoinedColumns(block.table, workflow.tables)
            try:
                for output in workflow.outputs:
                    feature = workflow.features.get(output)
                    name = " x ".join(feature.inputs) if feature else output
                    if output in workflow.labels and output not in workflow.quantities:
                        columns[output] = _convert_label(block, output, workflow, attempt)
                        continue
                    if feature:
                        column = feature_input(workflow, output, joined)
                        if output in workflow.date_parts:
                            count_day_numbers(joined[name], name, attempt)
                    elif output in workflow.kept_from_tables:
                        column = joined[workflow.kept_from_tables[output]]
                    else:
                        column = one_array(block.table, output)
                    columns[output] = convert_column(column, output, workflow, attempt)
                if len(workflow.labels) > 1:
                    name = workflow.labels[0]
                    check_any_label([columns[label] for label in workflow.labels])
                for side in workflow.tables:
                    attempt.counters[side.name, "joined"] += joined.matches(side)
                    attempt.counters[side.name, "to join"] += len(block.table)
                for name in workflow.time_columns:
                    columns[time_name(name)] = as_times(one_array(block.table, name), name, attempt)
                if self.time_column:
                    name = self.time_column
                    columns[TIME_COLUMN] = as_times(one_array(block.table, name), name, attempt)
            except BadValueError as bad_value:
                problem = bad_value.problem + where_joined_from(name, workflow)
                error = block.origin.error(name, problem, bad_value.row)
                if bad_value.rows is None or not self.options.skips_bad_rows:
                    raise error from None
                stats.skip(error, int(bad_value.rows.sum()))
                block = block.only(~bad_value.rows)
                continue
            stats.add(attempt)
            return Block(pa.table(columns), block.origin)


def where_joined_from(column: str, workflow: Workflow) -> str:
    """A sentence for an error message that names the column's side table, or nothing for the log's column."""
    for side in workflow.tables:
        if side.provides(column):
            return f" The value comes from {side.name}, by this row's {listing(side.on)}."
    return ""


def _convert_label(block: Block, name: str, workflow: Workflow, stats: ReadStats) -> pa.Array:
    """Converts a binary label to float32, and counts how its values are written."""
    column = one_array(block.table, name)
    labels = as_labels(column, name, workflow.positives[name], stats, len(workflow.labels) > 1)
    stats.counters[name, "1"] += int((labels == 1).sum())
    # Negative labels are counted by source, because one file may write -1 where another writes 0.
    for value in (-1, 0):
        for source, count in block.rows_by_source(labels == value).items():
            stats.counters[name, f"{value} in {source}"] += count
    return pa.array(np.maximum(labels, 0).astype(np.float32))


def convert_column(column: pa.Array, name: str, workflow: Workflow, stats: ReadStats) -> pa.Array:
    """Converts a quantity label to float32, and a feature to the lists, text or numbers that it needs."""
    if name in workflow.labels:
        values = as_quantities(column, workflow.decimal, len(workflow.labels) > 1)
        count_number_formats(column, values, name, stats)
        return pa.array(values.astype(np.float32))
    if name == workflow.weight:
        values = as_weights(column, workflow.decimal)
        count_number_formats(column, values, name, stats)
        return pa.array(values.astype(np.float32))
    chain = workflow.chains.get(name)
    if chain is None:  # a kept column
        return column
    if chain and isinstance(chain[0], Split):
        is_text = not is_list(column.type)
        column = chain[0].lists(column)
        stats.counters[name, "split"] += not is_text or bool((lengths_of(column) > 1).any())
        chain = chain[1:]
    if sequence := workflow.sequences.get(name):
        column = sequence.latest(column)
        stats.counters[name, f"longest {lengths_of(column).max(initial=0)}"] += 1
    stats.counters[name, "list"] += is_list(column.type)

    def read(items: pa.Array) -> pa.Array:
        if chain and chain[0].reads_text:
            if items.type == TEXT and not has_any_byte(items, b".+E"):  # the usual ids need neither step
                return items
            count_rounded_ids(items, name, stats)
            return without_padding(items) if workflow.trims_decimals else items
        values = as_numbers(items, workflow.decimal)
        count_number_formats(items, values, name, stats)
        return items if items.type == pa.float64() else pa.array(values)

    return item_by_item(column, read)


@dataclass(frozen=True)
class _MapTask:
    """What a worker needs to run one call of `RawDataset.map` on a partition."""

    parser: BlockParser
    function: Callable[[Any, Block, ReadStats], Any]
    context: Any
    # The folder in which to cache the parsed blocks, or None if no later pass needs them.
    cache_folder: Path | None


@dataclass(frozen=True)
class RowValues:
    """Features whose number for each training row is already known, in files of float32."""

    files: Mapping[str, Path]
    # The position of each block's first row, followed by the number of rows.
    starts: Sequence[int]

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        """Yields each block's values."""
        for start, stop in itertools.pairwise(self.starts):
            yield {
                name: np.fromfile(file, np.float32, stop - start, offset=4 * start)
                for name, file in self.files.items()
            }


def _with_values(block: Block, values: Mapping[str, np.ndarray]) -> Block:
    """The block in which `values` take the place of the categories that they encode."""
    table = block.table
    for name, numbers in values.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(numbers, pa.float64()))
    return Block(table, block.origin)


def _parse_and_run(
    task: _MapTask, item: tuple[int, Partition, Mapping[str, np.ndarray]]
) -> tuple[Any, ReadStats, CachedBlock | None]:
    """Parses a numbered partition, caches the block if the task asks for that, and runs the function."""
    number, partition, values = item
    stats = ReadStats()
    block = task.parser.parse(partition, number, stats)
    cached = None
    if task.cache_folder and task.parser.workflow:
        block = encode_categoricals(block, task.parser.workflow)
        with contextlib.suppress(OSError):  # the folder has gone, or the disk is full: the next pass parses
            cached = CachedBlock.write(block, task.cache_folder / str(number))
    return task.function(task.context, _with_values(block, values), stats), stats, cached


def _run_on_cached(
    task: _MapTask, item: tuple[CachedBlock, Mapping[str, np.ndarray]]
) -> tuple[Any, ReadStats]:
    cached, values = item
    stats = ReadStats()
    block = cached.read(delete=not task.cache_folder)
    return task.function(task.context, _with_values(block, values), stats), stats


@dataclass
class RawDataset:
    """Raw files or DataFrames, over whose blocks `map` runs a function in parallel.

    `stats` holds the counters of the latest pass.
    """

    sources: Sequence[Source]
    parser: BlockParser
    workers: Workers
    # For validation data: the training data, whose decimal marks it must agree with.
    training: "RawDataset | None" = None

    def __post_init__(self) -> None:
        self.stats = ReadStats()
        # Set once the encoders have been fitted on these rows.
        self.row_values: RowValues | None = None
        self._cache: tuple[list[CachedBlock], ReadStats] | None = None

    @property
    def name(self) -> str:
        """The names of the sources, for messages."""
        return names_of(self.sources)

    def with_parser(self, **changes: Any) -> "RawDataset":
        """A dataset of the same sources, with `changes` made to the fields of its parser."""
        return replace(self, parser=replace(self.parser, **changes))

    def map(
        self,
        function: Callable[[Any, Block, ReadStats], Any],
        context: Any = None,
        scratch: Path | None = None,
    ) -> Iterator[Any]:
        """Makes one pass over the rows, and yields `function(context, block, stats)` for each block in order.

        With `scratch`, the parsed blocks are cached in that folder for the next pass. The function must then
        leave `stats` alone, because the next pass starts from this pass's counters.
        """
        self.stats = ReadStats()
        task = _MapTask(self.parser, function, context, scratch if self.workers.are_local else None)
        if self._cache is None:
            yield from self._map_raw(task)
            self._check()
            return
        blocks, parsing_stats = self._cache
        if not scratch:
            self._cache = None
        self.stats.add(parsing_stats)
        items = zip(blocks, self._values(), strict=False)
        for result, stats in self.workers.map(_run_on_cached, task, items):
            self.stats.add(stats)
            yield result

    def _values(self) -> Iterable[Mapping[str, np.ndarray]]:
        return self.row_values or itertools.repeat({})

    def _map_raw(self, task: _MapTask) -> Iterator[Any]:
        """Runs a task on the raw files. Caching stops if it would take over a quarter of the free disk."""
        folder = None
        bytes_left = 0
        if task.cache_folder:
            folder = Path(tempfile.mkdtemp(dir=task.cache_folder))
            bytes_left = shutil.disk_usage(task.cache_folder).free // 4
        task = replace(task, cache_folder=folder)
        items = zip(itertools.count(), partitions(self.sources, self.parser.options), self._values())
        blocks = []
        for result, stats, cached in self.workers.map(_parse_and_run, task, items):
            self.stats.add(stats)
            if folder and cached and cached.nbytes < bytes_left:
                bytes_left -= cached.nbytes
                blocks.append(cached)
            elif folder:
                shutil.rmtree(folder, ignore_errors=True)
                folder = None
            yield result
        self._cache = (blocks, self.stats) if folder else None

    def _check(self) -> None:
        """Raises DataError for problems that only a whole pass shows, such as labels written in two ways."""
        if not self.stats.rows.total() and not self.stats.skipped:
            raise empty_error(self.sources)
        parser = self.parser
        if parser.workflow:
            training_stats = self.training.stats if self.training else ReadStats()
            check_consistency(parser.workflow, parser.time_column, self.stats, self.name, training_stats)

    def no_rows_error(self) -> DataError:
        """The error to raise when a pass ended without a row, because of the split or of skipping."""
        if self.parser.holdout:
            return DataError(
                f"{self.name}: the split leaves one side without rows.",
                "Change --valid_fraction, or give more rows.",
            )
        return DataError(
            f"every row of {self.name} was skipped. The first: {''.join(self.stats.examples[:1])}"
        )


def read_options_for(
    workflow: Workflow, skips_bad_rows: bool = False, time_column: str | None = None
) -> ReadOptions:
    """The options with which to read the columns of `workflow`, and `time_column`, from raw files."""
    columns = list(dict.fromkeys([*workflow.columns, *([time_column] if time_column else [])]))
    numeric = {name for name, positive in workflow.positives.items() if positive is None}
    numeric |= set(workflow.weight_columns)
    times_and_kept: set[Any] = {time_column, *workflow.time_columns, *workflow.kept_columns}
    as_text = times_and_kept.union(*(side.on for side in workflow.tables))
    for feature in workflow.features.values():
        (as_text if feature.chain and feature.chain[0].reads_text else numeric).update(feature.inputs)
    return ReadOptions(
        columns,
        [name for name in workflow.kept_columns if name not in workflow.input_columns],
        workflow.header_names,
        workflow.separator,
        skips_bad_rows,
        numeric - as_text,
        may_lack=set(workflow.optional_columns) - times_and_kept,
    )
