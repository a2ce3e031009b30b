"""Makes the features that the kernel defers, with the code that made the training data."""

import decimal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.schema import Slot
from preprocess.compiled.cells import TRIMS
from preprocess.compiled.derived_cells import cleaned, is_missing, trimmed_items
from preprocess.compiled.rows import Rows
from preprocess.execution.raw_dataset import convert_column, where_joined_from
from preprocess.execution.transformation import Transformation
from preprocess.readers.arrow_types import as_array
from preprocess.readers.block import ReadStats
from preprocess.readers.values import TEXT, BadValueError, as_key, in_lists
from preprocess.workflow.inputs import feature_input
from preprocess.workflow.operators import Split
from preprocess.workflow.side_table import JoinedColumns

# What Arrow raises for a Python object that it has no type for.
_TYPE_ERRORS = pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError


@dataclass(frozen=True)
class Problem:
    """Why a row can't be scored. `field` is None if no one field is at fault."""

    field: str | None
    message: str
    # Whether the field is one that all rows share.
    is_in_context: bool = False

    def describe(self, row: str) -> str:
        """The message, led by the field and by `row`, which is what the caller calls the row."""
        place = "the context" if self.is_in_context else row
        return (
            f"{place}: {self.message}"
            if self.field is None
            else f"{place}, field {self.field!r}: {self.message}"
        )


def deferred_values(
    transformation: Transformation,
    name: str,
    slot: Slot | None,
    rows: Rows,
    numbers: Sequence[int],
    cleaning: np.ndarray,
    stops_early: bool,
) -> Iterator[tuple[Sequence[int], pa.Array | Problem]]:
    """Makes one feature for the rows with these numbers. Yields some of the numbers, with their result.

    With `stops_early`, the rows after a bad one may be left out.
    """
    workflow = transformation.workflow
    positions = {column: workflow.input_columns.index(column) for column in workflow.log_columns(name)}
    columns = {column: rows.column(position) for column, position in positions.items()}
    is_shared = not any(position in rows.varying for position in positions.values())
    is_in_context = is_shared and any(values[0] is not None for values in columns.values())
    splits = isinstance(workflow.first_operator(name), Split)
    field = " x ".join(workflow.source_columns(name))

    def array(column: str, group: list[int]) -> pa.Array:
        return _array(columns[column], group, int(cleaning[positions[column]]), splits)

    def field_at_fault(number: int) -> str:
        """Of the columns of a cross or of a key, the one whose value is no category."""
        for column in columns:
            try:
                as_key([array(column, [number])])
            except (BadValueError, *_TYPE_ERRORS):
                return column
        return field

    def make(group: list[int]) -> pa.Array:
        arrays = {column: array(column, group) for column in columns}
        if slot and slot.is_list and not splits and name in arrays and arrays[name].type == TEXT:
            if arrays[name].null_count < len(group):
                raise BadValueError("it is text, where a list is needed. Give a list of its items.")
            arrays[name] = pa.nulls(len(group))
        made = feature_input(workflow, name, JoinedColumns(pa.table(arrays), workflow.tables))
        return transformation.finish(convert_column(made, name, workflow, ReadStats()), name, slot)

    def results(group: list[int]) -> Iterator[tuple[Sequence[int], pa.Array | Problem]]:
        while group:
            try:
                yield group, make(group)
                return
            except BadValueError as error:
                row, problem = error.row, error.problem + where_joined_from(field, workflow)
            except _TYPE_ERRORS:
                row, problem = None, "the value is no text, number, time or list of those. Correct it."
            if row is None and len(group) > 1:
                for number in group:
                    yield from results([number])
                return
            bad = int(row or 0)
            yield (
                group[bad : bad + 1],
                Problem(
                    field if list(columns) == [field] else field_at_fault(group[bad]), problem, is_in_context
                ),
            )
            # Going on in halves keeps the work for many bad rows near linear.
            rest = [] if stops_early else group[bad + 1 :]
            yield from results(group[:bad])
            yield from results(rest[: len(rest) // 2])
            group = rest[len(rest) // 2 :]

    if is_shared:
        for _, result in results([numbers[0]]):
            yield numbers, result
        return
    groups = defaultdict(list)
    for number in numbers:
        groups[tuple(_kind(values, number) for values in columns.values())].append(number)
    for group in groups.values():
        yield from results(group)


def _kind(values: Any, number: int) -> Any:
    """What values must have in common to be converted together, so that none changes another's type."""
    if isinstance(values, pa.Array) or (isinstance(values, np.ndarray) and values.dtype != object):
        return None
    value = values[number]
    if isinstance(value, int):
        return type(value), -(2**63) <= value < 2**63
    if isinstance(value, list | tuple | dict | np.ndarray | decimal.Decimal):
        return number
    return type(value), getattr(value, "tzinfo", None)


def _array(values: Any, group: list[int], cleaning: int, splits: bool) -> pa.Array:
    """The values at the positions `group`, which are all of one kind, as a reader would give them."""
    if isinstance(values, pa.Array):
        return values.take(group)
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OU" and values.ndim == 1:
        return as_array(values[group])
    chosen = [values[number] for number in group]
    first = chosen[0]
    if isinstance(first, str):
        return pa.array([cleaned(text.encode(errors="replace").decode(), cleaning) for text in chosen], TEXT)
    if is_missing(first) and not isinstance(first, float | np.floating):
        return pa.nulls(len(chosen), TEXT)
    if isinstance(first, dict):
        raise BadValueError("it holds an object, where a value is needed. Give text or a number.", 0)
    if isinstance(first, list | tuple | np.ndarray):
        if any(isinstance(item, list | tuple | dict | np.ndarray) for item in first):
            raise BadValueError("its list holds lists or objects. Give a list of texts or numbers.", 0)
        items = as_array(trimmed_items(first) if splits and cleaning & TRIMS else first)
        return in_lists(items, np.array([len(items)]))
    if isinstance(first, int) and not -(2**63) <= first < 2**63:
        return pa.array(list(map(str, chosen)), TEXT)
    return pa.array(np.array(chosen) if isinstance(first, np.datetime64) else chosen, from_pandas=True)
