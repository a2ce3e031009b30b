"""Which model to keep, and when to stop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ctrforge.loop import Callback, Progress
from ctrforge.metrics.stream import Metrics

# A smaller gain still replaces the saved model, but doesn't keep the run going.
MIN_GAIN = 1e-5


@dataclass
class Selection:
    """What the evaluations so far have shown. `step` and `metrics` are the kept model's."""

    step: int = 0
    metrics: Metrics = field(default_factory=dict)
    auc_to_beat: float = -1.0
    misses: int = 0


@dataclass
class KeptModel(Callback):
    """Saves at each best validation AUC, or else at the last evaluation."""

    selection: Selection
    keep: Literal["best", "last"]
    save: Callable[[], None]

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        is_best = metrics["auc"] > self.selection.metrics.get("auc", -1)
        if is_best if self.keep == "best" else progress.stop_reason:
            self.selection.step, self.selection.metrics = progress.step, metrics
            self.save()


@dataclass
class EarlyStopping(Callback):
    selection: Selection
    patience: int | None

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        selection = self.selection
        selection.misses += 1
        if metrics["auc"] > selection.auc_to_beat:
            selection.auc_to_beat, selection.misses = metrics["auc"] + MIN_GAIN, 0
        if self.patience and selection.misses >= self.patience and progress.stop_reason is None:
            progress.stop_reason = "validation AUC stopped improving"
