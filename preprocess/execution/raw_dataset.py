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
from preprocess.readers.block import Block, Notes, Reading
from preprocess.readers.labels import as_labels, as_quantities
from preprocess.readers.sources import Partition, Source, empty_error, partitions
from preprocess.readers.times import as_times
from preprocess.readers.values import BadValueError, as_lists, as_numbers, item_by_item
from preprocess.vocabulary.hashing import chances
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Split

# Holds the times of --split_by, under a name that no file has.
TIME_COLUMN = "\0time"


@contextlib.contextmanager
def blaming(origin: Origin, column: str) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise origin.fault(column, error.problem, error.row) from None


@dataclass(frozen=True)
class Cut:
    """Which rows are held out: those from a time on, or else a seeded share of the positions."""

    fraction: float
    seed: int
    # The position of each partition's first row.
    starts: Sequence[int]
    time: float | None = None

    def holds_out(self, block: Block, number: int) -> np.ndarray:
        if self.time is not None:
            return block.table[TIME_COLUMN].to_numpy() >= self.time
        return chances(self.starts[number], len(block.table), self.seed) < self.fraction


@dataclass(frozen=True)
class Preparation:
    """Without a workflow, blocks stay as they were read."""

    reading: Reading
    workflow: Workflow | None = None
    time_column: str | None = None
    cut: Cut | None = None
    takes_held_out: bool = False

    def prepare(self, partition: Partition, number: int, notes: Notes) -> Block:
        block = partition.read(self.reading, notes)
        notes.rows[block.origin.source] += len(block.table)
        if self.workflow is None:
            return block
        block = self._typed(block, self.workflow, notes)
        return block.only(self.cut.holds_out(block, number) == self.takes_held_out) if self.cut else block

    def _typed(self, block: Block, workflow: Workflow, notes: Notes) -> Block:
        """Every pass drops the same rows, because all that can be skipped is found here."""
        while True:
            columns, signs, name = {}, Notes(), ""
            try:
                for name in workflow._columns:
                    columns[name] = _typed(one_array(block.table, name), name, workflow, signs)
                if name := self.time_column or "":
                    columns[TIME_COLUMN] = as_times(one_array(block.table, name), name, signs)
            except BadValueError as error:
                fault = block.origin.fault(name, error.problem, error.row)
                if error.rows is None or not self.reading.skips_bad_rows:
                    raise fault from None
                notes.skip(fault, int(error.rows.sum()))
                block = block.only(~error.rows)
                continue
            notes.add(signs)
            for label in workflow._labels:  # one file may write -1 where another writes 0
                notes.signs.update(
                    {
                        (label, f"{sign} in {block.origin.source}"): signs.signs[label, sign]
                        for sign in ("-1", "0")
                    }
                )
            return Block(pa.table(columns), block.origin)


def _typed(column: pa.Array, name: str, workflow: Workflow, notes: Notes) -> pa.Array:
    if name in workflow._positives and workflow._task == "regression":
        values = as_quantities(column, workflow._decimal)
        note_number_signs(column, values, name, notes)
        return pa.array(values.astype(np.float32))
    if name in workflow._positives:
        labels = as_labels(column, name, workflow._positives[name], notes)
        notes.signs.update({(name, str(value)): int((labels == value).sum()) for value in (-1, 0, 1)})
        return pa.array(np.maximum(labels, 0).astype(np.float32))
    if (chain := workflow._chains.get(name)) is None:
        return column
    if chain and isinstance(chain[0], Split):
        column, chain = as_lists(column, chain[0].separator), chain[1:]
    notes.signs[name, "list"] += is_list(column.type)

    def read(items: pa.Array) -> pa.Array:
        if chain and chain[0]._reads_text:
            return items
        values = as_numbers(items, workflow._decimal)
        note_number_signs(items, values, name, notes)
        return items if items.type == pa.float64() else pa.array(values)

    return item_by_item(column, read)


@dataclass(frozen=True)
class _Task:
    preparation: Preparation
    function: Callable[[Any, Block, Notes], Any]
    context: Any
    # Where to keep the parsed blocks.
    folder: Path | None


def _run(task: _Task, item: tuple[int, Partition]) -> tuple[Any, Notes, ParsedBlock | None]:
    notes, parsed = Notes(), None
    block = task.preparation.prepare(item[1], item[0], notes)
    if task.folder and task.preparation.workflow:
        block = compacted(block, task.preparation.workflow)
        with contextlib.suppress(OSError):  # the folder has gone, or the disk is full: the next pass parses
            parsed = ParsedBlock.write(block, task.folder / str(item[0]))
    return task.function(task.context, block, notes), notes, parsed


def _run_again(task: _Task, parsed: ParsedBlock) -> tuple[Any, Notes]:
    notes = Notes()
    return task.function(task.context, parsed.read(for_the_last_time=not task.folder), notes), notes


@dataclass
class Rows:
    """`notes` are those of the latest pass."""

    sources: Sequence[Source]
    preparation: Preparation
    workers: Workers
    # The rows that the workflow was fitted on, if these are others.
    training: "Rows | None" = None

    def __post_init__(self) -> None:
        self.notes = Notes()
        self._parsed: tuple[list[ParsedBlock], Notes] | None = None

    @property
    def name(self) -> str:
        return listing(dict.fromkeys(source.name for source in self.sources))

    def with_(self, **changes: Any) -> "Rows":
        return replace(self, preparation=replace(self.preparation, **changes))

    def map(
        self, function: Callable[[Any, Block, Notes], Any], context: Any = None, scratch: Path | None = None
    ) -> Iterator[Any]:
        """Given `scratch`, the function may add no notes, and the next pass finds the blocks there."""
        self.notes = Notes()
        task = _Task(self.preparation, function, context, scratch if self.workers.are_local else None)
        if self._parsed is None:
            yield from self._parse(task)
            return self._check()
        blocks, reading_notes = self._parsed
        self._parsed = self._parsed if scratch else None
        self.notes.add(reading_notes)
        for result, notes in self.workers.map(_run_again, task, blocks):
            self.notes.add(notes)
            yield result

    def _parse(self, task: _Task) -> Iterator[Any]:
        folder, room, blocks = None, 0, []
        if task.folder:
            folder, room = Path(tempfile.mkdtemp(dir=task.folder)), shutil.disk_usage(task.folder).free // 4
        items = zip(itertools.count(), partitions(self.sources, self.preparation.reading), strict=False)
        for result, notes, parsed in self.workers.map(_run, replace(task, folder=folder), items):
            self.notes.add(notes)
            if folder and parsed and (room := room - parsed.size) > 0:
                blocks.append(parsed)
            elif folder:
                shutil.rmtree(folder, ignore_errors=True)
                folder = None
            yield result
        self._parsed = (blocks, self.notes) if folder else None

    def _check(self) -> None:
        preparation = self.preparation
        for source in self.sources:
            if not self.notes.rows[source.name] and not self.notes.skipped:
                raise empty_error(source)
        if preparation.workflow:
            check_signs(
                preparation.workflow,
                preparation.time_column,
                self.notes,
                self.name,
                self.training.notes if self.training else Notes(),
            )


def reading_for(workflow: Workflow, skips_bad_rows: bool = False, time_column: str | None = None) -> Reading:
    columns = list(dict.fromkeys([*workflow._columns, *([time_column] if time_column else [])]))
    numeric = {name for name, positive in workflow._positives.items() if positive is None}
    numeric |= {name for name, chain in workflow._chains.items() if not (chain and chain[0]._reads_text)}
    return Reading(
        columns, workflow._keep, workflow._names, workflow._separator, skips_bad_rows, numeric - {time_column}
    )
