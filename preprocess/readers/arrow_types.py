"""Converts DataFrames' columns and Arrow's rarer types to the plain Arrow types that the operators take."""

import uuid
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# The names of types that only recent releases of pyarrow have, and the older types that hold the same values.
_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}


def plain_table(table: pa.Table) -> pa.Table:
    """The table with each column in its plain type."""
    for position, kind in enumerate(table.schema.types):
        if _plain_type(kind) != kind:
            column = plain_array(table.column(position).combine_chunks())
            table = table.set_column(position, table.schema.names[position], column)
    return table


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """The type that `plain_array` gives an array of type `kind`."""
    if isinstance(kind, pa.BaseExtensionType):
        plain = {"arrow.uuid": pa.large_string(), "arrow.bool8": pa.bool_()}.get(kind.extension_name)
        return plain or _plain_type(kind.storage_type)
    if not hasattr(kind, "value_type"):
        return _VIEWS.get(str(kind), kind)
    values = _plain_type(kind.value_type)
    if pa.types.is_run_end_encoded(kind):
        return values
    if pa.types.is_dictionary(kind):
        return kind if values == kind.value_type else values
    return kind if values == kind.value_type and "_view<" not in str(kind)[:16] else pa.large_list(values)


def plain_array(array: pa.Array) -> pa.Array:
    """Replaces views, run-end encoding and extension types, also inside lists and dictionaries."""
    kind = array.type
    plain = _plain_type(kind)
    if plain == kind:
        return array
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return pa.array([raw and str(uuid.UUID(bytes=raw)) for raw in array.storage.to_pylist()], plain)
        return plain_array(array.storage).cast(plain)
    if pa.types.is_run_end_encoded(kind):
        runs = pa.RunEndEncodedArray.from_arrays(array.run_ends, plain_array(array.values))
        return pc.run_end_decode(runs.slice(array.offset, len(array)))
    if pa.types.is_dictionary(kind):
        return plain_array(array.dictionary).take(array.indices)
    if hasattr(kind, "value_type"):
        lengths = pc.list_value_length(array).fill_null(0).cast(pa.int64())
        offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths)])
        return pa.LargeListArray.from_arrays(offsets, plain_array(array.flatten()), mask=array.is_null())
    return array.cast(plain)


def from_stream(frame: Any) -> pa.Table:
    """Converts a Polars DataFrame, or any other object that exports an Arrow stream, to a table."""
    if type(frame).__module__.startswith("polars") and hasattr(frame, "with_columns"):
        # Arrow has no integers of 128 bits, and can't see into Python objects.
        wide = [frame[name].cast(str) for name, kind in frame.schema.items() if str(kind).endswith("Int128")]
        objects = [name for name, kind in frame.schema.items() if str(kind) == "Object"]
        table = pa.table(frame.drop(objects).with_columns(wide))
        for name in objects:
            table = table.add_column(frame.columns.index(name), name, as_array(frame[name].to_list()))
        return table
    return pa.table(frame)


def as_array(values: Any) -> pa.Array:
    """Converts a pandas Series or any other sequence to a plain Arrow array. Mixed types become strings."""
    if isinstance(values, pa.ChunkedArray):
        return plain_array(values.combine_chunks())
    values = values if hasattr(values, "__array__") else list(values)
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # objects of mixed types
        absent = values.isna() if hasattr(values, "isna") else [v is None or v != v for v in values]
        words = [
            None if is_absent else _as_string(value) for value, is_absent in zip(values, absent, strict=True)
        ]
        return pa.array(words, pa.string())
    return plain_array(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)


def _as_string(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
