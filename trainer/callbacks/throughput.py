"""Measures throughput, in rows a second, in training and in evaluation."""

import time

from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics
from trainer.state import ThroughputMeter


class Throughput(Callback):
    """Adds the rows and seconds of training and of each evaluation to two throughput meters.

    `step` is the run's current step. The steps up to `first_step` are warm-up, and are not counted.
    """

    def __init__(
        self,
        training: ThroughputMeter,
        evaluation: ThroughputMeter,
        batch_size: int,
        step: int,
        first_step: int,
    ) -> None:
        self._training = training
        self._evaluation = evaluation
        self._batch_size = batch_size
        self._step = step
        self._first_step = first_step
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
