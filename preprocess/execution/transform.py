"""Applies a fitted workflow to a whole raw dataset. A vocabulary too large for memory is applied on disk."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, is_list, one_array
from ctrforge.data.schema import UNKNOWN_ID
from ctrforge.errors import DataError, listing
from ctrforge.log import log
from ctrforge.runtime.prefetch import mapped_ahead
from preprocess.execution.data_quality import data_quality_warnings
from preprocess.execution.large_lookup import look_up_on_disk, read_positions
from preprocess.execution.raw_dataset import RawDataset, error_context
from preprocess.execution.sequence_counts import SequenceCounts
from preprocess.execution.spill import read_tables, write_tables
from preprocess.execution.transformation import Transformation
from preprocess.memory import Budget
from preprocess.readers.values import in_lists, items_of, lengths_of
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import Categorify

# In fewer rows than this, all of a column's values may be unseen by chance.
_MIN_ROWS_TO_WARN = 100


def transformed(
    fitted: FittedWorkflow, dataset: RawDataset, budget: Budget, scratch: Path
) -> Iterator[pa.Table]:
    """Yields the dataset's transformed rows in their order, and then logs any warnings about them.

    Afterwards, `dataset.stats` has the counts of each column's missing, present and unseen values.
    """
    # The rows that encoders were fitted on already have their numbers.
    lookups = fitted.vocabularies if dataset.row_values else fitted.lookups
    indexes = _indexes_that_fit(lookups, budget.indexes, budget.workers)
    transformation = Transformation(fitted.workflow, fitted.numeric_statistics, indexes, fitted.schema)
    tables = _unify_kept_types(dataset.map(Transformation.transform, transformation), fitted, dataset.name)
    oversized = [name for name in lookups if name not in indexes]
    if oversized:
        tables = _look_up_on_disk(tables, fitted, oversized, 3 * budget.indexes // 4, scratch)

    first_ids = fitted.first_ids
    unseen = dict.fromkeys(first_ids, 0)
    sequences = SequenceCounts(fitted)
    row_count = 0
    for table in tables:
        row_count += len(table)
        sequences.add(table)
        for name, first_id in first_ids.items():
            unseen[name] += count_unseen(items_of(one_array(table, name)).to_numpy(), first_id)
        yield table
    if not row_count:
        raise dataset.no_rows_error()
    dataset.stats.counters.update({(name, "unseen"): count for name, count in unseen.items()})
    for name, count in sequences.empty.items():
        dataset.stats.counters.update({(name, "empty lists"): count, (name, "lists"): row_count})
    _log_warnings(fitted, dataset, row_count, sequences)


def count_unseen(ids: np.ndarray, first_id: int) -> int:
    """How many of Categorify's `ids` stand for a value that is present, but not in the vocabulary."""
    return int(((ids >= UNKNOWN_ID) & (ids < first_id)).sum())


def _indexes_that_fit(
    vocabularies: Mapping[str, Vocabulary], max_bytes: int, workers: int
) -> dict[str, StringIndex]:
    """Builds hash tables for as many vocabularies as fit in `max_bytes`, smallest first."""
    distinct = sorted(dict.fromkeys(vocabularies.values()), key=lambda vocabulary: vocabulary.index_bytes)
    bytes_left = max_bytes
    if sum(vocabulary.index_bytes for vocabulary in distinct) > max_bytes:
        bytes_left //= 4  # the lookup on disk needs the other three quarters
    fitting = []
    for vocabulary in distinct:
        bytes_left -= vocabulary.index_bytes
        if bytes_left >= 0:
            fitting.append(vocabulary)
    indexes = dict(zip(fitting, mapped_ahead(Vocabulary.index, fitting, workers), strict=True))
    return {name: indexes[vocabulary] for name, vocabulary in vocabularies.items() if vocabulary in indexes}


def _from_positions(fitted: FittedWorkflow, name: str, column: pa.Array, positions: np.ndarray) -> pa.Array:
    """A feature's final values, given its text and the position of each item in the feature's lookup."""
    if encoder := fitted.workflow.encoders.get(name):
        statistic: Any = fitted.statistics[name, 0]
        numbers = pa.array(encoder.apply(pa.array(positions), statistic))
        slot = next((slot for slot in fitted.schema.slots if slot.name == name), None)
        with error_context(Origin("the encoded rows"), name):
            return Transformation(fitted.workflow, fitted.numeric_statistics).finish(numbers, name, slot)
    operator = fitted.workflow.chains[name][-1]
    assert isinstance(operator, Categorify)
    ids = operator.ids_for(items_of(column), positions)
    return in_lists(ids, lengths_of(column)) if is_list(column.type) else pa.array(ids)


def _unify_kept_types(tables: Iterable[pa.Table], fitted: FittedWorkflow, source: str) -> Iterator[pa.Table]:
    """Casts each kept column to the type that it has in the first table, and drops empty tables.

    A column that holds only nulls in the first table becomes text.
    """
    types: dict[str, pa.DataType] = {}
    for table in tables:
        if not len(table):
            continue
        for name in fitted.workflow.kept_columns:
            actual = table[name].type
            actual = actual.value_type if pa.types.is_dictionary(actual) else actual
            expected = types.setdefault(name, pa.large_string() if pa.types.is_null(actual) else actual)
            try:
                table = table.set_column(table.column_names.index(name), name, table[name].cast(expected))
            except pa.ArrowException:
                raise DataError(
                    f"{source}, column {name!r}: it holds both {expected} and {actual}. Store it as one type."
                ) from None
        yield table


def _look_up_on_disk(
    tables: Iterable[pa.Table], fitted: FittedWorkflow, names: list[str], max_bytes: int, scratch: Path
) -> Iterator[pa.Table]:
    """Replaces the text in the columns `names` with features, using vocabularies that don't fit in memory.

    All rows are spilled to `scratch` before the first table is yielded.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        folder = Path(temporary)
        with write_tables([folder / "rows"]) as write:
            for table in tables:
                write([table])
        for number, name in enumerate(names):
            blocks = (items_of(one_array(table, name)) for table in read_tables(folder / "rows"))
            look_up_on_disk(fitted.lookups[name], blocks, max_bytes, folder / str(number))
        found = (read_positions(folder / str(number)) for number in range(len(names)))
        for table, *positions in zip(read_tables(folder / "rows"), *found, strict=True):
            for name, column_positions in zip(names, positions, strict=True):
                encoded = _from_positions(fitted, name, one_array(table, name), column_positions)
                table = table.set_column(table.column_names.index(name), name, encoded)
            # Copy, because the columns share a buffer with the raw text, and would keep it in memory.
            yield table.take(np.arange(len(table)))


def _log_warnings(
    fitted: FittedWorkflow, dataset: RawDataset, row_count: int, sequences: SequenceCounts
) -> None:
    """Warns of possibly misread columns, of columns whose values are all unseen, and of skipped rows."""
    stats = dataset.stats
    warnings = list(data_quality_warnings(fitted.workflow, stats))
    all_unseen = [
        name
        for name, vocabulary in fitted.vocabularies.items()
        if len(vocabulary) and 0 < stats.counters[name, "present"] == stats.counters[name, "unseen"]
    ]
    if all_unseen and row_count >= _MIN_ROWS_TO_WARN:
        warnings.append(
            f"no value of {listing(all_unseen)} has an id from training. "
            "Check that the values are written as they were in the training data."
        )
    if row_count >= _MIN_ROWS_TO_WARN:
        warnings += sequences.warnings()
    # Both sides of a split read the same files, so only the training side reports the skipped rows.
    if stats.skipped and not dataset.parser.selects_holdout:
        warnings.append("\n  ".join([f"skipped {stats.skipped:,} bad rows, such as:", *stats.examples]))
    for warning in warnings:
        log.warning("%s: %s", dataset.name, warning)
