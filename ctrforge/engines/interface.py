"""The interface that both engines implement, and the configuration that the trainer gives them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.engines.scorer import Scorer
from ctrforge.graph.graph import Graph
from ctrforge.graph.sizing import TableSize, table_sizes
from ctrforge.metrics.monitor import Monitor
from ctrforge.metrics.stream import Metrics
from ctrforge.optimizer import Optimizer, Schedule
from ctrforge.store.model import Model
from ctrforge.store.weights import ModelFiles, TableRows, Weights

PrecisionName = Literal["fp32", "tf32", "bf16", "fp16"]
Compression = Literal["none", "fp16", "powersgd"]


@dataclass(frozen=True)
class Resume:
    """The checkpoint that a run resumes from: a verified folder that was saved after `step`."""

    step: int
    folder: Path
    files: ModelFiles


@dataclass(frozen=True)
class TrainConfig:
    """Everything beside the graph that an engine needs to train: data, batch size, optimizer and more."""

    train: Dataset
    valid: Dataset
    # Rows in one optimizer step, over all GPUs.
    batch_size: int = 2048
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    seed: int = 0
    # None shuffles on an engine that can.
    shuffle: bool | None = None
    max_eval_batches: int | None = None
    # The most megabytes that one table may take on a GPU, with its optimizer state.
    workspace_mb: int | None = None
    # The most threads that read training data.
    workers: int = 1
    precision: PrecisionName = "fp32"
    # None adjusts fp16's loss scale dynamically.
    loss_scale: float | None = None
    compression: Compression = "none"
    compression_rank: int = 4
    # The number of micro-batches whose gradients are accumulated into one step.
    accumulation: int = 1
    # Rows in a validation batch, over all GPUs. None takes the size of a micro-batch.
    eval_batch_size: int | None = None
    # For ranking, the negative items that are sampled for each user-item pair.
    negatives: int = 0
    # Whether to use torch.compile.
    compiles: bool = False
    # Whether `Learner.start_profile` will be called.
    profiles: bool = False
    # The metric that picks the best model. The engine's validation must report it.
    metric: str = "auc"
    # The mean of the training rows' weights. The loss divides each weight by it, so their unit has no effect.
    mean_weight: float = 1.0
    # For group AUC, the int32 number of each validation row's group, which is negative for no group.
    valid_groups: np.ndarray | None = None
    # Weights to start from, in place of random ones.
    initial: Weights | None = None
    # Without `initial`, the rows that some tables start with, by the table's position.
    initial_rows: Mapping[int, TableRows] = field(default_factory=dict)
    resume: Resume | None = None
    # The bound of new embedding rows' uniform distribution. None leaves it to each table's layer.
    embedding_init: float | None = None
    # What the embedding tables take in place of `schedule.lr`.
    embedding_lr: float | None = None

    @property
    def embedding_schedule(self) -> Schedule:
        """The learning-rate schedule of the embedding tables."""
        return self.schedule if self.embedding_lr is None else self.schedule.scaled_to(self.embedding_lr)

    @property
    def rows_done(self) -> int:
        """The training rows that were consumed before the checkpoint, which the reader must skip."""
        return self.resume.step * self.batch_size if self.resume else 0

    @property
    def order_seed(self) -> int | None:
        """The seed that shuffles the training rows, or None if they keep the order of the files."""
        return None if self.shuffle is False else self.seed

    @property
    def pass_rows(self) -> int:
        """The rows in one micro-batch, that is in one forward pass, over all GPUs."""
        return self.batch_size // self.accumulation

    @property
    def eval_rows(self) -> int:
        """The rows in one validation batch, over all GPUs."""
        return self.eval_batch_size or self.pass_rows

    def table_sizes(self, graph: Graph, schema: Schema, gpus: int = 1) -> list[TableSize]:
        """The capacity and memory of each of the graph's embedding tables."""
        return table_sizes(graph, schema, self.optimizer, self.workspace_mb, gpus)


@dataclass(frozen=True)
class ScriptOptions:
    """When the HugeCTR script that a dry run prints should validate and stop, and where it saves."""

    max_steps: int | None
    eval_interval: int
    patience: int | None
    min_gain: float
    keep_best: bool
    folder: Path
    files: ModelFiles
    monitor: Monitor = field(default_factory=Monitor)
    eval_start: int = 0
    # Whether the script evaluates the weights that it has loaded, before the first step.
    evaluate_first: bool = False


class Steppable(ABC):
    """A model that the training loop can drive: it takes steps and validates."""

    # The most steps that the loop asks for in one call of `train`.
    steps_per_call = 8

    @abstractmethod
    def train(self, steps: int) -> Sequence[float]:
        """Takes that many steps. Returns the loss of each step, or at least of the last one."""

    @abstractmethod
    def validate(self) -> Metrics:
        """Scores the validation data with the current weights, and returns the metrics."""


class Learner(Steppable):
    """A model in training on an engine.

    Validation always scores the same rows. Neither validating nor saving changes the training state. If the
    training negatives were downsampled, the validation metrics are corrected for that, and the files are not.
    """

    # Whether `validate` and `save` are true to `TrainConfig.initial` before the first step.
    can_validate_start = True

    @abstractmethod
    def save(self, folder: Path, files: ModelFiles) -> None:
        """Writes HugeCTR's graph and weight files. After a failure, `folder` holds whatever was written."""

    @abstractmethod
    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        """Writes the graph and weight files, plus the optimizer state that resuming needs."""

    def try_validation(self) -> None:
        """Validates once and drops the result, on an engine whose validation can fail on checked data."""
        return None

    def accuracy(self) -> float | None:
        """The accuracy on the training rows since the last call, or None if the engine has no such figure."""
        return None

    def start_profile(self) -> None:
        """Starts to profile the steps that follow. `TrainConfig.profiles` must be set."""
        raise NotImplementedError

    def stop_profile(self, file: Path) -> dict[str, float]:
        """Writes a Chrome trace. Returns the share of zeros in each parameter's gradient."""
        raise NotImplementedError

    def statistics(self) -> Metrics:
        """The engine's own figures for metrics.json, such as the time spent waiting for the reader."""
        return {}

    @abstractmethod
    def close(self) -> None:
        """Stops background work and frees the model."""


class Engine(ABC):
    """An implementation of HugeCTR's mathematics and files, bound to its devices.

    Use an engine in a `with` block. When a run has several processes, the one with `is_leader` runs the
    trainer, and the others only call `follow`.
    """

    name: str
    # The devices in words, for the log.
    device: str
    gpu_count = 1
    # False where the engine can train, but can't load and score a saved model.
    can_score = True
    # Whether a frozen table takes memory for optimizer state all the same.
    frozen_tables_have_state = False
    is_leader = True

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        return None

    def follow(self) -> None:
        """Executes the leading process's commands in this process, until the leader is done."""
        raise NotImplementedError

    @abstractmethod
    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> Learner:
        """Builds a model for training, with fresh weights or with those that `training` names."""

    @abstractmethod
    def load(self, model: Model) -> Scorer:
        """Loads a saved model for scoring."""

    def hardware(self) -> dict[str, Any]:
        """Details of the engine's hardware and libraries, for the event log."""
        return {}

    def state_layout(self, graph: Graph, schema: Schema, training: TrainConfig) -> str:
        """Describes the layout of a checkpoint's optimizer state. Resuming requires the same description."""
        return self.name

    def dry_run(
        self, graph: Graph, schema: Schema, training: TrainConfig, options: ScriptOptions
    ) -> str | None:
        """Makes the checks of `start` without training.

        Returns a Python script that does the same job, if the engine can write one.
        """
        return None
