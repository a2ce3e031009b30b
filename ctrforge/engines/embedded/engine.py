"""The embedded engine behind the engine interface."""

from collections.abc import Iterator
from pathlib import Path

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines import EngineSettings
from ctrforge.engines.embedded.checkpoint import load_state, save_state
from ctrforge.engines.embedded.devices import choose_device, memory_bytes, share_cores
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.state import State, TableSpec
from ctrforge.engines.interface import Engine, Learner, Scorer, Training
from ctrforge.environment import usable_cores
from ctrforge.errors import SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.summary import activation_bytes, bytes_text, dense_bytes
from ctrforge.metrics.binary import Metrics, Scored, measure
from ctrforge.store.model import Model
from ctrforge.store.weights import ModelFiles

# Decoding is some thirty times faster than training on the same core.
_CORES_PER_DECODER = 8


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
        reader = Reader(
            training.train, schema, min(training.workers, 1 + usable_cores() // _CORES_PER_DECODER)
        )
        seed = None if training.shuffle is False else training.seed
        self._batches = reader.forever(training.batch_size, seed, training.rows_done)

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
        graph = graph_to_json(state.graph, [state.optimizer] * len(sizes), sizes)
        (folder / files.graph).write_text(graph, encoding="ascii")
        state.save_weights(folder, files)

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        self.save(folder, files)
        save_state(self._network.state, folder)

    def close(self) -> None:
        self._batches.close()
        del self._network


class EmbeddedEngine(Engine):
    name = "embedded"

    def __init__(self, settings: EngineSettings) -> None:
        self._device = choose_device(settings)
        self._tuned = settings.kernels != "reference"
        self.device = str(self._device)
        share_cores()

    def start(self, graph: Graph, schema: Schema, training: Training) -> EmbeddedLearner:
        needed = dense_bytes(graph, training.optimizer) + activation_bytes(graph, training.batch_size) // 4
        if needed > (present := memory_bytes(self._device)):
            raise SettingsError(
                f"the dense layers need over {bytes_text(needed)} at this batch size, and {self.device} has "
                f"{bytes_text(present)}. Use narrower layers or a smaller batch."
            )
        tables = [
            TableSpec(training.optimizer, size.capacity) for size in training.table_sizes(graph, schema)
        ]
        state = State(graph, training.optimizer, training.seed, self._device, tables)
        if training.resume:
            load_state(state, training.resume)
        elif training.initial:
            state.load(training.initial)
        else:
            state.initialise_dense()
        return EmbeddedLearner(Network(state, self._tuned), schema, training)

    def load(self, model: Model) -> EmbeddedScorer:
        state = State.for_scoring(model.graph, model.weights(), self._device)
        return EmbeddedScorer(Network(state, self._tuned), model.schema)
