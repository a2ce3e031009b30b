"""Passes over raw rows: each partition is read, checked, typed and split, and then given to a function."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, is_list, one_array
from ctrforge.errors import listing
from preprocess.execution.block_cache import ParsedBlock, compacted
from preprocess.execution.data_quality import check_signs, note_number_signs
from preprocess.execution.workers import Workers
from preprocess.readers.block import Block, ReadOptions, ReadStats
from preprocess.readers.labels import as_labels, as_quantities
from preprocess.readers.sources import Partition, Source, empty_error, partitions
from preprocess.readers.times import as_times
from preprocess.readers.values import BadValueError, as_lists, as_numbers, item_by_item
from preprocess.vocabulary.hashing import uniform_by_row
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Split

# Holds the times of --split_by, under a name that no file has.
TIME_COLUMN = "\0time"


@contextlib.contextmanager
def error_context(origin: Origin, column: str) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise origin.error(column, error.problem, error.row) from None


@dataclass(frozen=True)
class HoldoutSplit:
    """Which rows are held out: those from a time on, or else a seeded share of the positions."""

    fraction: float
    seed: int
    # The position of each partition's first row.
    starts: Sequence[int]
    time: float | None = None

    def holds_out(self, block: Block, number: int) -> np.ndarray:
        if self.time is not None:
            return block.table[TIME_COLUMN].to_numpy() >= self.time
        return uniform_by_row(self.starts[number], len(block.table), self.seed) < self.fraction


@dataclass(frozen=True)
class BlockParser:
    """Without a workflow, blocks stay as they were read."""

    reading: ReadOptions
    workflow: Workflow | None = None
    time_column: str | None = None
    cut: HoldoutSplit | None = None
    takes_held_out: bool = False

    def prepare(self, partition: Partition, number: int, stats: ReadStats) -> Block:
        block = partition.read(self.reading, stats)
        stats.rows[block.origin.source] += len(block.table)
        if self.workflow is None:
            return block
        block = self._typed(block, self.workflow, stats)
        return block.only(self.cut.holds_out(block, number) == self.takes_held_out) if self.cut else block

    def _typed(self, block: Block, workflow: Workflow, stats: ReadStats) -> Block:
        """Every pass drops the same rows, because all that can be skipped is found here."""
        while True:
            columns, counters, name = {}, ReadStats(), ""
            try:
                for name in workflow.columns:
                    columns[name] = _typed(one_array(block.table, name), name, workflow, counters)
                if name := self.time_column or "":
                    columns[TIME_COLUMN] = as_times(one_array(block.table, name), name, counters)
            except BadValueError as error:
                fault = block.origin.error(name, error.problem, error.row)
                if error.rows is None or not self.reading.skips_bad_rows:
                    raise fault from None
                stats.skip(fault, int(error.rows.sum()))
                block = block.only(~error.rows)
                continue
            stats.add(counters)
            for label in workflow.labels:  # one file may write -1 where another writes 0
                stats.counters.update(
                    {
                        (label, f"{sign} in {block.origin.source}"): counters.counters[label, sign]
                        for sign in ("-1", "0")
                    }
                )
            return Block(pa.table(columns), block.origin)


def _typed(column: pa.Array, name: str, workflow: Workflow, stats: ReadStats) -> pa.Array:
    if name in workflow.positives and workflow.task == "regression":
        values = as_quantities(column, workflow.decimal)
        note_number_signs(column, values, name, stats)
        return pa.array(values.astype(np.float32))
    if name in workflow.positives:
        labels = as_labels(column, name, workflow.positives[name], stats)
        stats.counters.update({(name, str(value)): int((labels == value).sum()) for value in (-1, 0, 1)})
        return pa.array(np.maximum(labels, 0).astype(np.float32))
    if (chain := workflow.chains.get(name)) is None:
        return column
    if chain and isinstance(chain[0], Split):
        column, chain = as_lists(column, chain[0].separator), chain[1:]
    stats.counters[name, "list"] += is_list(column.type)

    def read(items: pa.Array) -> pa.Array:
        if chain and chain[0].reads_text:
            return items
        values = as_numbers(items, workflow.decimal)
        note_number_signs(items, values, name, stats)
        return items if items.type == pa.float64() else pa.array(values)

    return item_by_item(column, read)


@dataclass(frozen=True)
class _Task:
    parser: BlockParser
    function: Callable[[Any, Block, ReadStats], Any]
    context: Any
    # Where to keep the parsed blocks.
    folder: Path | None


def _run(task: _Task, item: tuple[int, Partition]) -> tuple[Any, ReadStats, ParsedBlock | None]:
    stats, parsed = ReadStats(), None
    block = task.parser.prepare(item[1], item[0], stats)
    if task.folder and task.parser.workflow:
        block = compacted(block, task.parser.workflow)
        with contextlib.suppress(OSError):  # the folder has gone, or the disk is full: the next pass parses
            parsed = ParsedBlock.write(block, task.folder / str(item[0]))
    return task.function(task.context, block, stats), stats, parsed


def _run_again(task: _Task, parsed: ParsedBlock) -> tuple[Any, ReadStats]:
    stats = ReadStats()
    return task.function(task.context, parsed.read(for_the_last_time=not task.folder), stats), stats


@dataclass
class RawDataset:
    """`stats` are those of the latest pass."""

    sources: Sequence[Source]
    parser: BlockParser
    workers: Workers
    # The rows that the workflow was fitted on, if these are others.
    training: "RawDataset | None" = None

    def __post_init__(self) -> None:
        self.stats = ReadStats()
        self._parsed: tuple[list[ParsedBlock], ReadStats] | None = None

    @property
    def name(self) -> str:
        return listing(dict.fromkeys(source.name for source in self.sources))

    def with_(self, **changes: Any) -> "RawDataset":
        return replace(self, parser=replace(self.parser, **changes))

    def map(
        self,
        function: Callable[[Any, Block, ReadStats], Any],
        context: Any = None,
        scratch: Path | None = None,
    ) -> Iterator[Any]:
        """Given `scratch`, the function may add no notes, and the next pass finds the blocks there."""
        self.stats = ReadStats()
        task = _Task(self.parser, function, context, scratch if self.workers.are_local else None)
        if self._parsed is None:
            yield from self._parse(task)
            return self._check()
        blocks, reading_stats = self._parsed
        self._parsed = self._parsed if scratch else None
        self.stats.add(reading_stats)
        for result, stats in self.workers.map(_run_again, task, blocks):
            self.stats.add(stats)
            yield result

    def _parse(self, task: _Task) -> Iterator[Any]:
        folder, room, blocks = None, 0, []
        if task.folder:
            folder, room = Path(tempfile.mkdtemp(dir=task.folder)), shutil.disk_usage(task.folder).free // 4
        items = zip(itertools.count(), partitions(self.sources, self.parser.reading), strict=False)
        for result, stats, parsed in self.workers.map(_run, replace(task, folder=folder), items):
            self.stats.add(stats)
            if folder and parsed and (room := room - parsed.size) > 0:
                blocks.append(parsed)
            elif folder:
                shutil.rmtree(folder, ignore_errors=True)
                folder = None
            yield result
        self._parsed = (blocks, self.stats) if folder else None

    def _check(self) -> None:
        parser = self.parser
        for source in self.sources:
            if not self.stats.rows[source.name] and not self.stats.skipped:
                raise empty_error(source)
        if parser.workflow:
            check_signs(
                parser.workflow,
                parser.time_column,
                self.stats,
                self.name,
                self.training.stats if self.training else ReadStats(),
            )


def read_options_for(
    workflow: Workflow, skips_bad_rows: bool = False, time_column: str | None = None
) -> ReadOptions:
    columns = list(dict.fromkeys([*workflow.columns, *([time_column] if time_column else [])]))
    numeric = {name for name, positive in workflow.positives.items() if positive is None}
    numeric |= {name for name, chain in workflow.chains.items() if not (chain and chain[0].reads_text)}
    return ReadOptions(
        columns,
        workflow.kept_columns,
        workflow.header_names,
        workflow.separator,
        skips_bad_rows,
        numeric - {time_column},
    )
