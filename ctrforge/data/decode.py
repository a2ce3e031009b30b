"""Turns Arrow columns into a batch, refusing any value that a model would misread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.batch import WEIGHTS, Batch, Keys, offsets_of, spans
from ctrforge.data.schema import Schema, Slot
from ctrforge.errors import DataError

# Extra elements between columns. Columns a power of two apart would evict each other from the CPU's cache.
_PADDING = 24
_PREPROCESS = "Run `ctrforge preprocess` on the raw files, and use its output."


@dataclass(frozen=True)
class Origin:
    """The place in a file that a block of rows came from, for error messages.

    Row `i` of the block is `unit` number `first + i` of `source`, such as line 1,001 of a CSV file.
    """

    source: str
    first: int = 1
    unit: str = "row"
    # Each row's position after `first`, if rows were dropped or if some span several lines.
    kept: np.ndarray | None = None

    def place(self, row: int) -> str:
        """Where a row of the block came from, such as `log.csv, line 7`."""
        return f"{self.source}, {self.unit} {self.first + int(row if self.kept is None else self.kept[row])}"

    def error(self, column: str, problem: str, row: int | None = None) -> DataError:
        """A DataError that names the file, the column and, if given, the row of a problem."""
        return DataError(f"{self.source if row is None else self.place(row)}, column {column!r}: {problem}")


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def one_array(table: pa.Table, name: str) -> pa.Array:
    """A table's column as one array. Unlike `combine_chunks`, it doesn't copy a single chunk."""
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def first_true(mask: np.ndarray | pa.Array) -> int | None:
    """The position of the first true value in a mask, or None."""
    flags = mask if isinstance(mask, np.ndarray) else mask.fill_null(False).to_numpy(zero_copy_only=False)
    return int(flags.argmax()) if flags.any() else None


def outside_slot(value: object, slot: Slot) -> str:
    """The message for an id that is negative or not below its slot's size."""
    return (
        f"id {value} is outside the slot, whose size {slot.size} allows 0 to {slot.size - 1}. Raw ids need "
        "`ctrforge preprocess` first; otherwise correct --slot_size_array."
    )


def decode(table: pa.Table, schema: Schema, origin: Origin) -> Batch:
    """Converts an Arrow table to a Batch of the schema's columns. A bad value raises DataError."""
    labels = _labels(table, schema, origin)
    groups = zip(schema.sparse, schema.offsets, strict=True)
    sparse = tuple(_keys(table, slots, offsets, schema, origin) for slots, offsets in groups)
    extras = {WEIGHTS: decode_weights(table, schema.weight, origin)} if schema.weight else {}
    dense = _matrix(table, schema.dense, origin)
    if schema.lengths:
        dense = np.column_stack([dense, *(_id_counts(table, name, origin) for name in schema.lengths)])
    return Batch(labels, dense, sparse, extras)


def _labels(table: pa.Table, schema: Schema, origin: Origin) -> np.ndarray:
    """The checked labels as a float32 matrix, with NaN for a missing one if the schema allows that."""
    missing = None
    if schema.allows_missing_labels:
        masks = [pc.is_null(one_array(table, name), nan_is_null=True) for name in schema.labels]
        missing = np.stack([mask.to_numpy(zero_copy_only=False) for mask in masks], axis=1)
        columns = zip(schema.labels, masks, strict=True)
        table = pa.table({name: _with_zeros(table[name], mask) for name, mask in columns})
    labels = _matrix(table, schema.labels, origin)
    for name, values in zip(schema.labels, labels.T, strict=True):
        if not schema.any_labels and schema.task_of(name) != "regression":
            check_labels(values, name, origin)
    if missing is not None:
        labels[missing] = np.nan
    return labels


def _with_zeros(column: pa.ChunkedArray, mask: pa.Array) -> pa.ChunkedArray:
    return pc.if_else(mask, pa.scalar(0).cast(column.type), column) if is_number(column.type) else column


def decode_weights(table: pa.Table, name: str, origin: Origin) -> np.ndarray:
    """A column of row weights as float32. A bad weight raises DataError."""
    values = _numbers(one_array(table, name), name, origin).astype(np.float64)
    row = first_true(bad_weights(values))
    if row is not None:
        raise origin.error(name, bad_weight_message(values[row]), row)
    return values.astype(np.float32)


def bad_weights(values: np.ndarray) -> np.ndarray:
    """Which float64 weights are missing, negative, or too large for float32."""
    return ~((values >= 0) & (values <= np.finfo(np.float32).max))


def bad_weight_message(value: float) -> str:
    found = "missing" if np.isnan(value) else f"{value:g}"
    return f"the weight is {found}, but must be a number from 0 to 3.4e38. Correct or drop the row."


def check_labels(values: np.ndarray, name: str, origin: Origin) -> None:
    """Raises DataError at the first label that is neither 0 nor 1."""
    row = first_true((values != 0) & (values != 1))
    if row is not None:
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        remedy = "Correct or drop the row; to predict a quantity, train with --regression."
        raise origin.error(name, f"the label is {found}, but must be 0 or 1. {remedy}", row)


def _without_nulls(table: pa.Table, name: str, origin: Origin) -> pa.Array:
    column = one_array(table, name)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count:
        raise origin.error(name, f"the value is missing. {_PREPROCESS}", first_true(column.is_null()))
    return column


def _numbers(column: pa.Array, name: str, origin: Origin) -> np.ndarray:
    if not is_number(column.type):
        raise origin.error(name, f"it holds {column.type} values, not numbers. {_PREPROCESS}")
    return column.to_numpy(zero_copy_only=False)


def _matrix(table: pa.Table, names: Sequence[str], origin: Origin) -> np.ndarray:
    """The named columns as a float32 matrix of shape `[rows, columns]`, checked to be finite."""
    columns = np.empty((len(names), table.num_rows + _PADDING), np.float32)[:, : table.num_rows]
    for name, column in zip(names, columns, strict=True):
        values = _numbers(_without_nulls(table, name, origin), name, origin)
        with np.errstate(over="ignore"):
            column[:] = values
        row = first_true(~np.isfinite(column))
        if row is not None:
            problem = f"{values[row]} is not a finite float32 number. Correct or drop the row."
            raise origin.error(name, problem, row)
    return np.ascontiguousarray(columns.T)


def _id_counts(table: pa.Table, name: str, origin: Origin) -> np.ndarray:
    """The number of ids that each row has in a categorical column, as float32."""
    column = _without_nulls(table, name, origin)
    if not is_list(column.type):
        return np.ones(len(column), np.float32)
    return pc.list_value_length(column).to_numpy().astype(np.float32)


def _item_at(ids: np.ndarray, lengths: np.ndarray | None, position: int) -> tuple[np.ndarray, np.ndarray]:
    """The id that each list has at a position, counted from its end, and which lists are that long."""
    if lengths is None:
        lengths = np.ones(len(ids), np.int64)
    is_present = lengths > position
    return ids[lengths.cumsum()[is_present] - 1 - position], is_present.astype(np.int64)


def _ids(table: pa.Table, slot: Slot, schema: Schema, origin: Origin) -> tuple[np.ndarray, np.ndarray | None]:
    """A categorical column's checked ids, flattened, and each row's list length if it is a list column."""
    column = _without_nulls(table, slot.name, origin)
    lengths = None
    if is_list(column.type):
        limit = schema.key_limit
        lengths = pc.list_value_length(column).to_numpy().astype(np.int64)
        column = column.flatten()
        row = None if limit is None else first_true(lengths > limit)
        if row is not None:
            problem = (
                f"the list has {lengths[row]} keys, but --nnz_per_slot allows {limit}. "
                "Train with a larger value, or without that flag."
            )
            raise origin.error(slot.name, problem, row)
    ids = _numbers(column, slot.name, origin)
    wrong = (ids < 0) | (ids >= slot.size) if schema.fixed_offsets is None else np.zeros(len(ids), bool)
    if ids.dtype.kind == "f":
        wrong |= ids != np.floor(ids)
    position = first_true(wrong)
    if position is not None:
        row = position if lengths is None else int(np.searchsorted(lengths.cumsum(), position, "right"))
        value = ids[position]
        problem = (
            outside_slot(value, slot) if value == np.floor(value) else f"{value} is no id. {_PREPROCESS}"
        )
        raise origin.error(slot.name, problem, row)
    return ids.astype(np.int64, copy=False), lengths


def _keys(
    table: pa.Table, slots: Sequence[Slot], key_offsets: Sequence[int], schema: Schema, origin: Origin
) -> Keys:
    """One table's Keys, made by interleaving its slots' ids row by row and adding the slot offsets."""
    whole = {name: _ids(table, slot, schema, origin) for name, slot in {s.name: s for s in slots}.items()}
    columns = [
        whole[slot.name] if slot.position is None else _item_at(*whole[slot.name], slot.position)
        for slot in slots
    ]
    if all(lengths is None for _, lengths in columns):
        by_slot = np.empty((len(slots), table.num_rows + _PADDING), np.int64)[:, : table.num_rows]
        for (ids, _), offset, keys in zip(columns, key_offsets, by_slot, strict=True):
            np.add(ids, offset, out=keys)
        return Keys(np.ascontiguousarray(by_slot.T).reshape(-1), len(slots))
    ones = np.ones(table.num_rows, np.int64)
    lengths = np.stack([ones if counts is None else counts for _, counts in columns], axis=1)
    offsets = offsets_of(lengths)
    values = np.empty(offsets[-1], np.int64)
    for position, (ids, _) in enumerate(columns):
        values[spans(offsets[position : -1 : len(slots)], lengths[:, position])] = ids + key_offsets[position]
    return Keys(values, len(slots), offsets)
