"""Turns the vectors that a model's tables are given by raw value into those tables' first rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.errors import DataError, SettingsError, listing, suggestion
from ctrforge.graph.graph import Graph
from ctrforge.io.bigquery import reading_once
from ctrforge.log import log
from ctrforge.store.weights import TableRows, Weights
from preprocess.execution.raw_dataset import error_context
from preprocess.execution.transformation import Transformation
from preprocess.readers.vectors import VectorTable
from preprocess.vocabulary.string_index import StringIndex
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.storage import read_workflow
from trainer.planning.initial_model import InitialModel
from trainer.planning.inputs import find_workflow


def with_given_vectors(initial: InitialModel, data: Dataset) -> InitialModel:
    """The model with the rows that its tables' `vectors` make. A warm start also has them in its weights."""
    rows = _given_rows(initial.graph, initial.schema, initial.vectors, data)
    weights = initial.weights and _with_rows(initial.weights, initial.graph, rows)
    return replace(initial, given_rows=rows, weights=weights)


@reading_once()
def _given_rows(
    graph: Graph, schema: Schema, vectors: Mapping[int, Any], data: Dataset
) -> dict[int, TableRows]:
    """The rows of each table that has `vectors`. Tables go by their position in the graph."""
    folder = find_workflow(data)
    if folder is None:
        raise DataError(
            f"vectors are given by raw value, but {data.source} has no workflow that gives values their ids.",
            "Train on the output of `ctrforge preprocess`, and keep its workflow/ folder beside train/.",
        )
    fitted = read_workflow(folder)
    tables = {}
    for position, given in vectors.items():
        layer, slots = graph.tables[position].layer, schema.sparse[position]
        columns = {fitted.workflow.vocabulary_owner(slot.name): slot.name for slot in reversed(slots)}
        found = {
            owner: _vectors_by_id(table, owner, fitted)
            for owner, table in _tables_by_column(given, list(reversed(columns)), fitted, layer.width).items()
        }
        # Slots that share their rows have one offset.
        parts = {
            offset: (offset + found[owner][0], np.full(len(found[owner][0]), number), found[owner][1])
            for number, (slot, offset) in enumerate(zip(slots, schema.offsets[position], strict=True))
            if (owner := fitted.workflow.vocabulary_owner(slot.name)) in found
        }
        keys, numbers, values = map(np.concatenate, zip(*parts.values(), strict=True))
        tables[position] = TableRows(keys, numbers if layer.shard_by == "slot" else None, values)
        if not layer.trainable and (others := [name for name in columns if name not in found]):
            log.warning(
                f"the frozen table has no vectors for {listing(others)}, which therefore keep random ones. "
                "Look those columns up in another table."
            )
    return tables


def _tables_by_column(
    given: Any, owners: Sequence[str], fitted: FittedWorkflow, width: int
) -> dict[str, VectorTable]:
    """Opens a table's vectors, and finds which of its columns they are for.

    `owners` has one feature for each set of ids in the table.
    """
    workflow = fitted.workflow
    # A set of ids goes by the name of any feature that has it, or of that feature's raw column.
    sharing = [name for name in (*owners, *workflow.features) if workflow.vocabulary_owner(name) in owners]
    names = {name: workflow.vocabulary_owner(name) for name in sharing}
    for name in sharing:
        if len(inputs := workflow.features[name].inputs) == 1:
            names.setdefault(inputs[0], names[name])
    if isinstance(given, Mapping) and given and all(map(_is_table, given.values())):
        for name in given.keys() - names.keys():
            raise SettingsError(
                f"vectors: the table has no column {name!r}.{suggestion(str(name), names)}",
                f"Choose from {listing(names)}.",
            )
        return {
            names[name]: VectorTable(each, [n for n in names if names[n] == names[name]], width)
            for name, each in given.items()
        }
    table = VectorTable(given, [] if isinstance(given, Mapping) else list(names), width)
    if table.key is None and len(owners) > 1:
        raise SettingsError(
            f"{table.name} doesn't say which of {listing(owners)} its vectors are for.",
            f"Give its column of values that name, or write vectors={{{owners[0]!r}: ...}}.",
        )
    return {names[table.key] if table.key else owners[0]: table}


def _is_table(given: Any) -> bool:
    """Whether a mapping's entry is a whole table of vectors, and not one vector."""
    return isinstance(given, str | os.PathLike | Mapping) or hasattr(given, "columns")


def _vectors_by_id(table: VectorTable, name: str, fitted: FittedWorkflow) -> tuple[np.ndarray, np.ndarray]:
    """The ids of a feature that the table has vectors for, in ascending order, and those vectors.

    An id that stands for several values, as a hash does, gets the mean of their vectors.
    """
    workflow = fitted.workflow
    if len(workflow.features[name].inputs) > 1 or name in workflow.encoders:
        raise SettingsError(f"{name!r} is a cross or an encoding, so it can't be given vectors by raw value.")
    indexes = {name: fitted.vocabularies[name].index()} if name in fitted.vocabularies else {}
    transformation = Transformation(workflow, fitted.numeric_statistics, indexes)
    # Lower ids stand for missing and unseen values.
    first_id = fitted.first_ids.get(name, 0)
    seen = StringIndex()
    examples: list[str] = []
    parts = []
    for block in table.blocks():
        with error_context(block.origin, name):
            ids = transformation.apply_chain(block.values, name).to_numpy().astype(np.int64)
        examples += block.values[: 3 - len(examples)].to_pylist()
        known = ids >= first_id
        parts.append((seen.add(block.values)[known], ids[known], block.vectors[known]))
    codes, ids, vectors = map(np.concatenate, zip(*parts, strict=True))
    if not len(ids):
        expected = indexes[name].values[:3].to_pylist() if indexes else []
        raise DataError(
            f"no value of {table.name}, such as {examples}, has an id in {name!r}, "
            f"whose values include {expected}.",
            "Write the values as the raw data does.",
        )
    rows = _distinct_rows(codes, vectors, seen.values, table.name)
    ids, vectors = _means_by_id(ids[rows], vectors[rows])
    total = (fitted.cardinality(name) or 0) - first_id
    report = (
        f"{table.name} has vectors for {len(ids):,} of the {total:,} ids of {name} ({len(ids) / total:.1%})"
    )
    if unused := len(seen) - len(rows):
        report += f"; {unused:,} of its values have no id, which `preprocess --known_values` would give them"
    if len(ids) < len(rows):
        report += "; values that share an id get the mean of their vectors"
    (log.warning if indexes and 2 * len(ids) < total else log.info)(report)
    return ids, vectors


def _distinct_rows(codes: np.ndarray, vectors: np.ndarray, values: pa.Array, source: str) -> np.ndarray:
    """The first row of each value, whose code indexes `values`. Refuses a value with two vectors."""
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    if len(first) < len(codes) and (differs := (vectors != vectors[first[inverse]]).any(axis=1)).any():
        raise DataError(
            f"{source} has different vectors for {values[codes[differs.argmax()]].as_py()!r:.80}.",
            "Keep one row for each value.",
        )
    return first


def _means_by_id(ids: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(ids, kind="stable")
    distinct, starts, counts = np.unique(ids[order], return_index=True, return_counts=True)
    if len(distinct) == len(ids):
        return distinct, vectors[order]
    sums = np.add.reduceat(vectors[order], starts, dtype=np.float64)
    return distinct, (sums / counts[:, None]).astype(np.float32)


def _with_rows(weights: Weights, graph: Graph, given: Mapping[int, TableRows]) -> Weights:
    """Adds given rows to a warm start's. Of two rows for one key, only a frozen table takes the given one."""
    tables = list(weights.tables)
    for position, rows in given.items():
        saved = tables[position]
        is_trainable = graph.tables[position].layer.trainable
        tables[position] = _merged(saved, rows) if is_trainable else _merged(rows, saved)
    return replace(weights, tables=tables)


def _merged(first: TableRows, second: TableRows) -> TableRows:
    """All rows of `first`, and those of `second` that have other keys."""
    is_new = ~np.isin(second.keys, first.keys)
    if not is_new.any():
        return first

    def joined(own: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.concatenate([own, other[is_new].astype(own.dtype)])

    slots = None if first.slots is None or second.slots is None else joined(first.slots, second.slots)
    return TableRows(joined(first.keys, second.keys), slots, joined(first.vectors, second.vectors))
