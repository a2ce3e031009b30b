"""Opens the trainer's datasets, and checks all that can be known about them before the first step."""

import math
import os
from dataclasses import replace

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.joined import join_datasets
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines.interface import TrainConfig
from ctrforge.errors import DataError, OutputError, SettingsError
from ctrforge.io.folder import StoredFolder, holds_other_files
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.metrics.binary import one_class_error
from ctrforge.metrics.monitor import Monitor
from ctrforge.store.checkpoint import CHECKPOINT_FORMAT
from ctrforge.store.model import MODEL_FORMAT, WORKFLOW_FOLDER, WORKFLOW_FORMAT
from trainer.settings import TrainSettings


def open_datasets(settings: TrainSettings) -> tuple[Dataset, Dataset]:
    """Opens the training and validation datasets, and checks that one workflow made both.

    Several training datasets are joined into one, which has the workflow of the newest.
    """
    schema_file = local_path(settings.schema) if settings.schema is not None else None
    train = join_datasets([Dataset.open(local_path(path), schema_file) for path in settings.train_data])
    valid = Dataset.open(local_path(settings.valid_data), schema_file)
    train.provenance.check_same(valid.provenance, str(train.source), str(valid.source))
    return train, valid


def training_schema(settings: TrainSettings, train: Dataset, valid: Dataset) -> Schema:
    """The schema to train on: the dataset's columns, with the slot sizes and task of the settings."""
    for flag, given, columns in [
        ("--num_dense_features", settings.num_dense_features, train.dense),
        ("--num_sparse_features", settings.num_sparse_features, train.categorical),
    ]:
        if given is not None and given != len(columns):
            raise SettingsError(
                f"{flag} is {given}, but {train.source} has {len(columns)}. Leave the flag out."
            )

    schema = train.schema(settings.slot_size_array)
    limit = settings.nnz_per_slot
    slots = []
    for slot in schema.slots:
        lengths = {str(train.source): slot.max_keys, str(valid.source): valid.max_keys(slot.name)}
        for source, longest in lengths.items():
            if limit is not None and longest > limit:
                raise SettingsError(
                    f"{source}, column {slot.name!r}: a list has {longest} keys, but --nnz_per_slot allows "
                    f"{limit}. Raise it, or leave it out."
                )
        slots.append(replace(slot, max_keys=max(lengths.values())))
    return _with_task(settings, replace(schema, sparse=(tuple(slots),), key_limit=limit), train)


def _with_task(settings: TrainSettings, schema: Schema, train: Dataset) -> Schema:
    """Sets the schema's task and top K from the settings, and refuses the flags of another task."""
    if settings.regression and schema.task != "ranking":
        schema = replace(schema, task="regression")
    for names, task, remedy in [
        (("negative_samples", "topk"), "ranking", "Preprocess with --preset ncf"),
        (("regression", "log_target"), "regression", "Use data whose labels are quantities"),
    ]:
        given = [name for name in names if getattr(settings, name)]
        if given and schema.task != task:
            raise SettingsError(
                f"--{given[0]} applies to {task}, and {train.source} is not for that. "
                f"{remedy}, or leave the flag out."
            )
    if schema.task != "ranking":
        return schema
    by_metric = Monitor.named(settings.metric, "--metric").topk if settings.metric else None
    return replace(schema, topk=settings.topk or by_metric or schema.topk)


def check_validation(config: TrainConfig, schema: Schema, eval_batches: int) -> None:
    """Checks that the validation rows can be read, and that the metrics are defined on their labels.

    Every row that will be evaluated is read now, so that none can spoil a finished run.
    """
    valid = config.valid
    batch_size = config.eval_rows
    # The evaluations during training and the final one each have a cap on their rows.
    caps = (config.max_eval_batches or 0) * batch_size, eval_batches * batch_size
    shortest, longest = sorted(min(cap or valid.rows, valid.rows) for cap in caps)
    rows = 0
    nonzero = np.zeros(len(schema.labels))
    for batch in Reader(valid, schema).once(batch_size, math.ceil(longest / batch_size)):
        nonzero += np.count_nonzero(batch.labels[: max(shortest - rows, 0)], axis=0)
        rows += len(batch)
    source = str(valid.source)
    if shortest < valid.rows:
        source += " (the rows that --max_eval_batches and --eval_batches allow)"
    for name, count in zip(schema.labels, nonzero, strict=True):
        if schema.task != "regression" and count in (0, shortest):
            raise one_class_error(source, name, int(count > 0), shortest)
        if not count and config.metric.startswith("rmspe"):
            raise DataError(f"{source}, column {name!r}: every label is 0, so there is no RMSPE. Use rmse.")
        if schema.task == "ranking" and count == 1 and shortest < valid.rows:
            raise DataError(
                f"{source} has no user's whole list. "
                "Raise --max_eval_batches and --eval_batches, or set them to 0."
            )


def check_folders(settings: TrainSettings) -> None:
    """Refuses a --model_dir or --checkpoint_dir in which the run would destroy something else."""
    folder = settings.model_folder
    checkpoints = settings.checkpoint_folder.resolve()
    if checkpoints == folder.resolve():
        raise SettingsError(
            "--checkpoint_dir is the same folder as --model_dir. Name another, or leave it out."
        )
    if os.path.exists(folder / CHECKPOINT_FORMAT.manifest_name):
        raise OutputError(
            f"{folder} is a checkpoint, which the model would replace. Use another --model_dir."
        )
    if (
        settings.restart
        and settings.init_from
        and checkpoints in local_path(settings.init_from).resolve().parents
    ):
        raise SettingsError("--restart would delete the snapshot of --init_from. Use another --model_dir.")
    if os.path.exists(folder / WORKFLOW_FOLDER) and holds_other_files(folder, MODEL_FORMAT):
        raise OutputError(
            f"{folder} holds a workflow that the model's would replace. Use another --model_dir."
        )


def find_workflow(train: Dataset) -> StoredFolder | None:
    """The workflow that made the dataset, which `ctrforge preprocess` leaves beside it."""
    if train.provenance.fingerprint is None:
        return None
    path = train.folder.root.resolve().parent / WORKFLOW_FOLDER
    folder = StoredFolder.open(path, WORKFLOW_FORMAT)
    if folder.manifest.get("fingerprint") == train.provenance.fingerprint:
        return folder
    log.warning("the training data's workflow is not at %s, so the model will not take raw rows.", path)
    return None
