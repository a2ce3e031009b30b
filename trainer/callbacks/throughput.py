"""Rows a second, in training and in evaluation."""

import time
from dataclasses import dataclass

from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics

# A shorter spell's speed is mostly noise.
_SPELL_SECONDS = 1.0


@dataclass
class Speed:
    rows: int = 0
    seconds: float = 0.0
    best: float = 0.0
    spell_rows: int = 0
    spell_seconds: float = 0.0

    def add(self, rows: int, seconds: float) -> None:
        self.rows += rows
        self.seconds += seconds
        self.spell_rows += rows
        self.spell_seconds += seconds
        if self.spell_seconds >= _SPELL_SECONDS:
            self.best = max(self.best, self.spell_rows / self.spell_seconds)
            self.spell_rows, self.spell_seconds = 0, 0.0

    def result(self, name: str) -> Metrics:
        mean = self.rows / self.seconds if self.seconds else None
        return {f"mean_{name}_throughput": mean, f"best_{name}_throughput": mean and max(self.best, mean)}


class Throughput(Callback):
    """Counts the steps after `first_step`."""

    def __init__(
        self, training: Speed, evaluation: Speed, batch_size: int, step: int, first_step: int
    ) -> None:
        self._training, self._evaluation, self._batch_size = training, evaluation, batch_size
        self._step, self._first_step = step, first_step
        self.interval = first_step

    def after_steps(self, progress: Progress) -> None:
        if self._step >= self._first_step:
            self._training.add((progress.step - self._step) * self._batch_size, progress.call_seconds)
        self._step = progress.step
        self.interval = self._first_step if progress.step < self._first_step else 0

    def before_evaluation(self, progress: Progress) -> None:
        self._started = time.perf_counter()

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._evaluation.add(metrics["rows"], time.perf_counter() - self._started)
