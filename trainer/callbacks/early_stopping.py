"""Which model to keep, and when to stop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics
from trainer.planning.run_schedule import RunSchedule

# A smaller gain still replaces the saved model, but doesn't keep the run going.
MIN_GAIN = 1e-5


@dataclass
class Selection:
    """What the evaluations so far have shown. `step` and `metrics` are the kept model's."""

    step: int = 0
    metrics: Metrics = field(default_factory=dict)
    # A merit, so higher is better.
    to_beat: float | None = None
    misses: int = 0
    best_value: float | None = None
    best_step: int = 0
    seconds_to_best: float = 0.0
    seconds_to_target: float | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Selection":
        if "auc_to_beat" not in record:
            return cls(**record)
        step, metrics = record["step"], record["metrics"]  # of a run that could be judged by AUC only
        return cls(step, metrics, record["auc_to_beat"], record["misses"], metrics.get("auc"), step)


@dataclass
class EarlyStopping(Callback):
    """Stops the run, and saves at each best evaluation or else at the last."""

    selection: Selection
    pace: RunSchedule
    keep: Literal["best", "last"]
    # Takes the step, and returns whether the model was saved.
    save: Callable[[int], bool]
    clock: Callable[[], float]

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        selection, goal = self.selection, self.pace.goal
        value = metrics[goal.metric]
        if selection.best_value is None or goal.signed_value(value) > goal.signed_value(selection.best_value):
            selection.best_value, selection.best_step = value, progress.step
            selection.seconds_to_best = self.clock()
        selection.misses += 1
        if selection.to_beat is None or goal.signed_value(value) > selection.to_beat:
            # An error in a label's own units can be of any size.
            gain = MIN_GAIN * (value if goal.metric.startswith("rms") else 1)
            selection.to_beat, selection.misses = goal.signed_value(value) + gain, 0
        if goal.is_reached(metrics):
            selection.seconds_to_target = self.clock()
            progress.stop_reason = f"validation {goal} reached {goal.target:g}"
        elif self.pace.patience and selection.misses >= self.pace.patience and progress.stop_reason is None:
            progress.stop_reason = f"validation {goal} stopped improving"
        if self.keep == "best":
            # Compared with the kept model, which is not the best one if saving that failed.
            kept = selection.metrics.get(goal.metric)
            is_wanted = kept is None or goal.signed_value(value) > goal.signed_value(kept)
        else:
            is_wanted = progress.stop_reason is not None
        if is_wanted and self.save(progress.step):
            selection.step, selection.metrics = progress.step, metrics
