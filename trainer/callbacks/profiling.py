"""`--profile`: which steps are traced, and where the results go."""

from pathlib import Path

from ctrforge.engines.interface import Learner
from ctrforge.io.paths import writing
from ctrforge.log import log
from ctrforge.loop import Callback, Progress
from trainer.trackers.events import Events

PROFILE_FOLDER = "profile"
USUAL_STEPS = 5


class Profiling(Callback):
    """Traces the steps after `first_step`, up to `last_step`."""

    def __init__(
        self, learner: Learner, events: Events, model: Path, step: int, first_step: int, last_step: int
    ) -> None:
        self._learner, self._events, self._file = learner, events, model / PROFILE_FOLDER / "trace.json"
        self._first_step, self._last_step = first_step, last_step
        self.interval, self._is_tracing = first_step, False
        self._begin_if_due(step)

    def _begin_if_due(self, step: int) -> None:
        if step == self._first_step:
            self._learner.start_profile()
            self.interval, self._is_tracing = self._last_step, True

    def after_steps(self, progress: Progress) -> None:
        if progress.step == self._last_step:
            self._end(progress.step)
        self._begin_if_due(progress.step)

    def after_evaluation(self, progress: Progress, metrics: object) -> None:
        if self._is_tracing and progress.stop_reason and progress.step > self._first_step:
            self._end(progress.step)

    def _end(self, step: int) -> None:
        self.interval, self._is_tracing = 0, False
        with writing(self._file):
            self._file.parent.mkdir(exist_ok=True)
            sparsity = self._learner.stop_profile(self._file)
        self._events.emit("profile", step, first_step=self._first_step + 1, gradient_sparsity=sparsity)
        lines = [f"  {name:<24}{share:8.2%}" for name, share in sparsity.items()]
        log.info(
            "\n".join([f"traced steps {self._first_step + 1} to {step}; zeros in each gradient:", *lines])
        )
