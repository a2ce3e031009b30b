"""Applies a fitted workflow to raw rows. A vocabulary too large for memory is applied on disk."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import is_list, one_array
from ctrforge.data.schema import UNKNOWN_ID
from ctrforge.errors import DataError, listing
from ctrforge.log import log
from preprocess.execution.data_quality import data_quality_warnings
from preprocess.execution.fit import no_rows_error
from preprocess.execution.large_lookup import positions_in, read_positions
from preprocess.execution.raw_dataset import RawDataset
from preprocess.execution.spill import read_tables, write_tables
from preprocess.memory import Budget
from preprocess.readers.values import in_lists, items_of, lengths_of
from preprocess.vocabulary.string_index import StringIndex
from preprocess.workflow.fitted import FittedWorkflow, Transformation
from preprocess.workflow.operators import Categorify

# Fewer rows may all be rare by chance.
_ENOUGH_ROWS = 100


def transformed(
    fitted: FittedWorkflow, rows: RawDataset, budget: Budget, scratch: Path
) -> Iterator[pa.Table]:
    """In the order of the raw rows. Afterwards, `rows.notes` has each column's missing and unseen values."""
    vocabularies, room = fitted.vocabularies, budget.indexes
    if sum(vocabulary.index_bytes for vocabulary in vocabularies.values()) > room:
        room //= 4
    indexes: dict[str, StringIndex] = {}
    for name in sorted(vocabularies, key=lambda name: vocabularies[name].index_bytes):
        if (room := room - vocabularies[name].index_bytes) >= 0:
            indexes[name] = vocabularies[name].index()
    work = Transformation(fitted.workflow, fitted.small_statistics, indexes, fitted.schema)
    tables = _with_kept_types(rows.map(Transformation.transform, work), fitted, rows.name)
    if oversized := [name for name in vocabularies if name not in indexes]:
        tables = _encoded_on_disk(tables, fitted, oversized, 3 * budget.indexes // 4, scratch)

    unseen, count = dict.fromkeys(vocabularies, 0), 0
    for table in tables:
        count += len(table)
        for name in unseen:
            ids = items_of(one_array(table, name)).to_numpy()
            unseen[name] += int(((ids >= UNKNOWN_ID) & (ids < _categorify(fitted, name).first_id)).sum())
        yield table
    if not count:
        raise no_rows_error(rows)
    rows.stats.counters.update({(name, "unseen"): number for name, number in unseen.items()})
    _warn(fitted, rows, count)


def _categorify(fitted: FittedWorkflow, name: str) -> Categorify:
    operator = fitted.workflow.chains[name][-1]
    assert isinstance(operator, Categorify)
    return operator


def _with_kept_types(tables: Iterable[pa.Table], fitted: FittedWorkflow, source: str) -> Iterator[pa.Table]:
    """An untouched column has the type that it has in the first block; text if that is all missing."""
    types: dict[str, pa.DataType] = {}
    for table in (table for table in tables if len(table)):
        for name in fitted.workflow.kept_columns:
            own = table[name].type
            own = own.value_type if pa.types.is_dictionary(own) else own
            kind = types.setdefault(name, pa.large_string() if pa.types.is_null(own) else own)
            try:
                table = table.set_column(table.column_names.index(name), name, table[name].cast(kind))
            except pa.ArrowException:
                raise DataError(
                    f"{source}, column {name!r}: it holds both {kind} and {own}. Store it as one type."
                ) from None
        yield table


def _encoded_on_disk(
    tables: Iterable[pa.Table], fitted: FittedWorkflow, names: list[str], most_bytes: int, scratch: Path
) -> Iterator[pa.Table]:
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        folder = Path(temporary)
        with write_tables([folder / "rows"]) as write:
            for table in tables:
                write([table])
        for number, name in enumerate(names):
            blocks = (items_of(one_array(table, name)) for table in read_tables(folder / "rows"))
            positions_in(fitted.vocabularies[name], blocks, most_bytes, folder / str(number))
        found = (read_positions(folder / str(number)) for number in range(len(names)))
        for table, *positions in zip(read_tables(folder / "rows"), *found, strict=True):
            for name, own in zip(names, positions, strict=True):
                column = one_array(table, name)
                ids = _categorify(fitted, name).ids_for(items_of(column), own)
                encoded = in_lists(ids, lengths_of(column)) if is_list(column.type) else pa.array(ids)
                table = table.set_column(table.column_names.index(name), name, encoded)
            yield table.take(np.arange(len(table)))  # a copy, as each column keeps the text's memory alive


def _warn(fitted: FittedWorkflow, rows: RawDataset, count: int) -> None:
    counters = rows.stats.counters
    found = list(data_quality_warnings(fitted.workflow, rows.stats))
    unknown = [
        n
        for n, values in fitted.vocabularies.items()
        if len(values) and 0 < counters[n, "present"] == counters[n, "unseen"]
    ]
    if unknown and count >= _ENOUGH_ROWS:
        found.append(f"no value of {listing(unknown)} has an id from training. Is it written as it was then?")
    if rows.stats.skipped and not rows.parser.takes_held_out:
        found.append(
            "\n  ".join([f"skipped {rows.stats.skipped:,} bad rows, such as:", *rows.stats.examples])
        )
    for doubt in found:
        log.warning("%s: %s", rows.name, doubt)
