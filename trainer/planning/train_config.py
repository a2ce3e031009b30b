"""How a model is trained: the settings, and where they are silent, what suits the data's task."""

import math
from dataclasses import dataclass

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.engines.interface import TrainConfig
from ctrforge.errors import SettingsError, listing
from ctrforge.metrics.monitor import Monitor
from ctrforge.metrics.tasks import metric_names
from ctrforge.optimizer import Schedule
from trainer.planning.initial_model import InitialModel
from trainer.planning.run_schedule import RunSchedule
from trainer.settings import TrainSettings


@dataclass(frozen=True)
class _Usual:
    batch: int = 2048
    lr: float = 0.001
    negatives: int = 0
    # With a usual length, the rate falls linearly to 0 over the run.
    epochs: int = 0


# Fresh negatives make each step noisy, so ranking gains much from a rate that falls.
_FOR_RANKING = _Usual(batch=4096, lr=0.005, negatives=8, epochs=6)


def plan_training(
    settings: TrainSettings, gpus: int, train: Dataset, valid: Dataset, start: InitialModel
) -> tuple[TrainConfig, RunSchedule]:
    usual = _FOR_RANKING if start.schema.task == "ranking" else _Usual()
    for name in ("batch_size", "eval_batch_size"):
        if (size := getattr(settings, name) or 0) % gpus:
            raise SettingsError(f"--{name} {size} does not divide among {gpus} GPUs. Make it a multiple.")
    batch = settings.batch_size or gpus * (settings.per_gpu_batch_size or usual.batch)
    step_rows, negatives = batch * settings.accumulate_batches, settings.negative_samples or usual.negatives
    goal = Monitor.named(settings.metric or metric_names(start.schema)[0], "--metric", settings.target)
    check_metric(goal, start.schema)
    valid_rows = valid.rows
    if settings.max_eval_batches:
        valid_rows = min(valid_rows, settings.max_eval_batches * (settings.eval_batch_size or batch))
    pace = RunSchedule.of(settings, goal, step_rows, train.rows * (1 + negatives), valid_rows, usual.epochs)
    training = TrainConfig(
        train=train,
        valid=valid,
        batch_size=step_rows,
        accumulation=settings.accumulate_batches,
        eval_batch_size=settings.eval_batch_size,
        negatives=negatives,
        optimizer=settings.chosen_optimizer(),
        schedule=_schedule(settings, usual, gpus, pace.max_steps),
        seed=settings.seed,
        shuffle=settings.shuffle,
        max_eval_batches=settings.max_eval_batches or None,
        workspace_mb=settings.workspace_size_per_gpu,
        workers=settings.num_workers,
        precision=settings.precision,
        loss_scale=settings.loss_scale,
        compression=settings.compression,
        compression_rank=settings.compression_rank or TrainConfig.compression_rank,
        compiles=settings.compile,
        profiles=settings.profile,
        metric=goal.metric,
        initial=start.weights,
    )
    return training, pace


def check_metric(goal: Monitor, schema: Schema) -> None:
    names = metric_names(schema)
    kind, _, label = goal.metric.partition("/")
    if kind not in names:
        raise SettingsError(f"this data has no --metric {goal.metric}. Choose from {listing(names)}.")
    if label and (label not in schema.labels or len(schema.labels) == 1):
        raise SettingsError(
            f"--metric {goal.metric} needs several labels, and one of them: {listing(schema.labels)}."
        )


def _schedule(settings: TrainSettings, usual: _Usual, gpus: int, max_steps: int | None) -> Schedule:
    scale = {"none": 1, "linear": gpus, "sqrt": math.sqrt(gpus)}[settings.scale_lr]
    rate, warmup = (usual.lr if settings.lr is None else settings.lr) * scale, settings.warmup_steps
    if usual.epochs and max_steps and settings.decay_start is None:
        start = max(warmup, 1)
        return Schedule(rate, warmup, start, max(max_steps + 1 - start, 1), decay_power=1.0)
    decay = (
        settings.decay_start or 0,
        settings.decay_steps or 1,
        settings.decay_power,
        settings.end_lr * scale,
    )
    return Schedule(rate, warmup, *decay)
