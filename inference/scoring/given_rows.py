"""Turns what a caller gives `Predictor.score` into rows for the compiled workflow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.errors import DataError, SettingsError
from preprocess.compiled.rows import FieldFinder, Rows
from preprocess.execution.raw_dataset import read_options_for
from preprocess.readers.arrow_types import as_array
from preprocess.readers.block import ReadStats
from preprocess.readers.partitions import partitions
from preprocess.readers.sources import Source
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow


def is_frame(rows: Any) -> bool:
    """Whether the rows are a DataFrame or an Arrow table, and not a single row of pandas."""
    return hasattr(rows, "columns") or (hasattr(rows, "__arrow_c_stream__") and not hasattr(rows, "keys"))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range | pa.Array | pa.ChunkedArray) or (
        hasattr(value, "__array__") and bool(getattr(value, "shape", ()))
    )


class RowReader:
    """Reads dicts and small DataFrames for one workflow."""

    def __init__(self, fitted: FittedWorkflow, fields: FieldFinder) -> None:
        self._fields = fields
        self._workflow: Workflow = fitted.workflow.for_scoring(labelled=False)
        self._list_columns = {column for name in fitted.lists for column in fitted.workflow.log_columns(name)}

    def from_python(self, rows: Any, context: Mapping[str, Any] | None) -> Rows:
        """The rows of a dict, a list of dicts, or a dict of lists."""
        if isinstance(rows, list | tuple):
            for number, row in enumerate(rows if set(map(type, rows)) - {dict} else ()):
                if not isinstance(row, Mapping):
                    raise DataError(
                        f"row {number + 1} is {type(row).__name__}, and not a dict of its fields."
                    )
            return self._fields.from_dicts(rows, context)
        if not isinstance(rows, Mapping):
            if not hasattr(rows, "keys") or not hasattr(rows, "to_dict"):
                raise SettingsError(
                    f"score takes dicts or a DataFrame, not {type(rows).__name__}. For files, use predict."
                )
            rows = rows.to_dict()
        if set(map(type, rows.values())) <= {str, int, float, bool, type(None)}:
            return self._fields.from_dicts([rows], context)
        return self._from_one_dict(rows, context)

    def _from_one_dict(self, given: Mapping[str, Any], context: Mapping[str, Any] | None) -> Rows:
        """A dict is one row, unless each of the model's fields in it has a list of that field's values."""
        read = {key: self._fields.known([key]) for key in given}
        used = {key: given[key] for key in given if not read[key].isdisjoint(self._workflow.input_columns)}
        is_column = {
            key: _is_sequence(value) and self._has_values_of(key, read[key], value)
            for key, value in used.items()
        }
        if not any(is_column.values()):
            return self._fields.from_dicts([given], context)
        first = next(key for key in used if is_column[key])
        for key, value in used.items():
            if not _is_sequence(value) or len(value) != len(used[first]):
                found = f"{len(value):,}" if _is_sequence(value) else "one value"
                raise DataError(
                    f"{first!r} has a list of {len(used[first]):,} values, and {key!r} has {found}.",
                    "Give each field one value for each row, or put it into `context` if all rows share it.",
                )
        columns = {key: _as_column(value) for key, value in used.items()}
        return self._fields.from_columns(columns, len(used[first]), context)

    def _has_values_of(self, key: str, columns: set[str], values: Any) -> bool:
        """Whether a list holds several rows' values, and is not one row's own list or vector."""
        is_vector = any(name.casefold().startswith(f"{key.strip().casefold()}[") for name in columns)
        if is_vector or columns & self._list_columns:
            return any(map(_is_sequence, _as_column(values))) or isinstance(
                values, pa.Array | pa.ChunkedArray
            )
        return True

    def from_frame(self, source: Source, context: Mapping[str, Any] | None) -> Rows:
        """The rows of a DataFrame, which must have each column that `context` lacks."""
        options = read_options_for(self._workflow)
        options = replace(options, may_lack={*options.may_lack, *self._fields.known(context or ())})
        parts = list(partitions([source], options))
        table = pa.concat_tables([part.read(options, ReadStats()).table for part in parts])
        columns = {
            name: one_array(table, name) for name in table.column_names if name not in parts[0].folder_values
        }
        return self._fields.from_columns(columns, len(table), context, is_typed=True)


def _as_column(values: Any) -> Sequence[Any] | np.ndarray | pa.Array:
    return values if isinstance(values, list | tuple | range | np.ndarray) else as_array(values)
