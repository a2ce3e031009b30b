"""The one training loop. It drives an engine in short stretches; callbacks decide the rest."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ctrforge.engines.interface import Steppable
from ctrforge.errors import DivergedError
from ctrforge.metrics.stream import Metrics, NonFiniteScoresError

# Adam's steps are bounded, so a ruined run can keep a finite loss for ever.
_DIVERGENCE_FACTOR = 1000


@dataclass
class Progress:
    step: int = 0
    # Of the latest stretch.
    losses: Sequence[float] = ()
    call_seconds: float = 0.0
    # Spent in training steps alone.
    training_seconds: float = 0.0
    # Follows from the first step's loss.
    loss_limit: float | None = None
    # A callback sets it to end the run.
    stop_reason: str | None = None


class Callback:
    # Stretches end at every multiple of it; 0 for no such need.
    interval: int = 0

    def after_steps(self, progress: Progress) -> None:
        pass

    def before_evaluation(self, progress: Progress) -> None:
        pass

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        pass


@dataclass
class Loop:
    """Evaluates every `eval_interval` steps from `eval_start` on and, with `evaluate_last`, at the end."""

    learner: Steppable
    max_steps: int | None
    eval_interval: int
    callbacks: Sequence[Callback] = ()
    progress: Progress = field(default_factory=Progress)
    evaluate_last: bool = True
    eval_start: int = 0

    def run(self) -> Progress:
        progress = self.progress
        if progress.step:  # a resumed run
            self._conclude_step()
        while progress.stop_reason is None:
            self._train(self._steps_in_next_call())
            for callback in self.callbacks:
                callback.after_steps(progress)
            self._conclude_step()
        return progress

    def _conclude_step(self) -> None:
        progress = self.progress
        if progress.step == self.max_steps:
            progress.stop_reason = "reached the last step"
        is_due = self.eval_interval and progress.step % self.eval_interval == 0
        if (is_due and progress.step >= self.eval_start) or (progress.stop_reason and self.evaluate_last):
            self._evaluate()

    def _steps_in_next_call(self) -> int:
        step = self.progress.step
        if step == 0:  # an engine may report only a stretch's last loss, and the first one sets the limit
            return 1
        intervals = [
            self.learner.steps_per_call,
            self.eval_interval,
            *(callback.interval for callback in self.callbacks),
        ]
        steps = min(interval - step % interval for interval in intervals if interval)
        return steps if self.max_steps is None else min(steps, self.max_steps - step)

    def _train(self, steps: int) -> None:
        progress, started = self.progress, time.perf_counter()
        progress.losses = self.learner.train(steps)
        progress.call_seconds = time.perf_counter() - started
        progress.training_seconds += progress.call_seconds
        progress.step += steps
        progress.loss_limit = progress.loss_limit or _DIVERGENCE_FACTOR * max(1.0, progress.losses[0])
        for step, loss in enumerate(progress.losses, start=progress.step - len(progress.losses) + 1):
            if not math.isfinite(loss) or loss > progress.loss_limit:
                raise DivergedError(step, f"the loss is {loss:.3g}")

    def _evaluate(self) -> None:
        for callback in self.callbacks:
            callback.before_evaluation(self.progress)
        try:
            metrics = self.learner.validate()
        except NonFiniteScoresError as error:
            raise DivergedError(self.progress.step, "validation scores are no longer numbers") from error
        for callback in self.callbacks:
            callback.after_evaluation(self.progress, metrics)
