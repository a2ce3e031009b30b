"""Turns Arrow columns into a batch, refusing any value that a model would misread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.batch import NO_KEY, WEIGHTS, Batch, Keys, PaddedKeys, offsets_of, spans
from ctrforge.data.buffers import copied, empty
from ctrforge.data.schema import Schema, Slot
from ctrforge.errors import DataError

# Extra elements between columns. Columns a power of two apart would evict each other from the CPU's cache.
_PADDING = 24
_NUMBER_ARRAYS = (pa.IntegerArray, pa.FloatingPointArray, pa.BooleanArray)
_PREPROCESS = "Run `ctrforge preprocess` on the raw files, and use its output."

# A column's int64 ids, flattened, and each row's number of them if the column holds lists.
Ids = tuple[np.ndarray, np.ndarray | None]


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
    return decode_compact(table, schema, origin).expanded()


def decode_compact(table: pa.Table, schema: Schema, origin: Origin) -> Batch:
    """As `decode`, but returns a compact batch, which is quicker to shuffle and to send."""
    labels = decode_labels(table, schema, origin)
    groups = zip(schema.sparse, schema.offsets, strict=True)
    sparse = tuple(_keys(table, slots, offsets, schema, origin) for slots, offsets in groups)
    extras = {WEIGHTS: decode_weights(table, schema.weight, origin)} if schema.weight else {}
    dense = decode_floats(table, schema.dense, origin)
    if schema.lengths:
        dense = np.column_stack([dense, *(_id_counts(table, name, origin) for name in schema.lengths)])
    return Batch(labels, dense, sparse, extras)


def decode_labels(table: pa.Table, schema: Schema, origin: Origin) -> np.ndarray:
    """The checked labels as a float32 matrix, with NaN for a missing one if the schema allows that."""
    missing = None
    if schema.allows_missing_labels:
        masks = [pc.is_null(one_array(table, name), nan_is_null=True) for name in schema.labels]
        missing = np.stack([mask.to_numpy(zero_copy_only=False) for mask in masks], axis=1)
        columns = zip(schema.labels, masks, strict=True)
        table = pa.table({name: _with_zeros(table[name], mask) for name, mask in columns})
    labels = decode_floats(table, schema.labels, origin)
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
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if column.null_count:
        raise origin.error(name, f"the value is missing. {_PREPROCESS}", first_true(column.is_null()))
    return column


def _numbers(column: pa.Array, name: str, origin: Origin) -> np.ndarray:
    if not isinstance(column, _NUMBER_ARRAYS):
        raise origin.error(name, f"it holds {column.type} values, not numbers. {_PREPROCESS}")
    return column.to_numpy(zero_copy_only=False)


def _by_column(columns: int, rows: int, dtype: type) -> np.ndarray:
    """An unfilled matrix of shape `[columns, rows]` that is quick to transpose."""
    return empty((columns, rows + _PADDING), dtype)[:, :rows]


def _stacked(table: pa.Table, names: Sequence[str], dtype: type) -> np.ndarray | None:
    """The named columns as a column-major `[rows, columns]` matrix, if they have that type and no nulls.

    One call copies them all. A call for each would hold the interpreter's lock, which all threads need.
    """
    batches = table.select(names).to_batches()
    if len(batches) != 1 or not hasattr(batches[0], "to_tensor"):  # it came with pyarrow 16
        return None
    try:
        values = batches[0].to_tensor(row_major=False).to_numpy()
    except pa.ArrowException:
        return None
    return values if values.dtype == dtype and values.flags.writeable else None


def decode_floats(
    table: pa.Table, names: Sequence[str], origin: Origin, row_major: bool = True
) -> np.ndarray:
    """The named columns as a float32 matrix of shape `[rows, columns]`, checked to be finite.

    Without `row_major`, each column is contiguous in memory.
    """
    stacked = _stacked(table, names, np.float32)
    if stacked is not None and np.isfinite(stacked).all():
        return copied(stacked) if row_major else stacked
    columns = _by_column(len(names), table.num_rows, np.float32)
    given = [_numbers(_without_nulls(table, name, origin), name, origin) for name in names]
    with np.errstate(over="ignore"):
        for position, values in enumerate(given):
            columns[position] = values
    if not np.isfinite(columns).all():
        position, row = np.argwhere(~np.isfinite(columns))[0]
        problem = f"{given[position][row]} is not a finite float32 number. Correct or drop the row."
        raise origin.error(names[position], problem, row)
    return copied(columns.T) if row_major else columns.T


def _id_counts(table: pa.Table, name: str, origin: Origin) -> np.ndarray:
    """The number of ids that each row has in a categorical column, as float32."""
    column = _without_nulls(table, name, origin)
    if not is_list(column.type):
        return np.ones(len(column), np.float32)
    return pc.list_value_length(column).to_numpy().astype(np.float32)


def stacked_ids(table: pa.Table, slots: Sequence[Slot]) -> np.ndarray | None:
    """The slots' ids as int64 of shape `[slots, rows]`, if each row has one good id in each. Else None."""
    if any(slot.is_list or slot.position is not None for slot in slots):
        return None
    ids = _stacked(table, [slot.name for slot in slots], np.int64)
    sizes = np.array([slot.size for slot in slots], np.uint64)
    # A negative id is huge when it is read as unsigned.
    return ids.T if ids is not None and (ids.view(np.uint64).max(axis=0, initial=0) < sizes).all() else None


def decode_ids(table: pa.Table, slot: Slot, schema: Schema, origin: Origin) -> Ids:
    """A categorical column's checked ids."""
    column = _without_nulls(table, slot.name, origin)
    lengths = None
    if not isinstance(column, _NUMBER_ARRAYS) and is_list(column.type):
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
    # One pass settles the usual case.
    if ids.dtype == np.int64 and int(np.maximum.reduce(ids.view(np.uint64), initial=0)) < slot.size:
        return ids, lengths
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
    """One table's compact Keys, made by interleaving its slots' ids row by row and adding the offsets."""
    end = max((offset + slot.size for offset, slot in zip(key_offsets, slots, strict=True)), default=0)
    key_type = np.int32 if schema.fixed_offsets is None and end < 2**31 else np.int64
    by_slot = _by_column(len(slots), table.num_rows, key_type)
    distinct = {slot.name: slot for slot in slots}
    columns = {name: decode_ids(table, slot, schema, origin) for name, slot in distinct.items()}
    # For each slot that doesn't always have one key, the number of its keys in each row.
    counts: dict[int, np.ndarray] = {}
    pooled: dict[int, np.ndarray] = {}
    ends = {name: lengths.cumsum() for name, (_, lengths) in columns.items() if lengths is not None}
    for number, slot in enumerate(slots):
        ids, lengths = columns[slot.name]
        if lengths is None:
            by_slot[number] = ids
            if slot.position is not None:
                counts[number] = np.full(len(ids), slot.position == 0)
        elif slot.position is None:
            counts[number], pooled[number] = lengths, ids + key_offsets[number]
        else:
            counts[number] = lengths > slot.position
            by_slot[number] = ids.take(ends[slot.name] - (slot.position + 1), mode="clip") if len(ids) else 0
    by_slot += np.array(key_offsets, key_type)[:, None]
    if not counts:
        return Keys(copied(by_slot.T).ravel(), len(slots))
    if pooled or schema.fixed_offsets is not None:  # a key that is not checked could equal NO_KEY
        return _ragged_keys(by_slot, counts, pooled)
    for number, is_present in counts.items():
        by_slot[number] |= ~is_present * np.int8(NO_KEY)
    return PaddedKeys(copied(by_slot.T).ravel(), len(slots))


def _ragged_keys(by_slot: np.ndarray, counts: dict[int, np.ndarray], pooled: dict[int, np.ndarray]) -> Keys:
    """Keys with offsets. A slot's keys are all of its entry in `pooled`, or else its row of `by_slot`."""
    width, rows = by_slot.shape
    sizes = _by_column(width, rows, np.int32)
    for number in range(width):
        sizes[number] = counts.get(number, 1)
    offsets = offsets_of(sizes.T)
    # Every bag writes its first key, and in order. So a later bag overwrites what an empty one wrote.
    values = np.empty(offsets[-1] + 1, by_slot.dtype)
    values.put(offsets[:-1], copied(by_slot.T).ravel())
    for number, keys in pooled.items():
        values[spans(offsets[number:-1:width], counts[number])] = keys
    return Keys(values[:-1], width, offsets)
