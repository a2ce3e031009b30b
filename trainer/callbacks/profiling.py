"""Traces a few training steps for `--profile`."""

from pathlib import Path

from ctrforge.engines.interface import Learner
from ctrforge.io.paths import writing
from ctrforge.log import log
from ctrforge.loop import Callback, Progress
from trainer.trackers.events import EventStream

TRACE_FILE = "profile/trace.json"
DEFAULT_PROFILE_STEPS = 5


class Profiling(Callback):
    """Records a profiler trace of the steps after `first_step`, up to and including `last_step`."""

    def __init__(
        self,
        learner: Learner,
        events: EventStream,
        model_folder: Path,
        step: int,
        first_step: int,
        last_step: int,
    ) -> None:
        self._learner = learner
        self._events = events
        self._file = model_folder / TRACE_FILE
        self._first_step = first_step
        self._last_step = last_step
        self._is_tracing = False
        self.interval = first_step  # makes the loop call back exactly at that step
        self._begin_if_due(step)

    def _begin_if_due(self, step: int) -> None:
        if step == self._first_step:
            self._learner.start_profile()
            self._is_tracing = True
            self.interval = self._last_step

    def after_steps(self, progress: Progress) -> None:
        if progress.step == self._last_step:
            self._end(progress.step)
        self._begin_if_due(progress.step)

    def after_evaluation(self, progress: Progress, metrics: object) -> None:
        if self._is_tracing and progress.stop_reason and progress.step > self._first_step:
            self._end(progress.step)

    def _end(self, step: int) -> None:
        """Stops tracing, writes the trace, and reports the share of zeros in each gradient."""
        self._is_tracing = False
        self.interval = 0
        with writing(self._file):
            self._file.parent.mkdir(exist_ok=True)
            sparsity = self._learner.stop_profile(self._file)
        self._events.emit("profile", step, first_step=self._first_step + 1, gradient_sparsity=sparsity)
        lines = [f"  {name:<24}{share:8.2%}" for name, share in sparsity.items()]
        log.info(
            "\n".join([f"traced steps {self._first_step + 1} to {step}; zeros in each gradient:", *lines])
        )
