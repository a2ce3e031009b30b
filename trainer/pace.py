"""How long a run lasts and how often it is evaluated."""

import math
from dataclasses import dataclass

from trainer.settings import TrainSettings

_EVALUATIONS_PER_EPOCH = 4
_DEFAULT_PATIENCE = 4
# Closer evaluations would stop a run on noise; further ones would overshoot the best model of a huge epoch.
_MIN_INTERVAL = 10
_MAX_INTERVAL = 5000


@dataclass(frozen=True)
class Pace:
    steps_per_epoch: float
    max_steps: int | None
    eval_interval: int
    patience: int | None

    @classmethod
    def of(cls, settings: TrainSettings, batch: int, train_rows: int, valid_rows: int) -> "Pace":
        limits = [settings.max_iter, math.ceil(settings.num_epochs * train_rows / batch)]
        max_steps = min((limit for limit in limits if limit), default=None)
        interval = settings.eval_interval
        if interval is None:
            eval_batches = min(math.ceil(valid_rows / batch), settings.max_eval_batches or valid_rows)
            by_epoch = min(math.ceil(train_rows / batch / _EVALUATIONS_PER_EPOCH), _MAX_INTERVAL)
            # Scoring a batch costs a third of a step, so evaluation takes at most a quarter of the time.
            interval = max(by_epoch, eval_batches, _MIN_INTERVAL)
        patience = settings.patience or (None if max_steps else _DEFAULT_PATIENCE)
        return cls(train_rows / batch, max_steps, interval, patience)

    def __str__(self) -> str:
        ends = [f"at step {self.max_steps:,}"] if self.max_steps else []
        ends += [f"after {self.patience} evaluations without a better AUC"] if self.patience else []
        evaluating = f"every {self.eval_interval:,} steps" if self.eval_interval else "at the end"
        stopping = " or ".join(ends)
        return f"{self.steps_per_epoch:,.1f} steps an epoch; evaluating {evaluating}; stopping {stopping}"
