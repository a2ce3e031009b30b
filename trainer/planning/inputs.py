"""Opens the trainer's datasets, and checks all that can be known about them before the first step."""

import math
from dataclasses import replace

import numpy as np

from ctrforge.data.batch import WEIGHTS
from ctrforge.data.dataset import Dataset
from ctrforge.data.joined import join_datasets
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema, Task
from ctrforge.data.weights import warn_if_downsampled, zero_weights_error
from ctrforge.engines.interface import TrainConfig
from ctrforge.errors import DataError, SettingsError, listing
from ctrforge.io.folder import StoredFolder
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.metrics.binary import one_class_error
from ctrforge.metrics.monitor import Monitor
from ctrforge.metrics.stream import no_labels_error
from ctrforge.store.model import WORKFLOW_FOLDER, WORKFLOW_FORMAT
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
    quantities = schema.labels if settings.regression else settings.regression_labels
    for name in quantities:
        if name not in schema.labels:
            raise SettingsError(
                f"--regression_labels: {name!r} is not among the labels, {listing(schema.labels)}.",
                "Correct it.",
            )
    if quantities and train.negative_rate != 1:
        raise SettingsError(
            f"{train.source} was made with --negative_rate, which a regression can't correct for.",
            "Preprocess without --negative_rate, or leave --regression out.",
        )
    schema = schema.with_labels(schema.labels, {*quantities, *schema.labels_of("regression")})
    flags_by_task: list[tuple[tuple[str, ...], Task, str]] = [
        (("negative_samples", "topk"), "ranking", "Preprocess with --preset ncf"),
        (
            ("regression", "regression_labels", "log_target"),
            "regression",
            "Use data whose labels are quantities",
        ),
    ]
    for names, task, remedy in flags_by_task:
        given = [name for name in names if getattr(settings, name)]
        if given and not schema.labels_of(task):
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
    warn_if_downsampled(valid)
    rows = 0
    # The labels and the groups of the rows that count in every evaluation.
    labels, groups = [], []
    reader = Reader(valid, replace(schema, weight=valid.weight))
    for batch in reader.once(batch_size, math.ceil(longest / batch_size)):
        counted = np.arange(min(len(batch), shortest - rows))
        if valid.weight:
            counted = counted[batch.extras[WEIGHTS][counted] > 0]
        labels.append(np.sign(batch.labels[counted]).astype(np.float16))  # which keeps NaN
        if config.valid_groups is not None:
            groups.append(config.valid_groups[rows + counted])
        rows += len(batch)
    source = str(valid.source)
    if shortest < valid.rows:
        source += " (the rows that --max_eval_batches and --eval_batches allow)"
    if valid.weight and not any(map(len, labels)):
        raise zero_weights_error(source, valid.weight)
    metric, _, monitored = config.metric.partition("/")
    for name, signs in zip(schema.labels, np.concatenate(labels).T, strict=True):
        is_known = ~np.isnan(signs)
        is_nonzero = signs[is_known] != 0
        count = is_nonzero.sum()
        if not len(is_nonzero):
            raise no_labels_error(source, name)
        if schema.task_of(name) == "regression":
            if not count and metric == "rmspe" and monitored in ("", name):
                raise DataError(
                    f"{source}, column {name!r}: every label is 0, so there is no RMSPE. Use rmse."
                )
            continue
        if count in (0, len(is_nonzero)):
            raise one_class_error(source, name, int(count > 0), None if valid.weight else len(is_nonzero))
        if groups:
            _check_a_group_has_both_classes(np.concatenate(groups)[is_known], is_nonzero, source)
        if schema.task == "ranking" and count == 1 and shortest < valid.rows:
            raise DataError(
                f"{source} has no user's whole list. "
                "Raise --max_eval_batches and --eval_batches, or set them to 0."
            )


def _check_a_group_has_both_classes(groups: np.ndarray, is_positive: np.ndarray, source: str) -> None:
    if not (np.intersect1d(groups[is_positive], groups[~is_positive]) >= 0).any():
        raise DataError(
            f"{source}: no value of --group_by has rows of both classes, so there is no AUC within a group.",
            "Give --group_by a column such as the user.",
        )


def find_workflow(train: Dataset) -> StoredFolder | None:
    """The workflow that made the dataset, which `ctrforge preprocess` leaves beside it."""
    if train.provenance.fingerprint is None:
        return None
    path = train.folder.root.resolve().parent / WORKFLOW_FOLDER
    folder = StoredFolder.open(path, WORKFLOW_FORMAT)
    if folder.manifest.get("fingerprint") == train.provenance.fingerprint:
        if folder.lacks_checksum:
            from preprocess.workflow.storage import read_workflow  # slow to import

            read_workflow(folder)  # refuses an edited workflow now, and not when the model first scores
        return folder
    log.warning("the training data's workflow is not at %s, so the model will not take raw rows.", path)
    return None
