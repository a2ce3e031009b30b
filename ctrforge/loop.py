"""The training loop of every engine. It trains a few steps at a time, and calls callbacks in between."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ctrforge.engines.interface import Steppable
from ctrforge.errors import DivergedError
from ctrforge.metrics.stream import Metrics, NonFiniteScoresError

# Adam's steps are bounded, so a diverged run can keep a finite loss for ever.
_DIVERGENCE_FACTOR = 1000


@dataclass
class Progress:
    """The state of a training run, which the loop updates and its callbacks read."""

    step: int = 0
    # The losses and the duration of the latest call to the learner's `train`.
    losses: Sequence[float] = ()
    call_seconds: float = 0.0
    # The total time in training steps, without evaluations and callbacks.
    training_seconds: float = 0.0
    # A loss above this counts as divergence. It is a multiple of the first step's loss.
    loss_limit: float | None = None
    # Why the run ends. A callback sets this to stop the run.
    stop_reason: str | None = None


class Callback:
    """The base of the training loop's hooks, such as logging, checkpointing and early stopping."""

    # The loop calls `after_steps` at least at every multiple of this many steps. 0 asks for no such call.
    interval: int = 0

    def after_steps(self, progress: Progress) -> None:
        """Called after each call to the learner's `train`, which runs one or more steps."""

    def before_evaluation(self, progress: Progress) -> None:
        """Called before each evaluation on the validation data."""

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        """Called with the metrics of each evaluation on the validation data."""


@dataclass
class Loop:
    """Trains a learner until `max_steps`, or until a callback sets `progress.stop_reason`.

    It evaluates every `eval_interval` steps from `eval_start` on and, with `evaluate_last`, at the end. With
    `evaluate_first`, it also evaluates before the first step.
    """

    learner: Steppable
    max_steps: int | None
    eval_interval: int
    callbacks: Sequence[Callback] = ()
    progress: Progress = field(default_factory=Progress)
    evaluate_last: bool = True
    eval_start: int = 0
    evaluate_first: bool = False

    def run(self) -> Progress:
        progress = self.progress
        if progress.step:  # a resumed run
            self._conclude_step()
        elif self.evaluate_first:
            self._evaluate()
        while progress.stop_reason is None:
            self._train(self._steps_in_next_call())
            for callback in self.callbacks:
                callback.after_steps(progress)
            self._conclude_step()
        return progress

    def _conclude_step(self) -> None:
        """Marks the run as finished if this is its last step, and evaluates if an evaluation is due."""
        progress = self.progress
        if progress.step == self.max_steps:
            progress.stop_reason = "reached the last step"
        is_due = self.eval_interval and progress.step % self.eval_interval == 0
        if (is_due and progress.step >= self.eval_start) or (progress.stop_reason and self.evaluate_last):
            self._evaluate()

    def _steps_in_next_call(self) -> int:
        """The number of steps to train before the next evaluation, callback interval or the end."""
        step = self.progress.step
        if step == 0:  # the first loss sets `loss_limit`, and an engine may report only a call's last loss
            return 1
        intervals = [
            self.learner.steps_per_call,
            self.eval_interval,
            *(callback.interval for callback in self.callbacks),
        ]
        steps = min(interval - step % interval for interval in intervals if interval)
        return steps if self.max_steps is None else min(steps, self.max_steps - step)

    def _train(self, steps: int) -> None:
        """Trains for `steps` steps and updates the progress. Raises DivergedError if the loss diverges."""
        progress = self.progress
        started = time.perf_counter()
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
