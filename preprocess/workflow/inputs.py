"""Derives what each feature's operators start from: a column, a part of a time, or a cross."""

import pyarrow as pa

from preprocess.readers.values import as_key
from preprocess.workflow.definition import Workflow
from preprocess.workflow.derived import DatePart
from preprocess.workflow.encoders import Encoder
from preprocess.workflow.side_table import JoinedColumns


def feature_input(workflow: Workflow, name: str, columns: JoinedColumns) -> pa.Array:
    """The input of the feature `name` for some rows. It depends on each row alone."""
    feature = workflow.features[name]
    first = feature.chain[0] if feature.chain else None
    if isinstance(first, DatePart):
        return first.of(columns[feature.inputs[0]])
    inputs = [
        feature_input(workflow, column, columns) if column in workflow.date_parts else columns[column]
        for column in feature.inputs
    ]
    if isinstance(first, Encoder):  # to an encoder, a missing value is a category
        return as_key(inputs).fill_null("")
    return inputs[0] if len(inputs) == 1 else as_key(inputs)
