"""Turns a fitted workflow into the records that the kernel runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.batch import offsets_of
from ctrforge.data.decode import one_array
from preprocess.compiled import kernel
from preprocess.compiled.cells import FULL_CLEANING, TRIMS
from preprocess.compiled.derived_cells import cells_of, deriver, encode
from preprocess.readers.text import MISSING_WORDS, PADDING
from preprocess.readers.values import KEY_SEPARATOR
from preprocess.vocabulary.string_index import StringIndex
from preprocess.workflow import operators
from preprocess.workflow.definition import Workflow
from preprocess.workflow.derived import DatePart
from preprocess.workflow.encoders import Encoder
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.side_table import SideTable

_NO_INDEX = (0, 0, 0, 0)
_SIDE_ROWS_AT_ONCE = 16_384


@dataclass(frozen=True)
class Derived:
    """A cell that a function makes from another column of its table, and from that column's cleaning."""

    feature: str
    column: int
    function: Callable[[Any, int], Any]


class Program:
    """A workflow as the kernel's records.

    A row's cells are the log's `columns`, those `derived` from them, and then the same for each side table.
    """

    def __init__(self, fitted: FittedWorkflow, indexes: Mapping[str, StringIndex]) -> None:
        workflow = fitted.workflow
        self.columns = workflow.input_columns
        # The records hold bare addresses, whose arrays must live as long.
        self._kept: list[Any] = [fitted, indexes]
        self._sources: list[int] = []
        self._cell_count = 0
        self._column_cells: dict[str, int] = {}
        self._derived_cells: dict[str, int] = {}
        self.derived = self._add_cells(workflow, self.columns)
        joins = [self._join(workflow, side) for side in workflow.tables]

        schema = fitted.schema
        slots = {slot.name: position for position, slot in enumerate(schema.slots)}
        dense = {name: position for position, name in enumerate(schema.dense)}
        features = []
        steps: list[tuple[Any, ...]] = []
        for name, feature in workflow.features.items():
            first_step = len(steps)
            for position, operator in enumerate(feature.chain):
                if not isinstance(operator, DatePart | operators.Split):
                    steps.append(
                        self._step(operator, fitted.statistics.get((name, position)), indexes.get(name))
                    )
            if name in self._derived_cells:
                cells = [self._derived_cells[name]]
            else:
                cells = [
                    (self._derived_cells if column in workflow.date_parts else self._column_cells)[column]
                    for column in feature.inputs
                ]
            output = slots[name] if name in slots else dense[name]
            features.append(
                (
                    *self._add_sources(cells),
                    first_step,
                    len(steps),
                    output,
                    name in slots,
                    name in fitted.lists,
                )
            )
        self.records = (
            np.array(features, kernel.FEATURE),
            np.array(steps, kernel.STEP),
            np.array(joins, kernel.JOIN),
            np.array(self._sources, np.int64),
            workflow.decimal != "comma",
        )
        # Each cell's cleaning: for values that are given in Python or JSON, and for those of a DataFrame.
        self.cleaning = np.zeros(self._cell_count, np.int64)
        self.cleaning[: len(self.columns)] = _cleaning(fitted, indexes)
        self.no_cleaning = np.zeros_like(self.cleaning)

    def _add_cells(self, workflow: Workflow, columns: Sequence[str]) -> list[Derived]:
        """Numbers the cells of a table with these columns, and returns its derived ones."""
        positions = {name: position for position, name in enumerate(columns)}
        derived = [
            Derived(name, positions[feature.inputs[0]], deriver(first))
            for name, feature in workflow.features.items()
            if isinstance(first := workflow.first_operator(name), DatePart | operators.Split)
            and feature.inputs[0] in positions
        ]
        for name, position in positions.items():
            self._column_cells[name] = self._cell_count + position
        self._cell_count += len(columns)
        for cell in derived:
            self._derived_cells[cell.feature] = self._cell_count
            self._cell_count += 1
        return derived

    def _add_sources(self, cells: Sequence[int]) -> tuple[int, int]:
        self._sources += cells
        return len(self._sources) - len(cells), len(self._sources)

    def _address(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _join(self, workflow: Workflow, side: SideTable) -> tuple[Any, ...]:
        """Stores a side table's rows as MessagePack, and returns its record."""
        keys = self._add_sources([self._column_cells[name] for name in side.on])
        first_cell = self._cell_count
        derived = self._add_cells(workflow, side.table.column_names)
        data = bytearray(encode([[None] * (self._cell_count - first_cell)])[1:])
        lengths = [len(data)]
        for start in range(0, len(side.table), _SIDE_ROWS_AT_ONCE):
            rows = side.table.slice(start, _SIDE_ROWS_AT_ONCE)
            columns = [cells_of(one_array(rows, name)) for name in rows.column_names]
            columns += [[cell.function(value, 0) for value in columns[cell.column]] for cell in derived]
            for row in zip(*columns, strict=True):
                data += (encoded := encode([row])[1:])
                lengths.append(len(encoded))
        stored = self._address(np.frombuffer(data, np.uint8)), self._address(offsets_of(np.array(lengths)))
        return (*keys, first_cell, *stored, side.index.addresses)

    def _step(
        self, operator: operators.Operator, statistic: Any, index: StringIndex | None
    ) -> tuple[Any, ...]:
        """The record of one operator, with what it has learned."""

        def step(
            operation: int, a: float = 0, b: float = 0, size: int = 0, array: Any = None
        ) -> tuple[Any, ...]:
            where = (0, size) if array is None else (self._address(array), len(array))
            return (operation, _NO_INDEX if index is None else index.addresses, *where, a, b)

        match operator:
            case operators.Categorify():
                return step(kernel.CATEGORIFY, operator.first_id, size=operator.num_buckets)
            case Encoder():
                return step(kernel.ENCODE, array=np.ascontiguousarray(statistic.values, np.float32))
            case operators.HashBucket():
                return step(
                    kernel.HASH if operator.method == "hash" else kernel.MODULUS, size=operator.num_buckets
                )
            case operators.FillMissing():
                return step(kernel.FILL, operator.fill_val)
            case operators.FillMedian():
                return step(kernel.FILL, statistic.value)
            case operators.Clip(low, high):
                return step(kernel.CLIP, -np.inf if low is None else low, np.inf if high is None else high)
            case operators.LogOp():
                return step(kernel.LOG)
            case operators.Normalize():
                return step(kernel.NORMALIZE, statistic.mean, statistic.std or 1.0)
            case operators.Bucketize():
                return step(kernel.BUCKETIZE, array=np.array(operator.boundaries, np.float64))
            case operators.QuantileBuckets():
                return step(kernel.QUANTILE, array=np.array(statistic.values, np.float64))
        raise NotImplementedError(f"{type(operator).__name__} has no step in the kernel")


def _cleaning(fitted: FittedWorkflow, indexes: Mapping[str, StringIndex]) -> list[int]:
    """For each of the log's columns, the cleaning that text files get, less what training evidently skipped.

    A model that learned from Parquet or a DataFrame may know `NA` or a padded text as a value of its own.
    """
    workflow = fitted.workflow
    cleaning = dict.fromkeys(workflow.input_columns, FULL_CLEANING)
    vocabularies = [indexes[name] for name in fitted.vocabularies]
    learned = [
        *(
            (workflow.features[name].inputs, index)
            for name, index in indexes.items()
            if name not in fitted.lists
        ),
        *((side.on, side.index) for side in workflow.tables),
    ]
    for columns, index in learned:
        parts = (
            pc.split_pattern(index.values, KEY_SEPARATOR, max_splits=len(columns) - 1)
            if columns[1:]
            else None
        )
        for position, column in enumerate(columns):
            if column in cleaning:
                values = (
                    index.values
                    if parts is None
                    else pc.list_flatten(pc.list_slice(parts, position, position + 1))
                )
                cleaning[column] &= ~_skipped_cleaning(
                    values, keeps_empty=index in vocabularies and parts is None
                )
    return list(cleaning.values())


def _skipped_cleaning(values: pa.Array, keeps_empty: bool) -> int:
    """The bits of a cleaning that would have changed one of these learned values.

    In a cross or an encoder, empty text stands for a missing value, so there it shows nothing.
    """
    found = values.filter(pc.is_in(values, pa.array(MISSING_WORDS, values.type))).unique().to_pylist()
    words = sum(1 << MISSING_WORDS.index(word) for word in found if word or keeps_empty)
    return words | (0 if pc.utf8_trim(values, PADDING).equals(values) else TRIMS)
