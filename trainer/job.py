"""The `train` function, which checks and plans a run, and then trains or makes a dry run."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from ctrforge.engines.choice import choose_engine
from ctrforge.engines.interface import Engine, ScriptOptions
from ctrforge.errors import SettingsError, as_typed
from ctrforge.graph.summary import summarize
from ctrforge.io import mirror
from ctrforge.log import log
from ctrforge.loop import Callback
from ctrforge.metrics.stream import Metrics
from ctrforge.settings import takes
from ctrforge.store.model import describe_model
from ctrforge.store.weights import ModelFiles
from trainer.calibrating import check_can_calibrate
from trainer.callbacks.early_stopping import MIN_GAIN
from trainer.folders import check_folders
from trainer.planning.identity import resumable_settings, run_identity
from trainer.planning.initial_model import InitialModel, initial_model
from trainer.planning.inputs import check_validation, find_workflow, open_datasets, training_schema
from trainer.planning.loss_weights import describe_loss_weights
from trainer.planning.model_source import ModelSource, model_arguments
from trainer.planning.train_config import plan_training
from trainer.run import Run
from trainer.settings import TrainSettings, is_model_name
from trainer.state import RunState
from trainer.trackers import check_trackers


@takes(TrainSettings, "model_arguments")
def train(**values: Any) -> Metrics:
    """Trains a model on a preprocessed dataset, saves it, and returns its validation metrics.

    `model` may be a model function, and that function's arguments may be passed as further keywords. An
    interrupted run resumes from its last checkpoint when it is called again with the same arguments.

    The result is the content of `metrics.json`, and `model_dir`. Under a launcher such as torchrun, only the
    first process gets it, and the others get an empty dict.

    Raises a `CtrforgeError` for wrong settings or data: `DivergedError` if the loss blows up, and
    `AfterTrainingError` if the model was saved but a later step failed.
    """
    return train_with_callbacks(values, ())


def train_with_callbacks(values: Mapping[str, Any], callbacks: Sequence[Callback]) -> Metrics:
    """Does what `train` does, with further callbacks in the training loop."""
    started = time.perf_counter()
    source = ModelSource.find(values.get("model"))
    settings = _settings(values, source)
    given = model_arguments(values, source)
    check_trackers(settings)
    with choose_engine(settings, "dry_run" if settings.dry_run else "train") as engine:
        if engine.is_leader:
            return _train_as_leader(settings, source, given, engine, started, callbacks)
        engine.follow()
        return {}


def _train_as_leader(
    settings: TrainSettings,
    source: ModelSource,
    given: Mapping[str, Any],
    engine: Engine,
    started: float,
    callbacks: Sequence[Callback],
) -> Metrics:
    """Plans and carries out the run, in the process that directs any others.

    `given` holds the model arguments that the user set.
    """
    train_data, valid_data = open_datasets(settings)
    data_schema = training_schema(settings, train_data, valid_data)
    initial = initial_model(settings, source, given, train_data, data_schema)
    if initial.vectors:
        from trainer.planning.given_vectors import with_given_vectors  # slow to import

        initial = with_given_vectors(initial, train_data)
    graph = initial.graph
    schema = initial.schema
    config, run_schedule = plan_training(settings, engine.gpu_count, train_data, valid_data, initial)
    train_data.check_fits(schema)
    check_validation(config, schema, settings.eval_batches)
    if settings.calibrate:
        check_can_calibrate(schema, valid_data, engine)

    model_dir = settings.model_folder
    files = ModelFiles(settings.model_name or (initial.name if is_model_name(initial.name) else "model"))
    workflow = find_workflow(train_data)
    check_folders(settings, files, graph, workflow)
    sizes = config.table_sizes(graph, schema, engine.gpu_count)
    plan = f"{files.name} on {train_data.rows:,} rows ({engine.name} engine, {engine.device})\n{run_schedule}"
    log.info(summarize(graph, sizes, config.optimizer, config.pass_rows, engine.frozen_tables_have_state))
    if len(schema.labels) > 1:
        log.info(describe_loss_weights(graph, schema))
    if settings.dry_run:
        log.info(f"would train {plan}")
        if any(map(mirror.object_name, (train_data.source, model_dir))):
            log.warning("the bucket is not mounted, so a script's paths lead to copies that won't last.")
        options = ScriptOptions(
            max_steps=run_schedule.max_steps,
            eval_interval=run_schedule.eval_interval,
            patience=run_schedule.patience,
            min_gain=MIN_GAIN,
            keep_best=settings.keep == "best",
            folder=model_dir.absolute(),
            files=files,
            monitor=run_schedule.monitor,
            eval_start=run_schedule.eval_start,
            # HugeCTR can't load BatchNorm's statistics into a model in training.
            evaluate_first=initial.weights is not None and not graph.batch_norms,
        )
        script = engine.dry_run(graph, schema, config, options)
        if script and (settings.calibrate or train_data.negative_rate != 1):
            log.warning(
                "the script saves the model without the correction for --negative_rate and without "
                "--calibrate. Only `ctrforge train` adds those."
            )
        return {"engine": engine.name, "script": script}

    log.info(f"training {plan}")
    description = describe_model(
        files.name, graph, schema, train_data.provenance, _settings_record(settings, initial)
    )
    if unseen := valid_data.folder.manifest.get("unseen"):
        description["unseen"] = unseen
    if train_data.negative_rate != 1:
        description["negative_rate"] = train_data.negative_rate
    identity = run_identity(settings, initial, files, config, engine)
    state = RunState(identity, resumable_settings(settings, run_schedule, engine), started)
    metrics = Run(
        settings, engine, initial, workflow, files, config, run_schedule, description, state, callbacks
    ).complete()
    return {**metrics, "model_dir": as_typed(model_dir)}


def _settings(values: Mapping[str, Any], source: ModelSource) -> TrainSettings:
    """Builds the trainer's settings from `train`'s keywords, leaving out the model's arguments."""
    for name in ("train_data", "valid_data"):
        given = values.get(name)
        if any(hasattr(item, "columns") for item in (given if isinstance(given, list | tuple) else [given])):
            raise SettingsError(
                f"{name} is a table of raw rows. Pass it to preprocess() first, "
                "and use the folders it returns."
            )
    setting_names = {option.name for option in source.trainer_options}
    return TrainSettings.from_values({name: value for name, value in values.items() if name in setting_names})


def _settings_record(settings: TrainSettings, initial: InitialModel) -> dict[str, Any]:
    """The settings as JSON values, for the model's manifest."""
    record = {field.name: getattr(settings, field.name) for field in fields(settings)}
    paths = settings.train_data
    record["train_data"] = paths[0] if len(paths) == 1 else list(paths)
    record["model"] = settings.model if isinstance(settings.model, str) else initial.name
    record["model_args"] = {name: _as_json(value) for name, value in initial.arguments.items()}
    if settings.mlflow_uri:  # it may hold a password
        record["mlflow_uri"] = re.sub(r"(?<=//).*@", "", settings.mlflow_uri).partition("?")[0]
    return record


def _as_json(value: Any) -> Any:
    """A value as JSON would give it back, or its `repr` if JSON can't hold it."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)
