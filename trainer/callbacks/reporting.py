"""Turns the training loop's progress into `train` and `validation` events."""

import time

from ctrforge.engines.interface import Learner, TrainConfig
from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics
from trainer.planning.run_schedule import RunSchedule
from trainer.trackers.events import EventStream

_STEPS_PER_EVENT = 100


class EventReporter(Callback):
    """Emits events with the recent steps' loss and speed, and with each evaluation's metrics.

    A `train` event is emitted every hundred steps, every `interval` steps, and before each evaluation.
    """

    def __init__(
        self,
        events: EventStream,
        learner: Learner,
        config: TrainConfig,
        run_schedule: RunSchedule,
        interval: int,
        step: int,
    ) -> None:
        self.interval = interval
        self._events = events
        self._learner = learner
        self._config = config
        self._max_steps = run_schedule.max_steps
        # The step of the last `train` event, and the training time and losses since then.
        self._step = step
        self._seconds = 0.0
        self._losses: list[float] = []
        # The step and time of the first callback. Start-up comes before it, and would distort the estimate
        # of the time that is left.
        self._origin: tuple[int, float] | None = None

    def after_steps(self, progress: Progress) -> None:
        self._losses += progress.losses
        self._seconds += progress.call_seconds
        self._origin = self._origin or (progress.step, time.perf_counter())
        is_shown = self.interval and progress.step % self.interval == 0
        if is_shown or progress.step // _STEPS_PER_EVENT > self._step // _STEPS_PER_EVENT:
            self._report_steps(progress.step)

    def before_evaluation(self, progress: Progress) -> None:
        if self._losses:
            self._report_steps(progress.step)

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._events.emit("validation", progress.step, **metrics)

    def _report_steps(self, step: int) -> None:
        """Emits a `train` event for the steps since the last one."""
        self._events.emit(
            "train",
            step,
            loss=sum(self._losses) / len(self._losses),
            accuracy=self._learner.accuracy(),
            lr=self._config.schedule.rate(step),
            rows_per_second=(step - self._step) * self._config.batch_size / self._seconds,
            eta_seconds=self._seconds_left(step),
        )
        self._step = step
        self._seconds = 0.0
        self._losses = []

    def _seconds_left(self, step: int) -> float | None:
        """Estimates the time to the last step. None if the run has no fixed length, or has just begun."""
        if not self._max_steps or self._origin is None:
            return None
        first_step, first_time = self._origin
        if step <= first_step:
            return None
        return (self._max_steps - step) * (time.perf_counter() - first_time) / (step - first_step)
