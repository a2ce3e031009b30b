"""What makes two runs the same run. Checkpoints and models store these entries."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.engines.interface import Engine, TrainConfig
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.sizing import table_sizes
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import ModelFiles, release_pages
from trainer.planning.initial_model import InitialModel
from trainer.planning.run_schedule import RunSchedule
from trainer.settings import TrainSettings

# With any of these changed, the steps already taken would have come out differently.
_DECIDING = ("optimizer", "update_type", "seed", "keep", "max_eval_batches", "eval_batch_size")
_SCHEDULE = ("lr", "warmup_steps", "decay_start", "decay_power", "end_lr")
_ROUNDING = (
    "kernels",
    "precision",
    "loss_scale",
    "compression",
    "compression_rank",
    "compile",
    "accumulate_batches",
)
_VALUES_PER_PIECE = 1 << 22
_DIGESTS = {
    "train_data": "the training data",
    "valid_data": "the validation data",
    "model": "the model",
    "init_from": "the model of --init_from",
}
_PHRASES = {"engine": "the engine", "batch_size": "the batch size", "model_name": "the model's name"}


def run_identity(
    settings: TrainSettings, start: InitialModel, files: ModelFiles, training: TrainConfig, engine: Engine
) -> dict[str, Any]:
    """A checkpoint can be resumed by a run for which all this is equal."""
    return {
        "train_data": training.train.digest(),
        "valid_data": training.valid.digest(),
        "model": model_digest(start.graph, start.schema),
        "model_name": files.name,
        "engine": engine.state_layout(start.graph, start.schema, training),
        "batch_size": training.batch_size,
        "init_from": _initial_weights(start),
        "shuffle": settings.shuffle is not False,
        **{name: getattr(settings, name) for name in _DECIDING},
        **{name: getattr(training.schedule, name) for name in _SCHEDULE},
        "decay_steps": training.schedule.decay_steps if training.schedule.decay_start else None,
        **{name: getattr(training.optimizer, name) for name in ("beta1", "beta2", "epsilon", "momentum")},
        "negative_samples": training.negatives,
        "metric": training.metric,
    }


def model_digest(graph: Graph, schema: Schema) -> str:
    """Of the layers and columns, without the optimizer and the workspace."""
    sizes = table_sizes(graph, schema, Optimizer())
    layers = json.loads(graph_to_json(graph, [Optimizer()] * len(sizes), sizes))["layers"]
    for table in layers[1 : 1 + len(sizes)]:
        del table["optimizer"], table["sparse_embedding_hparam"]["workspace_size_per_gpu_in_mb"]
        del table["sparse_embedding_hparam"]["max_vocabulary_size_global"]
    return _digest([json.dumps([layers, schema.to_json()], sort_keys=True).encode()])


def run_ending(settings: TrainSettings, pace: RunSchedule, engine: Engine) -> dict[str, Any]:
    """These may change on resuming. A saved model is this run's result only if they are equal too."""
    return {
        "max_steps": pace.max_steps,
        "eval_interval": pace.eval_interval,
        "patience": pace.patience,
        "target": pace.goal.target,
        "eval_start": pace.eval_start,
        "profile": settings.profile and (settings.profile_steps or True),
        "eval_batches": settings.eval_batches,
        "snapshot_interval": settings.snapshot_interval,
        "workspace": settings.workspace_size_per_gpu,
        "in_place": settings.continues_in_place,
        "device": engine.device,
        **{name: getattr(settings, name) for name in _ROUNDING},
    }


def differences(stored: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    return [
        _DIGESTS.get(name) or f"{_PHRASES.get(name, f'--{name}')} ({value} then, {ours.get(name)} now)"
        for name, value in stored.items()
        if ours.get(name) != value
    ]


def _initial_weights(start: InitialModel) -> str | None:
    if start.weights is None:
        return None
    arrays = [start.weights.dense, *(rows.vectors for rows in start.weights.tables)]
    return _digest(piece for array in arrays for piece in _in_pieces(array.reshape(-1)))


def _in_pieces(values: np.ndarray) -> Iterator[bytes]:
    for start in range(0, len(values), _VALUES_PER_PIECE):
        yield values[start : start + _VALUES_PER_PIECE].tobytes()
        release_pages(values)


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
