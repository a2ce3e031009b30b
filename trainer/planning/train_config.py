"""Turns the settings into the engine's `TrainConfig`, with the defaults of the data's task."""

import math
from dataclasses import dataclass

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.data.weights import mean_weight
from ctrforge.engines.interface import TrainConfig
from ctrforge.errors import SettingsError, listing
from ctrforge.graph.graph import Graph
from ctrforge.metrics.monitor import Monitor
from ctrforge.metrics.tasks import metric_names
from ctrforge.optimizer import Schedule
from trainer.planning.groups import validation_groups
from trainer.planning.initial_model import InitialModel
from trainer.planning.run_schedule import RunSchedule
from trainer.settings import TrainSettings


@dataclass(frozen=True)
class _TaskDefaults:
    """The default hyperparameters of a task."""

    batch: int = 2048
    lr: float = 0.001
    negatives: int = 0
    # If a task has a default number of epochs, the learning rate falls linearly to 0 over the run.
    epochs: int = 0
    # The fewest steps without a better model after which early stopping ends a run.
    patience_steps: int = 0


# Fresh negatives make each step noisy, so ranking gains much from a decaying learning rate.
_RANKING_DEFAULTS = _TaskDefaults(batch=4096, lr=0.005, negatives=8, epochs=6)
# Attention has nothing to learn from until the items' vectors mean something, so such a model starts slowly.
_SEQUENCE_DEFAULTS = _TaskDefaults(batch=1024, lr=0.005, patience_steps=1000)


def _defaults_for(schema: Schema) -> _TaskDefaults:
    if schema.task == "ranking":
        return _RANKING_DEFAULTS
    reads_sequence = any(slot.position is not None for slot in schema.slots)
    return _SEQUENCE_DEFAULTS if reads_sequence else _TaskDefaults()


def plan_training(
    settings: TrainSettings, gpus: int, train: Dataset, valid: Dataset, initial: InitialModel
) -> tuple[TrainConfig, RunSchedule]:
    """Derives the engine's configuration and the run's schedule from the settings and the data."""
    defaults = _defaults_for(initial.schema)
    for name in ("batch_size", "eval_batch_size"):
        size = getattr(settings, name) or 0
        if size % gpus:
            raise SettingsError(f"--{name} {size} does not divide among {gpus} GPUs. Make it a multiple.")
    batch = settings.batch_size or gpus * (settings.per_gpu_batch_size or defaults.batch)
    step_rows = batch * settings.accumulate_batches
    negatives = settings.negative_samples or defaults.negatives
    monitor = Monitor.named(settings.metric or metric_names(initial.schema)[0], "--metric", settings.target)
    check_metric(monitor, initial.schema)
    valid_rows = valid.rows
    if settings.max_eval_batches:
        valid_rows = min(valid_rows, settings.max_eval_batches * (settings.eval_batch_size or batch))
    epoch_rows = train.rows * (1 + negatives)
    run_schedule = RunSchedule.of(
        settings, monitor, step_rows, epoch_rows, valid_rows, defaults.epochs, defaults.patience_steps
    )
    config = TrainConfig(
        train=train,
        valid=valid,
        batch_size=step_rows,
        accumulation=settings.accumulate_batches,
        eval_batch_size=settings.eval_batch_size,
        negatives=negatives,
        optimizer=settings.chosen_optimizer(),
        schedule=_lr_schedule(settings, defaults, gpus, run_schedule.max_steps),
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
        metric=monitor.metric,
        mean_weight=mean_weight(train),
        valid_groups=validation_groups(settings.group_by, train, valid, initial.schema),
        initial=initial.weights,
        initial_rows={} if initial.weights else initial.given_rows,
        embedding_init=settings.embedding_init,
        embedding_lr=settings.embedding_lr and settings.embedding_lr * _lr_scale(settings, gpus),
    )
    _check_regularization(config, initial.graph)
    return config, run_schedule


def check_metric(monitor: Monitor, schema: Schema) -> None:
    """Refuses a monitored metric that the data's task or labels don't have."""
    names = metric_names(schema, has_groups=True)
    kind, _, label = monitor.metric.partition("/")
    if kind not in names:
        raise SettingsError(f"this data has no --metric {monitor.metric}. Choose from {listing(names)}.")
    if label and (label not in schema.labels or len(schema.labels) == 1):
        raise SettingsError(
            f"--metric {monitor.metric} needs several labels, and must name one of them. "
            f"The data has {listing(schema.labels)}."
        )
    if label and kind not in (own := metric_names(schema.with_labels([label]), has_groups=True)):
        raise SettingsError(f"the label {label!r} has no --metric {kind}. Choose from {listing(own)}.")


def _check_regularization(config: TrainConfig, graph: Graph) -> None:
    """Refuses a setting for weights that the model lacks, and a weight decay that passes zero."""
    optimizer, lr = config.optimizer, config.schedule.lr
    of_tables = {
        "--embedding_l2": optimizer.embedding_l2 or None,
        "--embedding_init": config.embedding_init,
        "--embedding_lr": config.embedding_lr,
    }
    for flag, value in of_tables.items():
        if value is not None and not graph.tables:
            raise SettingsError(f"{flag} applies to embeddings, and this model has none. Leave it out.")
    has_matrices = any(len(weight.shape) > 1 for node in graph.nodes for weight in graph.weights(node))
    if optimizer.weight_decay and not has_matrices:
        raise SettingsError(
            "--weight_decay applies to weight matrices, and this model has none. Leave it out."
        )
    if lr * optimizer.weight_decay >= 1:
        raise SettingsError(
            f"--weight_decay {optimizer.weight_decay:g} at a learning rate of {lr:g} would erase the weights "
            f"at every step. Keep it far below {1 / lr:g}."
        )


def _lr_scale(settings: TrainSettings, gpus: int) -> float:
    """The factor by which --scale_lr multiplies every learning rate."""
    return {"none": 1, "linear": gpus, "sqrt": math.sqrt(gpus)}[settings.scale_lr]


def _lr_schedule(
    settings: TrainSettings, defaults: _TaskDefaults, gpus: int, max_steps: int | None
) -> Schedule:
    """Builds the learning rate's schedule: its warm-up and its decay."""
    scale = _lr_scale(settings, gpus)
    lr = (defaults.lr if settings.lr is None else settings.lr) * scale
    if defaults.epochs and max_steps and settings.decay_start is None:
        decay_start = max(settings.warmup_steps, 1)
        decay_steps = max(max_steps + 1 - decay_start, 1)
        return Schedule(lr, settings.warmup_steps, decay_start, decay_steps, decay_power=1.0)
    return Schedule(
        lr,
        settings.warmup_steps,
        decay_start=settings.decay_start or 0,
        decay_steps=settings.decay_steps or 1,
        decay_power=settings.decay_power,
        end_lr=settings.end_lr * scale,
    )
