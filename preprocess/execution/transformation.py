"""Applies a workflow's operators to one block of rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import first_true, is_list, one_array
from ctrforge.data.schema import Schema, Slot
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import (
    TEXT,
    BadValueError,
    as_numbers,
    as_text,
    flags,
    in_lists,
    item_by_item,
    items_of,
)
from preprocess.vocabulary.string_index import StringIndex
from preprocess.workflow.definition import Workflow
from preprocess.workflow.encoders import Encoder
from preprocess.workflow.operators import Categorify, Statistic


@dataclass(frozen=True)
class Transformation:
    """A workflow with all that a worker needs to apply it to a block.

    `indexes` holds the hash tables of the vocabularies and encoders that fit in memory. A feature
    without one is left as text. `schema` is None while the workflow is still being fitted.
    """

    workflow: Workflow
    statistics: Mapping[tuple[str, int], Statistic]
    indexes: Mapping[str, StringIndex] = field(default_factory=dict)
    schema: Schema | None = None

    def apply_chain(self, items: pa.Array, name: str, stop: int | None = None) -> pa.Array:
        """Applies the operators of feature `name` to `items`: all, or those before position `stop`."""
        for position, operator in enumerate(self.workflow.chains[name][:stop]):
            statistic: Any = self.statistics.get((name, position))
            if isinstance(operator, Encoder) and items.type == pa.float64():
                continue  # these are training rows, which were encoded out of fold
            if isinstance(operator, Categorify | Encoder):
                if name not in self.indexes:
                    return as_text(items)
                if isinstance(operator, Encoder):
                    items = pa.array(self.indexes[name].find(items))
                else:
                    statistic = self.indexes[name]
            result = operator.apply(items, statistic)
            items = result if isinstance(result, pa.Array) else pa.array(result)
        return items

    def finish(self, column: pa.Array, name: str, slot: Slot | None) -> pa.Array:
        """Applies all operators of a feature, and gives the result the type that datasets have."""
        column = _as_in_training(column, slot is not None and slot.is_list, slot is not None)
        column = item_by_item(column, partial(self.apply_chain, name=name))
        if slot is None:
            return column if column.type == TEXT and name in self.workflow.encoders else _as_float32(column)
        return _narrow_ids(column, slot.size)

    def transform(self, block: Block, stats: ReadStats) -> pa.Table:
        """Transforms a block's features, and counts their missing and present values in `stats`.

        The labels, the weight and the kept columns follow the features unchanged.
        """
        assert self.schema
        slots = {slot.name: slot for slot in self.schema.slots}
        columns = {}
        for name in self.workflow.chains:
            column = one_array(block.table, name)
            items = items_of(column)
            missing = items.is_null(nan_is_null=True).true_count
            stats.counters.update({(name, "missing"): missing, (name, "present"): len(items) - missing})
            with error_context(block.origin, name):
                columns[name] = self.finish(column, name, slots.get(name))
        for name in (*self.workflow.labels, *self.workflow.weight_columns, *self.workflow.kept_columns):
            columns[name] = block.table[name]
        return pa.table(columns)


def _as_in_training(column: pa.Array, holds_lists: bool, is_categorical: bool) -> pa.Array:
    """Wraps single values in lists if the column held lists in training, and refuses unexpected lists."""
    if is_list(column.type) and not holds_lists:
        remedy = (
            "The column had no lists in training."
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


def _narrow_ids(column: pa.Array, cardinality: int) -> pa.Array:
    """Casts ids to int32 where they fit, which halves the bytes that the shuffle moves."""
    if column.type == pa.int64() and cardinality < 2**31:
        return column.cast(pa.int32(), safe=False)
    return column


def _as_float32(column: pa.Array) -> pa.Array:
    """Casts a continuous feature to float32, and refuses values that are missing or too large."""
    values = as_numbers(column)
    if (row := first_true(np.isnan(values))) is not None:
        raise BadValueError("the value is missing. Add FillMissing() to the column's operators.", row)
    if (row := first_true(np.abs(values) > np.finfo(np.float32).max)) is not None:
        raise BadValueError(f"{values[row]:g} is too large for float32. Add Clip or LogOp.", row)
    return pa.array(values.astype(np.float32))
