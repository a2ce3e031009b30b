"""Finds what --model_dir and --data name."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctrforge.data.dataset import Dataset
from ctrforge.data.file_list import is_dataset
from ctrforge.errors import DataError, SettingsError
from ctrforge.io.paths import local_path
from ctrforge.store.bare_model import BareModel
from ctrforge.store.model import MODEL_FORMAT, Model, SavedModel
from inference.scoring.feeds import DatasetFeed, Feed, workflow_of
from inference.scoring.raw_feed import RawFeed
from inference.settings import ScoringSettings
from preprocess.execution.raw_dataset import read_options_for
from preprocess.ranking import candidate_sources, headerless_layout
from preprocess.readers.block import matches
from preprocess.readers.sources import Source, as_sources, column_names
from preprocess.workflow.definition import one_character
from preprocess.workflow.fitted import FittedWorkflow


def without_workflow(root: Path, model: Model | None) -> str:
    return f"{root} has no {'workflow' if model else MODEL_FORMAT.manifest_name} for raw rows."


def open_feed(model_dir: str, settings: ScoringSettings, labelled: bool) -> Feed:
    root = local_path(model_dir)
    saved = SavedModel.find(root)
    if (path := _dataset_path(settings.data)) is not None:
        if flags := settings.raw_only_flags:
            raise SettingsError(f"{flags[0]} applies to raw files, and {path} is a dataset. Leave it out.")
        data = Dataset.open(path)
        return DatasetFeed(saved or BareModel(root, data, settings.slot_size_array), data)
    if saved is None or (fitted := workflow_of(saved)) is None:
        raise DataError(f"{without_workflow(root, saved)} Give a dataset's folder or file list.")
    sources = as_sources(list(settings.data), "data")
    files = [source.content for source in sources if isinstance(source.content, Path)]
    if labelled and saved.schema.task == "ranking" and not _has_labels(sources, fitted, settings):
        if flags := settings.raw_only_flags:
            raise SettingsError(f"{flags[0]} does not apply to lists of held-out items. Leave it out.")
        sources = candidate_sources(list(settings.data), fitted.workflow)
    elif not labelled and saved.schema.task == "ranking" and not (settings.names or settings.separator):
        names, separator = headerless_layout(sources, fitted.workflow)
        settings = replace(settings, names=names, separator=separator)
    feed = RawFeed(saved, fitted, sources, settings, labelled)
    feed.files = files
    return feed


def _has_labels(sources: Sequence[Source], fitted: FittedWorkflow, settings: ScoringSettings) -> bool:
    reading = replace(read_options_for(fitted.workflow), separator=one_character(settings.separator))
    try:
        found = settings.names or column_names(sources, reading)
    except DataError:  # not a table
        return False
    return bool(matches(found, fitted.workflow.labels[0]))


def check_slot_sizes(settings: ScoringSettings, models: Iterable[Model]) -> None:
    """They are for a bare model. Without one, they may only repeat what is recorded."""
    first, *_ = models = list(models)
    sizes = list(settings.slot_size_array)
    is_needed = any(isinstance(model, BareModel) for model in models)
    if sizes and not is_needed and sizes != [slot.size for slot in first.schema.slots]:
        raise SettingsError(
            f"--slot_size_array differs from the sizes recorded in {first.root}. Leave it out."
        )


def _dataset_path(data: Sequence[Any]) -> Path | None:
    paths = [local_path(item) for item in data if isinstance(item, str | os.PathLike)]
    datasets = [path for path in paths if os.path.exists(path) and is_dataset(path)]
    if datasets and len(data) > 1:
        raise SettingsError(f"--data takes one dataset or several raw files, and {datasets[0]} is a dataset.")
    for path in paths:
        if not os.path.exists(path) and is_dataset(path):
            raise DataError(f"{path} does not exist. Give raw files, or a dataset's folder or file list.")
    return next(iter(datasets), None)
