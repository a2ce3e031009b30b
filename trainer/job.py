"""One training run: check, train, save, then evaluate what was saved."""

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from ctrforge.data.dataset import Dataset
from ctrforge.engines import choose_engine
from ctrforge.engines.interface import Learner, Training
from ctrforge.environment import default_model_dir, usable_cores
from ctrforge.errors import SettingsError, suggestion
from ctrforge.graph.summary import summarize
from ctrforge.log import log
from ctrforge.loop import Callback, Loop, Progress
from ctrforge.metrics.binary import Metrics
from ctrforge.optimizer import Optimizer, Schedule
from ctrforge.store.folder import replacing
from ctrforge.store.model import (
    METRICS_FILE,
    MODEL_FORMAT,
    WORKFLOW_FOLDER,
    ModelFiles,
    SavedModel,
    describe_model,
)
from ctrforge.store.paths import local_path, write_json
from trainer.inputs import check_both_classes, find_workflow, open_datasets, training_schema
from trainer.model_source import ModelSource
from trainer.pace import Pace
from trainer.reporting import ProgressLines, progress_bar
from trainer.selection import BestModel, EarlyStopping
from trainer.settings import TrainSettings, is_model_name

# Decoding is some thirty times faster than training on the same core.
_CORES_PER_DECODER = 8


def train(**values: Any) -> Metrics:
    """Takes the settings of `ctrforge train` and the model's own arguments. `model` may be a function.

    Returns what it writes to `metrics.json`, and `model_dir`.
    """
    started = time.perf_counter()
    settings, source, arguments = _resolve(values)
    engine = choose_engine(settings)
    train_data, valid_data = open_datasets(settings)
    declared = source.declare(training_schema(settings, train_data, valid_data), arguments)
    graph, schema = declared.graph, declared.schema
    training = _training(settings, train_data, valid_data)
    pace = Pace.of(settings, train_data.rows, valid_data.rows)
    for data in (train_data, valid_data):
        data.check_fits(schema)
    caps = [cap for cap in (settings.max_eval_batches, settings.eval_batches) if cap]
    check_both_classes(valid_data, schema, training.batch_size, min(caps, default=None))

    model_dir = local_path(default_model_dir() if settings.model_dir is None else settings.model_dir)
    files = ModelFiles(settings.model_name or (source.name if is_model_name(source.name) else "model"))
    with replacing(model_dir, MODEL_FORMAT) as staging:
        if workflow := find_workflow(train_data):
            workflow.copy_to(staging.path / WORKFLOW_FOLDER)
        log.info(
            summarize(graph, training.table_sizes(graph, schema), training.optimizer, training.batch_size)
        )
        log.info(f"training {files.name} on {train_data.rows:,} rows ({engine.name} engine, {engine.device})")
        log.info(pace)
        with contextlib.closing(engine.start(graph, schema, training)) as learner:
            progress, saved_step = _fit(learner, settings, pace, staging.path, files)

        description = describe_model(
            files.name, schema, train_data.provenance, _record(settings, source, arguments)
        )
        saved = engine.load(SavedModel(staging.preview(description)))
        metrics = {
            **saved.measure(valid_data, training.batch_size, settings.eval_batches or None),
            "saved_step": saved_step,
            "steps": progress.step,
            "epochs": progress.step / pace.steps_per_epoch,
            "seconds": time.perf_counter() - started,
        }
        write_json(staging.path / METRICS_FILE, metrics)
        staging.commit(description)
    log.info(f"{progress.stop_reason}; saved the model of step {saved_step} in {model_dir}")
    return {**metrics, "model_dir": str(model_dir)}


def _resolve(values: Mapping[str, Any]) -> tuple[TrainSettings, ModelSource, dict[str, Any]]:
    """Tells the trainer's settings from the model's arguments."""
    own = {field.name for field in fields(TrainSettings)}
    for name in ("train_data", "valid_data"):
        if hasattr(values.get(name), "columns"):
            raise SettingsError(
                f"{name} is a table of raw rows. Pass it to preprocess() first, "
                "and use the folders it returns."
            )
    settings = TrainSettings.from_values({name: value for name, value in values.items() if name in own})
    source = ModelSource.find(settings.model)
    taken = {option.name for option in source.options}
    given = {name: value for name, value in values.items() if name not in own}
    for name in given.keys() - taken:
        raise SettingsError(f"there is no setting {name!r}.{suggestion(name, own | taken)}")
    if settings.dropout_rate is not None:
        if "dropout" in given:
            raise SettingsError("--dropout_rate is another name for --dropout. Give one of them.")
        given["dropout_rate" if "dropout_rate" in taken else "dropout"] = settings.dropout_rate
    return settings, source, source.arguments({**(settings.model_args or {}), **given})


def _training(settings: TrainSettings, train_data: Dataset, valid_data: Dataset) -> Training:
    return Training(
        train=train_data,
        valid=valid_data,
        batch_size=settings.per_gpu_batch_size,
        optimizer=Optimizer(settings.optimizer, settings.update_type),
        schedule=Schedule(settings.lr),
        seed=settings.seed,
        shuffle=settings.shuffle,
        max_eval_batches=settings.max_eval_batches or None,
        workspace_mb=settings.workspace_size_per_gpu,
        workers=min(settings.num_workers, 1 + usable_cores() // _CORES_PER_DECODER),
    )


def _fit(
    learner: Learner, settings: TrainSettings, pace: Pace, folder: Path, files: ModelFiles
) -> tuple[Progress, int]:
    """Leaves the chosen model in `folder`, and returns its step."""
    save = partial(learner.save, folder, files)
    best = BestModel(save if settings.keep == "best" else None)
    callbacks: list[Callback] = [
        ProgressLines(pace, settings.per_gpu_batch_size, settings.display_interval),
        best,
    ]
    if pace.patience:
        callbacks.append(EarlyStopping(pace.patience))
    with progress_bar(pace) as bar:
        progress = Loop(learner, pace.max_steps, pace.eval_interval, [*callbacks, bar]).run()
    if settings.keep == "best":
        return progress, best.step
    save()
    return progress, progress.step


def _record(settings: TrainSettings, source: ModelSource, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as JSON, for the manifest."""
    record = {field.name: getattr(settings, field.name) for field in fields(settings)}
    record["model"] = settings.model if isinstance(settings.model, str) else source.name
    record["model_args"] = {name: _as_json(value) for name, value in arguments.items()}
    return record


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)
