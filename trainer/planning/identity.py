"""Describes a run, so that a later start can tell whether a checkpoint or model belongs to it."""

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
from ctrforge.store.model import layers_digest
from ctrforge.store.weights import ModelFiles, release_pages
from trainer.planning.initial_model import InitialModel
from trainer.planning.run_schedule import RunSchedule
from trainer.settings import TrainSettings

# With any setting of these two lists changed, the steps already taken would have come out differently.
_IDENTITY_SETTINGS = ("optimizer", "update_type", "seed", "keep", "max_eval_batches", "eval_batch_size")
_SCHEDULE_SETTINGS = ("lr", "warmup_steps", "decay_start", "decay_power", "end_lr")
# An identity has these only if they are set, so that a run of an earlier release keeps its identity.
_OPTIONAL_SETTINGS = ("embedding_l2", "weight_decay", "ema_decay", "embedding_init", "embedding_lr")
# These settings change only the numerical details of a step, so a run may resume with other values.
_NUMERICAL_SETTINGS = (
    "kernels",
    "precision",
    "loss_scale",
    "compression",
    "compression_rank",
    "compile",
    "accumulate_batches",
)
_VALUES_PER_CHUNK = 1 << 22
# How messages name the entries of an identity. The values of a digest are not worth showing.
_DIGEST_NAMES = {
    "train_data": "the training data",
    "valid_data": "the validation data",
    "model": "the model",
    "init_from": "the model of --init_from",
    "vectors": "the given vectors",
}
_ENTRY_NAMES = {"engine": "the engine", "batch_size": "the batch size", "model_name": "the model's name"}


def run_identity(
    settings: TrainSettings, initial: InitialModel, files: ModelFiles, config: TrainConfig, engine: Engine
) -> dict[str, Any]:
    """The data, model and settings that must all be equal for a run to resume from a checkpoint."""
    return {
        "train_data": config.train.digest(),
        "valid_data": config.valid.digest(),
        "model": model_digest(initial.graph, initial.schema),
        "model_name": files.name,
        "engine": engine.state_layout(initial.graph, initial.schema, config),
        "batch_size": config.batch_size,
        "init_from": _initial_weights_digest(initial),
        **({"vectors": _given_rows_digest(initial)} if initial.given_rows else {}),
        "shuffle": settings.shuffle is not False,
        **{name: getattr(settings, name) for name in _IDENTITY_SETTINGS},
        **{name: getattr(config.schedule, name) for name in _SCHEDULE_SETTINGS},
        "decay_steps": config.schedule.decay_steps if config.schedule.decay_start else None,
        **{name: getattr(config.optimizer, name) for name in ("beta1", "beta2", "epsilon", "momentum")},
        "negative_samples": config.negatives,
        "metric": config.metric,
        **({"group_by": settings.group_by} if config.metric.startswith("group_auc") else {}),
        **_optional_settings(config),
    }


def _optional_settings(config: TrainConfig) -> dict[str, Any]:
    """The values of those `_OPTIONAL_SETTINGS` that are in effect."""
    of_optimizer = {name: value or None for name, value in vars(config.optimizer).items()}
    values = vars(config) | of_optimizer
    return {name: values[name] for name in _OPTIONAL_SETTINGS if values[name] is not None}


def model_digest(graph: Graph, schema: Schema) -> str:
    """A hash of a model's layers and input columns, which ignores the optimizer and the workspace."""
    sizes = table_sizes(graph, schema, Optimizer())
    return layers_digest(json.loads(graph_to_json(graph, [Optimizer()] * len(sizes), sizes)), schema)


def resumable_settings(settings: TrainSettings, run_schedule: RunSchedule, engine: Engine) -> dict[str, Any]:
    """The settings that may change when a run resumes, such as its length and its patience.

    A saved model counts as this run's result only if these are equal too.
    """
    return {
        "max_steps": run_schedule.max_steps,
        "eval_interval": run_schedule.eval_interval,
        "patience": run_schedule.patience,
        "target": run_schedule.monitor.target,
        "eval_start": run_schedule.eval_start,
        "profile": settings.profile and (settings.profile_steps or True),
        "eval_batches": settings.eval_batches,
        "snapshot_interval": settings.snapshot_interval,
        "workspace": settings.workspace_size_per_gpu,
        "in_place": settings.continues_in_place,
        "device": engine.device,
        **{name: getattr(settings, name) for name in _NUMERICAL_SETTINGS},
        # Left out unless they are set, so that a model of an earlier release still counts as its run's.
        **{name: value for name in ("calibrate", "group_by") if (value := getattr(settings, name))},
    }


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """A phrase for each entry in which a stored run identity differs from the current one."""
    return [
        _DIGEST_NAMES.get(name)
        or f"{_ENTRY_NAMES.get(name, f'--{name}')} ({value} then, {current.get(name)} now)"
        for name, value in (dict.fromkeys([*_OPTIONAL_SETTINGS, "vectors"]) | stored).items()
        if current.get(name) != value
    ]


def _initial_weights_digest(initial: InitialModel) -> str | None:
    """A hash of the weights of --init_from, or None for a run that starts from random weights."""
    if initial.weights is None:
        return None
    arrays = [initial.weights.dense, *(rows.vectors for rows in initial.weights.tables)]
    return _digest(chunk for array in arrays for chunk in _chunks(array.reshape(-1)))


def _given_rows_digest(initial: InitialModel) -> str:
    """A hash of the keys and vectors that tables are given. No two tables have a key in common."""
    arrays = [array for rows in initial.given_rows.values() for array in (rows.keys, rows.vectors)]
    return _digest(chunk for array in arrays for chunk in _chunks(array.reshape(-1)))


def _chunks(values: np.ndarray) -> Iterator[bytes]:
    """Yields an array's bytes in chunks, so that a memory-mapped table is never wholly in memory."""
    for offset in range(0, len(values), _VALUES_PER_CHUNK):
        yield values[offset : offset + _VALUES_PER_CHUNK].tobytes()
        release_pages(values)


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
