"""Numbers the groups of the validation rows, for --group_by."""

import numpy as np
import pyarrow.compute as pc

from ctrforge.data.dataset import Dataset
from ctrforge.data.decode import is_list
from ctrforge.data.parquet import open_parquet
from ctrforge.data.schema import Schema
from ctrforge.errors import DataError, SettingsError
from preprocess.readers.block import find_columns
from preprocess.readers.values import as_text
from preprocess.vocabulary.string_index import StringIndex
from preprocess.workflow.storage import read_workflow
from trainer.planning.inputs import find_workflow


def validation_groups(
    column: str | None, train: Dataset, valid: Dataset, schema: Schema
) -> np.ndarray | None:
    """Each validation row's group by its value in `column`, or None without a column.

    As in `ctrforge evaluate`, a row with a missing or an unseen value is in no group, and gets -1.
    """
    if column is None:
        return None
    if schema.task == "regression":
        raise SettingsError("--group_by is about AUC, and this run is a regression.", "Leave --group_by out.")
    workflow = find_workflow(train)
    first_ids = read_workflow(workflow).first_ids if workflow else {}
    index = StringIndex()
    groups = []
    for part in valid.parts:
        try:
            name = part.columns[find_columns(part.columns, [column], str(valid.source))[0]]
        except DataError as error:
            raise DataError(error.cause, "Correct --group_by, or preprocess with --keep_columns.") from None
        if is_list(part.fields.field(name).type):
            raise DataError(
                f"{valid.source}, column {name!r}: it holds lists, and a row can be in one group only.",
                "Give --group_by another column.",
            )
        with open_parquet(part.path) as file:
            for rows in file.iter_batches(columns=[name]):
                text = as_text(rows[name])
                has_value = pc.not_equal(text, "")
                if name in first_ids:  # all unseen values share one id
                    has_value = pc.greater_equal(rows[name], first_ids[name])
                has_value = has_value.fill_null(False).to_numpy(zero_copy_only=False)
                index.add(text.filter(has_value))
                groups.append(np.where(has_value, index.find(text), -1).astype(np.int32))
    return np.concatenate(groups)
