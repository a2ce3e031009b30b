"""How long a run lasts and how often it is evaluated."""

import math
from dataclasses import dataclass

from ctrforge.errors import SettingsError
from ctrforge.metrics.monitor import Monitor
from trainer.settings import TrainSettings

_EVALUATIONS_PER_EPOCH = 4
_DEFAULT_PATIENCE = 4
# Closer evaluations would stop a run on noise; further ones would overshoot the best model of a huge epoch.
_MIN_INTERVAL = 10
_MAX_INTERVAL = 5000
_THROUGHPUT_WARMUP = 10


@dataclass(frozen=True)
class RunSchedule:
    """When a run evaluates and when it stops, in steps."""

    steps_per_epoch: float
    max_steps: int | None
    eval_interval: int
    patience: int | None
    monitor: Monitor
    eval_start: int
    throughput_warmup: int

    @classmethod
    def of(
        cls,
        settings: TrainSettings,
        monitor: Monitor,
        batch_size: int,
        train_rows: int,
        valid_rows: int,
        default_epochs: int = 0,
        patience_steps: int = 0,
    ) -> "RunSchedule":
        """Derives the schedule from the settings and the datasets' sizes.

        `batch_size` counts the rows of one step, `train_rows` of one epoch, and `valid_rows` of one
        evaluation. `default_epochs` is the task's length if the settings give none; 0 leaves it open.
        The default patience lasts for at least `patience_steps` steps.
        """
        epochs = settings.num_epochs or (0 if settings.max_iter or settings.patience else default_epochs)
        limits = [settings.max_iter, math.ceil(epochs * train_rows / batch_size)]
        max_steps = min((limit for limit in limits if limit), default=None)
        interval = settings.eval_interval
        if interval is None:
            by_epoch = math.ceil(train_rows / batch_size / (1 if default_epochs else _EVALUATIONS_PER_EPOCH))
            # Scoring a batch costs a third of a step, so evaluation takes at most a quarter of the time.
            interval = max(min(by_epoch, _MAX_INTERVAL), math.ceil(valid_rows / batch_size), _MIN_INTERVAL)
        default_patience = max(_DEFAULT_PATIENCE, math.ceil(patience_steps / max(interval, 1)))
        patience = settings.patience or (None if max_steps else default_patience)
        eval_start = max(settings.eval_start, math.ceil(settings.eval_start_epoch * train_rows / batch_size))
        warmup = settings.throughput_warmup
        if warmup is None:
            warmup = min(_THROUGHPUT_WARMUP, max_steps // 2) if max_steps else _THROUGHPUT_WARMUP
        if max_steps and warmup >= max_steps:
            raise SettingsError(f"--throughput_warmup {warmup} covers all {max_steps:,} steps. Lower it.")
        return cls(train_rows / batch_size, max_steps, interval, patience, monitor, eval_start, warmup)

    def __str__(self) -> str:
        ends = [f"at step {self.max_steps:,}"] if self.max_steps else []
        ends += (
            [f"after {self.patience} evaluations without a better {self.monitor}"] if self.patience else []
        )
        ends += [f"at {self.monitor} {self.monitor.target:g}"] if self.monitor.target is not None else []
        evaluating = f"every {self.eval_interval:,} steps" if self.eval_interval else "at the end"
        evaluating += f" from step {self.eval_start:,}" if self.eval_start else ""
        stopping = " or ".join(ends)
        return f"{self.steps_per_epoch:,.1f} steps an epoch; evaluating {evaluating}; stopping {stopping}"
