"""What every engine does, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.engines.scorer import Scorer
from ctrforge.graph.graph import Graph
from ctrforge.graph.sizing import TableSize, table_sizes
from ctrforge.metrics.monitor import Monitor
from ctrforge.metrics.stream import Metrics
from ctrforge.optimizer import Optimizer, Schedule
from ctrforge.store.model import Model
from ctrforge.store.weights import ModelFiles, Weights

PrecisionName = Literal["fp32", "tf32", "bf16", "fp16"]
Compression = Literal["none", "fp16", "powersgd"]


@dataclass(frozen=True)
class Resume:
    """A verified folder that `Learner.save_checkpoint` filled after `step`."""

    step: int
    folder: Path
    files: ModelFiles


@dataclass(frozen=True)
class TrainConfig:
    """Everything that decides the course of a run, beside the graph."""

    train: Dataset
    valid: Dataset
    batch_size: int = 2048  # rows in a step, over all GPUs
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    seed: int = 0
    shuffle: bool | None = None  # None: if the engine can
    max_eval_batches: int | None = None
    workspace_mb: int | None = None
    workers: int = 1
    precision: PrecisionName = "fp32"
    loss_scale: float | None = None  # None: dynamic
    compression: Compression = "none"
    compression_rank: int = 4
    # How many parts a GPU's share of them is cut into, to pass through the dense layers one after another.
    accumulation: int = 1
    eval_batch_size: int | None = None  # None: one such part, over all GPUs
    # Drawn for each row of data for ranking.
    negatives: int = 0
    compiles: bool = False
    profiles: bool = False
    # The one that the run is judged by, which validation must give.
    metric: str = "auc"
    initial: Weights | None = None
    resume: Resume | None = None

    @property
    def rows_done(self) -> int:
        return self.resume.step * self.batch_size if self.resume else 0

    @property
    def order_seed(self) -> int | None:
        return None if self.shuffle is False else self.seed

    @property
    def pass_rows(self) -> int:
        return self.batch_size // self.accumulation

    @property
    def eval_rows(self) -> int:
        """In one batch."""
        return self.eval_batch_size or self.pass_rows

    def table_sizes(self, graph: Graph, schema: Schema, gpus: int = 1) -> list[TableSize]:
        return table_sizes(graph, schema, self.optimizer, self.workspace_mb, gpus)


@dataclass(frozen=True)
class ScriptOptions:
    """When a run evaluates and stops, and what it saves. Only a dry run's script needs to be told."""

    max_steps: int | None
    eval_interval: int
    patience: int | None
    min_gain: float
    keep_best: bool
    folder: Path
    files: ModelFiles
    goal: Monitor = field(default_factory=Monitor)
    eval_start: int = 0


class Steppable(ABC):
    """What the loop drives."""

    # The most steps that it should be asked for at once.
    steps_per_call = 8

    @abstractmethod
    def train(self, steps: int) -> Sequence[float]:
        """Takes the steps, and returns the losses of the last of them: at least one."""

    @abstractmethod
    def validate(self) -> Metrics: ...


class Learner(Steppable):
    """A model in training. Validation always sees the same rows. Neither it nor saving changes the model."""

    @abstractmethod
    def save(self, folder: Path, files: ModelFiles) -> None:
        """Writes HugeCTR's graph and weight files. After a failure, `folder` holds whatever was written."""

    @abstractmethod
    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        """Writes the same files, and the state that `TrainConfig.resume` restores."""

    def try_validation(self) -> None:
        """Validates once and drops the result, on an engine whose validation can fail on checked data."""
        return None

    def accuracy(self) -> float | None:
        """On the training rows since the last call, where the engine can tell."""
        return None

    def start_profile(self) -> None:
        """Traces the steps that follow. Needs `TrainConfig.profiles`."""
        raise NotImplementedError

    def stop_profile(self, file: Path) -> dict[str, float]:
        """Writes a Chrome trace. Returns the share of zeros in each parameter's gradient."""
        raise NotImplementedError

    def statistics(self) -> Metrics:
        """What the run's result should say of the engine's work."""
        return {}

    @abstractmethod
    def close(self) -> None:
        """Stops background work and frees the model."""


class Engine(ABC):
    """An implementation of HugeCTR's mathematics and files, bound to its devices.

    Use it in a `with` block. Of several processes one `is_leader`, and the others only `follow`.
    """

    name: str
    device: str
    gpu_count = 1
    can_score = True
    is_leader = True

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        return None

    def follow(self) -> None:
        """Takes part in the leader's calls, until its block ends."""
        raise NotImplementedError

    @abstractmethod
    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> Learner:
        """A model before its first step, or where it was interrupted."""

    @abstractmethod
    def load(self, model: Model) -> Scorer:
        """A saved model, ready to score."""

    def hardware(self) -> dict[str, Any]:
        """What it knows beside `device`."""
        return {}

    def state_layout(self, graph: Graph, schema: Schema, training: TrainConfig) -> str:
        """A checkpoint's state can be read only where this is the same."""
        return self.name

    def dry_run(
        self, graph: Graph, schema: Schema, training: TrainConfig, course: ScriptOptions
    ) -> str | None:
        """Makes the checks of `start`. Returns a script that does the same job, if the engine has scripts."""
        return None
