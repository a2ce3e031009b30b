"""A model's raw columns as named tensors, which the Open Inference Protocol and Triton both use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrforge.errors import DataError
from preprocess.compiled.derived_cells import is_missing
from preprocess.execution.raw_dataset import read_options_for
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import Split


@dataclass(frozen=True)
class TensorInput:
    """How a raw column is best sent: as text or as numbers, and with one value a row or with a list."""

    is_text: bool
    holds_lists: bool
    # Whether one text can stand for a list, as `a|b` does.
    is_split: bool

    @property
    def shape(self) -> list[int]:
        return [-1, -1] if self.holds_lists else [-1]


def tensor_inputs(fitted: FittedWorkflow) -> dict[str, TensorInput]:
    """The tensor of each raw column that a workflow reads."""
    workflow = fitted.workflow
    numeric = read_options_for(workflow).numeric
    lists = {workflow.features[name].inputs[0]: workflow.first_operator(name) for name in fitted.lists}
    return {
        name: TensorInput(name not in numeric, name in lists, isinstance(lists.get(name), Split))
        for name in workflow.input_columns
    }


def columns_and_context(
    tensors: Mapping[str, np.ndarray], inputs: Mapping[str, TensorInput]
) -> tuple[dict[str, Any], dict[str, Any], int]:
    """Divides tensors into columns and, for those with one row among longer ones, the context.

    Returns both with the number of rows. An array of objects may hold text, bytes, numbers and None.
    """
    for name, tensor in tensors.items():
        if tensor.ndim not in (1, 2):
            raise DataError(f"input {name!r:.60} has {tensor.ndim} dimensions. Give [rows] or [rows, items].")
    count = max((len(tensor) for tensor in tensors.values() if len(tensor) != 1), default=1)
    columns, context = {}, {}
    for name, tensor in tensors.items():
        if len(tensor) not in (1, count):
            raise DataError(
                f"input {name!r:.60} has {len(tensor):,} rows, and another has {count:,}.",
                "Give each input all rows, or one row that all share.",
            )
        values = _row_values(tensor, inputs.get(name))
        if len(tensor) == count:
            columns[name] = values
        else:
            context[name] = values[0]
    return columns, context, count


def _row_values(tensor: np.ndarray, declared: TensorInput | None) -> Any:
    if tensor.dtype == object:
        tensor = np.array([_as_text(value) for value in tensor.flat], object).reshape(tensor.shape)
    if tensor.ndim == 1:
        return tensor
    if declared is None:  # perhaps a vector, whose items are the columns
        return tensor[:, 0] if tensor.shape[1] == 1 else tensor.tolist()
    if tensor.shape[1] == 1 and (not declared.holds_lists or (declared.is_split and tensor.dtype == object)):
        return tensor[:, 0]
    return [[item for item in row if item != "" and not is_missing(item)] for row in tensor.tolist()]


def _as_text(value: Any) -> Any:
    """Decodes bytes. Those that are not UTF-8 stay as they are, so that their row is named as bad."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value
