"""One training run: check, train, save, then evaluate what was saved."""

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

from ctrforge.data.dataset import Dataset
from ctrforge.engines import choose_engine
from ctrforge.engines.interface import Course, Learner, Training
from ctrforge.errors import SettingsError
from ctrforge.graph.summary import summarize
from ctrforge.log import log
from ctrforge.loop import Callback, Loop, Progress
from ctrforge.metrics.binary import Metrics
from ctrforge.optimizer import Optimizer
from ctrforge.settings import takes
from ctrforge.store.model import METRICS_FILE, MODEL_FORMAT, WORKFLOW_FOLDER, SavedModel, describe_model
from ctrforge.store.paths import write_json
from ctrforge.store.staging import replacing
from ctrforge.store.weights import ModelFiles
from trainer.inputs import check_model_dir, check_validation, find_workflow, open_datasets, training_schema
from trainer.model_source import ModelSource, model_arguments
from trainer.pace import Pace
from trainer.reporting import ProgressLines, progress_bar
from trainer.selection import MIN_GAIN, EarlyStopping, KeptModel
from trainer.settings import TrainSettings, is_model_name
from trainer.start import Start, starting_point


@takes(TrainSettings, "model_arguments")
def train(**values: Any) -> Metrics:
    """Takes the settings of `ctrforge train` and the model's own arguments. `model` may be a function.

    Returns what it writes to `metrics.json`, and `model_dir`.
    """
    started = time.perf_counter()
    settings = _settings(values)
    source = ModelSource.find(settings.model)
    given = model_arguments(values, source)
    engine = choose_engine(settings, "rehearse" if settings.dry_run else "train")
    train_data, valid_data = open_datasets(settings)
    start = starting_point(
        settings, source, given, train_data, training_schema(settings, train_data, valid_data)
    )
    graph, schema = start.graph, start.schema
    training = _training(settings, engine.gpu_count, train_data, valid_data, start)
    pace = Pace.of(settings, training.batch_size, train_data.rows, valid_data.rows)
    train_data.check_fits(schema)
    check_validation(valid_data, schema, training.batch_size, settings)

    model_dir = settings.model_folder
    check_model_dir(model_dir)
    files = ModelFiles(settings.model_name or (start.name if is_model_name(start.name) else "model"))
    sizes = training.table_sizes(graph, schema, engine.gpu_count)
    plan = f"{files.name} on {train_data.rows:,} rows ({engine.name} engine, {engine.device})\n{pace}"
    log.info(summarize(graph, sizes, training.optimizer, training.batch_size))
    if settings.dry_run:
        log.info(f"would train {plan}")
        ending = pace.max_steps, pace.eval_interval, pace.patience, MIN_GAIN, settings.keep == "best"
        script = engine.rehearse(graph, schema, training, Course(*ending, model_dir.absolute(), files))
        return {"engine": engine.name, "script": script}

    with replacing(model_dir, MODEL_FORMAT) as staging:
        if workflow := find_workflow(train_data):
            workflow.copy_to(staging.path / WORKFLOW_FOLDER)
        log.info(f"training {plan}")
        with contextlib.closing(engine.start(graph, schema, training)) as learner:
            progress, kept = _fit(
                learner, settings, pace, training.batch_size, partial(learner.save, staging.path, files)
            )

        description = describe_model(files.name, schema, train_data.provenance, _record(settings, start))
        measured = kept.metrics
        if engine.can_score:
            saved = engine.load(SavedModel(staging.preview(description)))
            measured = saved.measure(valid_data, settings.per_gpu_batch_size, settings.eval_batches or None)
        else:
            log.info("this release of HugeCTR can't score saved files, so the metrics are those of training")
        metrics = {
            **measured,
            "saved_step": kept.step,
            "steps": progress.step,
            "epochs": progress.step / pace.steps_per_epoch,
            "seconds": time.perf_counter() - started,
        }
        write_json(staging.path / METRICS_FILE, metrics)
        staging.commit(description)
    log.info(f"{progress.stop_reason}; saved the model of step {kept.step} in {model_dir}")
    return {**metrics, "model_dir": str(model_dir)}


def _settings(values: Mapping[str, Any]) -> TrainSettings:
    for name in ("train_data", "valid_data"):
        if hasattr(values.get(name), "columns"):
            raise SettingsError(
                f"{name} is a table of raw rows. Pass it to preprocess() first, "
                "and use the folders it returns."
            )
    own = {field.name for field in fields(TrainSettings)}
    return TrainSettings.from_values({name: value for name, value in values.items() if name in own})


def _training(
    settings: TrainSettings, gpus: int, train_data: Dataset, valid_data: Dataset, start: Start
) -> Training:
    return Training(
        train=train_data,
        valid=valid_data,
        batch_size=gpus * settings.per_gpu_batch_size,
        optimizer=Optimizer(settings.optimizer, settings.update_type),
        schedule=settings.schedule,
        seed=settings.seed,
        shuffle=settings.shuffle,
        max_eval_batches=settings.max_eval_batches or None,
        workspace_mb=settings.workspace_size_per_gpu,
        workers=settings.num_workers,
        initial=start.weights,
    )


def _fit(
    learner: Learner, settings: TrainSettings, pace: Pace, batch_size: int, save: Callable[[], None]
) -> tuple[Progress, KeptModel]:
    kept = KeptModel(settings.keep, save)
    stopping = [EarlyStopping(pace.patience)] if pace.patience else []
    with progress_bar(pace) as bar:
        # `kept` follows `stopping`, so that it knows which evaluation is the last.
        callbacks: list[Callback] = [
            ProgressLines(pace, batch_size, settings.display_interval),
            *stopping,
            kept,
            bar,
        ]
        return Loop(learner, pace.max_steps, pace.eval_interval, callbacks).run(), kept


def _record(settings: TrainSettings, start: Start) -> dict[str, Any]:
    """The settings as JSON, for the manifest."""
    record = {field.name: getattr(settings, field.name) for field in fields(settings)}
    record["model"] = settings.model if isinstance(settings.model, str) else start.name
    record["model_args"] = {name: _as_json(value) for name, value in start.arguments.items()}
    return record


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return repr(value)
