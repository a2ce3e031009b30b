"""The trainer's own state, which a checkpoint stores beside the model's weights."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from ctrforge.loop import Progress
from ctrforge.metrics.stream import Metrics

# Over a shorter window, throughput is mostly noise.
_WINDOW_SECONDS = 1.0


@dataclass
class Selection:
    """The state of early stopping: the best evaluation so far, and which model is kept.

    Checkpoints store the fields under these names.
    """

    # The step and validation metrics of the kept model. A warm start's own model is that of step 0.
    step: int = 0
    metrics: Metrics = field(default_factory=dict)
    # The signed metric (higher is better) that an evaluation must exceed to count as an improvement.
    to_beat: float | None = None
    # The number of evaluations since the last improvement.
    misses: int = 0
    best_value: float | None = None
    best_step: int = 0
    seconds_to_best: float = 0.0
    seconds_to_target: float | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Selection":
        """Reads a checkpoint's entry, including the older form that knew no metric but AUC."""
        if "auc_to_beat" not in record:
            return cls(**record)
        return cls(
            step=record["step"],
            metrics=record["metrics"],
            to_beat=record["auc_to_beat"],
            misses=record["misses"],
            best_value=record["metrics"].get("auc"),
            best_step=record["step"],
        )


@dataclass
class ThroughputMeter:
    """Accumulates rows and seconds, and gives the mean and the best throughput in rows a second.

    Checkpoints store the fields under these names.
    """

    rows: int = 0
    seconds: float = 0.0
    # The highest throughput of any window.
    best: float = 0.0
    # The rows and seconds of the current window.
    spell_rows: int = 0
    spell_seconds: float = 0.0

    def add(self, rows: int, seconds: float) -> None:
        """Counts `rows` that took `seconds`."""
        self.rows += rows
        self.seconds += seconds
        self.spell_rows += rows
        self.spell_seconds += seconds
        if self.spell_seconds >= _WINDOW_SECONDS:
            self.best = max(self.best, self.spell_rows / self.spell_seconds)
            self.spell_rows = 0
            self.spell_seconds = 0.0

    def result(self, name: str) -> Metrics:
        """The mean and best throughput, as entries of metrics.json. `name` is `train` or `eval`."""
        mean = self.rows / self.seconds if self.seconds else None
        return {f"mean_{name}_throughput": mean, f"best_{name}_throughput": mean and max(self.best, mean)}


@dataclass
class RunState:
    """What the trainer must remember to resume a run: its progress, early stopping and timings."""

    # The settings that must not change on resuming, and those that may. See planning/identity.py.
    identity: dict[str, Any]
    resumable_settings: dict[str, Any]
    # The `time.perf_counter()` at which the run would have begun, had it never been interrupted.
    started: float
    progress: Progress = field(default_factory=Progress)
    selection: Selection = field(default_factory=Selection)
    speeds: dict[str, ThroughputMeter] = field(
        default_factory=lambda: {"train": ThroughputMeter(), "eval": ThroughputMeter()}
    )
    # The id by which trackers recognise a resumed run.
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def seconds(self) -> float:
        """The run's duration so far, including the time before any interruption."""
        return time.perf_counter() - self.started

    @property
    def signature(self) -> dict[str, Any]:
        """The manifest entry by which a saved model is recognised as this run's result."""
        return {"identity": self.identity, "ending": self.resumable_settings}

    def to_record(self) -> dict[str, Any]:
        """The state as JSON values, for a checkpoint."""
        progress = self.progress
        return {
            **self.signature,
            "step": progress.step,
            "seconds": self.seconds,
            "training_seconds": progress.training_seconds,
            "loss_limit": progress.loss_limit,
            "selection": vars(self.selection),
            "speeds": {name: vars(speed) for name, speed in self.speeds.items()},
            "run_id": self.run_id,
        }

    def restore(self, record: dict[str, Any]) -> None:
        """Takes over the state that `to_record` put into a checkpoint."""
        self.started -= record["seconds"]
        self.progress = Progress(
            record["step"], training_seconds=record["training_seconds"], loss_limit=record["loss_limit"]
        )
        self.selection = Selection.from_record(record["selection"])
        self.speeds |= {name: ThroughputMeter(**speed) for name, speed in record.get("speeds", {}).items()}
        self.run_id = record.get("run_id", self.run_id)
