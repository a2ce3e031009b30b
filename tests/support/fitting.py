"""Trains through the engine interface, on datasets of several files."""

import contextlib
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

from ctrforge.data.dataset import Part
from ctrforge.store.weights import ModelFiles, Weights
from tests.support.helpers import make_dataset, random_table

FILES = ModelFiles("m")
# Arguments of `Optimizer` that are strong enough to show within a few steps.
REGULARIZED = {"embedding_l2": 0.1, "weight_decay": 0.5, "ema_decay": 0.4}


def in_files(folder, schema, *sizes):
    """Returns a dataset of random rows, with one file of each size."""
    table, parts = random_table(schema, sum(sizes)), []
    whole = make_dataset(folder / "data", table, schema)
    for number, (start, size) in enumerate(zip(np.cumsum([0, *sizes]), sizes, strict=False)):
        pq.write_table(table.slice(start, size), folder / f"{number}.parquet")
        parts.append(Part.open(folder / f"{number}.parquet"))
    return replace(whole, parts=tuple(parts))


def fit(engine, declared, training, folder, steps=12):
    """Trains, validates and saves a checkpoint. Returns the losses, metrics, weights and statistics."""
    folder.mkdir()
    with contextlib.closing(engine.start(declared.graph, declared.schema, training)) as learner:
        losses = learner.train(steps)
        metrics = learner.validate()
        learner.save_checkpoint(folder, FILES)
        return losses, metrics, Weights.read(folder.joinpath, FILES, declared.graph), learner.statistics()
