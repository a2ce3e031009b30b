"""`CompiledWorkflow`, which makes the features of a few rows in microseconds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ctrforge.data.batch import offsets_of, spans
from ctrforge.data.schema import Schema
from preprocess.compiled import kernel
from preprocess.compiled.deferred import Problem, deferred_values
from preprocess.compiled.derived_cells import encode
from preprocess.compiled.program import Program
from preprocess.compiled.rows import FieldFinder, Rows
from preprocess.execution.transformation import Transformation
from preprocess.readers.values import in_lists, items_of, lengths_of
from preprocess.workflow.fitted import FittedWorkflow

# The first guess of a list's length, for the size of a buffer.
_USUAL_LIST_LENGTH = 32


@dataclass(slots=True)
class Features:
    """Some rows' features, in the order of the workflow's schema.

    The ids of a row's slot are `ids[start:end]`, where `start, end = bags[row, slot]`. A row that is in
    `problems` has zeros and empty bags.
    """

    dense: np.ndarray
    bags: np.ndarray
    ids: np.ndarray
    problems: dict[int, Problem] = field(default_factory=dict)

    def to_table(self, schema: Schema) -> pa.Table:
        """The features as the columns of a dataset."""
        columns = dict(zip(schema.dense, self.dense.T, strict=True))
        for position, slot in enumerate(schema.slots):
            starts, ends = self.bags[:, position].T
            ids = self.ids[spans(starts, ends - starts)]
            columns[slot.name] = in_lists(ids, ends - starts) if slot.is_list else ids
        return pa.table(columns)


def transformation_of(fitted: FittedWorkflow) -> Transformation:
    """A fitted workflow's transformation, with all of its vocabularies in memory."""
    built = {lookup: lookup.index() for lookup in set(fitted.lookups.values())}
    indexes = {name: built[lookup] for name, lookup in fitted.lookups.items()}
    return Transformation(fitted.workflow, fitted.numeric_statistics, indexes, fitted.schema)


class CompiledWorkflow:
    """A fitted workflow that makes the features of `Rows`. Any number of threads may use it at once."""

    def __init__(self, fitted: FittedWorkflow, transformation: Transformation) -> None:
        self.schema = fitted.schema
        self._transformation = transformation
        self._program = Program(fitted, transformation.indexes)
        self.columns = self._program.columns
        self.fields = FieldFinder(self.columns)
        self._names = list(fitted.workflow.features)
        self._slots = self.schema.slots
        self._ids_per_row = sum(_USUAL_LIST_LENGTH if slot.is_list else 1 for slot in self._slots)
        self._all_columns = np.arange(len(self.columns))
        first_ids = fitted.first_ids
        self._first_ids = np.array([first_ids.get(slot.name, 0) for slot in self._slots], np.int64)

    def transform(self, rows: Rows, stops_early: bool = False, unused: Collection[str] = ()) -> Features:
        """Makes the rows' features. With `stops_early`, one bad row leaves all rows without any.

        The `unused` features get zeros and empty bags, and no value of theirs makes a row bad.
        """
        program = self._program
        cleaning = program.no_cleaning if rows.is_typed else program.cleaning
        message, varying = self._encode(rows, cleaning)
        count = len(rows.cells)
        dense = np.empty((count, len(self.schema.dense)), np.float32)
        bags = np.empty((count, len(self._slots), 2), np.int64)
        deferred = np.empty((count, len(self._names)), bool)
        room = count * self._ids_per_row
        while True:
            ids = np.empty(room, np.int64)
            deferrals = kernel.transform(
                message, varying, program.records, cleaning, dense, bags, ids, deferred
            )
            if deferrals != kernel.NO_ROOM:
                break
            room *= 8
        features = Features(dense, bags, ids)
        if unused:
            dense[:, [name in unused for name in self.schema.dense]] = 0
            bags[:, [slot.name in unused for slot in self._slots]] = 0
            deferred[:, [name in unused for name in self._names]] = False
        if deferrals:
            self._make_deferred(rows, cleaning, deferred, features, stops_early)
        return features

    def count_ids(self, features: Features) -> np.ndarray:
        """Counts each slot's present values in the result's first row, and its unseen ones in the second."""
        counts = np.zeros((2, len(self._slots)), np.int64)
        kernel.count_ids(features.bags, features.ids, self._first_ids, counts)
        return counts

    def _encode(self, rows: Rows, cleaning: np.ndarray) -> tuple[bytes, np.ndarray]:
        """The kernel's message, with the derived cells added, and the positions of the cells that vary."""
        shared, varying, cells = rows.shared, rows.varying, rows.cells
        if not self._program.derived:
            is_all = len(varying) == len(self.columns)
            return encode([shared, *cells]), self._all_columns if is_all else np.array(varying, np.int64)
        shared, varying, added = list(shared), list(varying), []
        for position, cell in enumerate(self._program.derived, len(self.columns)):
            own_cleaning = int(cleaning[cell.column])
            shared.append(cell.function(shared[cell.column], own_cleaning))
            if cell.column in rows.varying:
                place = rows.varying.index(cell.column)
                varying.append(position)
                added.append([cell.function(row[place], own_cleaning) for row in cells])
        if added:
            cells = [(*row, *more) for row, more in zip(cells, zip(*added, strict=True), strict=True)]
        return encode([shared, *cells]), np.array(varying, np.int64)

    def _make_deferred(
        self, rows: Rows, cleaning: np.ndarray, deferred: np.ndarray, features: Features, stops_early: bool
    ) -> None:
        """Fills in the features that the kernel has marked in `deferred`, and records the bad rows."""
        ids = [features.ids]
        for number in np.flatnonzero(deferred.any(axis=0)):
            record = self._program.records[0][number]
            column = int(record["output"])
            slot = self._slots[column] if record["is_slot"] else None
            if not (numbers := np.flatnonzero(deferred[:, number]).tolist()):
                continue
            name = self._names[number]
            results = deferred_values(self._transformation, name, slot, rows, numbers, cleaning, stops_early)
            for group, result in results:
                if isinstance(result, Problem):
                    features.problems.update(dict.fromkeys(group, result))
                    deferred[slice(group[0], None) if stops_early else group] = False
                elif slot is None:
                    features.dense[group, column] = result.to_numpy()
                else:
                    ids.append(items_of(result).to_numpy().astype(np.int64))
                    _place_bags(features.bags, group, column, result, slot.is_list, sum(map(len, ids[:-1])))
        features.ids = np.concatenate(ids)
        bad = slice(None) if stops_early and features.problems else list(features.problems)
        features.dense[bad] = 0
        features.bags[bad] = 0


def _place_bags(
    bags: np.ndarray, rows: Sequence[int], slot: int, values: pa.Array, is_list: bool, start: int
) -> None:
    """Points some rows' bags at the ids of `values`, which lie from `start` on. One value serves all rows."""
    offsets = start + (offsets_of(lengths_of(values)) if is_list else np.arange(len(values) + 1))
    bags[rows, slot, 0] = offsets[:-1]
    bags[rows, slot, 1] = offsets[1:]
