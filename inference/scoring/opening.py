"""Opens the model that --model_dir names and the rows that --data names."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctrforge.data.dataset import Dataset
from ctrforge.data.file_list import is_dataset
from ctrforge.errors import DataError, SettingsError
from ctrforge.io.bigquery import is_table
from ctrforge.io.paths import local_path
from ctrforge.store.bare_model import BareModel
from ctrforge.store.model import Model, SavedModel
from inference.scoring.feeds import DatasetFeed, Feed, workflow_of
from inference.scoring.online import no_workflow_message
from inference.scoring.raw_feed import RawFeed
from inference.scoring.subgraph import SCORE, Subgraph
from inference.settings import ScoringSettings
from preprocess.execution.raw_dataset import read_options_for
from preprocess.ranking import candidate_sources, headerless_layout
from preprocess.readers.block import matches
from preprocess.readers.headers import column_names
from preprocess.readers.sources import Source, as_sources
from preprocess.workflow.definition import Workflow, parse_separator
from preprocess.workflow.fitted import FittedWorkflow


def open_feed(
    model_dir: str, settings: ScoringSettings, labelled: bool, outputs: Sequence[str] = (SCORE,)
) -> Feed:
    """Opens the model in `model_dir` with the dataset or raw files in `settings.data`.

    `labelled` says whether the rows must have labels, as they must for evaluation. Raw rows need only the
    columns that the model's `outputs` depend on.
    """
    root = local_path(model_dir)
    saved = SavedModel.find(root)
    path = _dataset_path(settings.data)
    if path is not None:
        if flags := settings.raw_only_flags:
            raise SettingsError(f"{flags[0]} applies to raw files, and {path} is a dataset. Leave it out.")
        data = Dataset.open(path)
        return DatasetFeed(saved or BareModel(root, data, settings.slot_size_array), data)
    fitted = workflow_of(saved) if saved else None
    if saved is None or fitted is None:
        raise DataError(f"{no_workflow_message(root, saved)} Give a dataset's folder or file list.")
    features = None if SCORE in outputs else Subgraph.of(saved.graph, saved.schema, outputs).columns
    sources = as_sources(list(settings.data), "data", settings.encoding)
    files = [source.content for source in sources if source.is_file]
    if labelled and saved.schema.task == "ranking" and not _has_labels(sources, fitted, settings):
        if flags := [flag for flag in settings.raw_only_flags if flag != "--encoding"]:
            raise SettingsError(f"{flags[0]} does not apply to lists of held-out items. Leave it out.")
        sources = candidate_sources(sources, fitted.workflow)
    elif (
        not labelled
        and saved.schema.task == "ranking"
        and not (settings.names or settings.separator)
        and not (features and _names_columns(sources, fitted.workflow.with_only(features)))
    ):
        names, separator = headerless_layout(sources, fitted.workflow)
        settings = replace(settings, names=names, separator=separator)
    feed = RawFeed(saved, fitted, sources, settings, labelled, features=features)
    feed.files = files
    return feed


def _names_columns(sources: Sequence[Source], workflow: Workflow) -> bool:
    """Whether the raw sources have a header with the columns of the workflow's features."""
    options = replace(read_options_for(workflow.for_scoring(labelled=False)), names=(), is_unlabelled=True)
    try:
        found = column_names(sources, options)
    except DataError:  # no header
        return False
    return all(matches(found, name) for name in workflow.input_columns)


def _has_labels(sources: Sequence[Source], fitted: FittedWorkflow, settings: ScoringSettings) -> bool:
    """Whether the raw sources are tables with the workflow's label column."""
    options = replace(read_options_for(fitted.workflow), separator=parse_separator(settings.separator))
    try:
        found = settings.names or column_names(sources, options)
    except DataError:  # not a table
        return False
    return bool(matches(found, fitted.workflow.labels[0]))


def check_slot_sizes(settings: ScoringSettings, models: Iterable[Model]) -> None:
    """Refuses a --slot_size_array that no model needs and that differs from the first model's sizes.

    Only HugeCTR's bare model files need the flag, because a saved model records its slot sizes.
    """
    models = list(models)
    first = models[0]
    sizes = list(settings.slot_size_array)
    is_needed = any(isinstance(model, BareModel) for model in models)
    if sizes and not is_needed and sizes != [slot.size for slot in first.schema.slots]:
        raise SettingsError(
            f"--slot_size_array differs from the sizes recorded in {first.root}. Leave it out."
        )


def _dataset_path(data: Sequence[Any]) -> Path | None:
    """The path of the dataset that --data names, or None if --data names raw data."""
    paths = [local_path(item) for item in data if isinstance(item, str | os.PathLike) and not is_table(item)]
    datasets = [path for path in paths if os.path.exists(path) and is_dataset(path)]
    if datasets and len(data) > 1:
        raise SettingsError(f"--data takes one dataset or several raw files, and {datasets[0]} is a dataset.")
    for path in paths:
        if not os.path.exists(path) and is_dataset(path):
            raise DataError(f"{path} does not exist. Give raw files, or a dataset's folder or file list.")
    return next(iter(datasets), None)
