"""The `train` function: checks all that can be checked, then rehearses or runs."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ctrforge.engines import choose_engine
from ctrforge.engines.interface import Engine, ScriptOptions
from ctrforge.errors import SettingsError, as_typed
from ctrforge.graph.summary import summarize
from ctrforge.io import mirror
from ctrforge.log import log
from ctrforge.metrics.stream import Metrics
from ctrforge.settings import takes
from ctrforge.store.model import describe_model
from ctrforge.store.weights import ModelFiles
from trainer.callbacks.checkpoints import RunState
from trainer.callbacks.early_stopping import MIN_GAIN
from trainer.planning.identity import run_ending, run_identity
from trainer.planning.initial_model import InitialModel, initial_model
from trainer.planning.inputs import check_folders, check_validation, open_datasets, training_schema
from trainer.planning.model_source import ModelSource, model_arguments
from trainer.planning.train_config import plan_training
from trainer.run import Run
from trainer.settings import TrainSettings, is_model_name
from trainer.trackers import check_trackers


@takes(TrainSettings, "model_arguments")
def train(**values: Any) -> Metrics:
    """Takes the settings of `ctrforge train` and the model's own arguments. `model` may be a function.

    Returns what it writes to `metrics.json`, and `model_dir`. Under a launcher, only the first process does.
    """
    started = time.perf_counter()
    settings = _settings(values)
    source = ModelSource.find(settings.model)
    given = model_arguments(values, source)
    check_trackers(settings)
    with choose_engine(settings, "dry_run" if settings.dry_run else "train") as engine:
        if engine.is_leader:
            return _lead(settings, source, given, engine, started)
        engine.follow()
        return {}


def _lead(
    settings: TrainSettings, source: ModelSource, given: Mapping[str, Any], engine: Engine, started: float
) -> Metrics:
    train_data, valid_data = open_datasets(settings)
    start = initial_model(
        settings, source, given, train_data, training_schema(settings, train_data, valid_data)
    )
    graph, schema = start.graph, start.schema
    training, pace = plan_training(settings, engine.gpu_count, train_data, valid_data, start)
    train_data.check_fits(schema)
    check_validation(training, schema, settings.eval_batches)

    model_dir = settings.model_folder
    check_folders(settings)
    files = ModelFiles(settings.model_name or (start.name if is_model_name(start.name) else "model"))
    sizes = training.table_sizes(graph, schema, engine.gpu_count)
    plan = f"{files.name} on {train_data.rows:,} rows ({engine.name} engine, {engine.device})\n{pace}"
    log.info(summarize(graph, sizes, training.optimizer, training.pass_rows))
    if settings.dry_run:
        log.info(f"would train {plan}")
        if any(map(mirror.object_name, (train_data.source, model_dir))):
            log.warning("the bucket is not mounted, so a script's paths lead to copies that won't last.")
        ending = pace.max_steps, pace.eval_interval, pace.patience, MIN_GAIN, settings.keep == "best"
        script = engine.dry_run(
            graph,
            schema,
            training,
            ScriptOptions(*ending, model_dir.absolute(), files, pace.goal, pace.eval_start),
        )
        return {"engine": engine.name, "script": script}

    log.info(f"training {plan}")
    description = describe_model(files.name, schema, train_data.provenance, _record(settings, start))
    if unseen := valid_data.folder.manifest.get("unseen"):
        description["unseen"] = unseen
    identity = run_identity(settings, start, files, training, engine)
    state = RunState(identity, run_ending(settings, pace, engine), started)
    metrics = Run(settings, engine, start, files, training, pace, description, state).complete()
    return {**metrics, "model_dir": as_typed(model_dir)}


def _settings(values: Mapping[str, Any]) -> TrainSettings:
    for name in ("train_data", "valid_data"):
        if hasattr(values.get(name), "columns"):
            raise SettingsError(
                f"{name} is a table of raw rows. Pass it to preprocess() first, "
                "and use the folders it returns."
            )
    own = {field.name for field in fields(TrainSettings)}
    return TrainSettings.from_values({name: value for name, value in values.items() if name in own})


def _record(settings: TrainSettings, start: InitialModel) -> dict[str, Any]:
    """The settings as JSON, for the manifest."""
    record = {field.name: getattr(settings, field.name) for field in fields(settings)}
    record["model"] = settings.model if isinstance(settings.model, str) else start.name
    record["model_args"] = {name: _as_json(value) for name, value in start.arguments.items()}
    if settings.mlflow_uri:  # it may hold a password
        record["mlflow_uri"] = re.sub(r"(?<=//).*@", "", settings.mlflow_uri).partition("?")[0]
    return record


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)
