"""Which model to keep, and when to stop."""

from collections.abc import Callable
from typing import Literal

from ctrforge.loop import Callback, Progress
from ctrforge.metrics.binary import Metrics

# A smaller gain still replaces the saved model, but doesn't keep the run going.
MIN_GAIN = 1e-5


class KeptModel(Callback):
    """Saves at each best validation AUC, or else at the last evaluation."""

    def __init__(self, keep: Literal["best", "last"], save: Callable[[], None]) -> None:
        self.step = 0
        self.metrics: Metrics = {}
        self._keep, self._save = keep, save

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        is_best = metrics["auc"] > self.metrics.get("auc", -1)
        if is_best if self._keep == "best" else progress.stop_reason:
            self.step, self.metrics = progress.step, metrics
            self._save()


class EarlyStopping(Callback):
    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._auc_to_beat = -1.0
        self._misses = 0

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._misses += 1
        if metrics["auc"] > self._auc_to_beat:
            self._auc_to_beat, self._misses = metrics["auc"] + MIN_GAIN, 0
        if self._misses >= self._patience and progress.stop_reason is None:
            progress.stop_reason = "validation AUC stopped improving"
