"""Raw rows, put through the workflow that a model was trained with."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.writer import write_dataset
from ctrforge.environment import usable_cores
from ctrforge.store.model import SavedModel
from ctrforge.store.staging import replacing
from preprocess.memory import Budget
from preprocess.rows import Preparation, Rows, reading_for
from preprocess.sources import as_sources
from preprocess.storage import WORKFLOW_FORMAT, read_workflow
from preprocess.transforming import transformed
from preprocess.workers import Workers


@contextlib.contextmanager
def transformed_dataset(data: Any, model: SavedModel) -> Iterator[Dataset]:
    """A temporary dataset of the rows, in their order, which either engine can read."""
    fitted = read_workflow(model.workflow_folder(WORKFLOW_FORMAT))
    fitted = replace(fitted, workflow=fitted.workflow._for_scoring(labelled=True))
    budget = Budget.of(None, usable_cores())
    preparation = Preparation(reading_for(fitted.workflow), fitted.workflow)
    rows = Rows(as_sources(data, "data"), preparation, Workers(budget.workers))
    with tempfile.TemporaryDirectory(prefix="ctrforge-") as folder:
        with replacing(Path(folder, "rows"), DATASET_FORMAT) as staging:
            tables = transformed(fitted, rows, budget, Path(folder))
            staging.commit(write_dataset(staging, tables, fitted.schema, model.provenance.fingerprint))
        yield replace(Dataset.open(staging.root), source=Path(rows.sources[0].name))
