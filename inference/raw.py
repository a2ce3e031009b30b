"""Raw rows, put through the workflow that a model was trained with."""

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.writer import write_dataset
from ctrforge.environment import usable_cores
from ctrforge.store.model import SavedModel
from ctrforge.store.staging import replacing
from preprocess.sources import as_sources
from preprocess.storage import WORKFLOW_FORMAT, read_workflow


@contextlib.contextmanager
def transformed_dataset(data: Any, model: SavedModel) -> Iterator[Dataset]:
    """A temporary dataset of the rows, in their order, which either engine can read."""
    sources = as_sources(data, "data")
    fitted = read_workflow(model.workflow_folder(WORKFLOW_FORMAT))
    with (
        tempfile.TemporaryDirectory(prefix="ctrforge-") as folder,
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        with replacing(Path(folder), DATASET_FORMAT) as staging:
            tables = fitted.transform(sources, pool)
            staging.commit(write_dataset(staging, tables, fitted.schema, model.provenance.fingerprint))
        yield replace(Dataset.open(Path(folder)), source=Path(sources[0].name))
