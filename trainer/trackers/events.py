"""The one stream of events that feeds the log, the terminal and every tracker. See docs/tracking.md."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ctrforge.engines.interface import Learner, TrainConfig
from ctrforge.log import log
from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics
from trainer.planning.run_schedule import RunSchedule

Event = dict[str, Any]

_POINTS_APART = 100
_PLACE = ("event", "time", "seconds", "step", "epoch")
_NOT_PLOTTED = ("rows", "groups")


class Sink:
    name = "a tracker"

    def take(self, event: Event) -> None:
        raise NotImplementedError

    def take_all(self, events: Sequence[Event]) -> None:
        """Takes events that have queued up. A sink that can send them together overrides this."""
        for event in events:
            self.take(event)

    def close(self, succeeded: bool) -> None:
        pass


def curves(event: Event) -> dict[str, float]:
    """An event's points, as `train/loss` or `validation/auc`."""
    if event["event"] == "profile":
        return {f"gradient_sparsity/{name}": share for name, share in event["gradient_sparsity"].items()}
    if event["event"] not in ("train", "validation"):
        return {}
    return {
        f"{event['event']}/{name}": value
        for name, value in numbers(event).items()
        if name not in _NOT_PLOTTED
    }


def numbers(event: Event) -> dict[str, float]:
    return {
        name: value for name, value in event.items() if name not in _PLACE and isinstance(value, int | float)
    }


class Events:
    """A sink that fails is warned of once, and offered the later events all the same."""

    def __init__(self, sinks: Sequence[Sink], steps_per_epoch: float, clock: Callable[[], float]) -> None:
        self.sinks, self._steps_per_epoch, self._clock = list(sinks), steps_per_epoch, clock
        self._failed: set[str] = set()

    def emit(self, kind: str, step: int, /, **content: Any) -> Event:
        place = kind, time.time(), self._clock(), step, step / self._steps_per_epoch
        event = {**dict(zip(_PLACE, place, strict=True)), **content}
        for sink in self.sinks:
            self._guarded(sink, sink.take, event)
        return event

    def close(self, succeeded: bool) -> None:
        for sink in self.sinks:
            self._guarded(sink, sink.close, succeeded)

    def _guarded(self, sink: Sink, call: Callable[[Any], None], argument: Any) -> None:
        try:
            call(argument)
        except Exception as error:
            if sink.name not in self._failed:
                log.warning(f"{sink.name} missed a report, and training goes on: {error}")
            self._failed.add(sink.name)


class Reports(Callback):
    """Reports on the latest steps: every `interval` or hundred steps, and before an evaluation."""

    def __init__(
        self,
        events: Events,
        learner: Learner,
        training: TrainConfig,
        pace: RunSchedule,
        interval: int,
        step: int,
    ) -> None:
        self.interval = interval
        self._events, self._learner, self._training, self._pace = events, learner, training, pace
        self._step, self._seconds = step, 0.0
        self._losses: list[float] = []
        # Where and when the first stretch ended. Starting up says nothing of the time that is left.
        self._origin: tuple[int, float] | None = None

    def after_steps(self, progress: Progress) -> None:
        self._losses += progress.losses
        self._seconds += progress.call_seconds
        self._origin = self._origin or (progress.step, time.perf_counter())
        is_shown = self.interval and progress.step % self.interval == 0
        if is_shown or progress.step // _POINTS_APART > self._step // _POINTS_APART:
            self._report_steps(progress.step)

    def before_evaluation(self, progress: Progress) -> None:
        if self._losses:
            self._report_steps(progress.step)

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._events.emit("validation", progress.step, **metrics)

    def _report_steps(self, step: int) -> None:
        measured = {
            "loss": sum(self._losses) / len(self._losses),
            "accuracy": self._learner.accuracy(),
            "lr": self._training.schedule.rate(step),
            "rows_per_second": (step - self._step) * self._training.batch_size / self._seconds,
            "eta_seconds": self._seconds_left(step),
        }
        self._events.emit("train", step, **measured)
        self._step, self._seconds, self._losses = step, 0.0, []

    def _seconds_left(self, step: int) -> float | None:
        if not (self._pace.max_steps and self._origin and step > self._origin[0]):
            return None
        return (
            (self._pace.max_steps - step) * (time.perf_counter() - self._origin[1]) / (step - self._origin[0])
        )
