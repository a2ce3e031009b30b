"""A workflow with its statistics, and what it does to one block."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import first_true, is_list, one_array
from ctrforge.data.schema import Schema, Slot
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import (
    BadValueError,
    as_numbers,
    as_text,
    flags,
    in_lists,
    item_by_item,
    items_of,
)
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Bucketize, Categorify, HashBucket, Statistic


@dataclass(frozen=True)
class FittedWorkflow:
    workflow: Workflow
    # By column and position in its chain.
    statistics: dict[tuple[str, int], Statistic]
    # The columns that hold lists.
    lists: frozenset[str] = frozenset()
    # The fingerprints of the workflows that this one extends, oldest first.
    ancestors: tuple[str, ...] = ()

    @property
    def schema(self) -> Schema:
        sizes = {name: self.cardinality(name) for name in self.workflow.chains}
        slots = tuple(Slot(name, size, name in self.lists) for name, size in sizes.items() if size)
        return Schema(
            self.workflow.labels,
            tuple(name for name, size in sizes.items() if not size),
            (slots,),
            task=self.workflow.task,
        )

    def cardinality(self, name: str) -> int | None:
        """None for a continuous column."""
        match self.workflow.chains[name]:
            case (*_, Categorify() as last):
                return last.first_id + len(self.vocabularies[name])
            case (*_, HashBucket() as hashing):
                return hashing.num_buckets
            case (*_, Bucketize() as bounds):
                return len(bounds.boundaries) + 1
        return None

    @property
    def small_statistics(self) -> dict[tuple[str, int], Statistic]:
        return {place: found for place, found in self.statistics.items() if not isinstance(found, Vocabulary)}

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        return {name: found for (name, _), found in self.statistics.items() if isinstance(found, Vocabulary)}


@dataclass(frozen=True)
class Transformation:
    """What a worker needs. A Categorify without an index leaves its column as text."""

    workflow: Workflow
    statistics: Mapping[tuple[str, int], Statistic]
    indexes: Mapping[str, StringIndex] = field(default_factory=dict)
    schema: Schema | None = None

    def through(self, items: pa.Array, name: str, stop: int | None = None) -> pa.Array:
        for position, operator in enumerate(self.workflow.chains[name][:stop]):
            if isinstance(operator, Categorify) and name not in self.indexes:
                return as_text(items)
            learned = (
                self.indexes[name]
                if isinstance(operator, Categorify)
                else self.statistics.get((name, position))
            )
            result = operator.apply(items, learned)
            items = result if isinstance(result, pa.Array) else pa.array(result)
        return items

    def transform(self, block: Block, stats: ReadStats) -> pa.Table:
        assert self.schema
        slots, columns = {slot.name: slot for slot in self.schema.slots}, {}
        for name in self.workflow.chains:
            column = one_array(block.table, name)
            missing = items_of(column).is_null(nan_is_null=True).true_count
            stats.counters.update(
                {(name, "missing"): missing, (name, "present"): len(items_of(column)) - missing}
            )
            with error_context(block.origin, name):
                column = _shaped(column, name in slots and slots[name].is_list, name in slots)
                column = item_by_item(column, partial(self.through, name=name))
                columns[name] = _narrowed(column, slots[name].size) if name in slots else _as_feature(column)
        return pa.table(
            {
                **columns,
                **{name: block.table[name] for name in (*self.workflow.labels, *self.workflow.kept_columns)},
            }
        )


def _shaped(column: pa.Array, holds_lists: bool, is_categorical: bool) -> pa.Array:
    if is_list(column.type) and not holds_lists:
        remedy = (
            "It had none in training."
            if is_categorical
            else "End its operators with Bucketize or Categorify."
        )
        raise BadValueError(f"it holds lists, where one value a row is needed. {remedy}")
    if holds_lists and not is_list(column.type):
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            raise BadValueError(
                "it held lists in training, and holds text here. Put Split first among its operators."
            )
        present = ~flags(column.is_null(nan_is_null=True))
        return in_lists(column.filter(pa.array(present)), present.astype(np.int64))
    return column


def _narrowed(column: pa.Array, size: int) -> pa.Array:
    """Halves what a shuffle must move."""
    return column.cast(pa.int32(), safe=False) if column.type == pa.int64() and size < 2**31 else column


def _as_feature(column: pa.Array) -> pa.Array:
    values = as_numbers(column)
    if (row := first_true(np.isnan(values))) is not None:
        raise BadValueError("the value is missing. Add FillMissing() to the column's operators.", row)
    if (row := first_true(np.abs(values) > np.finfo(np.float32).max)) is not None:
        raise BadValueError(f"{values[row]:g} is too large for float32. Add Clip or LogOp.", row)
    return pa.array(values.astype(np.float32))
