"""Which model to keep, and when to stop."""

from collections.abc import Callable

from ctrforge.loop import Callback, Progress
from ctrforge.metrics.binary import Metrics

# A smaller gain still replaces the saved model, but doesn't keep the run going.
_MIN_GAIN = 1e-5


class BestModel(Callback):
    """Follows the best validation AUC, and calls `on_best` each time that it rises."""

    def __init__(self, on_best: Callable[[], None] | None) -> None:
        self.step = 0
        self.auc = -1.0
        self._on_best = on_best

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        if metrics["auc"] > self.auc:
            self.step, self.auc = progress.step, metrics["auc"]
            if self._on_best:
                self._on_best()


class EarlyStopping(Callback):
    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._auc_to_beat = -1.0
        self._misses = 0

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        self._misses += 1
        if metrics["auc"] > self._auc_to_beat:
            self._auc_to_beat, self._misses = metrics["auc"] + _MIN_GAIN, 0
        if self._misses >= self._patience and progress.stop_reason is None:
            progress.stop_reason = "validation AUC stopped improving"
