"""Early stopping, and the choice of the model to keep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics
from trainer.planning.run_schedule import RunSchedule
from trainer.state import Selection

# A smaller gain still replaces the saved model, but doesn't keep the run going.
MIN_GAIN = 1e-5


@dataclass
class EarlyStopping(Callback):
    """Stops training when the monitored metric stops improving or reaches its target.

    It also saves the model to keep: at each new best evaluation, or with `keep="last"` at the final one.
    """

    selection: Selection
    run_schedule: RunSchedule
    keep: Literal["best", "last"]
    # Takes the step, and returns whether the model was saved.
    save: Callable[[int], bool]
    # Returns the seconds since the run began.
    clock: Callable[[], float]

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._update_best(progress.step, metrics)
        # Training often dips below a starting model before it passes it, so that model never stops a run.
        if progress.step:
            self._count_misses(metrics)
            self._stop_if_due(progress, metrics)
        if self._should_keep(progress, metrics) and self.save(progress.step):
            self.selection.step = progress.step
            self.selection.metrics = metrics

    def _improves_on(self, earlier_value: float | None, metrics: Metrics) -> bool:
        """Whether the monitored metric is better than an earlier value. Any value beats None."""
        monitor = self.run_schedule.monitor
        if earlier_value is None:
            return True
        return monitor.signed_value(metrics[monitor.metric]) > monitor.signed_value(earlier_value)

    def _update_best(self, step: int, metrics: Metrics) -> None:
        """Records the evaluation if it is the best so far."""
        selection = self.selection
        if self._improves_on(selection.best_value, metrics):
            selection.best_value = metrics[self.run_schedule.monitor.metric]
            selection.best_step = step
            selection.seconds_to_best = self.clock()

    def _count_misses(self, metrics: Metrics) -> None:
        """Counts the evaluations since the last real improvement."""
        selection = self.selection
        monitor = self.run_schedule.monitor
        value = metrics[monitor.metric]
        if selection.to_beat is None or monitor.signed_value(value) > selection.to_beat:
            # RMSE and RMSPE can be of any size, so their least gain is relative.
            gain = MIN_GAIN * (value if monitor.metric.startswith("rms") else 1)
            selection.to_beat = monitor.signed_value(value) + gain
            selection.misses = 0
        else:
            selection.misses += 1

    def _stop_if_due(self, progress: Progress, metrics: Metrics) -> None:
        """Gives the loop a reason to stop if the target is reached or the patience has run out."""
        monitor = self.run_schedule.monitor
        patience = self.run_schedule.patience
        if monitor.is_reached(metrics):
            self.selection.seconds_to_target = self.clock()
            progress.stop_reason = f"validation {monitor} reached {monitor.target:g}"
        elif patience and self.selection.misses >= patience and progress.stop_reason is None:
            progress.stop_reason = f"validation {monitor} stopped improving"

    def _should_keep(self, progress: Progress, metrics: Metrics) -> bool:
        """Whether the model that was just evaluated should replace the kept one."""
        if self.keep == "last":
            return progress.stop_reason is not None
        # Compared with the kept model, which is not the best one if saving the best one failed.
        return self._improves_on(self.selection.metrics.get(self.run_schedule.monitor.metric), metrics)
