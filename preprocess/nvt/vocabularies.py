"""Imports the vocabularies in NVTabular's `categories/` folder, so that values keep their ids."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import Origin
from ctrforge.data.parquet import open_parquet
from ctrforge.data.schema import FIRST_ID, UNKNOWN_ID
from ctrforge.errors import DataError
from ctrforge.io import mirror
from ctrforge.log import log
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.folders import find_files
from preprocess.readers.values import as_text
from preprocess.vocabulary.vocabulary import Vocabulary, counts_table
from preprocess.workflow.columns import Feature
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import Categorify


def with_vocabularies(workflow: Workflow, folder: Path) -> FittedWorkflow:
    """A partly fitted workflow, in which each Categorify has its vocabulary from NVTabular's `folder`."""
    if (mirror.sync_listing(folder) / "categories").is_dir():
        folder = folder / "categories"
    features = dict(workflow.features)
    statistics = {}
    for name, chain in workflow.chains.items():
        if name in workflow.sequences:  # it gets the operators of its items again
            features[name] = replace(features[name], chain=chain[:1])
        # NVTabular stores crosses and shared vocabularies in other layouts, so those are fitted here.
        elif chain and isinstance(chain[-1], Categorify) and features[name] == Feature.of(name, chain):
            vocabulary, first_id = read_vocabulary(folder, name)
            statistics[name, len(chain) - 1] = vocabulary
            buckets = first_id - UNKNOWN_ID if first_id > FIRST_ID else 0
            imported = (*chain[:-1], replace(chain[-1], num_buckets=buckets, max_size=0))
            features[name] = replace(features[name], chain=imported)
    changed = workflow.with_changes(features=workflow.declared.with_features(features.values()))
    for name, sequence in changed.sequences.items():
        if (key := (sequence.item, len(changed.chains[sequence.item]) - 1)) in statistics:
            statistics[name, len(changed.chains[name]) - 1] = statistics[key]
    return FittedWorkflow(changed, dict(statistics))


def read_vocabulary(folder: Path, name: str) -> tuple[Vocabulary, int]:
    """Reads NVTabular's vocabulary of column `name`, and returns it with the id of its first value."""
    path = folder / f"unique.{name}.parquet"
    if not path.exists():
        raise DataError(
            f"{folder} has no {path.name}. Give the categories/ folder of a workflow with that column."
        )
    tables = []
    # NVTabular stores the ids as a pandas RangeIndex, whose start is in the metadata of each file.
    starts = []
    for part in find_files(str(path)):
        with open_parquet(part) as file:
            tables.append(file.read())
        indexes = (tables[-1].schema.pandas_metadata or {}).get("index_columns", [])
        starts += [index["start"] for index in indexes if isinstance(index, dict)]
    table = pa.concat_tables(tables)
    if name not in table.column_names:
        raise DataError(
            f"{path} has no column {name!r}, so it is not that column's vocabulary. Check the folder."
        )
    if table[name].null_count or not starts or starts[0] < FIRST_ID:
        log.warning(
            f"{path} is from an NVTabular before 23.06. Its values keep their order, but ids start at 3."
        )
        table = table.filter(table[name].is_valid())
        starts = [FIRST_ID]
    elif starts[0] > FIRST_ID:
        log.warning(f"{path} has buckets for unseen values, which ctrforge fills by a hash of its own.")
    with error_context(Origin(str(path)), name):
        values = as_text(table[name].combine_chunks())
    if len(pc.unique(values)) < len(values):
        raise DataError(
            f"{path} gives two ids to one value, as in 7 and 7.0. Fit afresh, without --vocabularies."
        )
    counts = (
        table[f"{name}_size"].combine_chunks()
        if f"{name}_size" in table.column_names
        else np.zeros(len(values), int)
    )
    return Vocabulary((counts_table(values, counts),)), starts[0]
