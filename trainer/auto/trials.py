"""Trains one candidate of the search, and stops it early if it can't win or the time is up."""

import hashlib
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ctrforge.errors import DivergedError
from ctrforge.log import quiet
from ctrforge.loop import Callback, Progress
from ctrforge.metrics.monitor import Monitor
from ctrforge.metrics.stream import Metrics
from trainer.auto.features import FeatureSet
from trainer.auto.journal import Journal
from trainer.job import train_with_callbacks

FINISHED, ELIMINATED, OUT_OF_TIME, DIVERGED = "finished", "eliminated", "out of time", "diverged"
_MAX_EPOCHS = 40
_EVALUATIONS_PER_EPOCH = 2
_MIN_STEPS_BETWEEN_EVALUATIONS = 20
_PATIENCE = 4
_MAX_VALID_ROWS = 200_000
# A candidate within this share of the leader's metric trains on, because it may still serve in a blend.
_MARGIN = 0.003


@dataclass(frozen=True)
class Candidate:
    """A model with its features and settings."""

    features: FeatureSet
    model: str
    # The model function's arguments, and the settings of `train` that the search varies.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Whether it trains on all rows, where the search itself trains on a sample.
    is_full_size: bool = False

    def with_settings(self, **settings: Any) -> "Candidate":
        return replace(self, settings={**self.settings, **settings})

    @property
    def name(self) -> str:
        """A short name that differs between any two candidates."""
        content = json.dumps(
            [self.features.name, self.arguments, self.settings, self.is_full_size], sort_keys=True
        )
        return f"{self.model}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"

    @property
    def rows(self) -> int:
        return self.features.rows if self.is_full_size else self.features.search_rows

    @property
    def batch_size(self) -> int:
        """A power of two that gives about 64 steps an epoch, within what trains fast."""
        return 2 ** min(max(round(math.log2(self.rows / 64)), 5), 11)

    def train_settings(self, seed: int, task: str) -> dict[str, Any]:
        """All that `train` needs to make this model, apart from its folders and engine."""
        interval = math.ceil(self.rows / self.batch_size / _EVALUATIONS_PER_EPOCH)
        return {
            "model": self.model,
            "model_args": dict(self.arguments),
            "batch_size": self.batch_size,
            "num_epochs": _MAX_EPOCHS,
            "eval_interval": min(max(interval, _MIN_STEPS_BETWEEN_EVALUATIONS), 2000),
            "max_eval_batches": _MAX_VALID_ROWS // self.batch_size,
            "patience": _PATIENCE,
            "calibrate": task == "binary",
            "seed": seed,
            **self.settings,
        }


@dataclass(frozen=True)
class Trial:
    """A candidate, and what came of training it."""

    candidate: Candidate
    folder: str
    outcome: str
    # The content of the model's metrics.json. It is empty if training diverged.
    metrics: Metrics
    # The main metric, signed so that higher is better.
    quality: float


class _Pruning(Callback):
    """Ends a run at the deadline, or once its recent pace can't bring it near the leader."""

    def __init__(self, monitor: Monitor, to_beat: float, deadline: float, is_needed: bool = False) -> None:
        self._monitor = monitor
        self._to_beat = to_beat - _MARGIN * abs(to_beat)
        self._deadline = deadline
        # A model that may be the only one must have learned something, however late it is.
        self._min_evaluations = _PATIENCE if is_needed else 0
        self._best_so_far: list[float] = []
        self.outcome = FINISHED

    def after_steps(self, progress: Progress) -> None:
        is_late = time.monotonic() > self._deadline and len(self._best_so_far) >= self._min_evaluations
        if is_late and progress.stop_reason is None:
            progress.stop_reason = self.outcome = OUT_OF_TIME

    def after_evaluation(self, progress: Progress, metrics: Metrics) -> None:
        history = self._best_so_far
        history.append(max([self._monitor.signed_value(metrics[self._monitor.metric]), *history[-1:]]))
        if len(history) > _PATIENCE and progress.stop_reason is None:
            pace = (history[-1] - history[-_PATIENCE]) / (_PATIENCE - 1)
            if history[-1] + pace * len(history) < self._to_beat:  # even after as long again
                progress.stop_reason = self.outcome = ELIMINATED


@dataclass(frozen=True)
class TrialRunner:
    """Trains candidates into the journal's temporary folders, each at most once."""

    journal: Journal
    engine: Mapping[str, Any]
    seed: int
    task: str

    @property
    def monitor(self) -> Monitor:
        return Monitor.named("rmse" if self.task == "regression" else "auc", "the search's metric")

    def is_done(self, candidate: Candidate) -> bool:
        return self.journal.steps.get(candidate.name, {}).get("outcome", OUT_OF_TIME) != OUT_OF_TIME

    def run(self, candidate: Candidate, to_beat: float, deadline: float, is_needed: bool = False) -> Trial:
        """Trains a candidate. `to_beat` is the leader's quality, and `deadline` a `time.monotonic()`."""
        folder = self.journal.work(candidate.name)
        if not self.is_done(candidate):
            pruning = _Pruning(self.monitor, to_beat, deadline, is_needed)
            self.journal.record(candidate.name, self._train(candidate, folder, pruning))
        record = self.journal.steps[candidate.name]
        value = record["metrics"].get(self.monitor.metric)
        quality = -math.inf if value is None else self.monitor.signed_value(value)
        return Trial(candidate, folder, record["outcome"], record["metrics"], quality)

    def _train(self, candidate: Candidate, folder: str, pruning: _Pruning) -> dict[str, Any]:
        features = candidate.features
        settings = {
            **candidate.train_settings(self.seed, self.task),
            **self.engine,
            "train_data": features.train_data if candidate.is_full_size else features.search_data,
            "valid_data": features.valid_data,
            "model_dir": folder,
            "checkpoint_dir": f"{folder}/checkpoints",
            # A run that the time limit ended has saved a model, which would pass for a finished one.
            "restart": candidate.name in self.journal.steps,
            "preflight": not any("outcome" in step for step in self.journal.steps.values()),
        }
        if not candidate.is_full_size and features.rows > features.search_rows:
            settings["eval_batches"] = settings["max_eval_batches"]
        try:
            with quiet():
                metrics = train_with_callbacks(settings, [pruning])
        except DivergedError:
            return {"outcome": DIVERGED, "metrics": {}}
        return {"outcome": pruning.outcome, "metrics": metrics}
