"""What every engine does, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.graph.sizing import TableSize, table_sizes
from ctrforge.metrics.binary import Metrics, Scored, measure
from ctrforge.optimizer import Optimizer, Schedule
from ctrforge.store.model import ModelFiles, SavedModel


@dataclass(frozen=True)
class Training:
    """Everything that decides the course of a run, beside the graph."""

    train: Dataset
    valid: Dataset
    batch_size: int = 2048
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    seed: int = 0
    shuffle: bool = True
    max_eval_batches: int | None = None
    workspace_mb: float | None = None
    workers: int = 1

    def table_sizes(self, graph: Graph, schema: Schema) -> list[TableSize]:
        return table_sizes(graph, schema, self.optimizer, self.workspace_mb)


class Scorer(ABC):
    """A model that can score rows. Scoring never changes it."""

    schema: Schema

    @abstractmethod
    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        """Labels and probabilities for each row once, in the order of the files."""

    def measure(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Metrics:
        return measure(self.score(data, batch_size, max_batches), self.schema.labels, str(data.source))


class Learner(ABC):
    """A model in training. Validating and saving never change its state."""

    @abstractmethod
    def train(self, steps: int) -> Sequence[float]:
        """Takes the steps, and returns the losses of the last of them: at least one."""

    @abstractmethod
    def validate(self) -> Metrics:
        """Metrics on the same validation rows at every call."""

    @abstractmethod
    def save(self, folder: Path, files: ModelFiles) -> None:
        """Writes HugeCTR's graph and weight files, over any of the same name."""

    @abstractmethod
    def close(self) -> None:
        """Stops background work and frees the model."""


class Engine(ABC):
    """An implementation of HugeCTR's mathematics and files, bound to its devices."""

    name: str
    device: str

    @abstractmethod
    def start(self, graph: Graph, schema: Schema, training: Training) -> Learner:
        """A freshly initialised model."""

    @abstractmethod
    def load(self, model: SavedModel) -> Scorer:
        """A saved model, ready to score."""
