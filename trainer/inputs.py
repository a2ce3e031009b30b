"""Opens the trainer's datasets, and checks all that can be known about them before the first step."""

from dataclasses import replace

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.errors import SettingsError
from ctrforge.log import log
from ctrforge.metrics.binary import one_class_error
from ctrforge.store.folder import StoredFolder
from ctrforge.store.model import WORKFLOW_FOLDER
from ctrforge.store.paths import local_path
from preprocess.storage import WORKFLOW_FORMAT
from trainer.settings import TrainSettings


def open_datasets(settings: TrainSettings) -> tuple[Dataset, Dataset]:
    schema_file = local_path(settings.schema) if settings.schema is not None else None
    train, valid = (
        Dataset.open(local_path(p), schema_file) for p in (settings.train_data, settings.valid_data)
    )
    train.provenance.check_same(valid.provenance, str(train.source), str(valid.source))
    return train, valid


def training_schema(settings: TrainSettings, train: Dataset, valid: Dataset) -> Schema:
    for flag, given, columns in [
        ("--num_dense_features", settings.num_dense_features, train.dense),
        ("--num_sparse_features", settings.num_sparse_features, train.categorical),
    ]:
        if given is not None and given != len(columns):
            raise SettingsError(
                f"{flag} is {given}, but {train.source} has {len(columns)}. Leave the flag out."
            )

    schema, limit, slots = train.schema(settings.slot_size_array), settings.nnz_per_slot, []
    for slot in schema.slots:
        lengths = {str(train.source): slot.max_keys, str(valid.source): valid.max_keys(slot.name)}
        for source, longest in lengths.items():
            if limit is not None and longest > limit:
                raise SettingsError(
                    f"{source}, column {slot.name!r}: a list has {longest} keys, but --nnz_per_slot allows "
                    f"{limit}. Raise it, or leave it out."
                )
        slots.append(replace(slot, max_keys=max(lengths.values())))
    return replace(schema, sparse=(tuple(slots),), key_limit=limit)


def check_both_classes(valid: Dataset, schema: Schema, batch_size: int, max_batches: int | None) -> None:
    """Reads no further than it takes to see both."""
    rows, clicks = 0, np.zeros(len(schema.labels))
    for batch in Reader(valid, Schema(schema.labels, (), ())).once(batch_size, max_batches):
        rows, clicks = rows + len(batch), clicks + batch.labels.sum(axis=0)
        if ((clicks > 0) & (clicks < rows)).all():
            return
    column = int(((clicks == 0) | (clicks == rows)).argmax())
    source = str(valid.source) + (" as far as the eval-batch flags reach" if rows < valid.rows else "")
    raise one_class_error(source, schema.labels[column], int(clicks[column] > 0), rows)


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
