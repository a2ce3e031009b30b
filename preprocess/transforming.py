"""Applies a fitted workflow to raw rows. A vocabulary too large for memory is applied in slices."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import is_list
from ctrforge.errors import DataError, listing
from ctrforge.log import log
from preprocess.doubts import doubts
from preprocess.fitted import FittedWorkflow, Transformation
from preprocess.fitting import no_rows_error
from preprocess.memory import Budget, give_back
from preprocess.operators import Categorify
from preprocess.rows import Rows
from preprocess.shuffle import read_tables, write_tables
from preprocess.string_index import StringIndex
from preprocess.values import in_lists, items_of, lengths_of, one_array
from preprocess.vocabulary import UNKNOWN_ID

# Fewer rows may all be rare by chance.
_ENOUGH_ROWS = 100


def transformed(fitted: FittedWorkflow, rows: Rows, budget: Budget, scratch: Path) -> Iterator[pa.Table]:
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
        tables = _encoded_in_slices(tables, fitted, oversized, 3 * budget.indexes // 4, scratch)

    unseen, count = dict.fromkeys(vocabularies, 0), 0
    for table in tables:
        count += len(table)
        for name in unseen:
            ids = items_of(one_array(table, name)).to_numpy()
            unseen[name] += int(((ids >= UNKNOWN_ID) & (ids < _categorify(fitted, name)._first_id)).sum())
        yield table
    if not count:
        raise no_rows_error(rows)
    rows.notes.signs.update({(name, "unseen"): number for name, number in unseen.items()})
    _warn(fitted, rows, count)


def _categorify(fitted: FittedWorkflow, name: str) -> Categorify:
    operator = fitted.workflow._chains[name][-1]
    assert isinstance(operator, Categorify)
    return operator


def _with_kept_types(tables: Iterable[pa.Table], fitted: FittedWorkflow, source: str) -> Iterator[pa.Table]:
    """An untouched column has the type that it has in the first block; text if that is all missing."""
    types: dict[str, pa.DataType] = {}
    for table in (table for table in tables if len(table)):
        for name in fitted.workflow._keep:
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


def _encoded_in_slices(
    tables: Iterable[pa.Table], fitted: FittedWorkflow, names: list[str], most_bytes: int, scratch: Path
) -> Iterator[pa.Table]:
    with tempfile.TemporaryDirectory(dir=scratch) as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        files = {name: folder / f"column{number}" for number, name in enumerate(names)}
        with write_tables([folder / "rest", *files.values()]) as write:
            for table in tables:
                write([table.drop_columns(names), *(table.select([name]) for name in names)])
        for name, file in files.items():
            _find_positions(file, fitted.vocabularies[name].slices(most_bytes))
        texts = [read_tables(file) for file in files.values()]
        found = [stack.enter_context(open(file.with_suffix(".found"), "rb")) for file in files.values()]
        for table, *columns in zip(read_tables(folder / "rest"), *texts, strict=True):
            for name, column, stream in zip(
                names, (c[0].combine_chunks() for c in columns), found, strict=True
            ):
                items = items_of(column)
                ids = _categorify(fitted, name)._ids(
                    items, np.frombuffer(stream.read(8 * len(items)), np.int64)
                )
                table = table.append_column(
                    name, in_lists(ids, lengths_of(column)) if is_list(column.type) else pa.array(ids)
                )
            yield table


def _find_positions(file: Path, slices: Iterator[tuple[int, StringIndex]]) -> None:
    """Leaves each value's position in the vocabulary in a file beside its own."""
    with open(file.with_suffix(".found"), "w+b") as stream:
        for first, index in slices:
            stream.seek(0)
            for table in read_tables(file):
                numbers, place = index.find(items_of(table[0].combine_chunks())), stream.tell()
                earlier = np.frombuffer(stream.read(numbers.nbytes), np.int64) if first else numbers
                stream.seek(place)
                stream.write(np.where(numbers >= 0, numbers + first, earlier).data)
            del index
            give_back()


def _warn(fitted: FittedWorkflow, rows: Rows, count: int) -> None:
    signs = rows.notes.signs
    found = list(doubts(fitted.workflow, rows.notes))
    unknown = [
        n
        for n, values in fitted.vocabularies.items()
        if len(values) and 0 < signs[n, "present"] == signs[n, "unseen"]
    ]
    if unknown and count >= _ENOUGH_ROWS:
        found.append(f"no value of {listing(unknown)} has an id from training. Is it written as it was then?")
    if rows.notes.skipped and not rows.preparation.takes_held_out:
        found.append(
            "\n  ".join([f"skipped {rows.notes.skipped:,} bad rows, such as:", *rows.notes.examples])
        )
    for doubt in found:
        log.warning("%s: %s", rows.name, doubt)
