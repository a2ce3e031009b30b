"""The embedded engine behind the engine interface."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ctrforge.data.batch import Batch
from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines import EngineSettings
from ctrforge.engines.embedded.devices import choose_device, share_cores
from ctrforge.engines.embedded.reference import ReferencePath
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tuned.path import TunedPath
from ctrforge.engines.interface import Engine, Learner, Scorer, Training
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.metrics.binary import Metrics, Scored, measure
from ctrforge.store.model import ModelFiles, SavedModel


class Network:
    """A model's state, and the path that computes with it."""

    def __init__(self, state: State, tuned: bool) -> None:
        self.state = state
        self._path = TunedPath(state) if tuned else ReferencePath(state)

    def train(self, batch: Batch, rate: float) -> float:
        step_size = self.state.optimizer.step_size(rate, self.state.step + 1)
        loss = self._path.train(batch, step_size)
        self.state.finish_step(step_size)
        return loss

    def probabilities(self, batch: Batch) -> np.ndarray:
        return self._path.logits(batch).sigmoid().cpu().numpy()

    def score(self, batches: Iterable[Batch]) -> Iterator[Scored]:
        return ((batch.labels, self.probabilities(batch)) for batch in batches)


class EmbeddedScorer(Scorer):
    def __init__(self, network: Network, schema: Schema) -> None:
        self._network = network
        self.schema = schema

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        return self._network.score(Reader(data, self.schema).once(batch_size, max_batches))


class EmbeddedLearner(Learner):
    def __init__(self, network: Network, schema: Schema, training: Training) -> None:
        self._network, self._schema, self._training = network, schema, training
        self._valid = Reader(training.valid, schema)
        reader = Reader(training.train, schema, training.workers)
        self._batches = reader.forever(training.batch_size, training.seed if training.shuffle else None)

    def train(self, steps: int) -> list[float]:
        network, schedule = self._network, self._training.schedule
        return [
            network.train(next(self._batches), schedule.rate(network.state.step + 1)) for _ in range(steps)
        ]

    def validate(self) -> Metrics:
        training = self._training
        batches = self._valid.once(training.batch_size, training.max_eval_batches)
        return measure(self._network.score(batches), self._schema.labels, str(training.valid.source))

    def save(self, folder: Path, files: ModelFiles) -> None:
        state = self._network.state
        sizes = self._training.table_sizes(state.graph, self._schema)
        (folder / files.graph).write_text(
            graph_to_json(state.graph, state.optimizer, sizes), encoding="ascii"
        )
        state.save_weights(folder, files)

    def close(self) -> None:
        self._batches.close()
        del self._network


class EmbeddedEngine(Engine):
    name = "embedded"

    def __init__(self, settings: EngineSettings) -> None:
        self._device = choose_device(settings)
        self._tuned = self._device.type == "cpu" and settings.kernels != "reference"
        self.device = str(self._device)
        share_cores()

    def start(self, graph: Graph, schema: Schema, training: Training) -> EmbeddedLearner:
        capacities = [size.capacity for size in training.table_sizes(graph, schema)]
        state = State(graph, training.optimizer, training.seed, self._device, capacities)
        state.initialise_dense()
        return EmbeddedLearner(Network(state, self._tuned), schema, training)

    def load(self, model: SavedModel) -> EmbeddedScorer:
        return EmbeddedScorer(Network(State.for_scoring(model, self._device), self._tuned), model.schema)
